"""Matrix products, with those that ONNX Runtime's optimizer writes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pydnn.graph as G
from pydnn.core.sizes import equal
from pydnn.frontends.einsum import Label, parsed
from pydnn.frontends.onnx.operators.elementwise import SIMPLE
from pydnn.frontends.onnx.table import expect, operator, without
from pydnn.graph import Node
from pydnn.graph.node import common_shape, volume
from pydnn.graph.operators.views import moved


@operator("MatMul")
def matmul(a: Node, b: Node) -> Node:
    expect(a.ndim and b.ndim, "expected at least one axis")
    if b.ndim == 1:
        y = matmul(a, G.reshape(b, (b.size, 1)))
        return without(y, [y.ndim - 1])
    if b.ndim == 2:
        rows = G.reshape(a, (volume(a.shape[:-1]), a.shape[-1]))
        return G.reshape(rows @ b, (*a.shape[:-1], b.shape[1]))
    if a.ndim == 1:
        return without(G.reshape(a, (1, a.size)) @ b, [b.ndim - 2])
    return a @ b


@operator("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    expect(b.ndim == 2, f"B: expected a matrix, got {b.type}")
    a = G.transposed(a) if transA and a.ndim > 1 else a
    y = matmul(a, G.transposed(b) if transB else b) * alpha
    return y if c is None or not beta else y + G.broadcast(c * beta, y.shape)


ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), 0),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), 1),
    **dict.fromkeys(("HardSigmoid", "Selu", "Clip", "ScaledTanh", "ParametricSoftplus"), 2),
}
"""Those that ONNX Runtime fuses into a product, with their counts of parameters."""


def activated(x: Node, name: str, parameters: Sequence[float]) -> Node:
    functions: dict[str, Callable[..., Node]] = {
        **SIMPLE,
        "Clip": G.clip,
        "ThresholdedRelu": lambda x, alpha: G.where(x > alpha, x, 0),
        "ScaledTanh": lambda x, alpha, beta: G.tanh(x * beta) * alpha,
        "ParametricSoftplus": lambda x, alpha, beta: G.softplus(x * beta) * alpha,
    }
    return functions[name](x, *parameters[: ACTIVATIONS[name]]) if name else x


@operator("com.microsoft.FusedGemm", activation=ACTIVATIONS)
def fused_gemm(
    *inputs: Node,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0,
    activation_gamma: float = 1,
) -> Node:
    y = gemm(*inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return activated(y, activation, [activation_alpha, second])


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, is_transposed: int, is_batch_later: int) -> Node:
        x = moved(x, 0, -2) if is_batch_later else x
        return G.transposed(x) if is_transposed and x.ndim > 1 else x

    return matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


class _Term(NamedTuple):
    """An operand of Einsum. The axes that "..." stands for have numbers as their letters."""

    node: Node
    letters: list[Label]

    def as_axes(self, *groups: Sequence[Label]) -> Node:
        """With one axis for each group of letters, and summed over the other letters."""
        order = [self.letters.index(letter) for group in groups for letter in group]
        others = [axis for axis in range(self.node.ndim) if axis not in order]
        x = G.transpose(G.reduce("sum", self.node, others), order + others)
        return G.reshape(x, map(volume, map(self.sizes, groups)))

    def sizes(self, letters: Sequence[Label]) -> G.Shape:
        return tuple(self.node.shape[self.letters.index(letter)] for letter in letters)


def _term(x: Node, letters: list[Label]) -> _Term:
    """A letter that repeats takes the diagonal."""
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        first = letters.index(twice)
        second = letters.index(twice, first + 1)
        others, size = [a for a in range(x.ndim) if a not in (first, second)], x.shape[first]
        expect(equal(size, x.shape[second]), f"{twice!r} names axes of two sizes in {x.type}")
        x = G.transpose(x, [first, second, *others])
        x = G.narrow(G.reshape(x, (size * size, *x.shape[2:])), 0, 0, size, int(size) + 1)
        letters = [twice, *(letters[axis] for axis in others)]
    return _Term(x, letters)


def _contracted(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    shared = [letter for letter in a.letters if letter in b.letters]
    sizes = dict(zip(shared, common_shape([a.sizes(shared), b.sizes(shared)]), strict=True))
    a, b = (
        _Term(G.broadcast(x, map(sizes.get, letters, x.shape)), letters) for x, letters in (a, b)
    )
    batch, summed = ([s for s in shared if (s in needed) == kept] for kept in (True, False))
    rows, columns = ([s for s in x.letters if s in needed and s not in shared] for x in (a, b))
    y = a.as_axes(batch, rows, summed) @ b.as_axes(batch, summed, columns)
    return _Term(G.reshape(y, a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


@operator("Einsum")
def einsum(*inputs: Node, equation: str) -> Node:
    labels, wanted = parsed(equation, [x.ndim for x in inputs])
    terms = [*map(_term, inputs, labels)]

    def joined(total: _Term, index: int) -> _Term:
        later = (letter for term in terms[index + 1 :] for letter in term.letters)
        return _contracted(total, terms[index], {*wanted, *later})

    return functools.reduce(joined, range(1, len(terms)), terms[0]).as_axes(*([s] for s in wanted))
