"""What a kernel is given, and how it reads that."""

import copy
from typing import NamedTuple

from pydnn.codegen.dsl import ir
from pydnn.codegen.dsl.control import Variable, when
from pydnn.codegen.dsl.pointers import Pointer
from pydnn.codegen.dsl.values import F32, I64, Type, Value, minimum


class Address(NamedTuple):
    """A place that is known before the call is: some bytes into one of the call's buffers."""

    buffer: int
    offset: int

    def plus(self, count: int) -> "Address":
        return Address(self.buffer, self.offset + count)


NOWHERE = Address(0, 0)


class Count(NamedTuple):
    """How many items belong to the `span` steps that begin at the current one.

    There are `steps` in all. Each has `each` items, unless `starts` holds their running total.
    """

    each: int
    span: int = 1
    steps: int = 1 << 62
    starts: Address = NOWHERE


class Arguments:
    """A kernel's view of its call. Reading an argument declares it, and loads it once, on entry."""

    def __init__(self, block: Value, buffers: Value, step: Value) -> None:
        with ir.at_entry():
            self._block, self._buffers = Pointer.at(block), Pointer.at(buffers)
        self.step = step
        """The counter of the `Repeat` nodes around the call."""
        self.declared: dict[str, list[Value]] = {}
        self._prefix = ""

    def scope(self, prefix: str) -> "Arguments":
        """The arguments whose names begin with `prefix`, by the rest of their names."""
        scope = copy.copy(self)
        scope._prefix += prefix
        return scope

    def words(self, name: str, count: int) -> list[Value]:
        """A tuple argument, flattened. An `Address` is two words: see `resolve`."""
        if (name := self._prefix + name) not in self.declared:
            first = sum(map(len, self.declared.values()))
            with ir.at_entry():
                self.declared[name] = [self._block[first + index] for index in range(count)]
        return self.declared[name]

    def integer(self, name: str) -> Value:
        """An int, or the address of a `Kernel`."""
        return self.words(name, 1)[0]

    def real(self, name: str) -> Value:
        """A float. Pass a `float`: an int would arrive as its bits."""
        return self.integer(name).bits_as(F32).lane(0)

    def pointer(self, name: str, element: Type = I64) -> Pointer:
        with ir.at_entry():
            return self.resolve(*self.words(name, 2)).view(element)

    def resolve(self, buffer: Value, offset: Value) -> Pointer:
        return Pointer.at(self._buffers[buffer]).plus_bytes(offset)

    def count(self, name: str) -> Value:
        each, span, steps, buffer, offset = self.words(name, 5)
        stop = minimum(self.step + span, steps)
        items = Variable(each * (stop - self.step))
        with when(buffer > 0):
            starts = self.resolve(buffer, offset)
            items.value = starts[stop] - starts[self.step]
        return items.value
