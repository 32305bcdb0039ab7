"""All files of an export. They are made in memory, so a failure leaves an earlier export whole."""

import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydnn.codegen.compile import compiler
from pydnn.codegen.export import javascript
from pydnn.codegen.export.bundle import Bundle
from pydnn.codegen.export.check import Trial, check_program
from pydnn.codegen.export.header import header
from pydnn.codegen.export.module import traced
from pydnn.codegen.export.targets import Platform
from pydnn.codegen.locks import exclusively
from pydnn.core.errors import InvalidArguments, Unimplemented

_MOST_BYTES_32 = 1 << 30


class Cost(NamedTuple):
    """Of a lower precision, against f32."""

    errors: Mapping[str, float]
    """By output, relative RMS."""
    calls: int
    """Of the user's, on which they were measured. With none, they come from made-up inputs."""
    saved_bytes: int


@dataclass(frozen=True)
class ExportReport:
    """What an export has written. Print it."""

    files: tuple[Path, ...]
    code_bytes: int
    """All of the object or module that is not weights, its tables of symbols included."""
    weights_bytes: int
    state_bytes: int
    scratch_bytes: int
    multiply_adds: int
    """Of a call, at the greatest sizes."""
    feedback: Mapping[str, str]
    link: str
    """The command that builds the check program, or the line that loads the module."""
    cost: Cost | None

    def __str__(self) -> str:
        rows = [("wrote", str(path)) for path in self.files]
        rows += [("fed back", f"{output!r} -> {name!r}") for output, name in self.feedback.items()]
        for word in "code", "weights", "state", "scratch":
            rows.append((word, f"{getattr(self, f'{word}_bytes'):,} bytes"))
        rows.append(("a call", f"{self.multiply_adds:,} multiply-adds"))
        if cost := self.cost:
            data = "your inputs" if cost.calls else "made-up inputs; give real ones with --inputs"
            rows.append(("saved", f"{cost.saved_bytes:,} bytes of weights, against f32"))
            rows.append(("error", f"relative RMS against f32, on {data}"))
            rows += [("", f"{name!r}: {error:.3%}") for name, error in cost.errors.items()]
        rows.append(("link", self.link))
        return "\n".join(f"{label:<10}{text}" for label, text in rows)

    __repr__ = __str__


def export(
    bundle: Bundle,
    platform: Platform,
    folder: Path,
    trial: Callable[[], Trial],
    multiply_adds: int,
    feedback: Mapping[str, str],
    cost: Cost | None,
) -> ExportReport:
    name, target = bundle.name, platform.target
    tensors = sum(x.most_bytes for x in (*bundle.inputs, *bundle.outputs, *bundle.states))
    if target.pointer_bits == 32 and tensors + bundle.working_bytes > _MOST_BYTES_32:
        raise Unimplemented("the model needs more than 1 GiB, which a 32-bit target cannot address")
    module = exclusively(lambda: traced(bundle, platform))
    if target.has("vfp4d16sp") and re.search(r"@llvm.sqrt.(v1)?f64", module.text):
        raise Unimplemented("the model takes a root in f64, for which this target would need libm")
    code = exclusively(lambda: compiler.object_code(module.text, target))
    contents: dict[str, bytes | str]
    if target.is_wasm:
        contents = {
            f"{name}.wasm": (code := javascript.linked_module(bundle, code)),
            f"{name}.mjs": javascript.script(bundle, module.scratch_size),
            f"{name}.d.ts": javascript.declarations(bundle),
        }
        link = f'import {{ load }} from "./{name}.mjs";'
    else:
        sources = f"{name}_check.c", name + platform.suffix
        contents = {
            f"{name}.h": header(bundle, module.scratch_size),
            sources[1]: code,
            sources[0]: check_program(bundle, trial()),
        }
        link = platform.link.format(
            sources=shlex.join(os.path.join(_plain(folder), x) for x in sources)
        )
    _write_all(folder, contents)
    return ExportReport(
        tuple(folder / file for file in contents),
        len(code) - module.weights_size,
        module.weights_size,
        bundle.state_offsets[-1],
        module.scratch_size,
        multiply_adds,
        feedback,
        link,
        cost,
    )


def _plain(folder: Path) -> str:
    """A path that no command takes for an option."""
    return os.path.join(os.curdir, folder) if str(folder).startswith("-") else str(folder)


def _write_all(folder: Path, contents: Mapping[str, bytes | str]) -> None:
    """Each file takes its place only once all are on the disk."""
    for path in (folder / file for file in contents if (folder / file).is_dir()):
        raise InvalidArguments(f"{path} is a folder, where a file is to be written")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as drafts:
        for file, data in contents.items():
            Path(drafts, file).write_bytes(data.encode("ascii") if isinstance(data, str) else data)
        for file in contents:
            os.replace(Path(drafts, file), folder / file)
