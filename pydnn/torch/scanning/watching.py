"""The first call of a new step is the plain loop, watched.

No search can find all that a step may keep, so this looks at what it does. A step is pure if it
makes the same calls whenever it takes the same path, keeps none of its values, and draws only from
PyTorch. Its cell then comes from the tape of the first step. If it is not, the loop simply goes on,
and nothing is lost.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pydnn.frontends.tracing.generators import GLOBAL_GENERATORS, Draws
from pydnn.frontends.tracing.refusal import (
    ADVICE,
    Refusal,
    current_place,
    place_of_error,
    place_of_function,
)
from pydnn.torch.scanning.checked_tape import CheckedTape
from pydnn.torch.scanning.history import code_of
from pydnn.torch.scanning.layout import layouts_of
from pydnn.torch.scanning.loop import PlainLoop, Request, forms_of
from pydnn.torch.scanning.modules import Attribute, Observer, Snapshot
from pydnn.torch.scanning.recorder import Recorder
from pydnn.torch.scanning.surroundings import DRAW
from pydnn.torch.scanning.tape import Tape, with_tensors
from pydnn.torch.scanning.tracing import Trace, trace
from pydnn.torch.scanning.trees import leaves, mapped
from pydnn.torch.workspaces import return_freed_memory

KEEPS = (
    "the step keeps one of its values in a variable, a list or an attribute; "
    "put that value in the state or the outputs"
)
_STEPS_BETWEEN_TRIMS = 128
_CHANGES = (
    "the step does something else from one time step to the next; "
    "put what changes in the state, or pass it in xs"
)


class Impurity(Refusal):
    """The step depends on Python values that it changes."""


class Watch:
    def __init__(self, request: Request, snapshot: Snapshot) -> None:
        self.loop, self._request, self._snapshot = PlainLoop(request), request, snapshot
        self._draws = Draws(GLOBAL_GENERATORS)
        self._first = self._next_tape()
        self._tapes = {self._first.choices: self._first}
        """The first of each path."""

    @property
    def branches(self) -> bool:
        return bool(self._first.choices)

    @property
    def draws(self) -> bool:
        return self._first.drawn > 0

    def stored(self) -> list[Attribute]:
        """Where the first step has put its values in modules, if it has kept no others."""
        tape, found = self._first, dict[Attribute, set[int]]()
        for attribute, _ in self._snapshot.changes():
            held = leaves(attribute.holder.get(attribute.name)).values()
            if kept := tape.kept.keys() & map(id, held):
                found[attribute] = kept
        if tape.kept.keys() != set[int]().union(*found.values()):
            return []
        for each in found:
            each.holder[each.name] = mapped(lambda _, x: tape.behind(x), each.holder[each.name])
        return [*found]

    def changes_form(self) -> bool:
        """Whether the first step has returned its state in another form."""
        return forms_of(self._request.state) != forms_of(self._first.results[0])

    def first_step_alone(self) -> tuple[Any, Any]:
        self.loop.begin(self._first)
        return self.loop.so_far()

    def first_step(self) -> Trace:
        """Of a step that branches, this shows one path."""
        try:
            self._check(self._first, self._draws)
            traced = self._traced(is_replay=True)
        except Refusal:
            self.loop.begin(self._first)
            raise
        self.loop.begin(self._first, traced.rows)
        return traced

    def further_steps(self, count: int, generators: Sequence[Any]) -> None:
        """Up to so many more, with an eye on these generators besides the global ones."""
        draws = Draws([*GLOBAL_GENERATORS, *generators])
        for done in range(1, 1 + min(count, len(self.loop.times))):
            if done % _STEPS_BETWEEN_TRIMS == 0:  # tapes leave holes between what autograd keeps
                return_freed_memory()
            self.loop.advance(*(tape := self._next_tape()).results)
            first = self._tapes.setdefault(tape.choices, tape)
            is_astray = tape is first and not all(map(tape.forks_from, self._tapes.values()))
            if tape.refusal or tape.kept or is_astray or not tape.repeats(first):
                self._check(tape, draws)
                raise Impurity(_CHANGES, tape.departure(first) or self._start)
        if draws.have_happened():
            raise Refusal(DRAW, self._start)

    def all_paths(self) -> Trace:
        """No tape shows a path that the data has not taken, so this runs the step itself."""
        return self._traced(is_replay=False)

    @property
    def _start(self) -> str:
        return place_of_function(self._request.step)

    def _next_tape(self) -> CheckedTape:
        tape = CheckedTape(self._request.noise, self.loop.times[0])
        with Observer(self._snapshot, tape.note):
            tape.record(self._request.step, *self.loop.arguments())
        return tape

    def _check(self, tape: CheckedTape, draws: Draws) -> None:
        if draws.have_happened():
            raise Refusal(DRAW, self._start)
        if tape.refusal:
            raise tape.refusal
        if tape.kept:
            raise Refusal(KEEPS, tape.origin(next(iter(tape.kept.values()))) or self._start)

    def _traced(self, is_replay: bool) -> Trace:
        """By the first layout that works. Of the refusals, the latest in the step counts."""
        request, refusals = self._request, dict[int, Refusal]()
        try:
            layouts = layouts_of(request)
        except Refusal as error:
            raise Refusal(error.cause, self._start) from None
        for layout in layouts:
            replay, recorder = _Replay(self._first), Recorder(layout, code_of(request.step), {})
            given = request._replace(step=replay) if is_replay else request
            snapshot = None if is_replay else Snapshot(self._snapshot.modules)
            try:
                traced = trace(given, layout, recorder, snapshot)
            except Exception as error:
                refusal = error if isinstance(error, Refusal) else _failure(error)
                # In a replay, the only code of the user's is that of an autograd.Function.
                place = refusal.place if refusal.place != current_place() else None
                taped = [*self._first.places, None][replay.position] if is_replay else None
                refusals[replay.position] = Refusal(refusal.cause, place or taped or self._start)
            else:
                if recorder.stand_ins.survivors():
                    raise Refusal(KEEPS, self._start)
                return traced
        raise refusals[max(refusals)]


def _failure(error: Exception) -> Refusal:
    """The step has run on real tensors, so it fails for want of their elements."""
    place = place_of_error(error)
    return Refusal(f"this line does not work on tensors without data ({error}); {ADVICE}", place)


class _Replay:
    """A tape as a step. Work on closed-over tensors alone is not done again."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self.position = tape, 0

    def __call__(self, state: Any, x: Any) -> Any:
        tape, tensors = self._tape, [*self._tape.tensors]
        given = zip(leaves(tape.given).values(), leaves((state, x)).values(), strict=True)
        for slot, tensor in given:
            tensors[slot.index] = tensor
        for call in tape.calls:
            if call.is_varying:
                with torch.set_grad_enabled(call.has_gradients):
                    call(tensors)
            self.position += 1
        return with_tensors(tape.returned, tensors)
