"""NAME.wasm, NAME.mjs and NAME.d.ts."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pydnn.codegen.export.bundle import Argument, Bundle
from pydnn.codegen.export.module import entry_points
from pydnn.codegen.export.text import expression, filled, literal
from pydnn.core.errors import Error, Unimplemented
from pydnn.core.sizes import Dim, Size

_STACK_BYTES = 64 << 10
_FLUSH = """
    /** End the stream: give its last frames, and begin anew. */
    flush(): Outputs;"""


def wasm_linker() -> list[str]:
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-P", "-m", "ziglang", "wasm-ld"]
    if linker := shutil.which("wasm-ld"):
        return [linker]
    raise Unimplemented(
        "target: wasm needs a linker; run `pip install ziglang`, or put wasm-ld on the path"
    )


def linked_module(bundle: Bundle, code: bytes) -> bytes:
    exports = [f"--export={symbol}" for symbol in (*entry_points(bundle), "__heap_base")]
    options = [
        "--no-entry",
        "--strip-all",
        "--compress-relocations",
        "--stack-first",
        "-z",
        f"stack-size={_STACK_BYTES}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.o").write_bytes(code)
        command = [*wasm_linker(), *options, *exports, "in.o", "-o", "out.wasm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"the WebAssembly linker failed: {done.stderr.strip()}")
        return Path(folder, "out.wasm").read_bytes()


def script(bundle: Bundle, scratch_size: int) -> str:
    symbols = {size.symbol: f"sizes[{index}]" for index, size in enumerate(bundle.sizes)}
    names = {size.symbol: size.name for size in bundle.sizes}

    def spelled(size: Dim) -> int | str:
        return expression(size, names, "") if isinstance(size, Size) else size

    def tensors(group: Sequence[Argument]) -> str:
        return "".join(
            f"\n  tensor({literal(x.name)}, {literal(x.dtype.name)}, {_array_type(x.dtype)}, "
            f"{literal([*map(spelled, x.shape)])}, "
            f"(sizes) => {expression(x.count, symbols, '')}),"
            for x in group
        )

    sizes = [
        {"name": name, "min": each[0], "max": each[-1], "step": each.step}
        for name, _, each in bundle.sizes
    ]
    count = len(bundle.inputs) + len(bundle.outputs)
    arguments = [*symbols.values(), *(f"at[{index}]" for index in range(count))]
    return filled(
        "model.mjs",
        name=bundle.name,
        sizes=literal(sizes),
        inputs=tensors(bundle.inputs),
        outputs=tensors(bundle.outputs),
        states=tensors([x._replace(shape=x.most) for x in bundle.states]),
        state_offsets=literal(bundle.state_offsets),
        scratch_size=scratch_size,
        capacities=literal(bundle.capacities),
        flushed=f"[{tensors(bundle.flush.outputs)}\n]" if bundle.flush else "null",
        delays=literal(bundle.flush.delays if bundle.flush else [0] * len(bundle.outputs)),
        errors=literal(bundle.errors),
        arguments="".join(f", {argument}" for argument in arguments),
    )


def declarations(bundle: Bundle) -> str:
    def fields(group: Sequence[Argument]) -> str:
        return "".join(f"\n    {literal(x.name)}: {_array_type(x.dtype)};" for x in group)

    return filled(
        "model.d.ts",
        name=bundle.name,
        inputs=fields(bundle.inputs),
        outputs=fields(bundle.outputs),
        states=fields(bundle.states),
        flush=_FLUSH if bundle.flush else "",
    )


def _array_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "b":
        return "Uint8Array"
    is_big = dtype.kind != "f" and dtype.itemsize == 8
    return f"{'Big' if is_big else ''}{dtype.name.capitalize()}Array"
