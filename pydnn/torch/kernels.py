"""One layer's two passes, computed by the RNN primitive."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydnn.core.dtypes import Array, DataType
from pydnn.core.memory import PAGE, MemoryDesc
from pydnn.core.primitive import Primitive
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind, Prop
from pydnn.rnn.pd import rnn_bwd_pd, rnn_fwd_pd
from pydnn.rnn.tensors import DESTINATIONS
from pydnn.rnn.workspace import WorkspaceLayout
from pydnn.torch.threads import on_torch_threads
from pydnn.torch.weights import Parameters, to_primitive, write_gradients
from pydnn.torch.workspaces import aligned, new_workspace

DATA_TYPES = {
    torch.float32: DataType.f32,
    torch.float64: DataType.f64,
    torch.bfloat16: DataType.bf16,
    torch.float16: DataType.f16,
}


class _Layer(NamedTuple):
    """All that decides a layer's descriptor, except T and N."""

    cell: CellKind
    activation: str
    dtype: DataType
    directions: int
    channels: int
    units: int
    outputs: int
    with_bias: bool
    with_lengths: bool

    @classmethod
    def of(cls, mode: str, lengths: Tensor | None, tensors: Sequence[Tensor]) -> "_Layer":
        is_vanilla = mode in ("tanh", "relu")
        cell = CellKind("vanilla_rnn" if is_vanilla else mode)
        x, h = tensors[0], tensors[1 + cell.has_attention]
        parameters = tensors[1 + cell.has_attention + cell.states :]
        return cls(
            cell, mode if is_vanilla else "tanh", DATA_TYPES[x.dtype], int(h.shape[0]),
            int(x.shape[2]), int(parameters[0].shape[0]) // cell.gates, int(h.shape[2]),
            any(parameter.ndim == 1 for parameter in parameters), lengths is not None,
        )  # fmt: skip

    def split(self, tensors: Sequence[Tensor]) -> tuple[dict[str, Array], list[Parameters]]:
        """Views of the operators' list: the sources by name, and each direction's parameters."""
        sources = ["src_layer", *["attention"] * self.cell.has_attention]
        sources += ["src_iter", "src_iter_c"][: self.cell.states]
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.with_bias]
        names += ["weight_hr"] * (self.outputs != self.units)
        arrays = map(_view, tensors)
        return (
            {name: next(arrays) for name in sources},
            [{name: next(arrays) for name in names} for _ in range(self.directions)],
        )


@functools.lru_cache(256)
def _desc(layer: _Layer, T: int, N: int) -> RnnDesc:
    return RnnDesc.from_sizes(
        layer.cell, T=T, MB=N, SLC=layer.channels, DHC=layer.units, DIC=layer.outputs,
        direction="concat" if layer.directions == 2 else "left2right", dtype=layer.dtype,
        activation=layer.activation, with_bias=layer.with_bias, with_lengths=layer.with_lengths,
        with_projection=layer.outputs != layer.units,
    )  # fmt: skip


@functools.lru_cache(256)
def _primitive(layer: _Layer, T: int, N: int, prop: Prop) -> Primitive:
    if prop is Prop.backward:
        return rnn_bwd_pd(rnn_fwd_pd(_desc(layer, T, N), Prop.forward_training)).create()
    return rnn_fwd_pd(_desc(layer, T, N), prop).create()


@functools.lru_cache(256)
def _workspace_terms(layer: _Layer) -> tuple[int, int, int]:
    """Elements for each row, for each step of each row, and at most between the regions."""
    empty, one = (vars(WorkspaceLayout.of(_desc(layer, T, 1), True)).values() for T in (0, 1))
    per_row = sum(region.size for region in empty)
    return per_row, sum(region.size for region in one) - per_row, len(one) * PAGE


def _workspace_size(layer: _Layer, T: int, N: int) -> int:
    """Just above `ws_size`, as a polynomial that a compiler can keep symbolic in T and N."""
    per_row, per_step, padding = _workspace_terms(layer)
    return N * (per_row + T * per_step) + padding


def _view(tensor: Tensor) -> Array:
    tensor = tensor.resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DataType.bf16.numpy)
    return tensor.detach().numpy()


