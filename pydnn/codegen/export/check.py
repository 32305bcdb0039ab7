"""NAME_check.c: a whole program that runs a few frames against stored results.

It draws its inputs from the same generator as `frames` here, so only results are stored.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pydnn.codegen.export.bundle import Bundle
from pydnn.codegen.export.header import c_type, named
from pydnn.codegen.export.text import filled
from pydnn.core.dtypes import Array

FRAMES = 3
_MOST_SAMPLES = 200  # of each output


class Trial(NamedTuple):
    """What the model gives for `frames`, from its first state on, once its delay is over."""

    sizes: tuple[int, ...]
    integer: int
    """The value of every input that is no float."""
    outputs: Sequence[Sequence[Array]]
    tolerance: float


def frames(bundle: Bundle, sizes: Sequence[int], integer: int) -> Iterator[list[Array]]:
    """Floats lie between 0 and 1/2, where logarithms and roots are defined."""
    drawn = 0
    for _ in range(bundle.lag + FRAMES):
        arrays = []
        for x in bundle.inputs:
            shape = bundle.shape_at(x, sizes)
            counters = np.arange(drawn, drawn := drawn + math.prod(shape), dtype=np.uint32)
            bits = (counters * counters + counters) * np.uint32(2654435761) >> 20
            values = (bits + 1) / 8192 if x.dtype.kind == "f" else np.full(bits.shape, integer)
            arrays.append(values.astype(x.dtype).reshape(shape))
        yield arrays


def check_program(bundle: Bundle, trial: Trial) -> str:
    inputs, outputs = named("in", bundle.inputs), named("out", bundle.outputs)
    arrays = [
        f"static {c_type(x.dtype)} {word}[{bundle.name}_{word}_CAPACITY];"
        for word, x in (*inputs, *outputs)
    ]
    fills, comparisons = [], []
    for word, x in inputs:
        value = "draw()" if x.dtype.kind == "f" else f"(draw(), {trial.integer})"
        count = math.prod(bundle.shape_at(x, trial.sizes))
        fills.append(f"        for (i = 0; i < {count}; i++) {word}[i] = {value};")
    for index, (word, _) in enumerate(outputs):
        values = np.stack([frame[index].ravel() for frame in trial.outputs]).astype(np.float64)
        if not values.size:
            continue
        stride = 1 + (values.shape[1] - 1) // _MOST_SAMPLES | 1
        samples, finite = values[:, ::stride], abs(values[np.isfinite(values)])
        rows = ",\n".join(f"    {{{', '.join(map(_number, row))}}}" for row in samples.tolist())
        arrays.append(
            f"static const double want_{word}[FRAMES][{samples.shape[1]}] = {{\n{rows}\n}};"
        )
        comparisons.append(
            f"        for (i = 0; i < {samples.shape[1]}; i++)\n"
            f"            compare((double){word}[i * {stride}], want_{word}[frame][i], "
            f"{finite.max(initial=0.01):.6g});"
        )
    arguments = (*map(str, trial.sizes), *(word for word, _ in (*inputs, *outputs)))
    return filled(
        "check.c",
        name=bundle.name,
        frames=FRAMES,
        lag=bundle.lag,
        tolerance=trial.tolerance,
        arrays="\n".join(arrays),
        fills="\n".join(fills),
        comparisons="\n".join(comparisons),
        arguments="".join(f", {argument}" for argument in arguments),
    )


def _number(value: float) -> str:
    return f"{value:.7e}" if math.isfinite(value) else "NOT_FINITE"
