"""An image's words as code: what the walker would do with them, done while tracing."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from pydnn.codegen.abi import (
    FIRST_TENSOR,
    FOR_SIGNALS,
    NOWHERE,
    Address,
    AimWord,
    BranchWord,
    CommandWord,
    LoopWord,
    PauseWord,
    Tag,
)
from pydnn.codegen.compile import Kernel
from pydnn.codegen.dsl import (
    U8,
    Pointer,
    Value,
    Variable,
    cases,
    constant,
    maximum,
    minimum,
    when,
    while_,
)
from pydnn.codegen.dsl.special import floor_quotient
from pydnn.codegen.export.clones import CallSite, Clones, WordSlot, narrowed
from pydnn.codegen.program import Image
from pydnn.core.sizes import Dim, Size

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "floordiv": floor_quotient,
    "min": minimum,
    "max": maximum,
}


def size_value(size: Dim, symbols: Mapping[str, Value]) -> Value:
    if not isinstance(size, Size):
        return constant(size)
    terms = []
    for factors, times in size.terms:
        values = (
            _OPERATIONS[name](*(size_value(x, symbols) for x in operands))
            if operands
            else symbols[name]
            for name, operands in factors
        )
        terms.append(functools.reduce(operator.mul, values, constant(times)))
    return functools.reduce(operator.add, terms)


def call_sites(image: Image) -> Iterator[CallSite]:
    """All calls, at any depth."""

    def inside(words: Sequence[Dim]) -> Iterator[CallSite]:
        for command in _commands(words):
            if (tag := command[CommandWord.TAG]) < 0:
                yield _site(image, command)
            elif tag in (Tag.LOOP, Tag.BRANCH):
                yield from inside(command[LoopWord.BODY if tag == Tag.LOOP else BranchWord.THEN :])

    return inside(image.words)


def _commands(words: Sequence[Dim]) -> Iterator[Sequence[Dim]]:
    at = 0
    while at < len(words):
        yield words[at : (at := at + int(words[at + CommandWord.SIZE]))]


def _site(image: Image, command: Sequence[Dim]) -> CallSite:
    def kernel(number: Dim) -> Kernel:
        entry = image.table[~int(number)]
        assert isinstance(entry, Kernel)
        return entry

    called, rest = kernel(command[CommandWord.TAG]), iter(command[CommandWord.BODY :])
    words = dict[WordSlot, Dim | Address | Kernel]()
    for path, kind, count in called.parameters:
        own = [*islice(rest, count)]
        if kind == "address":
            words[path, 0] = Address(int(own[0]), own[1])
        elif kind == "routine":
            words[path, 0] = kernel(own[0])
        else:
            words |= {(path, index): narrowed(word) for index, word in enumerate(own)}
    return CallSite(called, words)


class DirectCalls:
    """`buffer` gives the start of each by its number, and `fail` leaves with a kernel's code."""

    def __init__(
        self,
        image: Image,
        clones: Clones,
        symbols: Mapping[str, Value],
        frame: Pointer,
        buffer: Callable[[int], Pointer],
        fail: Callable[[Value], None],
    ) -> None:
        self._image, self._clones, self._symbols = image, clones, symbols
        self._frame, self._buffer, self._fail = frame, buffer, fail
        first = FIRST_TENSOR + image.arguments
        self._cursors = {first + n: Variable(0) for n in range(image.cursors)}

    def emit(self, words: Sequence[Dim], step: Value) -> None:
        """An image for one thread has no tasks, and its only pauses are those for signals."""
        for command in _commands(words):
            if (tag := command[CommandWord.TAG]) < 0:
                self._call(_site(self._image, command), step)
            elif tag == Tag.LOOP:
                self._loop(command, step)
            elif tag == Tag.BRANCH:
                middle = int(command[BranchWord.OTHERWISE])
                with cases() as case:
                    with case(self._holds(command, BranchWord.CONDITION)):
                        self.emit(command[BranchWord.THEN : middle], step)
                    with case():
                        self.emit(command[middle:], step)
            elif tag == Tag.AIM:
                self._aim(command, step)
            else:
                assert (tag, command[PauseWord.STEP]) == (Tag.PAUSE, FOR_SIGNALS)

    def _value(self, word: Dim | Address | Kernel) -> Value:
        assert not isinstance(word, Kernel)
        if not isinstance(word, Address):
            return size_value(word, self._symbols)
        if word == NOWHERE:
            return constant(0)
        if cursor := self._cursors.get(word.buffer):
            return cursor.value + self._value(word.offset)
        return self._buffer(word.buffer).plus_bytes(self._value(word.offset)).address

    def _call(self, site: CallSite, step: Value) -> None:
        clone = self._clones.of(site)
        values = [self._value(site.words[slot]) for slot in clone.varying]
        result = clone.call(step, self._frame, site, values)
        with when(result > 0):
            self._fail(result - 1)

    def _address(self, command: Sequence[Dim], at: int) -> Value:
        return self._value(Address(int(command[at]), command[at + 1]))

    def _holds(self, command: Sequence[Dim], at: int) -> Value:
        return Pointer.at(self._address(command, at), U8).load() > 0

    def _aim(self, command: Sequence[Dim], step: Value) -> None:
        period, pitch = (self._value(command[word]) for word in (AimWord.PERIOD, AimWord.PITCH))
        cursor = self._cursors[int(command[AimWord.CURSOR])]
        cursor.value = self._address(command, AimWord.FIRST) + step % period * pitch

    def _loop(self, command: Sequence[Dim], step: Value) -> None:
        def field(word: LoopWord) -> Value:
            return self._value(command[word])

        start = field(LoopWord.AHEAD) + (0 if command[LoopWord.FROM_ZERO] else step)
        stride, counter = field(LoopWord.STRIDE), Variable(start)
        stop = minimum(start + field(LoopWord.ITERATIONS) * stride, field(LoopWord.LIMIT))

        def goes_on() -> Value:
            if command[LoopWord.CONDITION] == NOWHERE.buffer:
                return counter.value < stop
            return (counter.value < stop) & self._holds(command, LoopWord.CONDITION)

        with while_(goes_on):
            at = counter.value
            if command[LoopWord.BACKWARDS]:
                at = start + (stop - 1 - at) // stride * stride
            self.emit(command[LoopWord.BODY :], at)
            counter.value += stride
