"""All that planning may know of a processor. These are plain values, so any may be planned for.

A kernel's geometry stands apart from its target. LLVM splits vectors that are too wide, and each
intrinsic has a portable twin, so every geometry runs on every target. That is how one machine
tests the kernels of all the others.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """What decides the shape of a tile and of packed weights."""

    name: str
    lanes: int
    """f32 values per vector."""
    registers: int
    has_bf16_dot: bool = False
    has_int8_dot: bool = False
    multiplies_by_lane: bool = False
    """Whether a multiply-add can take one factor from any lane of a register."""

    @property
    def has_signed_dot(self) -> bool:
        """Arm's dot product takes two signed bytes, and x86's an unsigned and a signed one."""
        return self.has_int8_dot and self.multiplies_by_lane


@dataclass(frozen=True)
class Target:
    """What LLVM compiles for."""

    triple: str
    cpu: str
    features: str
    is_standalone: bool = False
    """Whether the code is for an export: one module that LLVM optimizes as a whole, on one thread,
    where every address is aligned to its element."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_arm32(self) -> bool:
        return self.triple.startswith(("armv7", "thumbv7"))

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm32")

    @property
    def pointer_bits(self) -> int:
        return 32 if self.is_arm32 or self.is_wasm else 64


@dataclass(frozen=True)
class Isa:
    geometry: Geometry
    target: Target

    @property
    def name(self) -> str:
        return self.geometry.name

    @property
    def lanes(self) -> int:
        return self.geometry.lanes

    @property
    def portable(self) -> "Isa":
        """This serves code without vectors, which need not be compiled for each geometry."""
        return Isa(GENERIC, self.target)


@dataclass(frozen=True)
class Caches:
    """One core's view of memory. Speeds are in bytes a cycle, and only compare one plan with
    another."""

    l2_bytes: int = 512 * 1024
    has_near_l3: bool = False
    """Whether a core streams from the third level nearly as fast as from the second. Zen's lies
    beside a few cores. That of other servers is spread over a mesh, at a third of the rate."""
    l1_bytes: int = 28 * 1024
    """What weights may take of the first level."""
    mixed_speed: int = 16
    """The speed of operands that come from anywhere beyond the first level."""
    evicted_speed: int = 4
    """The speed of weights that a model has pushed out of the second level since its last call."""

    def speed(self, size: int) -> int:
        """At which a loop reads the same `size` bytes over and over."""
        if size <= self.l1_bytes:
            return 56
        if size <= (self.l2_bytes if self.has_near_l3 else self.l2_bytes * 3 // 4):
            return 30
        return 20 if self.has_near_l3 else 8


@dataclass(frozen=True)
class Machine:
    isa: Isa
    caches: Caches = Caches()
    threads: int = 1


AVX512 = Geometry("avx512", lanes=16, registers=32)
AVX2 = Geometry("avx2", lanes=8, registers=16)
GENERIC = Geometry("generic", lanes=4, registers=16)
NEON = Geometry("neon", lanes=4, registers=32, multiplies_by_lane=True)
