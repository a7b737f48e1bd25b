"""Pooling of ``(batch, *spatial, channels)``, with 1 to 3 spatial axes.

``window``, ``stride`` and ``dilation`` are an int or one per spatial axis, and ``stride`` defaults to the window.
``padding`` is an int, one int or ``(low, high)`` per axis, ``"SAME"`` or ``"VALID"``.
"""

import functools
import math
import numbers
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import overlay
from ..numerics.windows import Window
from ..ops.pooling import plain_pool, pool
from . import _checks
from ._checks import Axes, Widths

__all__ = [
    "adaptive_maxpool",
    "adaptive_meanpool",
    "global_lpnormpool",
    "global_maxpool",
    "global_meanpool",
    "lpnormpool",
    "maxpool",
    "meanpool",
]


def maxpool(
    x: ArrayLike, window: Axes, *, stride: Axes | None = None, padding: Widths | str = 0, dilation: Axes = 1
) -> Array:
    """The largest element of each window.

    Padding never wins, and a NaN always does. Of equal elements the first in row-major order wins, and alone
    carries the derivative, in both modes.
    """
    where = _checks.describe("maxpool", x=x)
    x = _checks.real(where, "x", x)
    geometry = _window(where, x, window, stride, padding, dilation)
    _counts(where, geometry)
    return _pool(x, window=geometry, reducer=lax.max)


