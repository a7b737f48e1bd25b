"""A reduction inside a nest. Its running totals stay in registers for as long as the loops allow."""

import math
from collections.abc import Sequence
from typing import Any

from ..arrays.nodes import Product, Read, Reduction
from ..arrays.plans import plan_for
from ..arrays.reductions import plus
from ..code.buffers import Buffer, strides_for
from ..code.indices import Place, Position, position
from ..code.instructions import F32, F64, Value
from .memory import Memory
from .nests import Sink, fill, is_real, write_all

# With more terms than this in one running total, float32 would lose more digits than XLA's pairwise sum does.
_MOST_SINGLE_TERMS = 256


def most_chunks(node: Reduction) -> int:
    """If the outer loop is one of those summed over, each chunk has totals of its own, which must stay few."""
    return 64 if node.domain.loops[0] in node.kept else max(2, min(32, math.prod(node.domain.shape) // node.size // 32))


class Total(Sink):
    """Where an outer loop is summed over too, or threads share one, partial totals go to memory first."""

    def __init__(self, memory: Memory, node: Reduction, buffer: Buffer, chunks: int, in_boxes: bool = False) -> None:
        self._memory, self._code, self._node, self._buffer = memory, memory.code, node, buffer
        plan, counts = node.domain, node.domain.counts(memory.code.lanes)
        summed = [axis not in node.kept for axis in plan.loops[: len(counts)]]
        self.level = max((depth + 1 for depth, flag in enumerate(summed) if not flag), default=0)
        self._lanes, self._is_revisited = plan.lanes(self._code.lanes), in_boxes or any(summed[: self.level])
        self._chunks = chunks if in_boxes or (summed and summed[0]) else 1
        terms = math.prod(count for count, flag in zip(counts, summed) if flag) // self._chunks
        self._dtype = F64 if node.dtype == F32 and node.combine is plus and terms > _MOST_SINGLE_TERMS else node.dtype
        self._identity = self._code.constant(node.identity, self._dtype)
        self._partial: Buffer | None = None
        if self._is_revisited or self._chunks > 1:
            row = plan_for(node.shape, node.kept.index(plan.lane) if plan.lane in node.kept else None)
            self._partial, self._span = memory.allocate_stack(self._chunks, row, self._dtype)
            if self._is_revisited:
                fill(self._memory, self._partial, self._identity)

    def chunk_of(self, chunk: Any) -> Position:
        return chunk

    def _slot(self, place: Place) -> Place:
        return tuple(place[axis] for axis in self._node.kept if axis not in self._node.domain.loops)

    def open(self) -> None:
        slots = dict.fromkeys(map(self._slot, self._node.domain.places([0] * len(self._node.domain.loops))))
        self._totals = {slot: self._code.variable(self._identity, self._lanes) for slot in slots}

    def step(self, read: Read, positions: Sequence[Position]) -> None:
        node, code = self._node, self._code
        before = {slot: code.get(variable) for slot, variable in self._totals.items()}
        after = dict(before)
        for place in node.domain.places(positions):
            after[self._slot(place)] = node.combine(after[self._slot(place)], node.term(read, place).to(self._dtype))
        for slot, total in after.items():
            if node.domain.lane not in node.kept:
                total = is_real(code, node.domain, positions).where(total, before[slot])
            code.set(self._totals[slot], total)

    def close(self, positions: Sequence[Position], chunk: Position) -> None:
        node = self._node
        for slot, place in {self._slot(place): place for place in node.domain.places(positions)}.items():
            total, kept = self._code.get(self._totals[slot]), tuple(place[axis] for axis in node.kept)
            total = total if node.domain.lane in node.kept else self._across_lanes(total)
            if self._partial is None:
                self._buffer.store(kept, total.to(node.dtype))
                continue
            kept = (self.chunk_of(chunk) if self._chunks > 1 else 0, *kept)
            if self._is_revisited:
                total = node.combine(self._partial.load(kept, is_changing=True), total)
            self._partial.store(kept, total)

    def _across_lanes(self, x: Value) -> Value:
        code = self._code
        while x.lanes > 2:
            half = x.lanes // 2
            x = self._node.combine(
                *(code.pure("shuffle", (x,), x.dtype, (*range(at, at + half),), half) for at in (0, half))
            )
        return x if x.lanes == 1 else self._node.combine(*(code.pure("extract", (x,), x.dtype, at, 1) for at in (0, 1)))

    def finish(self) -> None:
        """After the nest."""
        if self._partial is None:
            return
        code, partial = self._code, self._partial.written()

        def element(place: Place) -> Value:
            first = partial.load((0, *place))
            if self._chunks == 1:
                return first.to(self._node.dtype)
            total = code.variable(first, first.lanes)
            with code.loop(1, self._chunks) as chunk:
                code.set(total, self._node.combine(code.get(total), partial.load((position(chunk), *place))))
            return code.get(total).to(self._node.dtype)

        write_all(self._memory, self._buffer, element, 2 * self._chunks)
        self._memory.release([self._span])


class TotalInEpilogue(Total):
    """Tasks that add to the same element of the result have totals of their own."""

    def __init__(self, memory: Memory, node: Reduction, buffer: Buffer, product: Product, grid: Sequence[int]) -> None:
        groups = [number for number, group in enumerate(product.groups) for size in group if size > 1]
        summed = {group for group, axis in zip(groups, node.domain.loops, strict=True) if axis not in node.kept}
        self._grid = [size if group in summed else 1 for group, size in enumerate(grid)]
        super().__init__(memory, node, buffer, math.prod(self._grid), in_boxes=True)

    def chunk_of(self, chunk: Any) -> Position:
        return sum(
            at * step for at, step, size in zip(chunk, strides_for(self._grid, range(3)), self._grid) if size > 1
        )
