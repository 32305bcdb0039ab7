"""The forms in which a schedule can take the caller's tensors."""

import functools
import string
from collections.abc import Mapping
from typing import Literal

from pydnn.codegen.runtime import Planning, Tensor
from pydnn.core.sizes import symbol
from pydnn.graph.node import Node, Shape
from pydnn.graph.recurrence.equations import base_of, name_of, seen_with
from pydnn.graph.recurrence.schedule import Schedule
from pydnn.graph.recurrence.stages import Loop
from pydnn.graph.recurrence.weights import Block, matrices_in

Form = Literal["any", "rows", "dense"]
"""Any strides; any, though a dense last axis is much faster; or dense, rows and time aside."""

_BY_DEMAND: list[Form] = ["any", "rows", "dense"]


@functools.lru_cache(64)
def forms_of(schedule: Schedule) -> Mapping[str, Form]:
    """For each tensor that the schedule touches."""
    forms = dict[str, Form]()

    def demand(view: Node, form: Form) -> None:
        base = base_of(view)
        if base.op == "parameter" and base not in schedule.buffers:
            has_strides = seen_with(view, _strides(base))
            known = forms.get(name_of(base), "any")
            forms[name_of(base)] = max(
                known, form if has_strides else "dense", key=_BY_DEMAND.index
            )

    for stage in schedule.stages:
        for view in (
            (*stage.loads, *(s.to for s in stage.stores)) if isinstance(stage, Loop) else ()
        ):
            demand(view, "rows")
    for use in map(matrices_in, schedule.products):
        is_even = Block.of(use, schedule.numerics.precision, _strides(base_of(use[0][0])))
        demand(use[0][0], "any" if is_even else "dense")
    for outer in schedule.outers:
        demand(outer.to, "rows")
    return forms


def tensor_for(schedule: Schedule, planning: Planning, name: str) -> Tensor | None:
    """A declared tensor, copied around the call if it came otherwise. None if it is not needed."""
    if (form := forms_of(schedule).get(name)) is None:
        return None
    if form == "dense":
        return planning.tensor(name, tag=string.ascii_lowercase[: planning.rank(name)])
    return planning.tensor(name, contiguous=-1 if form == "rows" and planning.rank(name) else None)


def _strides(x: Node) -> Shape:
    return tuple(symbol(f"stride{axis}") for axis in range(x.ndim))
