"""What a driver provides. Parsing, sweeps, modes, reports and the race are the same for all.

A driver is a module `benchdnn/drivers/NAME.py` whose `DRIVER` is a subclass of `Problem`. The
class holds the options; an instance is one point of a sweep; its `case` runs and checks it.

    class Scale(Problem[tuple[dict[str, int], str]]):
        \"\"\"y = alpha·x. This docstring opens the driver's --help.\"\"\"

        options = (choice("dt", ["f32", "bf16"]), override("mb"))
        examples = ("mb2ic64",)

        @classmethod
        def parse(cls, text): return parse_sizes(text, ["mb", "ic"])
        def desc(self): return format_sizes(self.sizes, self.name)
        def ops(self): ...
        def memory(self): ...
        def inputs(self): return {"src": np.random.default_rng(0).normal(...)}
        def case(self, impl): return ScaleCase(self, pydnn.scale_pd(..., impl=impl))

    class ScaleCase(PrimitiveCase):
        def check(self, full): ...   # compare.judge: self.run() against a reference

    DRIVER = Scale

Batch files in `benchdnn/inputs/NAME/` are found by their bare names.
"""

import abc
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

import pydnn
from benchdnn.options import Option
from pydnn.core.dtypes import Array
from pydnn.core.primitive import PrimitiveDesc

Shape = TypeVar("Shape")
Arrays: TypeAlias = Mapping[str, Array]
Call: TypeAlias = Callable[[], Arrays]

INVALID = "Invalid case"
UNSUPPORTED = "Case not supported"

# Upstream's names are printed as they are. A shell does no harm with them, quotes included.
_HARMLESS = re.compile(r'(?:[\w:*.,+=@%/-]|"[\w:*.,+=@%/()-]*")*')


class Skip(Exception):
    """The problem is not run. `reason` is upstream's phrase; `cause` says what exactly."""

    def __init__(self, reason: str, cause: str = "") -> None:
        super().__init__(cause or reason)
        self.reason, self.cause = reason, cause


@dataclass
class Verdict:
    """The outcome of a check."""

    failures: list[str] = field(default_factory=list)
    """A line for each wrong tensor: its name, the worst index and both values."""
    doubt: str = ""
    """Why agreement proves little, if it does. The status is then MISTRUSTED."""
    details: list[str] = field(default_factory=list)
    """Lines for -v2."""


class RaceEntry(NamedTuple):
    """One contestant in a race, ready to run."""

    run: Callable[[], object]
    """What is timed."""
    results: Call
    """Some or all of the outputs, under pydnn's names. Only their C order must match, not shape."""
    note: str = ""
    """Printed under the table, if the peer had to solve a different problem."""


class Case(abc.ABC):
    """A problem with its implementation chosen. The modes call these methods in order."""

    impl_name: str

    @abc.abstractmethod
    def create(self) -> None:
        """Compile. Mode I stops after this."""

    @abc.abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Fresh arguments for `bind`, the same values every time, with weights packed.

        --cold-cache makes copies of them; `wei` of those named weights* or bias.
        """

    @abc.abstractmethod
    def bind(self, arguments: Mapping[str, Any]) -> Call:
        """The call that modes P, F, R and B run. It returns the outputs by name."""

    @abc.abstractmethod
    def check(self, full: bool) -> Verdict:
        """Run, and compare with a reference. `full` is true in mode G."""

    def run(self) -> Arrays:
        return self.bind(self.arguments())()

    def notes(self) -> list[str]:
        """Lines to print in every mode that runs the problem."""
        return []

    def entry(self) -> RaceEntry:
        """pydnn's side of a race."""
        call = self.bind(self.arguments())
        return RaceEntry(call, call)


