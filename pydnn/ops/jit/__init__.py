"""The generated operators. From the bottom up:

blocking        the rules that size blocks and share out work
views, nest     strided tensors, and loops over several at once
elementwise     y = relu(scale·x + bias + residual), and copies between layouts and types
epilogue        the same function at the end of a window's kernel
weights         packed filters
gemm, sliding   convolution on the tile; depthwise convolution and pooling
normalization   softmax and the L2 norm
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydnn.ops import pointwise, spatial
from pydnn.ops.base import OpDesc
from pydnn.ops.jit.elementwise import JitAdd, JitBatchNorm, JitConcat, JitRelu, JitReorder
from pydnn.ops.jit.gemm import JitGemm
from pydnn.ops.jit.normalization import JitL2Norm, JitSoftmax
from pydnn.ops.jit.sliding import JitDepthwise, JitPool
from pydnn.ops.jit.views import JitOp

JIT: Mapping[type[OpDesc], Sequence[type[JitOp[Any]]]] = {
    spatial.ConvDesc: [JitDepthwise, JitGemm],
    spatial.InnerProductDesc: [JitGemm],
    spatial.PoolDesc: [JitPool],
    pointwise.AddDesc: [JitAdd],
    pointwise.BatchNormDesc: [JitBatchNorm],
    pointwise.ConcatDesc: [JitConcat],
    pointwise.L2NormDesc: [JitL2Norm],
    pointwise.ReluDesc: [JitRelu],
    pointwise.ReorderDesc: [JitReorder],
    pointwise.SoftmaxDesc: [JitSoftmax],
}
