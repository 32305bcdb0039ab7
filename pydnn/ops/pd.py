"""The operators' primitive descriptors.

Each function takes a descriptor, attributes, and `impl`: "jit", "ref", or None for the first that
accepts. Of the attributes only `weights_scales` matters, and only to an int8 filter.
"""

from typing import Generic

import numpy as np

from pydnn.core.attr import Attr, as_attr
from pydnn.core.errors import InvalidArguments
from pydnn.core.primitive import PrimitiveDesc, choose
from pydnn.core.signature import Tensors
from pydnn.ops.base import Desc, OpProblem, layout_of, tag_of
from pydnn.ops.pointwise import (
    AddDesc,
    BatchNormDesc,
    ConcatDesc,
    L2NormDesc,
    ReluDesc,
    ReorderDesc,
    SoftmaxDesc,
)
from pydnn.ops.ref import RefOp
from pydnn.ops.spatial import ConvDesc, InnerProductDesc, PoolDesc


class OpPrimitiveDesc(PrimitiveDesc[OpProblem[Desc]], Generic[Desc]):
    _optional_tensors = ("scale", "bias", "residual")

    def __init__(self, kind: type[Desc], desc: Desc, attr: Attr | None, impl: str | None) -> None:
        from pydnn.ops.jit import JitOp  # a program that uses no operator need not load graphs

        if not isinstance(desc, kind):
            raise InvalidArguments(f"desc: expected a {kind.__name__}, got {type(desc).__name__}")
        self._problem = problem = OpProblem(desc, as_attr(attr))
        super().__init__(choose([JitOp, RefOp], problem, impl), problem.slots())

    @property
    def desc(self) -> Desc:
        return self._problem.desc

    @property
    def attr(self) -> Attr:
        return self._problem.attr

    @property
    def repro(self) -> str:
        return " ".join(self.desc._repro())

    def _repro_of_call(self, tensors: Tensors) -> str:
        *options, sizes = self.desc._as_passed(tensors)._repro()
        if isinstance(weights := tensors.get("weights"), np.ndarray):
            options.append(f"--wtag={tag_of(layout_of(weights))}")
        return " ".join([*options, sizes])


def conv_pd(
    desc: ConvDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[ConvDesc]:
    return OpPrimitiveDesc(ConvDesc, desc, attr, impl)


def inner_product_pd(
    desc: InnerProductDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[InnerProductDesc]:
    return OpPrimitiveDesc(InnerProductDesc, desc, attr, impl)


def pool_pd(
    desc: PoolDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[PoolDesc]:
    return OpPrimitiveDesc(PoolDesc, desc, attr, impl)


def batch_norm_pd(
    desc: BatchNormDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[BatchNormDesc]:
    return OpPrimitiveDesc(BatchNormDesc, desc, attr, impl)


def relu_pd(
    desc: ReluDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[ReluDesc]:
    return OpPrimitiveDesc(ReluDesc, desc, attr, impl)


def add_pd(
    desc: AddDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[AddDesc]:
    return OpPrimitiveDesc(AddDesc, desc, attr, impl)


def concat_pd(
    desc: ConcatDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[ConcatDesc]:
    return OpPrimitiveDesc(ConcatDesc, desc, attr, impl)


def softmax_pd(
    desc: SoftmaxDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[SoftmaxDesc]:
    return OpPrimitiveDesc(SoftmaxDesc, desc, attr, impl)


def l2_norm_pd(
    desc: L2NormDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[L2NormDesc]:
    return OpPrimitiveDesc(L2NormDesc, desc, attr, impl)


def reorder_pd(
    desc: ReorderDesc, attr: Attr | None = None, impl: str | None = None
) -> OpPrimitiveDesc[ReorderDesc]:
    return OpPrimitiveDesc(ReorderDesc, desc, attr, impl)
