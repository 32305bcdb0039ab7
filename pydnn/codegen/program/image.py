"""A plan as a value. Making one runs and links nothing, so it may be for any machine.

Three things take an `Image`: the loader, the disk cache and the exporter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pydnn.codegen.abi import SCRATCH, VARYING_SCRATCH
from pydnn.codegen.compile import Binary, Kernel
from pydnn.codegen.machine import Machine
from pydnn.codegen.program.commands import Command, NumpyStep, may_pause
from pydnn.codegen.program.constants import Constant
from pydnn.codegen.program.encoding import Encoder
from pydnn.codegen.program.planning import Planning, Timing
from pydnn.codegen.program.tensors import Tensor
from pydnn.core.sizes import Dim, Guards, guarding


@dataclass(frozen=True, eq=False)
class Image:
    machine: Machine
    symbols: tuple[str, ...]
    """Any size below may be a formula in these."""
    guards: Guards
    words: tuple[Dim, ...]
    """The commands, as `abi` lays them out."""
    table: tuple[Kernel | Binary | Constant, ...]
    """What the buffer numbers from -1 down stand for. An image from the disk has binaries."""
    numpy_steps: tuple[NumpyStep, ...]
    arguments: int
    """How many addresses a call passes."""
    cursors: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch: tuple[Dim, Dim]
    """The bytes of the buffers `SCRATCH` and `VARYING_SCRATCH`."""
    threads: int
    """The most that it can use."""
    cycles: Dim
    keeps_denormals: bool
    failures: tuple[str, ...]
    timings: tuple[Timing, ...]
    may_stop: bool
    """Whether it can fail or pause."""

    @property
    def weights_bytes(self) -> int:
        return sum(x.data.nbytes for x in self.table if isinstance(x, Constant))

    @property
    def in_place(self) -> dict[int, int]:
        """From each output that is written over an input, to that."""
        return {n: self.inputs.index(y) for n, y in enumerate(self.outputs) if y in self.inputs}


def image_of(
    build: Callable[[Planning], Sequence[Command]],
    machine: Machine,
    example: Mapping[str, int],
    least: Mapping[str, int] | None = None,
) -> Image:
    """The plan that `build` makes for the class of sizes that holds the example."""
    with guarding(example, least) as guards:
        commands = build(planning := Planning(machine))
    commands = [*planning.prologue, *commands, *planning.epilogue]
    encoded = Encoder(commands, machine.threads, planning.number)
    return Image(
        machine,
        tuple(example),
        guards,
        tuple(encoded.words),
        tuple(planning.table),
        tuple(encoded.numpy_steps),
        planning.arguments,
        planning.cursors,
        tuple(planning.inputs),
        tuple(planning.outputs),
        (planning.scratch_sizes[SCRATCH], planning.scratch_sizes[VARYING_SCRATCH]),
        min(machine.threads, encoded.width),
        planning.cycles,
        planning.keeps_denormals,
        tuple(planning.failures),
        tuple(planning.timings),
        bool(planning.failures) or any(map(may_pause, commands)),
    )
