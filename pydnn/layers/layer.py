"""What every layer and model shares: the call, the layout of x, and the state of a stream."""

import abc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import as_array
from pydnn.core.values import flag
from pydnn.layers import precision
from pydnn.layers.cell import centred
from pydnn.layers.protocol import (
    AnyCell,
    BoundStep,
    State,
    checked_state,
    has_attention,
    initial_state,
)
from pydnn.layers.steps import Steps, as_values, checked_lengths, checked_mask
from pydnn.layers.summary import summary_table

_Call = tuple[Array, State, Steps]
"""The checked arguments of `_forward`."""


class _Frame(NamedTuple):
    """One step bound to a stateful layer's own arrays. x and y are laid out as the user's."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    x: Array
    run: Callable[[], object]
    y: Array


class Layer(abc.ABC):
    """The base of `Rnn`, `Bidirectional` and `Stack`.

    x is [T, N, C], or [N, T, C] if `batch_first`; a 2-D x is one sequence. A state is a flat tuple
    of [N, width] arrays: by layer, then direction, then h before c.
    """

    quantization: precision.QuantizationReport | None = None
    """On the result of `quantize`, the error that it measured."""

    def __init__(
        self,
        cells: Sequence[AnyCell],
        units: int,
        return_sequences: bool,
        stateful: bool,
        batch_first: bool | None,
        needs_mask: bool,
    ) -> None:
        self.cells = tuple(cells)
        self.feature_size, self.units = self.cells[0].feature_size, units
        self.return_sequences = flag("return_sequences", return_sequences)
        self.stateful = flag("stateful", stateful)
        self.batch_first = None if batch_first is None else flag("batch_first", batch_first)
        self.needs_mask = flag("needs_mask", needs_mask)
        self._state_count = len(self.initial_state(1))
        self._needs_attention = any(map(has_attention, self.cells))
        # A cell that loops in NumPy may widen its state as it goes.
        self._has_fixed_types = all(hasattr(cell, "run_sequence") for cell in self.cells)
        self._state: State | None = None
        self._frame: _Frame | None = None

    def __call__(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        mask: Any = None,
        attention: Any = None,
    ) -> Any:
        """The output alone. A stateful layer starts from its stored state, and stores the next."""
        frame = self._frame
        if frame and type(x) is np.ndarray and state is lengths is mask is attention is None:
            shape, dtype, source, run, result = frame
            if x.shape == shape and x.dtype == dtype:
                source[...] = x
                run()
                return result.copy()
        x = as_array("x", x)
        y, final = self.run(x, state, lengths, mask, attention)
        if self.stateful:
            self._store(final)
            if lengths is mask is attention is None and self._time_major(x).shape[0] == 1:
                self._frame = self._bind_frame(x)
        return y

    def run(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        mask: Any = None,
        attention: Any = None,
    ) -> tuple[Any, State]:
        """The output and the final state. It changes nothing, and serves many threads."""
        x = as_array("x", x)
        sequences, state, steps = self._prepare(x, state, lengths, mask, attention)
        y, state = self._forward(sequences, state, steps)
        return self._split(self._laid_out(y, x.ndim)), state

    def initial_state(self, N: int) -> State:
        return tuple([part for cell in self.cells for part in initial_state(cell, N)])

    @property
    def state(self) -> State | None:
        """A copy of the stored state; None before the first call, and after a full reset."""
        return None if self._state is None else tuple(part.copy() for part in self._state)

    @state.setter
    def state(self, state: Any) -> None:
        if state is None:
            return self.reset_state()
        if not self.stateful:
            raise InvalidArguments("state: only a stateful layer stores one; pass state= to a call")
        first = state[0] if isinstance(state, tuple | list) and state else ()
        like = self.initial_state(len(first) if np.ndim(first) == 2 else 1)
        self._store(checked_state(state, like, self._has_fixed_types))

    def reset_state(self, rows: Any = None) -> None:
        """Start all streams afresh, at any N; or only `rows`, given as indices or as booleans."""
        if rows is None:
            self._state = self._frame = None
        elif self._state and (index := as_values("rows", rows)).size:
            N = len(self._state[0])
            try:
                index = np.arange(N)[index]
            except IndexError:
                raise InvalidArguments(
                    f"rows: expected indices below {N}, or {N} booleans; got {rows!r}"
                ) from None
            for part, start in zip(self._state, self.initial_state(N), strict=True):
                part[index] = start[index]

    def summary(self) -> None:
        """Print the shapes, parameters, multiply-adds and memory of each cell."""
        print(summary_table([leaf._labelled_cells() for leaf in self._leaves()]))

    def astype(self, dtype: Any, *, fpmath: str | None = None) -> Self:
        """This model in "f32", "f64", "bf16" or "f16", with no stored state.

        With "f32", `fpmath` is `Attr`'s: only the matrices are narrowed, to 16 bits or to "int8".
        """
        if not (data := DataType.of("dtype", dtype)).is_float:
            raise InvalidArguments(f"dtype: expected a float type, got {dtype}; see quantize()")
        attr = None if Attr(fpmath=fpmath) == Attr() else Attr(fpmath=fpmath)
        if attr and data is not DataType.f32:
            raise InvalidArguments(f"fpmath: expected the dtype f32 with it, got {data}")
        cells = precision.built_in("astype", self.cells)
        return self._with_cells([cell.astype(dtype, attr) for cell in cells])

    def quantize(self, samples: Any) -> Self:
        """`astype("f32", fpmath="int8")`, with its error on the samples as `quantization`.

        `samples` is one x or an iterable of samples, each an x or a dict of `run`'s arguments.
        Where inputs far from 0 cause the error, the cells centre them. Above 10% it warns.
        """
        precision.built_in("quantize", self.cells)
        model, result = self.astype("f32"), self.astype("f32", fpmath="int8")
        calls = [model._prepare(**call) for call in precision.calls(samples)]
        if not calls:
            raise InvalidArguments("samples: expected at least one, got none")
        wanted = model._outputs(calls)
        report = precision.QuantizationReport.of(wanted, result._outputs(calls))
        if report.relative_error > precision.SMALL_ERROR:
            other = model._centred(calls)
            trial = precision.QuantizationReport.of(wanted, other._outputs(calls))
            if trial.rms_error < precision.CLEAR_GAIN * report.rms_error:
                result, report = other, trial
        if report.relative_error > precision.WARNED_ERROR:
            warnings.warn(
                f"quantize: 8 bits are too few for this model; {report}. Try astype('bf16')",
                stacklevel=2,
            )
        result.quantization = report
        return result

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(map(repr, self.cells))}>"

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and not name.startswith("_") and name != "quantization":
            raise AttributeError(f"{name} is fixed; make a new layer, which can share the cells")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frame": None, "_state": self.state}

    @abc.abstractmethod
    def _forward(self, x: Array, state: State, steps: Steps) -> tuple[Array, State]:
        """From checked [T, N, C] to [T, N, units], or to [N, units] without sequences."""

    @abc.abstractmethod
    def _with_cells(self, cells: Sequence[AnyCell]) -> Self:
        """A new layer with the same options."""

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, other than cells and layers."""
        return {name: getattr(self, name) for name in ("stateful", "batch_first", "needs_mask")}

    def _bind(self, x: Array, state: State) -> BoundStep | None:
        """`_forward` for T = 1, as `AnyCell.bind_step` does it, if this layer can."""
        return None

    def _leaves(self) -> Sequence["Layer"]:
        """The layers that hold the cells, in order."""
        return (self,)

    def _reversals(self) -> tuple[bool, ...]:
        """For each cell of a leaf, whether it runs against time."""
        return (False,)

    def _split(self, y: Array) -> Any:
        """The output as the user gets it."""
        return y

    def _outputs(self, calls: Sequence[_Call]) -> list[Array]:
        return [self._forward(*call)[0] for call in calls]

    def _centred(self, calls: Sequence[_Call]) -> Self:
        """This f32 model in 8 bits, with each cell centred on what these calls feed it."""
        cells: list[AnyCell] = []
        inputs = [x for x, _, _ in calls]
        for leaf, own in zip(self._leaves(), self._state_slices(), strict=True):
            seen = [(x, s[own], steps) for x, (_, s, steps) in zip(inputs, calls, strict=True)]
            centre = precision.centre_of([steps.valid(x) for x, _, steps in seen])
            cells += [centred(cell, centre) for cell in precision.built_in("quantize", leaf.cells)]
            inputs = leaf._outputs(seen)
        return self._with_cells(cells)

    def _labelled_cells(self) -> list[tuple[AnyCell, bool]]:
        return list(zip(self.cells, self._reversals(), strict=True))

    def _state_slices(self) -> list[slice]:
        ends = np.cumsum([0] + [leaf._state_count for leaf in self._leaves()]).tolist()
        return list(map(slice, ends, ends[1:]))

    def _prepare(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        mask: Any = None,
        attention: Any = None,
    ) -> _Call:
        x = as_array("x", x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.feature_size:
            axes, C = "N, T" if self.batch_first else "T, N", self.feature_size
            raise InvalidArguments(f"x: expected shape [{axes}, {C}] or [T, {C}], got {x.shape}")
        if x.ndim == 3 and self.batch_first is None:
            raise InvalidArguments(
                f"x: got shape {x.shape}, but the weights did not record which axis is time; "
                "import them with batch_first=True or batch_first=False"
            )
        sequences = self._time_major(x)
        T, N, _ = sequences.shape
        if lengths is not None and mask is not None:
            raise InvalidArguments("expected lengths or a mask, got both")
        if mask is not None:
            mask = self._time_major(checked_mask(mask, x.shape[:-1])[..., None])[..., 0]
        elif lengths is not None:
            lengths = checked_lengths("lengths", lengths, T, N)
        elif self.needs_mask:
            raise InvalidArguments("mask: missing; this model masks, so pass mask= or lengths=")
        if self._needs_attention != (attention is not None):
            got = "none" if attention is None else "it without one"
            raise InvalidArguments(f"attention: expected with an AUGRU cell, got {got}")
        if attention is not None:
            attention = as_array("attention", attention)
            if attention.shape not in (x.shape[:-1], shape := (*x.shape[:-1], 1)):
                raise InvalidArguments(f"attention: expected shape {shape}, got {attention.shape}")
            attention = self._time_major(attention.reshape(shape))
        return sequences, self._start(state, N), Steps(lengths, mask, attention)

    def _start(self, state: Any, N: int) -> State:
        if state is not None:
            return checked_state(state, self.initial_state(N), self._has_fixed_types)
        if not (stored := self._state):
            return self.initial_state(N)
        if len(stored[0]) != N:
            raise InvalidArguments(
                f"x: expected {len(stored[0])} rows, as the stored state has, got {N}; "
                "call reset_state() or pass state="
            )
        return stored

    def _time_major(self, x: Array) -> Array:
        return x[:, None] if x.ndim == 2 else x.swapaxes(0, 1) if self.batch_first else x

    def _laid_out(self, y: Array, x_rank: int) -> Array:
        if x_rank == 2:
            return y[..., 0, :]
        return y.swapaxes(0, 1) if self.batch_first and y.ndim == 3 else y

    def _store(self, state: State) -> None:
        if self._frame and self._state and len(self._state[0]) == len(state[0]):
            for stored, part in zip(self._state, state, strict=True):
                stored[...] = part  # in place, so that the frame stays bound
        else:
            self._frame, self._state = None, tuple(np.array(part, order="C") for part in state)

    def _bind_frame(self, x: Array) -> _Frame | None:
        if self._frame and (self._frame.shape, self._frame.dtype) == (x.shape, x.dtype):
            return self._frame
        source = np.zeros(self._time_major(x).shape, x.dtype)
        if not self._state or not (bound := self._bind(source, self._state)):
            return None
        run, y = bound
        return _Frame(x.shape, x.dtype, source.reshape(x.shape), run, self._laid_out(y, x.ndim))
