"""The usual mistakes in RNN kernels. Each is made on purpose, to see if it gives a user's results.

Most are a misreading: the right equations on other inputs, which are an affine function of the
true ones. The gradients then go back through that function's transpose.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind
from pydnn.rnn.tensors import MATRICES
from pydnn.testing.places import gate_names
from pydnn.testing.unrolled import Loops, Unrolled

Change: TypeAlias = Callable[[Array], Array]
Misreading: TypeAlias = tuple[Change, Change]
"""From a tensor to what the equations get, and from the gradient of that to the tensor's."""

_CONVENTIONS = {(1, 0, 2): "PyTorch", (0, 3, 1, 2): "ONNX", (0, 2, 1, 3): "TensorFlow 1"}


@dataclass(frozen=True)
class Mistake:
    description: str
    misread: Mapping[str, Misreading] = field(default_factory=dict)
    loops: Loops = field(default_factory=Loops)
    cell: CellKind | None = None

    def results(
        self,
        desc: RnnDesc,
        attr: Attr,
        inputs: Mapping[str, Array],
        diff_dst: Mapping[str, Array] | None,
    ) -> dict[str, Array]:
        """What a kernel with this mistake gives: dst tensors, or with `diff_dst` gradients."""
        misread = {name: ways for name, ways in self.misread.items() if name in inputs}
        read = {**inputs, **{name: there(inputs[name]) for name, (there, _) in misread.items()}}
        with np.errstate(all="ignore"):
            results = Unrolled(desc, attr, self.cell or desc.cell, self.loops)(read, diff_dst)
        if diff_dst is not None:
            results |= {f"diff_{n}": back(results[f"diff_{n}"]) for n, (_, back) in misread.items()}
        return results


def misplaced_gradients(
    desc: RnnDesc, gradients: Mapping[str, Array]
) -> Iterator[tuple[str, dict[str, Array]]]:
    """The right `gradients`, laid out as a misreading of the weights would have them."""
    for mistake in itertools.chain(_transpositions(desc), _gate_orders(desc)):
        ways = {f"diff_{name}": back for name, (_, back) in mistake.misread.items()}
        moved = {name: ways.get(name, _same)(diff) for name, diff in gradients.items()}
        yield f"{mistake.description}, in the gradients only", moved


def usual_mistakes(desc: RnnDesc, lengths: Array | None, is_backward: bool) -> Iterator[Mistake]:
    """The likelier ones first."""
    if is_backward:
        yield from _overwriting(desc)
    yield from _biases(desc)
    yield from _directions(desc, lengths)
    yield from _transpositions(desc)
    yield from _gate_orders(desc)
    if desc.cell.is_gru:
        negated = _scaled(np.array([-1, 1, 1, 1]))
        misread = dict.fromkeys(("weights_layer", "weights_iter", "bias"), (negated, negated))
        yield Mistake("the update gate keeps 1 − u of h, where it should keep u", misread)
    for names in ["src_iter", "src_iter_c"], ["src_iter_c"]:
        if names[0] in desc.tensors:
            misread = dict.fromkeys(names, (np.zeros_like, _same))
            yield Mistake(f"the initial state is ignored: {names[0]} is taken for zeros", misread)


def _overwriting(desc: RnnDesc) -> Iterator[Mistake]:
    start = "gradients are overwritten where they should add up:"
    for word, part in ("first", slice(1)), ("last", slice(-1, None)):
        yield Mistake(
            f"{start} the weights' hold the {word} step alone", loops=Loops(steps_added=part)
        )
        if len(desc.direction.reversals) == 2:
            loops = Loops(directions_added=part)
            yield Mistake(f"{start} the input's holds the {word} direction alone", loops=loops)
    for lost, loops in {
        "diff_dst_layer replaces diff_dst_iter": Loops(overwritten="diff_dst_iter"),
        "diff_dst_iter replaces the last step of diff_dst_layer": Loops(
            overwritten="diff_dst_layer"
        ),
        "diff_dst_layer replaces what later steps send back to h": Loops(overwritten="dh"),
    }.items():
        yield Mistake(f"{start} {lost}", loops=loops)


