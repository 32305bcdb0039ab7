"""A scan under an exporter: one loop, whose length stays free.

The tape of a step is a pure function of its state, its input and the tensors that it closes over.
`torch.export` gets that as the body of PyTorch's own scan, and TorchScript as that of a loop.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydnn.frontends.tracing.refusal import Refusal
from pydnn.graph.operators.control import grouped
from pydnn.torch import private
from pydnn.torch.scanning.history import history_of
from pydnn.torch.scanning.loop import (
    Request,
    concatenated,
    forms_of,
    within_lengths,
    without_padding,
)
from pydnn.torch.scanning.modules import Observer, Snapshot
from pydnn.torch.scanning.rows import is_random, rows_of
from pydnn.torch.scanning.surroundings import target_of
from pydnn.torch.scanning.tape import (
    Tape,
    TapeSlot,
    TorchCall,
    checked_pair,
    reads_only_forms,
    spelling_of,
)
from pydnn.torch.scanning.trees import filled, leaves, mapped

_WATCHED_STEPS = 4

_units: list[object] = []
"""A traced graph points at the functions that it calls, and does not keep them alive."""


def is_exporting() -> bool:
    return not private.MISSING and (torch.compiler.is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def exported(request: Request) -> tuple[Any, Any]:
    """If the step is refused, its modules are as they were."""
    snapshot = Snapshot(history_of(request.step).modules)
    try:
        with Observer(snapshot, lambda _: None):
            return _looped(request) if request.lengths is None else _ragged(request)
    except Refusal:
        snapshot.restore()
        raise


def _taped(request: Request, state: Any) -> Tape:
    frame = mapped(lambda _, x: x[-1 if request.reverse else 0], request.xs)
    (tape := Tape()).record(request.step, state, frame)
    return tape


def _ragged(request: Request) -> tuple[Any, Any]:
    step, state, xs, _, lengths, _ = request
    assert lengths is not None
    rows = rows_of(_taped(request, state), lengths.shape[0])

    def masked(pair: Any, x: Any) -> tuple[Any, Any]:
        return within_lengths(request, rows, x[1], pair, checked_pair(step(pair[1], x[0])))

    xs = mapped(lambda p, x: without_padding(x, lengths) if (1, *p) in rows.separate else x, xs)
    times = torch.arange(request.steps)
    (last, _), ys = _looped(
        Request(masked, (state,) * 2, (xs, times), request.reverse, None, request.noise)
    )
    return last, ys


def _looped(request: Request, may_pause: bool = True) -> tuple[Any, Any]:
    first = _taped(request, request.state)
    state, y = first.results
    if forms_of(state) != forms_of(request.state):
        if not may_pause:
            raise Refusal("the state keeps changing its form")
        state, ys = _looped(request.after_first_step(state), may_pause=False)
        parts = mapped(lambda _, x: x[None], y), ys
        return state, concatenated(parts[:: -1 if request.reverse else 1])
    body = _TapedStep(first)
    for _ in range(_WATCHED_STEPS - 1):
        body.require_repeat(_taped(request, request.state))
    given = [[*leaves(each).values()] for each in (request.state, request.xs)]
    sequences = [x.flip(0) for x in given[1]] if request.reverse else given[1]
    results = (_scripted if torch._C._get_tracing_state() else _scanned)(body, given[0], sequences)
    lasts, stacks = grouped(results, [len(given[0])])
    stacks = tuple(y.flip(0) for y in stacks) if request.reverse else stacks
    return (
        filled(state, dict(zip(leaves(request.state), lasts, strict=True))),
        filled(y, dict(zip(leaves(y), stacks, strict=True))),
    )


class _TapedStep:
    """From the states, the inputs and `others`, it gives the next states and the outputs."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._given = tape, [*leaves(tape.given).values()]
        nexts = leaves(tape.returned[0])
        self._results = [
            *(nexts[path] for path in leaves(tape.given[0])),
            *leaves(tape.returned[1]).values(),
        ]
        if tape.kept or not all(type(x) is TapeSlot for x in (*self._given, *self._results)):
            raise Refusal("the step keeps its values, or its state is not made of tensors")
        self._calls, self.count = _repeated_calls(tape), len(self._results)
        varying = {*self._given}.union(*(call.results for call in self._calls))
        read = leaves([[call.arguments for call in self._calls], self._results]).values()
        self._others = [*dict.fromkeys(x for x in read if type(x) is TapeSlot and x not in varying)]
        self.others = [tape.tensors[slot.index] for slot in self._others]

    def require_repeat(self, tape: Tape) -> None:
        def summary(each: Tape) -> list[object]:
            closed_over = (id(each.tensors[slot.index]) for slot in each.closed_over)
            return [*(call.key for call in each.calls), *closed_over]

        if tape.kept or summary(tape) != summary(self._tape):
            raise Refusal("the step does something else from one time step to the next")

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """No result shares its memory, as PyTorch's scan demands."""
        tensors: list[Any] = [None] * len(self._tape.tensors)
        for slot, tensor in zip(itertools.chain(self._given, self._others), arguments, strict=True):
            tensors[slot.index] = tensor
        for call in self._calls:
            call(tensors)
        return tuple(_fresh(tensors[slot.index]) for slot in self._results)


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _repeated_calls(tape: Tape) -> list[TorchCall]:
    """Those that each step must make: what draws, writes or varies, and what that leads to."""

    def slots(tree: Any) -> set[TapeSlot]:
        return {x for x in leaves(tree).values() if type(x) is TapeSlot}

    written = slots([target_of(call.function, *call.arguments) for call in tape.calls])
    varying, outer, calls = slots(tape.given), {*tape.closed_over}, []
    for call in tape.calls:
        is_of_forms, read = reads_only_forms(call.function, *call.arguments), slots(call.arguments)
        is_written = not written.isdisjoint(call.results)
        if any(tape.tensors[x.index]._base is not None for x in written & {*call.results}):
            written |= read & outer
        if is_written or is_random(call) or (read & varying and not is_of_forms):
            if not call.results and call.function is not Tensor.__setitem__:
                raise Refusal(f"{spelling_of(call.function)} takes a value out of the step")
            varying.update(call.results)
            calls.append(call)
    if written & outer:
        raise Refusal("the step writes into a tensor that is not its own")
    return calls


