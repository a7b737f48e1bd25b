"""The error function, the gamma function and its derivatives, zeta, and the scaled Bessel functions."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import elementwise
from ..errors import MissingRuleError
from ..numerics.polynomials import horner
from ..ops.elementary import ERF_PEAK, erfc_slope
from .slopes import by_forward_passes, in_full_precision, slope_of

elementwise("erf", lambda t, y, x: t * -erfc_slope(x))
elementwise("erfc", lambda t, y, x: t * erfc_slope(x))
elementwise("erf_inv", lambda t, y, x: t * (lax.exp(y * y) / ERF_PEAK))

_DOUBLE_FACTORIALS = list(map(float, itertools.accumulate(range(1, 36, 2), lambda a, b: a * b)))


def normal_tail_start(dtype: Any) -> float:
    """Beyond this many standard deviations, the normal distribution's asymptotic series is exact in ``dtype``."""
    return 11 if jnp.finfo(dtype).bits > 32 else 6.25


def normal_tail_series(x: Any, is_far: Any, sign: int) -> Any:
    """``u + 3 u**2 + 15 u**3 + ...`` for ``u = sign / x**2``, where ``is_far``."""
    u = sign * lax.square(1 / jnp.where(is_far, x, normal_tail_start(x.dtype)))
    return u * horner(u, _DOUBLE_FACTORIALS)


# ---- gamma and zeta


@in_full_precision
def _trigamma(x: Any) -> Any:
    """XLA's polygamma loses its digits below zero, and underflows early."""
    is_reflected, is_far = x < 0, x > 1e4
    library_call = lax.polygamma(jnp.ones_like(x), jnp.where(is_reflected, 1 - x, jnp.where(is_far, 1, x)))
    library_call = jnp.where(is_far, horner(1 / jnp.where(is_far, x, 1), [None, 1, 1 / 2, 1 / 6]), library_call)
    fraction = jnp.where(is_reflected, x - lax.round(x), 0.5)
    return jnp.where(is_reflected, lax.square(math.pi / lax.sin(math.pi * fraction)) - library_call, library_call)


@in_full_precision
def _polygamma(order: Any, x: Any) -> Any:
    """For an order of at least 1. XLA's is wrong below about -9, so there the sum is split at its poles."""
    is_negative = x < 0
    below, above = (jnp.where(is_negative, gap, 1) for gap in (x - lax.floor(x), lax.ceil(x) - x))
    library_call = lax.polygamma(order, jnp.where(is_negative, 1 - x, x))
    sign = 2 * lax.rem(order, jnp.full_like(order, 2)) - 1
    return jnp.where(
        is_negative, lax.polygamma(order, below) + sign * (lax.polygamma(order, above) - library_call), library_call
    )


def _polygamma_by_order(t: Any, y: Any, order: Any, x: Any) -> Any:
    raise MissingRuleError(
        "polygamma is defined for whole orders only, so it has no derivative by its order. "
        "Pass the order as a constant, or apply jax.lax.stop_gradient to it."
    )


# B(2k), for k from 1.
BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
_CORRECTIONS = [number / math.factorial(2 * k) for k, number in enumerate(BERNOULLI, 1)]
_ZETA_TERMS = 12


def _hurwitz_zeta(s: Any, q: Any) -> Any:
    """The first terms of the series, and the Euler-Maclaurin formula for the rest."""
    offsets = lax.broadcasted_iota(s.dtype, (_ZETA_TERMS,) + (1,) * s.ndim, 0)
    head = lax.pow(q[None] + offsets, -s[None]).sum(0)
    edge = q + _ZETA_TERMS
    nested: Any = 0
    for k, correction in reversed(list(enumerate(_CORRECTIONS, 1))):
        nested = correction + nested * ((s + (2 * k - 1)) / edge) * ((s + 2 * k) / edge)
    return head + lax.pow(edge, 1 - s) / (s - 1) + lax.pow(edge, -s) * (0.5 + nested * s / edge)


_zeta_slope = in_full_precision(by_forward_passes(slope_of(_hurwitz_zeta, 0)))

elementwise("lgamma", lambda t, y, x: t * lax.digamma(x))
elementwise("digamma", lambda t, y, x: t * _trigamma(x))
elementwise("polygamma", _polygamma_by_order, lambda t, y, order, x: t * _polygamma(order + 1, x))
elementwise(
    "zeta",
    lambda t, y, s, q: t * jnp.where(jnp.isnan(y), y, _zeta_slope(s, q)),
    lambda t, y, s, q: t * (-s * lax.zeta(s + 1, q)),
)


# ---- exp(-|x|) times a modified Bessel function

# Beyond this the recurrences between orders cancel, and the asymptotic series has reached float64's precision.
_FAR = 25
_FAR_TERMS = 22
# Series in x**2, exact in float64 up to 1.
I0_SERIES = [1 / (4**k * math.factorial(k) ** 2) for k in range(10)]
I1_OVER_X_SERIES = [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(10)]


def _far_slope(order: int, size: Any) -> Any:
    """The asymptotic series, differentiated term by term."""
    ratios = (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _FAR_TERMS))
    terms = itertools.accumulate(ratios, lambda term, ratio: term * ratio, initial=1.0)
    inverse = 1 / jnp.where(size > _FAR, size, _FAR)
    series = horner(inverse, [-(k + 0.5) * term / math.sqrt(2 * math.pi) for k, term in enumerate(terms)])
    return series * inverse * lax.sqrt(inverse)


@in_full_precision
def _i0e_slope(x: Any) -> Any:
    sign = lax.sign(x)
    return jnp.where(abs(x) > _FAR, sign * _far_slope(0, abs(x)), lax.bessel_i1e(x) - sign * lax.bessel_i0e(x))


@in_full_precision
def _i1e_slope(x: Any) -> Any:
    sign, i1e, is_near = lax.sign(x), lax.bessel_i1e(x), abs(x) < 1
    near = jnp.where(is_near, x, 0)
    over_x = jnp.where(
        is_near, lax.exp(-sign * near) * horner(near * near, I1_OVER_X_SERIES), i1e / jnp.where(is_near, 1, x)
    )
    return jnp.where(abs(x) > _FAR, _far_slope(1, abs(x)), lax.bessel_i0e(x) - sign * i1e - over_x)


elementwise("bessel_i0e", lambda t, y, x: t * _i0e_slope(x))
elementwise("bessel_i1e", lambda t, y, x: t * _i1e_slope(x))
