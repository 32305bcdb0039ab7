"""The tensors of an RNN: their names, their shapes, and the types that they may have."""

from typing import Any, NamedTuple

from pydnn.core.dtypes import DataType
from pydnn.rnn.kinds import CellKind, Direction

SOURCES = ("src_layer", "src_iter", "src_iter_c", "attention", "lengths")
WEIGHTS = ("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias")
DESTINATIONS = ("dst_layer", "dst_iter", "dst_iter_c")
NAMES = SOURCES + WEIGHTS + DESTINATIONS
MATRICES = ("weights_layer", "weights_iter", "weights_projection")

DATA_TYPES = (DataType.f32, DataType.f64, DataType.bf16, DataType.f16, DataType.u8, DataType.s8)


class Sizes(NamedTuple):
    T: int
    MB: int
    L: int
    SLC: int
    SIC: int
    DHC: int
    DIC: int


def shapes(cell: CellKind, direction: Direction, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shape that each tensor has, if it is present."""
    T, MB, L, SLC, SIC, DHC, DIC = sizes
    D, G = len(direction.reversals), cell.gates
    return {
        "src_layer": (T, MB, SLC),
        "src_iter": (L, D, MB, SIC),
        "src_iter_c": (L, D, MB, DHC),
        "attention": (T, MB, 1),
        "lengths": (MB,),
        "weights_layer": (L, D, SLC, G, DHC),
        "weights_iter": (L, D, SIC, G, DHC),
        "weights_peephole": (L, D, 3, DHC),
        "weights_projection": (L, D, DHC, DIC),
        "bias": (L, D, G + cell.is_lbr, DHC),
        "dst_layer": (T, MB, 2 * DIC if direction is Direction.concat else DIC),
        "dst_iter": (L, D, MB, DIC),
        "dst_iter_c": (L, D, MB, DHC),
    }


def resized_dims(name: str, dims: tuple[int, ...], T: Any, MB: Any) -> tuple[int, ...]:
    """Of a tensor that is not among the `WEIGHTS`."""
    if len(dims) == 3:
        return T, MB, dims[2]
    return (MB,) if name == "lengths" else (dims[0], dims[1], MB, dims[3])


def allowed_types(name: str, data: DataType) -> tuple[DataType, ...]:
    """The types that a tensor may have when src_layer has `data`. The usual one is first."""
    if name == "lengths":
        return (DataType.s32,)
    if name == "src_layer" or data in (DataType.f32, DataType.f64):
        return (data,)
    is_state = name in ("src_iter", "dst_iter", "dst_layer")
    if data.is_float:
        is_narrow = is_state or name in ("attention", "weights_layer", "weights_iter")
        return (data,) if is_narrow else (DataType.f32, data)
    if name in MATRICES:
        return (DataType.s8,)
    return (data, DataType.f32) if is_state else (DataType.f32,)
