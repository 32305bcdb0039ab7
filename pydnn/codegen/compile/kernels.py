"""Kernels: traced functions that are compiled on first use, and kept in memory and on disk.

    @kernel
    def scale(args: Arguments, isa: Isa, format: Format) -> None:
        data, count = args.pointer("data", format.element), args.integer("count")
        ...

    call = scale(isa, F32_FORMAT)(data=address, count=100)

What follows `args` specializes the code, and must be hashable with a stable repr. Sizes, strides
and addresses are read from `args` at run time, so one kernel serves every shape.
"""

import functools
import hashlib
import inspect
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec

from pydnn.codegen.compile import cache, compiler
from pydnn.codegen.dsl import Arguments, function, ir
from pydnn.codegen.isa import Isa

P = ParamSpec("P")

_PACKAGE = Path(__file__).parents[2]
_KERNELS_IN_MEMORY = 1024


class Call(NamedTuple):
    """A kernel with its arguments, as a node of a program."""

    kernel: "Kernel"
    arguments: Mapping[str, Any]


class _Loaded(NamedTuple):
    library: Any
    schema: list[tuple[str, int]]


class Kernel:
    """One specialization of a traced module. `emit(name, isa, ...)` defines the function `name`."""

    def __init__(
        self, emit: Callable[..., Arguments | None], isa: Isa, spec: tuple[Any, ...]
    ) -> None:
        self._emit, self.isa, self.spec = emit, isa, spec
        self.name = f"{emit.__name__}_{isa.name}"

    def __call__(self, **arguments: Any) -> Call:
        """Arguments that this specialization does not read are ignored."""
        return Call(self, arguments)

    def for_isa(self, isa: Isa) -> "Kernel":
        return Kernel(self._emit, isa, self.spec)

    def trace(self) -> tuple[str, list[tuple[str, int]]]:
        """The IR, and the name and number of words of each argument."""
        with ir.tracing(self.isa) as module:
            args = self._emit(self.name, self.isa, *self.spec)
        declared = args.declared if args else {}
        return str(module), [(name, len(words)) for name, words in declared.items()]

    def assembly(self) -> str:
        return compiler.assembly(self.trace()[0], self.isa.target)

    def load(self) -> None:
        """Compile now, rather than on first use."""
        _ = self._loaded

    @functools.cached_property
    def address(self) -> int:
        """Valid while this object lives."""
        return self._loaded.library[self.name]

    def encode(self, arguments: Mapping[str, Any], words: list[int], used: "set[Kernel]") -> None:
        """Append the argument block of a call, and note the kernels that it points to."""
        for name, count in self._loaded.schema:
            end = len(words) + count
            _flatten(arguments[name], words, used)
            if len(words) != end:
                raise TypeError(f"{self.name}: {name} should have {count} words: {arguments[name]}")

    @functools.cached_property
    def _loaded(self) -> _Loaded:
        source = Path(inspect.getfile(inspect.unwrap(self._emit)))
        identity = self._emit.__module__, self._emit.__qualname__, self.isa, self.spec
        key = f"{_source_digest(source.parent)} {compiler.llvm_version()} {identity!r}"
        if (entry := cache.read(key)) is None:
            module, schema = self.trace()
            code = compiler.object_code(module, self.isa.target)
            cache.write(key, entry := json.dumps(schema).encode() + b"\n" + code)
        header, _, code = entry.partition(b"\n")
        return _Loaded(compiler.link(code, [self.name]), json.loads(header))


def routine(
    emit: Callable[Concatenate[str, Isa, P], None],
) -> Callable[Concatenate[Isa, P], Kernel]:
    """Like `kernel`, for a function with parameters of its own, which other code calls."""
    return _family(emit)


def kernel(
    body: Callable[Concatenate[Arguments, Isa, P], None],
) -> Callable[Concatenate[Isa, P], Kernel]:
    @functools.wraps(body)
    def emit(name: str, isa: Isa, *spec: Any) -> Arguments:
        with function(name, 3) as parameters:
            body(args := Arguments(*parameters), isa, *spec)  # type: ignore[call-arg]
        return args

    return _family(emit)


def _family(emit: Callable[..., Arguments | None]) -> Callable[..., Kernel]:
    return lambda isa, *spec: _specialized(emit, isa, spec)


_specialized = functools.lru_cache(_KERNELS_IN_MEMORY)(Kernel)


def _flatten(argument: Any, words: list[int], used: set[Kernel]) -> None:
    if type(argument) is int:
        words.append(argument)
    elif isinstance(argument, tuple):
        for part in argument:
            if type(part) is int:
                words.append(part)
            else:
                _flatten(part, words, used)
    elif isinstance(argument, float):
        words.append(int.from_bytes(struct.pack("<f", argument), "little"))
    elif isinstance(argument, Kernel):
        used.add(argument)
        words.append(argument.address)
    else:
        words.append(argument.__index__())


@functools.cache
def _source_digest(home: Path) -> str:
    """Of all that can shape a kernel: core, codegen, and the package that it belongs to."""
    if home.is_relative_to(_PACKAGE) and home != _PACKAGE:
        home = _PACKAGE / home.relative_to(_PACKAGE).parts[0]
    digest = hashlib.sha256()
    for package in dict.fromkeys([_PACKAGE / "core", _PACKAGE / "codegen", home]):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
