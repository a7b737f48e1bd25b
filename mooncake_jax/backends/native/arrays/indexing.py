"""Reads and writes at places that are data. An index that is out of range is clamped or dropped, as XLA has it."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ....ir.program import Op
from ..code.indices import Place, Position, clamped, is_within
from ..code.instructions import BOOL, I64, Value
from ..scalars import arithmetic
from .nodes import Formula, Node, Read, Update
from .plans import plan_in_order
from .translation import BFLOAT16, filled, scalar, translates

Combine = Callable[[Value, Value], Value]
Corner = Callable[[Read], tuple[Sequence[Position], Value]]  # where a window starts, and whether it is written

_COMBINES: dict[str, Any] = {"scatter": None, "scatter-add": arithmetic.add, "scatter-sub": operator.sub}
_COMBINES |= {"scatter-mul": arithmetic.multiply, "scatter-min": arithmetic.minimum, "scatter-max": arithmetic.maximum}
# An array of no more elements than this is computed anew, and not updated in place.
_MOST_REWRITTEN = 32


def _starts(read: Read, indices: Sequence[Node], whole: Sequence[int], window: Sequence[int]) -> list[Position]:
    each = zip(indices, whole, window, strict=True)
    return [clamped(read.code, read(index, ()), size - part) if size > part else 0 for index, size, part in each]


@translates("dynamic_slice")
def _dynamic_slice(op: Op, x: Node, *indices: Node) -> Node:
    shape = op.outputs[0].aval.shape

    def moved(read: Read, place: Place) -> Place:
        return tuple(map(operator.add, place, _starts(read, indices, x.shape, shape)))

    node = Formula(shape, x.dtype, [x, *indices], lambda read, place: read(x, moved(read, place)), 1, x.lane, True)
    node.moved = moved
    return node


@translates("dynamic_update_slice")
def _dynamic_update_slice(op: Op, x: Node, new: Node, *indices: Node) -> Node:
    corner = lambda read: (_starts(read, indices, x.shape, new.shape), read.code.constant(True, BOOL))
    return new if new.shape == x.shape else _with_window(x, new, range(len(x.shape)), indices, corner, None)


def _with_window(
    x: Node, new: Node, axes: Sequence[int | None], indices: Sequence[Node], corner: Corner, combine: Combine | None
) -> Node:
    """``axes`` has, for each axis of ``new``, that of ``x``; or ``None`` for one of size 1."""
    if new.size == 0:
        return x
    extents = dict(zip(axes, new.shape))

    def element(read: Read, place: Place) -> Value:
        starts, is_written = corner(read)
        inner = [*map(operator.sub, place, starts)]
        for axis, at in enumerate(inner):
            if extents.get(axis, 1) < x.shape[axis]:
                is_written &= is_within(read.code, at, 0, extents.get(axis, 1))
        if is_written.is_constant(False):
            return read(x, place)
        value = read(new, tuple(0 if axis is None else inner[axis] for axis in axes))
        if combine is None and is_written.is_constant(True):
            return value
        return is_written.where(value if combine is None else combine(read(x, place), value), read(x, place))

    def write(read: Read, place: Place) -> tuple[Place, Value, Value]:
        (starts, is_written), inner = corner(read), dict(zip(axes, place))
        return tuple(start + inner.get(axis, 0) for axis, start in enumerate(starts)), read(new, place), is_written

    if 2 * new.size >= x.size or x.size <= _MOST_REWRITTEN:
        return Formula(x.shape, x.dtype, [x, new, *indices], element, 3, x.lane)
    return Update(x, new.plan, [new, *indices], write, combine)


class _Windows:
    """What a gather and a scatter share: for each place in the small array, the place in the ``whole`` one."""

    def __init__(self, whole: Node, indices: Node, shape: Sequence[int], numbers: Sequence[Sequence[int]]) -> None:
        self.window_axes, dropped, self._indexed, whole_batch, index_batch = numbers
        self._whole, self._indices, self._paired = whole, indices, list(zip(whole_batch, index_batch))
        self._batch_axes = [axis for axis in range(len(shape)) if axis not in self.window_axes]
        kept = [axis for axis in range(len(whole.shape)) if axis not in (*dropped, *whole_batch)]
        self.axes = [*map(dict(zip(self.window_axes, kept)).get, range(len(shape)))]
        self._extents = dict(zip(self.axes, shape))

    def corner(self, read: Read, place: Place) -> tuple[list[Position], Value]:
        """Where the window starts once it has been moved into range, and whether it was there already."""
        batch, starts = [place[axis] for axis in self._batch_axes], [0] * len(self._whole.shape)
        fits = read.code.constant(True, BOOL)
        for axis, other in self._paired:
            starts[axis] = batch[other]
        for number, axis in enumerate(self._indexed):
            index, last = read(self._indices, (*batch, number)), self._whole.shape[axis] - self._extents.get(axis, 1)
            starts[axis] = clamped(read.code, index, last)
            fits &= (index.to(I64) >= 0) & (index.to(I64) <= last)
        return starts, fits

    def locate(self, read: Read, place: Place) -> tuple[Place, Value]:
        (starts, fits), inner = self.corner(read, place), dict(zip(self.axes, place))
        return tuple(start + inner.get(axis, 0) for axis, start in enumerate(starts)), fits


@translates("gather")
def _gather(op: Op, x: Node, indices: Node) -> Node:
    shape, is_filled = op.outputs[0].aval.shape, op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = op.params["fill_value"] if is_filled and op.outputs[0].aval.dtype == x.dtype else 2**64 - 1
    if is_filled and op.outputs[0].aval.dtype == BFLOAT16:
        fill = int(np.array(op.params["fill_value"], BFLOAT16).view(x.dtype))
    if x.size == 0:
        return filled(scalar(fill if is_filled else 0, x.dtype), shape)
    windows = _Windows(x, indices, shape, op.params["dimension_numbers"])

    def element(read: Read, place: Place) -> Value:
        found, fits = windows.locate(read, place)
        return fits.where(read(x, found), fill) if is_filled else read(x, found)

    lane = windows.axes.index(x.lane) if x.lane is not None and x.lane in windows.axes else None
    is_rows = lane is not None and shape[lane] >= 16  # then the index is read once for many vectors
    return Formula(shape, x.dtype, [x, indices], element, 2 if is_rows else 16, lane)


@translates(*_COMBINES)
def _scatter(op: Op, x: Node, indices: Node, new: Node) -> Node:
    if x.size == 0 or new.size == 0:
        return x
    windows, combine = _Windows(x, indices, new.shape, op.params["dimension_numbers"]), _COMBINES[op.name]
    is_clipped = op.params["mode"] == lax.GatherScatterMode.CLIP

    def corner(read: Read) -> tuple[Sequence[Position], Value]:
        starts, fits = windows.corner(read, (0,) * len(new.shape))
        return starts, fits | is_clipped

    def write(read: Read, place: Place) -> tuple[Place, Value, Value]:
        found, fits = windows.locate(read, place)
        return found, read(new, place), fits | is_clipped

    def element(read: Read, place: Place) -> Value:
        value = read(x, place)
        for each in itertools.product(*map(range, new.shape)):
            found, update, is_written = write(read, each)
            for at, here in zip(found, place):
                is_written &= is_within(read.code, at - here, 0, 1)
            value = is_written.where(update if combine is None else combine(value, update), value)
        return value

    if all(size == 1 for size in indices.shape[:-1]):
        return _with_window(x, new, windows.axes, [indices], corner, combine)
    if x.is_tiny and x.size * new.size <= 256:
        return Formula(x.shape, x.dtype, [x, indices, new], element, 2 * new.size)
    # In row-major order, so that among updates of one element the last wins, as it does in XLA.
    return Update(x, plan_in_order(new.shape, windows.window_axes), [indices, new], write, combine)
