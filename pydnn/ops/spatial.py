"""Descriptors of the operators that look at a window: convolution, inner product, pooling."""

import math
from dataclasses import dataclass

from pydnn.core.dtypes import DataType
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.memory import MemoryDesc
from pydnn.core.signature import Slot
from pydnn.core.values import Choice, flag, integer
from pydnn.ops.base import STORAGE, OpDesc, output, per_channel, post_ops_words, tag_of, tensor
from pydnn.ops.window import Axis, window_axes, window_word

_FILTER_TYPES = (*STORAGE, DataType.s8)


@dataclass(frozen=True, init=False)
class FilterDesc(OpDesc):
    """dst = relu(scale·(weights ⋆ src) + bias + residual), of which each part is optional."""

    src: MemoryDesc
    weights: MemoryDesc
    dst: MemoryDesc
    axes: tuple[Axis, ...]
    groups: int
    with_scale: bool
    with_bias: bool
    with_residual: bool
    relu: bool

    @property
    def _owner(self) -> str:
        """What packed weights are for."""
        return f"filters in {self.groups} groups" if self.groups > 1 else "ungrouped filters"

    def _set_flags(self, **flags: object) -> None:
        vars(self).update({name: flag(name, value) for name, value in flags.items()})

    def _slots(self) -> list[Slot]:
        return [
            Slot("src", self.src),
            Slot("weights", self.weights, packed_for=self._owner),
            *[per_channel("scale", self.dst.dims[1], neutral=1)] * self.with_scale,
            *[per_channel("bias", self.dst.dims[1], neutral=0)] * self.with_bias,
            *[Slot("residual", self.dst, neutral=0)] * self.with_residual,
            Slot("dst", self.dst, is_output=True, in_place_of=("residual",)),
        ]

    def _options(self) -> list[str]:
        return [
            "--dir=FWD_I",
            f"--dt={self.src.dtype}:{self.weights.dtype}:{self.dst.dtype}",
            *["--bia-dt=f32"] * self.with_bias,
            f"--stag={tag_of(self.src)}",
            f"--dtag={tag_of(self.dst)}",
            *["--attr-scales=wei:per_oc"] * self.with_scale,
            *post_ops_words(self.relu, self.with_residual),
        ]


class ConvDesc(FilterDesc):
    """A 1-D or 2-D convolution. src is [N, C, (H,) W] and weights [O, C/groups, (KH,) KW].

    `strides`, `padding` and `dilations` are one value or one per axis, and an axis's padding may be
    (before, after). Dilation 1 is a dense kernel.
    """

    def __init__(
        self,
        src: object,
        weights: object,
        dst: object = None,
        *,
        strides: object = 1,
        padding: object = 0,
        dilations: object = 1,
        groups: int = 1,
        with_scale: bool = False,
        with_bias: bool = False,
        with_residual: bool = False,
        relu: bool = False,
    ) -> None:
        x, w = _image(src, least_rank=3), _filter(weights)
        (N, C, *sizes), (outputs, depth, *kernel) = x.dims, w.dims
        groups = integer("groups", groups, least=1)
        if len(kernel) != len(sizes):
            raise InvalidArguments(f"weights: expected {len(x.dims)} axes like src, got {w.dims}")
        if C % groups or outputs % groups:
            raise InvalidArguments(
                f"groups: expected a divisor of {C} input and {outputs} output channels, "
                f"got {groups}"
            )
        if depth * groups != C:
            raise InvalidArguments(
                f"weights: expected shape {(outputs, C // groups, *kernel)} for {C} channels and "
                f"groups={groups}, got {w.dims}"
            )
        axes = window_axes(x.dims, kernel, strides, padding, dilations)
        y = output(dst, (N, outputs, *(axis.out for axis in axes)), x)
        vars(self).update(src=x, weights=w, dst=y, axes=axes, groups=groups)
        self._set_flags(
            with_scale=with_scale, with_bias=with_bias, with_residual=with_residual, relu=relu
        )

    def _repro(self) -> list[str]:
        N, C = self.src.dims[:2]
        sizes = f"g{self.groups}mb{N}ic{C}oc{self.dst.dims[1]}{window_word(self.axes)}"
        return ["--conv", *self._options(), sizes]


