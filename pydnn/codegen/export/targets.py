"""The machines that a model can be exported for."""

from dataclasses import replace
from typing import NamedTuple

from pydnn.codegen.machine import AVX2, GENERIC, NEON, Caches, Geometry, Isa, Machine, Target

_DESKTOP = Caches(l2_bytes=1 << 20)
_PHONE = Caches(l2_bytes=256 << 10)

# V8 has 15 registers on x86. A tile of 4 × 2 fills them, with its six operands and one product.
_SIMD128 = Geometry("simd128", lanes=4, registers=12)
# There are 32 registers, but a taller tile would run out of integer ones for its rows' addresses.
_ONE_LANE = Geometry("scalar", lanes=1, registers=12)


class Platform(NamedTuple):
    machine: Machine
    link: str
    """A command that builds a program from {sources}."""
    fallback: Target | None = None
    """What the same kernels are also compiled for, in case the processor lacks AVX2."""

    @property
    def target(self) -> Target:
        """That of the entry points."""
        return self.fallback or self.machine.isa.target

    @property
    def suffix(self) -> str:
        return ".obj" if "windows" in self.target.triple else ".o"


def _machine(geometry: Geometry, triple: str, cpu: str, features: str, caches: Caches) -> Machine:
    return Machine(Isa(geometry, Target(triple, cpu, features, is_standalone=True)), caches)


def _x86(triple: str, link: str) -> Platform:
    machine = _machine(AVX2, triple, "x86-64", "+sse2,+avx,+avx2,+fma,+f16c", _DESKTOP)
    return Platform(machine, link, replace(machine.isa.target, features="+sse2"))


def _aarch64(triple: str, link: str, has_dot: bool = False) -> Platform:
    geometry, features = replace(NEON, has_int8_dot=has_dot), "+neon" + ",+dotprod" * has_dot
    return Platform(_machine(geometry, triple, "generic", features, _PHONE), link)


def _cortex(cpu: str) -> Platform:
    """Both get the single-precision unit of the M4, which every M7 with a unit includes."""
    machine = _machine(_ONE_LANE, "thumbv7em-unknown-none-eabihf", cpu, "+vfp4d16sp,-fp64", _PHONE)
    return Platform(machine, f"arm-none-eabi-gcc -mcpu={cpu} -mfloat-abi=hard {{sources}}")


PLATFORMS = {
    "x86_64-linux": _x86("x86_64-unknown-linux-gnu", "cc {sources}"),
    "x86_64-windows": _x86("x86_64-w64-windows-gnu", "cl {sources}"),
    "x86_64-macos": _x86("x86_64-apple-macosx10.13", "cc -arch x86_64 {sources}"),
    "aarch64-linux": _aarch64("aarch64-unknown-linux-gnu", "aarch64-linux-gnu-gcc {sources}"),
    "aarch64-android": _aarch64(
        "aarch64-unknown-linux-android21", "aarch64-linux-android21-clang {sources}"
    ),
    "aarch64-linux-dotprod": _aarch64(
        "aarch64-unknown-linux-gnu", "aarch64-linux-gnu-gcc {sources}", True
    ),
    "aarch64-android-dotprod": _aarch64(
        "aarch64-unknown-linux-android21", "aarch64-linux-android21-clang {sources}", True
    ),
    "aarch64-macos": _aarch64("arm64-apple-macosx11.0", "cc -arch arm64 {sources}", True),
    "aarch64-ios": _aarch64("arm64-apple-ios12.0", "xcrun -sdk iphoneos cc -arch arm64 {sources}"),
    "armv7-linux": Platform(
        _machine(GENERIC, "armv7-unknown-linux-gnueabihf", "generic", "+neon,+vfp3", _PHONE),
        "arm-linux-gnueabihf-gcc {sources}",
    ),
    "cortex-m4": _cortex("cortex-m4"),
    "cortex-m7": _cortex("cortex-m7"),
    "wasm": Platform(
        _machine(
            _SIMD128,
            "wasm32-unknown-unknown",
            "mvp",
            "+simd128,+sign-ext,+nontrapping-fptoint",
            _DESKTOP,
        ),
        "",
    ),
}


def platform_like(host: Machine) -> Platform:
    """For the processor that `host` describes, on one thread."""
    isa = replace(host.isa, target=replace(host.isa.target, is_standalone=True))
    return Platform(Machine(isa, Caches(host.caches.l2_bytes)), "cc {sources}")
