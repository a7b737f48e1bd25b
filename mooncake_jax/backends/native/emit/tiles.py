"""Products of matrices: the loops round a register tile.

A block of the result stays in the thread's own memory, where the nest that is the product's epilogue reads it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.nodes import Node, Product
from ..code.buffers import Buffer, round_up
from ..code.builder import Code
from ..code.indices import Place, Position, clamped, is_below, position, unravelled, value_of
from ..code.instructions import I64, Value
from .blocks import Blocking, Boxes, Range, in_vectors
from .lookahead import Lookahead
from .memory import Array, Memory
from .operands import Operand, Operands, Term, padded
from .registers import SharedTile, Tile

_LEAST_SHARED = 64  # terms, with which the call of a tile costs next to nothing

# (the blocks of the products, the range of each axis, the task's place in the grid)
Epilogue = Callable[[Mapping[Node, Array], Sequence[Range], Sequence[Position]], None]


def emit_products(
    memory: Memory,
    products: Sequence[Product],
    blocking: Blocking,
    arrays: Mapping[Node, Array],
    epilogue: Epilogue,
    fetch: Callable[[Place], None],
) -> None:
    """``fetch`` asks for what the epilogue will touch at a place.

    A task goes through its boxes of terms, and for each through its bands, which are boxes of rows. So a block of the
    right operand is staged once for all of them. The epilogue follows each band's last box of terms.
    """
    code, rounds, passes = memory.code, blocking.rounds, max(terms.count for terms in blocking.terms)
    with memory.tasks(math.prod(blocking.grid), blocking.work) as number:
        task = item, group, column_box = unravelled(code, number, blocking.grid)
        batch, vectors = blocking.items.corner(code, item), blocking.columns.corner(code, column_box)
        blocks = [
            _Block(memory, each, blocking, terms, Operands(memory, each, blocking, terms, arrays, batch, vectors))
            for each, terms in zip(products, blocking.terms)
        ]
        count = code.apply("min", value_of(code, blocking.rows.count - group * rounds), rounds)
        with code.loop(0, passes) as turn:
            for block in blocks:
                block.start(position(turn) - (passes - block.terms.count))
            with code.loop(0, count, (0, rounds - 1)) as counter:
                band = _band(code, blocking, group * rounds, counter, count)
                box = *blocking.items.box, *blocking.rows.box, *blocking.column_box
                corner = *batch, *band.rows, *blocks[0].operands.columns
                ending = Lookahead(code, corner, box, len(box) - 1, products[0].dtype.itemsize, fetch)
                for block in blocks:
                    block.multiply(band, vectors, ending if block is blocks[-1] else None)
                with code.only_if(turn.eq(passes - 1)):
                    *outer, last = blocking.columns.ranges(code, vectors)
                    ranges = [*blocking.items.ranges(code, batch), *blocking.rows.ranges(code, band.rows), *outer]
                    results: Any = {each: block.result(batch, band) for each, block in zip(products, blocks)}
                    epilogue(results, [*ranges, in_vectors(last, blocking.span)], task)
        memory.release([span for block in blocks for span in block.operands.spans])


class _Band(NamedTuple):
    number: Position  # within its task
    rows: Sequence[Position]  # its corner
    is_last: Value
    next_rows: Sequence[Position]  # after the last band, the first comes again


def _band(code: Code, blocking: Blocking, first: Position, counter: Value, count: Value) -> _Band:
    boxes, is_last = blocking.rows, (counter + 1).eq(count)
    box = code.pinned(value_of(code, first + position(counter)), (0, boxes.count - 1))
    following = position(is_last.where(value_of(code, first), box + 1), 0, boxes.count)
    return _Band(position(counter), boxes.corner(code, position(box)), is_last, boxes.corner(code, following))


class _Block:
    """One product's part in a task. A product with fewer boxes of terms than the others starts later."""

    def __init__(self, memory: Memory, node: Product, blocking: Blocking, terms: Boxes, operands: Operands) -> None:
        self._memory, self._code, self._node, self._blocking = memory, memory.code, node, blocking
        self.terms, self.operands = terms, operands
        height = blocking.held_boxes(terms) * blocking.row_room
        sizes = height, round_up(blocking.column_room, blocking.span) * blocking.lanes
        self._sums = operands.local([blocking.rows.box, blocking.column_box], sizes)

    def start(self, number: Position) -> None:
        """Turn to a box of terms, if the number is not negative."""
        code = self._code
        self._is_due, self._is_first = is_below(code, number * -1, 1), value_of(code, number).eq(0)
        self._number = clamped(code, value_of(code, number), self.terms.count - 1)
        self._corner = self.terms.corner(code, self._number)
        with code.only_if(self._is_due):
            self._right = self.operands.right(self._corner)

    def _first_row(self, band: _Band) -> Position:
        return band.number * self._blocking.row_room if self.terms.count > 1 else 0

    def multiply(self, band: _Band, vectors: Sequence[Position], ending: Lookahead | None) -> None:
        code, blocking, (height, width) = self._code, self._blocking, self._blocking.tile
        sizes = math.prod(blocking.rows.extents(code, band.rows)), math.prod(blocking.columns.extents(code, vectors))
        down, across = (
            (0, (n + (side - 1)) / side, (0, most - 1)) for n, side, most in zip(sizes, blocking.tile, blocking.tiles)
        )
        with code.only_if(self._is_due):
            left = self.operands.left(band.rows, self._corner)
            # A panel of the right operand stays in the first-level cache while the rows pass it.
            with code.loop(*across) as panel, code.loop(*down) as run:
                self._fetch_ahead(band, position(panel) * blocking.tiles[0] + position(run), ending)
                self._tile(position(run) * height, position(panel) * width, left, self._first_row(band))

    def _fetch_ahead(self, band: _Band, tile: Position, ending: Lookahead | None) -> None:
        """This tile's share of the next block of each operand, and of what the epilogue needs."""
        code, terms, rounds = self._code, self.terms, self._blocking.rounds
        tiles, has_more = math.prod(self._blocking.tiles), is_below(code, self._number, terms.count - 1)
        if terms.count > 1 or rounds > 1:
            number = self._number + position(band.is_last.to(I64), 0, 1) * (terms.count > 1)
            with code.only_if(has_more | ~band.is_last):
                for each in self.operands.lookahead(0, [*band.next_rows, *terms.corner(code, number)]):
                    each.share(tile, tiles, terms.size)
        if terms.count > 1:
            with code.only_if(has_more):
                for each in self.operands.lookahead(1, [*terms.corner(code, self._number + 1), *self.operands.columns]):
                    each.share(band.number * tiles + tile, rounds * tiles, terms.size)
        if ending is not None:
            with code.only_if(~has_more):
                ending.share(tile, tiles, terms.size)

    def result(self, batch: Sequence[Position], band: _Band) -> Buffer:
        shape, corner = self._node.shape, [*batch, *band.rows, *self.operands.columns]
        room = padded(shape, -1, self._blocking.lanes * self._blocking.span)
        return self._sums.as_part(shape, room, corner, range(len(batch), len(shape)), self._first_row(band))

    def _tile(self, row: Position, vector: Position, left: Operand, first_row: Position) -> None:
        code, terms, right, lanes = self._code, self.terms, self._right, self._blocking.lanes
        tile, column = (
            Tile(self._node.dtype, lanes, *self._blocking.tile, terms.count > 1, self._node.instruction),
            vector * lanes,
        )
        sums, corner = self._sums.flat, (first_row + row, column)
        if left.buffer is None or right.buffer is None or not _LEAST_SHARED <= terms.size == terms.box[-1]:
            return tile.emit(
                code,
                lambda down, term: left.element(row + down, term),
                lambda across, term: right.element(column + across, term),
                self._over_terms(self._corner),
                lambda down, across: (sums, (corner[0] + down, column + across)),
                self._is_first,
            )
        first = Term((0,) * len(self._corner), tuple(self._corner))
        SharedTile(tile, left.step(first), math.gcd(terms.shape[-1], terms.size, 2)).call(
            self._memory,
            [left.address(row + down, first) for down in range(tile.height)],
            (right.address(column, first), right.step(first)),
            (sums.address_of(corner), sums.strides[0]),
            terms.extents(code, self._corner)[-1],
            self._is_first,
        )

    @contextlib.contextmanager
    def _over_terms(self, corner: Sequence[Position]) -> Iterator[list[Term]]:
        """The loops over a box of terms. Gives those of one step."""
        code, (*_, size), (*_, box) = self._code, self.terms.shape, self.terms.box
        steps = [*[1] * (len(corner) - 1), size if size == box <= 4 else math.gcd(size, box, 2)]
        each = zip(corner, self.terms.extents(code, corner), self.terms.box, self.terms.shape, steps)
        inner, whole = [], []
        with contextlib.ExitStack() as loops:
            for start, extent, part, size, step in each:
                inner.append(position(loops.enter_context(code.loop(0, extent / step, (0, part // step - 1)))) * step)
                # In a short last box, only the loop's end keeps it within the whole.
                at = start + inner[-1]
                whole.append(position(code.pinned(value_of(code, at), (0, size - step))) if size % part else at)
            yield [Term((*inner[:-1], inner[-1] + k), (*whole[:-1], whole[-1] + k)) for k in range(steps[-1])]
