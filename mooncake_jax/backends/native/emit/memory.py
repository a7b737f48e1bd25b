"""Where a kernel's arrays lie: in XLA's buffers, in scratch memory, or in registers."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays.nodes import Constant
from ..arrays.plans import Plan, Shape, plan_for
from ..code.buffers import Buffer, Scratch, round_up, strides_for
from ..code.builder import Code
from ..code.indices import Place, bounds, is_below
from ..code.instructions import POINTER, Value

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Registers:
    """A tiny array, as a value for each element in row-major order."""

    code: Code
    shape: Shape
    dtype: np.dtype
    elements: dict[Place, Value]

    @staticmethod
    def of(code: Code, shape: Shape, dtype: np.dtype, element: Callable[[Place], Value]) -> Registers:
        return Registers(code, shape, dtype, {at: element(at) for at in itertools.product(*map(range, shape))})

    def load(self, place: Place) -> Value:
        if (found := self.elements.get(place)) is not None:
            return found
        if not self.elements:
            return self.code.constant(0, self.dtype)
        axis = next(axis for axis, at in enumerate(place) if type(at) is not int or not 0 <= at < self.shape[axis])
        low, high = (min(max(end, 0), self.shape[axis] - 1) for end in bounds(place[axis]))
        *others, value = (self.load((*place[:axis], at, *place[axis + 1 :])) for at in range(low, high + 1))
        for at, other in reversed(list(enumerate(others, low))):
            value = is_below(self.code, place[axis], at + 1).where(other, value)
        return value


Array = Buffer | Registers


class Memory:
    """That of one kernel. Its large constants follow its other arguments."""

    def __init__(self, code: Code, argument_count: int) -> None:
        self.code, self.scratch = code, Scratch(code)
        self.constants: list[Any] = []
        self.keepalive: list[Any] = []
        self._argument_count = argument_count
        self._numbers: dict[int, int] = {}  # of the constants, by identity

    def external(self, kind: str, number: int, shape: Shape, dtype: np.dtype) -> Buffer:
        """An ``"argument"`` or a ``"result"`` of the kernel."""
        with self.code.inside(self.code.root):
            return self.row_major(self.code.pure(kind, (), POINTER, number), shape, dtype)

    def row_major(self, pointer: Value, shape: Shape, dtype: np.dtype, start: int = 0) -> Buffer:
        return Buffer(pointer, dtype, shape, shape, strides_for(shape, range(len(shape))), self.code.block, start)

    def constant(self, node: Constant) -> Array:
        if node.is_tiny:
            is_key = jax.dtypes.issubdtype(getattr(node.value, "dtype", node.dtype), jax.dtypes.prng_key)
            with jax.ensure_compile_time_eval():
                value = np.array(jax.random.key_data(node.value)).view(node.dtype) if is_key else node.value
            numbers = np.asarray(value).astype(node.dtype).reshape(node.shape)
            return Registers.of(
                self.code, node.shape, node.dtype, lambda at: self.code.constant(numbers[at], node.dtype)
            )
        return self.argument(node.value, node.shape, node.dtype)

    def argument(self, constant: Any, shape: Shape, dtype: np.dtype) -> Buffer:
        number = self._numbers.setdefault(id(constant), len(self.constants))
        self.constants[number : number + 1] = [constant]
        return self.external("argument", self._argument_count + number, shape, dtype)

    def allocate(self, plan: Plan, dtype: np.dtype) -> tuple[Buffer, Span]:
        """The axis that is taken in vectors is innermost, and is padded to whole ones."""
        order = sorted(range(len(plan.shape)), key=lambda axis: axis == plan.lane)
        lanes = plan.lanes(self.code.lanes)
        room = tuple(round_up(size, lanes) if axis == plan.lane else size for axis, size in enumerate(plan.shape))
        span = self.scratch.take(max(1, math.prod(room)) * dtype.itemsize)
        strides, block = strides_for(room, order), self.code.block
        return Buffer(self.scratch.pointer, dtype, plan.shape, room, strides, block, span[0], self.scratch), span

    def allocate_stack(self, count: int, row: Plan, dtype: np.dtype) -> tuple[Buffer, Span]:
        return self.allocate(Plan((count, *row.shape), (), None if row.lane is None else row.lane + 1), dtype)

    def allocate_like(self, shape: Shape, lane: int | None, dtype: np.dtype, is_stacked: bool) -> tuple[Buffer, Span]:
        if is_stacked and len(shape) > 1:
            return self.allocate_stack(shape[0], plan_for(shape[1:]), dtype)
        return self.allocate(plan_for(shape, lane), dtype)

    def release(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.scratch.give_back(span)
