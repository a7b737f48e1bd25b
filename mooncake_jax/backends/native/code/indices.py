"""Positions along an axis: a Python ``int``, or a sum of multiples of values whose ranges are known.

The ranges settle most tests while the code is generated, which is what takes bounds checks out of loops. The multiple
of the lane number says whether a vector of positions is contiguous.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .builder import Code
from .instructions import BOOL, I32, I64, U64, Value


class Index:
    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Value, int], ...], constant: int = 0) -> None:
        self.terms, self.constant, self._hash = terms, constant, hash((terms, constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Index and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Position) -> Position:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other) if other else self
        terms = dict(self.terms)
        for value, times in other.terms:
            terms[value] = terms.get(value, 0) + times
        return _index(sorted(terms.items(), key=lambda term: term[0].number), self.constant + other.constant)

    def __mul__(self, factor: int) -> Position:
        return self if factor == 1 else _index([(x, n * factor) for x, n in self.terms], self.constant * factor)

    def __sub__(self, other: Position) -> Position:
        return self + other * -1

    def __rsub__(self, other: int) -> Position:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Position = Any  # an `int` or an `Index`
Place = tuple[Position, ...]  # one for each axis


def _index(terms: Sequence[tuple[Value, int]], constant: int) -> Position:
    kept = tuple(term for term in terms if term[1])
    return Index(kept, constant) if kept else constant


def position(value: Value, low: int | None = None, high: int | None = None) -> Position:
    """A 64-bit integer, which is known to lie from ``low`` to ``high`` wherever it is computed."""
    if value.op == "const":
        return value.detail
    if low is not None and high is not None:
        value.bounds = max(low, value.bounds[0]), min(high, value.bounds[1])
    return value.bounds[0] if value.bounds[0] == value.bounds[1] else Index(((value, 1),))


def clamped(code: Code, value: Value, high: int) -> Position:
    """Any integer, moved into the range from 0 to ``high``."""
    value = code.apply("min", value, high).to(I64) if value.dtype == U64 else value.to(I64)
    if value.op != "const" and value.bounds[0] >= 0 and value.bounds[1] <= high:
        return position(value)
    return position(code.apply("min", code.apply("max", value, 0), high), 0, high)


def terms_of(at: Position) -> tuple[tuple[Value, int], ...]:
    return at.terms if type(at) is Index else ()


def bounds(at: Position) -> tuple[int, int]:
    if type(at) is not Index:
        return at, at
    low = high = at.constant
    for value, times in at.terms:
        least, most = value.bounds if times > 0 else value.bounds[::-1]
        low, high = low + times * least, high + times * most
    return low, high


def lanes_of(at: Position) -> int:
    return max((value.lanes for value, _ in terms_of(at)), default=1)


def by_lane(at: Position) -> tuple[Position, int | None]:
    """The position in the first lane, and the step from lane to lane; ``None`` if that is uneven."""
    vectors = [term for term in terms_of(at) if term[0].lanes > 1]
    if not vectors:
        return at, 0
    if len(vectors) > 1 or vectors[0][0].op != "lane":
        return at, None
    return _index([term for term in at.terms if term[0].lanes == 1], at.constant), vectors[0][1]


def value_of(code: Code, at: Position, dtype: Any = I64) -> Value:
    """Scalars are summed before vectors, and outer loops' terms first, so that the partial sums leave inner loops."""
    if type(at) is not Index:
        return code.constant(at, dtype)
    scalars, vectors = code.constant(0, I64), code.constant(0, dtype)
    for value, times in sorted(at.terms, key=lambda term: term[0].block.depth):
        if value.lanes == 1:
            scalars = scalars + value * times
        else:
            vectors = vectors + value.to(dtype) * times
    return (scalars + at.constant).to(dtype) + vectors


def is_below(code: Code, at: Position, limit: int) -> Value:
    low, high = bounds(at)
    if high < limit or low >= limit:
        return code.constant(high < limit, BOOL)
    _note_cut(code, at, limit)
    dtype = I32 if lanes_of(at) > 1 and max(-low, high) < 2**30 else I64
    vector = _index([term for term in at.terms if term[0].lanes > 1], 0)
    if vector == 0:
        return value_of(code, at - at.constant) < limit - at.constant
    # With the scalars on one side, the other does not change from step to step.
    return value_of(code, vector, dtype) < value_of(code, limit - (at - vector), dtype)


def is_within(code: Code, at: Position, start: int, stop: int) -> Value:
    return is_below(code, at, stop) & is_below(code, at * -1, 1 - start)


def _note_cut(code: Code, at: Index, limit: int) -> None:
    """Record, for a test on a single loop counter, the span of the counter outside which its outcome is settled."""
    counters = [term for term in at.terms if term[0].op != "lane"]
    if len(counters) == 1 and counters[0][0] in code.cuts:
        counter, times = counters[0]
        low, high = bounds(at - Index(((counter, times),)))
        if times < 0:
            times, low, high, limit = -times, -high, -low, 1 - limit
        code.cuts[counter].add((-((high - limit) // times), -((low - limit) // times)))


def divided(code: Code, at: Position, divisor: int) -> tuple[Position, Position]:
    """The quotient, rounded down, and the remainder."""
    if type(at) is not Index:
        return divmod(at, divisor)
    whole = _index([(value, times // divisor) for value, times in at.terms if times % divisor == 0], 0)
    rest = at - whole * divisor
    low, high = (end // divisor for end in bounds(rest))
    whole, rest = whole + low, rest - low * divisor
    if low == high:
        return whole, rest
    dtype = U64 if bounds(rest)[1] >= 2**31 else I32
    dividend = value_of(code, rest, dtype)
    quotient = dividend / divisor
    return (
        whole + position(quotient.to(I64), 0, high - low),
        position((dividend - quotient * divisor).to(I64), 0, divisor - 1),
    )


def unravelled(code: Code, number: Position, shape: Sequence[int]) -> list[Position]:
    """The place of an element, from its number in row-major order."""
    place: list[Position] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1] or [*range(len(shape))][-1:]
    for axis in axes[:0:-1]:
        number, place[axis] = divided(code, number, shape[axis])
    for axis in axes[:1]:
        place[axis] = number
    return place
