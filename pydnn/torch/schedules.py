"""One direction of one layer as the engine's schedules, with the weights in PyTorch's layout."""

import functools
from itertools import accumulate

from numpy.typing import DTypeLike

from pydnn.core.arithmetic import round_up
from pydnn.graph import F32, ROWS, Node, Step, parameter, split, transposed
from pydnn.graph.cells import LOGISTIC, TANH, CellEquations, Function, Weights
from pydnn.lower.scans import Recurrence, Schedule, differentiated, schedule
from pydnn.torch.stack import MODES, Stack

STATES = ("h", "c")
_LINE = 16  # floats


class _Complement(Function):
    """1 − σ(z): for a gate that lets the candidate in, where `CellEquations`'s keeps the state."""

    def __call__(self, x: Node) -> Node:
        return LOGISTIC(-x)


class Schedules:
    """Their tensors are x, attention, h, c, y, last_h, last_c, the parameters by their names
    without a suffix, and the gradient of each with diff_ before its name."""

    def __init__(self, layer: Stack) -> None:
        step, states = step_of(layer), STATES[: MODES[layer.mode].states]
        outputs, finals = [] if layer.is_cell else ["y"], [f"last_{name}" for name in states]
        self._results, self._forward = outputs + finals, Recurrence.of(step, outputs, finals)
        self._parameters = {x.attrs["name"]: x for x in step.graph.inputs}

    @functools.cache  # noqa: B019
    def forward(self, is_training: bool) -> Schedule:
        return schedule(self._saving()[0] if is_training else self._forward)

    @functools.cache  # noqa: B019
    def backward(self, wanted: tuple[str, ...]) -> Schedule:
        parameters, known = [self._parameters[name] for name in wanted], self._saving()[1]
        return schedule(
            differentiated(self._forward, parameters, self._results, known=known).backward
        )

    @functools.cache  # noqa: B019
    def saved(self) -> tuple[dict[str, int], int]:
        """Where each saved value begins in a row of floats, and the width of that row. It is an odd
        number of cache lines, so that the rows of a tile fall into different sets."""
        values = self._saving()[1].values()
        *starts, end = accumulate((round_up(int(x.shape[1]), _LINE) for x in values), initial=0)
        return dict(zip((x.attrs["name"] for x in values), starts, strict=True)), end | _LINE

    @functools.cache  # noqa: B019
    def _saving(self) -> tuple[Recurrence, dict[Node, Node]]:
        """The forward pass saves the same whichever gradients will be wanted."""
        passes = differentiated(self._forward, [*self._parameters.values()], self._results)
        return passes.forward, {x: to for to, x in passes.forward.writes if to in passes.saved}


def schedules_of(stack: Stack, index: int) -> Schedules:
    return _schedules(stack.layer(index)._replace(bidirectional=False, is_cell=stack.is_cell))


_schedules = functools.lru_cache(64)(Schedules)


def step_of(layer: Stack, dtype: DTypeLike = F32) -> Step:
    mode, named = MODES[layer.mode], layer.direction_shapes()
    weights = {name: parameter(name, shape, dtype) for name, shape in named.items()}
    inputs = [parameter("x", (ROWS, layer.channels), dtype)]
    attention = parameter("attention", (ROWS, 1), dtype) if mode.has_attention else None
    widths = zip(STATES, layer.state_widths, strict=False)
    h, *c = (parameter(name, (ROWS, width), dtype) for name, width in widths)
    new = _cell(layer.mode)(_by_gate(layer, weights), inputs[0], h, c[0] if c else None, attention)
    inputs += [attention] if attention is not None else []
    states = (new.h,) if new.c is None else (new.h, new.c)
    outputs = () if layer.is_cell else (new.h,)
    return Step(tuple(inputs), (h, *c), (), tuple(weights.values()), states, outputs)


def _cell(name: str) -> CellEquations:
    if (mode := MODES[name]).gates != 3:
        return CellEquations("lstm") if name == "lstm" else CellEquations("rnn", [Function(name)])
    update = _Complement("logistic") if mode.attention_scales_update else LOGISTIC
    functions, admits = (update, LOGISTIC, TANH), mode.attention_scales_update
    return CellEquations(
        "gru" if mode.resets_first else "lbr_gru", functions, attention_admits=admits
    )


def _by_gate(layer: Stack, weights: dict[str, Node]) -> Weights:
    """PyTorch's GRU has the reset gate before the update gate."""
    mode = MODES[layer.mode]

    def gates(name: str) -> list[Node]:
        parts = split(weights[name], [layer.units] * mode.gates, 0)
        return [parts[gate] for gate in ((1, 0, 2) if mode.gates == 3 else range(mode.gates))]

    W, U = ([transposed(part) for part in gates(name)] for name in ("weight_ih", "weight_hh"))
    pairs = [*zip(gates("bias_ih"), gates("bias_hh"), strict=True)] if layer.with_bias else []
    b = [first + second for first, second in pairs]
    if b and mode.gates == 3 and not mode.resets_first:
        b[2:] = pairs[2]
    return Weights(
        W, U, b, projection=transposed(weights["weight_hr"]) if layer.projection else None
    )
