"""What all steps of one program share while it is planned."""

from dataclasses import dataclass, field

from pydnn.codegen.compile import Call
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Planning
from pydnn.core.attr import FpMath
from pydnn.graph.lower.profiling import Stopwatch
from pydnn.graph.lower.steps import Step


@dataclass(frozen=True)
class Context:
    planning: Planning
    isa: Isa
    fpmath: FpMath = FpMath.strict
    outgrows_cache: bool = False
    """Whether the weights are more than one core's cache keeps from call to call."""
    stopwatch: Stopwatch | None = None
    failures: list[str] = field(default_factory=list)
    """The message for each code that a kernel may fail with."""

    def timing(self, step: Step) -> list[Call]:
        """What follows a step, if the program is for a profile."""
        return [self.stopwatch.after(step)] if self.stopwatch else []

    def failure(self, message: str) -> int:
        self.failures.append(message)
        return len(self.failures) - 1
