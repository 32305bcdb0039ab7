"""Everything that can be wrong with an RNN descriptor."""

from collections.abc import Mapping, Sized

from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc
from pydnn.core.values import integer, unknown
from pydnn.rnn.kinds import CellKind
from pydnn.rnn.tensors import DATA_TYPES, Sizes, allowed_types

_LSTM_ONLY = ("src_iter_c", "dst_iter_c", "weights_peephole", "weights_projection")


def check_functions(
    cell: CellKind,
    activation: str,
    activations: Sized | None,
    input_forget: bool,
    linear_scales: Sized | None,
) -> None:
    if activation != "tanh" and (cell is not CellKind.vanilla_rnn or activations):
        raise InvalidArguments(
            f"activation: expected only for vanilla_rnn, in place of activations; "
            f"got {activation!r} for {cell}"
        )
    roles = ("gates", "candidate", "output")[: 1 + cell.is_gru + 2 * (cell is CellKind.lstm)]
    if activations is not None and len(activations) != len(roles):
        raise InvalidArguments(
            f"activations: expected {len(roles)} for {cell} ({', '.join(roles)}), "
            f"got {len(activations)}"
        )
    if input_forget and cell is not CellKind.lstm:
        raise InvalidArguments(f"input_forget: expected only for lstm, got it for {cell}")
    if linear_scales is None:
        return
    if len(linear_scales) != (count := cell.gates + cell.states - 1):
        raise InvalidArguments(
            f"linear_scales: expected {count} for {cell}, got {len(linear_scales)}"
        )
    if activations is not None:
        raise InvalidArguments("linear_scales: expected them or activations, got both")


def check_presence(cell: CellKind, present: Mapping[str, MemoryDesc]) -> None:
    required = ["src_layer", "weights_layer", "weights_iter"]
    refused = [] if cell is CellKind.lstm else [*_LSTM_ONLY]
    (required if cell.has_attention else refused).append("attention")
    for h, c in (("src_iter", "src_iter_c"), ("dst_iter", "dst_iter_c")):
        if cell is CellKind.lstm and (h in present or c in present):
            required += [h, c]
    for name in required:
        if name not in present:
            raise InvalidArguments(f"{name}: missing; this {cell} needs it")
    for name in refused:
        if name in present:
            raise InvalidArguments(f"{name}: expected none, since {cell} has no such tensor")
    for name, rank in (("src_layer", 3), ("weights_iter", 5), ("weights_projection", 4)):
        if name in present and len(present[name].dims) != rank:
            raise InvalidArguments(f"{name}: expected {rank} axes, got {present[name].dims}")


def check_sizes(cell: CellKind, sizes: Sizes, with_lengths: bool) -> None:
    T, _, L, SLC, SIC, _, DIC = sizes
    for name in ("L", "SLC", "SIC", "DHC", "DIC"):
        integer(name, getattr(sizes, name), 1)
    if L > 1 and SLC != DIC:
        raise InvalidArguments(f"SLC: expected DIC = {DIC} when L > 1, got {SLC}")
    state_is_reused = {
        f"for {cell}": cell.is_gru,
        f"when T = {T}": T != 1,
        "with lengths": with_lengths,
    }
    for reason, applies in state_is_reused.items():
        if applies and SIC != DIC:
            raise InvalidArguments(f"SIC: expected DIC = {DIC} {reason}, got {SIC}")


def check_tensors(
    tensors: Mapping[str, MemoryDesc], expected: Mapping[str, tuple[int, ...]]
) -> None:
    dtype = tensors["src_layer"].dtype
    if dtype not in DATA_TYPES:
        raise unknown("the type of src_layer", dtype, DATA_TYPES)
    for name, md in tensors.items():
        if md.dims != expected[name]:
            raise InvalidArguments(f"{name}: expected shape {expected[name]}, got {md.dims}")
        source = tensors.get("src_iter_c") if name == "dst_iter_c" else None
        types = (source.dtype,) if source else allowed_types(name, dtype)
        if md.dtype not in types:
            raise InvalidArguments(
                f"{name}: expected type {' or '.join(types)} with {dtype} data, "
                f"got {md.dtype} ({md.dtype.numpy})"
            )
