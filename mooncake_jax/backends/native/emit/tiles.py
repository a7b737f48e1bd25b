"""Products of matrices: one register tile, and the loops round it.

A block of each operand is read where it lies, or is first *staged*: computed into memory of the thread's own. So an
operand may be any formula, such as the patches of an image. The block of the result stays in that memory too, for the
nest that follows, which is its epilogue.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..arrays.nodes import Node, Product
from ..arrays.plans import Plan, Shape
from ..code.buffers import Buffer, round_up, strides_for
from ..code.indices import Place, Position, bounds, clamped, position, unravelled, value_of
from ..code.instructions import Value
from ..scalars.arithmetic import convert
from .blocks import Blocking, Boxes
from .memory import Array, Memory
from .nests import Nest, Reader, Store
from .panels import Panels
from .turns import Range, write_turned
from .views import as_buffer

# (the blocks of the products, the range of each axis, the task's place in the grid)
Epilogue = Callable[[Mapping[Node, Array], Sequence[Range], Sequence[Position]], None]


def emit_products(
    memory: Memory, products: Sequence[Product], blocking: Blocking, arrays: Mapping[Node, Array], epilogue: Epilogue
) -> None:
    code, rounds = memory.code, blocking.rounds
    with memory.tasks(math.prod(blocking.grid), blocking.work) as number:
        task = item, group, column_box = unravelled(code, number, blocking.grid)
        batch, columns = unravelled(code, item, blocking.batch), blocking.columns.corner(code, column_box)
        blocks = [
            _Block(memory, each, blocking, terms, arrays, batch, columns)
            for each, terms in zip(products, blocking.terms)
        ]
        stop = code.apply("min", value_of(code, group * rounds + rounds), blocking.rows.count)
        with code.loop(value_of(code, group * rounds), stop, (0, blocking.rows.count - 1)) as row_box:
            rows = blocking.rows.corner(code, position(row_box))
            results = {each: block.multiplied(rows) for each, block in zip(products, blocks)}
            ranges = [*_ranges(code, _single(blocking.batch), batch), *_ranges(code, blocking.rows, rows)]
            *outer, last = _ranges(code, blocking.columns, columns)
            epilogue(results, [*ranges, *outer, _in_vectors(last, blocking.span)], task)
        memory.release([span for block in blocks for span in block.spans])


def _single(shape: Shape) -> Boxes:
    return Boxes(shape, (1,) * len(shape))


def _extents(code: Any, boxes: Boxes, corner: Sequence[Position]) -> list[Value]:
    each = zip(boxes.shape, boxes.box, corner)
    return [
        code.apply("min", value_of(code, size - at), part) if size % part else value_of(code, part)
        for size, part, at in each
    ]


def _ranges(code: Any, boxes: Boxes, corner: Sequence[Position]) -> list[Range]:
    return [
        (value_of(code, at), value_of(code, at) + extent) for at, extent in zip(corner, _extents(code, boxes, corner))
    ]


def _in_vectors(span: Range, lanes: int) -> Range:
    return span[0] / lanes, (span[1] + (lanes - 1)) / lanes


class _Local:
    """A block in the thread's memory. Its axes are ``groups`` of boxes, and each group can be seen as one axis.

    The last axis of the last group is innermost.
    """

    def __init__(self, memory: Memory, dtype: Any, groups: Sequence[Shape], sizes: Sequence[int]) -> None:
        # Rows that lie a power of two apart would compete for the same few places in the cache.
        row = (-(-sizes[-1] * dtype.itemsize // 64) | 1) * 64 // dtype.itemsize
        self.flat, self.span = memory.allocate(Plan((*sizes[:-1], row), ()), dtype)
        each = zip(groups, self.flat.strides)
        self._strides = [[step * stride for step in strides_for(box, range(len(box)))] for box, stride in each]

    def as_part(self, shape: Shape, room: Shape, corner: Sequence[Position], axes: Sequence[Sequence[int]]) -> Buffer:
        """As if it were a whole array, of which only the box at ``corner`` may be touched. ``axes`` are each group's."""
        found = dict(zip(itertools.chain(*axes), itertools.chain(*self._strides)))
        strides = tuple(found.get(axis, 0) for axis in range(len(shape)))
        start = self.flat.start - sum(at * stride for at, stride in zip(corner, strides)) * self.flat.dtype.itemsize
        return self.flat.written(shape=shape, room=room, strides=strides, start=start, scratch=None)


def _padded(shape: Shape, axis: int, multiple: int) -> Shape:
    return tuple(round_up(size, multiple) if other == axis % len(shape) else size for other, size in enumerate(shape))


