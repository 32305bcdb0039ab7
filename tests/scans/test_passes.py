"""Each pass of the recurrent engine: what it changes, and that the results stay."""

import functools
from collections import Counter

import numpy as np
import pytest

import pydnn.graph as G
from pydnn.codegen.dsl import F32_FORMAT
from pydnn.graph.derivative import terms_of
from pydnn.graph.graph import base_of, in_order
from pydnn.graph.node import name_of
from pydnn.lower.scans import Recurrence, differentiated, schedule
from pydnn.lower.scans.algebra import regrouped, with_copies, with_scalars_inline
from pydnn.lower.scans.domain import takes
from pydnn.lower.scans.equations import has_rows
from pydnn.lower.scans.pieces import in_pieces
from pydnn.lower.scans.reciprocals import with_reciprocals
from pydnn.lower.scans.stages import products_of
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.breadth import seeds
from tests.support.random_steps import random_desc
from tests.support.recurrences import Machine
from tests.support.scans import assert_close, both_passes, desc_of
from tests.support.zoo import NAMES, zoo_desc

PASSES = [
    Recurrence.pruned,
    in_pieces,
    regrouped,
    with_scalars_inline,
    with_reciprocals,
    functools.partial(with_copies, format_for=lambda matrix: F32_FORMAT),
]


def forward_of(desc):
    cell = desc.cell
    return Recurrence.of(cell.step, cell.outputs, [f"dst_{name_of(x)}" for x in cell.step.states])


def passes_of(desc, wanted=None):
    cell = desc.cell
    wanted = [cell.parameters[name] for name in wanted or cell.differentiable]
    rows = [name_of(x) for x in cell.step.rows]
    return differentiated(forward_of(desc), wanted, cell.results, constant_in_time=rows)


def machine_for(desc, saved=()):
    names = [*map(name_of, desc.cell.step.inputs), *desc.cell.outputs]
    sequences = {*names, *(f"diff_{name}" for name in names), *map(name_of, saved)}
    return Machine(draw(desc) | draw_seeds(desc), desc.T, desc.MB, sequences)


def assert_right(desc, machine, is_training=True):
    want = both_passes(desc, draw(desc), draw_seeds(desc), "ref")
    want = {name: x for name, x in want.items() if is_training or name in desc.cell.results}
    untouched = {f"diff_{name_of(x)}" for x in desc.cell.step.weights} - machine.tensors.keys()
    assert_close(machine.tensors | dict.fromkeys(untouched, 0), want, 1e-4)


def check_schedules(desc):
    machine = machine_for(desc)
    machine.run_schedule(schedule(forward_of(desc)))
    assert_right(desc, machine, False)
    forward, backward, saved = passes_of(desc)
    machine = machine_for(desc, saved)
    machine.run_schedule(schedule(forward))
    kept = {n: x for n, x in machine.tensors.items() if n[0] != "%" or n in map(name_of, saved)}
    machine.tensors = kept
    machine.run_schedule(schedule(backward))
    assert_right(desc, machine)


ON_THE_ENGINE = [name for name in NAMES if takes(zoo_desc(name).cell.step)]


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_each_rewrite_keeps_the_results(name):
    recurrence = forward_of(desc := zoo_desc(name, T=2, MB=2))
    for rewrite in PASSES:
        recurrence, machine = rewrite(recurrence), machine_for(desc)
        machine.run_recurrence(recurrence)
        assert_right(desc, machine, False)


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_schedules_of_both_passes(name):
    check_schedules(zoo_desc(name, T=2, MB=2))


@pytest.mark.parametrize("seed", seeds(18))
def test_schedules_of_random_steps(seed):
    check_schedules(random_desc(seed, 4, T=2, MB=2, reverse=False, with_lengths=False))


def simple(step, **weights):
    return desc_of(step, {"x": (4,)}, {"h": (4,)}, weights)


def operations(recurrence):
    return Counter(x.op for x in in_order(recurrence.values) if has_rows(x))


