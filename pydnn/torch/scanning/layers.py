"""The functions of `torch.nn.functional`, and those behind PyTorch's cells, on traced values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pydnn.graph as G
from pydnn.frontends.tracing import indexing, products, shapes, values
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.ufuncs import call
from pydnn.frontends.tracing.values import Traced, along, elementwise
from pydnn.graph import Node
from pydnn.graph.cells import CellEquations, Function, Weights
from pydnn.graph.node import common_shape, volume
from pydnn.torch.scanning.spellings import Table

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# From here on, softplus rounds to its argument in f32.
_LINEAR_SOFTPLUS = 17


def _activation(function: Callable[..., Node]) -> Callable[..., Traced]:
    return lambda input, *args, **options: elementwise(
        lambda x: function(x, *args, **options), input
    )


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    """Unlike that of `clamp`, its slope at a bound is 0."""
    return G.where(x <= min_val, min_val, G.where(x >= max_val, max_val, x))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    smooth = G.softplus(x) if beta == 1 else G.softplus(x * beta) / beta
    is_smooth = threshold >= _LINEAR_SOFTPLUS and x.dtype == G.F32
    return smooth if is_smooth else G.where(x * beta > threshold, x, smooth)


def _affine(x: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    x = x if weight is None else call("multiply", x, weight)
    return x if bias is None else call("add", x, bias)


def _linear(input: Traced, weight: Traced, bias: Traced | None = None) -> Traced:
    return _affine(products.linear(input, weight), None, bias)


def _layer_norm(
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Traced:
    last = range(-len(normalized_shape), 0)
    return _affine(along(lambda x, axes: G.standardize(x, axes, eps), input, last), weight, bias)


def _rms_norm(
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Traced | None = None,
    eps: float | None = None,
) -> Traced:
    def scaled(x: Node, axes: list[int]) -> Node:
        least = float(np.finfo(x.dtype).eps) if eps is None else eps
        return x * (1 / G.sqrt(G.mean(x * x, axes) + least))

    return _affine(along(scaled, input, range(-len(normalized_shape), 0)), weight, None)


def _by_channel(vector: Traced | None, rank: int) -> Traced | None:
    return vector and shapes.reshape(vector, [-1, *[1] * (rank - 2)])


def _group_norm(
    input: Traced,
    num_groups: int,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
) -> Traced:
    groups = shapes.reshape(input, [input.shape[0], num_groups, -1])
    x = shapes.reshape(along(lambda x, axes: G.standardize(x, axes, eps), groups, -1), input.shape)
    return _affine(x, _by_channel(weight, x.ndim), _by_channel(bias, x.ndim))


def _normalize(
    input: Traced, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Traced:
    return along(lambda x, axes: x / G.clip(values.norm(x, axes, p), eps, None), input, dim)


def _softmax(function: Callable[[Node, list[int]], Node]) -> Callable[..., Traced]:
    def softmax(input: Traced, dim: int | None = None, _stacklevel: int = 3) -> Traced:
        if dim is None:
            raise Refusal("this softmax leaves its axis to a guess; give dim=-1")
        return along(function, input, dim)

    return softmax


def _glu(input: Traced, dim: int = -1) -> Traced:
    a, b = shapes.split(input, [shapes.size_along(input, dim, "splitting") // 2], dim)
    return elementwise(lambda a, b: a * G.logistic(b), a, b)


def _prelu(input: Traced, weight: Traced) -> Traced:
    return elementwise(G.leaky_relu, input, _by_channel(weight, input.ndim) or 0)


def _embedding(
    input: Traced,
    weight: Traced,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Traced:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise Refusal(
            "embedding with max_norm=, scale_grad_by_freq= or sparse= cannot be compiled; "
            "leave that out, or look the tokens up before the scan"
        )
    found = indexing.picked(weight, {0: input}, False)
    if padding_idx is None:
        return found
    is_padding = call("equal", input, padding_idx % int(weight.shape[0]))
    return values.where(shapes.expand_dims(is_padding, -1), values.detached(found), found)


def _one_hot(input: Traced, num_classes: int = -1) -> Traced:
    if num_classes < 0:
        raise Refusal("this one_hot leaves its width to the data; give num_classes=")
    classes = input.on(G.valid_indices(input.node, num_classes, "one_hot", wraps=False))
    every = input.batch.constant(np.arange(num_classes))
    return call("equal", shapes.expand_dims(classes, -1), every)


_PADDING = {"constant": "constant", "replicate": "edge", "circular": "wrap", "reflect": "reflect"}


def _pad(input: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Traced:
    for index, widths in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        input = shapes.pad(input, -1 - index, widths, _PADDING[mode], value or 0)
    return input


def _by_axis(numbers: Any, weight: Traced) -> list[int]:
    return np.broadcast_to(numbers, weight.ndim - 2).tolist()


def _biased(y: Traced, weight: Traced, bias: Traced | None) -> Traced:
    return _affine(y, None, _by_channel(bias, weight.ndim))


def _conv(
    input: Traced,
    weight: Traced,
    bias: Traced | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Traced:
    strides, dilations = (_by_axis(each, weight) for each in (stride, dilation))
    if padding == "same":
        rims = [(int(n) - 1) * by for n, by in zip(weight.shape[2:], dilations, strict=True)]
    else:
        rims = [2 * n for n in _by_axis(0 if padding == "valid" else padding, weight)]
    pads = [(rim // 2, rim - rim // 2) for rim in rims]
    y = products.conv(input, weight, strides=strides, dilations=dilations, pads=pads, groups=groups)
    return _biased(y, weight, bias)


def _conv_transpose(
    input: Traced,
    weight: Traced,
    bias: Traced | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Traced:
    given = stride, dilation, padding, output_padding
    strides, dilations, cuts, extras = (_by_axis(each, weight) for each in given)
    pads = [(cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True)]
    form = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
    return _biased(products.conv(input, weight, **form, is_transposed=True), weight, bias)


def _cell(cell: CellEquations, gates: Sequence[int]) -> Callable[..., Any]:
    """`gates` has, for each of the cell's gates, its place in PyTorch's weights."""

    def by_gate(weight: Node) -> list[Node]:
        units = weight.shape[0] // len(gates)
        return [G.narrow(weight, 0, gate * units, units) for gate in gates]

    def step(x: Traced, state: Traced | Sequence[Traced], *weights: Traced | None) -> Any:
        given = values.common_type([x, *([state] if isinstance(state, Traced) else state)])
        W, U, b_x, b_h = (*weights, None, None)[:4]
        assert W and U
        if any(each and each.has_rows for each in weights):
            raise Refusal("a cell's weights belong to rows here; write its products out")
        if any(each.axis is not None for each in given):
            given = [each if each.axis is not None else values.over_rows(each, 0) for each in given]
        if any(each.axis for each in given):
            raise Refusal("a cell takes the rows on its first axis; transpose its inputs")
        # Without an axis for the rows, a value holds a batch of its own.
        leading = common_shape([each.node.shape[:-1] for each in given])
        wide = (G.broadcast(each.node, (*leading, each.shape[-1])) for each in given)
        nodes = [G.reshape(each, (volume(leading), each.shape[-1])) for each in wide]
        zeros = G.full(W.node.shape[:1], 0, W.dtype)
        first, second = (by_gate(bias.node if bias else zeros) for bias in (b_x, b_h))
        biases = [a + b for a, b in zip(first, second, strict=True)]
        if cell.kind == "lbr_gru":
            biases[2:] = first[2], second[2]
        matrices = ([*map(G.transposed, by_gate(matrix.node))] for matrix in (W, U))
        new = cell(Weights(next(matrices), next(matrices), biases), *nodes)
        h, *c = (
            given[1].on(G.reshape(y, (*leading, y.shape[-1]))) for y in new[:2] if y is not None
        )
        return [h, *c] if c else h

    return step


LAYERS: Table = {
    "relu": lambda input: elementwise(G.relu, input, is_real=False),
    "relu6": _activation(lambda x: _hardtanh(x, 0, 6)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: G.leaky_relu(x, negative_slope)),
    "elu": _activation(lambda x, alpha=1.0: G.elu(x, alpha)),
    "celu": _activation(
        lambda x, alpha=1.0: G.where(x > 0, x, G.expm1(G.clip(x, None, 0) / alpha) * alpha)
    ),
    "selu": _activation(lambda x: _SELU_SCALE * G.elu(x, _SELU_ALPHA)),
    "gelu": _activation(lambda x, approximate="none": G.gelu(x, approximate == "tanh")),
    "silu": _activation(lambda x: x * G.logistic(x)),
    "mish": _activation(lambda x: x * G.tanh(G.softplus(x))),
    "softplus": _activation(_softplus),
    "softsign": _activation(lambda x: x / (1 + abs(x))),
    "logsigmoid": _activation(lambda x: -G.softplus(-x)),
    "hardtanh": _activation(_hardtanh),
    "hardsigmoid": _activation(lambda x: (_hardtanh(x, -3, 3) + 3) / 6),
    "hardswish": _activation(lambda x: x * (_hardtanh(x, -3, 3) + 3) / 6),
    "prelu": _prelu,
    "glu": _glu,
    "softmax": _softmax(G.softmax),
    "log_softmax": _softmax(G.log_softmax),
    "linear": _linear,
    "embedding": _embedding,
    "one_hot": _one_hot,
    "pad": _pad,
    "conv1d conv2d": _conv,
    "conv_transpose1d conv_transpose2d": _conv_transpose,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "normalize": _normalize,
    "rnn_tanh_cell": _cell(CellEquations("rnn"), [0]),
    "rnn_relu_cell": _cell(CellEquations("rnn", [Function("relu")]), [0]),
    "gru_cell": _cell(CellEquations("lbr_gru"), [1, 0, 2]),
    "lstm_cell": _cell(CellEquations("lstm"), [0, 1, 2, 3]),
}