def meanpool(
    x: ArrayLike,
    window: Axes,
    *,
    stride: Axes | None = None,
    padding: Widths | str = 0,
    dilation: Axes = 1,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window. Padding counts as zeros, or not at all with ``count_include_pad=False``."""
    where, x = _checks.describe("meanpool", x=x), _checks.inexact(x)
    geometry = _window(where, x, window, stride, padding, dilation)
    total = _pool(_checks.widened(x), window=geometry, reducer=lax.add)
    count = geometry.taps if count_include_pad else _counts(where, geometry).astype(total.dtype)
    return (total / count).astype(x.dtype)


def lpnormpool(x: ArrayLike, p: float, window: Axes, *, stride: Axes | None = None, padding: Widths | str = 0) -> Array:
    """``sum(x ** p) ** (1 / p)`` over each window, with no absolute value: a negative sum gives NaN unless ``p=1``.

    Where the sum is zero the derivative is zero, as in PyTorch, unless ``p=1``.
    """
    where = _checks.describe("lpnormpool", x=x)
    x = _checks.real(where, "x", x)
    geometry = _window(where, x, window, stride, padding, 1)
    return _lp_norm(where, x, p, lambda powers: _pool(powers, window=geometry, reducer=lax.add))


def global_maxpool(x: ArrayLike) -> Array:
    """``maxpool`` with one window over all the spatial axes, which stay, with size 1."""
    where = _checks.describe("global_maxpool", x=x)
    x = _checks.real(where, "x", x)
    rank = len(_spatial_axes(where, x))
    pixels = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
    return lax.expand_dims(_first_max(pixels, axis=1), range(1, rank + 1))


def global_meanpool(x: ArrayLike) -> Array:
    """The mean over the spatial axes, which stay, with size 1."""
    x = _checks.inexact(x)
    return x.mean(_spatial_axes(_checks.describe("global_meanpool", x=x), x), keepdims=True)


def global_lpnormpool(x: ArrayLike, p: float) -> Array:
    """``lpnormpool`` with one window over all the spatial axes, which stay, with size 1."""
    where = _checks.describe("global_lpnormpool", x=x)
    x = _checks.real(where, "x", x)
    return _lp_norm(where, x, p, functools.partial(jnp.sum, axis=_spatial_axes(where, x), keepdims=True))


def adaptive_maxpool(x: ArrayLike, size: Axes) -> Array:
    """``maxpool`` down to the spatial shape ``size``.

    As in PyTorch, output ``i`` of ``m`` takes the inputs from ``floor(i * n / m)`` up to ``ceil((i + 1) * n / m)``.
    """
    where = _checks.describe("adaptive_maxpool", x=x)
    return _adaptive(where, _checks.real(where, "x", x), size, lambda taps, axis, _: _first_max(taps, axis=axis))


def adaptive_meanpool(x: ArrayLike, size: Axes) -> Array:
    """``meanpool`` down to the spatial shape ``size``, over the windows of ``adaptive_maxpool``."""

    def mean(taps: Array, axis: int, counted: np.ndarray) -> Array:
        total = (taps if counted.all() else jnp.where(counted, taps, 0)).sum(axis)
        return total / counted.sum(axis).astype(total.dtype)

    x = _checks.inexact(x)
    return _adaptive(_checks.describe("adaptive_meanpool", x=x), _checks.widened(x), size, mean).astype(x.dtype)


def _spatial_axes(where: str, x: Array) -> tuple[int, ...]:
    rank = _checks.spatial_rank(where, "x", x)
    if 0 in x.shape[1:-1]:
        raise ValueError(f"{where}: x has an empty spatial axis, so there is nothing to pool.")
    return tuple(range(1, rank + 1))


def _window(where: str, x: Array, window: Axes, stride: Axes | None, padding: Widths | str, dilation: Axes) -> Window:
    rank = len(_spatial_axes(where, x))
    size = _checks.per_axis(where, "window", window, rank)
    dilations = _checks.per_axis(where, "dilation", dilation, rank)
    strides = size if stride is None else _checks.per_axis(where, "stride", stride, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations)]
    edges = _checks.window_padding(where, padding, x.shape[1:-1], spans, strides)
    return Window(x.shape, (1, *size, 1), (1, *strides, 1), ((0, 0), *edges, (0, 0)), (1, *dilations, 1), (1,) * x.ndim)


def _counts(where: str, window: Window) -> np.ndarray:
    """How many elements of the input each window holds, broadcastable to the result. None may hold only padding."""
    counts = functools.reduce(
        np.multiply.outer, [window.inside(axis).sum(1) for axis in range(1, len(window.size) - 1)]
    )
    if not counts.all():
        raise ValueError(f"{where}: with padding {window.padding[1:-1]}, some windows hold nothing but padding.")
    return counts[None, ..., None]


@built_in_primitive()
def _pool(x: Array, *, window: Window, reducer: Callable[..., Array]) -> Array:
    return pool(x, window, reducer)


overlay(_pool, rules=BUILT_IN)(plain_pool)


@built_in_primitive()
def _first_max(x: Array, *, axis: int) -> Array:
    return x.max(axis)


@overlay(_first_max, rules=BUILT_IN)
def _select_first_max(x: Array, *, axis: int) -> Array:
    fixed, place = lax.stop_gradient(x), lax.broadcasted_iota(np.int32, x.shape, axis)
    wins = (fixed == fixed.max(axis, keepdims=True)) | jnp.isnan(fixed)
    first = jnp.where(wins, place, x.shape[axis]).min(axis, keepdims=True)
    return jnp.where(place == first, x, 0).sum(axis)


def _lp_norm(where: str, x: Array, p: float, add_up: Callable[[Array], Array]) -> Array:
    if not isinstance(p, numbers.Real):
        raise TypeError(f"{where}: p must be a number that is not traced, but got {p!r}.")
    if not 0 < p < math.inf:
        raise ValueError(f"{where}: p must be positive and finite, but got {p}.")
    total = add_up(_checks.widened(x) ** (int(p) if p == int(p) else float(p)))
    if p == 1:
        return total.astype(x.dtype)
    nonzero = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(nonzero) if p == 2 else nonzero ** (1 / float(p))).astype(x.dtype)


def _adaptive(where: str, x: Array, size: Axes, reduce: Callable[[Array, int, np.ndarray], Array]) -> Array:
    """Pool an axis at a time, the last first, so that a tie falls to the first element in row-major order.

    ``reduce(taps, axis, counted)`` gets each window along a new axis, padded with repeats that are not ``counted``.
    """
    axes = _spatial_axes(where, x)
    for axis, count in reversed(list(zip(axes, _checks.per_axis(where, "size", size, len(axes))))):
        n, index = x.shape[axis], np.arange(count)[:, None]
        first, stop = index * n // count, -(-(index + 1) * n // count)
        places = first + np.arange((stop - first).max())
        if n % count == 0:
            taps = x.reshape(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
        else:
            taps = jnp.take(x, np.minimum(places, stop - 1), axis, mode="clip")
        others = [i for i in range(taps.ndim) if i not in (axis, axis + 1)]
        x = reduce(taps, axis + 1, np.expand_dims(places < stop, tuple(others)))
    return x