class _Block:
    """One product's part in a task."""

    def __init__(
        self,
        memory: Memory,
        node: Product,
        blocking: Blocking,
        terms: Boxes,
        arrays: Mapping[Node, Array],
        batch: Sequence[Position],
        columns: Sequence[Position],
    ) -> None:
        self._memory, self._code, self._node, self._arrays = memory, memory.code, node, arrays
        self._blocking, self._terms, self._batch, self._vectors = blocking, terms, batch, columns
        lanes, (height, width) = blocking.lanes, blocking.tile
        self._columns = [*columns[:-1], columns[-1] * lanes]
        self._column_box = (*blocking.columns.box[:-1], blocking.columns.box[-1] * lanes)
        self._row_room, self._column_room = round_up(blocking.rows.size, height), round_up(blocking.columns.size, width)
        self.spans: list[Any] = []
        self._result = self._local(
            [blocking.rows.box, self._column_box], [self._row_room, round_up(self._column_room, blocking.span) * lanes]
        )
        self._right = self._right_operand([0] * len(terms.shape)) if terms.count == 1 else None

    def _local(self, groups: Sequence[Shape], sizes: Sequence[int]) -> _Local:
        local = _Local(self._memory, self._node.dtype, groups, sizes)
        self.spans.append(local.span)
        return local

    def _element(self, operand: Node) -> Callable[[Place], Value]:
        read = Reader(self._code, self._arrays)
        return lambda place: convert(read(operand, place), self._node.dtype)

    def _as_buffer(self, operand: Node) -> Buffer | None:
        is_right_type = operand.dtype == self._node.dtype
        return as_buffer(operand, self._arrays, Reader(self._code, self._arrays)) if is_right_type else None

    def _stage(self, operand: Node, buffer: Buffer, lane: int, lanes: int, ranges: Sequence[Range]) -> None:
        loops = (*(axis for axis in range(len(ranges)) if axis != lane), lane)
        plan = Plan(operand.shape, loops, lane, lanes)
        sink = Store(plan, lambda read, place: convert(read(operand, place), buffer.dtype), buffer)
        Nest(self._code, plan, [sink], lambda: Reader(self._code, self._arrays)).emit([ranges[axis] for axis in loops])

    def _right_operand(self, terms: Sequence[Position]) -> Callable[[Place, Position], Value]:
        """From a place among the block's terms and a column in it."""
        code, blocking, right, lanes = self._code, self._blocking, self._node.sources[1], self._blocking.lanes
        first, last, lane = len(self._batch), len(right.shape) - 1, right.plan.lane
        is_reused = blocking.rounds * blocking.rows.size > 4 * blocking.tile[0]
        is_compact = (
            right.size * right.dtype.itemsize <= 2**15 * math.prod(blocking.batch) and right.shape[-1] % lanes == 0
        )
        plain = self._as_buffer(right)
        if plain is not None and len(self._columns) == 1 and plain.lane == last and (not is_reused or is_compact):
            return lambda at, column: plain.load((*self._batch, *map(sum, zip(terms, at)), self._columns[0] + column))
        source = right
        while source.axes is not None and source not in self._arrays:
            source = source.sources[0]
        if isinstance(self._arrays.get(source), Panels) and lane == last and len(self._columns) == 1:
            element = self._element(right)
            return lambda at, column: element((*self._batch, *map(sum, zip(terms, at)), self._columns[0] + column))
        old = first + len(terms) - 1
        box = _padded(self._terms.box, -1, lanes if lane == old else 1)
        local = self._local([*((size,) for size in box), self._column_box], [*box, self._column_room * lanes])
        axes = [*([axis] for axis in range(first, old + 1)), range(old + 1, last + 1)]
        room = _padded((*right.shape[:-1], blocking.columns.shape[-1] * lanes), old, lanes if lane == old else 1)
        buffer = local.as_part(right.shape, room, [*self._batch, *terms, *self._columns], axes)
        ranges = [*_ranges(code, _single(blocking.batch), self._batch), *_ranges(code, self._terms, terms)]
        ranges += _ranges(code, blocking.columns, self._vectors)
        if lane == old:
            ranges[old] = _in_vectors(ranges[old], lanes)
            write_turned(buffer, self._element(right), old, last, lanes, ranges)
        else:
            self._stage(right, buffer, last, lanes, ranges)
        staged = local.flat.written()
        return lambda at, column: staged.load((*at, column))

    def _left_operand(self, rows: Sequence[Position], terms: Sequence[Position]) -> Callable[[Position, Place], Value]:
        """From a row in the block and a place among its terms."""
        code, blocking, left, lanes = self._code, self._blocking, self._node.sources[0], self._blocking.lanes
        first, lane = len(self._batch) + len(rows), left.plan.lane
        is_across = lane == first - 1 and blocking.rows.box[-1] >= 8  # its vectors run along the rows
        is_small = left.size * left.dtype.itemsize <= 2**15 * math.prod(blocking.batch)
        plain, shape = self._as_buffer(left), blocking.rows.shape
        if plain is not None and (is_small or not is_across):
            flat = plain.merged(len(self._batch), first)
            start = sum(map(operator.mul, rows, strides_for(shape, range(len(shape)))))

            def in_place(row: Position, at: Place) -> Value:
                row, last = start + row, math.prod(shape) - 1
                row = row if bounds(row)[1] <= last else clamped(code, value_of(code, row), last)
                place = unravelled(code, row, shape) if flat is None else [row]
                return (flat or plain).load((*self._batch, *place, *map(sum, zip(terms, at))))

            return in_place
        lane = first - 1 if is_across else len(left.shape) - 1
        row_group, term_axes = range(len(self._batch), first), [[axis] for axis in range(first, len(left.shape))]
        # Its vectors start where the box does, which need not be at a multiple of their length.
        lanes = code.register_lanes(self._node.dtype, 1 << (left.shape[lane] - 1).bit_length())
        box = self._terms.box if is_across else _padded(self._terms.box, -1, lanes)
        groups: list[Any] = [*((size,) for size in box)]
        if is_across:
            # The last vector of one run of rows spills into the next, which is written later, or into spare room.
            local = self._local([*groups, blocking.rows.box], [*box, self._row_room + lanes])
            axes = [*term_axes, row_group]
        else:
            local = self._local([blocking.rows.box, *groups], [self._row_room, *box])
            axes = [row_group, *term_axes]
        self._stage_box(left, local, axes, [*self._batch, *rows, *terms], lane, lanes)
        staged = local.flat.written()
        return lambda row, at: staged.load((*at, row) if is_across else (row, *at))

    def _stage_box(
        self, left: Node, local: _Local, axes: Any, corner: Sequence[Position], lane: int, lanes: int
    ) -> None:
        code, blocking, first = self._code, self._blocking, len(self._batch)
        shape = (*[1] * first, *blocking.rows.box, *self._terms.box)
        buffer = local.as_part(shape, _padded(shape, lane, lanes), [0] * len(shape), axes)
        loops = (*(axis for axis in range(len(shape)) if axis != lane and shape[axis] > 1), lane)
        whole = Boxes(left.shape, shape)
        extents = _extents(code, whole, corner)
        ranges = [(0, (extents[axis] + (lanes - 1)) / lanes if axis == lane else extents[axis]) for axis in loops]
        plan = Plan(shape, loops, lane, lanes)
        element = lambda read, place: convert(read(left, tuple(map(sum, zip(corner, place)))), buffer.dtype)
        Nest(code, plan, [Store(plan, element, buffer)], lambda: Reader(code, self._arrays)).emit(ranges)

    def multiplied(self, rows: Sequence[Position]) -> Buffer:
        code, blocking, node = self._code, self._blocking, self._node
        with code.loop(0, self._terms.count) as number:
            terms = self._terms.corner(code, position(number))
            right, left = self._right or self._right_operand(terms), self._left_operand(rows, terms)
            counts = [
                math.prod(_extents(code, *each)) for each in ((blocking.rows, rows), (blocking.columns, self._vectors))
            ]
            tiles = [(count + (side - 1)) / side for count, side in zip(counts, blocking.tile)]
            most = self._row_room // blocking.tile[0], self._column_room // blocking.tile[1]
            # A panel of the right operand stays in the first-level cache while the rows pass it.
            with code.loop(0, tiles[1], (0, most[1] - 1)) as across, code.loop(0, tiles[0], (0, most[0] - 1)) as down:
                is_first = number.eq(0) if self._terms.count > 1 else None
                self._tile(position(down), position(across), left, right, _extents(code, self._terms, terms), is_first)
        first = len(self._batch)
        axes = [range(first, first + len(rows)), range(first + len(rows), len(node.shape))]
        room = _padded(node.shape, -1, blocking.lanes * blocking.span)
        return self._result.as_part(node.shape, room, [*self._batch, *rows, *self._columns], axes)

    def _tile(
        self, down: Position, across: Position, left: Any, right: Any, depths: Any, is_first: Value | None
    ) -> None:
        code, (height, width), lanes = self._code, self._blocking.tile, self._blocking.lanes
        rows = [down * height + row for row in range(height)]
        columns = [(across * width + vector) * lanes + position(code.lane(lanes)) for vector in range(width)]
        zero, result = code.constant(0, self._node.dtype), self._result.flat
        totals = {place: code.variable(zero, lanes) for place in itertools.product(rows, columns)}
        with contextlib.ExitStack() as loops:
            size, box = self._terms.shape[-1], self._terms.box[-1]
            written = size if size == box <= 4 else math.gcd(size, box, 2)  # terms in one step of the loop
            ends = [*zip(depths[:-1], self._terms.box), (depths[-1] / written, box // written)]
            *outer, last = (position(loops.enter_context(code.loop(0, end, (0, most - 1)))) for end, most in ends)
            for at in [(*outer, last * written + k) for k in range(written)]:
                vectors = [right(at, column) for column in columns]
                for row in rows:
                    factor = left(row, at)
                    for column, vector in zip(columns, vectors):
                        code.set(totals[row, column], code.fma(factor, vector, code.get(totals[row, column])))
        for place, total in totals.items():
            value = code.get(total)
            result.store(place, value if is_first is None else value + is_first.where(0, result.load(place, True)))
