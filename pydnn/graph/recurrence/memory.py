"""Where a schedule's parameters lie in one call: in the caller's tensors, or in scratch."""

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pydnn.codegen.dsl import F32_FORMAT, I32, NOWHERE, U8, Address, Format, Type
from pydnn.codegen.gemm import PANEL, InPlace, Panels, Product, Source, takes_riders
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Planning, Tensor, dense_strides, row_pitch
from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import Unimplemented
from pydnn.core.sizes import Dim, symbol
from pydnn.graph.node import BOOL, Node
from pydnn.graph.operators.elementwise import element_of
from pydnn.graph.recurrence.equations import base_of, has_rows, name_of, seen_with
from pydnn.graph.recurrence.rows import Rows, View
from pydnn.graph.recurrence.schedule import Schedule
from pydnn.graph.recurrence.sharing import sharing_of
from pydnn.graph.recurrence.stages import Buffer
from pydnn.graph.recurrence.weights import (
    Block,
    Matrices,
    Packing,
    PanelLayout,
    matrices_in,
    packed_uses,
)

Allocate: TypeAlias = Callable[[Hashable, int], Address]
"""Scratch of some bytes. The same key and size give the same place again."""
Moment: TypeAlias = Literal["first", "step", "last"]
"""In the order of the forward pass."""

_ROW_STRIDE = symbol("pitch")
_PACKED_CONSTANTS = weakref.WeakValueDictionary[tuple[str, PanelLayout], Array]()


class Scan(NamedTuple):
    """A schedule with its tensors, by the names of its parameters.

    Those that belong to rows are [T, N, …], or [N, …] if they are the same at all steps. Floats may
    be stored in any type. A weight may be packed in its `PanelLayout`, or be a constant node.
    """

    schedule: Schedule
    tensors: Mapping[str, Tensor | Node]
    reverse: bool = False
    by_step: Collection[str] = ()
    """The tensors whose first axis counts steps as they are taken, rather than time."""
    adds_to: Collection[str] = ()
    """The results that are added to what is there."""
    packed: Collection[str] = ()
    """In a ragged batch whose longest rows come first, the tensors [total, …] that hold one step's
    rows after another's, without padding."""
    starts: Address = NOWHERE
    """For those, each step's first row, as i64."""
    overwrites_sums: bool = False
    """Whether the gradients of weights are written, rather than added to. They must be dense, and
    a matrix's products must each have a part of it to themselves."""
    reads_in_place: bool = False
    """Whether a short call may leave plain weights unpacked, which rounds differently."""


class Place(NamedTuple):
    """Where a view of a parameter lies."""

    view: View | Address
    rows: Literal["none", "own", "callers", "packed"]
    storage: Format | Type
    offset: Dim
    strides: tuple[Dim, ...]
    """In bytes, of the axes after the rows."""
    is_padded: bool = False
    is_far: bool = False

    @property
    def address(self) -> Address:
        """Of the first element, at the first row and step."""
        return (self.view.address if isinstance(self.view, View) else self.view).plus(self.offset)


def storage_of(tensor: Tensor | Node) -> Format | Type:
    if tensor.dtype == BOOL:
        return U8
    dtype = DataType.of("dtype", tensor.dtype)
    return Format.of(dtype) if dtype.is_float or dtype.size == 1 else element_of(tensor.dtype)


def viewed(x: Node, whole: Place) -> Place:
    """The place of a view, from that of its base."""
    base = base_of(x)
    strides = (_ROW_STRIDE, *whole.strides) if has_rows(base) else whole.strides
    if not (seen := seen_with(x, strides)):
        raise Unimplemented(f"{name_of(base)}: expected dense strides, got {whole.strides}")
    is_padded = whole.is_padded and x is base
    return whole._replace(offset=seen[1], strides=seen[2][has_rows(x) :], is_padded=is_padded)


