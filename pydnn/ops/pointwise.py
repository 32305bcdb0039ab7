"""Descriptors of the operators without a window. Each takes tensors of any rank and layout."""

from dataclasses import dataclass
from typing import Self

from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc
from pydnn.core.signature import Slot, Tensors
from pydnn.core.values import flag, sequence
from pydnn.ops.base import (
    OpDesc,
    checked_axis,
    checked_epsilon,
    dims_word,
    layout_of,
    output,
    per_channel,
    post_ops_words,
    tag_of,
    tensor,
)


@dataclass(frozen=True, init=False)
class UnaryDesc(OpDesc):
    """dst has the shape of src, and may be src itself."""

    src: MemoryDesc
    dst: MemoryDesc

    def __init__(self, src: object, dst: object = None) -> None:
        x = tensor("src", src)
        vars(self).update(src=x, dst=output(dst, x.dims, x))

    def _slots(self) -> list[Slot]:
        return [Slot("src", self.src), Slot("dst", self.dst, is_output=True, in_place_of=("src",))]


class ReorderDesc(UnaryDesc):
    """dst = src, in another layout or type."""

    def _repro(self) -> list[str]:
        return ["--reorder", *_types_and_tags(self.dst, self.src), dims_word(self.src)]


class ReluDesc(UnaryDesc):
    """dst = max(src, 0)."""

    def _repro(self) -> list[str]:
        return ["--eltwise --dir=FWD_I --alg=relu", _type_and_tag(self.src), dims_word(self.src)]


@dataclass(frozen=True, init=False)
class BatchNormDesc(UnaryDesc):
    """dst = scale·(src − mean)/√(variance + epsilon) + shift, for each channel of axis 1."""

    epsilon: float
    relu: bool

    def __init__(
        self, src: object, dst: object = None, *, epsilon: float = 0.0, relu: bool = False
    ) -> None:
        super().__init__(tensor("src", src, least_rank=2), dst)
        vars(self).update(epsilon=checked_epsilon(epsilon), relu=flag("relu", relu))

    def _slots(self) -> list[Slot]:
        src, dst = super()._slots()
        names = "scale", "shift", "mean", "variance"
        return [src, *(per_channel(name, self.src.dims[1]) for name in names), dst]

    def _repro(self) -> list[str]:
        N, C, *sizes = self.src.dims
        image = [f"i{x}{n}" for x, n in zip("whd", reversed(sizes), strict=False)]
        return [
            f"--bnorm --dir=FWD_I --flags=GCH{'R' * self.relu}",
            _type_and_tag(self.src),
            f"mb{N}ic{C}{''.join(reversed(image))}eps{self.epsilon}",
        ]


@dataclass(frozen=True, init=False)
class SoftmaxDesc(UnaryDesc):
    """dst = exp(src)/Σ exp(src), along `axis`."""

    axis: int

    def __init__(self, src: object, dst: object = None, *, axis: int = -1) -> None:
        super().__init__(src, dst)
        vars(self).update(axis=checked_axis(axis, self.src))

    def _repro(self) -> list[str]:
        tensors = _types_and_tags(self.dst, self.src)
        return ["--softmax --dir=FWD_I", *tensors, f"--axis={self.axis}", dims_word(self.src)]


@dataclass(frozen=True, init=False)
class L2NormDesc(UnaryDesc):
    """dst = src/√(epsilon + Σ src²), along `axis`: by default the channels."""

    axis: int
    epsilon: float

    def __init__(
        self, src: object, dst: object = None, *, axis: int = 1, epsilon: float = 0.0
    ) -> None:
        super().__init__(src, dst)
        vars(self).update(axis=checked_axis(axis, self.src), epsilon=checked_epsilon(epsilon))

    def _repro(self) -> list[str]:
        settings = f"--axis={self.axis} --eps={self.epsilon}"
        return ["--l2norm --dir=FWD_I", _type_and_tag(self.src), settings, dims_word(self.src)]


@dataclass(frozen=True, init=False)
class AddDesc(OpDesc):
    """dst = src_0 + src_1, of one shape. dst may be either of them."""

    src_0: MemoryDesc
    src_1: MemoryDesc
    dst: MemoryDesc
    relu: bool

    def __init__(
        self, src_0: object, src_1: object, dst: object = None, *, relu: bool = False
    ) -> None:
        a, b = tensor("src_0", src_0), tensor("src_1", src_1)
        if a.dims != b.dims:
            raise InvalidArguments(f"src_1: expected shape {a.dims} like src_0, got {b.dims}")
        vars(self).update(src_0=a, src_1=b, dst=output(dst, a.dims, a), relu=flag("relu", relu))

    def _slots(self) -> list[Slot]:
        dst = Slot("dst", self.dst, is_output=True, in_place_of=("src_0", "src_1"))
        return [Slot("src_0", self.src_0), Slot("src_1", self.src_1), dst]

    def _repro(self) -> list[str]:
        sources = self.src_0, self.src_1
        options = *_types_and_tags(self.dst, *sources), *post_ops_words(self.relu)
        return ["--binary --alg=add", *options, dims_word(*sources)]


@dataclass(frozen=True, init=False)
class ConcatDesc(OpDesc):
    """dst = the sources joined along `axis`. They are passed as src_0, src_1 and so on."""

    sources: tuple[MemoryDesc, ...]
    dst: MemoryDesc
    axis: int

    def __init__(self, sources: object, dst: object = None, *, axis: int = 1) -> None:
        if not (given := sequence("sources", sources)):
            raise InvalidArguments("sources: expected at least one tensor, got none")
        parts = tuple(tensor(f"src_{index}", part) for index, part in enumerate(given))
        axis = checked_axis(axis, first := parts[0])

        def shape(size: int) -> tuple[int, ...]:
            return *first.dims[:axis], size, *first.dims[axis + 1 :]

        for index, part in enumerate(parts):
            if len(part.dims) != len(first.dims) or part.dims != shape(part.dims[axis]):
                raise InvalidArguments(
                    f"src_{index}: expected shape {first.dims} but for axis {axis}, got {part.dims}"
                )
        joined = shape(sum(part.dims[axis] for part in parts))
        vars(self).update(sources=parts, dst=output(dst, joined, first), axis=axis)

    def _slots(self) -> list[Slot]:
        sources = [Slot(f"src_{index}", md) for index, md in enumerate(self.sources)]
        return [*sources, Slot("dst", self.dst, is_output=True)]

    def _repro(self) -> list[str]:
        tensors = _types_and_tags(self.dst, *self.sources)
        return ["--concat", *tensors, f"--axis={self.axis}", dims_word(*self.sources)]

    def _as_passed(self, tensors: Tensors) -> Self:
        desc = super()._as_passed(tensors)
        names = (f"src_{index}" for index in range(len(self.sources)))
        vars(desc)["sources"] = tuple(layout_of(tensors[name]) for name in names)
        return desc


def _type_and_tag(md: MemoryDesc) -> str:
    return f"--dt={md.dtype} --tag={tag_of(md)}"


def _types_and_tags(dst: MemoryDesc, *sources: MemoryDesc) -> list[str]:
    return [
        f"--sdt={':'.join(md.dtype for md in sources)} --ddt={dst.dtype}",
        f"--stag={':'.join(map(tag_of, sources))} --dtag={tag_of(dst)}",
    ]
