"""What is exported, as plain values: the tensors, the free sizes, and the images that serve
them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pydnn.codegen.program import Constant, Image
from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim, substitute

OUT_OF_RANGE = "a size is out of range"


class FreeSize(NamedTuple):
    name: str
    """As the user gave it."""
    symbol: str
    values: range


class Argument(NamedTuple):
    """A dense tensor. Its name is the file's, and may hold anything."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Dim, ...]
    most: tuple[int, ...]
    """The greatest size that each axis takes."""

    @property
    def count(self) -> Dim:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def most_bytes(self) -> int:
        return math.prod(self.most) * self.dtype.itemsize


class Variant(NamedTuple):
    """An image, for the sizes that its guards allow. It takes the outputs, the next states, the
    inputs and the states, in that order."""

    image: Image
    fixed: Mapping[str, int]
    """The free sizes that it takes as constants."""
    scratch: int
    """The most bytes that it needs."""


class Flush(NamedTuple):
    """The call that ends a stream. Its image takes the outputs and then the states."""

    outputs: tuple[Argument, ...]
    variant: Variant
    delays: tuple[int, ...]
    """The frames of zeros that each output of the usual call begins with."""
    lag: int
    """The calls that those take."""


class Bundle(NamedTuple):
    name: str
    """An identifier."""
    sizes: tuple[FreeSize, ...]
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    states: tuple[Argument, ...]
    """Each is kept in its greatest shape, so that its rows stay where they are."""
    initial: tuple[Array, ...]
    variants: tuple[Variant, ...]
    """The first that allows the sizes is taken."""
    flush: Flush | None = None

    @property
    def lag(self) -> int:
        return self.flush.lag if self.flush else 0

    @property
    def all_variants(self) -> tuple[Variant, ...]:
        return (*self.variants, self.flush.variant) if self.flush else self.variants

    @property
    def capacities(self) -> list[int]:
        """The elements that hold each input and output, in any call."""
        counts = [math.prod(x.most) for x in (*self.inputs, *self.outputs)]
        for index, y in enumerate(self.flush.outputs if self.flush else (), len(self.inputs)):
            counts[index] = max(counts[index], math.prod(y.most))
        return counts

    @property
    def errors(self) -> list[str]:
        """By status, from 1."""
        failures = (text for variant in self.all_variants for text in variant.image.failures)
        return [*dict.fromkeys([OUT_OF_RANGE, *failures])]

    @property
    def constants(self) -> list[Constant]:
        """Variants share those that are equal."""
        entries = (entry for variant in self.all_variants for entry in variant.image.table)
        return [*dict.fromkeys(entry for entry in entries if isinstance(entry, Constant))]

    @property
    def working_bytes(self) -> int:
        """Of the constants and of the largest image's scratch."""
        scratch = max(variant.scratch for variant in self.all_variants)
        return scratch + sum(constant.data.nbytes for constant in self.constants)

    @property
    def state_offsets(self) -> list[int]:
        """Those of a C struct with one array for each state, and then its size."""
        offsets, end = [], 0
        for state in self.states:
            offsets.append(end := end + -end % state.dtype.itemsize)
            end += max(state.most_bytes, state.dtype.itemsize)
        widest = max((state.dtype.itemsize for state in self.states), default=1)
        return [*offsets, max(end + -end % widest, 1)]

    def shape_at(self, tensor: Argument, sizes: Iterable[int]) -> tuple[int, ...]:
        values = dict(zip((size.symbol for size in self.sizes), sizes, strict=True))
        return tuple(int(substitute(dim, values)) for dim in tensor.shape)


def identifiers(names: Iterable[str]) -> list[str]:
    """For each name, another that has only letters, digits and single underscores inside."""
    taken = dict[str, str]()
    for name in names:
        stem = unique = "_".join(re.findall("[A-Za-z0-9]+", name))[:40].rstrip("_") or "tensor"
        number = 1
        while unique in taken:
            unique = f"{stem}_{(number := number + 1)}"
        taken[unique] = name
    return [*taken]
