"""How to visit every element of a shape: which axes are loops, which is taken in vectors, and which are written out."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .... import tuning
from ..code.indices import Place, Position

Shape = tuple[int, ...]
MATRICES_IN_VECTOR = 16  # so many small ones fill whole vectors, which none of their own axes would


class Shaping(NamedTuple):
    """What plans depend on, besides shapes."""

    vector_bits: int = 256
    # In a network a short leading axis is a batch, and gains nothing by being written out. Elsewhere it may be x, y, z.
    is_network: bool = False
    tiny_side: int = tuning.NATIVE_TINY_SIDE
    bfloat16_dot: str = ""


_shaping = contextvars.ContextVar("shaping", default=Shaping())  # noqa: B039  (it is immutable)
shaping = _shaping.get


@contextlib.contextmanager
def shaped_for(chosen: Shaping) -> Iterator[None]:
    token = _shaping.set(chosen)
    try:
        yield
    finally:
        _shaping.reset(token)


def is_tiny(shape: Shape) -> bool:
    """Whether such an array is better held as separate numbers."""
    size = math.prod(shape)
    return size == 0 or (size <= tuning.NATIVE_MOST_UNROLLED and max(shape, default=1) <= shaping().tiny_side)


class Plan(NamedTuple):
    shape: Shape
    loops: tuple[int, ...]  # axes, from the outermost in; the others are written out
    lane: int | None = None  # the last of the loops, if it takes a vector at a time
    width: int = 0  # of that vector, if it is not the shortest that holds the axis

    def lanes(self, most: int) -> int:
        return 1 if self.lane is None else self.width or min(most, 1 << (self.shape[self.lane] - 1).bit_length())

    def counts(self, most_lanes: int) -> tuple[int, ...]:
        """The steps of each loop. A single vector needs none."""
        counts = [self.shape[axis] for axis in self.loops]
        if self.lane is not None and (vectors := -(-counts.pop() // self.lanes(most_lanes))) > 1:
            counts.append(vectors)
        return tuple(counts)

    @property
    def unrolled(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.loops)

    @property
    def kind(self) -> tuple[Shape, bool]:
        """Plans of one kind can share their loops."""
        return tuple(self.shape[axis] for axis in self.loops), self.lane is None

    def places(self, positions: Sequence[Position]) -> Iterator[Place]:
        """Those of one step, given where each loop stands."""
        at = dict(zip(self.loops, positions, strict=True))
        return itertools.product(*([at[axis]] if axis in at else range(size) for axis, size in enumerate(self.shape)))


def _lane_axis(shape: Shape) -> int:
    """The last, unless that is short and an earlier one fills vectors much better, as ``vmap``'s does."""
    lane = len(shape) - 1
    for axis in reversed(range(lane)):
        is_longer = shape[axis] >= 4 * shape[lane] or shape[lane] <= tuning.NATIVE_TINY_SIDE < shape[axis]
        if shape[lane] == 1 or (shape[lane] < 16 and is_longer):
            lane = axis
    return lane


def _short_axes(shape: Shape, axes: Sequence[int]) -> set[int]:
    """Those among ``axes`` to write out."""
    most, count, short = tuning.NATIVE_MOST_UNROLLED, 1, set()
    for axis in sorted(reversed(axes), key=lambda axis: shape[axis]):
        count *= shape[axis]
        if shape[axis] <= 2 * tuning.NATIVE_TINY_SIDE and count <= (most if shape[axis] <= 4 else most // 2 + 4):
            short.add(axis)
    return short


def plan_for(shape: Shape, lane: int | None = None) -> Plan:
    """``lane`` is the axis along which the data already lies, if that is known."""
    return _plan_for(shape, lane, shaping(), tuning.overrides)


@functools.lru_cache(maxsize=4096)
def _plan_for(shape: Shape, lane: int | None, chosen: Shaping, _: object) -> Plan:
    if is_tiny(shape):
        return Plan(shape, ())
    if len(shape) > 1 and shape[0] == MATRICES_IN_VECTOR > max(shape[1:]):
        lane = 0
    elif lane is None or shape[lane] <= tuning.NATIVE_TINY_SIDE:
        lane = _lane_axis(shape)
    others = [axis for axis in range(len(shape)) if axis != lane]
    is_long = chosen.is_network and lane == row_major_lane(shape)
    short = {axis for axis in others if shape[axis] == 1} if is_long else _short_axes(shape, others)
    return Plan(shape, (*(axis for axis in others if axis not in short), lane), lane)


def plan_with(shape: Shape, lane: int, unrolled: Collection[int]) -> Plan:
    loops = (axis for axis, size in enumerate(shape) if size > 1 and axis != lane and axis not in unrolled)
    return Plan(shape, (*loops, lane), lane) if shape[lane] > 1 else Plan(shape, tuple(loops))


def plan_in_order(shape: Shape, independent: Sequence[int]) -> Plan:
    """Row-major order. Only along one of the ``independent`` axes may several elements be taken at once."""
    loops = [axis for axis, size in enumerate(shape) if size > 1]
    if loops and loops[-1] in independent and shape[loops[-1]] > tuning.NATIVE_TINY_SIDE:
        return Plan(shape, tuple(loops), loops[-1])
    count = 1
    while loops and (count := count * shape[loops[-1]]) <= 16 and shape[loops[-1]] <= tuning.NATIVE_TINY_SIDE:
        loops.pop()
    return Plan(shape, tuple(loops))


def row_major_lane(shape: Shape) -> int | None:
    """For an array that XLA has laid out: its last axis, if that fills enough of a vector."""
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    return last if last is not None and shape[last] >= 8 else None
