"""Resizing images on a regular grid. ``x`` is ``(batch, *spatial, channels)``, with 1 to 3 spatial axes.

Give either ``scale`` or ``size``, each one number or one for each spatial axis. A scale that is not whole gives
``floor(scale * size)`` pixels. These operations are linear, so their pullbacks keep nothing.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .. import tuning
from . import _checks
from ._define import transposes

__all__ = ["pixel_shuffle", "upsample_bilinear", "upsample_linear", "upsample_nearest", "upsample_trilinear"]

Scale = float | Sequence[float] | None
Size = int | Sequence[int] | None
Sizes = tuple[int, ...]


def upsample_nearest(x: ArrayLike, scale: Scale = None, *, size: Size = None) -> Array:
    """Repeat pixels: pixel ``i`` of ``m`` is pixel ``i * n // m`` of ``n``. Any dtype will do."""
    return _upsample("upsample_nearest", jnp.asarray(x), scale, size, "nearest", (1, 2, 3))


def upsample_linear(x: ArrayLike, scale: Scale = None, *, size: Size = None, align_corners: bool = True) -> Array:
    """Interpolate linearly along every spatial axis.

    With ``align_corners`` the centres of the corner pixels stay in place. Without it their outer edges do, which is
    PyTorch's default and what ``jax.image.resize`` does. Shrinking does not filter first.
    """
    return _upsample("upsample_linear", _checks.inexact(x), scale, size, _method(align_corners), (1, 2, 3))


def upsample_bilinear(x: ArrayLike, scale: Scale = None, *, size: Size = None, align_corners: bool = True) -> Array:
    """``upsample_linear`` for two spatial axes."""
    return _upsample("upsample_bilinear", _checks.inexact(x), scale, size, _method(align_corners), (2,))


def upsample_trilinear(x: ArrayLike, scale: Scale = None, *, size: Size = None, align_corners: bool = True) -> Array:
    """``upsample_linear`` for three spatial axes."""
    return _upsample("upsample_trilinear", _checks.inexact(x), scale, size, _method(align_corners), (3,))


