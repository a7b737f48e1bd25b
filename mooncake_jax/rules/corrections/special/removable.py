"""Removable singularities, such as ``expm1(x) / x``, and the special cases that are written for them.

``where(x == 0, 1, expm1(x) / x)`` has no slope at 0, and next to 0 its slope cancels. The formula is expanded as a
power series while tracing. If that proves it smooth, and equal to the special case, the series gives the derivatives
as far out as it is exact. ``boxcox`` is one such function.
"""

import collections
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ....engine.registry import pattern
from ....kernels.polynomials import horner
from ....program.ir import Op, dependents
from ....program.patterns import Graph, Rewrite
from .expressions import Node
from .replacing import differentiated_as, rewritten
from .taylor import FUNCTIONS, ONE, Monomial, NoSeriesError, Series, exp, monomial_product

_TERMS = 18
_LEAST_TERMS = 12  # that must be left once common zeros have cancelled
_MOST_OPS = 24
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_EXPANDED = {*FUNCTIONS, *_ARITHMETIC, "div", "pow", "square", "integer_pow"}
# A zero that comes from one of these may have an infinite slope or a kink of its own, which the special case is hiding.
_SINGULAR = {"sqrt", "cbrt", "pow", "abs", "acos", "acosh", "asin", "atan2"}


def _special_case(node: Node) -> tuple[Node, float, Node, Node] | None:
    """``(x, c, special, general)``, if ``node`` is ``where(x == c, special, general)`` for a number ``c``."""
    if node.name != "select_n" or len(operands := node.operands()) != 3 or operands[0].name not in ("eq", "ne"):
        return None
    condition, general, special = operands
    x, centre = sorted(condition.operands(), key=lambda side: not side.is_active)
    if not x.is_active or not isinstance(centre.number, (int, float)):
        return None
    return (x, centre.number, special, general) if condition.name == "eq" else (x, centre.number, general, special)


class _Expansion:
    """The series of formulas in ``x`` about ``centre``. Whatever else they read becomes one of the ``values``."""

    def __init__(self, x: Node, centre: float) -> None:
        self.x, self.centre = x, centre
        self.values: list[tuple[Node, bool]] = []  # and whether it is the node's logarithm that is meant
        self.truncated: list[Series] = []  # the results of ops whose series go on for ever
        self.has_common_zero = False
        self._series: dict[Node, Series] = {}

    @functools.cached_property
    def _moving(self) -> set[Any]:
        return dependents(self.x.scope.graph.program.ops, [self.x.atom])

    def series(self, node: Node) -> Series:
        if node not in self._series:
            if len(self._series) > _MOST_OPS:
                raise NoSeriesError
            self._series[node] = Series(())  # counts against the limit from now on
            self._series[node] = self._expand(node)
        return self._series[node]

    def _value(self, node: Node, is_logarithm: bool = False) -> Series:
        if node.number is not None:
            return Series.of(_TERMS).constant(math.log(node.number) if is_logarithm else float(node.number))
        if (node, is_logarithm) not in self.values:
            self.values.append((node, is_logarithm))
        return Series.of(_TERMS, {frozenset({(self.values.index((node, is_logarithm)), 1)}): 1.0})

    def _expand(self, node: Node) -> Series:
        name, operands = node.name, node.operands()
        if node == self.x:
            return Series.of(_TERMS, {}, {ONE: 1.0}) + self.centre
        if node.atom not in self._moving:
            if name == "neg":
                return -self.series(operands[0])
            return self._value(operands[0], True) if name == "log" else self._value(node)
        if (case := _special_case(node)) is not None and case[:2] == (self.x, self.centre):
            return self.series(case[3])  # a safe stand-in for `x`, which is `x` everywhere else
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*map(self.series, operands))
        if name == "pow" and operands[0].atom not in self._moving:
            result = exp(self._value(operands[0], True) * self.series(operands[1]))
        elif name in ("square", "integer_pow", "pow"):
            exponent = operands[1].number if name == "pow" else node.op.params.get("y", 2)  # type: ignore[union-attr]
            if exponent is None:
                raise NoSeriesError
            result = self.series(operands[0]) ** exponent
            if exponent in range(5):
                return result
        elif name == "div":
            above, below = map(self.series, operands)
            self.has_common_zero |= not below.terms[0]
            result = above / below
            if sum(map(bool, below.terms)) == 1:
                return result
        elif name in FUNCTIONS:
            result = FUNCTIONS[name](self.series(operands[0]))
        else:
            raise NoSeriesError
        self.truncated.append(result)
        return result

    def bounds(self) -> dict[tuple[int, Monomial], float]:
        """The last terms kept, relative to the first that varies. The series is exact where all are negligible."""
        found: dict[tuple[int, Monomial], float] = {}
        for series in self.truncated:
            terms = [(n, term) for n, term in enumerate(series.terms) if n and term]
            if not terms:
                raise NoSeriesError
            order, (leading, size) = terms[0][0], next(iter(terms[0][1].items()))
            for n, term in terms[-2:]:
                for monomial, value in term.items():
                    key = n - order, monomial_product(monomial, leading, -1)
                    found[key] = max(found.get(key, 0), abs(value / size))
        return found


