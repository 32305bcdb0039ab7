"""Each pass of the recurrent engine: what it changes, and that the results stay."""

import functools

import pytest

from pydnn.codegen.dsl import F32_FORMAT
from pydnn.graph.recurrence import Recurrence, differentiated, schedule
from pydnn.graph.recurrence.algebra import regrouped, with_copies, with_scalars_inline
from pydnn.graph.recurrence.equations import name_of
from pydnn.graph.recurrence.pieces import in_pieces
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.random_steps import random_desc
from tests.support.recurrences import Machine
from tests.support.scans import assert_close, both_passes
from tests.support.zoo import NAMES, zoo_desc

PASSES = [
    Recurrence.pruned,
    in_pieces,
    regrouped,
    with_scalars_inline,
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


@pytest.mark.parametrize("name", NAMES)
def test_each_rewrite_keeps_the_results(name):
    recurrence = forward_of(desc := zoo_desc(name, T=2, MB=2))
    for rewrite in PASSES:
        recurrence, machine = rewrite(recurrence), machine_for(desc)
        machine.run_recurrence(recurrence)
        assert_right(desc, machine, False)


@pytest.mark.parametrize("name", NAMES)
def test_schedules_of_both_passes(name):
    check_schedules(zoo_desc(name, T=2, MB=2))


@pytest.mark.parametrize("seed", range(10, 18))
def test_schedules_of_random_steps(seed):
    check_schedules(random_desc(seed, 4, T=2, MB=2, reverse=False, with_lengths=False))
