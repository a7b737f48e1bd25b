"""Copying an array so that its vectors run along another axis, a square at a time, in registers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ..code.buffers import Buffer
from ..code.indices import Place, position
from ..code.instructions import Value
from .blocks import Range


def _turned(vectors: Sequence[Value]) -> Sequence[Value]:
    """Each stage exchanges the off-diagonal blocks of one size."""
    code, lanes, size = vectors[0].block.code, len(vectors), 1
    while size < lanes:
        low = tuple(lane if not lane & size else lanes + lane - size for lane in range(lanes))
        picks = low, tuple(pick + size for pick in low)
        pairs = [(vectors[row & ~size], vectors[row | size], picks[bool(row & size)]) for row in range(lanes)]
        vectors, size = [code.pure("shuffle", (a, b), a.dtype, pick, lanes) for a, b, pick in pairs], 2 * size
    return vectors


def write_turned(
    buffer: Buffer, element: Callable[[Place], Value], old: int, new: int, lanes: int, ranges: Sequence[Range]
) -> None:
    """``element`` suits vectors along the axis ``old``, and ``buffer`` along ``new``. Their ranges count vectors."""
    code, place = buffer.code, [0] * len(ranges)
    with contextlib.ExitStack() as loops:
        for axis in sorted(range(len(ranges)), key=lambda axis: (axis == old, axis == new)):
            step = lanes if axis in (old, new) else 1
            counter = loops.enter_context(code.loop(*ranges[axis], (0, (buffer.room[axis] - 1) // step)))
            place[axis] = position(counter) * step

        def moved(along_old: Any, along_new: Any) -> Place:
            return tuple(at + {old: along_old, new: along_new}.get(axis, 0) for axis, at in enumerate(place))

        lane = position(code.lane(lanes))
        for number, vector in enumerate(_turned([code.splat(element(moved(lane, k)), lanes) for k in range(lanes)])):
            buffer.store(moved(number, lane), vector)
