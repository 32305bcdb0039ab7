"""An affine map for each input channel, by which 8 bits suit channels of any range and offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array
from pydnn.layers.engine import CellRunner
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind


@dataclass(frozen=True, eq=False)
class InputMap:
    """From x to (x − offset)·scale. Both are [C], in f32."""

    offset: Array
    scale: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputMap) and np.array_equal(
            (self.offset, self.scale), (other.offset, other.scale)
        )

    def absorbed(self, kind: CellKind, weights: dict[str, Array]) -> dict[str, Array]:
        """The weights of a cell that does to x what one with these does to its image."""
        W = weights["weights_layer"] * self.scale.astype(np.float64)[:, None, None]
        zeros = np.zeros((kind.gates + kind.is_lbr, W.shape[2]))
        bias = weights.get("bias", zeros).astype(np.float64)
        bias[: kind.gates] -= np.tensordot(self.offset, W, 1)
        return weights | {"weights_layer": W, "bias": bias}


class MappedEngine(CellRunner):
    """An 8-bit engine whose x goes through a map on its way to the codes."""

    def __init__(
        self, desc: RnnDesc, attr: Attr, weights: Sequence[Mapping[str, Array]], input_map: InputMap
    ) -> None:
        super().__init__(desc, attr, weights)
        self._offset, self._gain = input_map.offset, input_map.scale * np.float32(attr.data_scale)
        self._shift, limits = np.float32(attr.data_shift), np.iinfo(desc.dtype.numpy)
        self._least, self._most = np.float32(limits.min), np.float32(limits.max)

    def _encode(self, name: str, values: Array) -> Array:
        """`quantize` of the map, in place on one copy: a stream pays for this at every step."""
        if name != "x" or values.dtype != np.float32:
            return super()._encode(name, values)
        with np.errstate(over="ignore"):
            codes = values - self._offset
            np.copyto(codes, -self._offset, where=codes != codes)  # NaN counts as 0
            codes *= self._gain
        codes += self._shift
        np.maximum(codes, self._least, out=codes)
        np.minimum(codes, self._most, out=codes)
        return np.rint(codes, out=codes).astype(self._data.numpy)