def _by_series(op: Op, expansion: _Expansion, series: Series, at_centre: bool) -> Rewrite:
    if len(series.terms) < _LEAST_TERMS:
        raise NoSeriesError
    bounds = expansion.bounds()

    def function(y: Any, x: Any, *values: Any) -> Any:
        wide = jnp.promote_types(y.dtype, jnp.float32)
        step = x.astype(wide) - expansion.centre
        values = tuple(
            lax.log(v.astype(wide)) if log else v.astype(wide) for v, (_, log) in zip(values, expansion.values)
        )
        log_step, *logs = (lax.log(abs(v)) for v in (step, *values))
        is_exact: Any = True
        for (n, monomial), size in bounds.items():
            log_term = n * log_step + sum(power * logs[index] for index, power in sorted(monomial))
            is_exact &= log_term < math.log(jnp.finfo(wide).eps / size)
        near = _evaluated(series, step, values)
        is_near = jnp.where(step == 0, at_centre, is_exact) & jnp.isfinite(near)
        return differentiated_as(y, jnp.where(is_near, near.astype(y.dtype), y))

    return rewritten(op, [expansion.x, *(node for node, _ in expansion.values)], function)


def _evaluated(series: Series, step: Any, values: Sequence[Any]) -> Any:
    """Where the powers of a value grow with those of the step, the two are multiplied first, lest they overflow."""

    def times(factor: Any, monomial: Monomial) -> Any:
        return math.prod((values[index] ** power for index, power in sorted(monomial)), start=factor)

    terms = [(n, dict(monomial), c) for n, term in enumerate(series.terms) for monomial, c in term.items()]
    rates = [min((powers.get(i, 0) // n for n, powers, _ in terms if n), default=0) for i in range(len(values))]
    ratio = frozenset((index, rate) for index, rate in enumerate(rates) if rate > 0)
    polynomials: dict[Monomial, list[Any]] = collections.defaultdict(lambda: [None] * len(series.terms))
    for n, powers, c in terms:
        polynomials[monomial_product(frozenset(powers.items()), ratio, -n)][n] = c
    scaled = times(step, ratio)
    return sum((times(horner(scaled, each), m) for m, each in polynomials.items()), jnp.zeros_like(step))


def _may_be_singular(x: Node, series: Series) -> bool:
    """Whether the true chain rule through ``x`` may be 0 times infinity, as for the angle of a rotation vector."""
    graph = x.scope.graph
    if not series.terms[1] and graph.context is not None and graph.context.enclosing:
        return True  # the root may be outside this program, and the slope of 0 is right as it is
    before = graph.between((), [x.atom])
    return any((op.name in _SINGULAR or op.has_jaxprs) and op.outputs[0] in graph.active for op in before)


@pattern("select_n", fast=False)
def special_case_of_smooth_function(op: Op, graph: Graph) -> Rewrite | None:
    case = _special_case(Node.result(op.outputs[0], graph)) if op.outputs[0].aval.dtype.kind != "c" else None
    if case is None or case[3].name not in _EXPANDED or case[0].atom.aval.dtype.kind == "c":
        return None
    x, centre, special, general = case
    expansion = _Expansion(x, centre)
    try:
        series = expansion.series(general)
        # Around a mere product, a selection is a mask, and what it discards is meant to have no slope.
        if not (expansion.has_common_zero or expansion.truncated) or _may_be_singular(x, series):
            return None
        start, given = series.terms[0], expansion.series(special).terms[0]
        tolerance = 2 * float(jnp.finfo(op.outputs[0].aval.dtype).eps)
        if start.keys() != given.keys() or not all(math.isclose(start[m], given[m], rel_tol=tolerance) for m in start):
            return None
        return _by_series(op, expansion, series, at_centre=True)
    except (NoSeriesError, ArithmeticError, ValueError):
        return None


def _chain(node: Node) -> Iterator[Node]:
    """``node``, and each earlier value of which it is a function of one variable."""
    for _ in range(6):
        yield node
        moving = {operand for operand in node.operands() if operand.is_active} if node.name in _EXPANDED else set()
        if len(moving) != 1:
            return
        (node,) = moving


def _is_function_of(node: Node, x: Node, depth: int = 6) -> bool:
    if node == x or node.number is not None:
        return True
    return depth > 0 and node.name in _EXPANDED and all(_is_function_of(a, x, depth - 1) for a in node.operands())


@pattern("div", fast=False)
def quotient_of_zeros(op: Op, graph: Graph) -> Rewrite | None:
    """A function of one variable, such as ``log1p(x) / x``, with no special case. It stays NaN at 0 itself."""
    if not all(atom in graph.active for atom in op.inputs) or op.outputs[0].aval.dtype.kind == "c":
        return None
    quotient = Node.result(op.outputs[0], graph)
    above, below = quotient.operands()
    if above.name == "sin" and above.operands() == [below]:  # `sine_over_angle` reaches further
        return None
    x = next((x for x in _chain(below) if _is_function_of(quotient, x)), None)
    if x is None:
        return None
    expansion = _Expansion(x, 0.0)
    try:
        if expansion.series(below).terms[0]:
            return None
        series = expansion.series(quotient)
        return _by_series(op, expansion, series, at_centre=False) if expansion.truncated else None
    except (NoSeriesError, ArithmeticError, ValueError):
        return None
