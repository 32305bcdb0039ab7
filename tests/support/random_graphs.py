"""Random graphs that mix views, moves, reductions and products, so that fusion meets everything."""

import math

import numpy as np

import pydnn.graph as G
from pydnn.core.sizes import example

SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 17, 33)


class Drawing:
    def __init__(self, seed, free=None, most_elements=5000):
        self.rng, self._most = np.random.default_rng(seed), most_elements
        self._free, self.inputs = free, []

    def graph(self, count):
        shape = [self.pick(SIZES) for _ in range(self.below(4) + 1)]
        while math.prod(shape) > self._most // 4:
            shape.pop()
        if self._free is not None:
            shape[self.below(len(shape))] = self._free
        self.values = [self.parameter(shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        while len(self.values) <= count:
            x = self.values[-1] if self.below(4) else self.pick(self.values)
            y = self.pick(steps)(x, self.below(x.ndim))
            if y is not None and 0 < y.ndim <= 5 and 0 < example(y.size) <= self._most:
                self.values.append(y)
        return G.Graph(tuple(self.inputs), (self.values[-1], self.pick(self.values)))

    def below(self, count):
        return int(self.rng.integers(count))

    def pick(self, items):
        return items[self.below(len(items))]

    def parameter(self, shape):
        self.inputs.append(G.parameter(f"x{len(self.inputs)}", shape))
        return self.inputs[-1]

    def other(self, shape):
        """An earlier value, a constant or a new input."""
        alike = [x for x in self.values if x.shape == tuple(shape)]
        if alike and self.below(3):
            return self.pick(alike)
        if all(isinstance(n, int) for n in shape) and self.below(3):
            return G.constant(self.rng.normal(0, 0.5, shape), "f")
        return self.parameter(shape)

    def draw_function(self, x, axis):
        return self.pick([G.tanh, G.relu, abs, lambda x: x * 0.5 - 1])(x)

    def draw_combination(self, x, axis):
        y = self.other([n if self.below(4) else 1 for n in x.shape])
        return self.pick([x + y, y * x, G.maximum(x, y)])

    def draw_transpose(self, x, axis):
        return G.transpose(x, self.rng.permutation(x.ndim).tolist())

    def draw_merge(self, x, axis):
        before, after = x.shape[:axis], x.shape[axis + 2 :]
        return G.reshape(x, (*before, math.prod(x.shape[axis : axis + 2]), *after))

    def draw_split(self, x, axis):
        size, factor = x.shape[axis], self.pick([1, 2, 3, 4])
        shape = *x.shape[:axis], size // factor, factor, *x.shape[axis + 1 :]
        return G.reshape(x, shape) if size % factor == 0 else None

    def draw_slice(self, x, axis):
        size, step, cut = x.shape[axis], self.pick([1, 1, 2, -1]), self.below(3)
        count = (size - cut) // abs(step)
        return G.narrow(x, axis, cut if step > 0 else size - 1, count, step) if count > 0 else None

    def draw_concat(self, x, axis):
        shape = [self.pick([n, 1, 3]) if a == axis else n for a, n in enumerate(x.shape)]
        return G.concat([x, self.other(shape)][:: self.pick([1, -1])], axis)

    def draw_pad(self, x, axis):
        return G.pad(x, [(self.below(2), self.below(3)) for _ in x.shape], self.below(2))

    def draw_gather(self, x, axis):
        count = min(example(x.shape[axis]), 4)
        return G.gather(x, G.constant(self.rng.integers(count, size=self.below(7) + 1)), axis)

    def draw_reduction(self, x, axis):
        axes = {axis, self.below(x.ndim)}
        return self.pick([G.mean, G.softmax, lambda *a: G.reduce("max", *a)])(x, [*axes])

    def draw_cumsum(self, x, axis):
        return G.tanh(G.cumsum(x, axis) * 0.1)

    def draw_pool(self, x, axis):
        op, width = self.pick(["sum", "max"]), self.below(3) + 2
        widths = [(self.below(width), width - 1) if a == axis else (0, 0) for a in range(x.ndim)]
        seen = G.windows(
            G.pad(x, widths, -math.inf if op == "max" else 0), axis, width, self.below(2) + 1
        )
        return G.reshape(G.reduce(op, seen, [x.ndim]), seen.shape[:-1])

    def draw_matmul(self, x, axis):
        batch = x.shape[:-2] if self.below(4) == 0 else ()
        return x @ self.other([*batch, x.shape[-1], self.pick(SIZES)]) * 0.3 if x.ndim > 1 else None

    def draw_conv(self, x, axis):
        if x.ndim not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return None
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        units, is_transposed = self.pick([1, 2, 9]), self.below(3) == 0
        kernel, strides, dilations = ([self.below(n) + 1 for _ in x.shape[2:]] for n in (4, 3, 2))
        pads = [(self.below(4), self.below(4)) for _ in kernel]
        shape = (channels, units) if is_transposed else (groups * units, channels // groups)
        w = self.other([*shape, *kernel])
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        axes = zip(x.shape[2:], strides, spans, pads, strict=True)
        room = [
            (n - 1) * s + k - sum(p) - 1 if is_transposed else n + sum(p) - k for n, s, k, p in axes
        ]
        return (
            G.conv(x, w, strides, dilations, pads, groups, is_transposed) * 0.3
            if all(n >= 0 for n in room)
            else None
        )
