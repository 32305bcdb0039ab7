"""Products so deep that sums in f32 would drift: the tile adds runs, and the runs add in f64.

When its terms are alike, a sum in f32 loses about 1e-8 of its size with each of them.
"""

from pydnn.codegen.dsl import (
    F32,
    F64,
    I8,
    I64,
    Pointer,
    call,
    constant,
    function,
    loop,
    minimum,
)
from pydnn.codegen.gemm.precision import Precision
from pydnn.codegen.gemm.tile import PANEL, Field, panel_row_size, tile_rows
from pydnn.codegen.isa import Isa
from pydnn.core.sizes import Dim

_MOST_TERMS = 8192
"""Up to here a plain sum holds 1e-4."""
_RUN = 4096
_VECTORS = 8  # the widest tile


def is_deep(precision: Precision, terms: Dim) -> bool:
    return precision.sums.is_float and terms > _MOST_TERMS


def define_deep(name: str, shallow: str, isa: Isa, precision: Precision) -> None:
    """Define a function with the parameters of `multiply`, which calls `shallow` for each run."""
    lanes, most_rows = isa.lanes, tile_rows(isa.geometry)
    run, row_size = _RUN // precision.group, panel_row_size(isa.geometry, precision)
    pitch, fields = _VECTORS * lanes, Field.ROWS + most_rows

    with function(name, 6) as (rows, vectors, *addresses, block_address):
        operand, weights, sums = (Pointer.at(address, I8) for address in addresses)
        block, run_block = Pointer.at(block_address), Pointer.on_stack(I64, fields + 1)
        depth, offsets = block[Field.DEPTH], Pointer.at(block[Field.OFFSETS])
        for field in range(fields):
            run_block[field] = block[field]
        run_block[fields] = 0
        run_block[Field.SEGMENTS], run_block[Field.OFFSETS] = 1, (run_block + fields).address
        run_block[Field.SUMS_PITCH] = pitch * F32.size
        parts, totals = (Pointer.on_stack(type, most_rows * pitch) for type in (F32, F64))

        with loop(0, vectors, _VECTORS) as first:
            width = minimum(vectors - first, _VECTORS)
            panel = weights + first // PANEL * block[Field.PANEL_PITCH]
            with loop(0, rows * pitch, lanes) as at:
                (totals + at).store(constant(0, F64.vector(lanes)))
            with loop(block[Field.SEGMENTS]) as segment, loop(0, depth, run) as k:
                run_block[Field.DEPTH] = minimum(depth - k, run)
                left = (operand + offsets[segment]).view(F32) + k
                right = panel + (segment * depth + k) * row_size
                places = left.address, right.address, parts.address, run_block.address
                call(shallow, rows, width, *places)
                with loop(rows) as i, loop(i * pitch, i * pitch + width * lanes, lanes) as at:
                    part = (parts + at).load(lanes).to(F64)
                    (totals + at).store((totals + at).load(lanes) + part)
            with loop(rows) as i, loop(0, width * lanes, lanes) as at:
                row = (sums + i * block[Field.SUMS_PITCH]).view(F32) + first * lanes
                (row + at).store((totals + i * pitch + at).load(lanes).to(F32))
