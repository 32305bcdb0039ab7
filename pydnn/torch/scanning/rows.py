"""Which axes hold the rows, in a step that could not be traced.

Sizes do not tell: a state [layers, rows, units] may have as many layers as rows. So the step's tape
is run again with one row disturbed, to see where that shows. No code of the user's runs for this.
"""

import contextlib
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pydnn.core.errors import InvalidArguments
from pydnn.torch.scanning.tape import Tape, TapeSlot, TorchCall, name_of_call, with_tensors
from pydnn.torch.scanning.trees import Path, leaves

_RANDOM = re.compile(
    "rand|bernoulli|normal_?$|uniform|exponential|multinomial|poisson|gumbel|dropout"
)
_STATE, _OTHER = 0, 1
"""The first key of a path in (state, x), or in (state, y)."""

Shares: TypeAlias = dict[Path, dict[int, float]]
"""For results and their axes, how much of a change stays in the disturbed row."""


class RowFinder(NamedTuple):
    axes: Mapping[Path, int]
    """Of each tensor in (state, y)."""
    separate: Collection[Path]
    """The tensors in (state, x) of which each row affects that row alone."""


def rows_of(tape: Tape, count: int) -> RowFinder:
    """For a batch of so many rows."""
    shapes = {path: getattr(x, "shape", ()) for path, x in leaves(tape.results).items()}
    choices = {path: _axes_of(shape, count) for path, shape in shapes.items()}
    if wrong := [tuple(shapes[path]) for path, axes in choices.items() if not axes]:
        raise InvalidArguments(
            f"lengths: expected each state and output to have {count} rows, "
            f"got one of shape {wrong[0]}"
        )
    first = {path: axes[0] for path, axes in choices.items()}
    if not isinstance(count, int) or count == 1:
        return RowFinder(first, leaves(tape.given))
    # On a thread of its own, no tracer or transform of the caller's sees the trials.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_found_by_trial, tape, count, choices).result()


def _axes_of(shape: Collection[int], count: int) -> list[int]:
    """An exporter would tie the batch to every size that it is compared with."""
    alike = [axis for axis, size in enumerate(shape) if repr(size) == repr(count)]
    return alike or [axis for axis, size in enumerate(shape) if size == count]


def _found_by_trial(tape: Tape, count: int, choices: dict[Path, list[int]]) -> RowFinder:
    trials, separate = _Trials(tape, count), set[Path]()
    given = {path: x for path, x in leaves(tape.given).items() if type(x) is TapeSlot}
    evidence = {path: dict.fromkeys(axes, 0.0) for path, axes in choices.items()}

    def narrow(path: Path, axis: int) -> bool:
        """If this can be the axis of the rows, keep only the choices that agree with it."""
        shares = trials.shares(given[path], axis, choices)
        left = {p: [a for a, share in each.items() if share == 1] for p, each in shares.items()}
        if path[0] == _STATE:
            left[path] = [axis] if axis in left.get(path, [axis]) else []
        else:
            for result, each in shares.items():
                evidence[result] = {a: evidence[result][a] + share for a, share in each.items()}
        if all(left.values()):
            choices.update(left)
            separate.add(path)
        return path in separate

    shapes = {path: trials.tensors[slot.index].shape for path, slot in given.items()}
    inputs = [path for path in given if path[0] == _OTHER and shapes[path][:1] == (count,)]
    for path in sorted(inputs, key=lambda path: -len(shapes[path])):
        narrow(path, 0)
    states = [path for path in given if path[0] == _STATE and path in choices]
    while states:
        states.remove(path := min(states, key=lambda path: len(choices[path])))
        for axis in choices[path]:
            if axis in _axes_of(shapes[path], count) and narrow(path, axis):
                break
    axes = {path: max(each, key=evidence[path].__getitem__) for path, each in choices.items()}
    return RowFinder(axes, separate)


class _Trials:
    def __init__(self, tape: Tape, count: int) -> None:
        self._tape, self._count = tape, count
        self._generator = torch.Generator().manual_seed(0)
        self.tensors = [*map(self._plain, tape.tensors)]
        self._undisturbed = self._run(self.tensors)

    def shares(self, slot: TapeSlot, axis: int, choices: Mapping[Path, list[int]]) -> Shares:
        """For the results that change when the first or the last row does."""
        shares: Shares = {}
        for row, sign in (0, 1), (self._count - 1, -1):
            tensors = [*self.tensors]
            tensors[slot.index] = _disturbed(tensors[slot.index], axis, row, sign)
            for path, y in self._run(tensors).items():
                change = (y.double() - self._undisturbed.get(path, y).double()).abs()
                change = change.nan_to_num(0.0, 1.0) + (y.isnan() != self._is_nan(path, y))
                for each in choices[path] if change.any() else ():
                    by_row = change.movedim(each, 0).reshape(self._count, -1).sum(1)
                    is_apart = by_row.count_nonzero() == 1 and by_row[row] > 0
                    share = 1.0 if is_apart else min(float(by_row[row] / by_row.sum()), 0.999)
                    known = shares.setdefault(path, {})
                    known[each] = min(known.get(each, 1.0), share)
        return shares

    def _is_nan(self, path: Path, y: Tensor) -> Tensor:
        return self._undisturbed.get(path, y).isnan()

    def _plain(self, tensor: Tensor) -> Any:
        """A copy on the CPU. A tracer's tensor, which has no elements, gets random ones."""
        with contextlib.suppress(RuntimeError, TypeError, NotImplementedError):
            is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
            return torch.from_numpy((tensor.float() if is_narrow else tensor).numpy(force=True))
        sizes: Any = tensor.shape
        shape = [int(size.node.hint if type(size) is torch.SymInt else size) for size in sizes]
        return torch.rand(shape, generator=self._generator).to(tensor.dtype)

    def _run(self, given: list[Tensor]) -> dict[Path, Tensor]:
        """Nothing, if a call refuses its new arguments."""
        tensors = [x.clone() for x in given]
        with contextlib.suppress(Exception):
            for call in self._tape.calls:
                name = name_of_call(call.function)
                if "dropout" in name:
                    tensors[call.results[0].index] = with_tensors(call.arguments, tensors)[0][0]
                elif call.is_varying and _computes(call) and not is_random(call):
                    call(tensors)
            results = leaves(with_tensors(self._tape.returned, tensors))
            return {path: y.abs() if y.is_complex() else y for path, y in results.items()}
        return {}


def is_random(call: TorchCall) -> bool:
    return bool(_RANDOM.search(name_of_call(call.function)))


def _computes(call: TorchCall) -> bool:
    """Unlike `item`, `backward` and `register_hook`."""
    return bool(call.results) or call.function is Tensor.__setitem__


def _disturbed(tensor: Tensor, axis: int, row: int, sign: int) -> Tensor:
    """Floats move far enough to cross a threshold. Integers may be indices, and become 0 or 1."""
    part = (tensor := tensor.clone()).select(axis, row)
    is_discrete = not (part.is_floating_point() or part.is_complex())
    part.copy_(part == 0 if is_discrete else part + sign * (3 + part.abs()))
    return tensor
