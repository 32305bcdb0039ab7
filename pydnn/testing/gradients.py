"""`check_gradients`: finite differences for any scalar function of arrays."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import flag, integer, unknown
from pydnn.testing.differences import Differences
from pydnn.testing.report import Report
from pydnn.testing.tolerance import largest, magnitude, tolerance

Arrays: TypeAlias = Mapping[str, ArrayLike] | Sequence[ArrayLike | None] | Array

_NARROW = {"float16": DataType.f16, "bfloat16": DataType.bf16}


def check_gradients(
    f: Callable[..., Any], inputs: Arrays, grads: Arrays, seed: int = 0, full: bool = False
) -> Report:
    """Compare the claimed gradients of the scalar function `f` with central differences.

    `inputs` is an array, a list of positional arguments, or a dict, which f takes as keywords or
    whole. `grads` has the same form; an input that it omits, or has None for, is held constant.
    f gets float64 arrays and has to compute in float64. The quick form takes two directions for
    each input, and `full` goes element by element.
    """
    seed, full = integer("seed", seed), flag("full", full)
    if not callable(f):
        raise InvalidArguments(f"f: expected a function, got {type(f).__name__}")
    point, claimed = _by_name(inputs), {}
    for name, grad in _by_name(grads).items():
        if name not in point:
            raise unknown("grads", name, point)
        if grad is not None:
            point[name] = _numbers(f"inputs, {name}", point[name]).astype(np.float64)
            claimed[name] = _numbers(f"grads, {name}", grad, point[name].shape)
    if not claimed:
        raise InvalidArguments("grads: expected at least one gradient, got none")
    call = _caller(f, inputs)
    fixed = {name: _widened(value) for name, value in point.items()}

    def losses(moved: Mapping[str, Array]) -> Array:
        [(name, points)] = moved.items()
        return np.array([_scalar(call({**fixed, name: np.asarray(x)})) for x in points])

    depth = max(grad.size for grad in claimed.values())
    finite = {n: np.nan_to_num(g.astype(float), posinf=0, neginf=0) for n, g in claimed.items()}
    peers = 0.01 * largest(finite.values())  # unlike an RNN's, these may differ much in scale

    def bound(name: str, slope: float) -> float:
        size = max(slope, magnitude(finite[name], peers))
        narrow = _NARROW.get(claimed[name].dtype.name)
        return tolerance(narrow, 0, size) if narrow else tolerance(DataType.f32, depth, size)

    return Report(Differences(losses, point).check(claimed, bound, seed, full))


def _by_name(arrays: Arrays) -> dict[str, Any]:
    if isinstance(arrays, Mapping):
        return dict(arrays)
    values = arrays if isinstance(arrays, list | tuple) else [arrays]
    return {f"input {index}": value for index, value in enumerate(values)}


def _caller(f: Callable[..., Any], inputs: Arrays) -> Callable[[dict[str, Any]], Any]:
    if not isinstance(inputs, Mapping):
        return lambda point: f(*point.values())
    try:
        inspect.signature(f).bind(**inputs)
    except TypeError:
        return f
    return lambda point: f(**point)


def _numbers(name: str, value: object, shape: tuple[int, ...] | None = None) -> Array:
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64):
        raise InvalidArguments(f"{name}: expected real numbers, got type {array.dtype}")
    if shape not in (None, array.shape):
        raise InvalidArguments(f"{name}: expected shape {shape}, got {array.shape}")
    return array


def _widened(value: object) -> object:
    """A float array in f64. Anything else, such as an array of indices, stays as it is."""
    is_float = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return np.array(value, np.float64) if is_float else value


def _scalar(result: object) -> float:
    loss = np.asarray(result)
    if loss.size != 1 or loss.dtype != np.float64:
        raise InvalidArguments(
            f"f: expected it to return one float64, got {loss.dtype} of shape {loss.shape}"
        )
    return loss.item()
