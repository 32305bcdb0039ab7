"""What all steps of one program share while it is planned."""

from dataclasses import dataclass, field

from pydnn.codegen.compile import Call
from pydnn.codegen.machine import Caches, Isa
from pydnn.codegen.program import Planning
from pydnn.core.attr import FpMath
from pydnn.graph.node import Node
from pydnn.lower.nests.profiling import Stopwatch
from pydnn.lower.nests.steps import ProgramStep


@dataclass(frozen=True)
class Context:
    planning: Planning
    fpmath: FpMath = FpMath.strict
    keeps_scans: bool = False
    """Whether a scan of one step stays one, so that it shares its weights with longer ones."""
    saves_bytes: bool = False
    """Whether the size of the weights counts for more than speed, as in an export."""
    outgrows_cache: bool = False
    """Whether the weights are more than one core's cache keeps from call to call."""
    stopwatch: Stopwatch | None = None
    labels: dict[Node, str] = field(default_factory=dict)
    """The user's names for the nodes of all graphs that have been prepared."""

    @property
    def isa(self) -> Isa:
        return self.planning.isa

    @property
    def caches(self) -> Caches:
        return self.planning.machine.caches

    def timing(self, step: ProgramStep) -> list[Call]:
        """What follows a step, if the program is for a profile."""
        return [self.stopwatch.after(step)] if self.stopwatch else []
