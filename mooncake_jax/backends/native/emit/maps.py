"""A function of lazy arrays, applied to each row of some by whichever thread is free."""

import functools
from collections.abc import Sequence
from typing import Any

from ..arrays.nodes import Input, Node, Result
from .bodies import Body
from .control import Held, Holder, with_rows
from .memory import Memory

_PLENTY = 2**30  # of work in a step, which its caller has sized


class _Map(Holder):
    def __init__(self, function: functools.partial[Node], shared: Sequence[Node], stacks: Sequence[Node]) -> None:
        key = function.func, *function.args, *((x.shape, x.dtype) for x in (*shared, *stacks))
        super().__init__([*shared, *(stacks := [*map(with_rows, stacks)])], key)
        inputs = [Input(x.shape, x.dtype, x.plan.lane) for x in shared]
        inputs += [Input(x.shape[1:], x.dtype, x.plan.lane - 1 if x.plan.lane else None) for x in stacks]
        self._row, self._count, self._shared = function(*inputs), stacks[0].shape[0], len(shared)
        self._body = Body(inputs, [self._row])
        lane = self._row.plan.lane
        Result(
            self, (self._count, *self._row.shape), self._row.dtype, None if lane is None else lane + 1
        ).is_placeable = True

    def write(self, memory: Memory, operands: Sequence[Any], destinations: Sequence[Any]) -> list[Held]:
        arrays, (stack,), spans = operands, destinations, []
        if stack is None:
            stack, span = memory.allocate_stack(self._count, self._row.plan, self._row.dtype)
            spans.append(span)
        with memory.tasks(self._count, _PLENTY) as at:
            rows = [x.row(at) for x in arrays[self._shared :]]
            self._body.emit(memory, [*arrays[: self._shared], *rows], [stack.row(at)])
        return [(stack.written(), spans)]


def mapped(function: functools.partial[Node], shared: Sequence[Node], stacks: Sequence[Node]) -> Node:
    """``function(*shared, *rows)`` for each row of the ``stacks``, stacked. Its temporaries stay in the cache."""
    return _Map(function, shared, stacks).results[0]