def _scanned(
    body: _TapedStep, states: Sequence[Tensor], sequences: Sequence[Tensor]
) -> Sequence[Tensor]:
    if (operator := private.scan_operator()) is None or not states:
        raise Refusal("this release of PyTorch has no scan for such a step")
    groups = [*map(_fresh, states)], [*map(_fresh, sequences)], (*map(_fresh, body.others),)
    if torch.onnx.is_in_onnx_export():  # its derivative cannot be traced at free sizes
        groups = mapped(lambda _, x: x.detach(), groups)
    return operator(lambda *x: [*body(*x)], *groups)


def _scripted(
    body: _TapedStep, states: Sequence[Tensor], sequences: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The tracer inlines a scripted function, loops included. It cannot trace two at a time."""
    examples = *states, *(x[0] for x in sequences), *body.others
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        given = tuple(x.detach() for x in examples)
        step = torch.jit.trace(lambda *x: body(*x), given, check_trace=False)  # type: ignore[no-untyped-call]
        counts = len(states), len(sequences), len(body.others), body.count - len(states)
        (unit := torch._C.CompilationUnit()).define(
            _source(*counts),
            lambda name: {"step": step, "torch": torch}.get(name),  # type: ignore[arg-type, return-value]
        )
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]
    _units.append((unit, step))
    return unit.find_function("scan")(*states, *sequences, *body.others)


def _source(*counts: int) -> str:
    """For so many states, sequences, other operands and outputs."""
    h, x, w, y = (
        [f"{letter}{n}" for n in range(count)] for letter, count in zip("hxwy", counts, strict=True)
    )
    lines = [
        f"def scan({', '.join(h + x + w)}):",
        *(f"  all_{name} = []" for name in y),
        "  for t in range(x0.size(0)):",
        f"    {', '.join(h + y)}, = step({', '.join([*h, *(f'{name}[t]' for name in x), *w])})",
        *(f"    all_{name}.append({name})" for name in y),
        f"  return ({', '.join([*h, *(f'torch.stack(all_{name})' for name in y)])},)\n",
    ]
    return "\n".join(lines)
