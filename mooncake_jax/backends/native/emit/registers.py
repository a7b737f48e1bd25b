"""The innermost loop of a product: a tile of sums that stay in registers while the terms go by."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import pairs
from ..code.buffers import Buffer
from ..code.builder import Code
from ..code.indices import Place, Position, position
from ..code.instructions import BOOL, I64, POINTER, Value
from .memory import Memory

_MOST_TERMS = 2**20  # more than any box holds


class Tile(NamedTuple):
    dtype: np.dtype
    lanes: int
    height: int
    width: int  # in vectors
    is_added: bool  # to what earlier boxes of terms have left
    instruction: str  # for pairs of bfloat16

    def emit(
        self,
        code: Code,
        left: Callable[[int, Any], Value],
        right: Callable[[Position, Any], Value],
        terms: contextlib.AbstractContextManager[Sequence[Any]],
        sums: Callable[[int, Position], tuple[Buffer, Place]],
        is_first: Value,
    ) -> None:
        """Rows and columns count from the tile's corner. ``terms`` opens the loops, and gives those of one step."""
        rows, zero = range(self.height), code.constant(0, self.dtype)
        columns = [number * self.lanes + position(code.lane(self.lanes)) for number in range(self.width)]
        totals = {place: code.variable(zero, self.lanes) for place in itertools.product(rows, columns)}
        multiply_add = functools.partial(pairs.multiply_add, self.instruction) if self.instruction else code.fma
        with terms as written_out:
            for term in written_out:
                factors = [right(column, term) for column in columns]
                for row in rows:
                    factor = left(row, term)
                    for column, other in zip(columns, factors):
                        code.set(totals[row, column], multiply_add(factor, other, code.get(totals[row, column])))
        for (row, column), total in totals.items():
            buffer, place = sums(row, column)
            earlier = is_first.where(0, buffer.load(place, True)) if self.is_added else 0
            buffer.store(place, code.get(total) + earlier)


class SharedTile(NamedTuple):
    """A tile as a function, which all the products of a kernel call. Compiling one for each takes a third longer."""

    tile: Tile
    left_step: int  # the elements from one term to the next
    unrolled: int

    def call(
        self,
        memory: Memory,
        rows: Sequence[Value],
        right: tuple[Value, int],
        sums: tuple[Value, int],
        count: Value,
        is_first: Value,
    ) -> None:
        """``rows`` are addresses. So are ``right`` and ``sums``, each with the elements from one row to the next."""
        code = memory.code
        if self not in memory.tiles:
            with code.function([I64, BOOL, I64, I64, *[POINTER] * (2 + len(rows))]) as memory.tiles[self]:
                self._write(memory, *memory.tiles[self].parameters)
        strides = (code.constant(stride, I64) for _, stride in (right, sums))
        code.call(memory.tiles[self], [count, is_first, *strides, right[0], sums[0], *rows])

    def _write(self, memory: Memory, count: Value, is_first: Value, *others: Value) -> None:
        code, tile, (right_stride, sums_stride, right, sums, *rows) = memory.code, self.tile, others
        lefts = [memory.row_major(row, (_MOST_TERMS * self.left_step + 1,), tile.dtype) for row in rows]

        def line(start: Value, offset: Value) -> Buffer:
            pointer = code.pure("offset", (start, offset), POINTER, tile.dtype.itemsize)
            return memory.row_major(pointer, (tile.width * tile.lanes,), tile.dtype)

        @contextlib.contextmanager
        def terms() -> Iterator[list[tuple[Value, int]]]:
            with code.loop(0, count / self.unrolled, (0, _MOST_TERMS // self.unrolled - 1)) as step:
                yield [(step, k) for k in range(self.unrolled)]

        def left(row: int, term: tuple[Value, int]) -> Value:
            return lefts[row].load(((position(term[0]) * self.unrolled + term[1]) * self.left_step,))

        def factor(column: Position, term: tuple[Value, int]) -> Value:
            return line(right, (term[0] * self.unrolled + term[1]) * right_stride).load((column,))

        tile.emit(code, left, factor, terms(), lambda row, column: (line(sums, sums_stride * row), (column,)), is_first)
