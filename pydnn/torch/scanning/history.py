"""What is known of the steps that have been watched, so that a later call need only trace once."""

import functools
import weakref
from collections import Counter
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from pydnn.core.recent import Recent
from pydnn.frontends.tracing.refusal import unwrapped
from pydnn.scan.cell import TracedCell
from pydnn.scan.families import Family
from pydnn.torch.scanning.layout import Placement, RowAxes
from pydnn.torch.scanning.modules import Attribute
from pydnn.torch.scanning.surroundings import FreeLengths, free_lengths
from pydnn.torch.scanning.tape import Step

_VALUES = (Tensor, int, float, str, type(None), np.ndarray, np.generic)
_DEPTH, _WIDTH = 4, 64
_FULL_WATCHES, _MOST_FORMS = 8, 64


class History:
    """Of one step: its code, with the objects that it closes over. Tensors and numbers do not
    count, so a function that `forward` defines anew on each call is still the same step."""

    def __init__(self) -> None:
        self.code: object = None
        self.holders: list[weakref.ref[Any]] = []
        self.cells = weakref.WeakSet[TracedCell]()
        """Those that it has been seen to compute at every time step."""
        self.placements: list[Placement] = []
        """Where it has had its rows, the latest first."""
        self.attributes: dict[Attribute, None] = {}
        """Where its modules store its values."""
        self.unsettled = Recent[Hashable, None](_MOST_FORMS)
        """Forms of the state that a first step changes, without drawing."""
        self.family = Family()
        self.free: FreeLengths = {}
        """A trace with these may give the family's general cell at once."""
        self.refusals = weakref.WeakKeyDictionary[TracedCell, str]()
        """Of a step that branches, by the cell of its first path."""
        self.generators: list[Any] = []
        self.steps = 0
        """Of the longest call that was watched. It is 0 while the step cannot be trusted."""

    @property
    def modules(self) -> list[nn.Module]:
        """Those that the step closes over, or stores values in."""
        held = [each() for each in self.holders] + [x.module() for x in self.attributes]
        return [each for each in held if isinstance(each, nn.Module)]

    def layout_for(self, steps: int, layouts: list[RowAxes]) -> RowAxes | None:
        """None if the call must be watched. A much longer one may reach what no other has."""
        if steps > 2 * self.steps:
            return None
        return next((x for each in self.placements for x in layouts if x.placement == each), None)

    def add(self, cell: TracedCell, layout: RowAxes, steps: int) -> None:
        self.free = free_lengths(cell) if cell.symbols and cell not in self.cells else self.free
        self.cells.add(cell)
        self.placements = [*dict.fromkeys([layout.placement, *self.placements])]
        self.steps = max(self.steps, steps)


def code_of(step: Step) -> object:
    function = unwrapped(step)
    return getattr(function, "__code__", None) or type(function)


def history_of(step: Step) -> History:
    holders: list[object] = []
    _collect_holders(step, _DEPTH, holders)
    if not all(type(each).__weakrefoffset__ for each in holders):
        holders = [getattr(step, "__self__", step)]
    history = _history(key := (code_of(step), *map(id, holders)))
    if not history.holders or any(each() is None for each in history.holders):
        # An address is only unique while its object lives.
        vars(history).update(vars(History()))
        history.code = key[0]
        history.holders = [weakref.ref(x) for x in (key[0], *holders) if type(x).__weakrefoffset__]
    return history


@functools.lru_cache(1024)
def _history(key: tuple[object, ...]) -> History:
    return History()


def _collect_holders(x: Any, depth: int, found: list[object]) -> None:
    """The objects that may keep something from one step to the next."""
    kind = type(x)
    if depth and kind is FunctionType:
        found.append(x.__code__)
        held = [*map(_contents, x.__closure__ or ()), *(x.__defaults__ or ())]
    elif depth and kind is MethodType:
        held = [x.__self__, x.__func__]
    elif depth and kind is functools.partial:
        held = [x.func, *x.args, *x.keywords.values()]
    elif depth and isinstance(x, (tuple, list, dict)) and len(x) <= _WIDTH:
        held = [*x.values()] if isinstance(x, dict) else [*x]
    else:
        return found.append(x)
    for each in held:
        if not isinstance(each, _VALUES):
            _collect_holders(each, depth - 1, found)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def steps_to_watch(step: Step, cell: TracedCell, steps: int) -> int:
    """After the first. Code that closes over new objects on each call would be watched for ever,
    so once it has been pure often enough, two steps have to do."""
    return steps - 1 if _passes(code_of(step))[hash(cell)] < _FULL_WATCHES else 1


def note_pass(step: Step, cell: TracedCell) -> None:
    _passes(code_of(step))[hash(cell)] += 1


@functools.lru_cache(256)
def _passes(code: object) -> Counter[int]:
    return Counter()
