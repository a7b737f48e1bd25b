"""The error functions and those of the gamma function, for whole vectors."""

import functools
import math
from fractions import Fraction

import jax
import numpy as np
from scipy import special

from .... import _compat
from ..code.instructions import F64, Value
from .circular import tan
from .elementary import by_precision, decay, library, log, log1p, unless_rare, with_sign_of
from .polynomials import economised, evaluate, fitted

_PIVOT = 3.5  # `(x - pivot) / (x + pivot)` maps the half line to the range of a fit
# Of `w = -log(1 - x²)`: below the first, `erf_inv(x) / x` is fitted in `w`; up to the second, in its root.
_CENTRAL_END, _TAIL_END = 4.0, 37.0
_TAIL_MIDDLE, _TAIL_HALF = ((math.sqrt(_TAIL_END) + sign * math.sqrt(_CENTRAL_END)) / 2 for sign in (1, -1))


def _erf_term(n: int) -> Fraction:
    return Fraction((-1) ** n, math.factorial(n) * (2 * n + 1)) * Fraction(2 / math.sqrt(math.pi))


def _flattened_erfc(t: np.ndarray) -> np.ndarray:
    x = _PIVOT * (1 + t) / (1 - t)
    return (x + _PIVOT) * special.erfcx(x)


def _upper_tail(x: Value) -> Value:
    """``erfc(|x|)``."""
    code, size = x.block.code, (abs(x) > 28).where(28, abs(x))
    inverse = 1 / (size + _PIVOT)
    scaled = evaluate(fitted(_flattened_erfc, by_precision(x, 10, 23)), (size - _PIVOT) * inverse) * inverse
    lost = code.fma(size, size, -(size * size))  # which the exponential would magnify
    return code.fma(-scaled, lost, scaled) * decay(x * x)


def erfc(x: Value) -> Value:
    tail = _upper_tail(x)
    return x.eq(0).where(1, (x < 0).where(2 - tail, tail))


def erf(x: Value) -> Value:
    near = x * evaluate(economised(_erf_term, 0.0, 1.0, by_precision(x, 6, 11)), x * x)
    return (abs(x) < 1).where(near, with_sign_of(1 - _upper_tail(x), x))


def _inverse_over_argument(w: np.ndarray) -> np.ndarray:
    x = np.sqrt(-np.expm1(-w))
    return np.where(x < 0.7, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


def _central_inverse(t: np.ndarray) -> np.ndarray:
    return _inverse_over_argument((t + 1) * _CENTRAL_END / 2)


def _tail_inverse(t: np.ndarray) -> np.ndarray:
    return _inverse_over_argument((_TAIL_MIDDLE + _TAIL_HALF * t) ** 2)


def erf_inv(x: Value) -> Value:
    code, size = x.block.code, abs(x)
    w = -log((1 - size) * (1 + size))
    central = evaluate(fitted(_central_inverse, by_precision(x, 8, 19)), code.fma(w, 2 / _CENTRAL_END, -1))
    root = (code.apply("sqrt", w) - _TAIL_MIDDLE) * (1 / _TAIL_HALF)
    tail = evaluate(fitted(_tail_inverse, by_precision(x, 15, 36)), root)
    return x * size.eq(1).where(math.inf, (w < _CENTRAL_END).where(central, tail))


# B(2n) / 2n, the coefficients of the asymptotic series
_DIGAMMA_TERMS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


@functools.cache
def _digamma_is_infinite_at_zero() -> bool:
    """The older JAX gives NaN."""
    with _compat.outside_any_trace(), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        return math.isinf(jax.lax.digamma(0.0))


def digamma(x: Value) -> Value:
    """The asymptotic series, ten steps up the recurrence; and by reflection for a negative ``x``."""
    code, y = x.block.code, (x <= 0).where(1 - x, x)
    # 1 / (y + k) + 1 / (y + 9 - k) share a numerator.
    pairs = sum((1 / ((y + k) * (y + (_DIGAMMA_SHIFT - 1 - k))) for k in range(1, _DIGAMMA_SHIFT // 2)), 0)
    steps = 1 / y + 1 / (y + (_DIGAMMA_SHIFT - 1)) + code.fma(y, 2, _DIGAMMA_SHIFT - 1) * pairs
    inverse = 1 / (y + _DIGAMMA_SHIFT)
    series = inverse * code.fma(inverse, evaluate(_DIGAMMA_TERMS, inverse * inverse), 0.5)
    positive = (y > 2.0**60).where(log(y), log1p(y + (_DIGAMMA_SHIFT - 1)) - series - steps)
    fraction = x - code.apply("roundeven", x)
    pole = x.eq(0).where(-1 / x, math.nan) if _digamma_is_infinite_at_zero() else math.nan
    return (x <= 0).where(fraction.eq(0).where(pole, positive - math.pi / tan(fraction * math.pi)), positive)


def lgamma(x: Value) -> Value:
    """Stirling's series, six steps up the recurrence. That cancels digits, which only single precision can spare."""
    if x.dtype == F64:
        return library("lgamma", x)
    code, y = x.block.code, x.to(F64)
    z, steps = y + 6, y * (y + 5)
    series = evaluate((1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188), 1 / (z * z)) / z
    found = code.fma(z - 0.5, log(z), math.log(2 * math.pi) / 2 - z) + series - log(steps * (steps + 4) * (steps + 6))
    return unless_rare((x <= 0) | x.eq(math.inf), (x.eq(1) | x.eq(2)).where(0, found.to(x.dtype)), "lgamma", x)
