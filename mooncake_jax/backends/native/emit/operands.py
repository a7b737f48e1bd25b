"""A task's blocks of a product's operands. Each is read where it lies, or is first *staged* in the thread's memory.

Staging computes the block like any nest, so an operand may be any formula, such as the patches of an image.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.nodes import Node, Product, Read
from ..arrays.plans import Plan, Shape
from ..code.buffers import Buffer, round_up, strides_for
from ..code.indices import Place, Position, bounds, clamped, unravelled, value_of
from ..code.instructions import Value
from ..scalars.arithmetic import convert
from .blocks import Blocking, Boxes, in_vectors, lies_across
from .lookahead import Fetcher, Lookahead
from .memory import Array, Memory, Span
from .nests import Nest, Reader, Store
from .panels import Panels
from .turns import write_turned
from .views import as_buffer

_FIRST_LEVEL = 2**15  # bytes of a matrix that stays in that cache, however it is laid out


class Term(NamedTuple):
    """A place among the terms."""

    in_block: Place
    in_whole: Place


class Operand(NamedTuple):
    """``place`` is that of a term in a row or a column of the block. It lies within ``buffer``, if there is one."""

    load: Callable[[Place], Value]
    place: Callable[[Position, Term], Place]
    buffer: Any

    def element(self, line: Position, term: Term) -> Value:
        return self.load(self.place(line, term))

    def address(self, line: Position, term: Term) -> Value:
        return self.buffer.address_of(self.place(line, term))

    def step(self, term: Term) -> Any:
        """The elements from one term to the next along the last axis."""
        following = Term(*((*place[:-1], place[-1] + 1) for place in term))
        return self.buffer.offset(self.place(0, following)) - self.buffer.offset(self.place(0, term))


def padded(shape: Shape, axis: int, multiple: int) -> Shape:
    return tuple(round_up(size, multiple) if other == axis % len(shape) else size for other, size in enumerate(shape))


class Local:
    """A block in the thread's memory. Its axes come in ``groups``, each of which is one axis of ``flat``."""

    def __init__(self, memory: Memory, dtype: Any, groups: Sequence[Shape], sizes: Sequence[int]) -> None:
        # An odd number of cache lines, or the rows would compete for the same few places in the cache.
        row = (-(-sizes[-1] * dtype.itemsize // 64) | 1) * 64 // dtype.itemsize
        self.flat, self.span = memory.allocate(Plan((*sizes[:-1], row), ()), dtype)
        each = zip(groups, self.flat.strides)
        self._strides = [step * stride for box, stride in each for step in strides_for(box, range(len(box)))]

    def as_part(
        self, shape: Shape, room: Shape, corner: Sequence[Position], axes: Sequence[int], row: Position = 0
    ) -> Buffer:
        """As if it were a whole array, of which only the box at ``corner`` may be touched. ``axes`` are the groups'.

        The box starts at this ``row`` of ``flat``.
        """
        found = dict(zip(axes, self._strides, strict=True))
        strides = tuple(found.get(axis, 0) for axis in range(len(shape)))
        start = (row * self.flat.strides[0] - sum(map(operator.mul, corner, strides))) * self.flat.dtype.itemsize
        return self.flat.written(shape=shape, room=room, strides=strides, start=start, scratch=None, is_part=True)


class Operands:
    """Those of one product, for a task at ``batch`` whose box of columns starts at the registers ``vectors``."""

    def __init__(
        self,
        memory: Memory,
        node: Product,
        blocking: Blocking,
        terms: Boxes,
        arrays: Mapping[Node, Array],
        batch: Sequence[Position],
        vectors: Sequence[Position],
    ) -> None:
        self._memory, self._code, self._node, self._arrays = memory, memory.code, node, arrays
        self._blocking, self._terms, self._batch, self._vectors = blocking, terms, batch, vectors
        self.columns = [*vectors[:-1], vectors[-1] * blocking.lanes]
        self.spans: list[Span] = []

    def local(self, groups: Sequence[Shape], sizes: Sequence[int]) -> Local:
        self.spans.append((local := Local(self._memory, self._node.dtype, groups, sizes)).span)
        return local

    def _reader(self) -> Read:
        return Reader(self._code, self._arrays)

    def _as_buffer(self, operand: Node) -> Buffer | None:
        return as_buffer(operand, self._arrays, self._reader()) if operand.dtype == self._node.dtype else None

    def _is_small(self, operand: Node) -> bool:
        return operand.size * operand.dtype.itemsize <= _FIRST_LEVEL * math.prod(self._blocking.batch)

    def lookahead(self, side: int, corner: Sequence[Position]) -> list[Lookahead]:
        """For a block of the left operand (0) or the right (1). ``corner`` has the axes after the batch."""
        blocking, operand = self._blocking, self._node.sources[side]
        box = (*self._terms.box, *blocking.column_box) if side else (*blocking.rows.box, *self._terms.box)
        if (lane := operand.plan.lane) is None:
            return []
        fetch = lambda place: Fetcher(self._code, self._arrays)(operand, place)
        place, box = (*self._batch, *corner), (*blocking.items.box, *box)
        return [Lookahead(self._code, place, box, lane, operand.dtype.itemsize, fetch)]

    def right(self, terms: Sequence[Position]) -> Operand:
        right = self._node.sources[1]
        if len(self.columns) > 1 or right.plan.lane != len(right.shape) - 1 or not self._suits_tiles(right):
            return self._staged_right(right, terms)
        read, dtype = self._reader(), self._node.dtype
        return Operand(
            lambda place: convert(read(right, place), dtype),
            lambda column, at: (*self._batch, *at.in_whole, self.columns[0] + column),
            self._as_buffer(right) if self._is_in_whole_tiles(right) and self._is_plain(right) else None,
        )

    def _is_in_whole_tiles(self, right: Node) -> bool:
        return right.shape[-1] % (self._blocking.lanes * self._blocking.tile[1]) == 0

    def _is_plain(self, right: Node) -> bool:
        return (found := self._as_buffer(right)) is not None and found.lane == len(right.shape) - 1

    def _suits_tiles(self, right: Node) -> bool:
        """Whether it is packed already, or so small or so seldom read that staging would not pay."""
        blocking, source = self._blocking, right
        while source.axes is not None and source not in self._arrays:
            source = source.sources[0]
        is_seldom_read = blocking.rounds * blocking.rows.size <= 4 * blocking.tile[0]
        is_cached = self._is_in_whole_tiles(right) and self._is_small(right)
        is_packed = isinstance(self._arrays.get(source), Panels)
        return is_packed or (self._is_plain(right) and (is_seldom_read or is_cached))

    def _staged_right(self, right: Node, terms: Sequence[Position]) -> Operand:
        code, blocking, lanes, first = self._code, self._blocking, self._blocking.lanes, len(self._batch)
        last, old = len(right.shape) - 1, first + len(terms) - 1
        is_turned = right.plan.lane == old
        box = padded(self._terms.box, -1, lanes if is_turned else 1)
        local = self.local([*zip(box), blocking.column_box], [*box, blocking.column_room * lanes])
        room = padded((*right.shape[:-1], blocking.columns.shape[-1] * lanes), old, lanes if is_turned else 1)
        buffer = local.as_part(right.shape, room, [*self._batch, *terms, *self.columns], range(first, last + 1))
        ranges = [*blocking.items.ranges(code, self._batch), *self._terms.ranges(code, terms)]
        ranges += blocking.columns.ranges(code, self._vectors)
        element = lambda read, place: convert(read(right, place), buffer.dtype)
        if is_turned:
            ranges[old] = in_vectors(ranges[old], lanes)
            write_turned(buffer, functools.partial(element, self._reader()), old, last, lanes, ranges)
        else:
            plan = Plan(room, tuple(range(last + 1)), last, lanes)  # the ranges reach into its padding
            Nest(code, plan, [Store(plan, element, buffer)], self._reader).emit(ranges)
        load = functools.partial(local.flat.load, is_changing=True)
        return Operand(load, lambda column, at: (*at.in_block, column), local.flat)

    def left(self, rows: Sequence[Position], terms: Sequence[Position]) -> Operand:
        code, left, shape, first = self._code, self._node.sources[0], self._blocking.rows.shape, len(self._batch)
        is_across = lies_across(self._node) and self._blocking.rows.box[-1] >= 8
        if (plain := self._as_buffer(left)) is None or (is_across and not self._is_small(left)):
            return self._staged_left(left, [*self._batch, *rows, *terms], is_across)
        flat, last = plain.merged(first, first + len(rows)), math.prod(shape) - 1
        start = sum(map(operator.mul, rows, strides_for(shape, range(len(shape)))))

        def in_place(row: Position, at: Term) -> Place:
            row = start + row if bounds(start + row)[1] <= last else clamped(code, value_of(code, start + row), last)
            return *self._batch, *(unravelled(code, row, shape) if flat is None else [row]), *at.in_whole

        return Operand((flat or plain).load, in_place, flat or plain)

    def _staged_left(self, left: Node, corner: Sequence[Position], is_across: bool) -> Operand:
        """Each row's terms come to lie side by side. If its vectors run across the rows, it is turned on the way."""
        code, blocking, first = self._code, self._blocking, len(self._batch)
        shape = (*blocking.items.box, *blocking.rows.box, *self._terms.box)
        last = len(shape) - 1
        lane = last - len(self._terms.box) if is_across else last
        lanes = code.register_lanes(self._node.dtype, 1 << (left.shape[lane] - 1).bit_length())
        if not is_across and shape[last] % code.lanes == 0:
            lanes = code.lanes  # several registers at a time hide the latency of a formula
        box = padded(self._terms.box, -1, lanes)
        # The last vector across a run of rows spills into the next run, which is written later, or past them all.
        local = self.local([blocking.rows.box, *zip(box)], [blocking.row_room + lanes * is_across, *box])
        room = padded(padded(shape, lane, lanes), last, lanes)
        buffer = local.as_part(shape, room, [0] * len(shape), range(first, len(shape)))
        extents = enumerate(Boxes(left.shape, shape).extents(code, corner))
        ranges = [(0, (n + (lanes - 1)) / lanes if axis in (lane, last) else n) for axis, n in extents]
        element = lambda read, place: convert(read(left, tuple(map(operator.add, corner, place))), buffer.dtype)
        if is_across:
            write_turned(buffer, functools.partial(element, self._reader()), lane, last, lanes, ranges)
        else:
            loops = (*(axis for axis in range(last) if shape[axis] > 1), last)
            plan = Plan(shape, loops, last, lanes)
            Nest(code, plan, [Store(plan, element, buffer)], self._reader).emit([ranges[axis] for axis in loops])
        staged = local.flat.written()
        return Operand(staged.load, lambda row, at: (row, *at.in_block), staged)