def pixel_shuffle(x: ArrayLike, r: int) -> Array:
    """Trade channels for ``r`` times the resolution along each spatial axis.

    In two dimensions, channel ``(c * r + i) * r + j`` goes to row ``i`` and column ``j`` of a block of channel ``c``,
    as in PyTorch and NNlib.
    """
    where, x = _checks.describe("pixel_shuffle", x=x), jnp.asarray(x)
    rank, r = _checks.spatial_rank(where, "x", x), _checks.integer(where, "r", r)
    batch, *sizes, channels = x.shape
    if channels % r**rank:
        raise ValueError(f"{where}: the {channels} channels do not divide into blocks of r**{rank} = {r**rank}.")
    blocks = x.reshape(batch, *sizes, channels // r**rank, *[r] * rank)
    interleaved = [axis for spatial in range(1, rank + 1) for axis in (spatial, spatial + rank + 1)]
    return blocks.transpose(0, *interleaved, rank + 1).reshape(batch, *(r * n for n in sizes), channels // r**rank)


def _method(align_corners: bool) -> str:
    return "corners" if align_corners else "edges"


def _upsample(name: str, x: Array, scale: Scale, size: Size, method: str, ranks: Sequence[int]) -> Array:
    where = _checks.describe(name, x=x)
    rank, old = _checks.spatial_rank(where, "x", x, ranks), x.shape[1:-1]
    if (scale is None) == (size is None):
        raise ValueError(f"{where}: give exactly one of scale and size, but got scale={scale!r} and size={size!r}.")
    if 0 in old:
        raise ValueError(f"{where}: x has no pixels.")
    if size is None:
        new = tuple(math.floor(factor * n) for factor, n in zip(_checks.one_each(where, "scale", scale, rank), old))
        _checks.require(where, min(new) > 0, f"scale={scale!r} leaves no pixels")
    else:
        new = _checks.per_axis(where, "size", size, rank)
    return _resize(x, old=old, new=new, method=method)


def resize(x: Array, *, old: Sizes, new: Sizes, method: str) -> Array:
    y = _checks.widened(x)
    for axis, before, after in _steps(old, new):
        if method == "nearest" and after % before == 0:
            y = jnp.repeat(y, after // before, axis)
        else:
            y = _apply(y, axis, *_tables(before, after, method, transposed=False))
    return y.astype(x.dtype)


def resize_transposed(y: Array, *, old: Sizes, new: Sizes, method: str) -> Array:
    x = _checks.widened(y)
    for axis, before, after in reversed(_steps(old, new)):
        if method == "nearest" and after % before == 0:
            x = x.reshape(*x.shape[:axis], before, after // before, *x.shape[axis + 1 :]).sum(axis + 1)
        else:
            x = _apply(x, axis, *_tables(before, after, method, transposed=True))
    return x.astype(y.dtype)


_resize, _ = transposes(resize, resize_transposed, batch_args=[0])


def _steps(old: Sizes, new: Sizes) -> list[tuple[int, int, int]]:
    """Each axis that changes, with its sizes, in the order that keeps the arrays in between smallest."""
    changing = [(axis, before, after) for axis, (before, after) in enumerate(zip(old, new), 1) if before != after]
    return sorted(changing[::-1], key=lambda step: step[2] / step[1])


def _entries(old: int, new: int, method: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and values of the nonzeros of the ``(new, old)`` matrix that resizes one axis."""
    rows = np.arange(new)
    if method == "nearest":
        return rows, rows * old // new, np.ones(new)
    exact = rows * (old - 1) / max(new - 1, 1) if method == "corners" else (rows + 0.5) * old / new - 0.5
    share, below = np.modf(np.clip(exact, 0, old - 1))
    rows, columns, values = np.tile(rows, 2), np.r_[below, below + 1].astype(int), np.r_[1 - share, share]
    return rows[values > 0], columns[values > 0], values[values > 0]


@functools.lru_cache(maxsize=256)
def _tables(old: int, new: int, method: str, *, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of the result, the pixels that it reads and their weights, padded with weights of 0.

    The transpose thus reads too, where a scatter would be serial.
    """
    rows, columns, values = _entries(old, new, method)
    rows, columns, count = (columns, rows, old) if transposed else (rows, columns, new)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    taps = np.arange(len(rows)) - np.searchsorted(rows, rows)
    sources, weights = np.zeros((count, taps.max() + 1), np.int32), np.zeros((count, taps.max() + 1))
    sources[rows, taps], weights[rows, taps] = columns[order], values[order]
    return sources, weights


def _apply(x: Array, axis: int, sources: np.ndarray, weights: np.ndarray) -> Array:
    """Multiply ``axis`` by the sparse matrix that the tables describe."""

    def weighted(sources: np.ndarray, weights: np.ndarray) -> Array:
        read = _take(x, sources, axis)
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        term = read if np.isin(weights, (0, 1)).all() else read * weights.astype(x.dtype)
        # Multiplying by 0 would spread an infinity or a NaN to pixels that it has no part in.
        return term if weights.all() else jnp.where(weights > 0, term, 0)

    count, taps = sources.shape
    if taps <= tuning.RESAMPLE_MOST_UNROLLED:
        return functools.reduce(lax.add, map(weighted, sources.T, weights.T))
    if taps <= 2 * tuning.RESAMPLE_MOST_UNROLLED or count > tuning.RESAMPLE_MOST_DENSE:
        return weighted(sources, weights).sum(axis + 1)
    matrix = np.zeros((count, x.shape[axis]), x.dtype)
    np.add.at(matrix, (np.arange(count)[:, None], sources), weights)
    return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis), precision="highest"), 0, axis)


def _take(x: Array, sources: np.ndarray, axis: int) -> Array:
    """``jnp.take``, but mapped over the axes before ``axis``. XLA would otherwise transpose and copy the result."""
    take = lambda rows, at: rows.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
    for _ in range(axis):
        take = jax.vmap(take)
    zeros = _checks.zeros_along(x, axis, jnp.int32).reshape(*x.shape[:axis], *[1] * sources.ndim)
    return take(x, zeros + sources)
