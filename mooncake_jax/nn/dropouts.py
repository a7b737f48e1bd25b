"""Dropout. The pullback keeps the mask, a byte for each of its elements, as drawing it again would cost more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _checks
from ._define import elementwise
from .activations import SELU_ALPHA, SELU_SCALE

__all__ = ["alpha_dropout", "dropout"]


def dropout(key: Array, x: ArrayLike, p: ArrayLike, *, axis: _checks.Axes | None = None) -> Array:
    """Zero each element with probability ``p``, and divide the others by ``1 - p``.

    The mask varies along ``axis`` (all axes by default) and is shared along the rest: ``axis=(0, -1)`` drops whole
    channels. It is ``jax.random.bernoulli(key, 1 - p, shape)``, as in Flax. A dropped element gives 0 even if it is
    NaN, and ``p=1`` gives zeros. ``p`` may be traced; one outside [0, 1] then gives NaN instead of an error.
    """
    x, p, keep = _draw("dropout", key, x, p, axis)
    return x if keep is None else _dropout(x, keep, _unless_certain(p, lambda p: 1 / (1 - p), x))


def alpha_dropout(key: Array, x: ArrayLike, p: ArrayLike, *, axis: _checks.Axes | None = None) -> Array:
    """Dropout for ``selu`` networks, which keeps a mean of 0 and a variance of 1.

    Dropped elements are set to the limit of ``selu`` at minus infinity, and then all are scaled and shifted.
    The arguments are those of ``dropout``, and ``p=1`` gives zeros.
    """
    x, p, keep = _draw("alpha_dropout", key, x, p, axis)
    if keep is None:
        return x
    floor = -SELU_SCALE * SELU_ALPHA
    scale = _unless_certain(p, lambda p: ((1 - p) * (1 + p * floor**2)) ** -0.5, x)
    shift = scale * floor * (1 - jnp.asarray(p, scale.real.dtype))
    return (_dropout(_checks.widened(x) - floor, keep, scale) + shift).astype(x.dtype)


@elementwise(
    lambda t, x, keep, scale: jnp.where(keep, t * scale, 0),
    None,
    lambda t, x, keep, scale: t * jnp.where(keep, x, 0),
)
def _dropout(x: Array, keep: Array, scale: Array) -> Array:
    return jnp.where(keep, x * scale, 0)


def _draw(name: str, key: Array, x: ArrayLike, p: Any, axis: _checks.Axes | None) -> tuple[Array, Any, Array | None]:
    """``x`` and ``p`` once checked, and the mask of elements to keep: ``None`` if that is surely all."""
    where = _checks.describe(name, x=x)
    key, x, p = _checks.key(where, key), _checks.inexact(x), _checks.probability(where, "p", p)
    varying = _checks.axes(where, "axis", axis, x.ndim)
    if isinstance(p, float) and p == 0:
        return x, p, None
    shape = [size if index in varying else 1 for index, size in enumerate(x.shape)]
    return x, p, jax.random.bernoulli(key, 1 - p, shape)


def _unless_certain(p: Any, scale: Callable[[Any], Any], x: Array) -> Array:
    """``scale(p)``, to multiply ``x`` by. It is infinite at 1, where nothing is kept and any finite number will do."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    if isinstance(p, float):
        return jnp.asarray(scale(0.0 if p == 1 else p), dtype)
    return jnp.where((p < 0) | (p > 1), jnp.nan, scale(jnp.where(p == 1, 0.0, _checks.widened(p)))).astype(dtype)
