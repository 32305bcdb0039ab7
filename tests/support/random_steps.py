"""Steps drawn from all that a step may do. Their values stay near 1, so that errors do not grow."""

import random

import numpy as np
import scipy.special as sp

from tests.support.scans import desc_of

UNARY = [
    np.tanh,
    sp.expit,
    sp.erf,
    np.sin,
    np.cos,
    np.abs,
    np.negative,
    lambda a: sp.log_expit(a) + 1,
    lambda a: np.exp(-np.square(a)),
    lambda a: np.expm1(np.tanh(a)),
    lambda a: np.log(1 + a * a),
    lambda a: np.log1p(sp.expit(a)),
    lambda a: np.sqrt(1 + a**2) - 1,
    lambda a: np.reciprocal(np.cosh(a)),
    lambda a: np.sinh(np.clip(a, -1, 0.8)),
    lambda a: np.maximum(a, 0),
    lambda a: a * np.sign(a - 0.1),
    lambda a: sp.expit(a) ** 1.5,
    lambda a: a[:, ::-1],
    lambda a: (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.1),
    lambda a: a / (1 + np.linalg.norm(a, axis=1, keepdims=True)),
    lambda a: (e := np.exp(a - a.max(1, keepdims=True))) / e.sum(1, keepdims=True),
    lambda a: np.roll(a, 2, 1),
    lambda a: np.tan(np.tanh(a)) - np.arctan(a),
    lambda a: np.arcsin(np.tanh(a) / 2) + np.log2(1 + a * a),
    lambda a: a - 0.2 * np.floor(a + 0.3) + 0.1 * np.round(a) * np.ceil(a / 3 + 0.1),
    lambda a: np.pad(a, [(0, 0), (1, 0)], "edge")[:, :-1],
    lambda a: (np.exp(1j * a) / (2 + a * 1j)).imag,
]
BINARY = [
    lambda a, b: 0.7 * a + 0.5 * b,
    lambda a, b: a - b * 0.5,
    lambda a, b: a * np.tanh(b),
    lambda a, b: a / (1.5 + b * b),
    lambda a, b: sp.expit(b) * a + (1 - sp.expit(b)) * 0.3,
    lambda a, b: np.maximum(a, b + 0.1),
    lambda a, b: np.minimum(a, 0.9 * b),
    lambda a, b: np.logaddexp(a, b) - 0.7,
    lambda a, b: np.where((a > 0.1) | ~(b < 0.4), a, b),
    lambda a, b: np.arctan2(a, 1 + b * b),
]
# The engine for recurrences takes none of these.
SWEPT = [
    lambda a, b: np.tanh(np.cumsum(a, 1) / a.shape[1]),
    lambda a, b: (
        a - np.take_along_axis(b, (a + 0.01 * np.arange(a.shape[1])).argmax(1)[:, None], 1)
    ),
    lambda a, b: a[:, np.arange(a.shape[1]) // 2] * np.tanh(b),
    lambda a, b: np.linalg.solve(
        3 * np.eye(2) + np.tanh(a[:, :1, None]) * [[1], [-1]], np.stack([a, b], 1)
    )[:, 0],
    lambda a, b: (
        (np.stack([a, b] * 4, 2) @ np.tanh(b[:, :1, None] * np.arange(64).reshape(8, 8) / 64)).mean(
            2
        )
        / 4
    ),
]
REDUCTIONS = [np.mean, np.max, np.min, np.var, lambda a, *args, **o: np.tanh(a.sum(*args, **o))]


class _Builder:
    """One run of a step. It makes the same choices each time, and notes the weights it needs."""

    def __init__(self, seed, tensors, widths, is_swept):
        self.is_swept = is_swept
        self.rng, self.tensors, self.widths, self.shapes = random.Random(seed), tensors, widths, {}
        self.pool = [tensors[name] for name in ("x", "context", "h", "c") if name in tensors]

    def weight(self, *shape):
        """Now and then one that is in use already."""
        used = [name for name, other in self.shapes.items() if other == shape]
        name = used[0] if used and self.rng.random() < 0.3 else f"w{len(self.shapes)}"
        self.shapes[name] = shape
        weight = self.tensors.get(name, np.zeros(shape))
        return np.tanh(weight) if self.rng.random() < 0.15 else weight

    def pick(self):
        return self.pool[max(self.rng.randrange(len(self.pool)) for _ in range(2))]

    def product(self, a, width):
        if self.rng.random() < 0.3:
            return a @ self.weight(width, a.shape[1]).T * min(1, (width / a.shape[1]) ** 0.5)
        return a @ self.weight(a.shape[1], width)

    def of_width(self, width):
        fitting = [a for a in self.pool if a.shape[1] == width]
        is_kept = fitting and self.rng.random() < 0.7
        return self.rng.choice(fitting[-3:]) if is_kept else self.product(self.pick(), width)

    def grow(self):
        rng, a = self.rng, self.pick()
        width, other = a.shape[1], rng.choice(self.widths)
        heads = next((n for n in (3, 2) if width % n == 0), 1)
        if self.is_swept and rng.random() < 0.3:
            return [rng.choice(SWEPT)(a, self.of_width(width))]
        match rng.randrange(13):
            case 0 | 1:
                return [rng.choice(UNARY)(a)]
            case 2 | 3:
                return [rng.choice(BINARY)(a, self.of_width(width))]
            case 4:
                return [a * self.weight(width) + self.weight(*rng.choice([(width,), (1,), ()]))]
            case 5:
                gates = rng.randint(1, 4)
                z = self.product(a, gates * other) + self.product(self.pick(), gates * other)
                return [
                    np.tanh(gate) for gate in np.split(z + self.weight(gates * other), gates, 1)
                ]
            case 6:
                return [self.product(np.concatenate([a, self.pick()], -1), other)]
            case 7:
                start = rng.randrange(width)
                return [np.concatenate([self.pick(), a[:, start :: rng.randint(1, 2)]], 1)]
            case 8:
                return [
                    rng.choice(BINARY)(a, rng.choice(REDUCTIONS)(self.pick(), 1, keepdims=True))
                ]
            case 9:
                by_head, size = a.reshape(len(a), heads, -1), width // heads
                mixed = np.einsum("nhi,hij->nhj", by_head, self.weight(heads, size, size))
                scaled = mixed - rng.choice(REDUCTIONS)(by_head, rng.choice([1, 2]), keepdims=True)
                return [(scaled.swapaxes(1, 2) if rng.random() < 0.3 else scaled).reshape(a.shape)]
            case 10:
                return [np.where(self.tensors["flag"], 0, a)]
            case 11:
                return [a * 0.3 * self.tensors["count"][:, None]]
        return [self.product(a, other)]

    def results(self, length):
        for _ in range(length):
            self.pool += self.grow()
        results = {}
        if (memory := self.tensors.get("memory")) is not None:
            key, value = (np.tanh(self.of_width(size)) for size in memory.shape[1:])
            results["memory"] = memory = 0.6 * memory + 0.5 * key[:, :, None] * value[:, None]
            self.pool.append(np.einsum("nij,nj->ni", memory, self.of_width(memory.shape[2])) / 3)
        for name in sorted(self.tensors.keys() & {"h", "c"}):
            state = self.tensors[name]
            mixed = 0.4 * state + 0.6 * np.tanh(self.of_width(state.shape[1]))
            self.pool.append(results.setdefault(name, mixed))
        return results | {f"y{i}": self.pick() for i in range(self.rng.randint(0, 2))}


def random_desc(seed, lanes=16, length=6, is_swept=False, **options):
    rng = random.Random(seed)
    edges = [1, 3, lanes - 1, lanes, lanes + 2, 2 * lanes, 2 * lanes + 1, 3 * lanes]
    widths = rng.sample(edges, 2)
    inputs = {
        "x": (rng.choice(edges),),
        "flag": ("bool", 1),
        "count": (rng.choice(["s32", "s64"]),),
    }
    states = {"h": (widths[0],), "c": (rng.choice(widths),), "memory": (3, rng.choice(widths))}
    states = {name: shape for name, shape in states.items() if name == "h" or rng.random() < 0.4}
    rows = {"context": (rng.choice(widths),)} if rng.random() < 0.4 else {}

    def step(**tensors):
        return _Builder(seed, tensors, widths, is_swept).results(length)

    shapes = {
        name: shape[name in ("flag", "count") :] for name, shape in (inputs | states | rows).items()
    }
    builder = _Builder(
        seed, {name: np.zeros((1, *shape)) for name, shape in shapes.items()}, widths, is_swept
    )
    builder.results(length)
    drawn = {"T": rng.choice([1, 2, 7]), "MB": rng.choice([1, 2, 7, 13])}
    drawn |= {"reverse": rng.random() < 0.3, "with_lengths": rng.random() < 0.3}
    return desc_of(step, inputs, states, builder.shapes, rows, **drawn | options)
