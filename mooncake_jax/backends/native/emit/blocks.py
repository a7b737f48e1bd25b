"""How a product is cut up: into tasks for threads, blocks that fit a core's cache, and tiles that fit its registers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

from .... import tuning
from ..arrays.nodes import Copy, Formula, Node, Product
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


# What an operand costs to bring to the tiles, as the number of rows or columns whose multiply-adds take as long.
_IN_PLACE, _COPIED, _COMPUTED = 6, 12, 60
_TASK_START = 400  # vector multiply-adds
_MOST_VECTORS = 48  # in a box of columns


def _is_computed(node: Node, stored: Container[Node]) -> bool:
    """Whether it is, or is a view of, a formula that staging would have to work out."""
    if node in stored or not isinstance(node, Formula) or isinstance(node, Copy):
        return False
    return not node.is_view or any(_is_computed(x, stored) for x in node.sources if 4 * x.size >= node.support)


def lies_across(node: Product) -> bool:
    """Whether the vectors of the left operand run along its rows, as in the gradient of a weight."""
    return node.sources[0].plan.lane == len(node.groups[0]) + len(node.groups[1]) - 1


def _staging_costs(node: Product, stored: Container[Node]) -> tuple[int, int]:
    left, right = (_COMPUTED if _is_computed(x, stored) else _COPIED for x in node.sources)
    source = node.sources[0]
    while source.moved is not None and source not in stored:
        source = source.sources[0]
    is_in_place = left == _COPIED and not lies_across(node) and (source in stored or not source.is_view)
    return _IN_PLACE if is_in_place else left, right


def _boxes_of_terms(node: Product, lanes: int) -> Boxes:
    """A panel of the right operand shares the first-level cache with a tile's rows, or a line for each term."""
    most = tuning.NATIVE_BOX_TERMS
    is_whole = math.prod(node.terms) <= (most if lies_across(node) else most * 3 // 2)
    return Boxes(node.terms, node.terms) if is_whole else Boxes.of(node.terms, most, lanes)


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
    def of(products: Sequence[Product], code: Code, stored: Container[Node] = (), is_alone: bool = False) -> Blocking:
        """``is_alone`` says that one thread does it all. Their number has no say, so that sums do not vary."""
        first = products[0]
        lanes, (batch, rows, columns) = code.register_lanes(first.dtype, first.plan.lanes(code.lanes)), first.groups
        span = first.plan.lanes(code.lanes) // lanes
        columns = (*columns[:-1], round_up(-(-columns[-1] // lanes), span if len(columns) > 1 else 1))
        height, width = _tile(math.prod(rows), math.prod(columns), 32 if code.vector_bits == 512 else 16)
        rows_in_bands = Boxes.of(rows, tuning.NATIVE_BAND_ROWS, height)
        terms, costs = zip(*((_boxes_of_terms(each, lanes), _staging_costs(each, stored)) for each in products))
        whole = Blocking(lanes, span, (height, width), batch, rows_in_bands, Boxes(columns, columns), terms, 1)
        return _in_tasks(whole, costs, first.dtype.itemsize, is_alone, tuning.overrides)

    def time(self, costs: Sequence[tuple[int, int]], itemsize: int, is_alone: bool) -> float:
        """In vector multiply-adds. Tall and wide tasks stage less, and small ones keep more threads busy."""
        items, groups, boxes = self.grid
        rows, vectors, total = math.prod(self.rows.shape), math.prod(self.columns.shape), 0.0
        for terms, (left, right) in zip(self.terms, costs):
            staging = left * rows * boxes / self.lanes + right * vectors * groups
            total += items * math.prod(terms.shape) * (rows * vectors + staging)
        tasks = items * groups * boxes
        total += _TASK_START * tasks
        held = sum(self.held_boxes(each) * self.row_room + each.size for each in self.terms) * self.column_room
        total *= max(1, held * self.lanes * itemsize / tuning.NATIVE_TASK_BYTES)
        if is_alone or total < 2 * tuning.NATIVE_CHUNK_WORK:
            return total
        largest = total * min(1, self.rounds * self.rows.size / rows) * self.columns.size / vectors / items
        return min(round_up(tasks, 2) * largest, total + largest) + largest / 4

    @property
    def tiles(self) -> tuple[int, int]:
        """Down and across one box of rows and columns."""
        return self.row_room // self.tile[0], self.column_room // self.tile[1]

    def held_boxes(self, terms: Boxes) -> int:
        """Of rows, whose sums a task must keep from one box of terms to the next."""
        return self.rounds if terms.count > 1 else 1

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


@functools.lru_cache(1024)
def _in_tasks(whole: Blocking, costs: Sequence[tuple[int, int]], itemsize: int, is_alone: bool, _: Any) -> Blocking:
    """With the width and height of a task that take least time. The last argument is only for the cache."""
    unit, bands = math.lcm(whole.tile[1], whole.span), whole.rows.count
    widths = (Boxes.of(whole.columns.shape, n, unit) for n in range(unit, max(_MOST_VECTORS, unit) + 1, unit))
    heights = [*(-(-bands // n) for n in range(1, min(bands, 64) + 1)), *range(1, min(bands, 8))]
    shapes = itertools.product(dict.fromkeys(widths), dict.fromkeys(heights))
    choices = (dataclasses.replace(whole, columns=columns, rounds=rounds) for columns, rounds in shapes)
    return min(choices, key=lambda each: each.time(costs, itemsize, is_alone))
