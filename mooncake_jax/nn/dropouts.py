"""Dropout. The pullback keeps the mask, a byte for each of its elements, as drawing it again would cost more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _checks
from .activations import SELU_ALPHA, SELU_SCALE

__all__ = ["alpha_dropout", "dropout"]

_SELU_FLOOR = -SELU_SCALE * SELU_ALPHA


def dropout(key: Array, x: ArrayLike, p: ArrayLike, *, axis: _checks.Axes | None = None) -> Array:
    """Zero each element with probability ``p``, and divide the others by ``1 - p``.

    The mask varies along ``axis`` (all axes by default) and is shared along the rest: ``axis=(0, -1)`` drops whole
    channels. It is ``jax.random.bernoulli(key, 1 - p, shape)``, as in Flax. A dropped element gives 0 even if it is
    NaN, and ``p=1`` gives zeros. ``p`` may be traced; one outside [0, 1] then gives NaN instead of an error.
    """
    return _drop("dropout", key, x, p, axis, lambda keep, x, p: jnp.where(keep, x * _scale(p, 1 - p, -1), 0))


def alpha_dropout(key: Array, x: ArrayLike, p: ArrayLike, *, axis: _checks.Axes | None = None) -> Array:
    """Dropout for ``selu`` networks, which keeps a mean of 0 and a variance of 1.

    Dropped elements are set to the limit of ``selu`` at minus infinity, and then all are shifted and scaled.
    The arguments are those of ``dropout``, and ``p=1`` gives zeros.
    """

    def apply(keep: Array, x: Array, p: Any) -> Array:
        mean, variance = p * _SELU_FLOOR, (1 - p) * (1 + p * _SELU_FLOOR**2)
        return (jnp.where(keep, x, _SELU_FLOOR) - mean) * _scale(p, variance, -0.5)

    return _drop("alpha_dropout", key, x, p, axis, apply)


def _drop(name: str, key: Array, x: ArrayLike, p: Any, axis: _checks.Axes | None, apply: Callable[..., Array]) -> Array:
    """``apply(keep, x, p)``. It needs no rule: that for ``where`` keeps just the mask, and discards what is dropped."""
    where = _checks.describe(name, x=x)
    key, x, p = _checks.key(where, key), _checks.inexact(x), _checks.probability(where, "p", p)
    varying = _checks.axes(where, "axis", axis, x.ndim)
    shape = [size if index in varying else 1 for index, size in enumerate(x.shape)]
    if isinstance(p, float):
        return x if p == 0 else apply(jax.random.bernoulli(key, 1 - p, shape), _checks.widened(x), p).astype(x.dtype)
    p = _checks.widened(_checks.inexact(p))
    y = apply(jax.random.bernoulli(key, 1 - p, shape), _checks.widened(x), p)
    return (y * jnp.where((p >= 0) & (p <= 1), 1, jnp.nan)).astype(x.dtype)


def _scale(p: Any, spread: Any, power: float) -> Any:
    """``spread**power``, or 0 where ``p`` is 1 and that would be infinite."""
    return (p != 1) * (spread + (p == 1)) ** power
