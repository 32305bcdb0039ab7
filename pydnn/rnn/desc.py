"""The RNN descriptor: what to compute."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from pydnn.core.dtypes import DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.memory import MemoryDesc, dense
from pydnn.core.sizes import symbol
from pydnn.core.values import flag, integer, positive, real, sequence, unknown
from pydnn.rnn import checks
from pydnn.rnn.activations import Activation
from pydnn.rnn.kinds import CellKind, Direction
from pydnn.rnn.tensors import DATA_TYPES, NAMES, WEIGHTS, Sizes, allowed_types, resized_dims, shapes

_VANILLA_ACTIVATIONS = ("tanh", "logistic", "relu")
FUNCTION_OPTIONS = ("activation", "alpha", "activations", "clip", "input_forget", "linear_scales")
_OPTIONAL = {
    "bias": "with_bias",
    "src_iter": "with_src_iter",
    "dst_iter": "with_dst_iter",
    "weights_peephole": "with_peephole",
    "weights_projection": "with_projection",
    "lengths": "with_lengths",
}


@dataclass(frozen=True, init=False, eq=False)
class RnnDesc:
    """A stack of recurrent layers. Frozen and hashable.

    The constructor takes a `MemoryDesc`, or an array that stands for one, for each tensor that is
    present; only `dst_layer` is present without being named. `from_sizes` is the short way.
    """

    cell: CellKind
    direction: Direction
    activation: str
    alpha: float
    activations: tuple[Activation, ...] | None
    clip: float | None
    input_forget: bool
    linear_scales: tuple[float, ...] | None
    src_layer: MemoryDesc
    src_iter: MemoryDesc | None
    src_iter_c: MemoryDesc | None
    attention: MemoryDesc | None
    lengths: MemoryDesc | None
    weights_layer: MemoryDesc
    weights_iter: MemoryDesc
    weights_peephole: MemoryDesc | None
    weights_projection: MemoryDesc | None
    bias: MemoryDesc | None
    dst_layer: MemoryDesc
    dst_iter: MemoryDesc | None
    dst_iter_c: MemoryDesc | None

    def __init__(
        self,
        cell: str,
        *,
        direction: str = "left2right",
        activation: str = "tanh",
        alpha: float = 0.0,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        input_forget: bool = False,
        linear_scales: Sequence[float] | None = None,
        **tensors: object,
    ) -> None:
        if strangers := tensors.keys() - set(NAMES):
            raise unknown("tensor name", min(strangers), NAMES)
        if activation not in _VANILLA_ACTIVATIONS:
            raise unknown("activation", activation, _VANILLA_ACTIVATIONS)
        alpha = real("alpha", alpha)
        vars(self).update(
            dict.fromkeys(NAMES),
            **{name: MemoryDesc.of(name, t) for name, t in tensors.items() if t is not None},
            cell=CellKind.parse("cell", cell),
            direction=Direction.parse("direction", direction),
            activation=str(activation),
            alpha=alpha if activation == "relu" else 0.0,
            activations=_parsed(activations),
            clip=None if clip is None else positive("clip", clip),
            input_forget=flag("input_forget", input_forget),
            linear_scales=_scales(linear_scales),
        )
        checks.check_functions(
            self.cell, activation, self.activations, self.input_forget, self.linear_scales
        )
        checks.check_presence(self.cell, self.tensors)
        checks.check_sizes(self.cell, self.sizes, self.lengths is not None)
        expected = shapes(self.cell, self.direction, self.sizes)
        if tensors.get("dst_layer") is None:
            vars(self)["dst_layer"] = MemoryDesc(expected["dst_layer"], self.dtype)
        checks.check_tensors(self.tensors, expected)

    @classmethod
    def from_sizes(
        cls,
        cell: str,
        *,
        T: int,
        MB: int,
        SLC: int,
        DIC: int,
        L: int = 1,
        SIC: int | None = None,
        DHC: int | None = None,
        direction: str = "left2right",
        dtype: str = "f32",
        activation: str = "tanh",
        alpha: float = 0.0,
        with_bias: bool = True,
        with_src_iter: bool = True,
        with_dst_iter: bool = True,
        with_peephole: bool = False,
        with_projection: bool = False,
        with_lengths: bool = False,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        input_forget: bool = False,
        linear_scales: Sequence[float] | None = None,
    ) -> "RnnDesc":
        """T steps of MB rows through L layers, from SLC channels to DIC."""
        T, MB = integer("T", T), integer("MB", MB)
        functions = activation, alpha, _parsed(activations), clip, input_forget
        counts = L, SLC, DIC if SIC is None else SIC, DIC if DHC is None else DHC, DIC
        flags = (
            with_bias,
            with_src_iter,
            with_dst_iter,
            with_peephole,
            with_projection,
            with_lengths,
        )
        arguments = cell, direction, dtype, *counts, *flags, *functions, _scales(linear_scales)
        try:
            template = _remembered_template(cls, *arguments)
        except TypeError:  # something cannot be hashed
            template = _template(cls, *arguments)
        return template.resized(T=T, MB=MB)

    def resized(self, *, T: int | None = None, MB: int | None = None) -> "RnnDesc":
        """The same layers for other steps and rows, in a few microseconds."""
        sizes = self.sizes
        T = sizes.T if T is None else integer("T", T)
        desc = self._at(T, sizes.MB if MB is None else integer("MB", MB))
        if sizes.SIC != sizes.DIC:
            checks.check_sizes(self.cell, desc.sizes, self.lengths is not None)
        return desc

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RnnDesc):
            return NotImplemented
        return self._form == other._form and self.tensors == other.tensors

    def __hash__(self) -> int:
        return hash((self._form, self.sizes))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> MemoryDesc:
            """A resized descriptor makes those of its tensors only when somebody asks."""
            if not (md := vars(self).get("_originals", {}).get(name)):
                raise AttributeError(f"'RnnDesc' object has no attribute {name!r}")
            dims = resized_dims(name, md.dims, *self.sizes[:2])
            return vars(self).setdefault(name, md.resized(dims))

    @lazy
    def _is_dense(self) -> bool:
        """Whether all tensors are whose shapes depend on T or MB."""
        return all(md.is_dense for name, md in self.tensors.items() if name not in WEIGHTS)

    @lazy
    def _form(self) -> tuple[object, ...]:
        """All but T, MB, and the strides that depend on those. It is quick to hash."""
        options = [getattr(self, name) for name in ("cell", "direction", *FUNCTION_OPTIONS)]
        tensors = [(n, md.dtype, n in WEIGHTS and md.strides) for n, md in self.tensors.items()]
        return *options, *self.sizes[2:], *itertools.chain(*tensors)

    @lazy
    def _shared(self) -> dict[str, Any]:
        """The attributes that this has in common with its other sizes."""
        originals = {name: md for name, md in self.tensors.items() if name not in WEIGHTS}
        names = [field.name for field in fields(self) if field.name not in originals]
        names += "dtype", "_form", "_is_dense"
        return {name: getattr(self, name) for name in names} | {"_originals": originals}

    def _at(self, T: Any, MB: Any) -> "RnnDesc":
        desc, shared = object.__new__(type(self)), self._shared
        vars(desc).update(shared, _shared=shared, sizes=Sizes(T, MB, *self.sizes[2:]))
        return desc

    def _symbolic(self) -> "RnnDesc":
        """With the symbols "T" and "N" for its steps and rows, and all tensors of those dense."""
        desc = self._at(symbol("T"), symbol("N"))
        vars(desc)["_originals"] = {
            name: dense(md.dims, md.dtype) for name, md in self._shared["_originals"].items()
        }
        return desc

    @property
    def tensors(self) -> dict[str, MemoryDesc]:
        """The tensors that are present, in order."""
        return {name: md for name in NAMES if (md := getattr(self, name)) is not None}

    @lazy
    def sizes(self) -> Sizes:
        T, MB, SLC = self.src_layer.dims
        L, _, SIC, _, DHC = self.weights_iter.dims
        DIC = self.weights_projection.dims[-1] if self.weights_projection else DHC
        return Sizes(T, MB, L, SLC, SIC, DHC, DIC)

    @lazy
    def dtype(self) -> DataType:
        """The type that h is rounded to after each step."""
        return self.src_layer.dtype

    @property
    def real_dtype(self) -> DataType:
        """The type of the sums, the workspace and the gradients."""
        return DataType.f64 if self.dtype is DataType.f64 else DataType.f32

    @property
    def c_dtype(self) -> DataType:
        """The type that LSTM's c is rounded to after each step."""
        md = self.src_iter_c or self.dst_iter_c
        return md.dtype if md else self.real_dtype

    @lazy
    def functions(self) -> tuple[Activation, ...]:
        """The activation of each gate, and after them the one that LSTM applies to c."""
        if self.linear_scales is not None:
            return tuple(Activation("linear", scale) for scale in self.linear_scales)
        if self.cell is CellKind.vanilla_rnn:
            return self.activations or (Activation(self.activation, self.alpha),)
        gate, *rest = self.activations or map(Activation, ("logistic", "tanh", "tanh"))
        return (gate, gate, rest[0]) if self.cell.is_gru else (gate, gate, rest[0], gate, rest[1])

    def keeps_preactivation(self, gate: int) -> bool:
        """Whether the workspace holds a gate's unclipped input, not its output.

        A coupled forget gate has no input: its place always holds 1 − i.
        """
        if self.input_forget and gate == 1:
            return False
        return self.clip is not None or not self.functions[gate].slope_follows_from_output


