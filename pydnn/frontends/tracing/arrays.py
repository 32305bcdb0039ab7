"""The stand-in for a NumPy array, which records what is done to it."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.frontends.tracing import indexing, products, ufuncs
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.functions import FUNCTIONS, OPERANDS, TAKE_ARRAYS, VIEWS
from pydnn.frontends.tracing.generators import Draws
from pydnn.frontends.tracing.refusal import (
    ADVICE,
    MOST_OPERATIONS,
    Refusal,
    current_place,
    meant,
    too_large,
)
from pydnn.frontends.tracing.values import SharedRows, Traced

DRAW = (
    "the step draws random numbers, which would be frozen into a constant; "
    "draw the mask or the noise outside, and pass it among the inputs"
)
ROW_ARITHMETIC = (
    "the number of rows may be used only in shapes, since one cell serves every batch size; "
    "pass what depends on it among the weights"
)


class RowCount(NDArrayOperatorsMixin):
    """What a shape shows for the rows."""

    def __init__(self, recorder: "ArrayRecorder") -> None:
        self._recorder = recorder

    def __repr__(self) -> str:
        return "rows"

    def __index__(self) -> int:
        return self._recorder.plain_count()

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self._recorder.noted(Refusal(ROW_ARITHMETIC))

    __array_ufunc__ = __float__ = __int__ = __bool__ = _refuse
    __hash__ = object.__hash__


class ArrayRecorder:
    """One run of a step on stand-ins."""

    def __init__(self, batch: SharedRows, count: int, draws: Draws) -> None:
        """`count` is what `len` says of the rows."""
        self.batch, self.rows, self._count = batch, RowCount(self), count
        self.refusal: Refusal | None = None
        """The first, in case the step or a library catches it and carries on."""
        self.count_taken_at: str | None = None
        self.places: dict[G.Node, str | None] = {}
        """Where each value was first made."""
        self.draws, self._operations = draws, 0

    def noted(self, refusal: Refusal) -> Refusal:
        """A draw may well be the cause of another refusal."""
        cause = DRAW if self.draws.have_happened() else refusal.cause
        self.refusal = self.refusal or Refusal(cause, current_place())
        return self.refusal

    def plain_count(self) -> int:
        self.count_taken_at = self.count_taken_at or current_place()
        return self._count

    def operand(self, x: Any, takes_arrays: bool = True) -> Any:
        """An argument as the functions on values take it."""
        if isinstance(x, TracedArray):
            if x.recorder is not self:
                raise Refusal("this value is left over from another call; put it among the states")
            return x.variable.read()
        if isinstance(x, list | tuple):
            return tuple(self.operand(each, takes_arrays) for each in x)
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, np.ndarray):
            return self.batch.constant(x) if takes_arrays else x.tolist()
        return G.ROWS if x is self.rows else x

    def value(self, x: Any) -> Traced:
        return self.operand(x) if isinstance(x, TracedArray) else self.batch.constant(x)

    def key(self, key: object) -> tuple[Any, ...]:
        """An index. Beside an array, NumPy takes integers for arrays too."""
        items = key if isinstance(key, tuple) else (key,)
        arrays = TracedArray, np.ndarray, list, range
        kinds = (*arrays, int, np.integer) if any(isinstance(x, arrays) for x in items) else ()
        return tuple(self.value(x) if isinstance(x, kinds) else x for x in items)

    def record(
        self, compute: Callable[[], Any], base: "TracedArray | None" = None, **key: Any
    ) -> Any:
        """The result as stand-ins, which are views if there is a base. `key` is `Holder`'s."""
        self._operations += 1
        try:
            if self._operations > MOST_OPERATIONS:
                raise too_large()
            if self.draws.have_happened():
                raise Refusal(DRAW)
            with G.for_any_rows():
                result = compute()
        except (ValueError, TypeError, ArithmeticError) as error:
            cause = error.cause if isinstance(error, Refusal) else str(error)
            raise self.noted(Refusal(cause)) from None
        memory = None if base is None else base.variable
        if isinstance(result, list):
            return [TracedArray(self, Holder(each, memory)) for each in result]
        return result and TracedArray(self, Holder(result, memory, **key))


def _method(function: Any) -> Any:
    return lambda self, *args, **options: function(self, *args, **options)


def _refusing(cause: str) -> Callable[..., NoReturn]:
    def refuse(self: "TracedArray", *_: object, **__: object) -> NoReturn:
        raise self.recorder.noted(Refusal(cause))

    return refuse


