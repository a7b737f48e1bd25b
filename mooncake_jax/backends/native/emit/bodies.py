"""One straight line of ops, from its arguments to its results: a kernel, a step of a loop, or a branch."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays.nodes import (
    Claim,
    Constant,
    Control,
    Copy,
    Elementwise,
    Flattened,
    Formula,
    Input,
    Node,
    Packed,
    Product,
    Reduction,
    Result,
    Turned,
    Update,
    along,
)
from ..arrays.nodes import origin as origin_of
from ..arrays.plans import Plan, plan_for
from ..code.buffers import Buffer
from ..code.indices import Place, value_of
from .blocks import Blocking
from .lookahead import Fetcher
from .memory import Array, Memory, Registers, Span
from .nests import Cut, Nest, Preload, Reader, Sink, Store, Write, cuts_for, fill, write_all
from .panels import packed
from .schedule import Schedule, Step, domain_of, in_order, is_alias, is_fill, is_in_registers
from .sums import Total, most_chunks
from .tiles import emit_products
from .turns import write_turned

_LEAST_REUSED = 4096  # elements


class Body:
    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = inputs, outputs
        # By output, an input whose memory its destination may be. `emit` drops those that are needed too late for that.
        self.overwrites: dict[int, int] = {}

    def origin(self, number: int) -> int | None:
        """The input that an output is, or comes from by updates in place."""
        found = origin_of(self.outputs[number])
        return next((index for index, node in enumerate(self.inputs) if node is found), None)

    def accumulates(self, number: int, index: int) -> bool:
        """Whether an output is an input changed element by element, as a sum is, and nothing else reads that input."""
        node, old = self.outputs[number], self.inputs[index]
        return (
            isinstance(node, Elementwise)
            and node.size >= _LEAST_REUSED
            and self._readers[old] == [node]
            and old.shape == node.shape
        )

    @functools.cached_property
    def _readers(self) -> dict[Node, list[Node | None]]:
        found: dict[Node, list[Node | None]] = collections.defaultdict(list, {node: [None] for node in self.outputs})
        for node in in_order(self.outputs):
            for source in node.sources:
                found[source].append(node)
        return found

    def emit(
        self,
        memory: Memory,
        args: Sequence[Array],
        destinations: Sequence[Buffer | None],
        homes: Mapping[int, int] = {},
    ) -> list[Registers | None]:
        """Each output is written to its destination, or over the input that ``homes`` names; a tiny one is returned."""
        outputs, claims = list(self.outputs), collections.Counter(_claimed(self.outputs))
        placed: dict[Node, Buffer] = {}
        destinations = list(destinations)
        for number, (node, destination) in enumerate(zip(self.outputs, destinations, strict=True)):
            if destination is not None and destination.is_row_major and isinstance(node.unshaped, Result):
                node = outputs[number] = node.unshaped  # a loop can write it where its reshape is wanted
                destination = destinations[number] = destination.reshaped(node.shape)
            if number in homes:
                # Only its own updates may be in a home at the end, or the last moves would overwrite each other.
                is_own = self.origin(number) == homes[number] or self.accumulates(number, homes[number])
                outputs[number] = node if is_own else Copy(node)
            elif destination is not None and node.size:
                first = along(node, destination.lane)
                if first is not node:
                    outputs[number] = first
                elif (found := _first_written(node, claims, self.outputs)) is None or found in placed:
                    first = outputs[number] = Copy(node)
                else:
                    first = found
                placed[first] = destination
        schedule = Schedule(in_order(outputs), set(outputs), placed, memory.code)
        frame = _Frame(memory, dict(zip(self.inputs, args, strict=True)), placed)
        frame.owned.update((self.inputs[index], []) for index in homes.values())
        frame.sums = {outputs[k]: self.inputs[index] for k, index in homes.items() if self.accumulates(k, index)}
        wishes = {k: (outputs[k], self.inputs[index]) for k, index in self.overwrites.items()}
        self.overwrites = {k: self.overwrites[k] for k, pair in wishes.items() if schedule.may_overwrite(*pair)}
        frame.overwritten = dict(wishes[k] for k in self.overwrites)
        for step in schedule.steps:
            frame.run(step, schedule.stored)
        results: list[Registers | None] = []
        for number, (node, destination) in enumerate(zip(outputs, destinations)):
            array, target = frame.arrays[node], args[homes[number]] if number in homes else destination
            results.append(Registers.of(memory.code, node.shape, node.dtype, array.load) if target is None else None)
            if isinstance(target, Buffer) and node.size and not target.is_at(array) and not is_in_registers(node):
                write_all(memory, target, array.load)
                memory.copied += node.size
        for spans in frame.owned.values():
            memory.release(spans)
        return results


def _claimed(outputs: Sequence[Node]) -> list[Node]:
    return [node.sources[0] for node in in_order(outputs) if isinstance(node, Claim)]


def _first_written(node: Node, claims: Mapping[Node, int], outputs: Sequence[Node]) -> Node | None:
    """The node that must be put where ``node`` is wanted, for it to end up there."""
    found = None
    while True:
        while node.base is not None:
            node = node.base
        if not isinstance(node, Claim):
            break
        found, node = node, node.sources[0]
        if claims[node] > 1 or node in outputs:
            return found
    if isinstance(node, Formula):
        return found if node.is_view and not node.is_tiny else node
    return (
        node
        if isinstance(node, (Reduction, Product, Turned)) or (isinstance(node, Result) and node.is_placeable)
        else found
    )


class _Frame:
    """``owned`` has the arrays whose memory this body may reuse, with the spans of scratch that they hold."""

    def __init__(self, memory: Memory, arrays: dict[Node, Array], placed: Mapping[Node, Buffer]) -> None:
        self._memory, self._code, self.arrays, self._placed = memory, memory.code, arrays, placed
        self.owned: dict[Node, list[Span]] = {}
        self.sums: dict[Node, Node] = {}  # each output that may go straight over the input that it adds to
        self.overwritten: dict[Node, Node] = {}  # each output whose destination is the memory of an input

    def run(self, step: Step, stored: set[Node]) -> None:
        node = (step.products or step.nodes)[0]
        if step.products:
            self._products(step)
        elif isinstance(node, Turned):
            self._turn(node)
        elif isinstance(node, Packed):
            self.arrays[node], span = packed(self._memory, self.arrays[node.sources[0]], node)
            self.owned[node] = [span]
        elif is_alias(node):
            self._flatten(node, node.sources[0] in step.finished)
        elif isinstance(node, Constant):
            self.arrays[node] = self._memory.constant(node)
        elif is_in_registers(node):
            self._evaluate(node)
        elif isinstance(node, Claim):
            self._claim(node, node.sources[0] in step.finished)
        elif isinstance(node, Control):
            self._control(node, stored)
        elif is_fill(node):
            value = Reader(self._code, self.arrays)(node.sources[0].core, (0,) * len(node.shape))
            fill(self._memory, buffer := self._allocate(node), value)
            self.arrays[node] = buffer.written()
        else:
            self._nest(step)
        self._memory.copied += sum(each.size for each in step.nodes if isinstance(each, (Copy, Turned)))
        for each in step.finished:
            self.arrays.pop(each, None)
            self._memory.release(self.owned.pop(each, ()))

    def _allocate(self, node: Node) -> Buffer:
        if node.base is not None:
            return self._take_over(node, node.base)
        if node in self._placed:
            self.owned[node] = []
            return self._placed[node]
        if isinstance(node, Flattened) or node.is_dense:
            buffer, span = self._memory.allocate(Plan(node.shape, ()), node.dtype)
        elif getattr(node, "is_stacked", False) and len(node.shape) > 1:
            buffer, span = self._memory.allocate_stack(node.shape[0], plan_for(node.shape[1:]), node.dtype)
        else:
            buffer, span = self._memory.allocate(node.plan, node.dtype, node.order)
        self.owned[node] = [span]
        return buffer

    def _take_over(self, node: Node, source: Node) -> Buffer:
        self.owned[node], buffer = self.owned.pop(source), self.arrays[source]
        assert isinstance(buffer, Buffer)
        return buffer

    def _evaluate(self, node: Node) -> None:
        read = Reader(self._code, self.arrays)
        array = self.arrays[node] = Registers.of(self._code, node.shape, node.dtype, lambda place: read(node, place))
        if node in self._placed:
            for place, value in array.elements.items():
                self._placed[node].store(place, value)

    def _claim(self, node: Claim, is_last: bool) -> None:
        (source,) = node.sources
        if is_last and source in self.owned and node not in self._placed:
            self.arrays[node] = self._take_over(node, source)
        else:
            write_all(self._memory, buffer := self._allocate(node), self.arrays[source].load)
            self._memory.copied += node.size
            self.arrays[node] = buffer.written()

    def _flatten(self, node: Node, is_last: bool) -> None:
        (source,), array = node.sources, self.arrays[node.sources[0]]
        is_lasting = isinstance(source, Input) and source not in self.owned
        if isinstance(array, Buffer) and array.is_row_major and (is_lasting or (is_last and source in self.owned)):
            self.arrays[node] = (array if is_lasting else self._take_over(node, source)).reshaped(node.shape)
        else:
            write_all(self._memory, (buffer := self._allocate(node)).reshaped(source.shape), array.load)
            self.arrays[node] = buffer.written()

    def _control(self, node: Control, stored: set[Node]) -> None:
        operands, destinations = [self.arrays[x] for x in node.sources], [*map(self._placed.get, node.results)]
        for result, (array, spans) in zip(node.results, node.emit(self._memory, operands, destinations), strict=True):
            self.arrays[result] = array
            if isinstance(array, Buffer):
                self.owned[result] = [*spans, *(() if result.base is None else self.owned.pop(result.base))]
            if result not in stored:
                self._memory.release(self.owned.pop(result, ()))

    def _turn(self, node: Turned) -> None:
        (source,), buffer, code = node.sources, self._allocate(node), self._code
        old, new = source.plan.lane, node.lane
        assert old is not None and new is not None
        lanes = code.register_lanes(node.dtype, 1 << (min(node.shape[old], node.shape[new]) - 1).bit_length())
        counts = [-(-size // lanes) if axis in (old, new) else size for axis, size in enumerate(node.shape)]
        outer = max(range(len(counts)), key=lambda axis: (counts[axis] >= 8 and axis != old, counts[axis]))
        with self._memory.tasks(counts[outer], 8 * node.size // lanes // counts[outer]) as number:
            start, read = value_of(code, number), Reader(code, self.arrays)
            ranges = [(start, start + 1) if axis == outer else (0, count) for axis, count in enumerate(counts)]
            write_turned(buffer, lambda place: read(source, place), old, new, lanes, ranges)
        self.arrays[node] = buffer.written()

    def _nest(self, step: Step) -> None:
        code, nodes = self._code, step.nodes[::-1]
        plan, (buffers, preloads) = domain_of(nodes[0]), self._buffers_for(step)
        most = min((most_chunks(node) for node in nodes if isinstance(node, Reduction)), default=64)
        cuts = [] if isinstance(nodes[0], Update) else cuts_for(self._memory, plan, step.length + 4, most)
        sinks = [*preloads, *(self._sink(node, buffer, cuts, False) for node, buffer in zip(nodes, buffers))]
        Nest(code, plan, sinks, lambda: Reader(code, self.arrays)).emit_shared(self._memory, cuts)
        self._finish(nodes, buffers, sinks)

    def _products(self, step: Step) -> None:
        code, nodes, first = self._code, step.nodes[::-1], step.products[0]
        blocking = Blocking.of(step.products, code, self.arrays, self._memory.is_shared)
        buffers, preloads = self._buffers_for(step)
        groups = [number for number, group in enumerate(first.groups) for size in group if size > 1]
        cuts = [(count, [d for d, group in enumerate(groups) if group == k]) for k, count in enumerate(blocking.grid)]
        sinks = [*preloads, *(self._sink(node, buffer, cuts, True) for node, buffer in zip(nodes, buffers))]

        def epilogue(blocks: Mapping[Node, Array], ranges: Sequence[Any], task: Any) -> None:
            arrays: Any = collections.ChainMap(dict(blocks), self.arrays)
            nest = Nest(code, first.plan, sinks, lambda: Reader(code, arrays))
            nest.emit([ranges[axis] for axis in first.plan.loops], task)

        def fetch(place: Place) -> None:
            read = Fetcher(code, self.arrays)
            for sink in sinks:
                sink.look_ahead(read, [place[axis] for axis in first.plan.loops])

        emit_products(self._memory, step.products, blocking, self.arrays, epilogue, fetch)
        self._finish(nodes, buffers, sinks)

    def _buffers_for(self, step: Step) -> tuple[list[Buffer], list[Sink]]:
        """A large result goes over an array that the nest reads for the last time, just where it writes."""
        buffers: list[Buffer] = []
        preloads: list[Sink] = []
        for node in step.nodes[::-1]:
            old = next((old for old in step.spent if self._may_overwrite(node, old, step)), None)
            buffers.append(self._allocate(node) if old is None else self._take_over(node, old))
            old = self.overwritten[node] if self.overwritten.get(node) in step.spent else old
            preloads += [] if old is None else [Preload(old, node.plan)]
        return buffers, preloads

    def _may_overwrite(self, node: Node, old: Node, step: Step) -> bool:
        is_plain = (
            isinstance(node, (Formula, Product)) and node.order is None and not getattr(node, "is_stacked", False)
        )
        is_free = self.sums[node] is old if node in self.sums else bool(self.owned.get(old))
        if not is_plain or not is_free or old in step.nodes or node in self._placed or node.size < _LEAST_REUSED:
            return False
        is_alike = (old.shape, old.dtype) == (node.shape, node.dtype) and self.arrays[old].lane == node.plan.lane
        is_alike = is_alike and (not node.is_dense or self.arrays[old].is_row_major)  # type: ignore[union-attr]
        return is_alike and step.spent[old] <= set(node.plan.places(step.probe.positions))

    def _finish(self, nodes: Sequence[Node], buffers: Sequence[Buffer], sinks: Sequence[Sink]) -> None:
        for sink in sinks:
            if isinstance(sink, Total):
                sink.finish()
        self.arrays.update((node, buffer.written()) for node, buffer in zip(nodes, buffers))

    def _sink(self, node: Node, buffer: Buffer, cuts: Sequence[Cut], in_boxes: bool) -> Sink:
        if isinstance(node, Reduction):
            return Total(self._memory, node, buffer, cuts, in_boxes)
        if isinstance(node, Update):
            return Write(node, buffer)
        if isinstance(node, Flattened):
            node, buffer = node.sources[0], buffer.reshaped(node.sources[0].shape)
        return Store(node.plan, lambda read, place: read(node, place), buffer)
