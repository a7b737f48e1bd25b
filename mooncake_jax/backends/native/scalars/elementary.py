"""Exponentials, logarithms and circular functions for whole vectors, to within a few units in the last place."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from ..code.instructions import F64, I32, I64, Value
from .polynomials import economised, evaluate

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


def by_precision(x: Value, single: Any, double: Any) -> Any:
    return double if x.dtype == F64 else single


def library(name: str, *args: Value) -> Value:
    return args[0].block.code.lanewise("library", args, args[0].dtype, name)


def unless_rare(is_rare: Value, usual: Value, name: str, *args: Value) -> Value:
    """``usual``, except where the C library must be asked."""
    return usual.block.code.lanewise("rarely", (is_rare, usual, *args), usual.dtype, name)


def with_sign_of(x: Value, sign: Value) -> Value:
    return x.block.code.apply("copysign", x, sign)


def _parts(number: Fraction, dtype: np.dtype, count: int) -> list[float]:
    """Numbers of ``dtype`` whose sum is nearer to ``number`` with each."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number - sum(map(Fraction, parts))))))
    return parts


def _reduced(x: Value, period: Fraction, terms: int) -> tuple[Value, Value]:
    """The nearest whole number of periods, in the low bits of an integer, and what is left of ``x``."""
    code, magic = x.block.code, 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds away the fraction
    shifted = code.fma(x, float(1 / period), magic)
    for part in _parts(period, x.dtype, terms):
        x = code.fma(shifted - magic, -part, x)
    integer = by_precision(x, I32, I64)
    return shifted.bits_as(integer) - int(np.array(magic, x.dtype).view(integer)), x


def _power_of_two(exponent: Value, dtype: np.dtype) -> Value:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).bits_as(dtype)


def _clipped(x: Value, low: float, high: float) -> Value:
    """A NaN stays one."""
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _exp_term(n: int) -> Fraction:
    return Fraction(1, math.factorial(n + 2))


def _small_expm1(r: Value) -> Value:
    return r.block.code.fma(r * r, evaluate(economised(_exp_term, -0.35, 0.35, by_precision(r, 4, 10)), r), r)


def exp(x: Value) -> Value:
    n, r = _reduced(_clipped(x, *by_precision(x, (-105.0, 89.0), (-747.0, 710.0))), _LN2, 2)
    # In two factors, as one power of two cannot reach both ends of the range.
    first, second = _power_of_two(n >> 1, x.dtype), _power_of_two(n - (n >> 1), x.dtype)
    return x.block.code.fma(_small_expm1(r), first, first) * second


def expm1(x: Value) -> Value:
    n, r = _reduced(_clipped(x, -40.0, by_precision(x, 89.0, 710.0)), _LN2, 2)
    half = _power_of_two(n - 1, x.dtype)
    # Halving would flush the smallest numbers to zero.
    return (abs(x) < 2.0**-60).where(x, x.block.code.fma(half, _small_expm1(r), half - 0.5) * 2)


def tanh(x: Value) -> Value:
    size = abs(x)
    n, r = _reduced((size > 20).where(20, size) * -2, _LN2, 2)
    scale = _power_of_two(n, x.dtype)
    fall = x.block.code.fma(scale, _small_expm1(r), scale - 1)
    return with_sign_of(fall / (fall + 2), x)


def sinh(x: Value) -> Value:
    rise = expm1(abs(x))
    return unless_rare(abs(x) > 80, with_sign_of((rise + rise / (rise + 1)) * 0.5, x), "sinh", x)


def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return unless_rare(abs(x) > 80, x.block.code.fma(grown, 0.5, 0.5 / grown), "cosh", x)


def _log_term(n: int) -> Fraction:
    return Fraction(2, 2 * n + 3)


def _log(x: Value, correction: Any) -> Value:
    """``log(x) + correction``, by ``log(m) = 2 artanh((m - 1) / (m + 1))`` for a mantissa within √2 of 1."""
    code, info, integer = x.block.code, np.finfo(x.dtype), by_precision(x, I32, I64)
    exponent = (x.bits_as(integer) - int(np.array(math.sqrt(0.5), x.dtype).view(integer))) >> info.nmant
    f = (x.bits_as(integer) - (exponent << info.nmant)).bits_as(x.dtype) - 1
    s, e = f / (f + 2), exponent.to(I32).to(x.dtype)
    tail = s * s * evaluate(economised(_log_term, 0.0, 0.0295, by_precision(x, 2, 6)), s * s)
    high, low = _parts(_LN2, x.dtype, 2)
    usual = code.fma(e, high, f + code.fma(s, tail - f, code.fma(e, low, correction)))
    unusual = (x < 0).where(math.nan, (x < float(info.tiny)).where(-math.inf, x))
    return ((x >= float(info.tiny)) & (x < math.inf)).where(usual, unusual)


def log(x: Value) -> Value:
    return _log(x, 0)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return x.eq(0).where(x, _log(rounded, (x - (rounded - 1)) / rounded))


def _sin_term(n: int) -> Fraction:
    return Fraction((-1) ** (n + 1), math.factorial(2 * n + 3))


def _cos_term(n: int) -> Fraction:
    return Fraction((-1) ** (n + 1), math.factorial(2 * n + 2))


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """The number of right angles in ``x``, and the sine and cosine of the rest."""
    code, (n, r) = x.block.code, _reduced(x, _HALF_PI, 3)
    z = r * r
    sine = code.fma(z * r, evaluate(economised(_sin_term, 0.0, 0.63, by_precision(x, 3, 5)), z), r)
    return n, sine, code.fma(z, evaluate(economised(_cos_term, 0.0, 0.63, by_precision(x, 3, 6)), z), 1)


def _circular(name: str, x: Value, usual: Value) -> Value:
    return unless_rare(abs(x) > by_precision(x, 2.0**15, 2.0**30), usual, name, x)


def _turned(n: Value, sine: Value, cosine: Value) -> Value:
    value = (n & 1).ne(0).where(cosine, sine)
    return (value.bits_as(n.dtype) ^ ((n & 2) << (8 * n.dtype.itemsize - 2))).bits_as(value.dtype)


def sin(x: Value) -> Value:
    return _circular("sin", x, x.eq(0).where(x, _turned(*_quadrant(x))))


def cos(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    return _circular("cos", x, _turned(n + 1, sine, cosine))


def tan(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    is_odd = (n & 1).ne(0)
    return _circular("tan", x, x.eq(0).where(x, is_odd.where(-cosine, sine) / is_odd.where(sine, cosine)))


def remainder(x: Value, y: Value) -> Value:
    """Exactly C's ``fmod``. A quotient that was rounded up to a whole number shows in the sign of what is left."""
    code = x.block.code
    quotient = code.apply("trunc", abs(x) / abs(y))
    left = code.fma(-quotient, abs(y), abs(x))
    is_exact = (quotient < 2.0 ** np.finfo(x.dtype).nmant) & (abs(y) < math.inf)
    return unless_rare(~is_exact, with_sign_of((left < 0).where(left + abs(y), left), x), "fmod", x, y)
