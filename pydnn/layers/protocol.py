"""What a layer asks of a cell. Everything above runs cells through this alone."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import as_array

State: TypeAlias = tuple[Array, ...]
BoundStep: TypeAlias = tuple[Callable[[], object], Array]
"""A call that takes one step, and the array that it writes the output to."""


class AnyCell(Protocol):
    """A cell needs the four members below. A layer also uses these, where a cell has them:

    `run_sequence(x, state, lengths, reverse) -> (y, state)` replaces the loop over `step`.
        x is [T, N, feature_size], of any strides and *any type*: the cell refuses a wrong one.
        T and N may be 0. The state has the shapes and types of `initial_state(N)`. `lengths` is
        None or [N] int32 within 0..T; masks arrive as lengths. Row n takes the steps below
        lengths[n], from the last if `reverse`. y is [T, N, units], in input order and 0 past a
        row's length. The results are fresh, the arguments stay as they were, and many threads
        may call at once.

    `bind_step(x, state) -> (call, y)` is the fast way to stream.
        Each `call()` rereads x, [1, N, feature_size], advances the arrays of `state` in place and
        overwrites y, [1, N, units]. All are contiguous, and of types that have run before.

    `weights` (arrays by name), `macc` (multiply-adds a step), `state_size` and `comp_buf_size`
        (bytes), the last three for one row, fill the columns of `summary()`.
    """

    @property
    def units(self) -> int:
        """Channels of the output."""

    @property
    def feature_size(self) -> int:
        """Channels of the input."""

    def initial_state(self, N: int, /) -> State:
        """A tuple of fresh [N, width] arrays."""

    def step(self, x: Array, state: State, /) -> tuple[Array, State]:
        """From x, [N, feature_size], to y, [N, units], and the next state."""


def as_cell(name: str, cell: Any) -> AnyCell:
    members = ("units", "feature_size", "initial_state", "step")
    if missing := [member for member in members if not hasattr(cell, member)]:
        raise InvalidArguments(
            f"{name}: expected a cell, got {type(cell).__name__}, which lacks {', '.join(missing)}"
        )
    return cell


def has_attention(cell: AnyCell) -> bool:
    """Whether this is a built-in AUGRU, whose `run_sequence` also takes `attention=`."""
    return getattr(getattr(cell, "kind", None), "has_attention", False)


def initial_state(cell: AnyCell, N: int) -> State:
    state = cell.initial_state(N)
    if not isinstance(state, tuple | list) or any(np.shape(s)[:-1] != (N,) for s in state):
        raise InvalidArguments(
            f"initial_state: expected a tuple of [{N}, width] arrays, got {_shapes(state)}"
        )
    return tuple(state)


def checked_state(given: object, like: State, check_types: bool = True) -> State:
    """`given` as a tuple of arrays with the shapes and types of `like`."""
    if not isinstance(given, tuple | list) or len(given) != len(like):
        got = f"{len(given)} of them" if isinstance(given, tuple | list) else type(given).__name__
        raise InvalidArguments(
            f"state: expected a tuple of arrays with shapes {[s.shape for s in like]}, got {got}"
        )
    state = tuple([as_array("state", part) for part in given])
    for index, (part, model) in enumerate(zip(state, like, strict=True)):
        if part.shape != model.shape:
            raise InvalidArguments(
                f"state[{index}]: expected shape {model.shape}, got {part.shape}"
            )
        if check_types and part.dtype != model.dtype:
            raise InvalidArguments(f"state[{index}]: expected type {model.dtype}, got {part.dtype}")
    return state


def run_cell(
    cell: AnyCell, x: Array, state: State, lengths: Array | None, reverse: bool, **extra: Array
) -> tuple[Array, State]:
    """`run_sequence`, for a cell that has it and for one that has only `step`."""
    if hasattr(cell, "run_sequence"):
        return cell.run_sequence(x, state, lengths, reverse, **extra)
    T, N, _ = x.shape
    outputs = []
    state = tuple(s.copy() for s in state)
    for t in reversed(range(T)) if reverse else range(T):
        live = np.ones((N, 1), bool) if lengths is None else (t < lengths)[:, None]
        # The cell sees copies, which it may write to, and never sees what the padding holds.
        y, new = cell.step(_where(live, x[t]), tuple(s.copy() for s in state))
        if (got := _shapes((y, new))) != (expected := ((N, cell.units), _shapes(state))):
            raise InvalidArguments(f"step: expected (y, state) of shapes {expected}, got {got}")
        outputs.append(_where(live, y))
        state = tuple(np.where(live, a, b) for a, b in zip(new, state, strict=True))
    if not outputs:
        return np.zeros((0, N, cell.units), x.dtype), state
    return np.stack(outputs[::-1] if reverse else outputs), state


def _where(live: Array, values: Array) -> Array:
    return np.where(live, values, np.zeros_like(values))


def _shapes(value: Any) -> tuple[Any, ...]:
    return tuple(map(_shapes, value)) if isinstance(value, tuple | list) else np.shape(value)
