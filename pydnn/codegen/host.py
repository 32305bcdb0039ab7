"""The machine that this process runs on. Planning never comes here: it is given a `Machine`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydnn.codegen.locks import exclusively
from pydnn.codegen.machine import (
    AVX2,
    AVX512,
    GENERIC,
    NEON,
    Caches,
    Geometry,
    Isa,
    Machine,
    Target,
)
from pydnn.core.values import unknown

_LEVELS = ("avx512", "avx2", "generic")
_forced: Isa | None = None


def host_machine(threads: int = 1, isa: Isa | None = None) -> Machine:
    return Machine(isa or current_isa(), _caches(), threads)


def current_isa() -> Isa:
    """The best that the host has and PYDNN_MAX_CPU_ISA allows."""
    return _forced or _best(os.environ.get("PYDNN_MAX_CPU_ISA", "").strip().lower() or _LEVELS[0])


@contextlib.contextmanager
def forced(geometry: Geometry) -> Iterator[Isa]:
    """For tests: primitive descriptors made inside take this geometry, whatever the host."""
    global _forced
    before, _forced = _forced, Isa(geometry, current_isa().target)
    try:
        yield _forced
    finally:
        _forced = before


@functools.cache
def host_target() -> Target:
    return exclusively(_ask_llvm)


def _ask_llvm() -> Target:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems LLVM knows the processor by its name alone
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _best(limit: str) -> Isa:
    if limit not in _LEVELS:
        raise unknown("PYDNN_MAX_CPU_ISA", limit, _LEVELS)
    host = host_target()
    if host.is_arm:
        # A processor's name implies these, though the system may have turned them off.
        features = ",".join(filter(None, [host.features, "-sve", "-sme"]))
        neon = replace(NEON, has_int8_dot=host.has("dotprod"))
        return Isa(GENERIC if limit == "generic" else neon, replace(host, features=features))
    if not host.is_x86:
        return Isa(GENERIC, host)
    if limit == "avx512" and all(host.has(f"avx512{part}") for part in ("f", "bw", "vl", "dq")):
        bf16, int8 = host.has("avx512bf16"), host.has("avx512vnni")
        return Isa(replace(AVX512, has_bf16_dot=bf16, has_int8_dot=int8), host)
    if limit != "generic" and host.has("avx2") and host.has("fma"):
        # Turning the foundation off turns off everything that builds on it.
        target = replace(host, features=f"{host.features},-avx512f")
        kept = [f for f in target.features.split(",") if not f.startswith(("+avx512", "+avx10"))]
        geometry = replace(AVX2, has_int8_dot=host.has("avxvnni"))
        return Isa(geometry, replace(target, features=",".join(kept)))
    return Isa(GENERIC, Target(host.triple, "x86-64", "+sse2"))


@functools.cache
def _caches() -> Caches:
    """Where the system does not say, the second level has a small usual size."""
    caches = Caches(has_near_l3=host_target().cpu.startswith("znver"))
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return replace(caches, l2_bytes=max(128, int(size.strip().removesuffix("K"))) * 1024)
    return caches
