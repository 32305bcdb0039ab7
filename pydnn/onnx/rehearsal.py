"""An export's calls, run in this process: for its check program, and to tell what `fpmath` costs.

They run on one thread, so that they never vary.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

import pydnn.graph as G
from pydnn.codegen.export import check
from pydnn.codegen.export.bundle import Bundle
from pydnn.codegen.export.files import Cost
from pydnn.codegen.host import host_machine
from pydnn.codegen.runtime.loader import Plan
from pydnn.codegen.runtime.runner import Runner
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Size
from pydnn.lower.model import planned
from pydnn.onnx.samples import relative_errors

_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 2e-2
"""For a model that rounds to codes, where the last bit of a sum can move a value by a whole
step."""

Calls = Sequence[Mapping[str, Array]]


class Rehearsal:
    """`graph` gives that of a call, from the values of the symbols."""

    def __init__(
        self, bundle: Bundle, graph: Callable[[Mapping[str, int]], G.Graph], fpmath: FpMath
    ) -> None:
        self._bundle, self._graph, self._fpmath = bundle, graph, fpmath
        self._greatest = {size.symbol: size.values[-1] for size in bundle.sizes}
        self._runners: dict[tuple[object, ...], Runner] = {}

    def for_check(self) -> check.Trial:
        rounds = any(node.op == "rint" for node in self._graph(self._greatest).nodes)
        is_rounded = rounds or self._fpmath is not FpMath.strict
        tolerance, sizes = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE, self._greatest

        def trial(integer: int) -> check.Trial:
            outputs = self._outputs(self._fpmath, sizes, self._drawn(integer))
            return check.Trial((*sizes.values(),), integer, outputs[self._bundle.lag :], tolerance)

        try:
            return trial(1)  # It serves as a length, a divisor, and nearly any index.
        except InvalidArguments:
            return trial(0)

    def cost(self, calls: Calls | None) -> Cost:
        """Without the user's calls, those of the check program stand in."""
        bundle, precisions = self._bundle, (self._fpmath, FpMath.strict)
        if calls is not None:
            sizes, first = self._sizes_of(calls[0]), calls[0]
            inputs = [[call[x.name] for x in bundle.inputs] for call in calls]
        else:
            sizes, inputs, first = self._greatest, self._drawn(self.for_check().integer), {}
        outputs = (self._outputs(fpmath, sizes, inputs, first) for fpmath in precisions)
        errors = relative_errors([y.name for y in bundle.outputs], *outputs)
        narrow, wide = map(self._weights_bytes, precisions)
        return Cost(errors, len(calls or ()), wide - narrow)

    def _drawn(self, integer: int) -> list[list[Array]]:
        return [*check.frames(self._bundle, [*self._greatest.values()], integer)]

    def _sizes_of(self, call: Mapping[str, Array]) -> dict[str, int]:
        bundle, sizes = self._bundle, dict(self._greatest)
        if missing := [x.name for x in bundle.inputs if x.name not in call]:
            raise InvalidArguments(f"inputs: missing {', '.join(missing)}")
        given = [x for x in (*bundle.inputs, *bundle.states) if x.name in call]
        for x in given:
            pairs = zip(x.shape, call[x.name].shape, strict=False)
            sizes |= {repr(dim): n for dim, n in pairs if isinstance(dim, Size)}
        for size in (size for size in bundle.sizes if sizes[size.symbol] not in size.values):
            raise InvalidArguments(
                f"inputs: expected {size.name} in {size.values}, got {sizes[size.symbol]}"
            )
        for x in given:
            if (got := call[x.name].shape) != (shape := bundle.shape_at(x, sizes.values())):
                raise InvalidArguments(f"inputs: {x.name}: expected shape {shape}, got {got}")
        return sizes

    def _outputs(
        self,
        fpmath: FpMath,
        sizes: Mapping[str, int],
        calls: Iterable[Sequence[Array]],
        first_states: Mapping[str, Array] | None = None,
    ) -> list[list[Array]]:
        bundle = self._bundle
        states = [
            (first_states or {}).get(x.name, np.array(first[tuple(map(slice, shape))]))
            for x, first in zip(bundle.states, bundle.initial, strict=True)
            for shape in [bundle.shape_at(x, sizes.values())]
        ]
        run, count, outputs = self._runner(fpmath, sizes), len(bundle.outputs), []
        for inputs in calls:
            results = run([*inputs, *states])
            outputs.append(results[:count])
            states = results[count:]
        return outputs

    def _runner(self, fpmath: FpMath, sizes: Mapping[str, int]) -> Runner:
        if (key := (fpmath, *sizes.items())) not in self._runners:
            graph = self._graph(sizes)
            image = planned(lambda: graph, host_machine(), {}, fpmath=fpmath, saves_bytes=True)
            program = Plan(image).at(())
            assert program
            self._runners[key] = Runner(program)
        return self._runners[key]

    def _weights_bytes(self, fpmath: FpMath) -> int:
        graph, machine = self._graph(self._greatest), self._bundle.variants[0].image.machine
        return planned(lambda: graph, machine, {}, fpmath=fpmath).weights_bytes