def _biases(desc: RnnDesc) -> Iterator[Mistake]:
    """And the other GRU variant, whose bias has another number of rows."""
    kind = desc.cell
    if kind.is_lbr:
        other = CellKind(kind.removeprefix("lbr_"))
        variant = (
            f"the other GRU variant, {other}: the reset gate scales h, where it should scale hU"
        )
        added, dropped = _rows([0, 1, 2, 2], 3), _rows([0, 1, 2, None], 3)
        yield Mistake(variant, {"bias": added}, cell=other)
        yield Mistake(f"{variant}; and the second bias is missing", {"bias": dropped}, cell=other)
        misplaced: dict[str, list[int | None]] = {
            "the candidate's second bias is missing: row 3 of bias": [0, 1, 2, None],
            "the candidate's second bias is added outside the reset gate": [0, 1, 2, 2],
            "the candidate's first bias is added inside the reset gate": [0, 1, 3, 3],
            "the candidate's first and second bias are exchanged": [0, 1, 3, 2],
        }
        for description, places in misplaced.items():
            yield Mistake(description, {"bias": _rows(places, 4)})
    elif kind.is_gru:
        other = CellKind(f"lbr_{kind}")
        variant = (
            f"the other GRU variant, {other}: the reset gate scales hU, where it should scale h"
        )
        for row in 2, 3:
            yield Mistake(variant, {"bias": _rows([0, 1, row], 4)}, cell=other)
    yield Mistake("the bias is missing", {"bias": (np.zeros_like, _same)})
    yield Mistake("the bias is added twice", {"bias": (partial(np.multiply, 2),) * 2})
    if kind is CellKind.lstm:
        raised = partial(np.add, np.array([[0], [1], [0], [0]]))
        yield Mistake("1 is added to the forget gate's bias", {"bias": (raised, _same)})


def _directions(desc: RnnDesc, lengths: Array | None) -> Iterator[Mistake]:
    has_reverse = any(desc.direction.reversals)
    if has_reverse:
        description = "the reverse direction's outputs are not put back into the order of time"
        yield Mistake(description, loops=Loops(flips_back=False))
    if lengths is None:
        return
    cleared = partial(np.multiply, (np.arange(desc.sizes.T)[:, None] < lengths)[..., None])
    for misread in {}, dict.fromkeys(("src_layer", "attention"), (cleared, cleared)):
        if has_reverse:
            description = "the reverse direction starts in the padding, not at a row's last step"
            yield Mistake(description, misread, Loops(reverse_takes="all"))
            yield Mistake(description, misread, Loops(reverse_takes="last"))
        description = "lengths are ignored: rows run on through the padding"
        yield Mistake(description, misread, Loops(reverse_takes="all", forward_takes="all"))


def _transpositions(desc: RnnDesc) -> Iterator[Mistake]:
    """Of each gate's matrix, if it is square, and of the whole as it lies in memory."""
    present = [name for name in MATRICES if name in desc.tensors]
    for names in [*([name] for name in present), present[:2], present[2:] and present]:
        shapes = {name: desc.tensors[name].dims for name in names}
        subject = f"transposed weights: {' and '.join(names)}"
        if names and all(dims[2] == dims[-1] for dims in shapes.values()):
            swapped = partial(np.swapaxes, axis1=2, axis2=-1)
            yield Mistake(subject, dict.fromkeys(names, (swapped, swapped)))
        if names:
            description = f"{subject}, as if they lay in memory as [outputs, inputs]"
            yield Mistake(description, dict.fromkeys(names, (_outputs_first, _inputs_first)))


def _gate_orders(desc: RnnDesc) -> Iterator[Mistake]:
    """In an order, the k-th block is taken for gate `order[k]`."""
    gates = gate_names(desc.cell)[: desc.cell.gates]
    orders = sorted(itertools.permutations(range(len(gates))), key=lambda o: o not in _CONVENTIONS)
    for order in (order for order in orders if order != tuple(sorted(order))):
        there, back = (partial(_gates_at, list(indices)) for indices in (np.argsort(order), order))
        taken = ", ".join(gates[g] for g in order)
        source = f" (as in {_CONVENTIONS[order]})" if order in _CONVENTIONS else ""
        description = f"the gate order is taken for {taken}{source}, not {', '.join(gates)}"
        names = ("weights_layer", "weights_iter", "bias")
        yield Mistake(description, dict.fromkeys(names, (there, back)))
        for some in [names[:2], *([name] for name in names)] if source else []:
            yield Mistake(
                f"{description}, in {' and '.join(some)}", dict.fromkeys(some, (there, back))
            )


def _same(array: Array) -> Array:
    return array


def _gates_at(indices: Sequence[int], array: Array) -> Array:
    """A fourth row of a GRU's bias stays where it is."""
    return array[..., [*indices, *range(len(indices), array.shape[-2])], :]


def _scaled(factors: Array) -> Change:
    return lambda array: array * factors[: array.shape[-2], None]


def _rows(places: Sequence[int | None], count: int) -> Misreading:
    """Row k of the bias is added to row `places[k]` of `count` rows, or to none."""
    matrix = np.array([[place == row for place in places] for row in range(count)], float)
    return partial(np.matmul, matrix), partial(np.matmul, matrix.T)


def _outputs_first(weights: Array) -> Array:
    L, D, inputs = weights.shape[:3]
    return weights.reshape(L, D, -1, inputs).mT.reshape(weights.shape)


def _inputs_first(weights: Array) -> Array:
    L, D, inputs = weights.shape[:3]
    return weights.reshape(L, D, inputs, -1).mT.reshape(weights.shape)
