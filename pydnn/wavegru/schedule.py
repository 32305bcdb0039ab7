"""The generator's program, arranged around the one thing that limits it: reading the weights.

A block-diagonal recurrence falls into *clusters* of units that read only each other. A cluster's
product for the next step needs nothing but its own new h. So an even step takes each cluster
through its product, its gates, and at once the next step's product, while its weights are still
in the nearest caches. Odd steps read no recurrent weights, and find all the others in the cache.
Every other even step takes the clusters in reverse. None of this changes a bit of any result.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pydnn.codegen.runtime import JitImplementation, Node, Planning, Repeat, parallel
from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array
from pydnn.core.memory import aligned_zeros
from pydnn.core.signature import Slot
from pydnn.wavegru import kernels
from pydnn.wavegru.jit import GATE_VECTORS, PlannedProduct, shares
from pydnn.wavegru.matrix import Matrix
from pydnn.wavegru.packing import PackedMatrix, pack
from pydnn.wavegru.problems import Generation, Model, Product

_F32 = 4
_PERIOD = 4
_CLUSTER_GRAIN = 16  # units: a cache line of h, and whole blocks and vectors
_SMALLEST_CLUSTER = 64  # units: fewer would be mostly the overhead of calls


class _PackedModel(NamedTuple):
    input: PackedMatrix
    clusters: dict[range, PackedMatrix]
    """For n units, their [3n, n] part of the recurrence."""
    projection: PackedMatrix
    logits: PackedMatrix
    means_and_scales: Array
    """As `kernels.draw` reads them."""


# By model and lanes. Calls of every length share them.
_packed_models: WeakKeyDictionary[Model, dict[int, _PackedModel]] = WeakKeyDictionary()


class JitGeneration(JitImplementation[Generation]):
    def slots(self) -> list[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        isa, model, steps, N = (
            self.isa,
            self.problem.model,
            self.problem.steps,
            self.problem.model.N,
        )
        if isa.lanes not in (forms := _packed_models.setdefault(model, {})):
            forms[isa.lanes] = _pack_model(model, isa.lanes)
        packed, projected = forms[isa.lanes], model.projection.matrix.shape[0]
        padded_bands, components, _, width = packed.means_and_scales.shape

        conditioning = planning.tensor("conditioning")
        h, feedback = (planning.tensor(name).address for name in ("h", "feedback"))
        direct, hidden, logits = (
            planning.scratch(count * _F32) for count in (3 * N, width, components * padded_bands)
        )
        product = functools.partial(PlannedProduct, planning, isa)
        update = kernels.gates(isa, GATE_VECTORS * isa.lanes, 0, False, False)
        clusters = []
        for units, matrix in packed.clusters.items():
            own_h, sums = h.plus(units.start * _F32), planning.scratch(3 * len(units) * _F32)
            gates = update(
                recurrent=sums, recurrent_pitch=len(units) * _F32,
                conditioning=direct.plus(units.start * _F32), conditioning_pitch=N * _F32,
                h=own_h, h_step=_F32, range=planning.constant(np.array([0, len(units)], np.int32)),
            )  # fmt: skip
            clusters.append((product(matrix, own_h, sums), gates))
        teams = shares(planning, len(clusters), model.recurrence.matrix.values.size)
        start = functools.partial(
            product(packed.input, feedback, direct).nodes, bias=conditioning.address,
            bias_pitch=conditioning.strides[0], bias_steps=self.problem.steps_per_frame,
        )  # fmt: skip
        heads = [
            *product(packed.projection, h, hidden).nodes(),
            *product(packed.logits, hidden, logits).nodes(),
        ]
        draw = functools.partial(
            kernels.draw(isa), sizes=(model.bands, padded_bands, components, width),
            logits=logits, heads=planning.resident(packed.means_and_scales), hidden=hidden,
            uniforms=planning.tensor("uniforms", tag="abc").address,
            samples=planning.tensor("samples", tag="ab").address, feedback=feedback,
        )  # fmt: skip

        def advance(team: range, t: int) -> list[Node]:
            nodes: list[Node] = []
            for index in reversed(team) if t & 2 else team:
                recurrence, gates = clusters[index]
                before = recurrence.nodes() if t % 2 == 0 else []
                after = recurrence.nodes(backwards=True) if t % 2 == 0 and t + 1 < steps else []
                nodes += *before, gates, *after
            return nodes

        def step(t: int) -> list[Node]:
            states = parallel([advance(team, t) for team in teams])
            return [*start(ahead=t), *states, *heads, draw(ahead=t)]

        one_and_zeros = np.eye(1, width - projected, dtype=np.float32)
        finish_hidden = kernels.copy(isa)(
            src=planning.constant(one_and_zeros),
            dst=hidden.plus(projected * _F32),
            count=one_and_zeros.size,
        )
        periods = steps // _PERIOD
        period = [node for t in range(_PERIOD) for node in step(t)]
        rest = [node for t in range(periods * _PERIOD, steps) for node in step(t)]
        return [finish_hidden, Repeat(period, periods, stride=_PERIOD), *rest]


def _pack_model(model: Model, lanes: int) -> _PackedModel:
    _, bands, components, projected = model.head_weights.shape
    padded_bands, width = round_up(bands, kernels.BANDS_AT_ONCE), round_up(projected + 1, lanes)
    heads = np.zeros((3, padded_bands, components, width), np.float32)
    heads[:, :bands, :, :projected] = model.head_weights
    heads[:, :bands, :, projected] = model.head_bias
    logits = heads[0].swapaxes(0, 1).reshape(-1, width)
    others = aligned_zeros(heads[1:].size, np.float32).reshape(padded_bands, components, 2, width)
    others[...] = np.moveaxis(heads[1:], 0, 2)
    return _PackedModel(
        pack(model.input, lanes),
        {units: pack(_part(model.recurrence, units), lanes) for units in _clusters(model)},
        pack(model.projection, lanes),
        pack(Product(Matrix.of("logits", logits[:, :projected]), logits[:, projected]), lanes),
        others,
    )


def _clusters(model: Model) -> list[range]:
    """Cut the units wherever no weight joins a unit below the cut with one above."""
    matrix, N = model.recurrence.matrix, model.N
    low, high = np.sort([matrix.rows % N, matrix.columns], axis=0)
    crossings = (np.bincount(low, minlength=N) - np.bincount(high, minlength=N)).cumsum()
    cuts = [0]
    for cut in range(_CLUSTER_GRAIN, N, _CLUSTER_GRAIN):
        if not crossings[cut - 1] and cut - cuts[-1] >= _SMALLEST_CLUSTER:
            cuts.append(cut)
    return [range(*ends) for ends in pairwise([*cuts, N])]


def _part(recurrence: Product, units: range) -> Product:
    matrix, first, n = recurrence.matrix, units.start, len(units)
    own = (matrix.columns >= first) & (matrix.columns < units.stop)
    gate, unit = np.divmod(matrix.rows[own], matrix.shape[1])
    part = Matrix(
        (3 * n, n), gate * n + unit - first, matrix.columns[own] - first, matrix.values[own]
    )
    return Product(part, recurrence.bias.reshape(3, -1)[:, first : units.stop].ravel())
