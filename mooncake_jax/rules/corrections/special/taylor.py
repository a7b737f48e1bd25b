"""Truncated power series in one variable, worked out while tracing.

A coefficient is a polynomial in whatever other values the formula reads, so a coefficient that cancels is known to
be zero for all of them.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

Monomial = frozenset[tuple[int, int]]  # (which value, its power), where the power may be negative
Polynomial = dict[Monomial, float]
ONE: Monomial = frozenset()

_MOST_MONOMIALS = 4  # in one coefficient, since each is computed at run time


class NoSeriesError(Exception):
    """The formula has a pole or a branch point, or is more than these series can express."""


def monomial_product(first: Monomial, second: Monomial, power: int = 1) -> Monomial:
    """``first * second**power``."""
    powers = collections.Counter(dict(first))
    powers.update({index: power * own for index, own in second})
    return frozenset(item for item in powers.items() if item[1])


def _dot(terms: Iterable[tuple[float, Polynomial, Polynomial]]) -> Polynomial:
    """A weighted sum of products. What cancels to within rounding is taken for zero."""
    parts = collections.defaultdict(list)
    for weight, first, second in terms:
        for (m, a), (n, b) in itertools.product(first.items(), second.items()):
            parts[monomial_product(m, n) if m and n else m or n].append(weight * a * b)
    sums = {m: sum(values) for m, values in parts.items()}
    found = {m: total for m, total in sums.items() if abs(total) > 4e-16 * max(map(abs, parts[m]))}
    if len(found) > _MOST_MONOMIALS or not all(map(math.isfinite, sums.values())):
        raise NoSeriesError
    return found


_UNIT: Polynomial = {ONE: 1.0}


@dataclasses.dataclass(frozen=True)
class Series:
    """The coefficients that are known, constant term first. An empty one is zero."""

    terms: tuple[Polynomial, ...]

    @staticmethod
    def of(length: int, *terms: Polynomial) -> "Series":
        return Series((*terms, *[{}] * (length - len(terms))))

    def constant(self, value: float) -> "Series":
        return Series.of(len(self.terms), {ONE: value} if value else {})

    @property
    def start(self) -> float:
        """The constant term, which must be a number."""
        if self.terms[0].keys() - {ONE}:
            raise NoSeriesError
        return self.terms[0].get(ONE, 0.0)

    def __add__(self, other: "Series | float") -> "Series":
        other = other if isinstance(other, Series) else self.constant(other)
        return Series(tuple(_dot([(1, a, _UNIT), (1, b, _UNIT)]) for a, b in zip(self.terms, other.terms)))

    def __neg__(self) -> "Series":
        return self * -1.0

    def __sub__(self, other: "Series") -> "Series":
        return self + -other

    def __mul__(self, other: "Series | float") -> "Series":
        a, b = self.terms, (other if isinstance(other, Series) else self.constant(other)).terms
        orders = range(min(len(a), len(b)))
        return Series(tuple(_dot((1, a[k], b[n - k]) for k in range(n + 1) if a[k] and b[n - k]) for n in orders))

    def __truediv__(self, other: "Series") -> "Series":
        """A common zero cancels, at the price of as many terms."""
        zeros = next((n for n, term in enumerate(other.terms) if term), None)
        if zeros is None or zeros >= len(self.terms) or any(self.terms[:zeros]) or len(other.terms[zeros]) != 1:
            raise NoSeriesError
        a, b = self.terms[zeros:], other.terms[zeros:]
        inverse = {monomial_product(ONE, m, -1): 1 / value for m, value in b[0].items()}
        quotient: list[Polynomial] = []
        for n in range(min(len(a), len(b))):
            remainder = _dot([(1, a[n], _UNIT), *((-1, quotient[k], b[n - k]) for k in range(n))])
            quotient.append(_dot([(1, remainder, inverse)]))
        return Series(tuple(quotient))

    def __pow__(self, exponent: float) -> "Series":
        if exponent == int(exponent) and abs(exponent) <= 8:
            product = math.prod([self] * abs(int(exponent)), start=self.constant(1.0))
            return product if exponent >= 0 else self.constant(1.0) / product  # type: ignore[return-value]
        return exp(log(self) * exponent)

    def change(self, n: int, slope: "list[Polynomial] | tuple[Polynomial, ...]", sign: int = 1) -> Polynomial:
        """Coefficient ``n`` of a function of this series, from the earlier ones of that function's slope."""
        return _dot((sign * k / n, self.terms[k], slope[n - k]) for k in range(1, n + 1))


def _integral(x: Series, function: Callable[[float], float], slope: Callable[[Series], Series]) -> Series:
    start = x.constant(function(x.start)).terms[0]
    slopes = slope(x).terms
    return Series((start, *(x.change(n, slopes) for n in range(1, len(slopes)))))


def _coupled(x: Series, odd: float, even: float, sign: int) -> tuple[Series, Series]:
    """Two functions of ``x`` that start at these values, each of which is the other's slope up to ``sign``."""
    first, second = ([x.constant(value).terms[0]] for value in (odd, even))
    for n in range(1, len(x.terms)):
        first.append(x.change(n, second))
        second.append(x.change(n, first, sign))
    return Series(tuple(first)), Series(tuple(second))


def exp(x: Series) -> Series:
    return _coupled(x, math.exp(x.start), math.exp(x.start), 1)[0]


def log(x: Series) -> Series:
    return _integral(x, math.log, lambda x: x**-1)


def _circular(x: Series) -> tuple[Series, Series]:
    return _coupled(x, math.sin(x.start), math.cos(x.start), -1)


def _hyperbolic(x: Series) -> tuple[Series, Series]:
    return _coupled(x, math.sinh(x.start), math.cosh(x.start), 1)


# By the name of the op. Outside its domain, each raises one of Python's arithmetic errors.
FUNCTIONS: dict[str, Callable[[Series], Series]] = {
    "exp": exp,
    "expm1": lambda x: _integral(x, math.expm1, exp),
    "log": log,
    "log1p": lambda x: _integral(x, math.log1p, lambda x: (x + 1) ** -1),
    "logistic": lambda x: (exp(-x) + 1) ** -1,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "sin": lambda x: _circular(x)[0],
    "cos": lambda x: _circular(x)[1],
    "tan": lambda x: Series.__truediv__(*_circular(x)),
    "sinh": lambda x: _hyperbolic(x)[0],
    "cosh": lambda x: _hyperbolic(x)[1],
    "tanh": lambda x: Series.__truediv__(*_hyperbolic(x)),
    "asin": lambda x: _integral(x, math.asin, lambda x: (-x * x + 1) ** -0.5),
    "atan": lambda x: _integral(x, math.atan, lambda x: (x * x + 1) ** -1),
    "asinh": lambda x: _integral(x, math.asinh, lambda x: (x * x + 1) ** -0.5),
    "atanh": lambda x: _integral(x, math.atanh, lambda x: (-x * x + 1) ** -1),
    "erf": lambda x: _integral(x, math.erf, lambda x: exp(-x * x) * (2 / math.sqrt(math.pi))),
}
