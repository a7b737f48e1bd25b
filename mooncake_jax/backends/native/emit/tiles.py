"""Products of matrices: one register tile, and the loops round it.

A block of the result stays in the thread's own memory, where the nest that is the product's epilogue reads it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..arrays.nodes import Node, Product
from ..code.buffers import Buffer, round_up
from ..code.builder import Code
from ..code.indices import Position, position, unravelled, value_of
from ..code.instructions import Value
from .blocks import Blocking, Boxes, Range, in_vectors
from .memory import Array, Memory
from .operands import Operand, Operands, Term, padded

# (the blocks of the products, the range of each axis, the task's place in the grid)
Epilogue = Callable[[Mapping[Node, Array], Sequence[Range], Sequence[Position]], None]


def emit_products(
    memory: Memory, products: Sequence[Product], blocking: Blocking, arrays: Mapping[Node, Array], epilogue: Epilogue
) -> None:
    code, rounds = memory.code, blocking.rounds
    with memory.tasks(math.prod(blocking.grid), blocking.work) as number:
        task = item, group, column_box = unravelled(code, number, blocking.grid)
        batch, vectors = blocking.items.corner(code, item), blocking.columns.corner(code, column_box)
        blocks = [
            _Block(code, each, blocking, terms, Operands(memory, each, blocking, terms, arrays, batch, vectors))
            for each, terms in zip(products, blocking.terms)
        ]
        stop = code.apply("min", value_of(code, group * rounds + rounds), blocking.rows.count)
        with code.loop(value_of(code, group * rounds), stop, (0, blocking.rows.count - 1)) as row_box:
            rows = blocking.rows.corner(code, position(row_box))
            results: dict[Node, Array] = {
                each: block.multiplied(batch, rows, vectors) for each, block in zip(products, blocks)
            }
            *outer, last = blocking.columns.ranges(code, vectors)
            ranges = [*blocking.items.ranges(code, batch), *blocking.rows.ranges(code, rows), *outer]
            epilogue(results, [*ranges, in_vectors(last, blocking.span)], task)
        memory.release([span for block in blocks for span in block.operands.spans])


class _Block:
    """One product's part in a task."""

    def __init__(self, code: Code, node: Product, blocking: Blocking, terms: Boxes, operands: Operands) -> None:
        self._code, self._node, self._blocking, self._terms, self.operands = code, node, blocking, terms, operands
        sizes = blocking.row_room, round_up(blocking.column_room, blocking.span) * blocking.lanes
        self._result = operands.local([blocking.rows.box, blocking.column_box], sizes)
        self._right = operands.right([0] * len(terms.shape)) if terms.count == 1 else None  # it serves every round

    def multiplied(self, batch: Sequence[Position], rows: Sequence[Position], vectors: Sequence[Position]) -> Buffer:
        code, blocking, shape = self._code, self._blocking, self._node.shape
        (height, width), rooms = blocking.tile, (blocking.row_room, blocking.column_room)
        sizes = math.prod(blocking.rows.extents(code, rows)), math.prod(blocking.columns.extents(code, vectors))
        down, across = (
            (0, (n + (side - 1)) / side, (0, room // side - 1)) for n, side, room in zip(sizes, blocking.tile, rooms)
        )
        with code.loop(0, self._terms.count) as number:
            terms = self._terms.corner(code, position(number))
            right, left = self._right or self.operands.right(terms), self.operands.left(rows, terms)
            # A panel of the right operand stays in the first-level cache while the rows pass it.
            with code.loop(*across) as panel, code.loop(*down) as run:
                self._tile(position(run) * height, position(panel) * width, left, right, terms, number.eq(0))
        room, corner = padded(shape, -1, blocking.lanes * blocking.span), [*batch, *rows, *self.operands.columns]
        return self._result.as_part(shape, room, corner, range(len(batch), len(shape)))

    def _tile(
        self, row: Position, vector: Position, left: Operand, right: Operand, terms: Sequence[Position], is_first: Value
    ) -> None:
        code, (height, width), lanes = self._code, self._blocking.tile, self._blocking.lanes
        rows = [row + number for number in range(height)]
        columns = [(vector + number) * lanes + position(code.lane(lanes)) for number in range(width)]
        zero, result = code.constant(0, self._node.dtype), self._result.flat
        totals = {place: code.variable(zero, lanes) for place in itertools.product(rows, columns)}
        with self._over_terms(terms) as written_out:
            for term in written_out:
                factors = [right(column, term) for column in columns]
                for row in rows:
                    factor = left(row, term)
                    for column, other in zip(columns, factors):
                        code.set(totals[row, column], code.fma(factor, other, code.get(totals[row, column])))
        for place, total in totals.items():
            value = code.get(total)
            result.store(
                place, value if self._terms.count == 1 else value + is_first.where(0, result.load(place, True))
            )

    @contextlib.contextmanager
    def _over_terms(self, corner: Sequence[Position]) -> Iterator[list[Term]]:
        """The loops over a box of terms. Gives those of one step."""
        code, (*_, size), (*_, box) = self._code, self._terms.shape, self._terms.box
        steps = [*[1] * (len(corner) - 1), size if size == box <= 4 else math.gcd(size, box, 2)]
        each = zip(corner, self._terms.extents(code, corner), self._terms.box, self._terms.shape, steps)
        inner, whole = [], []
        with contextlib.ExitStack() as loops:
            for start, extent, part, size, step in each:
                inner.append(position(loops.enter_context(code.loop(0, extent / step, (0, part // step - 1)))) * step)
                # In a short last box, only the loop's end keeps it within the whole.
                at = start + inner[-1]
                whole.append(position(code.pinned(value_of(code, at), (0, size - step))) if size % part else at)
            yield [Term((*inner[:-1], inner[-1] + k), (*whole[:-1], whole[-1] + k)) for k in range(steps[-1])]
