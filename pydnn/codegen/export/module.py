"""A bundle as one LLVM module: its weights, its kernels, and NAME_run with its kin.

The scratch holds, from its first whole cache line on: the next states, dense copies of the
states whose shapes are free, the image's own scratch, and the kernels' temporaries. A call writes
the state only once nothing can fail any more, but for the part of a ring that holds nothing yet.
"""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from pydnn.codegen.abi import FIRST_TENSOR, SCRATCH, VARYING_SCRATCH
from pydnn.codegen.dsl import (
    BOOL,
    F32,
    I32,
    I64,
    U8,
    Int,
    Pointer,
    RegisterType,
    Value,
    Variable,
    address_of_symbol,
    as_value,
    call,
    cases,
    constant,
    exits,
    function,
    ir,
    kernel_float_mode,
    leave,
    loop,
    result_of,
    select,
    spans,
    when,
)
from pydnn.codegen.dsl.processor import has_avx2
from pydnn.codegen.export.bundle import OUT_OF_RANGE, Argument, Bundle, Variant
from pydnn.codegen.export.calls import DirectCalls, call_sites, size_value
from pydnn.codegen.export.clones import Clones, word_type
from pydnn.codegen.export.targets import Platform
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Constant
from pydnn.core.arithmetic import round_up
from pydnn.core.memory import CACHE_LINE, dense_strides

_SMALLEST_NORMAL = 2.0**-126


class TracedModule(NamedTuple):
    text: str
    weights_size: int
    """The bytes of constant data."""
    scratch_size: int


def entry_points(bundle: Bundle) -> list[str]:
    return [f"{bundle.name}_{word}" for word in (*_calls(bundle), "reset", "error")]


def _calls(bundle: Bundle) -> list[str]:
    return ["run", "flush"] if bundle.flush else ["run"]


def traced(bundle: Bundle, platform: Platform) -> TracedModule:
    isa = platform.machine.isa
    with ir.tracing(Isa(isa.geometry, platform.target), *entry_points(bundle)) as module:
        writer = _ModuleWriter(bundle, isa.lanes)
        bodies = [writer.define_bodies("fast", isa)]
        if platform.fallback:
            ir.define(f"@{bundle.name}_processor = internal global i64 0, align 8")
            bodies.append(writer.define_bodies("plain", Isa(isa.geometry, platform.fallback)))
        for word in _calls(bundle):
            writer.define_call(word, bodies)
        writer.define_reset()
        writer.define_error()
    return TracedModule(str(module), writer.weights_size, writer.scratch_size)


