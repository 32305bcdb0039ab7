"""The built-in cell: one direction of one layer of the RNN primitive, with its weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.runtime.team import why_no_code
from pydnn.core.attr import Attr, FpMath, as_attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.memory import as_array
from pydnn.core.reorder import dequantize, reorder
from pydnn.core.values import mapping, sequence
from pydnn.graph.passes.codes import is_too_few
from pydnn.layers.codes import MatrixScales, coded
from pydnn.layers.compiled import CompiledRunner, constant_weights
from pydnn.layers.engine import CellRunner
from pydnn.layers.input_map import InputMap, MappedEngine
from pydnn.layers.protocol import BoundStep, State, checked_state
from pydnn.layers.steps import as_values
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind
from pydnn.rnn.pd import rnn_fwd_pd
from pydnn.rnn.problem import SCALINGS
from pydnn.rnn.tensors import MATRICES


class Cell:
    """A cell of the RNN primitive. It keeps a read-only copy of its weights.

    They have the primitive's shapes and gate order, without L and D: `weights_layer` is [C, G, H],
    `weights_iter` [units, G, H], `bias` [G, H] ([4, H] if linear before reset), `weights_peephole`
    [3, H] and `weights_projection` [H, units]. `initial` holds a [width] vector for each state,
    in place of zeros. `dtype` is the precision, by default that of `weights_layer`; "u8" and "s8"
    take their scales from `attr`. With "f32", `attr` may give `fpmath`, and a matrix may be int8
    codes, for which `scales` has the pair (rows, columns) under its name; `fpmath="int8"` makes
    such codes. A cell in 8 bits may read (x − `input_offset`)·`input_scale`, both [C], for x. In
    every precision but f64, inputs and states are float32.
    """

    def __init__(
        self,
        kind: str,
        weights_layer: Any,
        weights_iter: Any,
        bias: Any = None,
        *,
        weights_peephole: Any = None,
        weights_projection: Any = None,
        activation: str = "tanh",
        alpha: float = 0.0,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        input_forget: bool = False,
        initial: Sequence[Any] | None = None,
        dtype: Any = None,
        attr: Attr | None = None,
        input_offset: Any = None,
        input_scale: Any = None,
        scales: Mapping[str, Any] | None = None,
    ) -> None:
        optional = {
            "bias": bias,
            "weights_peephole": weights_peephole,
            "weights_projection": weights_projection,
        }
        given = {"weights_layer": weights_layer, "weights_iter": weights_iter}
        given |= {name: array for name, array in optional.items() if array is not None}
        if dtype is None and isinstance(weights_layer, list | tuple):
            dtype = DataType.f32
        given = {name: _numbers(name, array) for name, array in given.items()}
        for name, rank in zip(MATRICES, (3, 3, 2), strict=True):
            if name in given and (given[name].ndim != rank or not given[name].size):
                axes = "[inputs, gates, units]" if rank == 3 else "[hidden, units]"
                raise InvalidArguments(f"{name}: expected {axes}, got shape {given[name].shape}")
        C, _, H = given["weights_layer"].shape
        data = DataType.of("dtype", given["weights_layer"].dtype if dtype is None else dtype)
        self._attr = as_attr(attr)
        is_fpmath = data is DataType.f32 and Attr() != self._attr == Attr(fpmath=self._attr.fpmath)
        if data.is_float != (attr is None) and not is_fpmath:
            raise InvalidArguments(
                f"attr: expected scales with u8 and s8, and only then; got {attr} with {data}"
            )
        self._desc = RnnDesc.from_sizes(
            kind,
            T=1,
            MB=1,
            SLC=C,
            DHC=H,
            dtype=data,
            DIC=H if weights_projection is None else given["weights_projection"].shape[1],
            with_bias=bias is not None,
            with_peephole=weights_peephole is not None,
            with_projection=weights_projection is not None,
            activation=activation,
            alpha=alpha,
            activations=activations,
            clip=clip,
            input_forget=input_forget,
        )
        self._scales = {} if scales is None else self._checked_scales(scales, given)
        self._weights = {name: self._converted(name, array) for name, array in given.items()}
        if self._attr.fpmath is FpMath.int8:
            matrices = {name: self._weights[name] for name in MATRICES if name in given}
            for name, (codes, found) in coded(matrices).items():
                self._weights[name] = _frozen(codes)
                self._scales[name] = MatrixScales(*map(_frozen, found))
        self._widths = (self.units, H)[: self.kind.states]
        self._initial = None if initial is None else self._checked_initial(initial)
        self._input_map = self._checked_input_map(input_offset, input_scale)

    @property
    def kind(self) -> CellKind:
        return self._desc.cell

    @property
    def dtype(self) -> DataType:
        return self._desc.dtype

    @property
    def units(self) -> int:
        return self._desc.sizes.DIC

    @property
    def feature_size(self) -> int:
        return self._desc.sizes.SLC

    @property
    def weights(self) -> dict[str, Array]:
        """The constructor's arrays by name, as codes or in the types that the primitive reads."""
        return dict(self._weights)

    @property
    def options(self) -> dict[str, Any]:
        """The rest of what makes this cell: `Cell(**cell.weights, **cell.options)` is a copy."""
        desc, rows = self._desc, vars(self._input_map) if self._input_map else {}
        return {
            "kind": desc.cell,
            "activation": desc.activation,
            "alpha": desc.alpha,
            "activations": desc.activations,
            "clip": desc.clip,
            "input_forget": desc.input_forget,
            "initial": self._initial,
            "dtype": desc.dtype,
            "attr": None if desc.dtype.is_float and self._attr == Attr() else self._attr,
            **{f"input_{name}": row for name, row in rows.items()},
            **({"scales": dict(self._scales)} if self._scales else {}),
        }

    @property
    def macc(self) -> int:
        """Multiply-adds in one step of one row."""
        return sum(array.size for name, array in self._weights.items() if name != "bias")

    @property
    def state_size(self) -> int:
        """Bytes of one row's state."""
        return sum(self._widths) * self._desc.real_dtype.size

    @property
    def comp_buf_size(self) -> int:
        """Bytes of temporary memory for one step of one row."""
        return rnn_fwd_pd(self._desc, attr=self._attr).scratchpad_size * self._desc.real_dtype.size

    def initial_state(self, N: int) -> State:
        if self._initial is not None:
            return tuple(np.tile(row, (N, 1)) for row in self._initial)
        return tuple([np.zeros((N, width), self._desc.real_dtype.numpy) for width in self._widths])

    def step(self, x: Any, state: Any, attention: Any = None) -> tuple[Array, State]:
        """One step of N rows: x is [N, feature_size], and AUGRU's attention [N, 1]."""
        x = as_array("x", x)
        if x.ndim != 2 or x.shape[1] != self.feature_size:
            raise InvalidArguments(f"x: expected shape [N, {self.feature_size}], got {x.shape}")
        state = checked_state(state, self.initial_state(len(x)))
        extra = {} if attention is None else {"attention": as_array("attention", attention)[None]}
        y, state = self.run_sequence(x[None], state, None, False, **extra)
        return y[0], state

    def run_sequence(
        self, x: Array, state: State, lengths: Array | None, reverse: bool, **attention: Array
    ) -> tuple[Array, State]:
        """For layers, which check the arguments: see `AnyCell`."""
        return self._engine.run(x, state, lengths, reverse, **attention)

    def bind_step(self, x: Array, state: State) -> BoundStep:
        """For layers, which check the arguments: see `AnyCell`."""
        return self._engine.bind_step(x, state)

    def astype(self, dtype: Any, attr: Attr | None = None) -> "Cell":
        """This cell in another precision. The 8-bit ones need the scales in `attr`."""
        arguments = self.options
        arguments.update(input_offset=None, input_scale=None, scales=None)
        arguments.update(real_weights(self), dtype=dtype, attr=attr)
        return Cell(**arguments)

    def __repr__(self) -> str:
        return f"<Cell {self.kind} {self.dtype}, {self.feature_size} -> {self.units}>"

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: dict[str, Any] = {**self.options, **self._weights}
        return functools.partial(Cell, **arguments), ()

    @lazy
    def _engine(self) -> CellRunner:
        return _engine_of(self)

    def _converted(self, name: str, array: Array) -> Array:
        md = self._desc.tensors[name].replace(scaling=SCALINGS.get(name))
        if array.shape != md.dims[2:]:
            raise InvalidArguments(
                f"{name}: expected shape {md.dims[2:]} for {self.kind}, got {array.shape}"
            )
        if name in self._scales:
            return _frozen(array.copy())
        if not (source := DataType.of(name, array.dtype)).is_float and source is not md.dtype:
            raise InvalidArguments(f"{name}: expected real numbers, got {array.dtype}")
        return _frozen(np.asarray(reorder(array[None, None], md, self._attr))[0, 0])

    def _checked_initial(self, initial: object) -> State:
        rows = [_numbers("initial", row) for row in sequence("initial", initial)]
        if (got := [row.shape for row in rows]) != (expected := [(n,) for n in self._widths]):
            raise InvalidArguments(f"initial: expected shapes {expected}, got {got}")
        return tuple(_frozen(row.astype(self._desc.real_dtype.numpy)) for row in rows)

    def _checked_scales(self, scales: object, given: dict[str, Array]) -> dict[str, MatrixScales]:
        if self.dtype is not DataType.f32:
            raise InvalidArguments(f"scales: expected them only with dtype f32, got {self.dtype}")
        checked = {}
        for name, pair in mapping("scales", scales).items():
            if name not in MATRICES or name not in given or given[name].dtype != np.int8:
                raise InvalidArguments(f"scales: expected names of int8 matrices, got {name!r}")
            label, shape = f"scales of {name}", given[name].shape
            parts = [_numbers(label, part) for part in sequence(label, pair)]
            if (got := [part.shape for part in parts]) != (expected := [shape[:1], shape[1:]]):
                raise InvalidArguments(f"{label}: expected shapes {expected}, got {got}")
            checked[name] = MatrixScales(*(_finite_f32(label, part) for part in parts))
        return checked

    def _checked_input_map(self, offset: Any, scale: Any) -> InputMap | None:
        if offset is None and scale is None:
            return None
        if self.dtype.is_float and self._attr.fpmath is not FpMath.int8:
            raise InvalidArguments(
                'input_offset, input_scale: expected them only with u8 and s8, or fpmath="int8"; '
                f"got {self.dtype}"
            )
        rows, C = [], self.feature_size
        for name, given, neutral in (("input_offset", offset, 0), ("input_scale", scale, 1)):
            row = np.full(C, neutral) if given is None else _numbers(name, given)
            if row.shape != (C,):
                raise InvalidArguments(f"{name}: expected shape {(C,)}, got {row.shape}")
            if name == "input_scale" and not row.all():
                raise InvalidArguments("input_scale: expected no zeros")
            rows.append(_finite_f32(name, row))
        return InputMap(*rows)


