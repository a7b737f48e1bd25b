"""The geometry of sliding windows, and pooling as a linear map on shifted slices.

Max pooling is split into a search and a linear map. `extreme_pool` finds each window's *winner*, the place
of its maximum; `pick` reads an array at those places, which gives the value and the tangent alike; and
`spread`, the transpose of `pick`, gives the cotangent. Sum pooling is the same without a winner.
A *tap* is one position in a window.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import tuning

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """The geometry of `lax.reduce_window`, with an entry for every axis of the operand."""

    shape: Shape  # of the operand
    size: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    base_dilation: Shape

    @staticmethod
    def of(shape: Shape, params: Any) -> "Window":
        """From the parameters of one of JAX's window ops."""
        ones = (1,) * len(shape)
        dilations = params.get("window_dilation", ones), params.get("base_dilation", ones)
        return Window(shape, params["window_dimensions"], params["window_strides"], params["padding"], *dilations)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def extent(self) -> Shape:
        """The length that one window spans along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation))

    @property
    def dilated_shape(self) -> Shape:
        return tuple(max((n - 1) * b + 1, 0) for n, b in zip(self.shape, self.base_dilation))

    @property
    def out_shape(self) -> Shape:
        axes = zip(self.dilated_shape, self.padding, self.extent, self.stride)
        return tuple(max((n + low + high - extent) // step + 1, 0) for n, (low, high), extent, step in axes)

    @property
    def reach(self) -> Shape:
        """The length from the first window's first tap to the last window's first tap."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.out_shape, self.stride))

    @property
    def overlap(self) -> Shape:
        """How many windows may cover one element, along each axis."""
        return tuple(-(-extent // step) for extent, step in zip(self.extent, self.stride))

    @property
    def has_gaps(self) -> bool:
        """Whether some elements may lie under no window."""
        if not all(isinstance(n, int) for n in self.shape):
            return True
        covered = (len(np.unique(self.places(axis)[self.inside(axis)])) for axis in range(len(self.shape)))
        return any(count < n for count, n in zip(covered, self.shape))

    @property
    def unrollable(self) -> bool:
        """Whether the kernels of this module are the quick way to pool."""
        return self._is_short(self.size)

    @property
    def spreadable(self) -> bool:
        """Whether `spread` is quick, as it is for long windows too if they hardly overlap."""
        return self._is_short(tuple(map(min, self.size, self.overlap)))

    def _is_short(self, sides: Shape) -> bool:
        known = all(isinstance(n, int) for n in self.shape)
        return known and not self.empty and max(sides, default=1) <= tuning.POOL_LONGEST_SIDE

    @property
    def empty(self) -> bool:
        return 0 in self.shape + self.out_shape

    @property
    def tap_dtype(self) -> np.dtype:
        """An integer type for the numbers of the taps."""
        return np.dtype(np.int8 if self.taps < 127 else np.int32)

    def pad(self, x: Array, fill: Any) -> Array:
        """`x` as the windows see it: dilated and padded."""
        config = [(low, high, b - 1) for (low, high), b in zip(self.padding, self.base_dilation)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), config)

    def unpad(self, padded: Array) -> Array:
        """The transpose of `pad`, for an array that may stop short of the high edge."""
        axes = zip(self.padding, self.dilated_shape, padded.shape)
        config = [(-low, n + low - have, 0) for (low, _), n, have in axes]
        dilated = lax.pad(padded, np.zeros((), padded.dtype), config)
        return lax.slice(dilated, (0,) * dilated.ndim, dilated.shape, self.base_dilation)

    def places(self, axis: int) -> np.ndarray:
        """Where along the padded `axis` each tap of each window lies: `(windows, taps)`."""
        starts = np.arange(self.out_shape[axis]) * self.stride[axis]
        return starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis]

    def inside(self, axis: int) -> np.ndarray:
        """Which of `places` hold an element of the operand rather than padding."""
        place = self.places(axis) - self.padding[axis][0]
        return (place >= 0) & (place < self.dilated_shape[axis]) & (place % self.base_dilation[axis] == 0)

    def stages(self) -> list["Window"]:
        """Windows that pool as this one does when applied in turn.

        The last axis goes first, so that a tie still falls to the first tap in row-major order.
        """
        if self.taps <= tuning.POOL_MOST_TAPS:
            return [self]
        stages, shape = [], self.shape
        for axis in reversed(range(len(shape))):
            stage = replace(self._along(axis), shape=shape)
            if stage.taps > 1 or stage.stride[axis] > 1 or stage.base_dilation[axis] > 1 or any(stage.padding[axis]):
                stages.append(stage)
                shape = stage.out_shape
        return stages

    def _along(self, axis: int) -> "Window":
        def only(values: tuple, neutral: Any) -> tuple:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        return Window(
            self.shape,
            only(self.size, 1),
            only(self.stride, 1),
            only(self.padding, (0, 0)),
            only(self.dilation, 1),
            only(self.base_dilation, 1),
        )


