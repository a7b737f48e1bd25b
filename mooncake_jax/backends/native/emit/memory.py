"""Where a kernel's arrays lie: in XLA's buffers, in scratch memory, or in registers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .... import tuning
from ..arrays.nodes import Constant
from ..arrays.plans import Plan, Shape, shaping
from ..code.buffers import Buffer, Scratch, round_up, strides_for
from ..code.builder import Code
from ..code.indices import Place, Position, bounds, is_below, position
from ..code.instructions import I64, POINTER, Function, Value

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Registers:
    """A tiny array, as a value for each element in row-major order."""

    code: Code
    shape: Shape
    dtype: np.dtype
    elements: dict[Place, Value]
    lane = None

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

    def __init__(self, code: Code, argument_count: int, threads: int) -> None:
        self.code, self.scratch, self._threads = code, Scratch(code.pure("scratch", (), POINTER)), threads
        self.copied = 0  # elements that are only moved, as the kernel runs
        self.is_shared = False  # among threads, at the point that is being written
        self.constants: list[Any] = []
        self.keepalive: list[Any] = []
        self.tiles: dict[Hashable, Function] = {}
        self._argument_count = argument_count
        self._functions: dict[Hashable, tuple[Function, Scratch]] = {}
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

    def allocate(self, plan: Plan, dtype: np.dtype, order: Sequence[int] | None = None) -> tuple[Buffer, Span]:
        """The axis that is taken in vectors is innermost, and is padded to whole ones."""
        order = order or sorted(range(len(plan.shape)), key=lambda axis: axis == plan.lane)
        lanes = plan.lanes(self.code.lanes)
        room = tuple(round_up(size, lanes) if axis == plan.lane else size for axis, size in enumerate(plan.shape))
        span = self.scratch.take(max(1, math.prod(room)) * dtype.itemsize)
        strides, block = strides_for(room, order), self.code.block
        # A pointer of its own, so that the code of a task does not depend on where its arrays lie.
        pointer = self.code.pure("offset", (self.scratch.pointer, self.code.constant(span[0], I64)), POINTER, 1)
        return Buffer(pointer, dtype, plan.shape, room, strides, block, 0, self.scratch), span

    def allocate_stack(self, count: int, row: Plan, dtype: np.dtype) -> tuple[Buffer, Span]:
        return self.allocate(Plan((count, *row.shape), (), None if row.lane is None else row.lane + 1), dtype)

    def release(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.scratch.give_back(span)

    @contextlib.contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        before, self.copied = self.copied, 0
        yield
        self.copied = before + times * self.copied

    @property
    def is_apart(self) -> bool:
        """Whether even a loop for one thread becomes a function, which the equal layers of a network then share."""
        return shaping().is_network and not self.is_shared

    def chunks(self, steps: int, work: int, most: int = 64) -> int:
        """Into how many pieces to cut a loop for threads. Its size alone decides, so that sums do not vary."""
        wanted = 1 if self.is_shared else min(most, steps, steps * work // tuning.NATIVE_CHUNK_WORK)
        return 1 if wanted < 2 else -(-steps // -(-steps // wanted))

    @contextlib.contextmanager
    def in_parallel(self, count: int) -> Iterator[Value]:
        """Steps that may run at once. What one allocates is its worker's own, and lasts no longer than it does."""
        code, outer = self.code, self.scratch
        base, stride = code.here("copy", (outer.pointer,), POINTER), code.here("copy", (), I64)

        def workers() -> int:
            return min(self._threads, count, max(2, tuning.NATIVE_WORKERS_BYTES // max(inner.size, 1)))

        with code.parallel(count, workers) as (counter, worker):
            inner: Scratch = Scratch(code.pure("offset", (base, worker * stride), POINTER, 1))
            self.scratch, self.is_shared = inner, True
            yield counter
        self.scratch, self.is_shared = outer, False
        span = outer.take(max(1, workers() * inner.size))
        outer.give_back(span)
        base.op, base.args, base.detail = "offset", (outer.pointer, code.constant(span[0] + inner.margin, I64)), 1
        stride.args = (code.constant(inner.size, I64),)

    def once_for(self, key: Hashable, arrays: Sequence[Array], write: Callable[[list[Any]], Any]) -> None:
        """``write(arrays)``, as a function that is written only once for this key and these layouts."""
        code, outer = self.code, self.scratch
        parts = [[x.address] if isinstance(x, Buffer) else [*x.elements.values()] for x in arrays]
        key = key, *((x.room, x.strides) if isinstance(x, Buffer) else None for x in arrays)
        if key not in self._functions:
            with code.function([POINTER, *(value.dtype for part in parts for value in part)]) as function:
                given = iter(function.parameters)
                self.scratch = Scratch(next(given))
                write(
                    [
                        x.written(pointer=next(given), start=0, scratch=None)
                        if isinstance(x, Buffer)
                        else Registers.of(code, x.shape, x.dtype, lambda _: next(given))
                        for x in arrays
                    ]
                )
            self._functions[key], self.scratch = (function, self.scratch), outer
        function, inner = self._functions[key]
        outer.give_back(span := outer.take(max(1, inner.size)))
        base = code.pure("offset", (outer.pointer, code.constant(span[0] + inner.margin, I64)), POINTER, 1)
        code.call(function, [base, *itertools.chain(*parts)])

    @contextlib.contextmanager
    def tasks(self, count: int, work: int) -> Iterator[Position]:
        """A loop of independent steps, which threads share if there is enough of it. ``work`` is that of one step."""
        code, chunks = self.code, self.chunks(count, work, 256)
        each = -(-count // chunks)
        with contextlib.ExitStack() as loops:
            chunk = loops.enter_context(self.in_parallel(chunks)) if chunks > 1 or (self.is_apart and count == 1) else 0
            start = chunk * each if chunks > 1 else code.constant(0, I64)
            stop = code.apply("min", start + each, count)
            yield position(loops.enter_context(code.loop(start, stop, (0, count - 1))))
