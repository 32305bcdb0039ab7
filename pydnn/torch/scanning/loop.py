"""The plain loop: what a scan means, and what runs if its step cannot be compiled."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydnn.torch.context import is_eager
from pydnn.torch.scanning.draws import Noise
from pydnn.torch.scanning.rows import RowFinder, rows_of
from pydnn.torch.scanning.tape import Step, Tape, checked_pair
from pydnn.torch.scanning.trees import Path, filled, leaves, mapped


class Request(NamedTuple):
    """The checked arguments of `scan`."""

    step: Step
    state: Any
    xs: Any
    reverse: bool
    lengths: Tensor | None
    noise: Noise

    @property
    def steps(self) -> int:
        return self.noise.times.stop - self.noise.times.start

    def after_first_step(self, state: Any) -> "Request":
        rest = mapped(lambda _, x: x[:-1] if self.reverse else x[1:], self.xs)
        return self._replace(state=state, xs=rest, noise=self.noise.without_first(self.reverse))


def concatenated(outputs: Sequence[Any]) -> Any:
    """The stacked outputs of several runs of steps, as one."""
    if len(outputs) == 1:
        return outputs[0]
    tensors = [*map(leaves, outputs)]
    return mapped(lambda path, _: torch.cat([each[path] for each in tensors]), outputs[0])


def forms_of(tree: Any) -> dict[Path, Any]:
    found = leaves(tree).items()
    return {path: (x.shape, x.dtype) if isinstance(x, Tensor) else None for path, x in found}


def plain_loop(request: Request, rows: RowFinder | None = None) -> tuple[Any, Any]:
    step, state, xs, _, lengths, _ = request
    if request.steps == 0:
        _, y = checked_pair(step(state, mapped(lambda _, x: x.new_zeros(x.shape[1:]), xs)))
        return state, mapped(lambda _, x: x[None][:0], y)
    loop = PlainLoop(request, rows)
    if lengths is not None and rows is None:
        (tape := Tape()).record(step, *loop.arguments())
        loop.begin(tape)
    return loop.finish()


class PlainLoop:
    """A row that is beyond its length repeats its last real step, and the result is dropped.

    So the step never reads padding, whose NaN would reach the gradients as 0 · NaN.
    """

    def __init__(self, request: Request, rows: RowFinder | None = None) -> None:
        self._request, self._rows, lengths = request, rows, request.lengths
        self._state = self._argument = request.state
        self._outputs: dict[int, Any] = {}
        self.times = deque(range(request.steps)[:: -1 if request.reverse else 1])
        """Of the steps that are still to be taken."""
        self._inputs = {path: x.unbind() for path, x in leaves(request.xs).items()}
        self._unpadded = {
            path: without_padding(x, lengths).unbind()
            for path, x in leaves(request.xs).items()
            if lengths is not None and x.shape[1:2] == lengths.shape
        }
        self._is_idle = lengths is not None and is_eager() and not lengths.any()

    def arguments(self) -> tuple[Any, Any]:
        """Of the next step."""
        sequences = self._inputs | self._unpadded
        frames = {path: frames[self.times[0]] for path, frames in sequences.items()}
        return self._argument, filled(self._request.xs, frames)

    def begin(self, tape: Tape, rows: RowFinder | None = None) -> None:
        """Take the first step from a tape, which also shows where the rows are."""
        if (lengths := self._request.lengths) is None:
            return self.advance(*tape.results)
        self._rows = rows = rows or rows_of(tape, lengths.shape[0])
        # What mixes its rows, or only has their size, must reach the step as it was given.
        others = [path for path in self._unpadded if (1, *path) not in rows.separate]
        for path in others:
            del self._unpadded[path]
        if not others or (is_eager() and (self.times[0] < lengths).all()):
            self.advance(*tape.results)

    def advance(self, new: Any, y: Any) -> None:
        t, rows = self.times.popleft(), self._rows
        if self._request.lengths is None or rows is None:
            self._state = self._argument = new
            self._outputs[t] = y
            return
        if self._is_idle:
            new, y = mapped(lambda _, x: x.detach(), (new, y))
        before = self._state, self._argument
        (self._state, self._argument), self._outputs[t] = within_lengths(
            self._request, rows, t, before, (new, y)
        )

    def finish(self) -> tuple[Any, Any]:
        """Take the remaining steps, and give the last state and the stacked outputs."""
        while self.times:
            self.advance(*checked_pair(self._request.step(*self.arguments())))
        return self.so_far()

    def so_far(self) -> tuple[Any, Any]:
        outputs = [self._outputs[t] for t in sorted(self._outputs)]
        ys = [*map(leaves, outputs)]
        return self._state, mapped(
            lambda path, _: torch.stack([torch.as_tensor(y[path]) for y in ys]), outputs[0]
        )


def within_lengths(
    request: Request, rows: RowFinder, t: int | Tensor, before: Any, results: tuple[Any, Any]
) -> tuple[tuple[Any, Any], Any]:
    """A step's results, for the rows that take it. The state is a pair: what has been reached, and
    what the next step gets."""
    lengths = request.lengths
    assert lengths is not None
    running, goes_on = t < lengths, t + 1 < lengths
    states, arguments = (leaves((each,)) for each in before)

    def masked(path: Path, x: Tensor) -> Tensor:
        return _where(running, rows.axes[path], x, states.get(path, x.new_zeros(())))

    def held(path: Path, x: Tensor) -> Tensor:
        is_held = path in rows.separate and not request.reverse
        return _where(goes_on, rows.axes[path], x, arguments[path]) if is_held else x

    state, y = mapped(masked, results)
    return (state, mapped(held, (state,))[0]), y


def without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """A row without any step borrows from the longest."""
    lengths = lengths.to(x.device, torch.int64)
    rows = torch.where(lengths > 0, torch.arange(x.shape[1], device=x.device), lengths.argmax())
    times = torch.arange(x.shape[0], device=x.device)[:, None]
    return x[torch.minimum(times, lengths[rows] - 1), rows]


def _where(condition: Tensor, axis: int, new: Tensor, old: Tensor) -> Tensor:
    shape = -1, *[1] * (new.ndim - 1 - axis)
    return torch.where(condition.to(new.device).reshape(shape), new, old)
