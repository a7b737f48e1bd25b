"""How a product is cut up: into tasks for threads, blocks that fit a core's cache, and tiles that fit its registers."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from .... import tuning
from ..arrays.nodes import Product
from ..arrays.plans import Shape
from ..code.buffers import round_up
from ..code.builder import Code
from ..code.indices import Position, unravelled, value_of
from ..code.instructions import Value

Range = tuple[Any, Any]  # where a loop starts and stops


@dataclasses.dataclass(frozen=True)
class Boxes:
    """Some axes, cut into boxes that are numbered in row-major order. The last along an axis may be short."""

    shape: Shape
    box: Shape

    @staticmethod
    def of(shape: Shape, most: int, multiple: int = 1) -> Boxes:
        """Of about ``most`` elements. They hold the last axes whole, and a ``multiple`` along the one that is cut."""
        box, inner = [1] * len(shape), 1
        for axis in reversed(range(len(shape))):
            step = multiple // math.gcd(multiple, inner)
            pieces = max(1, round(shape[axis] * inner / most + 0.25))
            box[axis] = min(shape[axis], round_up(-(-shape[axis] // pieces), step if inner == 1 else 1))
            if box[axis] < shape[axis]:
                break
            inner *= shape[axis]
        return Boxes(shape, tuple(box))

    @property
    def grid(self) -> Shape:
        return tuple(-(-size // part) for size, part in zip(self.shape, self.box))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def size(self) -> int:
        return math.prod(self.box)

    def corner(self, code: Code, number: Position) -> list[Position]:
        return [at * part for at, part in zip(unravelled(code, number, self.grid), self.box)]

    def extents(self, code: Code, corner: Sequence[Position]) -> list[Value]:
        each = zip(self.shape, self.box, corner)
        return [
            code.apply("min", value_of(code, size - at), part) if size % part else value_of(code, part)
            for size, part, at in each
        ]

    def ranges(self, code: Code, corner: Sequence[Position]) -> list[Range]:
        return [(value_of(code, at), value_of(code, at) + n) for at, n in zip(corner, self.extents(code, corner))]


def in_vectors(span: Range, lanes: int) -> Range:
    return span[0] / lanes, (span[1] + (lanes - 1)) / lanes


def _tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The rows and vectors of a tile. It should waste little, hide an addition's latency, and load little."""

    def time(tile: tuple[int, int]) -> float:
        height, width = tile
        return -(-rows // height) * -(-vectors // width) * (max(height * width, 8) + 0.45 * (height + 1.5 * width))

    tiles = itertools.product(range(1, min(rows, 12) + 1), range(1, min(vectors, 8) + 1))
    return min((tile for tile in tiles if (tile[0] + 1) * tile[1] + 2 <= registers), key=time)


@dataclasses.dataclass(frozen=True)
class Blocking:
    """For products of one shape that are computed side by side. The last axis of ``columns`` counts registers.

    A task has one place in the batch, one box of columns, and up to ``rounds`` boxes of rows.
    """

    lanes: int  # of a register
    span: int  # the registers in one vector of the epilogue
    tile: tuple[int, int]
    batch: Shape
    rows: Boxes
    columns: Boxes
    terms: Sequence[Boxes]  # for each product
    rounds: int

    @staticmethod
    def of(products: Sequence[Product], code: Code) -> Blocking:
        first = products[0]
        lanes, (batch, rows, columns) = code.register_lanes(first.dtype, first.plan.lanes(code.lanes)), first.groups
        span, vector = first.plan.lanes(code.lanes) // lanes, lanes * first.dtype.itemsize
        columns = (*columns[:-1], round_up(-(-columns[-1] // lanes), span if len(columns) > 1 else 1))
        height, width = _tile(math.prod(rows), math.prod(columns), 32 if code.vector_bits == 512 else 16)
        depth = sum(math.prod(each.terms) for each in products)
        # A block of the right operand stays in the cache, and is copied only once if it can have all the terms.
        room = tuning.NATIVE_BLOCK_BYTES * code.vector_bits // 256 // vector
        is_whole = depth * min(math.prod(columns), 12) <= room
        most_terms = depth if is_whole else max(lanes, min(192 * code.vector_bits // 256, room // 32) // len(products))
        terms = [Boxes.of(each.terms, most_terms, lanes) for each in products]
        across, unit = min(room // sum(each.size for each in terms), 32), math.lcm(width, span)
        column_boxes = Boxes.of(columns, max(across // unit, 1) * unit, unit)
        work = math.prod(batch) * math.prod(rows) * math.prod(columns) * depth
        if column_boxes.count * math.prod(batch) == 1 and math.prod(rows) <= 32 and work > 4 * tuning.NATIVE_CHUNK_WORK:
            column_boxes = Boxes.of(columns, max(math.prod(columns) // 2, unit), unit)
        row_boxes = Boxes.of(rows, 96 if is_whole else 192, height)
        wanted = min(16, work // tuning.NATIVE_CHUNK_WORK) // (column_boxes.count * math.prod(batch))
        groups = max(1, wanted, math.prod(rows) // 1024) if is_whole else row_boxes.count
        return Blocking(
            lanes, span, (height, width), batch, row_boxes, column_boxes, terms, -(-row_boxes.count // groups)
        )

    @property
    def items(self) -> Boxes:
        return Boxes(self.batch, (1,) * len(self.batch))

    @property
    def column_box(self) -> Shape:
        """In elements."""
        return *self.columns.box[:-1], self.columns.box[-1] * self.lanes

    @property
    def row_room(self) -> int:
        return round_up(self.rows.size, self.tile[0])

    @property
    def column_room(self) -> int:
        return round_up(self.columns.size, self.tile[1])

    @property
    def grid(self) -> Shape:
        """Of the tasks: the batch, the groups of rows and the boxes of columns."""
        return math.prod(self.batch), -(-self.rows.count // self.rounds), self.columns.count

    @property
    def work(self) -> int:
        """The vector multiply-adds of one task."""
        return self.rounds * self.rows.size * self.columns.size * sum(math.prod(each.shape) for each in self.terms)
