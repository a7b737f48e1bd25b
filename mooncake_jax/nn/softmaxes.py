"""Softmax and its relatives, over one axis or several at once.

Entries of plus infinity share all the mass equally. The pullbacks are the transposes of these forward rules, so each
keeps one array of the argument's size, and knows which rows its caller discards.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import frule
from ..backends.xla_cpu.barriers import fusion_barrier
from ..ops.elementary import decay, shared_decay
from ..ops.hints import on_cpu
from . import _checks
from ._checks import Axes

__all__ = ["logsoftmax", "logsumexp", "softmax"]


def softmax(x: ArrayLike, *, axis: Axes | None = -1) -> Array:
    """``exp(x) / exp(x).sum(axis)``, without overflow. Where every entry is minus infinity it is NaN."""
    return _apply("softmax", _softmax, x, axis)[0]


def logsoftmax(x: ArrayLike, *, axis: Axes | None = -1) -> Array:
    """The logarithm of ``softmax``, accurate where that underflows."""
    return _apply("logsoftmax", _logsoftmax, x, axis)[0]


def logsumexp(x: ArrayLike, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """``log(exp(x).sum(axis))``, without overflow, over all axes by default.

    Where every entry is minus infinity, or there is none, it is minus infinity and its derivative is zero.
    """
    y, axes = _apply("logsumexp", _logsumexp, x, axis)
    return y if keepdims else lax.squeeze(y, axes)


def _apply(name: str, function: Callable[..., Array], x: ArrayLike, axis: Axes | None) -> tuple[Array, tuple[int, ...]]:
    where = _checks.describe(name, x=x)
    x = _checks.real(where, "x", x)
    axes = tuple(sorted(_checks.axes(where, "axis", axis, x.ndim)))
    return function(_checks.widened(x), axes=axes).astype(x.dtype), axes


def _shifted(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """``x - peak``, which is 0 for an infinite peak itself, and the peak."""
    peak = lax.stop_gradient(x).max(axes, keepdims=True, initial=jnp.finfo(x.dtype).min)
    return jnp.where(x == np.inf, 0, x - peak), peak


@built_in_primitive()
def _softmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    terms = shared_decay(_shifted(x, axes)[0])
    return terms / terms.sum(axes, keepdims=True)


@frule(_softmax, rules=BUILT_IN)
def softmax_slope(primals: Sequence[Array], tangents: Sequence[Array], *, axes: tuple[int, ...]) -> tuple[Array, Array]:
    y, (t,) = _softmax(*primals, axes=axes), tangents
    # The pullback's sum then takes in its own copy of the product, and nothing after it: see `xla_cpu/sums.py`.
    mean = on_cpu(-(y * t).sum(axes, keepdims=True), hint=fusion_barrier)
    return y, y * t + on_cpu(y * mean, hint=lax.optimization_barrier)


@built_in_primitive()
def _logsoftmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    shifted, _ = _shifted(x, axes)
    return shifted - jnp.log(decay(shifted).sum(axes, keepdims=True))


@frule(_logsoftmax, rules=BUILT_IN)
def logsoftmax_slope(
    primals: Sequence[Array], tangents: Sequence[Array], *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    terms = decay(_shifted(x, axes)[0])  # as in the value, so that XLA computes them once
    return _logsoftmax(x, axes=axes), t - (terms * t).sum(axes, keepdims=True) / terms.sum(axes, keepdims=True)


@built_in_primitive()
def _logsumexp(x: Array, *, axes: tuple[int, ...]) -> Array:
    shifted, peak = _shifted(x, axes)
    return peak + jnp.log(shared_decay(shifted).sum(axes, keepdims=True))


@frule(_logsumexp, rules=BUILT_IN)
def logsumexp_slope(
    primals: Sequence[Array], tangents: Sequence[Array], *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    terms = shared_decay(_shifted(x, axes)[0])  # as in the value, so that XLA computes them once
    total = terms.sum(axes, keepdims=True)
    return _logsumexp(x, axes=axes), (terms * t).sum(axes, keepdims=True) / jnp.where(total == 0, 1, total)
