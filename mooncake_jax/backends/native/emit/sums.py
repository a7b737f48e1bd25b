"""A reduction inside a nest. Its running totals stay in registers for as long as the loops allow."""

import math
from collections.abc import Sequence

from ..arrays.nodes import Read, Reduction
from ..arrays.plans import plan_for
from ..arrays.reductions import plus
from ..code.buffers import Buffer, strides_for
from ..code.indices import Place, Position, position
from ..code.instructions import F32, F64, Value
from .memory import Memory, Span
from .nests import Cut, Sink, fill, is_real, write_all

# With more terms in one running total, float32 loses more digits than XLA's tree of sums. Equal terms round one way.
_MOST_SINGLE_TERMS = 64


def most_chunks(node: Reduction) -> int:
    """If an outer loop is one of those summed over, each chunk has totals of its own, which must stay few."""
    is_kept = set(node.domain.loops[:-1]) <= set(node.kept) and node.domain.loops[0] in node.kept
    return 64 if is_kept else max(2, min(64, math.prod(node.domain.shape) // node.size // 32))


class Total(Sink):
    """Where an outer loop is summed over too, or tasks share one, partial totals go to memory first.

    ``cuts`` says how the work is divided: for each number that names a task, its range and the loops that it divides.
    A nest that runs ``in_boxes`` is entered many times by each task.
    """

    def __init__(self, memory: Memory, node: Reduction, buffer: Buffer, cuts: Sequence[Cut], in_boxes: bool) -> None:
        self._memory, self._code, self._node, self._buffer = memory, memory.code, node, buffer
        plan, counts = node.domain, node.domain.counts(memory.code.lanes)
        summed = [axis not in node.kept for axis in plan.loops]
        self.level = max((depth + 1 for depth in range(len(counts)) if not summed[depth]), default=0)
        self._lanes, self._is_revisited = plan.lanes(self._code.lanes), in_boxes or any(summed[: self.level])
        self._grid = [count if any(summed[depth] for depth in depths) else 1 for count, depths in cuts]
        self._chunks = math.prod(self._grid)
        terms = math.prod(count for count, flag in zip(counts, summed) if flag) // self._chunks
        in_registers = min(terms, math.prod(counts[self.level :]))
        is_rounded = node.dtype == F32 and node.combine is plus
        self._dtype, wide = (
            F64 if is_rounded and n > _MOST_SINGLE_TERMS else node.dtype for n in (in_registers, terms)
        )
        self._identity = self._code.constant(node.identity, self._dtype)
        self._partial: Buffer | None = None
        self._span: Span | None = None
        if self._is_revisited or self._chunks > 1:
            row = plan_for(node.shape, node.kept.index(plan.lane) if plan.lane in node.kept else None)
            if self._chunks == 1 and wide == node.dtype and buffer.lane == row.lane:  # the result itself will do
                self._partial = buffer.written(
                    shape=(1, *buffer.shape), room=(1, *buffer.room), strides=(0, *buffer.strides)
                )
            else:
                self._partial, self._span = memory.allocate_stack(self._chunks, row, wide)
            if self._is_revisited:
                fill(memory, self._partial, self._code.constant(node.identity, wide))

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

    def look_ahead(self, read: Read, positions: Sequence[Position]) -> None:
        for place in self._node.domain.places(positions):
            self._node.term(read, place)

    def close(self, positions: Sequence[Position], task: Sequence[Position]) -> None:
        node = self._node
        for slot, place in {self._slot(place): place for place in node.domain.places(positions)}.items():
            total, kept = self._code.get(self._totals[slot]), tuple(place[axis] for axis in node.kept)
            total = total if node.domain.lane in node.kept else self._across_lanes(total)
            if self._partial is None:
                self._buffer.store(kept, total.to(node.dtype))
                continue
            each = zip(task, strides_for(self._grid, range(len(task))), self._grid)
            kept, total = (sum(at * step for at, step, size in each if size > 1), *kept), total.to(self._partial.dtype)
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
        if self._partial is None or self._span is None:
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