class Problem(abc.ABC, Generic[Shape]):
    """A parsed problem string, and one value of each option. It is pickled for other processes.

    The constructor must be cheap and must not fail: mode L only calls it and `desc`.
    """

    options: ClassVar[Sequence[Option]] = ()
    """Outermost loop first."""
    repro_order: ClassVar[Sequence[str]] = ()
    """The names of the options in a repro line, if their order differs from that."""
    csv_fields: ClassVar[Sequence[str]] = ()
    """What --perf-template=csv prints between %name% and %desc%; by default, the options."""
    extra_fields: ClassVar[Sequence[str]] = ()
    """Fields of --perf-template that `field` knows beyond the options."""
    examples: ClassVar[Sequence[str]] = ()
    """Arguments for --help, without the driver's flag."""
    takes_files: ClassVar[bool] = False
    """Whether a problem is a file's name. Options may then also follow the last ones."""
    families: ClassVar[Sequence[str]] = ("jit", "ref")
    """What `case` takes for `impl`, besides None. --impl and --skip-impl try them in turn."""
    peers: ClassVar[Mapping[str, Callable[[Any, int], RaceEntry]]] = {}
    """For --peers: `peers[name](problem, threads)` prepares `problem.inputs()` for that library.

    It runs in a process of its own, imports the library there, and raises `Skip` to stay out.
    `benchdnn.peers.libraries` knows how to find and load the usual ones; any other name, such as
    "numpy", counts as installed.
    """

    def __init__(self, shape: Shape, values: Mapping[str, Any]) -> None:
        self.shape, self.values = shape, values

    @classmethod
    @abc.abstractmethod
    def parse(cls, text: str) -> Shape:
        """Read a problem string, or raise `UsageError`."""

    @abc.abstractmethod
    def desc(self) -> str:
        """The whole problem string, overrides applied. `parse` reads it back."""

    @property
    def name(self) -> str:
        """The name in the problem string."""
        return ""

    @abc.abstractmethod
    def ops(self) -> int:
        """Arithmetic operations in one call; a multiply-add is two."""

    @abc.abstractmethod
    def memory(self) -> int:
        """About how many bytes the tensors take. It is asked before `case`, for any sizes."""

    def check_memory(self) -> int:
        """The same for a check, which also holds a float64 reference and its temporaries."""
        return 6 * self.memory()

    @abc.abstractmethod
    def inputs(self) -> dict[str, Array]:
        """Seeded plain inputs, the same in every process."""

    @abc.abstractmethod
    def case(self, impl: str | None) -> Case:
        """Pick an implementation, or raise `Skip`. pydnn's errors become statuses of their own."""

    def field(self, name: str) -> object:
        """The value of `%name%` in --perf-template."""
        option = next(option for option in self.options if option.name == name)
        return option.text(self.values[name])

    def race_ops(self) -> int:
        """The operations of `Case.entry`."""
        return self.ops()

    def race_tolerance(self) -> float:
        """How far a peer's results may be from ours, relative to a tensor's largest value."""
        return 1e-4

    def short_words(self) -> list[str]:
        """The same as `words` in less room, for a row of the race's table."""
        return self.words()

    def words(self, canonical: bool = False) -> list[str]:
        """The arguments that repeat this problem; if `canonical`, with the defaults too."""
        texts = {
            option.name: option.text(value)
            for option in self.options
            for value in [self.values[option.name]]
            if option.printed != "never"
            and (canonical or option.printed == "always" or value != option.default_value)
        }
        words = [f"--{name}={texts[name]}" for name in self.repro_order or texts if name in texts]
        return [*words, self.desc()]


class PrimitiveCase(Case):
    """A case for any pydnn primitive. A subclass adds `check`."""

    def __init__(self, problem: Problem[Any], pd: PrimitiveDesc[Any]) -> None:
        self.problem, self.pd, self.impl_name = problem, pd, pd.impl_name

    def create(self) -> None:
        self.primitive = self.pd.create()

    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = poisoned_outputs(self.pd)
        for name, array in self.problem.inputs().items():
            arguments[name] = pydnn.reorder(array, self.pd.md(name))
        return arguments

    def bind(self, arguments: Mapping[str, Any]) -> Call:
        return self.primitive.bind(**arguments)


def poisoned_outputs(pd: PrimitiveDesc[Any]) -> dict[str, Array]:
    """Outputs that show an element which was not written. Any padding holds zeros."""
    outputs = {name: pd.md(name).allocate() for name in pd.outputs if name != "workspace"}
    for name, array in outputs.items():
        array[...] = np.nan if pd.md(name).dtype.is_float else np.iinfo(array.dtype).max
    return outputs


def command_line(words: Sequence[str]) -> str:
    """Words joined so that a shell runs none of them."""
    return " ".join(word if _HARMLESS.fullmatch(word) else shlex.quote(word) for word in words)
