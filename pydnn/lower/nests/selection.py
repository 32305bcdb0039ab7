"""From nodes to steps: a nest for each computation, and the layout of each value in memory.

A view only changes strides. A result takes the order of axes of its main operand, so a transpose
costs nothing until some reader needs another order. A concatenation or a padding is put together
only where it is wanted, by one copy for each part; fusion then gives those to the parts' producers.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeAlias

from pydnn.core.memory import dense_strides
from pydnn.core.sizes import example
from pydnn.graph.graph import Graph, base_of, in_order
from pydnn.graph.node import Node, Shape, Type, constant, full, volume, with_axis
from pydnn.graph.operators.reductions import COMBINE
from pydnn.graph.operators.views import reshape_view
from pydnn.lower.nests import indexed
from pydnn.lower.nests.borders import unpadded, windows_on_padding
from pydnn.lower.nests.buffers import COUNTING, Buffer, View
from pydnn.lower.nests.code import is_native
from pydnn.lower.nests.steps import (
    Nest,
    Opaque,
    ProgramStep,
    Role,
    Statement,
    load,
    statement,
    store,
)

Delegate: TypeAlias = Callable[[Node, Sequence[View], Sequence[View]], Opaque]
"""The step for a node that is no nest, from the views of its operands and of its results."""

_ASSEMBLED = ("concat", "pad")
# Of the nodes that wait for a reader. This bounds the size of kernels, and recursion.
_MOST_WAITING, _DEEPEST = 256, 48


def selected(
    graph: Graph, inputs: Sequence[View], outputs: Sequence[View], delegate: Delegate
) -> list[ProgramStep]:
    selection = _Selection(graph, inputs, outputs, delegate)
    for node, view in zip(graph.outputs, outputs, strict=True):
        selection.write(node, view)
    return selection.steps


class _Selection:
    def __init__(
        self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View], delegate: Delegate
    ) -> None:
        self._destinations = [*zip(graph.outputs, outputs, strict=True)]
        self.steps: list[ProgramStep] = []
        self._graph, self._delegate = graph, delegate
        self._views = dict(zip(graph.inputs, inputs, strict=True))
        self._results: dict[Node, list[View]] = {}
        self._inlined: set[Node] = set()
        waiting: dict[Node, tuple[int, int]] = {}
        for node in graph.nodes:
            below = [waiting[x] for x in node.inputs if x in waiting]
            count, depth = 1 + sum(n for n, _ in below), 1 + max((n for _, n in below), default=0)
            if node.results:
                self._results[node] = self._delegated(node, node.results)
            elif count > _MOST_WAITING or depth > _DEEPEST:
                self.view(node)
            elif node.kind in ("leaf", "view") or node.op in _ASSEMBLED:
                waiting[node] = count, depth
            elif self._is_worth_inlining(node):
                waiting[node] = count, depth
                self._inlined.add(node)
            else:
                self.view(node)

    def view(self, node: Node) -> View:
        """Where a node lies, once the steps so far have run."""
        if node not in self._views:
            self._views[node] = self._placed(node)
        return self._views[node]

    def write(self, node: Node, to: View) -> None:
        if 0 in node.shape or self._views.get(node) == to:
            return
        if node in self._views or node.number is not None:
            self._copy(node, to)
        elif node.op == "concat":
            axis = node.attrs["axis"]
            starts = accumulate((x.shape[axis] for x in node.inputs), initial=0)
            for part, start in zip(node.inputs, starts, strict=False):
                self.write(part, to.moved(axis, start))
        elif node.op == "pad":
            self._write_padded(node, to)
        elif node.op == "transpose":
            axes = node.attrs["axes"]
            self.write(node.inputs[0], to.on_axes([axes.index(a) for a in range(node.ndim)]))
        elif node.op == "reshape" and (before := _reshaped(node, to, node.inputs[0].shape)):
            self.write(node.inputs[0], before)
        else:
            self._copy(node, to)

    def _is_worth_inlining(self, node: Node) -> bool:
        """Into its readers' nests. A shift by a broadcast value, as in a norm, costs less to
        compute again than to store."""
        users = self._graph.users[node]
        if node.kind != "elementwise" or node in self._graph.outputs or not is_native(node):
            return False
        if not all((x.kind == "elementwise" or x.op in COMBINE) and is_native(x) for x in users):
            return False
        is_shift = node.op == "subtract" and node.inputs[1].op == "broadcast"
        is_cheap = node.op == "cast" or is_shift
        return len(users) == 1 or (is_cheap and node.inputs[0] not in self._inlined)

    def _placed(self, node: Node) -> View:
        match node.op:
            case "constant":
                strides = dense_strides(node.shape, node.dtype.itemsize)
                return View(Buffer(node.dtype, constant=node), 0, strides)
            case "size":
                return View(COUNTING, node.attrs["size"], ())
            case "iota":
                return View(COUNTING, 0, (1,))
            case "item":
                return self._results[node.inputs[0]][node.attrs["index"]]
            case _ if 0 in node.shape:
                return View.temporary(node.type)
            case _ if node.kind == "view":
                return self._seen_through(node)
            case _ if not is_native(node):
                return self._delegated(node, [node.type])[0]
            case "concat" | "pad":
                return self._copied(node, self._order(node))
            case "contiguous":
                return self._contiguous(node.inputs[0])
            case "panel_product":
                return self._product(node)
            case "gather" | "scatter":
                return self._indexed(node)
            case "cumsum":
                return self._cumsum(node)
        return self._computed(node)

    def _seen_through(self, node: Node) -> View:
        (x,), rule = node.inputs, node.operator.view
        assert rule
        below = self.view(x)
        if (seen := rule(x, below.strides, **node.attrs)) is None:
            below = self._copied(x, _order_for_reshape(x.shape, below, node.shape))
            seen = rule(x, below.strides, **node.attrs) or (
                0,
                dense_strides(node.shape, node.dtype.itemsize),
            )
        return View(below.buffer, below.offset + seen[0], seen[1])

    def _order(self, node: Node) -> list[int]:
        """The order of axes that suits the producers of its parts."""
        if node.op not in _ASSEMBLED or node in self._views:
            return self.view(node).order(node.shape)
        return self._order(
            max(node.inputs, key=lambda x: (base_of(x).kind != "leaf", example(x.size)))
        )

    def _contiguous(self, x: Node) -> View:
        below, long = x, [axis for axis, size in enumerate(x.shape) if size != 1]
        while below.op in ("reshape", "transpose") and below not in self._views:
            below = below.inputs[0]
        if below.op not in _ASSEMBLED or below in self._views:
            view = self.view(x)
            if view.buffer is not COUNTING and (
                not long or view.strides[long[-1]] == x.dtype.itemsize
            ):
                return view
        return self._copied(x)

    def _copied(self, node: Node, order: Sequence[int] | None = None) -> View:
        self.write(node, view := View.temporary(node.type, order))
        return view

    def _copy(self, node: Node, to: View) -> None:
        value = self._read(node)
        self.steps.append(Nest.of([node], node.shape, [value, store(to, value)]))

    def _write_padded(self, node: Node, to: View) -> None:
        """The inside comes first, so that no border stands between its producers."""
        (x,), shape, inside = node.inputs, node.shape, to
        for axis, (before, _) in enumerate(node.attrs["widths"]):
            inside = inside.moved(axis, before)
        self.write(x, inside)
        for axis in to.order(shape):
            before, after = node.attrs["widths"][axis]
            far = before + x.shape[axis]
            borders: list[tuple[View, Shape]] = [(to, (before,)), (to.moved(axis, far), (after,))]
            if before == after:
                borders = [
                    (to._replace(strides=(far * to.strides[axis], *to.strides)), (2, before))
                ]
            for place, (*sides, count) in borders:
                border = (*sides, *with_axis(shape, axis, count))
                if count != 0:
                    self.write(full(border, node.attrs["value"], node.dtype), place)
            to, shape = to.moved(axis, before), with_axis(shape, axis, x.shape[axis])

    def _read(self, node: Node) -> Statement:
        """Other numbers stay in memory, so that layers which differ in them share a kernel."""
        if node.number in (0, 1) and str(node.number) != "-0.0":
            return statement("number", node.dtype, attrs=(int(node.number),))
        if node.number is not None:
            return load(self.view(constant(node.number, node.dtype)).on_axes([None] * node.ndim))
        return load(self.view(node))

    def _computed(self, node: Node) -> View:
        """An elementwise node or a reduction, with all that is inlined into it."""
        made, bounds = self._without_padding(node)
        nodes = in_order([node], _Outside(self._inlined, node))
        inside = [x for x in nodes if x in self._inlined or x is node]
        for x in nodes:
            if x in inside:
                attrs = () if x.op in COMBINE else tuple(x.attrs.items())
                made[x] = statement(x.op, x.dtype, *(made[y] for y in x.inputs), attrs=attrs)
            elif x not in made:
                made[x] = self._read(x)
        shape, body = node.inputs[0].shape, [*bounds, *made.values()]
        views = [each.view for each in made.values() if each.view]
        main = max(views, key=lambda view: _weight(view, shape), default=None)
        result = View.temporary(node.type, main and main.order(node.shape))
        if node.op not in COMBINE:
            self.steps.append(Nest.of(inside, shape, [*body, store(result, body[-1])]))
            return result
        axes = node.attrs["axes"]
        kept = result.on_axes([None if axis in axes else axis for axis in range(node.ndim)])
        roles = dict.fromkeys(axes, Role.REDUCED)
        self.steps.append(Nest.of(inside, shape, body, [store(kept, body[-1])], roles))
        return result

    def _without_padding(self, node: Node) -> tuple[dict[Node, Statement], list[Statement]]:
        """For a reduction that can leave padding out: the load of its windows, and their bounds."""
        if node.op not in COMBINE or not (found := windows_on_padding(node)):
            return {}, []
        seen, pad = found
        if pad in self._views or not (seen is node.inputs[0] or node.inputs[0] in self._inlined):
            return {}, []
        statements = unpadded(seen, pad, self.view(pad.inputs[0]), node.attrs["axes"])
        return ({seen: statements[-1]}, statements[:-1]) if statements else ({}, [])

    def _product(self, node: Node) -> View:
        (a, panels), rank = node.inputs, node.ndim - 1
        left, result = self.view(a), View.temporary(node.type)
        is_dense = panels.kind == "leaf" or (panels.op == "cast" and not is_native(panels))
        right = self.view(panels) if is_dense else self._copied(panels)
        matrices = [None if panels.shape[axis] == 1 else axis for axis in range(rank)]
        operands = load(left.on_axes([*range(rank), None])), load(right.on_axes([*matrices, None]))
        depth = tuple(zip(a.shape[rank:], left.strides[rank:], strict=True))
        attrs = depth, right.strides[rank], node.attrs["format"]
        product = statement("product", node.dtype, *operands, attrs=attrs)
        body, epilogue = [*operands, product], [store(result, product)]
        self.steps.append(Nest.of([node], node.shape, body, epilogue, {rank: Role.COLUMNS}))
        return result

    def _indexed(self, node: Node) -> View:
        x, indices, *updates = node.inputs
        if node.op == "gather":
            result = View.temporary(node.type)
            self.steps.append(indexed.gather(node, self.view(x), self.view(indices), result))
            return result
        is_in_place = (node, self._views.get(x)) in self._destinations
        result = self._views[x] if is_in_place else self._copied(x)
        self.steps.append(indexed.scatter(node, self.view(indices), self._read(*updates), result))
        return result

    def _cumsum(self, node: Node) -> View:
        (x,), axis = node.inputs, node.attrs["axis"]
        longer = Type(with_axis(x.shape, axis, x.shape[axis] + 1), x.dtype)
        zeros = View.temporary(longer, self._order(x))
        self.write(full(with_axis(x.shape, axis, 1), 0, x.dtype), zeros)
        self.steps.append(indexed.cumsum(node, self._read(x), result := zeros.moved(axis, 1)))
        return result

    def _delegated(self, node: Node, types: Sequence[Type]) -> list[View]:
        operands = [self.view(x) for x in node.inputs]
        operands = [
            self._copied(x) if view.buffer is COUNTING else view
            for x, view in zip(node.inputs, operands, strict=True)
        ]
        results = [View.temporary(type) for type in types]
        for y, view in self._destinations if node.op == "sweep" else ():
            if y.inputs == (node,) and view.strides == results[y.attrs["index"]].strides:
                results[y.attrs["index"]] = view
        self.steps.append(self._delegate(node, operands, results))
        return results


class _Outside:
    """All nodes but a root and those that are inlined."""

    def __init__(self, inlined: set[Node], root: Node) -> None:
        self._inlined, self._root = inlined, root

    def __contains__(self, node: object) -> bool:
        return node is not self._root and node not in self._inlined


def _weight(view: View, shape: Shape) -> tuple[bool, int, bool]:
    """How much an operand's layout counts."""
    moving = volume(size for size, stride in zip(shape, view.strides, strict=True) if stride != 0)
    return view.buffer.constant is None, example(moving), view.buffer.is_temporary


def _reshaped(x: Node, view: View, shape: Shape) -> View | None:
    seen = reshape_view(x, view.strides, shape)
    return view._replace(strides=seen[1]) if seen else None


def _order_for_reshape(old: Shape, view: View, new: Shape) -> list[int]:
    """Axes that the reshape mixes stay together. Those groups keep their order in memory."""
    cuts = {volume(new[:axis]) for axis in range(len(new))}
    groups: list[list[int]] = [[]]
    for axis in range(len(old)):
        if volume(old[:axis]) in cuts:
            groups.append([])
        groups[-1].append(axis)

    def finest(group: list[int]) -> int:
        return min((abs(example(view.strides[a])) for a in group if old[a] != 1), default=0)

    return [axis for group in sorted(groups, key=finest, reverse=True) for axis in group]
