"""Derive a recurrence's backward pass, and choose what the forward pass saves for it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydnn.core.memory import dense_strides
from pydnn.graph.derivative import gradients, gradients_through_time, terms_of, worth_saving
from pydnn.graph.graph import base_of, dependents, in_order, replaced
from pydnn.graph.node import Node, full, like, name_of
from pydnn.lower.scans.equations import Carry, Recurrence, Write, has_rows, seen_with
from pydnn.lower.scans.pieces import in_pieces


class Passes(NamedTuple):
    forward: Recurrence
    backward: Recurrence
    saved: tuple[Node, ...]
    """The parameters that the first writes at every step, and the second reads."""


def differentiated(
    forward: Recurrence,
    wanted: Sequence[Node],
    seeded: Collection[str],
    *,
    constant_in_time: Collection[str] = (),
    known: Mapping[Node, Node] | None = None,
) -> Passes:
    """The backward pass reads diff_<name> of the `seeded` results, and gives that of the `wanted`
    parameters. It adds to those of weights, and overwrites the others.

    `known` says where it finds values that the forward pass has left already. By default the
    forward pass is made to save what is needed.
    """
    forward = in_pieces(forward)
    carries = [carry for carry in forward.carries if carry.state.dtype.kind == "f"]
    states = [carry.state for carry in carries]
    diffs = [like(state, f"%diff_{name_of(state)}") for state in states]
    nodes = in_order([*(c.next for c in forward.carries), *(w.value for w in forward.writes)])
    initials = [x for x in in_order(carry.initial for carry in carries) if x in wanted]
    inputs = [x for x in wanted if has_rows(x) and x not in initials]
    trained = dependents(nodes, wanted)
    operands = (x for y in nodes if has_rows(y) for x in y.inputs)
    weights = [x for x in dict.fromkeys(operands) if x in trained and not has_rows(x)]

    lasts = gradients(_seeds(forward.after, seeded), states)
    found = gradients_through_time(
        _seeds(forward.writes, seeded),
        {carry.state: (carry.next, diff) for carry, diff in zip(carries, diffs, strict=True)},
        [state for state, last in zip(states, lasts, strict=True) if last is not None],
        [*states, *inputs, *weights],
    )
    gradient = dict(zip([*states, *inputs, *weights], found, strict=True))
    back = [
        Carry(diff, _or_zeros(last, diff), _or_zeros(gradient[state], diff))
        for state, diff, last in zip(states, diffs, lasts, strict=True)
    ]
    seeds = [(carry.initial, diff) for carry, diff in zip(carries, diffs, strict=True)]
    firsts = zip(initials, gradients(seeds, initials), strict=True)
    after, writes = [Write(_diff(x), _or_zeros(g, x)) for x, g in firsts], []
    for x in inputs:
        if name_of(x) in constant_in_time:
            total = like(x, f"%total.{name_of(x)}")
            back.append(Carry(total, _or_zeros(None, x), total + _or_zeros(gradient[x], x)))
            after.append(Write(_diff(x), total))
        else:
            writes.append(Write(_diff(x), _or_zeros(gradient[x], x)))
    totals, closing = _weight_gradients({x: gradient[x] for x in weights}, wanted)
    backward = Recurrence(tuple(back), tuple(writes), (), tuple(after), totals, closing, True)
    backward = replace(backward.pruned(), keeps_denormals=forward.keeps_denormals)

    saves = list[Write]()
    if known is None:
        chosen = worth_saving([*filter(has_rows, nodes)], forward.states, backward.values)
        saves = [Write(like(x, f"%saved.{index}"), x) for index, x in enumerate(chosen)]
        known = {value: to for to, value in saves}
    backward = backward.mapped(lambda values: replaced(values, known))
    forward = replace(forward, writes=(*forward.writes, *saves))
    return Passes(forward, backward, tuple(write.to for write in saves))


def _diff(view: Node) -> Node:
    """The same view of a parameter's gradient."""
    base = base_of(view)
    return replaced([view], {base: like(base, f"diff_{name_of(base)}")})[0]


def _seeds(writes: Iterable[Write], seeded: Collection[str]) -> list[tuple[Node, Node]]:
    return [(value, _diff(to)) for to, value in writes if name_of(base_of(to)) in seeded]


def _or_zeros(gradient: Node | None, x: Node) -> Node:
    return full(x.shape, 0, x.dtype) if gradient is None else gradient


def _weight_gradients(
    of_operands: Mapping[Node, Node | None], wanted: Collection[Node]
) -> tuple[tuple[Write, ...], tuple[Write, ...]]:
    """The gradient of a weight's view goes straight into that view of the weight's gradient. What
    is computed from weights gets a total of its own, which is taken further once, at the end."""
    totals, own = list[Write](), dict[Node, Node]()
    for x, gradient in of_operands.items():
        if gradient is None:
            continue
        if not _takes_gradient(x):
            own[x] = like(x, f"%gradient.{len(own)}")
        totals += (Write(own[x] if x in own else _diff(x), term) for term in terms_of(gradient))
    operands = (x for y in in_order(own) if not _takes_gradient(y) for x in y.inputs)
    views = [x for x in dict.fromkeys(operands) if _takes_gradient(x)]
    views = [x for x in views if base_of(x) in wanted]
    pairs = zip(views, gradients(own.items(), views), strict=True)
    return tuple(totals), tuple(Write(_diff(x), g) for x, g in pairs if g is not None)


def _takes_gradient(view: Node) -> bool:
    """Whether it is a parameter's, with no element twice, and an axis that is dense."""
    x = view
    while x.kind == "view" and x.op != "broadcast":
        x = x.inputs[0]
    if x.op != "parameter" or not (seen := seen_with(view, dense_strides(x.shape))):
        return False
    return view.size == 1 or any(
        n != 1 and step == 1 for n, step in zip(view.shape, seen[2], strict=True)
    )
