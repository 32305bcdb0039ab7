"""Running a stack's programs on tensors in f32. A small step spends most of its time here.

Generated code checks no bounds, so every address comes through `_addresses` or from a new tensor.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydnn.codegen.isa import current_isa
from pydnn.codegen.runtime import Plans
from pydnn.core.dtypes import DataType
from pydnn.torch.batches import Packing
from pydnn.torch.context import PLAIN_CLASSES
from pydnn.torch.programs import SYMBOLS, Form, Order, program, workspace_starts
from pydnn.torch.stack import MODES, Shape, Stack
from pydnn.torch.threads import on_torch_threads
from pydnn.torch.workspaces import new_workspace

_LEAST_RECYCLED = 1 << 18  # floats: the system's allocator recycles fewer by itself

Tensors = Sequence[Tensor | None]


class Call(NamedTuple):
    """What a first look at a call's tensors has found."""

    kernels: "Kernels"
    packing: Packing | None
    sizes: tuple[int, int, int]
    order: Order
    shapes: list[Shape]
    result_shapes: list[Shape]
    addresses: list[int]


class Kernels:
    def __init__(self, *fields: Any) -> None:
        self.stack = stack = Stack(*fields)
        shapes = stack.parameter_shapes()
        self.parameters_in = operator.itemgetter(*shapes)
        self._parameter_shapes, self._widths = [*shapes.values()], stack.state_widths
        self._first_state, self._has_attention = (
            stack.state_places.start,
            MODES[stack.mode].has_attention,
        )
        self._count, self._y_width = (
            stack.layers * stack.directions,
            stack.directions * stack.outputs,
        )
        self._plans, self._row_floats = (
            Plans(functools.partial(program, stack, current_isa()), SYMBOLS),
            0,
        )

    def call(self, tensors: Sequence[Any], packing: Packing | None = None) -> Call | None:
        """None unless all are plain, dense and of the right shapes. The states may all be None."""
        x, stack = tensors[0], self.stack
        if type(x) not in PLAIN_CLASSES or x.is_nested:
            return None
        leading, order = x.shape[:-1], _order_of(x)
        if packing is not None:
            leading, order, sizes = (packing.sizes[2],), "packed", packing.sizes
        elif stack.is_cell and len(leading) < 2 and x.ndim:
            sizes = (1, rows := leading.numel(), rows)
        elif not stack.is_cell and len(leading) == 2:
            sizes = (*leading, leading.numel())
        else:
            return None
        if stack.is_cell:
            results = states = [(*leading, width) for width in self._widths]
        else:
            states = [(self._count, sizes[1], width) for width in self._widths]
            results = [(*leading, self._y_width), *states]
        inputs = [(*leading, stack.channels), (*leading, 1)][: self._first_state]
        shapes = inputs + states + self._parameter_shapes
        if (addresses := self._addresses(tensors, shapes, order)) is None or not sizes[2]:
            return None
        return Call(self, packing, sizes, order, shapes, results, addresses)

    def workspace_size(self, rows: int) -> int:
        if not self._row_floats:
            self._row_floats = workspace_starts(self.stack)[-1]
        return rows * self._row_floats

    def forward(self, call: Call, x: Tensor, is_training: bool) -> list[Tensor]:
        """The results, and when training the workspace after them."""
        results = [x.new_empty(*shape) for shape in call.result_shapes]
        outputs, saved = [result.data_ptr() for result in results], 0
        if is_training:
            results.append(_new_workspace(x, self.workspace_size(call.sizes[2])))
            saved = results[-1].data_ptr()
        form = Form(call.order, call.addresses[self._first_state] != 0, is_training)
        tables = call.packing.tables if call.packing else (0, 0)
        on_torch_threads(self._run, call.sizes, form, (*call.addresses, saved, *tables, *outputs))
        return results

    def backward(
        self,
        call: Call,
        tensors: Tensors,
        workspace: Tensor,
        grads: Tensors,
        wanted: tuple[bool, ...],
    ) -> list[Tensor | None] | None:
        """None if something is not plain. Hooks and `.data` can have changed any saved tensor."""
        order = _order_of(grads[0]) if type(grads[0]) is Tensor else "time_first"
        inputs = self._addresses(tensors, call.shapes, call.order)
        size = self.workspace_size(call.sizes[2])
        seeds = _addresses([*grads, workspace], [*call.result_shapes, (size,)], order)
        if inputs is None or seeds is None:
            return None
        results = [torch.empty_like(t) if w else None for t, w in zip(tensors, wanted, strict=True)]  # type: ignore[arg-type]
        outputs = [0 if result is None else result.data_ptr() for result in results]
        saved, has_states = seeds.pop(), inputs[self._first_state] != 0
        form = Form(call.order, has_states, True, wanted, (*map(bool, seeds),), order)
        tables = call.packing.tables if call.packing else (0, 0)
        on_torch_threads(self._run, call.sizes, form, (*inputs, saved, *tables, *seeds, *outputs))
        return results

    def _run(self, sizes: tuple[int, ...], form: Form, addresses: Sequence[int]) -> None:
        self._plans.find(sizes, form).run(*addresses)

    def _addresses(self, tensors: Tensors, shapes: list[Shape], order: Order) -> list[int] | None:
        addresses = _addresses(tensors, shapes, order)
        if addresses is None or 0 not in addresses:
            return addresses
        absent = [index for index, address in enumerate(addresses) if not address]
        return addresses if absent == [*range(len(shapes))][self.stack.state_places] else None


kernels_of = functools.lru_cache(128)(Kernels)
"""From the fields of a `Stack`."""


def is_dense(tensor: Tensor, may_be_batch_first: bool) -> bool:
    is_ordered = tensor.is_contiguous() or (
        may_be_batch_first and _order_of(tensor) == "batch_first"
    )
    return is_ordered and not tensor.is_neg()


def _new_workspace(x: Tensor, count: int) -> Tensor:
    return x.new_empty(count) if count < _LEAST_RECYCLED else new_workspace(count, DataType.f32)


def _order_of(x: Tensor) -> Order:
    if x.ndim == 3 and x.layout is torch.strided and not x.is_contiguous():
        steps, _, width = x.shape
        if x.stride() == (width, steps * width, 1):
            return "batch_first"
    return "time_first"


def _addresses(tensors: Tensors, shapes: Sequence[Shape], order: Order) -> list[int] | None:
    """0 for None. The first tensor has to be in this order."""
    addresses, float32 = [], torch.float32
    if len(tensors) != len(shapes):
        return None
    try:
        for tensor, shape in zip(tensors, shapes, strict=False):
            if tensor is None:
                addresses.append(0)
            elif (
                type(tensor) in PLAIN_CLASSES
                and tensor.dtype is float32
                and tensor.is_cpu
                and tensor.shape == shape
                and (
                    tensor.is_contiguous()
                    if addresses or order != "batch_first"
                    else _order_of(tensor) == order
                )
                and not tensor.is_neg()
                and (address := tensor.data_ptr())
            ):
                addresses.append(address)
            else:
                return None
    except RuntimeError:  # it has no memory, or no one shape
        return None
    return addresses
