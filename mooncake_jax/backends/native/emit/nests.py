"""One nest of loops: its threads, its vectors, and its two bodies, one for the edges and one that needs no tests."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .... import tuning
from ..arrays.nodes import Element, Flattened, Formula, Node, Read, Update
from ..arrays.plans import Plan, plan_for
from ..code.buffers import Buffer
from ..code.builder import Code
from ..code.indices import Place, Position, is_below, is_within, position, unravelled, value_of
from ..code.instructions import BOOL, I64, Value
from .memory import Array, Memory
from .schedule import positions_in

Cut = tuple[int, Sequence[int]]  # into how many pieces, and the depths of the loops that are cut
_DEEPEST = 60  # formulas within formulas, each of which takes a few of Python's frames


class _TooDeep(Exception):
    pass


class Reader:
    """Loads what is stored and computes the rest, each element once. What the nest itself stores, it computes."""

    def __init__(self, code: Code, arrays: Mapping[Node, Array]) -> None:
        self.code, self._arrays = code, arrays
        self._known: dict[tuple[Node, Place], Value] = {}
        self._depth = 0

    def __call__(self, node: Node, place: Place) -> Value:
        key = node, node.own(place)
        if (value := self._known.get(key)) is not None:
            return value
        if node in self._arrays:
            value = self._known[key] = self._load(self._arrays[node], key[1])
            return value
        if isinstance(node, Flattened):
            value = self._known[key] = self._load(self._arrays[node.sources[0]].reshaped(node.shape), key[1])  # type: ignore[union-attr]
            return value
        if self._depth >= _DEEPEST:
            raise _TooDeep(key)
        if self._depth:
            return self._compute(*key)
        pending = [key]
        while pending:  # what lies too deep is computed first, and then the rest is tried again
            try:
                self._compute(*pending[-1])
                pending.pop()
            except _TooDeep as deep:
                self._depth = 0
                pending.append(deep.args[0])
        return self._known[key]

    def _compute(self, node: Node, place: Place) -> Value:
        self._depth += 1
        value = self._known[node, place] = self._element(node, place)
        self._depth -= 1
        return value

    def _load(self, array: Array, place: Place) -> Value:
        return array.load(place)

    def _element(self, node: Node, place: Place) -> Value:
        assert isinstance(node, Formula), "a node is read where it is not stored"
        return node.element(self, place)


class Sink:
    """What a nest does with the elements of one node. ``level`` loops enclose the span from ``open`` to ``close``."""

    level: int | None = None

    def open(self) -> None: ...

    def step(self, read: Read, positions: Sequence[Position]) -> None: ...

    def close(self, positions: Sequence[Position], task: Sequence[Position]) -> None: ...

    def look_ahead(self, read: Read, positions: Sequence[Position]) -> None:
        """Ask for what ``step`` would touch, and change nothing."""


class Preload(Sink):
    """Reads the elements of an array that a later sink will overwrite."""

    def __init__(self, node: Node, plan: Plan) -> None:
        self._node, self._plan = node, plan

    def step(self, read: Read, positions: Sequence[Position]) -> None:
        for place in self._plan.places(positions):
            read(self._node, place)


class Store(Sink):
    def __init__(self, plan: Plan, element: Element, buffer: Buffer) -> None:
        self._plan, self._element, self._buffer = plan, element, buffer

    def step(self, read: Read, positions: Sequence[Position]) -> None:
        for place in self._plan.places(positions):
            self._buffer.store(place, self._element(read, place))

    def look_ahead(self, read: Read, positions: Sequence[Position]) -> None:
        for place in self._plan.places(positions):
            self._element(read, place)
            if self._buffer.is_far:
                self._buffer.prefetch(place)


class Write(Sink):
    def __init__(self, node: Update, buffer: Buffer) -> None:
        self._node, self._buffer = node, buffer

    def step(self, read: Read, positions: Sequence[Position]) -> None:
        node, buffer = self._node, self._buffer
        for place in node.domain.places(positions):
            target, value, is_written = node.write(read, place)
            if node.combine is not None:
                value = node.combine(buffer.load(target, is_changing=True), value)
            buffer.store(target, value, is_written & is_real(read.code, node.domain, positions))


def is_real(code: Code, plan: Plan, positions: Sequence[Position]) -> Value:
    """False in the lanes of the last vector that lie past the end."""
    return code.constant(True, BOOL) if plan.lane is None else is_below(code, positions[-1], plan.shape[plan.lane])


def cuts_for(memory: Memory, plan: Plan, length: int, most: int = 64) -> list[Cut]:
    """How to share a nest among threads: by its outer loop, and by the next if that has too few steps."""
    counts = plan.counts(memory.code.lanes)
    first = memory.chunks(counts[0], math.prod(counts[1:]) * length, most) if counts else 1
    if first == 1 or first < counts[0] or len(counts) < 2:
        return [(first, [0])] * (first > 1)
    return [(first, [0]), (memory.chunks(counts[1], math.prod(counts[2:]) * length, most // first), [1])]


class Nest:
    def __init__(self, code: Code, plan: Plan, sinks: Sequence[Sink], reader: Callable[[], Any]) -> None:
        self._code, self._plan, self._sinks, self._reader = code, plan, sinks, reader
        self._counts = plan.counts(code.lanes)

    def emit(self, ranges: Sequence[tuple[Any, Any]] = (), task: Sequence[Position] = ()) -> None:
        """``ranges`` narrows the first loops. ``task`` tells a sum which of its partial totals is meant."""
        self._ranges, self._task = [*ranges, *((0, count) for count in self._counts[len(ranges) :])], task
        self._level([])

    def emit_shared(self, memory: Memory, cuts: Sequence[Cut]) -> None:
        if not cuts and not (self._counts and memory.is_apart):
            return self.emit()
        code, grid = self._code, tuple(count for count, _ in cuts)
        with memory.in_parallel(math.prod(grid)) as number:
            task, sizes = unravelled(code, position(number), grid), [-(-n // k) for n, k in zip(self._counts, grid)]
            starts = [value_of(code, at * size) for at, size in zip(task, sizes)]
            self.emit([(at, code.apply("min", at + size, n)) for at, size, n in zip(starts, sizes, self._counts)], task)

    def _level(self, counters: list[Value]) -> None:
        depth = len(counters)
        if depth == len(self._counts):
            return self._versions(counters) if counters else self._body(counters)
        with self._spanning(counters), self._code.loop(*self._ranges[depth], (0, self._counts[depth] - 1)) as counter:
            self._level([*counters, counter])

    @contextlib.contextmanager
    def _spanning(self, counters: Sequence[Value]) -> Any:
        sinks = [sink for sink in self._sinks if sink.level == len(counters)]
        for sink in sinks:
            sink.open()
        yield
        every = [*counters, *[self._code.constant(0, I64)] * (len(self._counts) - len(counters))]
        for sink in sinks:
            sink.close(positions_in(self._code, self._plan, every), self._task)

    def _body(self, counters: Sequence[Value]) -> None:
        read, positions = self._reader(), positions_in(self._code, self._plan, counters)
        with self._spanning(counters):
            for sink in self._sinks:
                sink.step(read, positions)

    def _versions(self, counters: Sequence[Value]) -> None:
        """The general body shows which counters its tests turn on. Where all are settled, a second body omits them."""
        code = self._code
        with code.nested() as general:
            watched = [*counters[:-1], code.pinned(counters[-1], counters[-1].bounds)]
            code.cuts = {counter: set() for counter in watched}
            self._body(watched)
        spans = [_widest_gap(code.cuts[counter], count) for counter, count in zip(watched, self._counts)]
        code.cuts, settled, steps = {}, math.prod(stop - start for start, stop in spans), math.prod(self._counts)
        if not 0.4 * steps <= settled < steps or steps < 8 or len(general.instructions) > tuning.NATIVE_LONGEST_NEST:
            return code.switch(code.constant(0, BOOL), [general])
        is_settled = code.constant(True, BOOL)
        with code.nested() as inner:
            narrowed = [
                code.pinned(counter, (start, stop - 1)) if stop - start < count or counter is counters[-1] else counter
                for counter, count, (start, stop) in zip(counters, self._counts, spans)
            ]
            self._body(narrowed)
        for counter, span in zip(counters, spans):
            is_settled &= is_within(code, position(counter), *span)
        code.switch(is_settled, [general, inner])


def _widest_gap(cuts: Collection[tuple[int, int]], count: int) -> tuple[int, int]:
    widest, start = (0, 0), 0
    for low, high in [*sorted(cuts), (count, count)]:
        widest = max(widest, (start, min(low, count)), key=lambda span: span[1] - span[0])
        start = max(start, high)
    return widest


def write_all(memory: Memory, buffer: Buffer, element: Callable[[Place], Value], length: int = 2) -> None:
    """Store ``element(place)`` at each place, in the order that suits the buffer."""
    plan = plan_for(buffer.shape, buffer.lane)
    nest = Nest(buffer.code, plan, [Store(plan, lambda _, place: element(place), buffer)], lambda: None)
    nest.emit_shared(memory, cuts_for(memory, plan, length * plan.unrolled))


def fill(memory: Memory, buffer: Buffer, value: Value) -> None:
    """The padding too, so that it takes a single loop."""
    size = math.prod(buffer.room)
    is_in_one_piece = buffer.offset(tuple(side - 1 for side in buffer.room)) == size - 1
    whole = buffer.written(shape=(size,), room=(size,), strides=(1,)) if is_in_one_piece else buffer
    write_all(memory, whole, lambda _: value, 4)
