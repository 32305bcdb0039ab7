"""Writes in place. A graph has none, so a write gives its target a new value.

That is the whole effect unless a view shares the memory. Such a view is refused if it is read.
"""

from typing import NamedTuple

from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.values import Traced, over_rows, stored_as
from pydnn.graph.node import Node

_NO_KEY = object()


class _ViewWrite(NamedTuple):
    region: Node | None
    origin: object


class Holder:
    """What one array or tensor of the step holds."""

    __slots__ = ("_is_written", "_origin", "_region", "_seen", "_writes", "is_argument", "value")

    def __init__(
        self,
        value: Traced,
        base: "Holder | None" = None,
        is_argument: bool = False,
        key: object = _NO_KEY,
    ) -> None:
        """`base` is what this is a view of, and `key` the index that made it, if one did."""
        self.value, self._origin, self._is_written = value, (base, key), False
        self._region: Node | None = None
        """Its place in the memory, as a node. None stands for all of it."""
        self._writes: list[_ViewWrite] = []
        """All views of one memory share this list."""
        self._seen, self.is_argument = 0, is_argument
        if base:
            is_inherited = base._is_written and base._origin[0]
            self._region = base._region if is_inherited else value.parts[0].node
            self._writes, self._seen = base._writes, len(base._writes)
            self.is_argument = base.is_argument

    def read(self) -> Traced:
        if self._seen < len(self._writes):
            if not all(_are_apart(self._region, w.region) for w in self._writes[self._seen :]):
                raise Refusal(
                    "this value shares memory with one that was changed in place; "
                    "write a = a + b there, in place of a += b"
                )
            self._seen = len(self._writes)
        return self.value

    def write(self, new: Traced) -> None:
        self._check_ownership()
        old = self.value
        if old.axis is None and new.axis is not None and old.ndim == new.ndim:
            old = over_rows(old.within(new.batch), new.axis)
        if new.shape != old.shape or (new.dtype != old.dtype and old.dtype.kind not in "fc"):
            raise Refusal(
                f"a {new.dtype}{list(new.shape)} result does not fit into "
                f"{old.dtype}{list(old.shape)}; write a = a + b in place of a += b"
            )
        self.value, self._is_written = stored_as(new, old.dtype), True
        self._writes.append(_ViewWrite(self._region, (self._origin[0], repr(self._origin[1]))))
        self._seen = len(self._writes)

    def rebind(self, view: Traced) -> None:
        """The same memory in another shape."""
        self._check_ownership()
        self.value = view

    def _check_ownership(self) -> None:
        if self.is_argument:
            raise Refusal("the step writes into its argument; write a = a + b in place of a += b")

    def expect_assignment(self, key: object) -> None:
        """In `x[key] += y`, the assignment comes after a write into the view `x[key]`."""
        if [write.origin for write in self._writes[self._seen :]] == [(self, repr(key))]:
            self._seen += 1


def _are_apart(a: Node | None, b: Node | None) -> bool:
    """Whether these are parts of one value that do not overlap, such as two gates."""
    if a is None or b is None:
        return False
    a, b = (x.inputs[0] if x.op == "reshape" else x for x in (a, b))
    if not (a.op == b.op == "slice" and (a.inputs, a.attrs["axis"]) == (b.inputs, b.attrs["axis"])):
        return False
    first, second = (
        {x.attrs["start"] + i * x.attrs["step"] for i in range(x.attrs["count"])} for x in (a, b)
    )
    return first.isdisjoint(second)
