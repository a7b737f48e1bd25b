"""Arrays in memory. Every load and store is made here, and none can leave its buffer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .... import tuning
from .builder import Code
from .indices import Place, Position, bounds, by_lane, clamped, is_within, lanes_of, terms_of, value_of
from .instructions import BOOL, BYTE, I64, POINTER, Block, Value

ALIGNMENT = 64
# A load may stray this many bytes from a buffer in scratch memory, which is cheaper than masking it. What it finds
# there is always discarded.
_MOST_MARGIN = 4096
# Up to this step between lanes, a wider load and a shuffle beat a gather.
_MOST_SHUFFLED_STEP = 4


class Scratch:
    """The kernel's working memory, which XLA allocates. Offsets are fixed when the code is generated."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer
        self.margin = 0  # before and after all the buffers
        self._end = 0
        self._gaps: list[tuple[int, int]] = []

    @property
    def size(self) -> int:
        return self._end + 2 * self.margin

    def take(self, size: int) -> tuple[int, int]:
        size = round_up(size, ALIGNMENT)
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size or gap[1] == self._end]
        start, stop = min(fitting, key=lambda gap: (gap[1] - gap[0] < size, gap[1] - gap[0]), default=(self._end,) * 2)
        self._gaps = [gap for gap in self._gaps if gap[0] != start] + [(start + size, stop)] * (start + size < stop)
        self._end = max(self._end, start + size)
        return start, start + size

    def give_back(self, span: tuple[int, int]) -> None:
        touching = [span, *(gap for gap in self._gaps if gap[0] == span[1] or gap[1] == span[0])]
        self._gaps = [gap for gap in self._gaps if gap not in touching]
        self._gaps.append((min(start for start, _ in touching), max(stop for _, stop in touching)))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def strides_for(room: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """``order`` lists the axes from the outermost in."""
    return tuple(math.prod(room[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(room)))


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of an array, in one state: loads through the same object are shared, and are moved out of loops."""

    pointer: Value
    dtype: np.dtype
    shape: tuple[int, ...]
    room: tuple[int, ...]  # the shape with any padding, which may be read and written freely
    strides: tuple[int, ...]  # in elements
    block: Block  # where it came to hold what it does
    start: Position = 0  # in bytes from the pointer
    scratch: Scratch | None = None  # if it lies there
    is_part: bool = False  # only some of its places are in memory, so a load may not move to where it is not needed

    @property
    def code(self) -> Code:
        return self.block.code

    @property
    def address(self) -> Value:
        return self.code.pure("offset", (self.pointer, value_of(self.code, self.start)), POINTER, 1)

    @property
    def lane(self) -> int | None:
        """The axis along which its elements are neighbours."""
        return next((axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis] == 1), None)

    @property
    def is_far(self) -> bool:
        """Whether it is too large to be in a core's own cache."""
        return math.prod(self.shape) * self.dtype.itemsize >= tuning.NATIVE_LEAST_FETCHED

    def is_at(self, other: Any) -> bool:
        return type(other) is Buffer and self.pointer is other.pointer and self.start == other.start

    def written(self, **changes: Any) -> Buffer:
        """The same memory, as it is from here on."""
        return dataclasses.replace(self, block=self.code.block, **changes)

    def address_of(self, place: Place) -> Value:
        pointer, displacement = self._address(self.offset(place))
        return self.code.pure("offset", (pointer, self.code.constant(displacement, I64)), POINTER, 1)

    def row(self, at: Position) -> Buffer:
        low, high = bounds(at)
        assert low >= 0 and high < self.shape[0]
        start = self.start + at * self.strides[0] * self.dtype.itemsize
        return dataclasses.replace(
            self, shape=self.shape[1:], room=self.room[1:], strides=self.strides[1:], start=start
        )

    def reshaped(self, shape: tuple[int, ...]) -> Buffer:
        assert self.is_row_major
        return dataclasses.replace(self, shape=shape, room=shape, strides=strides_for(shape, range(len(shape))))

    def merged(self, start: int, stop: int) -> Buffer | None:
        """With these axes as one, if they lie so."""
        axes = [axis for axis in range(start, stop) if self.shape[axis] > 1] or [start]
        if any(self.strides[a] != self.strides[b] * self.shape[b] for a, b in itertools.pairwise(axes)):
            return None
        shape = (*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])
        strides = (*self.strides[:start], self.strides[axes[-1]], *self.strides[stop:])
        return dataclasses.replace(self, shape=shape, room=shape, strides=strides)

    @property
    def is_row_major(self) -> bool:
        wanted = strides_for(self.shape, range(len(self.shape)))
        return all(size == 1 or stride == step for size, stride, step in zip(self.shape, self.strides, wanted))

    def load(self, place: Place, is_changing: bool = False) -> Value:
        """Anything at all for a place outside the array. ``is_changing`` is for a buffer that is being written."""
        code, place, dtype = self.code, self._not_far(place), BYTE if self.dtype == BOOL else self.dtype
        offset = self.offset(place)
        (first, step), lanes = by_lane(offset), lanes_of(offset)

        def made(op: str, args: Sequence[Value], displacement: int, lanes: int) -> Value:
            if is_changing or self.is_part:
                return code.here(op, args, dtype, displacement, lanes)
            return code.pure(op, args, dtype, displacement, lanes, since=self)

        is_safe = self._may_read(offset)
        if step and abs(step) <= _MOST_SHUFFLED_STEP and (is_safe or step == 1):
            pointer, displacement = self._address(first + min(step, 0) * (lanes - 1))
            masks = () if is_safe else (code.splat(self._is_inside(place), lanes),)
            value = made("load", (pointer, *masks), displacement, abs(step) * (lanes - 1) + 1)
            if step != 1:
                picks = tuple(range(0, value.lanes, abs(step)))
                value = code.pure("shuffle", (value,), dtype, picks if step > 0 else picks[::-1], lanes)
        else:
            offset = offset if is_safe else clamped(code, value_of(code, offset), self._last)
            pointer, displacement = self._address(offset)
            value = made("gather" if pointer.lanes > 1 else "load", (pointer,), displacement, pointer.lanes)
        return value.to(self.dtype)

    def store(self, place: Place, value: Value, only_if: Value | None = None) -> None:
        """Nothing is stored at a place outside the array."""
        code, offset = self.code, self.offset(place)
        mask = self._is_inside(place) if only_if is None else self._is_inside(place) & only_if
        if mask.is_constant(False):
            return
        (first, step), lanes = by_lane(offset), lanes_of(offset)
        pointer, displacement = self._address(first if step == 1 else offset)
        # A mask that is the same in every lane becomes a branch, as a masked store is several times slower on AMD.
        masks = () if mask.op == "const" else (mask if pointer.lanes == mask.lanes == 1 else code.splat(mask, lanes),)
        value = code.splat(value.to(BYTE) if self.dtype == BOOL else value, lanes)
        code.here("scatter" if pointer.lanes > 1 else "store", (pointer, value, *masks), detail=displacement)

    def prefetch(self, place: Place) -> None:
        """Ask for the cache line of an element. A place outside the array does no harm."""
        pointer, displacement = self._address(self.offset(place))
        self.code.here("prefetch", (pointer,), detail=displacement)

    @property
    def _last(self) -> int:
        return self.offset(tuple(size - 1 for size in self.room))

    def offset(self, place: Place) -> Position:
        return sum(at * stride for at, stride in zip(place, self.strides, strict=True))

    def _is_inside(self, place: Place) -> Value:
        tests = (is_within(self.code, at, 0, size) for at, size in zip(place, self.room))
        return functools.reduce(operator.and_, tests, self.code.constant(True, BOOL))

    def _reach(self, offset: Position) -> int:
        """How many bytes outside it may be."""
        low, high = bounds(offset)
        return max(-low, high - self._last, 0) * self.dtype.itemsize

    def _not_far(self, place: Place) -> Place:
        """A masked load from a page that is not mapped is safe, but takes a hundred times as long."""
        if self._reach(self.offset(place)) <= _MOST_MARGIN:
            return place
        is_kept = lambda at, size: lanes_of(at) > 1 or 0 <= bounds(at)[0] <= bounds(at)[1] < size
        each = zip(place, self.room)
        return tuple(at if is_kept(at, n) else clamped(self.code, value_of(self.code, at), n - 1) for at, n in each)

    def _may_read(self, offset: Position) -> bool:
        reach = self._reach(offset)
        if reach and self.scratch is not None and reach <= _MOST_MARGIN:
            self.scratch.margin = max(self.scratch.margin, round_up(reach, ALIGNMENT))
            return True
        return not reach

    def _address(self, offset: Position) -> tuple[Value, int]:
        """A pointer, or a vector of them, and a displacement in bytes. Neighbouring accesses share the pointer."""
        total, pointer = self.start + offset * self.dtype.itemsize, self.pointer
        for value, times in sorted(terms_of(total), key=lambda term: (term[0].lanes, term[0].block.depth)):
            assert value.dtype == I64
            pointer = self.code.pure("offset", (pointer, value), POINTER, times)
        return pointer, total.constant if terms_of(total) else total
