"""The operators around a recurrent layer, for inference. From the bottom up:

base, window        what all descriptors share; one axis of a sliding window
spatial, pointwise  the descriptors
ref, jit            the implementations
pd, filters         primitive descriptors; preparing a trained filter
"""

from pydnn.ops.filters import fold_batch_norm, quantize_filter
from pydnn.ops.pd import (
    add_pd,
    batch_norm_pd,
    concat_pd,
    conv_pd,
    inner_product_pd,
    l2_norm_pd,
    pool_pd,
    relu_pd,
    reorder_pd,
    softmax_pd,
)
from pydnn.ops.pointwise import (
    AddDesc,
    BatchNormDesc,
    ConcatDesc,
    L2NormDesc,
    ReluDesc,
    ReorderDesc,
    SoftmaxDesc,
)
from pydnn.ops.spatial import ConvDesc, InnerProductDesc, PoolDesc

__all__ = [
    "AddDesc",
    "BatchNormDesc",
    "ConcatDesc",
    "ConvDesc",
    "InnerProductDesc",
    "L2NormDesc",
    "PoolDesc",
    "ReluDesc",
    "ReorderDesc",
    "SoftmaxDesc",
    "add_pd",
    "batch_norm_pd",
    "concat_pd",
    "conv_pd",
    "fold_batch_norm",
    "inner_product_pd",
    "l2_norm_pd",
    "pool_pd",
    "quantize_filter",
    "relu_pd",
    "reorder_pd",
    "softmax_pd",
]
