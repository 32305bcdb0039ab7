"""Attributes: how a problem is quantized, and how much precision it may give up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pydnn.core.dtypes import DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import Choice, flag, positive, real


class FpMath(Choice):
    """The lowest precision that an f32 problem permits. Only its matrices are narrowed."""

    strict = "strict"
    bf16 = "bf16"
    f16 = "f16"
    tf32 = "tf32"
    int8 = "int8"
    """For weights that are known ahead, as those of models and layers are."""
    any = "any"

    @property
    def matrices(self) -> DataType:
        """The type of float in which f32 matrices are held."""
        narrow = {"bf16": DataType.bf16, "any": DataType.bf16, "f16": DataType.f16}
        return narrow.get(self, DataType.f32)


@dataclass(frozen=True, init=False)
class Attr:
    """8-bit data is `v * data_scale + data_shift`, and 8-bit weights are `w * scale`.

    `weights_scales` holds one scale, or one per (gate, unit); `weights_projection_scales` one, or
    one per output channel. All are kept as the f32 values that the kernels use.

    With `exact_state`, an 8-bit RNN rounds h only as the operand of a product, and carries it on
    in f32. Otherwise a GRU whose h moves by less than half a code a step stands still.
    """

    data_scale: float
    data_shift: float
    weights_scales: tuple[float, ...]
    weights_projection_scales: tuple[float, ...]
    fpmath: FpMath
    exact_state: bool = False

    def __init__(
        self,
        *,
        data_scale: float = 1.0,
        data_shift: float = 0.0,
        weights_scales: ArrayLike = 1.0,
        weights_projection_scales: ArrayLike = 1.0,
        fpmath: str | None = None,
        exact_state: bool = False,
    ) -> None:
        vars(self).update(
            data_scale=float(np.float32(positive("data_scale", data_scale))),
            data_shift=float(np.float32(real("data_shift", data_shift))),
            weights_scales=_scales("weights_scales", weights_scales),
            weights_projection_scales=_scales(
                "weights_projection_scales", weights_projection_scales
            ),
            fpmath=FpMath.parse("fpmath", "strict" if fpmath is None else fpmath),
            exact_state=flag("exact_state", exact_state),
        )


def as_attr(attr: object) -> Attr:
    if attr is None:
        return _DEFAULT
    if isinstance(attr, Attr):
        return attr
    raise InvalidArguments(f"attr: expected a pydnn.Attr or None, got {type(attr).__name__}")


def _scales(name: str, scales: ArrayLike) -> tuple[float, ...]:
    values = [positive(name, scale) for scale in np.asarray(scales, object).ravel()]
    if not values:
        raise InvalidArguments(f"{name}: expected at least one scale, got none")
    return tuple(np.array(values, np.float32).tolist())


_DEFAULT = Attr()