class _ModuleWriter:
    def __init__(self, bundle: Bundle, lanes: int) -> None:
        self._bundle, self._name, self._lanes = bundle, bundle.name, lanes
        self._offsets, self.weights_size = self._define_weights()
        rooms = [round_up(state.most_bytes, CACHE_LINE) for state in bundle.states]
        rooms += [room * (x.shape != x.most) for room, x in zip(rooms, bundle.states, strict=True)]
        self._in_place = {n - len(bundle.outputs) for n in bundle.variants[0].image.in_place}
        rooms = [0 if index in self._in_place else room for index, room in enumerate(rooms)]
        *self._copies_at, self._scratch_at = accumulate(rooms, initial=0)
        self._frame_at = self._scratch_at + round_up(
            max(x.scratch for x in bundle.all_variants), CACHE_LINE
        )
        self.scratch_size = 0
        self._keeps_denormals = any(
            variant.image.keeps_denormals for variant in bundle.all_variants
        )

    def _define_weights(self) -> tuple[dict[Constant, int], int]:
        """A kernel may read a whole vector where a constant ends, so one follows the last."""
        offsets, data = dict[Constant, int](), bytearray()
        vector = max(self._lanes * F32.size, I64.size)
        for entry in self._bundle.constants:
            data += bytes(-len(data) % vector)
            offsets[entry] = len(data)
            data += entry.data.tobytes()
        self._define_data("weights", bytes(data + bytes(vector)))
        return offsets, len(data) + vector

    def _define_data(self, word: str, data: bytes, alignment: int = CACHE_LINE) -> None:
        ir.define(f"@{self._name}_{word} = internal constant {ir.quoted(data)}, align {alignment}")

    def _data(self, word: str) -> Pointer:
        return Pointer.at(address_of_symbol(f"{self._name}_{word}"), U8)

    def _parameters(self, word: str) -> list[RegisterType]:
        """Each address is an integer of its width, which every target passes as it does a
        pointer."""
        bundle, address = self._bundle, word_type(is_signed=False)
        tensors = len(bundle.inputs) * (word == "run") + len(bundle.outputs)
        return [address, address, *[I32] * len(bundle.sizes), *[address] * tensors]

    def define_bodies(self, kind: str, isa: Isa) -> str:
        """Functions with the parameters of NAME_run and NAME_flush, for sizes that are in range.
        It gives the beginning of their names."""
        bundle, name = self._bundle, f"{self._name}_{kind}"
        with ir.compiled_for(isa):
            sites = (site for each in bundle.all_variants for site in call_sites(each.image))
            clones = Clones(name, isa, sites)
            for word in _calls(bundle):
                form = f"{name}_{word}", self._parameters(word)
                with function(*form, returns=I32, attributes="noinline") as parameters:
                    state, scratch, *rest = (parameter.to(I64) for parameter in parameters)
                    symbols = {size.symbol: x for size, x in zip(bundle.sizes, rest, strict=False)}
                    tensors = [Pointer.at(address, U8) for address in rest[len(symbols) :]]
                    aligned = Pointer.at(scratch, U8) + (-scratch & (CACHE_LINE - 1))
                    emit = self._emit_call if word == "run" else self._emit_flush
                    emit(clones, symbols, Pointer.at(state, U8), aligned, tensors)
        self.scratch_size = max(self.scratch_size, CACHE_LINE + self._frame_at + clones.frame_size)
        return name

    def _emit_flush(
        self,
        clones: Clones,
        symbols: Mapping[str, Value],
        state: Pointer,
        scratch: Pointer,
        tensors: Sequence[Pointer],
    ) -> None:
        kept = [state + offset for offset in self._bundle.state_offsets[:-1]]
        self._emit_variant(
            self._bundle.all_variants[-1], clones, symbols, scratch, [*tensors, *kept]
        )

    def _emit_call(
        self,
        clones: Clones,
        symbols: Mapping[str, Value],
        state: Pointer,
        scratch: Pointer,
        tensors: Sequence[Pointer],
    ) -> None:
        bundle, count = self._bundle, len(self._bundle.states)
        kept = [state + offset for offset in bundle.state_offsets[:count]]
        copies, previous = [scratch + offset for offset in self._copies_at], list[Pointer]()
        for x, at, copy in zip(bundle.states, kept, copies[count:], strict=True):
            previous.append(at if x.shape == x.most else copy)
            if x.shape != x.most:
                self._move_state(x, symbols, at, copy, is_stored=False)
        inputs, outputs = tensors[: len(bundle.inputs)], tensors[len(bundle.inputs) :]
        arguments = [*outputs, *copies[:count], *inputs, *previous]
        with cases() as case:
            for variant in bundle.variants:
                with case(None if variant is bundle.variants[-1] else _allows(variant, symbols)):
                    self._emit_variant(variant, clones, symbols, scratch, arguments)
        for index, (x, at, copy) in enumerate(zip(bundle.states, kept, copies, strict=False)):
            if index not in self._in_place:
                self._move_state(x, symbols, at, copy, is_stored=True)

    def _emit_variant(
        self,
        variant: Variant,
        clones: Clones,
        symbols: Mapping[str, Value],
        scratch: Pointer,
        arguments: Sequence[Pointer],
    ) -> None:
        image, weights, failed = variant.image, self._data("weights"), Variable(constant(-1, I32))
        buffers = dict(enumerate(arguments, FIRST_TENSOR))
        buffers[SCRATCH] = scratch + self._scratch_at
        buffers[VARYING_SCRATCH] = buffers[SCRATCH] + int(image.scratch[0])
        for index, entry in enumerate(image.table):
            if isinstance(entry, Constant):
                buffers[~index] = weights + self._offsets[entry]
        with exits() as exit:

            def fail(code: Value) -> None:
                failed.value = code
                exit()

            frame = scratch + self._frame_at
            DirectCalls(image, clones, symbols, frame, buffers.__getitem__, fail).emit(
                image.words, constant(0)
            )
        for code, text in enumerate(image.failures):
            with when(failed.value.equals(code)):
                leave(self._status(text))

    def _status(self, error: str) -> Value:
        return constant(1 + self._bundle.errors.index(error), I32)

    def _move_state(
        self,
        x: Argument,
        symbols: Mapping[str, Value],
        kept: Pointer,
        dense: Pointer,
        is_stored: bool,
    ) -> None:
        """Between a state in its greatest shape and a dense copy in the shape of this call."""
        outer = max((axis for axis, size in enumerate(x.shape) if size != x.most[axis]), default=0)
        element = F32 if x.dtype == "f" else RegisterType("u", 8 * x.dtype.itemsize)
        kept, dense = kept.view(element), dense.view(element)
        with contextlib.ExitStack() as loops:
            for axis in range(outer):
                index = loops.enter_context(loop(size_value(x.shape[axis], symbols)))
                kept += index * int(dense_strides(x.most)[axis])
                dense += index * size_value(dense_strides(x.shape)[axis], symbols)
            run = size_value(functools.reduce(operator.mul, x.shape[outer:], 1), symbols)
            self._copy(*((dense, kept) if is_stored else (kept, dense)), run)

    def _copy(self, source: Pointer, to: Pointer, count: Int) -> None:
        """WebAssembly has no mode that flushes denormals, where a state would decay into them."""
        flushes = ir.target().is_wasm and source.element == F32 and not self._keeps_denormals
        for at, lanes, used in spans(0, as_value(count), self._lanes):
            value = (source + at).load(lanes, used)
            (to + at).store(
                select(abs(value) < _SMALLEST_NORMAL, 0, value) if flushes else value, used
            )

    def define_call(self, word: str, bodies: Sequence[str]) -> None:
        with function(f"{self._name}_{word}", self._parameters(word), returns=I32) as parameters:
            for size, value in zip(self._bundle.sizes, parameters[2:], strict=False):
                first, last, step = size.values[0], size.values[-1], size.values.step
                with when((value < first) | (value > last) | ((value - first) % step > 0)):
                    leave(self._status(OUT_OF_RANGE))
            status = Variable(constant(0, I32))
            with kernel_float_mode(constant(self._keeps_denormals, BOOL)), cases() as case:
                for body in bodies:
                    with case(None if body is bodies[-1] else self._is_fast_processor(word)):
                        status.value = result_of(f"{body}_{word}", I32, *parameters)
            if word == "flush":
                with when(status.value.equals(0)):
                    call(f"{self._name}_reset", parameters[0])
            leave(status.value)

    def _is_fast_processor(self, caller: str) -> Value:
        """Asking takes microseconds in a virtual machine, so the answer is kept: 1, or 2 for
        yes."""
        word = self._data("processor").view(I64)
        with when(word.acquire().equals(0)):
            word.release(select(has_avx2(f"{self._name}_{caller}"), 2, 1))
        return word.acquire().equals(2)

    def define_reset(self) -> None:
        bundle = self._bundle
        with function(f"{self._name}_reset", [word_type(is_signed=False)]) as (address,):
            state = Pointer.at(address.to(I64), U8)
            for at, lanes, used in spans(
                0, constant(bundle.state_offsets[-1]), self._lanes * F32.size
            ):
                (state + at).store(constant(0, U8.vector(lanes)), used)
            for index, (offset, value) in enumerate(
                zip(bundle.state_offsets, bundle.initial, strict=False)
            ):
                if (data := value.tobytes()).strip(b"\0"):
                    self._define_data(f"initial_{index}", data)
                    self._copy(self._data(f"initial_{index}"), state + offset, len(data))
                    self.weights_size += len(data)

    def define_error(self) -> None:
        address = word_type(is_signed=False)
        texts = ["no error", *self._bundle.errors, "unknown status"]
        with function(f"{self._name}_error", [I32], returns=address) as (status,):
            for code, text in enumerate(texts):
                self._define_data(f"text_{code}", text.encode(errors="replace") + b"\0", 1)
                with when(status.equals(code) | (code == len(texts) - 1)):
                    leave(self._data(f"text_{code}").address.to(address))


def _allows(variant: Variant, symbols: Mapping[str, Value]) -> Value:
    tests = [symbols[name].equals(value) for name, value in variant.fixed.items()]
    tests += [symbols[name] > 1 for name in variant.image.symbols]
    tests += [size_value(guard, symbols) >= 0 for guard in variant.image.guards.required]
    return functools.reduce(operator.and_, tests, constant(1, BOOL))
