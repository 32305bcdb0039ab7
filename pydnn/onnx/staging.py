"""Runs a body: as one native program if it can, and otherwise as several with NumPy between them.

Where to divide is found by trying. If a graph cannot reach past an operation, the body is cut
before it, so that what it needs becomes an input. If that is not enough, it runs in `host`.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from pydnn.codegen.program import Timing
from pydnn.core.errors import InvalidArguments, Unimplemented, blaming
from pydnn.frontends.onnx.model import Body, Constants, Interrupted, Operation
from pydnn.onnx.compiled import Compiled, OnValues, Values, unchecked
from pydnn.onnx.engines import Engines
from pydnn.onnx.parts import Subgraph
from pydnn.onnx.store import ModelStore

_SELECTIONS = ("NonZero", "Compress")


def _refuse(op: Operation, unsupported: str) -> OnValues:
    raise Unimplemented(unsupported)


class Tools(NamedTuple):
    engines: Engines
    store: ModelStore = ModelStore()
    fallback: Callable[[Operation, str], OnValues] = _refuse
    """Runs an operation that pydnn lacks for the reason given, on the values that it reads."""


class _Segment(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    call: OnValues
    op: Operation | None = None
    """The one that runs in NumPy."""


class _Division(NamedTuple):
    """Where a body is divided."""

    cuts: frozenset[Operation] = frozenset()
    hosted: Mapping[Operation, OnValues] = {}
    passed: frozenset[str] = frozenset()
    """Values that segments pass on, though each could work them out from constants."""

    @property
    def has_sizes_from_data(self) -> bool:
        is_sized = any(op.name in ("Loop", *_SELECTIONS) for op in self.hosted)
        return is_sized or bool(self.cuts - self.hosted.keys())


class Staged:
    """It takes the body's inputs, and gives its outputs, which are fresh unless it `is_nested`.
    Any number of threads may call it."""

    def __init__(
        self,
        part: Subgraph,
        outputs: Sequence[str],
        tools: Tools,
        check: Callable[[Values], None] = unchecked,
        is_nested: bool = False,
    ) -> None:
        self._part, self._outputs, self._tools, self._check = part, outputs, tools, check
        self._is_nested = is_nested
        self._compiled: dict[object, Compiled] = {}
        self._arrays: dict[str, Any] = {}
        whole = Compiled(part, tools.engines, tools.store, check)
        self.recall, self.native = whole.recall, whole.native
        """Shorter ways, for inputs like some that one native program has served."""
        self._state: tuple[Compiled | None, _Division, Sequence[_Segment]] = whole, _Division(), ()
        if segments := tools.store.read(part.name, "segments"):
            self._state = None, _Division(), [self._segment(*each) for each in segments]
        elif segments is None:
            if {name for op in part.body().operations for name in op.outputs} >= {*outputs}:
                tools.store.write([], part.name, "segments")
            else:
                self._divide(_Division())

    def __call__(self, values: Values) -> list[Any]:
        while True:
            whole, division, segments = self._state
            try:
                return whole(values) if whole else self._in_segments(segments, values, None)
            except Interrupted as interruption:
                self._divide(self._finer(division, interruption.op, interruption.unsupported))

    def _divide(self, division: _Division) -> None:
        """Segments that are all native need no parsing, so the next process is told of them."""
        self._state = _, _, segments = None, division, [*self._segments(division)]
        if not division.hosted:
            names = [(x.inputs, x.outputs, division.has_sizes_from_data) for x in segments]
            self._tools.store.write(names or None, self._part.name, "segments")

    def profile(self, values: Values) -> list[Timing]:
        self(values)
        whole, _, segments = self._state
        if whole:
            return whole.profile(values)
        timings: list[Timing] = []
        self._in_segments(segments, values, timings)
        return timings

    def _in_segments(
        self, segments: Sequence[_Segment], values: Values, timings: list[Timing] | None
    ) -> list[Any]:
        self._check(values)
        known = dict(zip(self._part.inputs, values, strict=True))
        for inputs, outputs, call, op in segments:
            arguments = [known[x] if x in known else self._constant(x) for x in inputs]
            start = time.perf_counter()
            try:
                results = call(arguments)
            except Exception:
                if op is None:
                    raise
                with blaming(f"{op.label}: it cannot run on these inputs"):
                    raise
            if any(outputs[len(results) :]):
                raise InvalidArguments(f"nothing gives a value for {outputs[-1]!r}")
            known.update(zip(outputs, results, strict=False))
            if timings is not None and isinstance(call, Compiled):
                timings += call.profile(arguments)
            elif timings is not None and op is not None:
                timings.append(Timing(op.name, (op.label,), False, time.perf_counter() - start))
        results = [known[x] if x in known else self._constant(x) for x in self._outputs]
        if self._is_nested:
            return results
        return [y.copy() if isinstance(y, ndarray) else copy.deepcopy(y) for y in results]

    def _constant(self, name: str) -> Any:
        if name not in self._arrays:
            self._arrays[name] = array_of(self._part.body().constants, name)
        return self._arrays[name]

    def _finer(self, division: _Division, op: Operation, unsupported: str) -> _Division:
        from pydnn.frontends.onnx.table import OPERATORS  # These import onnx.
        from pydnn.onnx import host

        cuts, hosted, passed = division
        nested = functools.partial(_nested, (self._part.name, op.outputs), self._tools)
        if not unsupported and op.name in _SELECTIONS and not op.function:
            # A model has dozens of these, and each try reads it again.
            body = self._part.body()
            later = body.operations[body.operations.index(op) :]
            alike = (x for x in later if x.name == op.name and host.has(x) and not x.function)
            calls = {x: host.call(x, body.constants, nested) for x in alike}
            return division._replace(hosted={**hosted, **calls})
        if not unsupported and op not in cuts:
            return division._replace(cuts=cuts | {op})
        if host.has(op) and (op.function or not unsupported or op.name in OPERATORS):
            call = host.call(op, self._part.body().constants, nested)
        elif not unsupported and not passed.issuperset(op.reads):
            return division._replace(passed=passed | {*op.reads})
        else:
            call = self._tools.fallback(
                op, unsupported or f"{op.label}: too much data decides a shape"
            )
        return division._replace(hosted={**hosted, op: call})

    def _segments(self, division: _Division) -> Iterator[_Segment]:
        """What is made of constants alone belongs to each segment that needs it."""
        body, (cuts, hosted, passed) = self._part.body(), division
        special = cuts | hosted.keys()
        varying, groups = {*body.inputs}, [list[Operation]()]
        for op in body.operations:
            if op in special or varying & {*op.reads} or passed & {*op.outputs}:
                varying.update(op.outputs)
                groups += [[]] if op in special else []
                groups[-1].append(op)
                groups += [[]] if op in hosted else []
        known = [*body.inputs]
        for index, group in enumerate(groups):
            if group and (op := group[0]) in hosted:
                yield from self._native(
                    division, known, [x for x in op.reads if x not in body.constants]
                )
                yield _Segment(op.reads, op.outputs, hosted[op], op)
                known += filter(None, op.outputs)
            elif group:
                later = {x for ops in groups[index + 1 :] for op in ops for x in op.reads}
                later.update(body.outputs)
                yield from self._native(
                    division, known, [y for op in group for y in op.outputs if y in later]
                )
        yield from self._native(
            division, known, [y for y in body.outputs if y not in body.constants]
        )

    def _native(
        self, division: _Division, known: list[str], wanted: Sequence[str]
    ) -> Iterator[_Segment]:
        """The segment that adds what is wanted to what is known, if any is needed."""
        if not (outputs := tuple(name for name in dict.fromkeys(wanted) if name not in known)):
            return
        operations = self._part.body().part(known, outputs).operations
        reads = {name for op in operations for name in op.reads}
        inputs = tuple(name for name in known if name in reads)
        yield self._segment(inputs, outputs, division.has_sizes_from_data)
        known += outputs

    def _segment(
        self, inputs: tuple[str, ...], outputs: tuple[str, ...], from_data: bool
    ) -> _Segment:
        whole, tools, key = self._part, self._tools, (inputs, outputs, from_data)
        if key not in self._compiled:
            body = functools.cache(lambda: whole.body().part(inputs, outputs))
            part = Subgraph((whole.name, inputs, outputs), inputs, body, whole.ports, from_data)
            self._compiled[key] = Compiled(part, tools.engines, tools.store)
        return _Segment(inputs, outputs, self._compiled[key])


def _nested(owner: object, tools: Tools, name: str, body: Body) -> Staged:
    return Staged(
        Subgraph((owner, name), body.inputs, lambda: body), body.outputs, tools, is_nested=True
    )


def array_of(constants: Constants, name: str) -> Any:
    import pydnn.graph as G

    value = constants[name]
    return G.evaluate(G.Graph((), (value,)), [])[0] if isinstance(value, G.Node) else value