class InnerProductDesc(FilterDesc):
    """A fully connected layer: a convolution whose kernel covers the image. dst is [N, O].

    src is [N, C, (H,) (W)]. weights are [O, C, (H,) (W)], or [O, C·H·W] flattened in that order.
    """

    def __init__(
        self,
        src: object,
        weights: object,
        dst: object = None,
        *,
        with_scale: bool = False,
        with_bias: bool = False,
        with_residual: bool = False,
        relu: bool = False,
    ) -> None:
        x, w = _image(src, least_rank=2), _filter(weights)
        shapes = dict.fromkeys([(w.dims[0], math.prod(x.dims[1:])), (w.dims[0], *x.dims[1:])])
        if w.dims not in shapes:
            raise InvalidArguments(
                f"weights: expected shape {' or '.join(map(str, shapes))}, got {w.dims}"
            )
        axes = tuple(Axis(size, kernel=size) for size in x.dims[2:])
        y = output(dst, (x.dims[0], w.dims[0]), x)
        vars(self).update(src=x, weights=w, dst=y, axes=axes, groups=1)
        self._set_flags(
            with_scale=with_scale, with_bias=with_bias, with_residual=with_residual, relu=relu
        )

    def _repro(self) -> list[str]:
        N, C, *sizes = self.src.dims
        image = "".join(f"i{x}{n}" for x, n in zip("hw"[2 - len(sizes) :], sizes, strict=True))
        return ["--ip", *self._options(), f"mb{N}ic{C}{image}oc{self.dst.dims[1]}"]


class PoolKind(Choice):
    max = "max"
    avg = "avg"


@dataclass(frozen=True, init=False)
class PoolDesc(OpDesc):
    """The "max" or "avg" of each window of src [N, C, (H,) W]. Without a kernel it is global.

    Strides default to the kernel. Padding never wins a maximum, and it counts in an average's
    divisor if `count_padding`.
    """

    kind: PoolKind
    src: MemoryDesc
    dst: MemoryDesc
    axes: tuple[Axis, ...]
    count_padding: bool
    relu: bool

    def __init__(
        self,
        kind: str,
        src: object,
        dst: object = None,
        *,
        kernel: object = None,
        strides: object = None,
        padding: object = 0,
        dilations: object = 1,
        ceil_mode: bool = False,
        count_padding: bool = True,
        relu: bool = False,
    ) -> None:
        x = _image(src, least_rank=3)
        window = x.dims[2:] if kernel is None else kernel
        strides = window if strides is None else strides
        rounds_up = flag("ceil_mode", ceil_mode)
        axes = window_axes(x.dims, window, strides, padding, dilations, rounds_up)
        if kernel is None and any(axis.before or axis.after for axis in axes):
            raise InvalidArguments(f"padding: expected 0 without a kernel, got {padding!r}")
        vars(self).update(
            kind=PoolKind.parse("kind", kind),
            src=x,
            dst=output(dst, (*x.dims[:2], *(axis.out for axis in axes)), x),
            axes=axes,
            count_padding=flag("count_padding", count_padding),
            relu=flag("relu", relu),
        )

    def _counted(self, axis: Axis) -> range:
        """The positions that count in an average's divisor."""
        if self.count_padding:
            return range(-axis.before, axis.size + max(axis.after, 0))
        return range(axis.size)

    def _slots(self) -> list[Slot]:
        return [Slot("src", self.src), Slot("dst", self.dst, is_output=True)]

    def _repro(self) -> list[str]:
        average = "avg_p" if self.count_padding else "avg_np"
        return [
            "--pool --dir=FWD_I",
            f"--dt={self.src.dtype}:{self.dst.dtype}",
            f"--tag={tag_of(self.src)}",
            f"--alg={'max' if self.kind is PoolKind.max else average}",
            *post_ops_words(self.relu),
            f"mb{self.src.dims[0]}ic{self.src.dims[1]}{window_word(self.axes)}",
        ]


def _image(src: object, least_rank: int) -> MemoryDesc:
    md = tensor("src", src, least_rank)
    if len(md.dims) > 4:
        raise Unimplemented(f"src: expected at most two spatial axes, got shape {md.dims}")
    if 0 in md.dims[1:]:
        raise InvalidArguments(f"src: expected no empty axis but the batch, got shape {md.dims}")
    return md


def _filter(weights: object) -> MemoryDesc:
    md = tensor("weights", weights, 2, _FILTER_TYPES)
    if not md.size:
        raise InvalidArguments(f"weights: expected no empty axis, got shape {md.dims}")
    return md