def real_weights(cell: Cell) -> dict[str, Array]:
    """A cell's weights, with the scales of 8-bit ones and the map of the input undone."""
    weights = cell.weights
    for name, array in weights.items():
        if name in cell._scales:
            weights[name] = cell._scales[name].decode(array)
        elif array.dtype == np.int8:
            weights[name] = dequantize(array, cell._attr, SCALINGS[name])
    return cell._input_map.absorbed(cell.kind, weights) if cell._input_map else weights


def centred(cell: Cell, centre: Array) -> Cell:
    """The cell in 8 bits, which multiplies only an input's distance from `centre` by its codes.
    The bias holds the rest of the product, from the exact weights."""
    weights = InputMap(-centre, np.ones_like(centre)).absorbed(cell.kind, cell.weights)
    arguments: dict[str, Any] = cell.options | weights
    arguments.update(attr=Attr(fpmath="int8"), input_offset=centre)
    return Cell(**arguments)


def shared_engine(forward: object, backward: object) -> CellRunner | None:
    """One primitive for both directions, if the cells differ in their values alone."""
    if type(forward) is not Cell or type(backward) is not Cell:
        return None
    if (forward._desc, forward._attr) != (backward._desc, backward._attr):
        return None
    return _engine_of(forward, backward) if forward._input_map == backward._input_map else None


def _engine_of(first: Cell, *others: Cell) -> CellRunner:
    cells = first, *others
    if first._attr.fpmath is FpMath.int8:
        if is_too_few(first.macc) or why_no_code():
            return _engine_of(*(cell.astype("f32") for cell in cells))
        constants = [constant_weights(cell._weights, cell._scales) for cell in cells]
        return CompiledRunner(first._desc, first._attr, constants, first._input_map)
    weights = [real_weights(cell) if cell._scales else cell.weights for cell in cells]
    arguments = first._desc, first._attr, weights
    return (
        MappedEngine(*arguments, first._input_map) if first._input_map else CellRunner(*arguments)
    )


def _numbers(name: str, given: Any) -> Array:
    """An array, a tensor, or nested lists. Whole numbers in lists count as real ones."""
    if not isinstance(given, list | tuple):
        return as_array(name, given)
    array = as_values(name, given)
    if array.dtype.kind not in "iuf":
        raise InvalidArguments(f"{name}: expected real numbers, got a list of {array.dtype}")
    return array.astype(np.float64)


def _finite_f32(name: str, array: Array) -> Array:
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise InvalidArguments(f"{name}: expected finite values, got NaN or infinity")
    return _frozen(array.astype(np.float32))


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array
