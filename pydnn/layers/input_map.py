"""An affine map for each input channel, by which channels of any ranges share one 8-bit scale."""

from dataclasses import dataclass

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.layers.engine import Engine
from pydnn.layers.protocol import BoundStep, State


@dataclass(frozen=True, eq=False)
class InputMap:
    """From x to (x − offset)·scale. Both are [C], in f32."""

    offset: Array
    scale: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputMap) and np.array_equal(
            (self.offset, self.scale), (other.offset, other.scale)
        )

    def __call__(self, x: Array) -> Array:
        """NaN counts as 0, as it does wherever values become codes."""
        if x.dtype != np.float32:
            return x  # for the engine to refuse
        mapped = np.where(x == x, x, np.float32(0))
        with np.errstate(over="ignore"):
            mapped -= self.offset
            mapped *= self.scale
        return mapped

    def absorbed(self, W: Array, bias: Array) -> tuple[Array, Array]:
        """The [C, G, H] weights and the bias that do to x what these do to its image."""
        W = W * self.scale.astype(np.float64)[:, None, None]
        bias = bias.astype(np.float64)
        bias[: W.shape[1]] -= np.tensordot(self.offset, W, 1)
        return W, bias


@dataclass(frozen=True)
class MappedEngine:
    """An engine whose x goes through a map first."""

    engine: Engine
    input_map: InputMap

    def run(
        self, x: Array, state: State, lengths: Array | None, reverse: bool, **attention: Array
    ) -> tuple[Array, State]:
        return self.engine.run(self.input_map(x), state, lengths, reverse, **attention)

    def bind_step(self, x: Array, state: State) -> BoundStep:
        mapped = self.input_map(x)
        run, y = self.engine.bind_step(mapped, state)

        def map_and_run() -> None:
            mapped[...] = self.input_map(x)
            run()

        return map_and_run, y
