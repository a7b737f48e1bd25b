"""Loops, branches and callbacks.

A tiny array that a loop carries is a set of variables. A larger one that each step updates in place has one buffer, its
home. Any other has two, which change places after each step.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....ir.loops import Loop
from ....ir.program import Op, Program, Var
from ..arrays.nodes import Control, Copy, Formula, Input, Node, Packed, Result, along, writable
from ..arrays.plans import is_tiny, plan_for, row_major_lane, shaping
from ..arrays.translation import filled, scalar, translate, translates, type_of
from ..code.buffers import Buffer
from ..code.indices import position
from ..code.instructions import BYTE, I64, Value
from ..costs import USUAL_STEPS, has_callbacks, programs_in, work
from ..runtime.callbacks import Callback
from .bodies import Body
from .memory import Array, Memory, Registers, Span
from .nests import Reader, write_all
from .views import as_buffer, viewed

# With fewer independent steps, threads are better spent inside each.
_LEAST_SHARED = 8

Held = tuple[Array, list[Span]]


def body_of(program: Program, lanes: Sequence[int | None], carried: int | None = None) -> Body:
    """The outputs after the ``carried`` are rows of stacks, which a network would have row-major."""
    inputs = [Input(*type_of(var), lane=lane) for var, lane in zip(program.inputs, lanes, strict=True)]
    outputs = translate(program, inputs)
    if carried is not None and shaping().is_network:
        outputs[carried:] = [along(x, row_major_lane(x.shape)) for x in outputs[carried:]]
    return Body(inputs, outputs)


class _Variables:
    def __init__(self, first: Registers) -> None:
        self._first, self._code = first, first.code
        self._variables = {place: first.code.variable(value) for place, value in first.elements.items()}

    def get(self) -> Registers:
        first = self._first
        return Registers.of(self._code, first.shape, first.dtype, lambda at: self._code.get(self._variables[at]))

    def set(self, array: Any) -> None:
        for place, variable in self._variables.items():
            self._code.set(variable, array.elements[place])


class _TwoBuffers:
    def __init__(self, memory: Memory, first: Buffer, node: Node) -> None:
        self.span = memory.scratch.take((first.offset(tuple(n - 1 for n in first.room)) + 1) * node.dtype.itemsize)
        spare = first.written(pointer=memory.scratch.pointer, start=self.span[0])
        self._like, self._code = spare, memory.code
        self._pointers = [memory.code.variable(buffer.address) for buffer in (first, spare)]

    def get(self, which: int = 0) -> Buffer:
        return self._like.written(pointer=self._code.get(self._pointers[which]), start=0)

    def set(self, _: Any) -> None:
        for variable, pointer in zip(self._pointers, [self._code.get(each) for each in self._pointers[::-1]]):
            self._code.set(variable, pointer)


class _Home:
    def __init__(self, buffer: Buffer) -> None:
        self.get = buffer.written

    def set(self, _: Any) -> None: ...


def _for_products(loop: Loop, x: Node, inner: Input, var: Var) -> Node:
    """An operand that never changes, laid out as the products in the loop would have it."""
    if len(inner.wanted_lanes) != 1 or loop.length == 1:
        return x
    (lane,), views, is_only_multiplied = inner.wanted_lanes, {var}, loop.test is None
    for op in loop.body.ops:
        if op.name != "dot_general" and not views.isdisjoint(op.inputs):
            views.update(op.outputs)
            is_only_multiplied &= op.name == "transpose"
    is_matrix = is_only_multiplied and len(x.shape) == 2 and views.isdisjoint(loop.body.outputs)
    found = Packed(x.as_given, lane) if is_matrix and x.size >= 4096 else along(x.as_given, lane)
    return x if found is x.as_given else found


def with_rows(x: Node) -> Node:
    """``x``, where a loop can take its rows from."""
    x = x.as_given
    is_strided = viewed(x) is not x and (x.plan.lane != 0 or is_tiny(x.shape[1:]))
    return x if x.size == 0 or is_strided or not (x.is_tiny or isinstance(x, Formula)) else Copy(x, is_stacked=True)


class Holder(Control):
    """An operand that is a view reaches the bodies as one. Those with the same ``key`` share their code."""

    def __init__(self, operands: Sequence[Node], key: Hashable = None) -> None:
        self._operands, self.key = operands, key
        super().__init__([*map(viewed, operands)])

    def emit(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        each = zip(self._operands, self.sources, operands)
        arrays: list[Any] = [
            array if x is base else as_buffer(x, {base: array}, Reader(memory.code, {})) for x, base, array in each
        ]
        is_plain = all(isinstance(x, (Buffer, Registers)) for x in arrays) and all(x.is_placeable for x in self.results)
        if self.key is None or memory.is_shared or not is_plain:
            return self.write(memory, arrays, destinations)
        held = [
            memory.allocate(x.plan, x.dtype) if at is None else (at, None) for x, at in zip(self.results, destinations)
        ]
        write = lambda given: self.write(memory, given[: len(arrays)], given[len(arrays) :])
        memory.once_for(
            (self.key, *(x.lane for x in self._operands)), [*arrays, *(buffer for buffer, _ in held)], write
        )
        return [(buffer.written(), [span] if span else []) for buffer, span in held]

    def write(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        raise NotImplementedError


def _key_for(op: Op) -> Hashable:
    """Equal layers of a network share the code of what is long enough to be worth a call."""
    programs = programs_in(op)
    is_long = shaping().is_network and sum(map(work, programs)) >= 2**16 and not any(map(has_callbacks, programs))
    return (op.name, *programs, op.params.get("reverse"), *(var.aval for var in op.outputs)) if is_long else None


class _Loop(Holder):
    def __init__(self, op: Op, operands: Sequence[Node]) -> None:
        loop: Loop = op.params["loop"]
        self._loop, self._is_reversed = loop, op.params.get("reverse", False)
        consts, carry, xs = loop.split(operands)
        xs = [*map(with_rows, xs)]
        lanes = [*(x.lane for x in (*consts, *carry)), *(x.lane - 1 if x.lane else None for x in xs)]
        self._body = body_of(loop.body, lanes, loop.carry_count)
        laid_out = [*map(functools.partial(_for_products, loop), consts, self._body.inputs, loop.body.inputs)]
        if any(map(operator.is_not, laid_out, consts)):
            consts, lanes[: len(consts)] = laid_out, [x.lane for x in laid_out]
            self._body = body_of(loop.body, lanes, loop.carry_count)
        self._test = None if loop.test is None else body_of(loop.test, lanes)
        self._homes = {
            k: at
            for k, at in enumerate(loop.carried)
            if not carry[k].is_tiny and (self._body.origin(k) == at or self._body.accumulates(k, at))
        }
        starts = [
            x
            if x.is_tiny
            else writable(x, not self._body.accumulates(k, self._homes[k]))
            if k in self._homes
            else Copy(x)
            for k, x in enumerate(carry)
        ]
        super().__init__([*consts, *starts, *xs], _key_for(op))
        for number, (var, start) in enumerate(zip(op.outputs, starts)):
            result = Result(self, *type_of(var), start.lane)
            result.base = start if number in self._homes else None
        for var, row in zip(op.outputs[len(carry) :], self._body.outputs[len(carry) :]):
            Result(self, *type_of(var), None if row.plan.lane is None else row.plan.lane + 1).is_placeable = True

    def write(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        code, loop, count = memory.code, self._loop, self._loop.carry_count
        consts, starts, xs = loop.split(operands)
        slots = [self._slot(memory, number, start) for number, start in enumerate(starts)]
        stacks = [*map(lambda *each: self._stack(memory, *each), range(count, len(self.results)), destinations[count:])]

        def step(carry: Sequence[Array], at: Any) -> None:
            rows = [x.row(at) if isinstance(x, Buffer) else Registers(code, x.shape[1:], x.dtype, {}) for x in xs]
            spares = [slot.get(1) if isinstance(slot, _TwoBuffers) else None for slot in slots]
            written = [*spares, *(stack.row(at) for stack, _ in stacks)]
            with memory.repeated(USUAL_STEPS if loop.length is None else loop.length):
                results = self._body.emit(memory, [*consts, *carry, *rows], written, self._homes)
            for slot, result in zip(slots, results):
                slot.set(result)

        if self._test is None and count == 0 and loop.length >= _LEAST_SHARED and not has_callbacks(loop.body):
            with memory.tasks(loop.length, work(loop.body) // code.lanes) as at:
                step([], at)
        elif self._test is None:
            with code.loop(0, loop.length) as counter:
                at = position(counter)
                step([slot.get() for slot in slots], loop.length - 1 - at if self._is_reversed else at)
        else:
            with code.repeat() as leave_unless:
                carry = [slot.get() for slot in slots]
                (goes_on,) = self._test.emit(memory, [*consts, *carry], [None])
                assert goes_on is not None
                leave_unless(goes_on.load(()))
                step(carry, None)
        finals = [self._final(memory, *each) for each in zip(slots, starts, self.results)]
        return [*finals, *((stack.written(), spans) for stack, spans in stacks)]

    def _slot(self, memory: Memory, number: int, start: Any) -> Any:
        node = self.sources[self._loop.carried[number]]
        if node.is_tiny:
            return _Variables(Registers.of(memory.code, node.shape, node.dtype, start.load))
        return _Home(start) if number in self._homes else _TwoBuffers(memory, start, node)

    def _stack(self, memory: Memory, number: int, destination: Buffer | None) -> tuple[Buffer, list[Span]]:
        if destination is not None:
            return destination, []
        row = self._body.outputs[number]
        buffer, span = memory.allocate_stack(self._loop.length, row.plan, row.dtype)
        return buffer, [span]

    def _final(self, memory: Memory, slot: Any, start: Any, result: Node) -> Held:
        if not isinstance(slot, _TwoBuffers):
            return slot.get(), []
        # It may have ended in either buffer, and the first is about to be freed.
        buffer, span = memory.allocate(result.plan, result.dtype)
        write_all(memory, buffer, slot.get().load)
        memory.release([slot.span])
        return buffer.written(), [span]


@translates("scan", "while")
def _loop(op: Op, *operands: Node) -> Sequence[Node]:
    loop: Loop = op.params["loop"]
    carry = loop.split(operands)[1]
    if loop.length == 0:
        return [*carry, *(filled(scalar(0, type_of(var)[1]), var.aval.shape) for var in op.outputs[len(carry) :])]
    return _Loop(op, operands).results


class _Branches(Holder):
    def __init__(self, op: Op, index: Node, operands: Sequence[Node]) -> None:
        self._bodies = [body_of(program, [x.lane for x in operands]) for program in op.params["programs"]]
        self._homes: dict[int, int] = {}
        for number, node in enumerate(self._bodies[0].outputs):
            origins = (body.origin(number) for body in self._bodies if not node.is_tiny)
            if (home := next((at for at in origins if at not in (None, *self._homes.values())), None)) is not None:
                self._homes[number] = home
        operands = [writable(x, True) if at in self._homes.values() else x for at, x in enumerate(operands)]
        super().__init__([index, *operands], _key_for(op))
        for number, var in enumerate(op.outputs):
            base = operands[self._homes[number]] if number in self._homes else None
            result = Result(self, *type_of(var), None if base is None else base.lane)
            result.base, result.is_placeable = base, base is None and not result.is_tiny

    def write(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        code, (index, *args) = memory.code, operands
        chosen, blocks = index.load(()), []
        places = [self._place(memory, args, *each) for each in enumerate(destinations)]
        written = [x if isinstance(x, Buffer) and k not in self._homes else None for k, (x, _) in enumerate(places)]
        for body in self._bodies:
            with code.nested(is_fence=True) as block:
                for (place, _), result in zip(places, body.emit(memory, args, written, self._homes)):
                    if result is not None:
                        place.set(result)
            blocks.append(block)
        code.switch(chosen, blocks)
        return [(place.written() if isinstance(place, Buffer) else place.get(), spans) for place, spans in places]

    def _place(self, memory: Memory, args: Sequence[Any], number: int, destination: Any) -> tuple[Any, list[Span]]:
        node, code = self.results[number], memory.code
        if node.is_tiny:
            return _Variables(Registers.of(code, node.shape, node.dtype, lambda _: code.constant(0, node.dtype))), []
        if number in self._homes or destination is not None:
            return args[self._homes[number]] if number in self._homes else destination, []
        buffer, span = memory.allocate(node.plan, node.dtype)
        return buffer, [span]


translates("cond")(lambda op, index, *operands: _Branches(op, index, operands).results)


class _Callback(Control):
    def __init__(self, op: Op, operands: Sequence[Node]) -> None:
        super().__init__(operands)
        avals = [[atom.aval for atom in atoms] for atoms in (op.inputs, op.outputs)]
        self._callback = Callback(op.params["function"], *avals)
        for var in op.outputs:
            Result(self, *type_of(var))

    def emit(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        code, callback, scratch = memory.code, self._callback, memory.scratch
        span = scratch.take(max(1, callback.size))
        each = zip((*self.sources, *self.results), callback.offsets)
        buffers = [memory.row_major(scratch.pointer, x.shape, x.dtype, span[0] + offset) for x, offset in each]
        for buffer, array in zip(buffers, operands):
            write_all(memory, buffer, array.load)
        block = memory.row_major(scratch.pointer, (), BYTE, span[0])
        code.here("host", (_key(memory, callback), block.address))
        results: list[Held] = []
        for node, buffer in zip(self.results, buffers[len(operands) :]):
            copy, own = memory.allocate(plan_for(node.shape), node.dtype)
            write_all(memory, copy, buffer.written().load)
            results.append((copy.written(), [own]))
        memory.release([span])
        return results


def _key(memory: Memory, callback: Callback) -> Value:
    """An argument, so that equal kernels with other callbacks still share their code."""
    memory.keepalive.append(callback)
    return memory.argument(np.array([callback.key], np.uint64).view(np.uint32), (), I64).load(())


translates("pure_callback")(lambda op, *operands: _Callback(op, operands).results)
