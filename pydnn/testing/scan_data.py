"""Data for a cell that nothing is known about, and the loop that says what the cell means."""

import math
from collections.abc import Mapping

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.prop import Prop
from pydnn.core.values import unknown
from pydnn.graph.node import name_of
from pydnn.scan.desc import ScanDesc
from pydnn.scan.problem import pass_of


def draw(desc: ScanDesc, seed: int = 0, is_positive: bool = False) -> dict[str, Array]:
    """All arguments of the forward pass. States are positive, since some cells divide by them."""
    rng, step, drawn = np.random.default_rng(seed), desc.cell.step, {}
    for name, x in desc.cell.parameters.items():
        shape = dims_of(desc, name)
        array: Array
        if x.dtype.kind == "f":
            array = rng.uniform(0.25 if is_positive or x in step.states else -1, 1, shape)
            if x in step.weights and x.ndim > 1:
                array /= shape[-2] if is_positive else math.sqrt(shape[-2])
        else:
            array = rng.random(shape) < 0.3 if x.dtype == bool else rng.integers(0, 4, shape)
        drawn[name] = np.asarray(array, x.dtype)
    if desc.with_lengths:
        drawn["lengths"] = rng.integers(0, desc.T, desc.MB, np.int32, endpoint=True)
        drawn["lengths"][desc.MB // 2 :][:1] = desc.T
    return drawn


def draw_seeds(desc: ScanDesc, seed: int = 0) -> dict[str, Array]:
    """The gradients of the results."""
    rng = np.random.default_rng([seed, 1])
    return {
        f"diff_{name}": rng.uniform(-1, 1, dims_of(desc, name)).astype(desc.dtype.numpy)
        for name in desc.cell.real_results
    }


def dims_of(desc: ScanDesc, name: str) -> tuple[int, ...]:
    return tuple(map(int, desc.cell.type_of(name, desc.T, desc.MB)[0]))


def finite_problem(
    desc: ScanDesc, seed: int, values: Mapping[str, object]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Arguments, and the loop's results. Roots and logarithms may need all data to be positive."""
    given = _checked(desc, values)
    for is_positive in (False, True):
        results = loop(desc, arguments := draw(desc, seed, is_positive) | given)
        if not (wrong := [name for name, y in results.items() if not np.isfinite(y).all()]):
            return arguments, results
    raise InvalidArguments(
        f"values: expected data on which the step stays finite, got NaN or infinity in {wrong[0]}; "
        "pass the tensors that need a certain range"
    )


def _checked(desc: ScanDesc, values: Mapping[str, object]) -> dict[str, Array]:
    every = pass_of(desc.cell, Prop.forward_inference, (), ()).slots(desc.T, desc.MB, 0)
    slots, checked = {slot.name: slot for slot in every if not slot.is_output}, {}
    for name, value in values.items():
        if name not in slots:
            raise unknown("values", name, slots)
        checked[name] = np.array(slots[name].check(value))
        if slots[name].bounds:
            slots[name].check_bounds(checked[name])
    return checked


def widened(arrays: Mapping[str, Array], dtype: type = np.float64) -> dict[str, Array]:
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def loop(desc: ScanDesc, arguments: Mapping[str, Array]) -> dict[str, Array]:
    """The user's function, step by step in f64. It shares nothing with the tracer."""
    cell, now = desc.cell, widened(arguments)
    lengths = now.pop("lengths", np.full(desc.MB, desc.T))
    inputs = {name: now[name] for name in map(name_of, cell.step.inputs)}
    results = {name: np.zeros(dims_of(desc, name)) for name in cell.outputs}
    states = [*map(name_of, cell.step.states)]
    with np.errstate(all="ignore"):
        for t in range(desc.T if desc.MB else 0)[:: -1 if desc.reverse else 1]:
            new = desc.step(**now | {name: x[t] for name, x in inputs.items()})
            running = t < lengths
            for name in cell.outputs:
                results[name][t, running] = new[name][running]
            for name in states:
                now[name] = now[name].copy()
                now[name][running] = new[name][running]
    return results | {f"dst_{name}": now[name] for name in states}
