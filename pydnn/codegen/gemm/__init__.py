"""Matrix products: the one tile, and the formats of weights."""

from pydnn.codegen.gemm.formats import (
    PANEL,
    DotBf16,
    DotInt8,
    Int8AsF32,
    SignedDotInt8,
    WeightFormat,
    WidenedBf16,
    WidenedF16,
    WidenedInt8,
    byte_format,
    pair_products,
    weight_format,
    word_format,
)
from pydnn.codegen.gemm.in_place import InPlace
from pydnn.codegen.gemm.matmul import MAX_BLOCK, added_product, prefetch_run, raw_product
from pydnn.codegen.gemm.microkernel import multiply
from pydnn.codegen.gemm.packing import Panels, PlainMatrix, gate_columns, transpose, transposed
from pydnn.codegen.gemm.tile import (
    DEFERRED_SIZE,
    Product,
    Tiles,
    can_interleave,
    interleave_size,
    panel_row_size,
    tile_rows,
)

__all__ = [
    "DEFERRED_SIZE",
    "MAX_BLOCK",
    "PANEL",
    "DotBf16",
    "DotInt8",
    "InPlace",
    "Int8AsF32",
    "Panels",
    "PlainMatrix",
    "Product",
    "SignedDotInt8",
    "Tiles",
    "WeightFormat",
    "WidenedBf16",
    "WidenedF16",
    "WidenedInt8",
    "added_product",
    "byte_format",
    "can_interleave",
    "gate_columns",
    "interleave_size",
    "multiply",
    "pair_products",
    "panel_row_size",
    "prefetch_run",
    "raw_product",
    "tile_rows",
    "transpose",
    "transposed",
    "weight_format",
    "word_format",
]
