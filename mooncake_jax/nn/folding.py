"""``unfold`` and ``fold``: between an image and the matrix of its windows (im2col and col2im)."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..kernels.conv.formulation import pad_axes, total
from ..kernels.conv.geometry import dilated
from . import _checks
from ._checks import Axes, Widths
from .convolution import window_axes

__all__ = ["fold", "unfold"]


def unfold(x: ArrayLike, window: Axes, *, stride: Axes = 1, padding: Widths | str = 0, dilation: Axes = 1) -> Array:
    """The windows of ``x``, ``(batch, *spatial, channels)``, as ``(batch, positions, prod(window) * channels)``.

    A row is ordered as a filter is, with the channel varying fastest, so ``unfold(x, window) @ w.reshape(-1, out)``
    is ``conv(x, w)`` with its positions flattened. The keywords are those of ``conv``.
    """
    x = jnp.asarray(x)
    where = _checks.describe("unfold", x=x)
    _checks.spatial_rank(where, "x", x)
    axes = window_axes(where, x.shape[1:-1], window, stride, padding, dilation)
    x = pad_axes(x, [(axis.low, axis.high) for axis in axes])
    for index, axis in enumerate(axes, 1):
        starts, span = range(0, axis.extent, axis.dilation), dilated(axis.length, axis.stride)
        x = jnp.stack([lax.slice_in_dim(x, start, start + span, axis.stride, index) for start in starts], -2)
    return x.reshape(x.shape[0], math.prod(x.shape[1 : len(axes) + 1]), math.prod(x.shape[len(axes) + 1 :]))


def fold(
    columns: ArrayLike,
    size: tuple[int, ...],
    window: Axes,
    *,
    stride: Axes = 1,
    padding: Widths | str = 0,
    dilation: Axes = 1,
) -> Array:
    """The transpose of ``unfold``: put each row back into an image ``(batch, *size, channels)``, adding overlaps.

    ``size`` has one entry for each spatial axis. What falls on the padding is dropped.
    """
    columns = jnp.asarray(columns)
    where = _checks.describe("fold", columns=columns)
    if not _checks.is_sequence(size) or not 1 <= len(size) <= 3:
        raise ValueError(f"{where}: size must have an entry for each of 1 to 3 spatial axes, but got {size!r}.")
    axes = window_axes(where, _checks.per_axis(where, "size", size, len(size)), window, stride, padding, dilation)
    lengths, windows = [axis.length for axis in axes], [axis.window for axis in axes]
    if columns.ndim != 3 or columns.shape[1] != math.prod(lengths) or columns.shape[2] % math.prod(windows):
        raise ValueError(f"{where}: columns must be (batch, {math.prod(lengths)}, {math.prod(windows)} * channels).")
    x = _checks.widened(columns).reshape(columns.shape[0], *lengths, *windows, columns.shape[2] // math.prod(windows))
    for index, axis in reversed(list(enumerate(axes, 1))):
        room = axis.size - dilated(axis.length, axis.stride)
        starts = range(-axis.low, axis.extent - axis.low, axis.dilation)
        each = zip(jnp.unstack(x, axis=-2), starts)
        x = total(_place(tap, index, (start, room - start, axis.stride - 1)) for tap, start in each)
    return x.astype(columns.dtype)


def _place(array: Array, axis: int, padding: tuple[int, int, int]) -> Array:
    return lax.pad(array, np.zeros((), array.dtype), [padding if i == axis else (0, 0, 0) for i in range(array.ndim)])
