"""Exponentials, logarithms and powers for whole vectors, to within a few units in the last place."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from ..code.instructions import F64, I32, I64, Value
from .polynomials import economised, evaluate

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


def by_precision(x: Value, single: Any, double: Any) -> Any:
    return double if x.dtype == F64 else single


def library(name: str, *args: Value) -> Value:
    return args[0].block.code.lanewise("library", args, args[0].dtype, name)


def unless_rare(is_rare: Value, usual: Value, name: str, *args: Value) -> Value:
    """``usual``, except where the C library must be asked."""
    return usual.block.code.lanewise("rarely", (is_rare, usual, *args), usual.dtype, name)


def with_sign_of(x: Value, sign: Value) -> Value:
    return x.block.code.apply("copysign", x, sign)


def in_parts(number: Fraction, dtype: np.dtype, count: int) -> list[float]:
    """Numbers of ``dtype`` whose sum is nearer to ``number`` with each."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number - sum(map(Fraction, parts))))))
    return parts


def reduced(x: Value, period: Fraction, terms: int) -> tuple[Value, Value]:
    """The nearest whole number of periods, in the low bits of an integer, and what is left of ``x``."""
    code, magic = x.block.code, 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds away the fraction
    shifted = code.fma(x, float(1 / period), magic)
    for part in in_parts(period, x.dtype, terms):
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
    n, r = reduced(_clipped(x, *by_precision(x, (-105.0, 89.0), (-747.0, 710.0))), _LN2, 2)
    # In two factors, as one power of two cannot reach both ends of the range.
    first, second = _power_of_two(n >> 1, x.dtype), _power_of_two(n - (n >> 1), x.dtype)
    return x.block.code.fma(_small_expm1(r), first, first) * second


def expm1(x: Value) -> Value:
    n, r = reduced(_clipped(x, -40.0, by_precision(x, 89.0, 710.0)), _LN2, 2)
    half = _power_of_two(n - 1, x.dtype)
    # Halving would flush the smallest numbers to zero.
    return (abs(x) < 2.0**-60).where(x, x.block.code.fma(half, _small_expm1(r), half - 0.5) * 2)


def _falling(x: Value) -> tuple[Value, Value]:
    """``exp(-|x|)`` as ``scale * (1 + rest)``. A function and its slope both start here, and so share the work."""
    last = float((np.finfo(x.dtype).maxexp - 1) * _LN2)  # where the scale becomes zero
    n, r = reduced(-(abs(x) > last).where(last, abs(x)), _LN2, 2)
    return _power_of_two(n, x.dtype), _small_expm1(r)


def decay(x: Value) -> Value:
    """``exp(-|x|)``."""
    scale, rest = _falling(x.args[0] if x.op == "neg" else x)
    return x.block.code.fma(scale, rest, scale)


def tanh(x: Value) -> Value:
    scale, rest = _falling(x * 2)
    return with_sign_of(x.block.code.fma(scale, rest, scale - 1) * (1 / (decay(x * 2) + 1)), x)


def logistic(x: Value) -> Value:
    return (x < 0).where(decay(x), 1) * (1 / (decay(x) + 1))


def logistic_slope(x: Value) -> Value:
    inverse = 1 / (decay(x) + 1)
    return decay(x) * inverse * inverse


def sinh(x: Value) -> Value:
    rise = expm1(abs(x))
    return unless_rare(abs(x) > 80, with_sign_of((rise + rise / (rise + 1)) * 0.5, x), "sinh", x)


def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return unless_rare(abs(x) > 80, x.block.code.fma(grown, 0.5, 0.5 / grown), "cosh", x)


def _log_term(n: int) -> Fraction:
    return Fraction(2, 2 * n + 3)


def _split(x: Value) -> tuple[Value, Value]:
    """``e`` and ``f`` of ``x = 2**e * (1 + f)``, with ``1 + f`` within √2 of 1."""
    bits, places = x.bits_as(by_precision(x, I32, I64)), np.finfo(x.dtype).nmant
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))) >> places
    return exponent.to(I32).to(x.dtype), (bits - (exponent << places)).bits_as(x.dtype) - 1


def _log_tail(f: Value) -> Value:
    """``log(1 + f) - f``, from ``log(1 + f) = 2 artanh(s)`` and ``2 s = f - s f``."""
    s = f / (f + 2)
    return s * f.block.code.fma(s * s, evaluate(economised(_log_term, 0.0, 0.0295, by_precision(f, 2, 6)), s * s), -f)


def _log(x: Value, correction: Any) -> Value:
    code, (e, f), tiny = x.block.code, _split(x), float(np.finfo(x.dtype).tiny)
    high, low = in_parts(_LN2, x.dtype, 2)
    usual = code.fma(e, high, f + (_log_tail(f) + code.fma(e, low, correction)))
    unusual = (x < 0).where(math.nan, (x < tiny).where(-math.inf, x))
    return ((x >= tiny) & (x < math.inf)).where(usual, unusual)


def log(x: Value) -> Value:
    return _log(x, 0)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return x.eq(0).where(x, _log(rounded, (x - (rounded - 1)) / rounded))


def remainder(x: Value, y: Value) -> Value:
    """Exactly C's ``fmod``. A quotient that was rounded up to a whole number shows in the sign of what is left."""
    code = x.block.code
    quotient = code.apply("trunc", abs(x) / abs(y))
    left = code.fma(-quotient, abs(y), abs(x))
    is_exact = (quotient < 2.0 ** np.finfo(x.dtype).nmant) & (abs(y) < math.inf)
    return unless_rare(~is_exact, with_sign_of((left < 0).where(left + abs(y), left), x), "fmod", x, y)


def asinh(x: Value) -> Value:
    size = abs(x)
    usual = log1p(size + size * size / (1 + x.block.code.apply("sqrt", x.block.code.fma(size, size, 1))))
    return unless_rare(size > 2.0**60, with_sign_of(usual, x), "asinh", x)


def acosh(x: Value) -> Value:
    excess = x - 1
    usual = (x < 1).where(math.nan, log1p(excess + x.block.code.apply("sqrt", excess * (excess + 2))))
    return unless_rare(x > 2.0**60, usual, "acosh", x)


def atanh(x: Value) -> Value:
    size = abs(x)
    return (size > 1).where(math.nan, with_sign_of(log1p(2 * size / (1 - size)) * 0.5, x))


def power(x: Value, y: Value) -> Value:
    """The exponential magnifies the logarithm's error, so that is taken in double precision, or in two parts."""
    code = x.block.code
    if x.dtype != F64:
        usual = exp(log(x.to(F64)) * y.to(F64)).to(x.dtype)
    else:
        high, low = _log_in_parts(x)
        product = high * y
        grown = exp(product)
        usual = (grown < math.inf).where(code.fma(grown, code.fma(low, y, code.fma(high, y, -product)), grown), grown)
    is_usual = (x >= float(np.finfo(x.dtype).tiny)) & (x < math.inf) & (abs(y) <= 16)
    return unless_rare(~is_usual, usual, "pow", x, y)


def _log_in_parts(x: Value) -> tuple[Value, Value]:
    """Their sum is within about 1e-17 of the logarithm, however large that is."""
    code, (e, f) = x.block.code, _split(x)
    high, low = in_parts(_LN2, x.dtype, 2)
    rough = float(np.float32(high))  # a product with it is exact
    whole, rest = e * rough, code.fma(e, (high - rough) + low, _log_tail(f))
    first = whole + f
    small = ((whole - first) + f) + rest
    total = first + small
    return total, (first - total) + small
