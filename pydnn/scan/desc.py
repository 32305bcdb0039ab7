"""`ScanDesc`: a user's step, and the tensors that it runs on."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import pydnn.graph as G
from pydnn.core.dtypes import DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc
from pydnn.core.values import flag, integer
from pydnn.frontends.tracing.refusal import Refusal, place_of_function, unwrapped
from pydnn.frontends.tracing.step import trace
from pydnn.scan.cell import TracedCell

Tensors = Mapping[str, object]
Groups = Mapping[str, Mapping[str, MemoryDesc]]

_REALS = (DataType.f32, DataType.f64)
_DISCRETE = (DataType.bool, DataType.s32, DataType.s64)
_LEADING = {"inputs": ("T", "MB"), "states": ("MB",), "rows": ("MB",), "weights": ()}


class ScanDesc:
    """A recurrent cell, given as a NumPy function for one step of all rows.

    The dicts map names to arrays or `MemoryDesc`s: `inputs` are [T, MB, …], `states` and `rows`
    [MB, …], and `weights` belong to no row. `step` gets them all as keywords, inputs without their
    first axis. It returns a dict with each state's next value; its other entries are outputs.
    The step is traced here, and what it closes over is frozen.
    """

    step: Callable[..., Mapping[str, Any]]
    cell: TracedCell
    T: int
    MB: int
    sizes: tuple[int, ...] = ()
    """The values of the cell's other symbols."""

    def __init__(
        self,
        step: Callable[..., Mapping[str, Any]],
        *,
        inputs: Tensors,
        states: Tensors,
        weights: Tensors,
        rows: Tensors | None = None,
        reverse: bool = False,
        with_lengths: bool = False,
    ) -> None:
        if not callable(step):
            raise InvalidArguments(f"step: expected a function, got {type(step).__name__}")
        reverse, with_lengths = flag("reverse", reverse), flag("with_lengths", with_lengths)
        given = (inputs, states, {} if rows is None else rows, weights)
        groups = {role: _described(role, each) for role, each in zip(_LEADING, given, strict=True)}
        T, MB = _sizes(groups)
        _check_types(groups)
        if clash := _clash(groups, ()):
            raise InvalidArguments(clash)
        traced, outputs = trace(step, _parameters(groups), MB)
        if clash := _clash(groups, outputs):
            raise Refusal(clash, place_of_function(step))
        cell = TracedCell(traced, outputs, reverse, with_lengths)
        vars(self).update(step=step, cell=cell, T=T, MB=MB)

    @property
    def name(self) -> str:
        """The step's, for the log."""
        step = unwrapped(self.step)
        return getattr(step, "__name__", type(step).__name__)

    @property
    def reverse(self) -> bool:
        return self.cell.reverse

    @property
    def with_lengths(self) -> bool:
        return self.cell.with_lengths

    @property
    def dtype(self) -> DataType:
        return self.cell.dtype

    def resized(self, *, T: int | None = None, MB: int | None = None) -> "ScanDesc":
        """The same cell at other sizes. Nothing is traced or compiled again."""
        T = self.T if T is None else integer("T", T)
        return desc_of(self.step, self.cell, T, self.MB if MB is None else integer("MB", MB))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a descriptor does not change; make another with a new {name}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScanDesc):
            return NotImplemented
        return (self.cell, self.T, self.MB) == (other.cell, other.T, other.MB)

    def __hash__(self) -> int:
        return hash((self.cell, self.T, self.MB))

    def __repr__(self) -> str:
        options = "".join(
            f", {name}=True" for name in ("reverse", "with_lengths") if getattr(self, name)
        )
        head = f"ScanDesc({self.name}, T={self.T}, MB={self.MB}{options})"
        return f"{head}\n{G.listing(self.cell.step.graph)}"


def desc_of(
    step: Callable[..., Any], cell: TracedCell, T: int, MB: int, sizes: tuple[int, ...] = ()
) -> ScanDesc:
    """For a step that has been traced."""
    desc = object.__new__(ScanDesc)
    vars(desc).update(step=step, cell=cell, T=T, MB=MB, sizes=sizes)
    return desc


def _described(role: str, tensors: object) -> dict[str, MemoryDesc]:
    if not isinstance(tensors, Mapping):
        raise InvalidArguments(f"{role}: expected a dict of arrays, got {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str) or name[:1] in "%":  # which begins the engine's own
            raise InvalidArguments(f"{role}: expected names as keys, got {name!r}")
    return {name: MemoryDesc.of(name, tensor) for name, tensor in tensors.items()}


def _sizes(groups: Groups) -> tuple[int, int]:
    if not groups["inputs"]:
        raise InvalidArguments("inputs: expected at least one, which tells T; got none")
    sizes: dict[str, int] = {}
    for role, leading in _LEADING.items():
        for name, md in groups[role].items():
            expected = ", ".join(f"{n}={sizes[n]}" if n in sizes else n for n in leading)
            found = [sizes.setdefault(n, size) for n, size in zip(leading, md.dims, strict=False)]
            if len(found) < len(leading) or found != [*md.dims[: len(leading)]]:
                raise InvalidArguments(f"{name}: expected shape ({expected}, ...), got {md.dims}")
            if 0 in md.dims[len(leading) :]:
                raise InvalidArguments(f"{name}: expected some channels, got shape {md.dims}")
    return sizes["T"], sizes["MB"]


def _check_types(groups: Groups) -> None:
    types = [md.dtype for group in groups.values() for md in group.values()]
    reals = [dtype for dtype in types if dtype in _REALS][:1]
    allowed = [*(reals or _REALS), *_DISCRETE]
    for group in groups.values():
        for name, md in group.items():
            if md.dtype not in allowed:
                raise InvalidArguments(
                    f"{name}: expected type {' or '.join(allowed)}, got {md.dtype}; "
                    "all floats of a scan share one type"
                )
    if not reals:
        raise InvalidArguments("states: expected some f32 or f64 tensor in the scan, got none")


def _clash(groups: Groups, outputs: tuple[str, ...]) -> str | None:
    names = [name for group in groups.values() for name in group]
    names += [*outputs, *(f"dst_{name}" for name in groups["states"])]
    counts = Counter([*names, *(f"diff_{name}" for name in names), "workspace", "lengths"])
    if (name := next((name for name, count in counts.items() if count > 1), None)) is None:
        return None
    return (
        f"the name {name!r} would stand for two tensors; rename one, and keep clear of "
        "dst_<state>, diff_<tensor>, workspace and lengths"
    )


def _parameters(groups: Groups) -> G.Step:
    """A step that has no results yet."""
    inputs, states, rows, weights = (
        tuple(
            G.parameter(name, (G.ROWS,) * bool(axes) + md.dims[len(axes) :], md.dtype.numpy)
            for name, md in groups[role].items()
        )
        for role, axes in _LEADING.items()
    )
    return G.Step(inputs, states, rows, weights, (), ())