def _as(md: MemoryDesc, array: Array) -> Array:
    """States gain the layer axis, and those that the primitive keeps wider are converted."""
    return array.reshape(md.dims).astype(md.dtype.numpy, copy=False)


def _filled(md: MemoryDesc, value: float) -> Array:
    """A constant array that takes one row of memory."""
    return np.broadcast_to(np.full(md.dims[-1], value, md.dtype.numpy), md.dims)


def _inputs(
    layer: _Layer, desc: RnnDesc, lengths: Tensor | None, tensors: Sequence[Tensor]
) -> dict[str, Array]:
    sources, directions = layer.split(tensors)
    if lengths is not None:
        sources["lengths"] = _view(lengths)
    inputs = {name: _as(getattr(desc, name), array) for name, array in sources.items()}
    return inputs | to_primitive(desc, directions)


def _execute(
    primitive: Primitive,
    args: dict[str, Array],
    outputs: dict[str, tuple[MemoryDesc, Array]],
) -> dict[str, Array]:
    """Run into `outputs`: directly where an array has the primitive's type, else by a copy."""
    direct = {n: a.reshape(md.dims) for n, (md, a) in outputs.items() if a.dtype == md.dtype.numpy}
    results = on_torch_threads(lambda: primitive.execute(**args, **direct))
    for name in outputs.keys() - direct.keys():
        array = outputs[name][1]
        array[...] = results[name].reshape(array.shape)
    return results


def _new_outputs(layer: _Layer, tensors: Sequence[Tensor]) -> list[Tensor]:
    x, first = tensors[0], 1 + layer.cell.has_attention
    y = x.new_empty((*x.shape[:2], layer.directions * layer.outputs))
    return [y, *_new_like(tensors[first : first + layer.cell.states])]


def _new_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def forward(
    mode: str, lengths: Tensor | None, tensors: Sequence[Tensor], training: bool
) -> list[Tensor]:
    """y, the final states, and when training the workspace."""
    layer, (T, N, _) = _Layer.of(mode, lengths, tensors), tensors[0].shape
    desc, results = _desc(layer, T, N), _new_outputs(layer, tensors)
    args = _inputs(layer, desc, lengths, tensors)
    outputs = {n: (getattr(desc, n), _view(t)) for n, t in zip(DESTINATIONS, results, strict=False)}
    if training:
        results.append(new_workspace(_workspace_size(layer, T, N), desc.real_dtype))
        args["workspace"] = _view(results[-1])
    prop = Prop.forward_training if training else Prop.forward_inference
    _execute(_primitive(layer, T, N, prop), args, outputs)
    return results


def forward_shapes(
    mode: str, lengths: Tensor | None, tensors: Sequence[Tensor], training: bool
) -> list[Tensor]:
    layer, x = _Layer.of(mode, lengths, tensors), tensors[0]
    results = _new_outputs(layer, tensors)
    if training:
        size = _workspace_size(layer, x.shape[0], x.shape[1])
        results.append(x.new_empty(size, dtype=torch.promote_types(x.dtype, torch.float32)))
    return results


def backward(
    mode: str,
    lengths: Tensor | None,
    tensors: Sequence[Tensor],
    workspace: Tensor,
    grads: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradient of each tensor, from those of y and the final states. None stands for zeros."""
    layer, (T, N, _) = _Layer.of(mode, lengths, tensors), tensors[0].shape
    desc, results = _desc(layer, T, N), _new_like(tensors)

    def diff_md(name: str) -> MemoryDesc:
        return getattr(desc, name).replace(dtype=desc.real_dtype)

    args = _inputs(layer, desc, lengths, tensors)
    args["workspace"] = _view(aligned(workspace, desc.real_dtype))
    for name, grad in zip(DESTINATIONS, grads, strict=False):
        # The workspace has every state, so the outputs need not be saved, and users may change
        # them in place. NaN would expose an implementation that did read them.
        args[name], md = _filled(getattr(desc, name), np.nan), diff_md(name)
        args[f"diff_{name}"] = _filled(md, 0) if grad is None else _as(md, _view(grad))
    sources, directions = layer.split(results)
    outputs = {f"diff_{name}": (diff_md(name), array) for name, array in sources.items()}
    diffs = _execute(_primitive(layer, T, N, Prop.backward), args, outputs)
    write_gradients(desc, diffs, directions)
    return results
