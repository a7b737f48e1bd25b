"""Polynomials that stand in for functions. Their coefficients are derived here, from series or from samples."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from ..code.instructions import Value


def evaluate(coefficients: Sequence[float], x: Value) -> Value:
    """From the lowest power up. The even and the odd terms are two chains, which the processor runs side by side."""
    code = x.block.code

    def horner(terms: Sequence[float], at: Value) -> Value:
        return functools.reduce(lambda sum_, c: code.fma(sum_, at, c), terms[-2::-1], code.constant(terms[-1], x.dtype))

    if len(coefficients) < 7:
        return horner(coefficients, x)
    # The first term is added last, so that the others' rounding is scaled down by `x`.
    return code.fma(
        code.fma(horner(coefficients[2::2], x * x), x, horner(coefficients[1::2], x * x)), x, coefficients[0]
    )


def _composed(coefficients: Sequence[Fraction], shift: Fraction, scale: Fraction) -> list[Fraction]:
    """Those of ``p(shift + scale * x)``."""
    count = len(coefficients)
    return [
        scale**k * sum(math.comb(n, k) * shift ** (n - k) * coefficients[n] for n in range(k, count))
        for k in range(count)
    ]


@functools.cache
def _chebyshev(degree: int) -> tuple[int, ...]:
    if degree < 2:
        return ((1,), (0, 1))[degree]
    return tuple(2 * a - b for a, b in zip((0, *_chebyshev(degree - 1)), (*_chebyshev(degree - 2), 0, 0)))


@functools.cache
def economised(term: Callable[[int], Fraction], low: float, high: float, degree: int) -> tuple[float, ...]:
    """The power series with these terms, cut to ``degree`` with an error that is nearly level from low to high."""
    middle, half = (Fraction(high) + Fraction(low)) / 2, (Fraction(high) - Fraction(low)) / 2
    series = _composed([term(n) for n in range(degree + 12)], middle, half)
    while len(series) > degree + 1:
        highest = _chebyshev(len(series) - 1)
        series = [c - series[-1] * t / highest[-1] for c, t in zip(series[:-1], highest)]
    return tuple(map(float, _composed(series, -middle / half, 1 / half)))


@functools.cache
def fitted(function: Callable[[np.ndarray], np.ndarray], degree: int) -> tuple[float, ...]:
    """The polynomial nearest to ``function`` from -1 to 1. Many samples average out their own rounding."""
    x = np.cos(np.pi * (np.arange(4096) + 0.5) / 4096)
    basis, y = np.polynomial.chebyshev.chebvander(x, degree), function(x)
    weights = np.zeros(degree + 1)
    for _ in range(2):  # the second round fits what the first one's rounding left
        left = y - np.polynomial.chebyshev.chebval(x, weights)
        weights += (basis * left[:, None]).sum(0) / (basis * basis).sum(0)
    return tuple(np.polynomial.chebyshev.cheb2poly(weights).tolist())
