"""Sines, tangents and their inverses for whole vectors, to within a few units in the last place."""

import math
from fractions import Fraction

from ..code.instructions import Value
from .elementary import by_precision, in_parts, reduced, unless_rare, with_sign_of
from .polynomials import economised, evaluate

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


def _sin_term(n: int) -> Fraction:
    return Fraction((-1) ** (n + 1), math.factorial(2 * n + 3))


def _cos_term(n: int) -> Fraction:
    return Fraction((-1) ** (n + 1), math.factorial(2 * n + 2))


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """The number of right angles in ``x``, and the sine and cosine of the rest."""
    code, (n, r) = x.block.code, reduced(x, _HALF_PI, 3)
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


def _atan_term(n: int) -> Fraction:
    return Fraction((-1) ** (n + 1), 2 * n + 3)


def _angle(rise: Value, run: Value) -> Value:
    """In the first quadrant. It is measured from the nearest multiple of half a right angle."""
    code, edge = rise.block.code, math.tan(math.pi / 8)
    is_low, is_high = rise <= run * edge, run <= rise * edge
    t = is_low.where(rise, is_high.where(-run, rise - run)) / is_low.where(run, is_high.where(rise, rise + run))
    halves = is_low.where(0, is_high.where(2, code.constant(1, t.dtype)))
    high, low = in_parts(_HALF_PI / 2, t.dtype, 2)
    tail = code.fma(
        t * t * t, evaluate(economised(_atan_term, 0.0, 0.172, by_precision(t, 4, 10)), t * t), halves * low
    )
    return code.fma(halves, high, t + tail)


def atan(x: Value) -> Value:
    return with_sign_of(_angle(abs(x), x.block.code.constant(1, x.dtype)), x)


def atan2(y: Value, x: Value) -> Value:
    angle, total = _angle(abs(y), abs(x)), abs(y) + abs(x)
    is_rare = ~((total > 2.0**-100) & (total < 2.0**100))
    return unless_rare(is_rare, with_sign_of((x < 0).where(math.pi - angle, angle), y), "atan2", y, x)


def _other_side(x: Value) -> Value:
    return x.block.code.apply("sqrt", (1 - x) * (1 + x))


def asin(x: Value) -> Value:
    return with_sign_of(_angle(abs(x), _other_side(x)), x)


def acos(x: Value) -> Value:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0).where(math.pi - angle, angle)
