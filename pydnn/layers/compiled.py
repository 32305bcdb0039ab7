"""Cells under `fpmath="int8"`. The RNN primitive takes its weights in each call, so these go the
way of whole models instead: a graph with the weights as constants, behind the primitive's names."""

import functools
from collections.abc import Mapping, Sequence

import pydnn.graph as G
from pydnn.codegen.host import current_isa
from pydnn.codegen.program import Command, Planning
from pydnn.codegen.runtime.executor import NativeExecutor, TensorPlans
from pydnn.core.attr import Attr, FpMath
from pydnn.core.dtypes import Array
from pydnn.core.primitive import Primitive
from pydnn.core.prop import Prop
from pydnn.core.signature import Signature
from pydnn.graph import Node
from pydnn.graph.node import name_of
from pydnn.layers.codes import MatrixScales
from pydnn.layers.engine import CellRunner, Creator, wired
from pydnn.layers.input_map import InputMap
from pydnn.layers.protocol import BoundStep, State
from pydnn.lower.graphs import lowered
from pydnn.lower.nests.context import Context
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.jit.equations import plain_step
from pydnn.rnn.kinds import Direction
from pydnn.rnn.problem import RnnProblem
from pydnn.rnn.tensors import WEIGHTS


def constant_weights(
    weights: Mapping[str, Array], scales: Mapping[str, MatrixScales]
) -> dict[str, Node]:
    """In the form in which the compiler recognises codes."""
    nodes = {name: G.cast(G.constant(array), G.F32) for name, array in weights.items()}
    for name, (rows, columns) in scales.items():
        nodes[name] *= G.constant(columns)
        nodes[name] *= G.constant(rows.reshape(-1, *[1] * columns.ndim))
    return nodes


class CompiledRunner(CellRunner):
    def __init__(
        self,
        desc: RnnDesc,
        attr: Attr,
        weights: Sequence[Mapping[str, Node]],
        input_map: InputMap | None,
    ) -> None:
        self._constants, self._input_map = weights, input_map
        super().__init__(desc, attr, [{} for _ in weights])

    def bind_step(self, x: Array, state: State) -> BoundStep:
        """A graph's results may not overlap its inputs."""
        sources = {
            f"src_{name}": part[None, None] for name, part in zip(self._states, state, strict=True)
        }
        call = self._primitives[False, False].at(x.shape[:2]).bind(src_layer=x, **sources)
        y, *finals = call().values()
        copies = [*zip(sources.values(), finals, strict=True)]

        def run() -> None:
            call()
            for part, final in copies:
                part[...] = final

        return run, y

    def _creator(self, desc: RnnDesc, direction: Direction, with_lengths: bool) -> Creator:
        @functools.cache
        def for_any_size() -> tuple[Signature, TensorPlans]:
            whole = wired(desc, direction, with_lengths)
            problem = RnnProblem(whole, Prop.forward_inference, Attr()).symbolic
            slots = [slot for slot in problem.slots() if slot.name not in WEIGHTS]
            program = functools.partial(_program, problem.desc, self._constants, self._input_map)
            return Signature(slots, (), ("T", "N")), TensorPlans(
                slots, program, current_isa(), ("T", "N")
            )

        def create(T: int, N: int) -> Primitive:
            signature, plans = for_any_size()
            return Primitive(signature.at(T, N), NativeExecutor(plans, (T, N)))

        return create


def _program(
    desc: RnnDesc,
    weights: Sequence[Mapping[str, Node]],
    input_map: InputMap | None,
    planning: Planning,
) -> list[Command]:
    step, _ = plain_step(desc)
    given = {
        name: G.parameter(name, md.dims, md.dtype.numpy)
        for name, md in desc.tensors.items()
        if name not in WEIGHTS and not name.startswith("dst")
    }
    lengths = G.cast(given["lengths"], G.S64) if desc.lengths else None
    read = dict(given)
    if input_map:
        offset, scale = G.constant(input_map.offset), G.constant(input_map.scale)
        read["src_layer"] = (given["src_layer"] - offset) * scale
    runs = []
    for d, reverse in enumerate(desc.direction.reversals):
        firsts = (G.narrow(given[name_of(x)], 1, d, 1) for x in step.states)
        operands = [
            *(read[name_of(x)] for x in step.inputs),
            *(G.reshape(first, first.shape[2:]) for first in firsts),
            *(weights[d][name_of(x)] for x in step.weights),
        ]
        runs.append(G.scan(step, operands, desc.sizes.T, reverse, lengths))
    *finals, ys = zip(*runs, strict=True)
    results = {"dst_layer": G.concat(ys, 2)} | {
        name_of(x).replace("src", "dst"): G.stack([G.stack(parts, 0)], 0)
        for x, parts in zip(step.states, finals, strict=True)
    }
    graph = G.Graph((*given.values(),), (*results.values(),))
    inputs, outputs = ([*map(planning.tensor, names)] for names in (given, results))
    return lowered(graph, inputs, outputs, Context(planning, FpMath.int8, keeps_scans=True))
