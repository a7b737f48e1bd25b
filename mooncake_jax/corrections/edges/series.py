"""Power series in one small step, whose coefficients are polynomials in values known only when the program runs.

They are worked out in Python while a pattern is matched, so what they prove costs nothing at run time.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

Monomial = tuple[tuple[int, int], ...]  # pairs of a symbol's index and its exponent
Term = tuple[tuple[int, Monomial], float]  # the power of the step and a monomial, with their factor

_MOST_TERMS = 24


class NoSeriesError(Exception):
    """There is no power series at this point, or none that is short enough to work out."""


@dataclasses.dataclass(frozen=True)
class Applied:
    """The symbol for a function of a coefficient: one of ``SLOPES``, ``reciprocal``, or ``positive`` for 0 or 1."""

    function: str
    argument: tuple[Term, ...]


class Algebra:
    """The symbols, the precision and the assumptions that some series share."""

    def __init__(self, length: int, tolerance: float) -> None:
        self.length = length  # powers from this one on are dropped
        self.tolerance = tolerance  # terms that cancel to this share of their size are taken to be rounding
        self.symbols: list[Any] = []
        self.nonzero: dict[tuple[Term, ...], None] = {}  # coefficients that the results assume not to be zero
        self.divided_by_zero = False

    def series(self, terms: Iterable[Term], order: float = math.inf) -> Series:
        sums: dict[Any, float] = collections.defaultdict(float)
        sizes: dict[Any, float] = collections.defaultdict(float)
        for key, factor in terms:
            sums[key] += factor
            sizes[key] += abs(factor)
        kept = {key: factor for key, factor in sums.items() if abs(factor) > self.tolerance * sizes[key]}
        if any(power >= self.length for power, _ in kept):
            order = min(order, self.length)
        kept = {key: factor for key, factor in kept.items() if key[0] < order}
        if len(kept) > _MOST_TERMS or not all(map(math.isfinite, sizes.values())):
            raise NoSeriesError
        return Series(self, kept, order)

    def number(self, value: float, power: int = 0) -> Series:
        return self.series([((power, ()), value)])

    def symbol(self, meaning: Hashable) -> Series:
        if meaning not in self.symbols:
            self.symbols.append(meaning)
        return self.series([((0, ((self.symbols.index(meaning), 1),)), 1.0)])

    def meanings(self, terms: Iterable[Term]) -> list[Any]:
        """What the symbols in these terms stand for."""
        indices = sorted({index for (_, monomial), _ in terms for index, _ in monomial})
        return [self.symbols[index] for index in indices]

    def evaluate(self, terms: Iterable[Term], value_of: Callable[[Any], Any], start: Any) -> list[Any]:
        """``start`` times each of these terms, without the step. ``value_of`` gives what is not ``Applied``."""
        values = []
        for (_, monomial), factor in terms:
            value = start * factor
            # One factor at a time, since a power of a length scale overflows long before the term does.
            for index, exponent in monomial:
                x = self._value(self.symbols[index], value_of, start.dtype)
                for _ in range(abs(exponent)):
                    value = value * x if exponent > 0 else value / x
            values.append(value)
        return values

    def _value(self, meaning: Any, value_of: Callable[[Any], Any], dtype: Any) -> Any:
        if not isinstance(meaning, Applied):
            return value_of(meaning).astype(dtype)
        x = sum(self.evaluate(meaning.argument, value_of, jnp.ones((), dtype)))
        return jnp.asarray(x > 0, dtype) if meaning.function == "positive" else getattr(lax, meaning.function)(x)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """The sum of ``terms``, and an unknown rest that starts at the power ``order``. Powers may be negative."""

    algebra: Algebra
    terms: dict[tuple[int, Monomial], float]
    order: float

    @property
    def lowest(self) -> float:
        """The first power that may have a coefficient."""
        return min((power for power, _ in self.terms), default=self.order)

    @property
    def items(self) -> tuple[Term, ...]:
        return tuple(sorted(self.terms.items()))

    @property
    def number(self) -> float | None:
        """Its value, if it is just a number."""
        return self.terms.get((0, ()), 0.0) if self.order == math.inf and self.terms.keys() <= {(0, ())} else None

    def __getitem__(self, power: float) -> Series:
        """A coefficient."""
        if power >= self.order:
            raise NoSeriesError
        return Series(self.algebra, {(0, m): factor for (p, m), factor in self.terms.items() if p == power}, math.inf)

    def _lift(self, other: Series | float) -> Series:
        return other if isinstance(other, Series) else self.algebra.number(other)

    def __add__(self, other: Series | float) -> Series:
        other = self._lift(other)
        return self.algebra.series([*self.terms.items(), *other.terms.items()], min(self.order, other.order))

    def __mul__(self, other: Series | float) -> Series:
        other = self._lift(other)
        order = min(self.order + other.lowest, other.order + self.lowest)
        pairs = ((left, right) for left in self.terms.items() for right in other.terms.items())
        products = (((p + q, _product(m, n)), a * b) for ((p, m), a), ((q, n), b) in pairs if p + q < order)
        return self.algebra.series(products, order)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Series:
        return Series(self.algebra, {key: -factor for key, factor in self.terms.items()}, self.order)

    def __sub__(self, other: Series | float) -> Series:
        return self + -other

    def __rsub__(self, other: float) -> Series:
        return -self + other

    def __truediv__(self, other: Series) -> Series:
        return self * other**-1

    def __pow__(self, exponent: int) -> Series:
        if abs(exponent) > 16:
            raise NoSeriesError
        base = self._reciprocal() if exponent < 0 else self
        return math.prod([base] * abs(exponent), start=self.algebra.number(1))

    def _reciprocal(self) -> Series:
        lead, algebra = self.leading(), self.algebra
        algebra.divided_by_zero |= self.lowest > 0
        if len(lead.terms) == 1:
            (((_, monomial), factor),) = lead.items
            scale = algebra.series([((0, tuple((index, -n) for index, n in monomial)), 1 / factor)])
        else:
            scale = algebra.symbol(Applied("reciprocal", lead.items))
        shift = algebra.number(1, -int(self.lowest))
        rest = algebra.series([term for term in self.items if term[0][0] > self.lowest], self.order) * shift * scale
        total = algebra.number(1)
        if rest.lowest < math.inf:
            total = algebra.series(total.items, 1)
            for _ in range(algebra.length):
                total = 1 - rest * total
        return total * scale * shift

    def leading(self) -> Series:
        """The first coefficient, which from now on is assumed not to be zero."""
        lead = self[self.lowest]
        if lead.number is None:
            self.algebra.nonzero[lead.items] = None
        return lead

    def is_positive(self, side: int) -> Series:
        """1 or 0, for a small step with the sign of ``side``."""
        lead = self.leading() * side ** int(self.lowest)
        if lead.number is not None:
            return self.algebra.number(float(lead.number > 0))
        # Multiples of one polynomial share a symbol.
        first = lead.items[0][1]
        symbol = self.algebra.symbol(Applied("positive", tuple((key, factor / first) for key, factor in lead.items)))
        return symbol if first > 0 else 1 - symbol

    def apply(self, function: str) -> Series:
        """One of ``SLOPES``: its value at the start, plus the integral of its slope."""
        start, algebra = self[0], self.algebra
        if self.lowest < 0 or (function == "sqrt" and start.number == 0):
            raise NoSeriesError
        if start.number is None:
            value = algebra.symbol(Applied(function, start.items))
        else:
            try:
                value = algebra.number(getattr(math, function)(start.number))
            except (ValueError, OverflowError):
                raise NoSeriesError from None
        order = min(self.order, algebra.length)
        if order == 1 or all(power == 0 for power, _ in self.terms):
            return algebra.series(value.items, self.order)
        change = algebra.series([((p - 1, m), p * factor) for (p, m), factor in self.items if p], order - 1)
        slope = SLOPES[function](algebra.series(self.items, order - 1)) * change
        if slope.lowest < 0:  # it starts within rounding of a singularity
            raise NoSeriesError
        return value + algebra.series([((p + 1, m), f / (p + 1)) for (p, m), f in slope.items], slope.order + 1)


def _product(first: Monomial, second: Monomial) -> Monomial:
    if not first or not second:
        return first or second
    exponents = dict(first)
    for index, exponent in second:
        exponents[index] = exponents.get(index, 0) + exponent
    return tuple(sorted(item for item in exponents.items() if item[1]))


# The functions that have these names in both `math` and `lax`.
SLOPES: dict[str, Callable[[Series], Series]] = {
    "exp": lambda x: x.apply("exp"),
    "expm1": lambda x: x.apply("exp"),
    "log": lambda x: x**-1,
    "log1p": lambda x: (1 + x) ** -1,
    "sqrt": lambda x: 0.5 * x.apply("sqrt") ** -1,
    "sin": lambda x: x.apply("cos"),
    "cos": lambda x: -x.apply("sin"),
    "tan": lambda x: 1 + x.apply("tan") ** 2,
    "sinh": lambda x: x.apply("cosh"),
    "cosh": lambda x: x.apply("sinh"),
    "tanh": lambda x: 1 - x.apply("tanh") ** 2,
    "asin": lambda x: (1 - x * x).apply("sqrt") ** -1,
    "acos": lambda x: -((1 - x * x).apply("sqrt") ** -1),
    "atan": lambda x: (1 + x * x) ** -1,
    "asinh": lambda x: (1 + x * x).apply("sqrt") ** -1,
    "atanh": lambda x: (1 - x * x) ** -1,
    "erf": lambda x: 2 / math.sqrt(math.pi) * (-x * x).apply("exp"),
    "erfc": lambda x: -2 / math.sqrt(math.pi) * (-x * x).apply("exp"),
}
