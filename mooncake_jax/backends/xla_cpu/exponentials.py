"""Polynomials in float32 for the functions of ``ops/elementary.py``, fitted for the least relative error.

XLA's own handle every argument alike, and take two to ten times as long as a pass over memory. These take one or two.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import _compat, tuning
from ...numerics.polynomials import horner
from ...target import Target
from .barriers import fusion_barrier

_EXP_SERIES = (1, 1, 0.499992307, 0.166671151, 0.0418902729, 0.00831250819)  # for |r| <= log(2) / 2, to 1.1e-7
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23
# Adding this rounds a small number to a whole one, and leaves that, as a biased exponent, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**_FRACTION_BITS + _EXPONENT_BIAS)
_UNDERFLOW = {1: -88.0, -1: -88.7}  # where that is the exponent of zero, or its negative that of infinity

# Of `tanh(x) / x` in `x**2`, to 1.6e-8, up to where `tanh` rounds to 1.
_TANH_ABOVE = (1, 0.134032165, 0.00352194033, 2.10437901e-05, 1.39621268e-08)
_TANH_BELOW = (1, 0.46736541, 0.0259772315, 0.000332875966, 8.02391178e-07)
_TANH_FLAT = 8.7

# Of `erfc(x) * exp(x**2) / t` in `t = 1 / (1 + 0.4 * x)`, for every positive `x` short of underflow, to 5.8e-8.
_ERFC_SERIES = (
    *(0.225626299, 0.226575694, 0.2009587, 0.196962561, 0.0715094176),
    *(0.0997279492, 0.0738435922, -0.1354718, 0.0402676443),
)


def _exp_parts(x: Array, sign: int) -> tuple[Array, Array]:
    """``exp(r)`` and ``2**(sign * n)``, where ``x = r + n * log(2)`` and ``r`` is least. A NaN passes through ``r``."""
    x = jnp.where(x < _UNDERFLOW[sign], _UNDERFLOW[sign], x)
    bits = lax.bitcast_convert_type(x * (sign * math.log2(math.e)) + _ROUNDER, np.int32)
    # In integers, because XLA would cancel the rounder against itself.
    r = x - (bits - _ROUNDER.view(np.int32)).astype(x.dtype) * (sign * math.log(2))
    return horner(r, _EXP_SERIES), lax.bitcast_convert_type(bits << _FRACTION_BITS, x.dtype)


def _decay(x: Array) -> Array:
    return lax.mul(*_exp_parts(x, 1))


def _shared_decay(x: Array) -> Array:
    series, inverse_power = _exp_parts(x, -1)
    return fusion_barrier(series) / inverse_power  # XLA does not repeat a division, so that comes last


def _logistic(x: Array) -> Array:
    small = _decay(-abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def _tanh(x: Array) -> Array:
    """Selections are single instructions, where a minimum or a maximum takes several to keep NaN."""
    square = jnp.where(x * x > _TANH_FLAT**2, _TANH_FLAT**2, x * x)
    above, below = x * horner(square, _TANH_ABOVE), horner(square, _TANH_BELOW)
    # The division comes last, as XLA would keep its result in memory for the selections.
    above = jnp.where(above > below, below, jnp.where(above < -below, -below, above))
    return fusion_barrier(above) / fusion_barrier(below)


def _erfc(x: Array) -> Array:
    t = 1 / (1 + 0.4 * abs(x))
    tail = _decay(-(x * x)) * (t * horner(t, _ERFC_SERIES))
    return jnp.where(x < 0, 2 - tail, tail)


def _logistic_slope(x: Array) -> Array:
    small = fusion_barrier(_decay(-abs(x)))
    return small / lax.square(1 + small)


def by_polynomials(target: Target, x: Array, *, function: str) -> Array | None:
    if x.dtype != np.float32 or not isinstance(x.size, int) or x.size < tuning.POLYNOMIAL_LEAST_SIZE:
        return None
    x = _compat.convert(x, x.dtype, weak_type=False)  # or under x64 it would become float64 on meeting a Python number
    if function == "shared_decay" and not target.xla.sums_take_in_shared_ops:  # or both sides of its division are kept
        return _shared_decay(x)
    if function in ("logistic_slope", "tanh"):  # these have their barriers inside
        return _tanh(x) if function == "tanh" else _logistic_slope(x)
    # Without a barrier, a sum that follows would take in the polynomial, and put each of its constants in memory.
    return fusion_barrier({"logistic": _logistic, "erfc": _erfc}.get(function, _decay)(x))
