"""Padding.

``pad`` is an int for both ends of every axis in ``axis``, one int or ``(low, high)`` for each, or NNlib's flat
``(low, high, low, high, ...)``. Without ``axis``, a sequence that holds pairs is for all axes or for the spatial
ones, as its length says. These are linear, so their pullbacks keep nothing.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import _checks
from ._checks import Axes, Pairs, Widths

__all__ = ["pad_circular", "pad_constant", "pad_reflect", "pad_repeat", "pad_symmetric", "pad_zeros"]


def pad_constant(x: ArrayLike, pad: Widths, val: ArrayLike = 0, *, axis: Axes | None = None) -> Array:
    """Pad with the scalar ``val``, which is differentiable. ``axis`` defaults to all axes, as in NNlib."""
    return _fill("pad_constant", x, pad, val, axis)


def pad_zeros(x: ArrayLike, pad: Widths, *, axis: Axes | None = None) -> Array:
    """Pad with zeros. ``axis`` defaults to all axes, as in NNlib."""
    return _fill("pad_zeros", x, pad, 0, axis)


def pad_reflect(x: ArrayLike, pad: Widths, *, axis: Axes | None = None) -> Array:
    """Mirror about the edge, which is not repeated: ``c b | a b c``. ``axis`` defaults to the spatial axes."""
    return _extend("pad_reflect", "reflect", x, pad, axis)


def pad_symmetric(x: ArrayLike, pad: Widths, *, axis: Axes | None = None) -> Array:
    """Mirror with the edge repeated: ``b a | a b c``. ``axis`` defaults to the spatial axes."""
    return _extend("pad_symmetric", "symmetric", x, pad, axis)


def pad_repeat(x: ArrayLike, pad: Widths, *, axis: Axes | None = None) -> Array:
    """Replicate the edge: ``a a | a b c``. ``axis`` defaults to the spatial axes."""
    return _extend("pad_repeat", "edge", x, pad, axis)


def pad_circular(x: ArrayLike, pad: Widths, *, axis: Axes | None = None) -> Array:
    """Wrap around: ``b c | a b c``. ``axis`` defaults to the spatial axes."""
    return _extend("pad_circular", "wrap", x, pad, axis)


def _fill(name: str, x: ArrayLike, pad: Widths, val: ArrayLike, axis: Axes | None) -> Array:
    where, x = _checks.describe(name, x=x), jnp.asarray(x)
    if jnp.ndim(val) != 0:
        raise ValueError(f"{where}: val must be a scalar, but has shape {jnp.shape(val)}.")
    widths = _widths(where, pad, axis, x.ndim, range(x.ndim))
    # ``val`` is rounded to the precision of ``x``, but never loses a fraction or an imaginary part.
    widens = jnp.issubdtype(x.dtype, jnp.integer) or jnp.iscomplexobj(val)
    dtype = jnp.result_type(x, val) if widens else x.dtype
    return lax.pad(x.astype(dtype), jnp.asarray(val).astype(dtype), [(low, high, 0) for low, high in widths])


def _extend(name: str, mode: str, x: ArrayLike, pad: Widths, axis: Axes | None) -> Array:
    where, x = _checks.describe(name, x=x), jnp.asarray(x)
    widths = _widths(where, pad, axis, x.ndim, _spatial_axes(x.ndim))
    if any(size == 0 and any(pair) for size, pair in zip(x.shape, widths)):
        raise ValueError(f"{where}: pad={pad!r} would extend an empty axis, which has nothing to copy.")
    return _with_borders(_checks.widened(x), widths, mode, 0).astype(x.dtype)


def _with_borders(x: Array, widths: Pairs, mode: str, axis: int) -> Array:
    """``jnp.pad`` from ``axis`` on, but with every border made from a strip of ``x`` rather than of a padded copy.

    The pullback is then one copy of the middle, to which the borders are added in place.
    """
    if axis == x.ndim:
        return x
    size, (low, high) = x.shape[axis], widths[axis]

    def border(width: int, is_low: bool) -> Array:
        depth = 1 if mode == "edge" else min(width + 1, size)
        start = 0 if is_low != (mode == "wrap") else size - depth
        around = [*[(0, 0)] * axis, (width, 0) if is_low else (0, width), *widths[axis + 1 :]]
        padded = jnp.pad(lax.slice_in_dim(x, start, start + depth, axis=axis), around, mode)
        offset = 0 if is_low else depth
        return lax.slice_in_dim(padded, offset, offset + width, axis=axis)

    before, after = [border(low, True)] if low else [], [border(high, False)] if high else []
    return lax.concatenate([*before, _with_borders(x, widths, mode, axis + 1), *after], axis)


def _spatial_axes(ndim: int) -> range:
    """A vector or a matrix has no room for a batch and channels, so all its axes count."""
    return range(1, ndim - 1) or range(ndim)


def _widths(where: str, pad: Any, axis: Axes | None, ndim: int, default: range) -> Pairs:
    """``(low, high)`` for every axis."""
    has_pairs = _checks.is_sequence(pad) and any(map(_checks.is_sequence, pad))
    if has_pairs:
        default = range(ndim) if len(pad) == ndim else _spatial_axes(ndim)
    axes = _checks.axes(where, "axis", default if axis is None else axis, ndim)
    if _checks.is_sequence(pad) and not has_pairs and len(pad) == 2 * len(axes):
        pad = list(zip(pad[::2], pad[1::2]))
    given = dict(zip(axes, _checks.pairs(where, "pad", pad, len(axes))))
    return tuple(given.get(index, (0, 0)) for index in range(ndim))
