"""The formats of weights. Each owns its order in a panel, its multiply-add and its cost.

One step of a tile takes a *group* of reduction indices: as many as fill four bytes of the operand.
Weights stay narrow in memory. Where the host has no dot product for them, they widen in registers.
"""

from dataclasses import dataclass
from typing import ClassVar

from pydnn.codegen.dsl import (
    BF16,
    ELEMENTS,
    F32,
    I8,
    I16,
    I32,
    U8,
    U32,
    Format,
    Pointer,
    RegisterType,
    Value,
    fma,
    intrinsic,
    ir,
    shuffle,
)
from pydnn.codegen.machine import Geometry
from pydnn.core.dtypes import DataType

PANEL = 2
"""Vectors per panel."""


@dataclass(frozen=True)
class WeightFormat:
    """f32 weights, and the base of the others."""

    weights: ClassVar[DataType] = DataType.f32
    group: ClassVar[int] = 1
    sums: ClassVar[RegisterType] = F32
    pairs_columns: ClassVar[bool] = False
    """Whether a panel interleaves its two vectors lane by lane."""

    @property
    def size(self) -> int:
        """The bytes of a weight. A product of few rows takes as long as those take to arrive."""
        return self.weights.size

    def row_axes(self, plain: tuple[int, int, int]) -> tuple[int, int, int]:
        """Something for each of [k in its group, vector, lane], in the order of a panel's row."""
        k, vector, lane = plain
        return (lane, vector, k) if self.pairs_columns else (vector, lane, k)

    def operand(self, data: DataType) -> Format:
        """How the tile wants the left operand, whose values are of type `data`."""
        return Format(data, F32)

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        """One of the two vectors in a panel's row."""
        return Format.of(self.weights).load(self._vector(row, half, lanes), lanes)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        return fma(operand, weights, sums)

    def _vector(self, row: Pointer, half: int, lanes: int) -> Pointer:
        return row.view(ELEMENTS[self.weights]) + half * lanes * self.group


@dataclass(frozen=True)
class WidenedF16(WeightFormat):
    weights = DataType.f16


@dataclass(frozen=True)
class WidenedBf16(WeightFormat):
    """One load serves both vectors: a shift gives the first, and a mask the second."""

    weights = DataType.bf16
    pairs_columns = True

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        pairs = row.view(U32).load(lanes)
        return (pairs & 0xFFFF_0000 if half else pairs << 16).bits_as(F32)


@dataclass(frozen=True)
class Int8AsF32(WeightFormat):
    """8-bit weights for real data: they become f32 in registers."""

    weights = DataType.s8

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        return self._vector(row, half, lanes).load(lanes).to(F32)


@dataclass(frozen=True)
class DotBf16(WeightFormat):
    weights = DataType.bf16
    group = 2

    def operand(self, data: DataType) -> Format:
        return Format.of(DataType.bf16)

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        return self._vector(row, half, lanes).view(F32).load(lanes)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        if ir.target().has("avx512bf16") and sums.type.lanes == 16:
            pairs = operand.bits_as(BF16), weights.bits_as(BF16)
            return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)
        a, b = operand.bits_as(U32), weights.bits_as(U32)
        sums = fma((a & 0xFFFF_0000).bits_as(F32), (b & 0xFFFF_0000).bits_as(F32), sums)
        return fma((a << 16).bits_as(F32), (b << 16).bits_as(F32), sums)


@dataclass(frozen=True)
class WidenedInt8(WeightFormat):
    """Products of 16-bit pairs. The 8-bit instruction, vpmaddubsw, would saturate."""

    weights = DataType.s8
    group = 2
    sums = I32

    def operand(self, data: DataType) -> Format:
        return Format(data, I16)

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        return self._vector(row, half, lanes).load(2 * lanes).to(I16)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        lanes, target = sums.type.lanes, ir.target()
        if target.has("avx512vnni" if lanes == 16 else "avxvnni"):
            name = f"llvm.x86.avx512.vpdpwssd.{32 * lanes}"
            return intrinsic(name, sums.type, sums, operand, weights.bits_as(I32))
        return sums + pair_products(operand.bits_as(I16), weights)