def extreme_pool(x: Array, window: Window, *, largest: bool) -> tuple[Array, list[Array]]:
    """Max or min pooling, with the winners of each stage for `pick` and `spread`.

    Padding never wins, the first of equal elements does, and a NaN beats every number.
    """
    worst = -np.inf if largest else np.inf
    winners = []
    for stage in window.stages():
        taps = list(taps_of(x, stage, worst))
        winners.append(_search(taps, stage, lax.le if largest else lax.ge, worst))
        x = _choose(taps, winners[-1])
    return x, winners


def pick(x: Array, window: Window, winners: Sequence[Array]) -> Array:
    """The element of `x` at each window's winner."""
    for stage, winner in zip(window.stages(), winners):
        x = _choose(list(taps_of(x, stage, 0)), winner)
    return x


def spread(dy: Array, window: Window, winners: Sequence[Array] | None = None) -> Array:
    """The transpose of `pick`, or of sum pooling if there are no winners."""
    stages = window.stages()
    for i in reversed(range(len(stages))):
        dy = _spread(dy, stages[i], None if winners is None else winners[i])
    return dy


def taps_of(x: Array, window: Window, fill: float) -> Iterator[Array]:
    """For each tap in row-major order, the element under it in every window."""
    padded = window.pad(x, fill)
    for start in itertools.product(*(range(0, e, d) for e, d in zip(window.extent, window.dilation))):
        yield lax.slice(padded, start, np.add(start, window.reach).tolist(), window.stride)


def _search(taps: list[Array], window: Window, loses_to: Callable[[Array, Array], Array], worst: float) -> Array:
    """The number of each window's winning tap."""
    best = jnp.full_like(taps[0], worst)
    winner = jnp.asarray(_first_tap_inside(window), np.int32)
    for number, tap in enumerate(taps):
        wins = ~loses_to(tap, best) & (best == best)
        best, winner = jnp.where(wins, tap, best), jnp.where(wins, np.int32(number), winner)
    # The remainder changes nothing, but XLA will not repeat one. Without it the search is redone
    # in the pullback, which keeps the whole input alive in place of one byte per output.
    return lax.rem(winner.astype(window.tap_dtype), np.array(np.iinfo(window.tap_dtype).max, window.tap_dtype))


def _first_tap_inside(window: Window) -> np.ndarray:
    """The winner of a window whose elements are all as bad as padding, broadcastable to the output."""
    number = np.zeros((1,) * len(window.size), int)
    for axis, size in enumerate(window.size):
        first = window.inside(axis).argmax(1)
        number = number * size
        if first.any():
            number = number + np.expand_dims(first, tuple(i for i in range(number.ndim) if i != axis))
    return number


def _choose(taps: list[Array], winner: Array) -> Array:
    chosen = taps[0]
    for number, tap in enumerate(taps[1:], 1):
        chosen = lax.select(winner == number, tap, chosen)
    return chosen


def _spread(dy: Array, window: Window, winner: Array | None) -> Array:
    """Each input gathers from the windows that cover it, so nothing is scattered.

    The padded input is cut into cells one stride wide. Cell `i` lies under the windows `i`, `i - 1`, ...,
    and which tap of such a window falls on an element depends only on the element's place in its cell.
    """
    overlap = window.overlap
    cells = [n + r - 1 for n, r in zip(window.out_shape, overlap)]
    tap_at = np.full(np.multiply(overlap, window.stride), -1, window.tap_dtype)
    on_taps = tuple(slice(0, extent, d) for extent, d in zip(window.extent, window.dilation))
    tap_at[on_taps] = np.arange(window.taps).reshape(window.size)

    # A strided axis becomes two: the cell, and the place in the cell.
    def split(outer: Sequence[int], inner: Sequence[int]) -> list[int]:
        return [n for o, i, step in zip(outer, inner, window.stride) for n in ((o, i) if step > 1 else (o,))]

    ones = [1] * len(cells)
    zero = np.zeros((), dy.dtype)

    def margins(a: Array) -> Array:
        return lax.pad(a, np.zeros((), a.dtype), [(r - 1, r - 1, 0) for r in overlap])

    def over_cells(a: Array, lag: Shape) -> Array:
        start = [r - 1 - back for r, back in zip(overlap, lag)]
        return lax.slice(a, start, np.add(start, cells).tolist()).reshape(split(cells, ones))

    dy, winner = margins(dy), None if winner is None else margins(winner)
    terms = []
    for lag in np.ndindex(*overlap):
        tap = tap_at[tuple(slice(back * step, (back + 1) * step) for back, step in zip(lag, window.stride))]
        if (tap >= 0).any():
            tap = tap.reshape(split(ones, window.stride))
            terms.append(
                jnp.where(tap >= 0 if winner is None else over_cells(winner, lag) == tap, over_cells(dy, lag), zero)
            )
    sharding = jax.typeof(dy).sharding  # which JAX cannot infer through a reshape that merges several pairs of axes
    merged = np.multiply(cells, window.stride).tolist()
    total = functools.reduce(jnp.add, terms)
    return window.unpad(lax.reshape(total, merged, out_sharding=sharding if sharding.mesh.explicit_axes else None))