class TracedArray(NDArrayOperatorsMixin):
    def __init__(self, recorder: ArrayRecorder, variable: Holder) -> None:
        self.recorder, self.variable, self.place = recorder, variable, current_place()
        self._shape, self.dtype = variable.read().shape, variable.read().dtype
        recorder.places.setdefault(variable.read().parts[0].node, self.place)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    @property
    def shape(self) -> tuple[Dim | RowCount, ...]:
        return tuple(self.recorder.rows if size == G.ROWS else size for size in self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        if G.ROWS in self._shape:
            raise self.recorder.noted(Refusal(ROW_ARITHMETIC))
        return int(np.prod(self._shape))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return self.recorder.plain_count() if self._shape[0] == G.ROWS else int(self._shape[0])

    def __iter__(self) -> Iterator["TracedArray"]:
        return iter(self.__array_function__(np.unstack, (), (self,), {}))

    def __getitem__(self, key: object) -> Any:
        key = self.recorder.key(key)
        base = None if indexing.has_picks(key) else self
        return self.recorder.record(
            lambda: indexing.index(self.variable.read(), key), base, key=key
        )

    def __setitem__(self, key: object, new: object) -> None:
        recorder, variable = self.recorder, self.variable

        def assign() -> None:
            variable.expect_assignment(items := recorder.key(key))
            variable.write(indexing.assigned(variable.read(), items, recorder.value(new)))

        recorder.record(assign)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        recorder, name = self.recorder, ufunc.__name__
        (out,) = options.pop("out", [None])[:1]

        def compute() -> Traced | None:
            is_known = name in ufuncs.OF_REALS or name in ufuncs.OF_ANY_TYPE or name == "matmul"
            if not is_known or method != "__call__" or options:
                spelling = name if method == "__call__" else f"{name}.{method}"
                given = "".join(f" with {option}=" for option in options)
                raise Refusal(f"{spelling}{given} cannot be compiled; {ADVICE}")
            if any(x is recorder.rows for x in inputs):
                raise Refusal(ROW_ARITHMETIC)
            operands = [
                x if type(x) in (int, float, complex, bool) else recorder.value(x) for x in inputs
            ]
            if name == "matmul":
                result = products.matmul(*map(recorder.value, inputs))
            else:
                result = ufuncs.call(name, *operands)
            if out is None:
                return result
            if not isinstance(out, TracedArray):
                raise Refusal(
                    "the step writes into a plain array; write a = a + b in place of a += b, "
                    "or start from np.zeros_like of a traced value"
                )
            out.variable.write(result)
            return None

        result = recorder.record(compute)
        return result if out is None else out

    def __array_function__(self, function: Any, _: object, args: Any, options: Any) -> Any:
        recorder, takes_arrays = self.recorder, function in TAKE_ARRAYS
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)

        def compute() -> Any:
            if function not in FUNCTIONS:
                raise Refusal(f"np.{function.__name__} cannot be compiled; {ADVICE}")
            given = [recorder.operand(x, takes_arrays) for x in args]
            part = OPERANDS.get(function, slice(0))
            given[part] = map(recorder.value, args[part])
            named = {name: recorder.operand(x, takes_arrays) for name, x in options.items()}
            if function in (np.where, np.clip, np.full_like) and G.ROWS in (
                *given,
                *named.values(),
            ):
                raise Refusal(ROW_ARITHMETIC)
            return meant(f"np.{function.__name__}", FUNCTIONS[function], given, named)

        return recorder.record(compute, self if function in VIEWS else None)

    def reshape(self, *shape: Any) -> Any:
        return self.__array_function__(
            np.reshape, (), (self, *shape) if len(shape) == 1 else (self, shape), {}
        )

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) or None)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.__array_function__(np.astype, (), (self, dtype), {})

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise self.recorder.noted(Refusal(f".{name} cannot be compiled; {ADVICE}"))

    T, mT = property(np.transpose), property(np.matrix_transpose)
    real, imag = property(np.real), property(np.imag)
    any, all, argmax, argmin = map(_method, (np.any, np.all, np.argmax, np.argmin))
    cumsum, round, take, diagonal = map(_method, (np.cumsum, np.round, np.take, np.diagonal))
    conj = _method(np.conjugate)
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    clip, dot, copy, squeeze, swapaxes = map(
        _method, (np.clip, np.dot, np.copy, np.squeeze, np.swapaxes)
    )

    __bool__ = _refusing(
        "the step branches on a traced value, which differs by row and step; write "
        "np.where(condition, a, b), and use & | ~, np.maximum and np.minimum for Python's own"
    )
    __float__ = __int__ = __index__ = __complex__ = item = tolist = _refusing(
        "a traced value cannot become a Python number; use NumPy's functions in place "
        "of math's, and pass a table to look it up in among the weights"
    )
    __array__ = _refusing(
        "a function here turns a traced value into a plain array with asarray, as "
        f"scipy.special.softmax does; {ADVICE}"
    )
