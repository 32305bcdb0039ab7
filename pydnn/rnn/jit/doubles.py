"""The RNN in f64, which the engine for recurrences does not take: one graph, with a sweep for each
layer and direction. The backward pass repeats the forward one, and reads no workspace."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import pydnn.graph as G
from pydnn.codegen.program import Command, Planning, Tensor
from pydnn.core.memory import dense_strides
from pydnn.core.prop import Prop
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.node import name_of
from pydnn.lower.graphs import lowered
from pydnn.lower.nests.context import Context
from pydnn.rnn.jit.equations import plain_step
from pydnn.rnn.kinds import Direction
from pydnn.rnn.problem import RnnProblem
from pydnn.rnn.tensors import DESTINATIONS, WEIGHTS
from pydnn.scan.cell import TracedCell
from pydnn.scan.sweeps import Named, Sweeps, bound

_F64 = np.dtype(np.float64)
_STATES = {"src_iter": "dst_iter", "src_iter_c": "dst_iter_c"}


class DoubleGrid:
    def __init__(self, problem: RnnProblem, planning: Planning) -> None:
        self._problem, self._desc, self._planning = problem, problem.desc, planning
        self._given = {
            slot.name: G.parameter(slot.name, slot.md.dims, slot.md.dtype.numpy)
            for slot in problem.slots()
        }
        self._is_forward = problem.prop is not Prop.backward
        self._cells = [self._cell(reverse) for reverse in self._desc.direction.reversals]

    def commands(self) -> list[Command]:
        results, targets = zip(
            *(self._forward() if self._is_forward else self._backward()), strict=True
        )
        inputs = [x for x in in_order(results) if x.op == "parameter"]
        sources = [self._planning.tensor(name_of(x)) for x in inputs]
        return lowered(G.Graph((*inputs,), results), sources, targets, Context(self._planning))

    def _cell(self, reverse: bool) -> TracedCell:
        """Its outputs are h, and then what else training leaves in the workspace."""
        desc, (step, new) = self._desc, plain_step(self._desc)
        outputs = {"y": new.h}
        if self._problem.is_training and self._is_forward:
            kept = enumerate(zip(new.z, new.gates, strict=True))
            gates = G.stack([z if desc.keeps_preactivation(n) else y for n, (z, y) in kept], 1)
            others = {"c": new.c, "gates": gates, "grid_comp": new.grid}
            outputs |= {name: y for name, y in others.items() if y is not None}
        step = replace(step, outputs=(*outputs.values(),))
        return TracedCell(step, (*outputs,), reverse, bool(desc.lengths))

    def _layers(self, d: int) -> list[tuple[Named, Named]]:
        """The operands and the results of each."""
        sweeps, (T, MB, L, *_) = Sweeps(self._cells[d], ()), self._desc.sizes
        made, layers = sweeps.forward(T, MB), list[tuple[Named, Named]]()
        for l in range(L):
            operands = sweeps.parameters(T, MB)
            for name in operands.keys() & {*WEIGHTS, *_STATES}:
                x = self._given.get(name)
                operands[name] = (
                    G.full(operands[name].shape, 0, _F64) if x is None else _part(x, l, d)
                )
            if layers:
                operands["src_layer"] = layers[-1][1]["y"]
            layers.append((operands, bound(made, operands)))
        return layers

    def _forward(self) -> Iterator[tuple[Node, Tensor]]:
        desc, tensor = self._desc, self._planning.tensor
        grid = [self._layers(d) for d in range(len(self._cells))]
        ys = [layers[-1][1]["y"] for layers in grid]
        y = sum(ys[1:], ys[0]) if desc.direction is Direction.sum else G.concat(ys, 2)
        yield y, tensor("dst_layer")
        for source, name in _STATES.items():
            if name in self._given:
                lasts = [[made[f"dst_{source}"] for _, made in layers] for layers in grid]
                yield _joined(lasts), tensor(name)
        for d, layers in enumerate(grid if self._problem.is_training else ()):
            for l, (operands, made) in enumerate(layers):
                yield from self._workspace(l, d, operands, made)

    def _workspace(
        self, l: int, d: int, operands: Named, made: Named
    ) -> Iterator[tuple[Node, Tensor]]:
        def at(
            name: str, x: Node, index: tuple[int, ...], axes: tuple[int, ...]
        ) -> tuple[Node, Tensor]:
            region = getattr(self._problem.ws_layout, name)
            start = self._planning.tensor("workspace").address.plus(region.offset * _F64.itemsize)
            whole = Tensor(start, dense_strides(region.shape, _F64.itemsize))
            return x, Tensor(whole.at(*index), tuple(whole.strides[a] for a in axes), *x.type)

        for s, (first, name) in enumerate(zip(_STATES, "yc", strict=True)):
            if name in made:
                yield at("states", operands[first], (l + 1, d, 0, s), (4, 5))
                yield at("states", self._by_step(made[name], d), (l + 1, d, 1, s), (2, 4, 5))
        for name in sorted(made.keys() & {"gates", "grid_comp"}):
            x = self._by_step(made[name], d)
            yield at(name, x, (l, d), tuple(range(2, 2 + x.ndim)))

    def _by_step(self, x: Node, d: int) -> Node:
        """A sequence in the order of processing."""
        if not self._cells[d].reverse:
            return x
        T, MB, *rest = x.shape
        if not self._desc.lengths:
            return G.narrow(x, 0, T - 1, T, -1)
        times = G.cast(self._given["lengths"], G.S64) - 1 - G.reshape(G.iota(T), (T, 1))
        return G.gather(G.reshape(x, (T * MB, *rest)), times * G.size_value(MB) + G.iota(MB), 0)

    def _backward(self) -> Iterator[tuple[Node, Tensor]]:
        desc, given, (T, MB, *_, DIC) = self._desc, self._given, self._desc.sizes
        grid: list[list[Named]] = []
        for d, cell in enumerate(self._cells):
            seed, sweeps = given["diff_dst_layer"], Sweeps(cell, cell.differentiable)
            seed = G.narrow(seed, 2, d * DIC, DIC) if desc.direction is Direction.concat else seed
            grid.append([])
            for l, (operands, _) in reversed([*enumerate(self._layers(d))]):
                lasts = {
                    f"diff_dst_{source}": _part(given[f"diff_{name}"], l, d)
                    for source, name in _STATES.items()
                    if name in given
                }
                grid[d].insert(0, sweeps.gradients(T, MB, operands | lasts | {"diff_y": seed}))
                seed = grid[d][0]["src_layer"]
        for name in (x for x in desc.tensors if x not in (*DESTINATIONS, "lengths")):
            if name in (*WEIGHTS, *_STATES):
                total = _joined([[found[name] for found in layers] for layers in grid])
                total = given[f"diff_{name}"] + total if name in WEIGHTS else total
            else:
                readers = None if name == "attention" else 1
                first, *others = (found[name] for layers in grid for found in layers[:readers])
                total = sum(others, first)
            yield total, self._planning.tensor(f"diff_{name}")


def _part(x: Node, l: int, d: int) -> Node:
    return G.reshape(G.narrow(G.narrow(x, 0, l, 1), 1, d, 1), x.shape[2:])


def _joined(parts: list[list[Node]]) -> Node:
    """The inverse, from the parts of each direction."""
    return G.stack([G.stack(layers, 0) for layers in parts], 1)
