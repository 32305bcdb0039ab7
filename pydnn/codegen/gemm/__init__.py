"""Matrix products: the one tile, its precisions, and packed weights."""

from pydnn.codegen.gemm.in_place import InPlace
from pydnn.codegen.gemm.matmul import MAX_BLOCK, added_product, prefetch_run, raw_product
from pydnn.codegen.gemm.microkernel import multiply
from pydnn.codegen.gemm.packing import Panels, Source, gate_columns, transpose, transposed
from pydnn.codegen.gemm.precision import (
    DotBf16,
    DotInt8,
    Precision,
    WidenedBf16,
    WidenedF16,
    WidenedInt8,
    pair_products,
    precision_for,
)
from pydnn.codegen.gemm.tile import (
    PANEL,
    TICKET_SIZE,
    Product,
    Tiles,
    panel_row_size,
    ride_size,
    takes_riders,
    tile_rows,
)

__all__ = [
    "MAX_BLOCK",
    "PANEL",
    "TICKET_SIZE",
    "DotBf16",
    "DotInt8",
    "InPlace",
    "Panels",
    "Precision",
    "Product",
    "Source",
    "Tiles",
    "WidenedBf16",
    "WidenedF16",
    "WidenedInt8",
    "added_product",
    "gate_columns",
    "multiply",
    "pair_products",
    "panel_row_size",
    "precision_for",
    "prefetch_run",
    "raw_product",
    "ride_size",
    "takes_riders",
    "tile_rows",
    "transpose",
    "transposed",
]
