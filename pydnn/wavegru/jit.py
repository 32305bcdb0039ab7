"""The programs that call the generated kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from pydnn.codegen.executor import JitImplementation
from pydnn.codegen.isa import Isa
from pydnn.codegen.kernel import Address
from pydnn.codegen.planning import Planning
from pydnn.codegen.program import Node, Repeat, parallel
from pydnn.core.arithmetic import round_up, split
from pydnn.core.dtypes import Array
from pydnn.core.memory import aligned_zeros
from pydnn.core.signature import Slot
from pydnn.wavegru import kernels
from pydnn.wavegru.matrix import Matrix
from pydnn.wavegru.packing import PackedMatrix, pack
from pydnn.wavegru.problems import Gates, Generation, Model, Product

Owner = TypeVar("Owner")
Made = TypeVar("Made")

_F32 = 4
_WEIGHTS_PER_THREAD = 1 << 16  # some microseconds of work, against a barrier's fraction of one


def _made_once(make: Callable[[Owner, int], Made]) -> Callable[[Owner, int], Made]:
    """Keep `make(owner, lanes)` for as long as its owner lives, for programs of every length."""
    made: WeakKeyDictionary[Owner, dict[int, Made]] = WeakKeyDictionary()

    @functools.wraps(make)
    def find(owner: Owner, lanes: int) -> Made:
        forms = made.setdefault(owner, {})
        return forms[lanes] if lanes in forms else forms.setdefault(lanes, make(owner, lanes))

    return find


_packed = _made_once(pack)


class JitGates(JitImplementation[Gates]):
    def slots(self) -> list[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        problem = self.problem
        # h is never staged: copying it back would undo another thread's work on another range.
        h = planning.tensor("h", contiguous=None)
        arguments: dict[str, Any] = {"h": h.address, "h_step": h.strides[0]}
        for slot in self.slots()[:-1]:
            tensor = planning.tensor(slot.name, tag="abc" if slot.name == "ar_weights" else None)
            arguments |= {slot.name: tensor.address, f"{slot.name}_pitch": tensor.strides[0]}
        lanes = self.isa.lanes if h.strides[0] == problem.dtype.size else 1
        update = kernels.gates(self.isa, lanes, problem.ar_inputs, problem.split, problem.is_fixed)
        return [update(**arguments)]


class JitProduct(JitImplementation[Product]):
    @property
    def packed(self) -> PackedMatrix:
        return _packed(self.problem.matrix, self.isa.lanes)

    def slots(self) -> list[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        src, dst = (planning.tensor(name).address for name in ("src", "dst"))
        return _product(planning, self.isa, self.problem, src, dst)


class JitGeneration(JitImplementation[Generation]):
    def slots(self) -> list[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        isa, model, N = self.isa, self.problem.model, self.problem.model.N
        logit_head, other_heads = _heads(model, isa.lanes)
        padded_bands, components, _, width = other_heads.shape
        projected = model.projection.matrix.shape[0]

        conditioning = planning.tensor("conditioning")
        h, feedback = (planning.tensor(name).address for name in ("h", "feedback"))
        uniforms = planning.tensor("uniforms", tag="abc").address
        samples = planning.tensor("samples", tag="ab").address
        recurrent, direct, hidden, logits = (
            planning.scratch(count * _F32)
            for count in (3 * N, 3 * N, width, components * padded_bands)
        )
        frames = {
            "bias": conditioning.address,
            "bias_pitch": conditioning.strides[0],
            "bias_steps": self.problem.steps_per_frame,
        }
        step = [
            *_product(planning, isa, model.recurrence, h, recurrent),
            *_product(planning, isa, model.input, feedback, direct, **frames),
            kernels.gates(isa, isa.lanes, 0, False, False)(
                recurrent=recurrent, recurrent_pitch=N * _F32,
                conditioning=direct, conditioning_pitch=N * _F32,
                h=h, h_step=_F32, range=planning.constant(np.array([0, N], np.int32)),
            ),
            *_product(planning, isa, model.projection, h, hidden),
            *_product(planning, isa, logit_head, hidden, logits),
            kernels.draw(isa)(
                sizes=(model.bands, padded_bands, components, width), logits=logits,
                heads=_resident(planning, other_heads), hidden=hidden,
                uniforms=uniforms, samples=samples, feedback=feedback,
            ),
        ]  # fmt: skip
        one_and_zeros = np.eye(1, width - projected, dtype=np.float32)
        finish_hidden = kernels.copy(isa)(
            src=planning.constant(one_and_zeros),
            dst=hidden.plus(projected * _F32),
            count=one_and_zeros.size,
        )
        return [finish_hidden, Repeat(step, self.problem.steps)]


def _product(
    planning: Planning, isa: Isa, product: Product, src: Address, dst: Address, **bias: object
) -> list[Node]:
    packed = _packed(product.matrix, isa.lanes)
    multiply = functools.partial(
        kernels.product(isa, packed.form, product.relu),
        values=_resident(planning, packed.values),
        starts=planning.constant(packed.starts),
        columns=planning.constant(packed.columns),
        rows=product.matrix.shape[0],
        src=src,
        dst=dst,
        **bias or {"bias": planning.constant(product.bias), "bias_pitch": 0, "bias_steps": 1},
    )
    threads = max(1, min(planning.threads, packed.values.size // _WEIGHTS_PER_THREAD))
    shares = split(len(packed.starts) - 1, threads)
    return parallel([[multiply(groups=(share.start, share.stop))] for share in shares])


def _resident(planning: Planning, weights: Array) -> Address:
    """Unlike a constant, these are not copied: all programs share them, in the cache too."""
    return planning.derived(lambda _: weights)


@_made_once
def _heads(model: Model, lanes: int) -> tuple[Product, Array]:
    """The product that gives the logits, and the means and scales, as `kernels.draw` has them."""
    _, bands, components, projected = model.head_weights.shape
    padded_bands, width = round_up(bands, kernels.BANDS_AT_ONCE), round_up(projected + 1, lanes)
    heads = np.zeros((3, padded_bands, components, width), np.float32)
    heads[:, :bands, :, :projected] = model.head_weights
    heads[:, :bands, :, projected] = model.head_bias
    logits = heads[0].swapaxes(0, 1).reshape(-1, width)
    others = aligned_zeros(heads[1:].size, np.float32).reshape(padded_bands, components, 2, width)
    others[...] = np.moveaxis(heads[1:], 0, 2)
    return Product(Matrix.of("logits", logits[:, :projected]), logits[:, projected]), others
