"""Element types."""

import builtins
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.values import Choice, unknown

Array: TypeAlias = NDArray[Any]


class DataType(Choice):
    f32 = "f32"
    f64 = "f64"
    bf16 = "bf16"
    f16 = "f16"
    u8 = "u8"
    s8 = "s8"
    s16 = "s16"
    s32 = "s32"
    s64 = "s64"
    bool = "bool"

    @lazy
    def numpy(self) -> np.dtype[Any]:
        if self is DataType.bf16:
            import ml_dtypes  # slow to import, and most programs never need it

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(_NUMPY_NAMES[self])

    @lazy
    def size(self) -> int:
        """Bytes per element."""
        return 1 if self is DataType.bool else int(self.lstrip("bfsu")) // 8

    @property
    def is_float(self) -> builtins.bool:
        return "f" in self

    @classmethod
    def of(cls, name: str, dtype: object) -> "DataType":
        """The member for one of our names or for a NumPy type."""
        if type(dtype) is cls:
            return dtype
        if isinstance(dtype, np.dtype) and dtype in _BUILT_IN:  # its name is slow to get
            return _BUILT_IN[dtype]
        if isinstance(dtype, str) and dtype in cls.__members__:
            return cls(dtype)
        if isinstance(dtype, np.dtype) or (
            isinstance(dtype, type) and issubclass(dtype, np.generic)
        ):
            dtype = np.dtype(dtype)
            if not dtype.isnative:
                raise InvalidArguments(f"{name}: expected the native byte order, got {dtype.str}")
            if dtype.name in _MEMBERS:
                return _MEMBERS[dtype.name]
        raise unknown(name, str(dtype), cls)


_NUMPY_NAMES = {
    DataType.f32: "float32",
    DataType.f64: "float64",
    DataType.bf16: "bfloat16",
    DataType.f16: "float16",
    DataType.u8: "uint8",
    DataType.s8: "int8",
    DataType.s16: "int16",
    DataType.s32: "int32",
    DataType.s64: "int64",
    DataType.bool: "bool",
}
_MEMBERS = {name: member for member, name in _NUMPY_NAMES.items()}
_BUILT_IN = {member.numpy: member for member in DataType if member is not DataType.bf16}
