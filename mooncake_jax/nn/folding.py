"""``unfold`` and ``fold``: between an image and the matrix of its windows (im2col and col2im)."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .. import tuning
from ..backends.xla_cpu.conv.formulation import pad_axes, total, window_rows
from ..numerics.geometry import Axis, dilated
from . import _checks
from ._checks import Axes, Widths
from ._define import transposes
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
    return _unfold(x, axes=tuple(axes))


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
    return _fold(columns, axes=tuple(axes))


def windows_as_rows(x: Array, *, axes: tuple[Axis, ...]) -> Array:
    x = pad_axes(x, [(axis.low, axis.high) for axis in axes])
    if isinstance(x.size, int) and x.size and axes[-1].dilation == 1 and jax.typeof(x).sharding.mesh.empty:
        return window_rows(axes, x)
    for index, axis in enumerate(axes, 1):
        starts, span = range(0, axis.extent, axis.dilation), dilated(axis.length, axis.stride)
        x = jnp.stack([lax.slice_in_dim(x, start, start + span, axis.stride, index) for start in starts], -2)
    # Explicit sharding follows a reshape only if it merges or splits in one place.
    return lax.collapse(lax.collapse(x, len(axes) + 1), 1, len(axes) + 1)


def rows_as_windows(columns: Array, *, axes: tuple[Axis, ...]) -> Array:
    lengths, windows = [axis.length for axis in axes], [axis.window for axis in axes]
    x = _checks.widened(columns).reshape(columns.shape[0], *lengths, columns.shape[2])
    x = x.reshape(*x.shape[:-1], *windows, columns.shape[2] // math.prod(windows))
    # An axis at a time takes fewer terms, but keeps the partial sums in memory.
    indices = range(len(axes))
    is_short = math.prod(windows) <= tuning.FOLD_MOST_TERMS
    for group in [indices] if is_short else [[index] for index in reversed(indices)]:
        taps = np.ndindex(*(windows[index] for index in group))
        x = total(_placed(x, {index: (axes[index], at) for index, at in zip(group, tap)}) for tap in taps)
    return x.astype(columns.dtype)


def _placed(x: Array, taps: Mapping[int, tuple[Axis, int]]) -> Array:
    """One tap along each of the last few window axes of ``x``, spread over the image along the same spatial axes."""
    part = x[..., *(tap for _, tap in taps.values()), :]
    padding = [(0, 0, 0)] * part.ndim
    for index, (axis, tap) in taps.items():
        start = tap * axis.dilation - axis.low
        padding[index + 1] = (start, axis.size - dilated(axis.length, axis.stride) - start, axis.stride - 1)
    return lax.pad(part, np.zeros((), part.dtype), padding)


_unfold, _fold = transposes(windows_as_rows, rows_as_windows, batch_args=[0])
