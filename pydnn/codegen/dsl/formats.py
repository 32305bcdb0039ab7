"""How real numbers are stored. Kernels compute in f32, and convert as they load and store."""

from typing import NamedTuple

from pydnn.codegen.dsl import ir
from pydnn.codegen.dsl.arguments import Arguments
from pydnn.codegen.dsl.functions import ROUNDER
from pydnn.codegen.dsl.pointers import Pointer
from pydnn.codegen.dsl.values import (
    F16,
    F32,
    I8,
    I32,
    U8,
    U16,
    U32,
    RegisterType,
    Value,
    clamp,
    constant,
    select,
)
from pydnn.core.dtypes import DataType

ELEMENTS = {
    DataType.f32: F32,
    DataType.bf16: U16,
    DataType.f16: U16,
    DataType.u8: U8,
    DataType.s8: I8,
}
_RANGES = {DataType.u8: (0, 255), DataType.s8: (-128, 127)}


class Quantization(NamedTuple):
    """An 8-bit code is `value * scale + shift`, rounded."""

    scale: Value
    shift: Value
    step: Value

    @classmethod
    def read(cls, args: Arguments) -> "Quantization":
        with ir.at_entry():
            scale = args.real("data_scale")
            return cls(scale, args.real("data_shift"), 1 / scale)


class Format(NamedTuple):
    """Values of `dtype`, held in `element`: its own type, or one that a tile prefers. For f32 that
    may be an integer, if they are whole numbers that fit."""

    dtype: DataType
    element: RegisterType
    offset: int = 0
    """Added to 8-bit codes, for instructions that want them unsigned."""

    @classmethod
    def of(cls, dtype: DataType) -> "Format":
        return cls(dtype, ELEMENTS[dtype])

    @property
    def size(self) -> int:
        return self.element.size

    @property
    def is_quantized(self) -> bool:
        return not self.dtype.is_float

    def load(
        self,
        pointer: Pointer,
        lanes: int,
        count: Value | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        return self.decode(pointer.view(self.element).load(lanes, count), quantization)

    def store(
        self,
        pointer: Pointer,
        value: Value,
        count: Value | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        pointer.view(self.element).store(self.encode(value, quantization), count)

    def decode(self, stored: Value, quantization: Quantization | None = None) -> Value:
        if self.is_quantized:
            assert quantization is not None
            code = (stored.to(I32) - self.offset).to(F32)
            return (code - quantization.shift) * quantization.step
        if self.dtype is DataType.f32 or self.element == F32:
            return stored.to(F32)
        if self.dtype is DataType.bf16:
            return (stored.to(U32) << 16).bits_as(F32)
        return stored.bits_as(F16).to(F32) if _converts_f16() else _from_f16(stored.to(U32))

    def encode(self, value: Value, quantization: Quantization | None = None) -> Value:
        """Round to nearest even. 8-bit codes saturate, and NaN gets the code of 0."""
        if self.is_quantized:
            assert quantization is not None
            code = _integer_in(self._rounded_code(value, quantization))
            return (code + self.offset).to(self.element)
        if self.element == F32:
            return self.round(value)
        if self.dtype is DataType.f32:
            return _integer_in(value + ROUNDER).to(self.element)
        if self.dtype is DataType.bf16:
            return (self.round(value).bits_as(U32) >> 16).to(U16)
        return value.to(F16).bits_as(U16) if _converts_f16() else _to_f16(value).to(U16)

    def round(self, value: Value, quantization: Quantization | None = None) -> Value:
        """The value that storing and loading would give."""
        if self.is_quantized:
            assert quantization is not None
            code = self._rounded_code(value, quantization) - ROUNDER
            return (code - quantization.shift) * quantization.step
        if self.dtype is DataType.bf16:
            bits = value.bits_as(U32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF_0000
            return select(value.is_nan(), 0x7FC0_0000, rounded).bits_as(F32)
        if self.dtype is DataType.f16:
            narrow = Format.of(DataType.f16)
            return narrow.decode(narrow.encode(value))
        return value

    def _rounded_code(self, value: Value, quantization: Quantization) -> Value:
        """The code, plus `ROUNDER`."""
        scaled = select(value.is_nan(), 0.0, value) * quantization.scale + quantization.shift
        return clamp(scaled, *_RANGES[self.dtype]) + ROUNDER


F32_FORMAT = Format.of(DataType.f32)


def _integer_in(rounded: Value) -> Value:
    """For a number to which `ROUNDER` has been added."""
    return rounded.bits_as(I32) - 0x4B40_0000


def _converts_f16() -> bool:
    """Elsewhere LLVM would call a library that may not be there."""
    return ir.target().has("f16c") or ir.target().is_arm


def _from_f16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    rebias = select(magnitude >= 0x7C00, 224 << 23, constant(112 << 23, bits.type))
    tiny = (magnitude.to(I32).to(F32) * 2.0**-24).bits_as(U32)
    unsigned = select(magnitude < 0x0400, tiny, (magnitude << 13) + rebias)
    return (unsigned | ((bits & 0x8000) << 16)).bits_as(F32)


def _to_f16(value: Value) -> Value:
    magnitude = abs(value)
    bits = magnitude.bits_as(U32)
    normal = (bits - (112 << 23) + 0x0FFF + ((bits >> 13) & 1)) >> 13
    tiny = (magnitude + 0.5).bits_as(U32) - 0x3F00_0000  # the sum's last place is worth 2^-24
    finite = select(magnitude < 2.0**-14, tiny, normal)
    unsigned = select(value.is_nan(), 0x7E00, select(magnitude >= 2.0**16, 0x7C00, finite))
    return unsigned | ((value.bits_as(U32) >> 16) & 0x8000)
