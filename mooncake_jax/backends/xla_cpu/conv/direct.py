"""Convolution as a sum of shifted products, for groups too narrow to fill a matrix product."""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .... import tuning
from ....numerics.geometry import Geometry, ceil_div
from ....target import Target
from ..barriers import fusion_barrier, row_major, uninlined_call
from . import costs
from .formulation import Formulation, gather_windows, move_axes, pad_axes, pad_input, total


@dataclasses.dataclass(frozen=True)
class Direct(Formulation):
    """The loops vectorise over the groups or over a group's outputs, whichever are more."""

    partitioned: bool = False  # if so, asking for a layout would have older versions of XLA gather the array

    def accepts(self, g: Geometry) -> bool:
        return g.inputs <= 16 and g.rank > 0

    def seconds(self, target: Target, g: Geometry, output: bool, gradient: bool) -> float:
        lanes, terms = max(g.groups, g.outputs), g.taps * g.inputs
        padded = g.batch * math.prod(axis.reach for axis in g.axes) * g.groups * g.inputs
        seconds = costs.setup(target) + costs.copy(padded, g.groups * g.inputs)
        if output:
            # A loop over blocks copies, and many inputs to a group are read one scalar at a time.
            seconds += costs.loop(g.elements("output"), terms, lanes) * (
                2 if terms > tuning.DIRECT_MOST_TERMS or g.inputs > 8 else 1
            )
        if gradient:
            sums = self.scratch(g, output, gradient)
            seconds += 1.5 * costs.loop(sums, math.prod(_tile(g)), lanes) + costs.loop(sums)
        return seconds

    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        return gradient * g.batch * math.prod(map(ceil_div, g.lengths, _tile(g))) * g.elements("filter")

    def is_inline(self, g: Geometry, gradient: bool) -> bool:
        return _is_cheap(g) and not gradient

    def prepare(self, g: Geometry, w: Array) -> Array:
        return _lanes_last(g, w)

    def pad(self, g: Geometry, x: Array) -> Array:
        return pad_input(g, move_axes(x, -2, -1))

    def output(self, g: Geometry, x: Array, w: Array) -> Array:
        return _lanes_last(g, _sum_of_taps(g, x, w))

    def correlate(self, g: Geometry, x: Array, dy: Array) -> Array:
        """Sum over each small tile of positions in one fused loop, then over the tiles.

        XLA vectorises neither a fused reduction over a leading axis nor a library one whose operands are slices.
        """
        tile = _tile(g)
        counts = [ceil_div(length, size) for length, size in zip(g.lengths, tile)]
        extra = [count * size - length for count, size, length in zip(counts, tile, g.lengths)]
        x = pad_axes(x, [(0, more * axis.stride) for more, axis in zip(extra, g.axes)])
        dy = pad_axes(_lanes_last(g, dy), [(0, more) for more in extra])
        dy = dy if self.partitioned else row_major(dy)
        steps = [size * axis.stride for size, axis in zip(tile, g.axes)]
        spans = [(count - 1) * step + axis.extent for count, step, axis in zip(counts, steps, g.axes)]

        def products(position: tuple[int, ...]) -> Array:
            met = x[:, *(slice(i * a.stride, i * a.stride + span) for i, a, span in zip(position, g.axes, spans))]
            # Broadcast first: XLA does not fuse a gather whose elements are used more than once.
            met = jnp.broadcast_to(_over_outputs(g, met), (*met.shape[:-1], *dy.shape[-2:]))
            weights = dy[:, *(slice(i, None, size) for i, size in zip(position, tile))]
            weights = weights.reshape(g.batch, -1, *(1,) * (g.rank + 1), *dy.shape[-2:])
            return gather_windows(g, met, counts, steps) * weights

        return fusion_barrier(total(products(position) for position in np.ndindex(tile))).sum((0, 1))

    def finish(self, g: Geometry, correlation: Array) -> Array:
        return _lanes_last(g, correlation)


def _lanes_last(g: Geometry, array: Array) -> Array:
    """Swap the trailing ``(groups, outputs)`` if the loops vectorise over the groups. Its own inverse."""
    return move_axes(array, -2, -1) if g.groups > g.outputs else array


def _over_outputs(g: Geometry, array: Array) -> Array:
    """Give an array that ends in ``groups`` an axis of size 1 where ``_lanes_last`` has the outputs."""
    return jnp.expand_dims(array, -2 if g.groups > g.outputs else -1)


def _is_cheap(g: Geometry) -> bool:
    """Whether a few products turn a small image into a much larger one, which is cheaper to redo than to store."""
    return g.taps * g.inputs <= min(9, tuning.DIRECT_MOST_TERMS) and g.outputs >= 4 * g.inputs


def _tile(g: Geometry) -> tuple[int, ...]:
    """A box of many output positions. It divides the output if a box at least half as large as allowed does."""
    tile: tuple[int, ...] = ()
    for length in reversed(g.lengths):
        room = min(tuning.DIRECT_MOST_POSITIONS // math.prod(tile), length)
        exact = max(size for size in range(1, room + 1) if length % size == 0)
        tile = (exact if 2 * exact >= room else ceil_div(length, ceil_div(length, room)), *tile)
    return tile


def _sum_of_taps(g: Geometry, x: Array, w: Array) -> Array:
    """The convolution of a padded input by ``w``, which may be any block of ``g``'s filter."""
    windows = w.shape[: g.rank]
    terms = math.prod(windows) * g.inputs
    if terms > tuning.DIRECT_MOST_TERMS:
        return _sum_of_blocks(g, x, w, terms)

    def shifted(x: Array, tap: tuple[int, ...]) -> Array:
        starts = [k * axis.dilation for k, axis in zip(tap, g.axes)]
        return x[:, *(slice(s, s + a.reach - a.extent + 1, a.stride) for s, a in zip(starts, g.axes))]

    def products(x: Array, w: Array) -> Array:
        return total(
            _over_outputs(g, shifted(x, tap)[..., channel, :]) * w[*tap, channel]
            for tap in np.ndindex(windows)
            for channel in range(g.inputs)
        )

    return fusion_barrier(products(x, w)) if _is_cheap(g) else uninlined_call(products, x, w)


def _sum_of_blocks(g: Geometry, x: Array, w: Array, terms: int) -> Array:
    """Loop over blocks of taps along the first axis that has several."""
    index, window = next((i, window) for i, window in enumerate(w.shape) if window > 1)
    block = max(tuning.DIRECT_MOST_TERMS * window // terms, 1)
    dilation, (count, rest) = g.axes[index].dilation, divmod(window, block)

    def block_sum(start: int | Array, size: int) -> Array:
        span = x.shape[index + 1] - (window - size) * dilation
        part = lax.dynamic_slice_in_dim(x, start * dilation, span, index + 1)
        return _sum_of_taps(g, part, lax.dynamic_slice_in_dim(w, start, size, index))

    first = block_sum(count * block, rest) if rest else jnp.zeros_like(x, shape=(g.batch, *g.lengths, *w.shape[-2:]))
    return lax.fori_loop(0, count, lambda i, y: y + block_sum(i * block, block), first)
