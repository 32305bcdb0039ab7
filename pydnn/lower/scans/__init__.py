"""The one engine for recurrences: built-in cells, users' cells, and those inside models.

    forward = Recurrence.of(step, ["y"], ["dst_h"])
    passes = differentiated(forward, step.weights, ["y"])       # if it is to train
    scan = Scan(schedule(forward), {"x": x, "h": h, "W": W, "y": y, "dst_h": dst_h})
    commands = Scans(planning, T, N).commands([scan])

From graph to graph, for all sizes at once:

    domain                  the steps that it takes
    equations               a pass as carries and writes
    pieces                  slices and concatenations vanish
    backward                the derivative, and what is saved for it
    algebra                 sums, scalars and copies
    reciprocals             the divisions that may be multiplications
    schedule                what runs once, ahead of the steps, in them and behind them
    fusion, stages          what one kernel does
    sharing                 the barriers between threads that divide the columns

From a schedule to a program, for a class of sizes:

    partition               threads, groups of rows and chunks of steps
    places, rows, memory    where everything lies
    weights, shared         the matrices, and where a call finds them
    ragged                  the order of rows of unequal lengths
    body, kernels           the code
    loops, calls            its arguments
    outer_products          the gradients of matrices
    timeline, shards        the order of the calls
    program                 the partition that a batch gets
"""

from pydnn.graph.operators.tiles import column_sums, rounded
from pydnn.lower.scans.backward import Passes, differentiated
from pydnn.lower.scans.domain import takes
from pydnn.lower.scans.equations import Carry, Recurrence, Write
from pydnn.lower.scans.listing import listing
from pydnn.lower.scans.loops import added_up, filled_with_zeros
from pydnn.lower.scans.operands import forms_of, tensor_for
from pydnn.lower.scans.places import Scan
from pydnn.lower.scans.program import Scans, serial_cycles
from pydnn.lower.scans.schedule import Numerics, Schedule, schedule
from pydnn.lower.scans.weights import PanelLayout

__all__ = [
    "Carry",
    "Numerics",
    "PanelLayout",
    "Passes",
    "Recurrence",
    "Scan",
    "Scans",
    "Schedule",
    "Write",
    "added_up",
    "column_sums",
    "differentiated",
    "filled_with_zeros",
    "forms_of",
    "listing",
    "rounded",
    "schedule",
    "serial_cycles",
    "takes",
    "tensor_for",
]
