"""Random offline models that can be streamed, and streams that are fed in chunks."""

from itertools import pairwise

import numpy as np

from tests.support.onnx_models import parsed

CHANNELS = 3
_END = 2**63 - 1


class CausalModel:
    """Every value is [N, CHANNELS, time]. Each method named `_add…` gives a new one from x."""

    def __init__(self, seed, length=4):
        self.rng, self.lines, self.stored = np.random.default_rng(seed), [], {}
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("_add")]
        values = ["x"]
        for _ in range(length):
            values.append(self._pick(kinds)(values[-1]))
        self.outputs = [*dict.fromkeys([values[-1], self._pick(values[1:])])]
        self.rows = 1 + seed % 2

    def model(self):
        inputs = (
            f"float[N, {CHANNELS}, T] x, float[N, {CHANNELS}, 1] side, float[1, N, {CHANNELS}] h"
        )
        outputs = ", ".join(f"float[] {name}" for name in self.outputs)
        return parsed(f"({inputs}) => ({outputs}) {{ {chr(10).join(self.lines)} }}", **self.stored)

    def feeds(self, frames):
        shapes = {"x": (CHANNELS, frames), "side": (CHANNELS, 1), "h": (CHANNELS,)}
        feeds = {k: self.rng.standard_normal((self.rows, *n), "f") for k, n in shapes.items()}
        return feeds | {"h": feeds["h"][None]}

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _node(self, op, *inputs, **attrs):
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.stored[name := f"c{len(self.stored)}"] = x
            names.append(x if isinstance(x, str) else name)
        given = ", ".join(f"{k} = {v!r}".replace("'", '"') for k, v in attrs.items())
        line = f"v{len(self.lines)} = {op} {given and f'<{given}>'} ({', '.join(names)})"
        self.lines.append(line)
        return line.partition(" ")[0]

    def _weights(self, *shape):
        return self.rng.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5)

    def _conv(self, x, taps, dilation, pads, stride=1):
        groups = self._pick([1, CHANNELS])
        w, b = self._weights(CHANNELS, CHANNELS // groups, taps), self._weights(CHANNELS)
        form = {"dilations": [dilation], "strides": [stride], "group": groups}
        return self._node("Conv", x, w, b, pads=pads, **form)

    def _slice(self, x, start, stop, step=1):
        return self._node("Slice", x, [start], [stop], [2], [step])

    def _add_conv(self, x):
        pads = [self._pick([0, 0, 1, 2, 7]) for _ in range(2)]
        form = self._pick([1, 2, 3, 4]), self._pick([1, 1, 2, 5])
        return self._conv(x, *form, pads, self._pick([1, 1, 2, 3]))

    def _add_residual(self, x):
        taps, dilation = self._pick([2, 3]), self._pick([1, 2, 9, 33])
        reach = (taps - 1) * dilation
        ahead = self._pick([0, 0, 1, reach])
        return self._node(
            "Add", x, self._node("Tanh", self._conv(x, taps, dilation, [reach - ahead, ahead]))
        )

    def _add_chomped(self, x):
        return self._node("Mul", x, self._slice(self._conv(x, 3, 2, [4, 4]), 0, -4))

    def _add_transposed(self, x):
        taps, stride, dilation = self._pick([1, 2, 3, 5]), self._pick([1, 2, 3]), self._pick([1, 2])
        form = {"pads": [self._pick([0, 1, 2]) for _ in range(2)], "dilations": [dilation]}
        form |= {"strides": [stride], "output_padding": [self._pick([0, stride - 1])]}
        weights = self._weights(CHANNELS, CHANNELS, taps), self._weights(CHANNELS)
        return self._node("ConvTranspose", x, *weights, **form)

    def _add_pool(self, x):
        form = {"kernel_shape": [3], "strides": [self._pick([1, 2])]}
        form["pads"] = [self._pick([0, 1, 2]) for _ in range(2)]
        return self._node(self._pick(["MaxPool", "AveragePool"]), x, **form)

    def _add_pad(self, x):
        widths = [0, 0, self._pick([0, 1, 3]), 0, 0, self._pick([0, 2])]
        mode = self._pick(["constant", "constant", "edge", "reflect"])
        return self._node("Pad", x, widths, np.float32(self._pick([0, 1.5])), mode=mode)

    def _add_slice(self, x):
        return self._slice(
            x, self._pick([0, 1, 4]), self._pick([_END, -1, -3]), self._pick([1, 1, 2])
        )

    def _add_difference(self, x):
        by = self._pick([1, 2, 20])
        return self._node("Sub", x, self._slice(self._node("Pad", x, [0, 0, by, 0, 0, 0]), 0, -by))

    def _add_prefix(self, x):
        parts = self._pick([["side", x], [x, "side"], ["side", "side", x]])
        return self._node("Concat", *parts, axis=2)

    def _add_first_frame(self, x):
        return self._node("Sub", x, self._slice(x, start := self._pick([0, 2]), start + 1))

    def _add_running_mean(self, x):
        total = self._node("CumSum", x, np.int64(2), exclusive=self._pick([0, 1]))
        length = self._node("Gather", self._node("Shape", x), np.int64(2))
        counts = self._node("Range", np.int64(0), length, np.int64(1))
        return self._node(
            "Div", total, self._node("Add", self._node("Cast", counts, to=1), np.float32(1))
        )

    def _add_recurrence(self, x):
        op, gates = self._pick([("GRU", 3), ("LSTM", 4)])
        weights = [self._weights(gates * CHANNELS, CHANNELS)[None] for _ in range(2)]
        inputs = self._node("Transpose", x, perm=[2, 0, 1]), *weights
        more = self._weights(2 * gates * CHANNELS)[None], *self._pick([(), ("", "h")])
        y = self._node("Squeeze", self._node(op, *inputs, *more, hidden_size=CHANNELS), [1])
        return self._node("Transpose", y, perm=[1, 2, 0])

    def _add_recurrence_in_each_frame(self, x):
        rows = self._node("Reshape", self._node("Transpose", x, perm=[1, 0, 2]), [CHANNELS, -1, 1])
        weights = [self._weights(6, 1).reshape(2, 3, 1) for _ in range(2)]
        y = self._node("GRU", rows, *weights, hidden_size=1, direction="bidirectional")
        shape = self._node("Shape", self._node("Transpose", x, perm=[1, 0, 2]))
        y = self._node("Reshape", self._node("ReduceSum", y, [1]), shape)
        return self._node("Transpose", y, perm=[1, 0, 2])

    def _add_dense(self, x):
        frames = self._node("Transpose", self._node("Add", x, "side"), perm=[0, 2, 1])
        y = self._node("Softmax", self._node("MatMul", frames, self._weights(CHANNELS, CHANNELS)))
        return self._node("Transpose", y, perm=[0, 2, 1])

    def _add_upsampling(self, x):
        if self._pick([False, True]):
            form = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return self._node("Resize", x, "", np.float32([1, 1, 2]), **form)
        pairs = self._node("Mul", self._node("Unsqueeze", x, [3]), np.float32([1, -2, 3]))
        return self._node("Reshape", pairs, [0, 0, -1])

    def _add_spectrum(self, x):
        signal = self._node("Transpose", self._node("ReduceSum", x, [1]), perm=[0, 2, 1])
        bins = self._node("STFT", signal, np.int64(self._pick([2, 3])), self._weights(4))
        return self._node(
            "Transpose", self._node("ReduceSum", bins, [3], keepdims=0), perm=[0, 2, 1]
        )


def chunks(feeds, along, cuts):
    for start, stop in pairwise(cuts):
        yield feeds | {k: feeds[k].take(range(start, stop), axis) for k, axis in along.items()}


def joined(stream, feeds, along, cuts, axes):
    """A stream's outputs for chunks that end at these frames, and for its flush."""
    parts = [stream.run(None, chunk) for chunk in chunks(feeds, along, [0, *cuts])]
    outputs = zip(*parts, stream.flush(), strict=True)
    return [np.concatenate(y, axis) for y, axis in zip(outputs, axes, strict=False)]