@dataclass(frozen=True)
class LongInt8(WidenedInt8):
    """For NEON, whose 16-bit multiply-add takes no pairs, but a factor from any lane."""

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        pairs = self._vector(row, half, lanes).load(2 * lanes)
        return shuffle([pairs], [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)]).to(I16)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        lanes = sums.type.lanes
        for k in range(2):
            factor = shuffle([operand.bits_as(I16)], [k] * lanes)
            sums += factor.to(I32) * shuffle([weights], range(k * lanes, (k + 1) * lanes)).to(I32)
        return sums


@dataclass(frozen=True)
class DualInt8(WidenedInt8):
    """For one lane. Cortex-M widens every other byte of a word, and multiplies two halves at once,
    so one load serves both columns of a panel."""

    def row_axes(self, plain: tuple[int, int, int]) -> tuple[int, int, int]:
        return plain

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        word = row.view(U32).load()
        word = ((word >> 8) | (word << 24) if half else word).bits_as(I32)
        if ir.target().is_arm32:
            return intrinsic("llvm.arm.sxtb16", I32, word)
        return ((word << 24 >> 24) & 0xFFFF) | (word << 8 >> 24 << 16)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        total, a = sums.lane(0), operand.lane(0)
        if ir.target().is_arm32:
            return intrinsic("llvm.arm.smlad", I32, a, weights, total).splat(1)
        low = (a << 16 >> 16) * (weights << 16 >> 16)
        return (total + low + (a >> 16) * (weights >> 16)).splat(1)


@dataclass(frozen=True)
class DotInt8(WeightFormat):
    """VNNI multiplies unsigned by signed bytes, so s8 data is offset."""

    weights = DataType.s8
    group = 4
    sums = I32

    def operand(self, data: DataType) -> Format:
        return Format(data, U8, offset=128 if data is DataType.s8 else 0)

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        return self._vector(row, half, lanes).view(I32).load(lanes)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        lanes = sums.type.lanes
        if ir.target().has("avx512vnni" if lanes == 16 else "avxvnni"):
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            return intrinsic(name, sums.type, sums, operand, weights)
        products = operand.bits_as(U8).to(I32) * weights.bits_as(I8).to(I32)
        return sums + _add_neighbours(_add_neighbours(products))


@dataclass(frozen=True)
class SignedDotInt8(DotInt8):
    """Arm's `sdot`, so u8 data is offset."""

    def operand(self, data: DataType) -> Format:
        return Format(data, I8, offset=-128 if data is DataType.u8 else 0)

    def multiply_add(self, sums: Value, operand: Value, weights: Value) -> Value:
        a, b = operand.bits_as(I8), weights.bits_as(I8)
        if ir.target().has("dotprod"):
            return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, a, b)
        return sums + _add_neighbours(_add_neighbours(a.to(I32) * b.to(I32)))


def word_format(geometry: Geometry) -> WeightFormat:
    """Of 8-bit weights, for a left operand of 16 bits."""
    if geometry.lanes == 1:
        return DualInt8()
    return LongInt8() if geometry.multiplies_by_lane else WidenedInt8()


def byte_format(geometry: Geometry) -> WeightFormat:
    """The same for one of 8 bits."""
    if geometry.has_signed_dot:
        return SignedDotInt8()
    return DotInt8() if geometry.has_int8_dot else word_format(geometry)


def weight_format(weights: DataType, data: DataType, geometry: Geometry) -> WeightFormat:
    """The fastest for weights that are held in one type, and a left operand of another."""
    if weights is DataType.bf16:
        return DotBf16() if geometry.has_bf16_dot and data is weights else WidenedBf16()
    if weights is DataType.s8 and data.is_float:
        return Int8AsF32()
    if weights is DataType.s8:
        return byte_format(geometry)
    return WidenedF16() if weights is DataType.f16 else WeightFormat()


_PMADDWD = {
    8: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    16: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    32: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


def pair_products(a: Value, b: Value) -> Value:
    """a[2i]·b[2i] + a[2i + 1]·b[2i + 1], from i16 lanes to half as many i32 lanes."""
    if ir.target().is_wasm:
        return intrinsic("llvm.wasm.dot", I32.vector(4), a, b)
    feature, name = _PMADDWD[a.type.lanes]
    if ir.target().has(feature):
        return intrinsic(name, I32.vector(a.type.lanes // 2), a, b)
    return _add_neighbours(a.to(I32) * b.to(I32))


def _add_neighbours(vector: Value) -> Value:
    even, odd = (shuffle([vector], range(first, vector.type.lanes, 2)) for first in (0, 1))
    return even + odd
