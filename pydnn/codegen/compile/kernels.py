"""Kernels: traced functions that are compiled on first use, and kept in memory and on disk.

    @kernel
    def scale(args: Arguments, isa: Isa, format: Format) -> None:
        data, count = args.pointer("data", format.element), args.integer("count")
        ...

    call = scale(isa, F32_FORMAT)(data=address, count=100)

What follows `args` specializes the code: frozen values, which count by their `structure`. Sizes,
strides and addresses are read from `args` at run time, so one kernel serves every shape.

On disk, a kernel's structure and the source that traces it lead to its parameters and to a digest
of its IR, and that leads to its code. So a warm start traces nothing, and a kernel whose IR has
been seen before compiles nothing.
"""

import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Concatenate, NamedTuple, ParamSpec

from pydnn.codegen.compile import cache, compiler
from pydnn.codegen.compile.structure import structure
from pydnn.codegen.dsl import Arguments, function, ir
from pydnn.codegen.dsl.arguments import Parameter
from pydnn.codegen.isa import Isa
from pydnn.codegen.locks import exclusively

P = ParamSpec("P")

_PACKAGE = Path(__file__).parents[2]
_KERNELS_IN_MEMORY = 1024


class Call(NamedTuple):
    """A kernel with its arguments, as a node of a program."""

    kernel: "Kernel"
    arguments: Mapping[str, Any]
    keywords: Collection[str] = ()
    """The arguments that were passed by name, and so must be read."""


class _Loaded(NamedTuple):
    library: Any
    parameters: list[Parameter]


class Kernel:
    """One specialization of a traced module. `emit(name, isa, ...)` defines the function `name`."""

    _loaded: _Loaded | None = None
    # Unloading calls LLVM, so it waits for the compiler's lock. A collection happens anywhere.
    _to_unload: ClassVar[list[_Loaded]] = []

    def __init__(
        self, emit: Callable[..., Arguments | None], isa: Isa, spec: tuple[Any, ...]
    ) -> None:
        self._emit, self.isa, self.spec = emit, isa, spec
        self.name = f"{emit.__name__.strip('<>')}_{isa.name}"
        self._spec_digest = structure(spec)

    def __del__(self) -> None:
        if self._loaded:
            self._to_unload.append(self._loaded)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._spec_digest)

    def __call__(self, *records: Any, **keywords: Any) -> Call:
        """A record, which is a NamedTuple or a mapping, gives an argument for each of its fields.

        It may serve several kernels, and have fields that this one does not read. A keyword that
        it does not read, a missing argument and a wrong type are errors when the plan is built.
        """
        arguments: dict[str, Any] = {}
        for record in records:
            arguments |= record if isinstance(record, Mapping) else record._asdict()
        return Call(self, arguments | keywords, keywords.keys())

    @property
    def address(self) -> int:
        """Valid while this object lives."""
        return self.load().library[self.name]

    @property
    def parameters(self) -> list[Parameter]:
        return self.load().parameters

    def for_isa(self, isa: Isa) -> "Kernel":
        return Kernel(self._emit, isa, self.spec)

    def trace(self) -> tuple[str, list[Parameter]]:
        """The IR, and what it reads from its arguments."""
        with ir.tracing(self.isa) as module:
            args = self._emit(self.name, self.isa, *self.spec)
        return str(module), args.parameters if args else []

    def assembly(self) -> str:
        return exclusively(lambda: compiler.assembly(self.trace()[0], self.isa.target))

    def load(self) -> _Loaded:
        """Compile now, rather than on first use."""
        return self._loaded or exclusively(self._link)

    def _identity(self) -> tuple[object, ...]:
        return self._emit, self.isa, self._spec_digest

    def _link(self) -> _Loaded:
        self._to_unload.clear()
        if self._loaded is None:
            code, parameters = self._compiled()
            self._loaded = _Loaded(compiler.link(code, [self.name]), parameters)
        return self._loaded

    def _compiled(self) -> tuple[bytes, list[Parameter]]:
        body, llvm = inspect.unwrap(self._emit), compiler.llvm_version()
        source = _source_digest(Path(inspect.getfile(body)))
        key = structure((source, llvm, body, self.isa, self._spec_digest))
        if entry := cache.read(key):
            code_key, rows = json.loads(entry)
            if code := cache.read(code_key):
                return code, [Parameter(tuple(path), *rest) for path, *rest in rows]
        module, parameters = self.trace()
        code_key = structure((_file_digest(Path(compiler.__file__)), llvm, self.isa.target, module))
        if not (code := cache.read(code_key)):
            cache.write(code_key, code := compiler.object_code(module, self.isa.target))
        cache.write(key, json.dumps([code_key, parameters]).encode())
        return code, parameters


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
    return lambda isa, *spec: _first_like(Kernel(emit, isa, spec))


@functools.lru_cache(_KERNELS_IN_MEMORY)
def _first_like(kernel: Kernel) -> Kernel:
    return kernel


@functools.cache
def _source_digest(home: Path) -> str:
    """Of all that can shape a kernel: this package, and the kernel's own file."""
    return _package_digest() + _file_digest(home)


@functools.cache
def _package_digest() -> str:
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read() + b"\0")
    return digest.hexdigest()


@functools.cache
def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