class Weights:
    """What all rows of a scan share."""

    def __init__(
        self, scan: Scan, planning: Planning, isa: Isa, allocate: Allocate, rows: int
    ) -> None:
        """A call has about so many rows, in all its steps."""
        self._scan, self._planning, self._isa, self._allocate = scan, planning, isa, allocate
        self.packings = list[Packing]()
        """What a call has to pack before it begins."""
        uses = dict.fromkeys(map(matrices_in, scan.schedule.products))
        self.in_place = {use: way for use in uses if (way := self._in_place(use, rows))}
        others = (use for use in uses if use not in self.in_place)
        self.panels = {use: self._packed(use, index) for index, use in enumerate(others)}

    def product(self, use: Matrices, offsets: Address, rider: Address) -> Product:
        if way := self.in_place.get(use):
            return way.product(self._planning.constant(way.table()), offsets)
        panels, at = self.panels[use]
        is_host = panels.segments == 1 and takes_riders(panels.precision)
        return panels.product(at, offsets)._replace(rider=rider if is_host else NOWHERE)

    def tensor(self, x: Node) -> Tensor:
        given = x if x.op == "constant" else self._scan.tensors.get(name_of(x))
        if isinstance(given, Tensor):
            return given
        strides = dense_strides(x.shape, x.dtype.itemsize)
        if isinstance(given, Node):
            address = self._planning.resident(given.attrs["value"].array)
        elif x in self._scan.schedule.buffers:
            address = self._allocate(x, int(x.size) * x.dtype.itemsize)
        else:
            raise KeyError(f"the scan has no tensor {name_of(x)}")
        return Tensor(address, strides, x.shape, x.dtype)

    def column_sums(self, matrix: Node) -> tuple[Place, tuple[int, int]]:
        """With the matrix's gate, and the number of gates."""
        use = next(use for use in self.panels if (matrix,) in use)
        panels, at = self.panels[use]
        place = Place(at.plus(panels.column_sums), "none", I32, 0, (I32.size,))
        return place, (use.index((matrix,)), len(use))

    def _in_place(self, use: Matrices, rows: int) -> InPlace | None:
        base = base_of(use[0][0])
        given = self._scan.tensors.get(base.attrs.get("name", ""))
        is_plain = isinstance(given, Tensor) and not given.is_packed and given.dtype == np.float32
        if not (self._scan.reads_in_place and is_plain):
            return None
        tensor = self.tensor(base)
        if not (block := Block.of(use, self._scan.schedule.numerics.of(base), tensor.strides)):
            return None
        places = zip(block.starts, block.strides, strict=True)
        sources = [Source(tensor.address.plus(start), *strides) for start, strides in places]
        way = InPlace(block.panels(self._isa), sources)
        return way if way.is_possible and way.is_faster(rows) else None

    def _packed(self, use: Matrices, index: int) -> tuple[Panels, Address]:
        schedule, base = self._scan.schedule, base_of(use[0][0])
        given = base if base.op == "constant" else self._scan.tensors.get(name_of(base))
        dtype = DataType.of("dtype", (base if given is None else given).dtype)
        if isinstance(given, Node) or (given is not None and given.is_packed):
            layout = PanelLayout.of(schedule, base, dtype, self._isa.geometry)
            if layout is not None:
                at = given.address if isinstance(given, Tensor) else self._resident(given, layout)
                number = list(packed_uses(schedule, base)).index(use)
                return layout.blocks[number].panels(self._isa), at.plus(layout.starts()[number])
        tensor = self.tensor(base)
        if not (block := Block.of(use, schedule.numerics.of(base), tensor.strides)):
            raise Unimplemented(f"{name_of(base)}: expected dense strides, got {tensor.strides}")
        panels = block.panels(self._isa)
        self.packings.append(
            Packing(block, tensor.address, dtype, self._allocate(index, panels.size))
        )
        return panels, self.packings[-1].to

    def _resident(self, constant: Node, layout: PanelLayout) -> Address:
        """All plans share one packed copy."""
        if (data := _PACKED_CONSTANTS.get(key := (constant.digest, layout))) is None:
            data = _PACKED_CONSTANTS[key] = layout.pack(constant.attrs["value"].array)
        return self._planning.resident(data)


class Room(NamedTuple):
    """What a team's buffers must hold."""

    rows: int
    chunk: int
    """Steps."""
    chunks_ahead: int


