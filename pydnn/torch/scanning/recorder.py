"""Recording a step. It runs on every call, so a known operation costs one look into a memo.

The memo goes from a function and its arguments to the nodes of its results.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import pydnn.graph as G
from pydnn.core.recent import Recent
from pydnn.core.sizes import guarding, substitute, symbols_in
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.refusal import (
    MOST_OPERATIONS,
    Refusal,
    current_place,
    mixing,
    too_large,
)
from pydnn.frontends.tracing.values import SharedRows, Traced, detached, joined
from pydnn.graph import Node
from pydnn.graph.graph import base_of
from pydnn.graph.operators.control import UNLIKE_ANY_SIZE
from pydnn.torch.scanning import overriding, surrogates
from pydnn.torch.scanning.branches import MOST_PATHS, Decision
from pydnn.torch.scanning.composites import COMPOSITES, DRAWING, traced_through
from pydnn.torch.scanning.draws import Draw, random_draw
from pydnn.torch.scanning.handouts import Handouts
from pydnn.torch.scanning.layout import Axis, RowAxes, parameters_for
from pydnn.torch.scanning.standins import LEFT_OVER, TYPES, Sizes, StandIn, stand_in
from pydnn.torch.scanning.surroundings import WRITE, FreeLengths, Surroundings, as_rows
from pydnn.torch.scanning.table import MEANINGS, Effect
from pydnn.torch.scanning.tape import reads_only_forms
from pydnn.torch.scanning.trees import leaves, mapped
from pydnn.torch.scanning.working_out import NUMBER, Outcome, on_examples, unknown, worked_out

BRANCHES = f"the step has more than {MOST_PATHS} paths; write some of its branches with torch.where"
AUTOCAST = "autocast cannot be compiled; keep the step in float32"
_ATOMS = {
    *(int, float, complex, bool, str, range, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_NONE = Effect.none
_INDEX, _ASSIGN = Tensor.__getitem__, Tensor.__setitem__
_COMPARISONS = {Tensor.__eq__, Tensor.__ne__}
_PLAIN = MEANINGS.keys() - _COMPARISONS - {Tensor.type}
_MOST_ENTRIES = 20_000

_memo = Recent[Hashable, Outcome](_MOST_ENTRIES)
_first_numbers = Recent[Hashable, list[object]](_MOST_ENTRIES)
"""By the place of an operation in its step."""


class _RowsWatch:
    """Notes whether a size was taken for the rows. Such a result holds only at their number."""

    def __init__(self, count: int) -> None:
        self.count, self.was_met = count, False

    def __contains__(self, size: object) -> bool:
        self.was_met |= size == self.count
        return size == self.count


class Recorder(TorchFunctionMode):
    def __init__(self, layout: RowAxes, code: object, free: FreeLengths) -> None:
        """`code` tells this step from others. With `free` lengths, one memo serves them all."""
        real, rows = layout.real, layout.rows
        self.stand_ins = Handouts()
        self.rows, self._code, self._count = rows, code, _RowsWatch(rows)
        self.batch = SharedRows(real, self._count, lambda x, axis: as_rows(x.node, axis))
        self.surroundings = Surroundings(real, free)
        self.draws: dict[tuple[int, Draw], tuple[Node, Axis]] = {}
        """The input that stands for each, by its number on a path."""
        self.is_over, self._is_batched = False, layout.is_batched
        self.needs_gradients = self._has_gradients = torch.is_grad_enabled()
        self._setting = real.char, rows == 1, torch.get_default_dtype()
        self.begin(())

    @property
    def sizes(self) -> Sizes:
        return ("rows", self.rows), *self.surroundings.lengths.items()

    def begin(self, choices: Sequence[bool]) -> None:
        """A run of the step, in which its first branches go as given, and the others are taken."""
        self.decisions: list[Decision] = []
        self.refusal: Refusal | None = None
        """The first, in case the step catches it and carries on."""
        self.with_own_gradients: set[Hashable] = set()
        """The values for which the step has turned gradients on."""
        self._adopted: dict[int, StandIn] = {}
        """For the step's own tensors, into which it has written its varying values."""
        self._choices, self._operations, self._drawn = choices, 0, 0

    def end(self) -> None:
        """From now on, a stand-in that lives has been kept by the step."""
        self.is_over, self.refusal, self._adopted = True, None, {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Some methods report only the type of their own tensor.
        options, is_varying = kwargs or {}, StandIn in types or StandIn in map(type, args)
        if is_varying and func in _PLAIN and not self._adopted:
            return self.record(func, args, options)
        if self._adopted and any(id(x) in self._adopted for x in leaves((args, options)).values()):
            args, options = mapped(lambda _, x: self._adopted.get(id(x), x), (args, options))
            is_varying = True
        if composite := (COMPOSITES if is_varying else DRAWING).get(func):
            result = traced_through(self, composite, args, options)
            if result is not NotImplemented:
                return result
        if is_varying or func is random_draw:
            return self.record(func, args, options)
        try:
            return self.surroundings.compute(func, args, options)
        except Refusal as refusal:
            raise self.noted(refusal) from None

    def noted(self, refusal: Refusal) -> Refusal:
        self.refusal = self.refusal or Refusal(refusal.cause, current_place())
        return self.refusal

    def refuse(self, refusal: Refusal) -> NoReturn:
        raise self.noted(refusal)

    def record(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._operations += 1
        try:
            if self._operations > MOST_OPERATIONS:
                raise too_large()
            if torch.is_autocast_enabled("cpu"):
                raise Refusal(AUTOCAST)
            is_plain = function in _PLAIN
            if function is _INDEX or function is _ASSIGN:
                args = self._with_plain_index(function, *args)
            if (
                not is_plain
                and (result := self._unlisted(function, args, options)) is not NotImplemented
            ):
                return result
            detaches = self._has_gradients and not torch.is_grad_enabled()
            key = function, self._setting, detaches, *map(self.key, args)
            if options:
                key += (*options, *map(self.key, options.values()))
            outcome = _memo.get(key) or _memo.get((key, self.rows))
            lengths = self.surroundings.lengths
            if outcome is None or (
                lengths and any(substitute(x, lengths) < 0 for x in outcome.guards)
            ):
                with torch._C.DisableTorchFunction():
                    return self._record_new(key, function, args, options, detaches)
            return self._results(outcome, function, args)
        except Refusal as refusal:
            raise self.noted(refusal) from None

    def value(self, x: Tensor) -> Traced:
        if type(x := self._adopted.get(id(x), x)) is StandIn:
            self.key(x)
            return x.variable.read().within(self.batch)
        return joined([Traced(node, None, self.batch) for node in self.surroundings.capture(x)[0]])

    def key(self, x: Any) -> object:
        if (kind := type(x)) is StandIn:
            if x.recorder is not self or self.is_over:
                raise Refusal(LEFT_OVER)
            return x.variable.read().key
        if kind in _ATOMS:
            return kind, x
        if isinstance(x, Tensor):
            return self.surroundings.capture(x)
        if isinstance(x, (tuple, list)):
            return kind, *map(self.key, x)
        if kind is slice:
            return kind, *map(_bound, (x.start, x.stop, x.step))
        if isinstance(x, np.number | np.bool_):
            return self.key(x.item())
        if isinstance(x, type) and x.__module__ == "torch":
            return x
        raise Refusal(f"an argument of type {kind.__name__} cannot be compiled; make it a tensor")

    def _with_plain_index(self, function: Any, x: Any, key: Any, *new: Any) -> tuple[Any, ...]:
        """A tensor that numbers the rows becomes a list, whose numbers the meaning can see."""

        def plain(item: Any) -> Any:
            is_fit = type(item) is Tensor and item.dtype is torch.int64 and item.ndim
            if is_fit and item.numel() == self.rows and self._is_batched:
                return item.tolist() if item.flatten().tolist() == [*range(self.rows)] else item
            return item.tolist() if type(item) is np.ndarray else item

        key = tuple(map(plain, key)) if type(key) is tuple else (plain(key),)
        if function is _ASSIGN and type(x) is StandIn:
            x.variable.expect_assignment(key)
        return x, key, *new

    def _results(self, outcome: Outcome, function: Any, args: tuple[Any, ...]) -> Any:
        values, container, effect, _ = outcome
        first: Any = args[0] if args else None
        if not self._has_gradients and torch.is_grad_enabled():
            self.with_own_gradients.update(x.key for x in values)
        if effect is _NONE and container is None:
            return stand_in(self, Holder(values[0]))
        if effect is Effect.same:
            return first
        if effect is Effect.write or effect is Effect.rebind:
            first = first if type(first) is StandIn else self._adopt(first)
            with G.for_any_rows():
                change = first.variable.write if effect is Effect.write else first.variable.rebind
                change(values[0].within(self.batch))
            return None if function is _ASSIGN else first
        base = first.variable if effect is Effect.view and type(first) is StandIn else None
        if function is _INDEX:
            return stand_in(self, Holder(values[0], base, key=args[1]))
        if container is None:
            return stand_in(self, Holder(values[0], base))
        return container([stand_in(self, Holder(value, base)) for value in values])

    def _adopt(self, tensor: Tensor) -> StandIn:
        loses_gradient = tensor.requires_grad and not torch.is_grad_enabled()
        if loses_gradient or not self.surroundings.temporaries.is_alone(tensor):
            raise Refusal(WRITE)
        self._adopted[id(tensor)] = stand_in(self, Holder(self.value(tensor)))
        return self._adopted[id(tensor)]

    def _record_new(
        self,
        key: Hashable,
        function: Any,
        args: tuple[Any, ...],
        options: dict[str, Any],
        detaches: bool,
    ) -> Any:
        meaning = MEANINGS[function]
        if options.get("inplace"):
            meaning = meaning._replace(effect=Effect.write)
        if meaning.takes_scalars and (lifted := self._with_scalars(function, args, options)):
            self._operations -= 1
            return self.record(function, *lifted)
        given = args
        if meaning.effect is Effect.write:
            with G.for_any_rows([*self.surroundings.lengths]):
                target = self.value(args[0])
            if detaches and not _is_detached(target):
                raise Refusal(WRITE)
            if type(args[0]) is not StandIn:  # the trial must not write into the real tensor
                given = stand_in(self, Holder(target)), *args[1:]
        self._count.was_met = False
        with guarding(self.surroundings.lengths | {"rows": UNLIKE_ANY_SIZE}) as guards:
            outcome = worked_out(function, meaning, (given, options), self.value, self.sizes)
            values = [*map(detached, outcome.values)] if detaches else outcome.values
        on_lengths = [each for each in guards.required if "rows" not in symbols_in(each)]
        outcome = outcome._replace(values=values, guards=on_lengths)
        _memo[(key, self.rows) if self._count.was_met else key] = outcome
        return self._results(outcome, function, args)

    def _with_scalars(self, function: Any, *given: Any) -> Any:
        """A number that changes between calls, such as a temperature, becomes a weight. As a
        constant, each of its values would be compiled."""
        operands = {path: x for path, x in leaves(given).items() if path != (1, "alpha")}
        numbers = {
            path: x for path, x in operands.items() if isinstance(x, int | float | np.number)
        }
        if not numbers or not any(
            isinstance(x, Tensor) and x.is_floating_point() for x in operands.values()
        ):
            return None
        place = self._code, self._operations, function
        if _first_numbers.setdefault(place, [*numbers.values()]) == [*numbers.values()]:
            return None
        real = TYPES[self.batch.real]
        scalars = {path: self.surroundings.lifted(float(x), real) for path, x in numbers.items()}
        return mapped(scalars.get, given)

    def _unlisted(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """The calls that are no plain functions of values."""
        if function is Tensor.__bool__:
            return self._decide(self.value(args[0]))
        if function in _COMPARISONS and args[1] is None:
            return function is Tensor.__ne__
        if function is random_draw:
            return self._draw(*args)
        if function is overriding.apply:
            return surrogates.applied(self, *args)
        if reads_only_forms(function, args, options):
            with torch._C.DisableTorchFunction():
                result = on_examples(function, args, options)[0]
            self.surroundings.temporaries.note(result, (), {})
            return result
        if function not in MEANINGS:
            raise unknown(function)
        return NotImplemented

    def _decide(self, x: Traced) -> bool:
        if x.axis is not None or set(x.shape) - {1}:
            raise mixing("a branch on this value", "write torch.where(condition, a, b)")
        condition = _condition(x.node)
        if (known := dict(self.decisions).get(condition)) is not None:
            return known
        if (count := len(self.decisions)) == MOST_PATHS:
            raise Refusal(BRANCHES)
        is_taken = self._choices[count] if count < len(self._choices) else True
        self.decisions.append(Decision(condition, is_taken))
        return is_taken

    def _draw(self, draw: Draw, like: Tensor) -> StandIn:
        """Its elements are independent, so any axis of the right size may hold the rows."""
        if (key := (self._drawn, draw)) not in self.draws:
            fitting = (a for a, n in enumerate(draw.shape) if n == self.rows and self._is_batched)
            axis = self.value(like).axis if type(like) is StandIn else next(fitting, None)
            (node,) = parameters_for(f"noise{len(self.draws)}", draw.shape, draw.dtype, axis)
            self.draws[key] = node, axis
        self._drawn += 1
        return stand_in(self, Holder(Traced(*self.draws[key], self.batch)))


def _bound(x: Any) -> int | None:
    """Of a slice."""
    if type(x) is StandIn:
        raise Refusal(NUMBER)
    return x if x is None else operator.index(x)


def _is_detached(x: Traced) -> bool:
    """A value without rows is one of the step's own new tensors."""
    is_free = x.dtype.kind not in "fc" or not x.has_rows
    return is_free or all(base_of(each.node).op == "detach" for each in x.parts)


@functools.lru_cache(256)
def _condition(x: Node) -> Node:
    with G.for_any_rows():
        return G.broadcast(G.reshape(G.cast(x, G.BOOL), [x.size]), [G.ROWS])