def _parsed(activations: object) -> tuple[Activation, ...] | None:
    if activations is None:
        return None
    return tuple(map(Activation.parse, sequence("activations", activations)))


def _scales(scales: object) -> tuple[float, ...] | None:
    if scales is None:
        return None
    return tuple(real("linear_scales", scale) for scale in sequence("linear_scales", scales))


def _template(cls: type[RnnDesc], cell: str, direction: str, dtype: str, *rest: Any) -> RnnDesc:
    """`from_sizes` for one step of one row."""
    kind, data = CellKind.parse("cell", cell), DataType.of("dtype", dtype)
    if data not in DATA_TYPES:
        raise unknown("dtype", dtype, DATA_TYPES)
    given = dict(zip((*Sizes._fields[2:], *_OPTIONAL, *FUNCTION_OPTIONS), rest, strict=True))
    counts = {name: integer(name, given[name], 1) for name in ("DIC", "L", "SLC", "SIC", "DHC")}
    sizes = Sizes(1, 1, **counts)
    present = {name: flag(option, given[name]) for name, option in _OPTIONAL.items()}
    if sizes.DHC != sizes.DIC and not present["weights_projection"]:
        raise InvalidArguments(
            f"DHC: expected DIC = {sizes.DIC} without a projection, got {sizes.DHC}"
        )
    present |= {f"{h}_c": present[h] and kind is CellKind.lstm for h in ("src_iter", "dst_iter")}
    present["attention"] = kind.has_attention
    tensors = {
        name: dense(dims, allowed_types(name, data)[0])
        for name, dims in shapes(kind, Direction.parse("direction", direction), sizes).items()
        if present.get(name, True)
    }
    options: dict[str, Any] = {name: given[name] for name in FUNCTION_OPTIONS} | tensors
    return cls(kind, direction=direction, **options)


_remembered_template: Callable[..., RnnDesc] = functools.lru_cache(256, typed=True)(_template)