class Memory:
    """A scan's places for one group of rows, which begins at the batch's row `first`."""

    def __init__(
        self,
        scan: Scan,
        weights: Weights,
        isa: Isa,
        allocate: Allocate,
        room: Room,
        rows: Rows,
        first: Dim,
    ) -> None:
        self.scan, self.weights, self.isa, self.allocate = scan, weights, isa, allocate
        self.room, self.rows, self._first = room, rows, first
        self._sharing = sharing_of(scan.schedule)
        self.instead = dict[Node, Place]()
        """Buffers whose copy is spared, and gradients that a team keeps for itself."""
        self.unwritten: Collection[Node] = ()
        """The gradients that hold anything, and that products are to overwrite."""

    def place(self, x: Node, part: int = 0, moment: Moment = "step") -> Place:
        base = base_of(x)
        if base in self.instead:
            return viewed(x, self.instead[base])
        buffer = self.scan.schedule.buffers.get(base)
        if buffer is None and has_rows(base):
            return viewed(x, self._callers(base))
        if buffer is not None and has_rows(base):
            return viewed(x, self._own(base, buffer, part, moment))
        tensor = self.weights.tensor(base)
        if buffer is not None and buffer.lifetime == "total":
            tensor = tensor._replace(address=self.allocate(base, int(base.size) * 4))
        return viewed(x, Place(tensor.address, "none", storage_of(tensor), 0, tensor.strides))

    def _callers(self, x: Node) -> Place:
        tensor, rows = self.weights.tensor(x), self.rows
        stride, pitch, *strides = (0, *tensor.strides)[-x.ndim - 1 :]
        address = tensor.address
        length_stride: Dim = 0
        is_reversed = self.scan.reverse and name_of(x) not in self.scan.by_step
        if name_of(x) in self.scan.packed:
            view = View(address, 0, -1 if is_reversed else 1, -1, pitch, int(is_reversed))
            view = view._replace(starts=self.scan.starts)
            return Place(view, "packed", storage_of(tensor), 0, tuple(strides), is_far=True)
        if is_reversed:
            address = address.plus(-stride if rows.is_ragged else (rows.steps - 1) * stride)
            stride, length_stride = -stride, stride
        if rows.is_ragged:
            view = View(address, 0, stride, -1, pitch, length_stride)
        else:
            view = View(address.plus(self._first * pitch), pitch, stride)
        return Place(view, "callers", storage_of(tensor), 0, tuple(strides), is_far=True)

    def _own(self, x: Node, buffer: Buffer, part: int, moment: Moment) -> Place:
        schedule, lanes, (rows, chunk, chunks_ahead) = self.scan.schedule, self.isa.lanes, self.room
        storage = buffer.operand or (F32_FORMAT if x.dtype.kind == "f" else storage_of(x))
        if buffer.gates:
            storage = schedule.numerics.precision.sums
        width = round_up(math.prod(map(int, x.shape[1:])), lanes)
        width = round_up(width + lanes, PANEL * lanes) if buffer.gates else width
        pitch, state = row_pitch(width * storage.size), schedule.olds.get(x, x)
        is_private = state in self._sharing.private
        key, kind = (state, part * is_private), "own"
        if buffer.lifetime in ("ahead", "chunk"):
            steps = chunk * (chunks_ahead if buffer.lifetime == "ahead" else 1)
            view = View(
                self.allocate(key, round_up(steps * rows, lanes) * pitch), pitch, mask=steps - 1
            )
            view = view._replace(stride=0 if self.rows.is_ragged else self.rows.size * pitch)
            view = view._replace(packed_pitch=pitch)
        elif state not in self._sharing.alternating:
            view = View(self.allocate(key, rows * pitch), pitch)
        else:
            slot, view = rows * pitch, View(self.allocate(key, 2 * rows * pitch), pitch, mask=1)
            if moment == "step":
                is_later = (x is not state) != schedule.is_backward
                view = view.plus(slot * is_later)._replace(stride=-slot if is_later else slot)
            elif moment == "last" and self.rows.is_ragged:
                view, kind = view._replace(length_stride=slot), "callers"
            elif moment == "last":
                view = view.plus(self.rows.steps % 2 * slot)
        strides = dense_strides(x.shape[1:], storage.size)
        return Place(view, kind, storage, 0, strides, x.ndim == 2, not is_private)  # type: ignore[arg-type]