def gated(x, h, W):
    u, o = np.split(np.concatenate([x, h], 1) @ W, 2, 1)
    return {"h": h + np.tanh(u) * o}


def test_pieces_leave_no_slices_or_joins():
    before = forward_of(simple(gated, W=(8, 8)))
    counts = [
        [operations(r)[op] for op in ("concat", "slice", "matmul")]
        for r in (before, in_pieces(before))
    ]
    assert counts == [[1, 2, 1], [0, 0, 4]]


def test_pruning_drops_a_state_that_nothing_reads():
    step = zoo_desc("stacked").cell.step
    kept, dropped = (
        Recurrence.of(step, names, [None]) for names in (["y", None, None], [None, None, "x2"])
    )
    assert [len(each.pruned().carries) for each in (kept, dropped)] == [1, 0]


def test_regrouping_joins_the_parts_of_a_product():
    def step(x, h, W):
        a, b = np.tanh(h), np.sin(h)
        return {"h": a @ W[:4] + b @ W[4:] + x}

    before = forward_of(simple(step, W=(8, 4)))
    assert (operations(before)["matmul"], operations(regrouped(before))["products"]) == (2, 1)


def test_regrouping_leaves_the_steps_own_additions_in_their_order():
    def step(x, h, W):
        return {"h": h @ W[:4] + x + np.sin(h) @ W[4:] + x.sum(1)[:, None] + h.sum(1)[:, None]}

    before = forward_of(simple(step, W=(8, 4)))
    terms = [[x.op for x in terms_of(each.carries[0].next)] for each in (before, regrouped(before))]
    assert [op.replace("matmul", "products") for op in terms[0]] == terms[1]


@pytest.mark.parametrize(
    ("function", "divisions"),
    [(np.tanh, 0), (lambda z: z, 1), (lambda z: np.tanh(z.astype(int) * 1.0), 1)],
)
def test_a_division_by_a_rows_scalar_takes_the_reciprocal_only_inside_a_gate(function, divisions):
    step = simple(lambda x, h: {"h": function(h / np.sqrt(x.sum(1, keepdims=True)))})
    after = with_reciprocals(with_scalars_inline(forward_of(step)))
    quotients = [x for x in in_order(after.values) if x.op == "divide"]
    assert sum(x.inputs[0].number != 1 for x in quotients) == divisions


def test_only_the_callers_tensors_are_copied_for_a_product():
    before = regrouped(in_pieces(forward_of(simple(gated, W=(8, 8)))))
    copies = [x for x in in_order(PASSES[-1](before).values) if x.op == "operand"]
    assert not operations(before)["operand"] and [name_of(x.inputs[0]) for x in copies] == ["x"]


def weights_in(stages):
    products = (product for stage in stages for product in products_of(stage))
    return {name_of(base_of(product.gates[0].inputs[-1])) for product in products}


def test_a_step_does_only_what_the_next_waits_for():
    def step(x, h, W, U, V, decay):
        h = np.tanh(x @ W + h @ U) * np.exp(decay)
        return {"h": h, "y": h @ V}

    phases = schedule(forward_of(simple(step, W=(4, 4), U=(4, 4), V=(4, 2), decay=(4,))))
    assert [*map(weights_in, (phases.ahead, phases.step, phases.behind))] == [{"W"}, {"U"}, {"V"}]
    assert [store.value.op for stage in phases.once for store in stage.stores] == ["exp"]


def test_a_users_gru_is_one_stage_with_three_gates():
    [stage] = schedule(forward_of(zoo_desc("gru"))).step
    assert [len(product.gates) for product in stage.products] == [3]


def test_gates_are_saved_and_matrices_get_their_gradients_outside_the_steps():
    _, backward, saved = passes_of(simple(gated, W=(8, 8)))
    assert [x.shape for x in saved] == [(G.ROWS, 4)] * 3
    assert len(schedule(backward).outer_products) == 4


def test_a_gradient_that_is_not_wanted_costs_nothing():
    phases = schedule(passes_of(zoo_desc("gru"), ["b"]).backward)
    assert not phases.outer_products and weights_in(phases.stages) == {"U"}
