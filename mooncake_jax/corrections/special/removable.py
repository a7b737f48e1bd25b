"""Removable singularities, such as ``expm1(x) / x``, and the special cases that are written for them.

``where(x == 0, 1, expm1(x) / x)`` has no slope at 0, and next to 0 its slope cancels. The formula is expanded as a
power series while tracing. If that proves it smooth, and equal to the special case, the series gives the derivatives
as far out as it is exact. ``boxcox`` is one such function.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ir.graph import Graph
from ...ir.program import Op, dependents
from ...ir.rewriter import Rewrite, pattern
from ...numerics.polynomials import horner
from ..edges.operations import SMOOTH
from ..edges.series import Algebra, Monomial, NoSeriesError, Series
from .expressions import Node
from .replacing import differentiated_as, rewritten

_TERMS = 18
_LEAST_TERMS = 12  # that must be left once common zeros have cancelled
_MOST_OPS = 24
_EXPANDED = {*SMOOTH, "integer_pow"} - {"convert_element_type", "not", "and", "or"}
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
    """The series of formulas in ``x`` about ``centre``. Whatever else they read becomes a symbol."""

    def __init__(self, x: Node, centre: float) -> None:
        self.x, self.centre = x, centre
        self.algebra = Algebra(_TERMS, tolerance=4e-16)
        self.truncated: list[Series] = []  # those that go on for ever, other than sums and products of such
        self._series: dict[Node, Series | None] = {}

    @functools.cached_property
    def _moving(self) -> set[Any]:
        return dependents(self.x.scope.graph.program.ops, [self.x.atom])

    def series(self, node: Node) -> Series:
        if (found := self._series.setdefault(node)) is None:
            if len(self._series) > _MOST_OPS:
                raise NoSeriesError
            found = self._series[node] = self._expand(node)
        return found

    def _expand(self, node: Node) -> Series:
        name = node.name
        if node == self.x:
            return self.algebra.number(1, power=1) + self.centre
        if node.number is not None:
            return self.algebra.number(float(node.number))
        # These are looked into, because the limit of a power is often spelled with them.
        if node.atom not in self._moving and name not in ("neg", "log", "exp"):
            return self.algebra.symbol(node)
        if (case := _special_case(node)) is not None and case[:2] == (self.x, self.centre):
            return self.series(case[3])  # a safe stand-in for `x`, which is `x` everywhere else
        if name not in _EXPANDED:
            raise NoSeriesError
        operands = [self.series(operand) for operand in node.operands()]
        result = operands[0] ** node.op.params["y"] if name == "integer_pow" else SMOOTH[name](*operands)  # type: ignore[union-attr]
        if result.order < math.inf and name not in ("add", "sub", "neg"):
            self.truncated.append(result)
        return result

    def radii(self, eps: float) -> dict[tuple[tuple[int, float], ...], float]:
        """Bounds on ``log(abs(step))`` plus weighted logarithms of the symbols, within which the series are exact.

        Every term must lie under a geometric sequence that falls from the first to ``eps`` where the series is cut.
        The last terms alone would not do: those of ``exp(a * x + x**6)`` all vanish with ``a``.
        """
        found: dict[tuple[tuple[int, float], ...], float] = {}
        for series in self.truncated:
            terms = [term for term in series.items if term[0][0]]
            if len({n for (n, _), _ in terms}) < 2:
                raise NoSeriesError
            (first, leading), size = terms[0]
            rate = math.log(eps) / max(series.order - first - 2, 1)
            for (n, monomial), factor in terms:
                if n > first:
                    key = tuple((index, power / (n - first)) for index, power in _over(monomial, leading))
                    found[key] = min(found.get(key, math.inf), rate - math.log(abs(factor / size)) / (n - first))
        return found


def _over(first: Monomial, second: Monomial, power: int = 1) -> Monomial:
    """``first / second**power``."""
    exponents = collections.Counter(dict(first))
    exponents.subtract({index: power * own for index, own in second})
    return tuple(sorted(item for item in exponents.items() if item[1]))


def _by_series(op: Op, expansion: _Expansion, series: Series, at_centre: bool) -> Rewrite:
    if series.lowest < 0 or series.order < _LEAST_TERMS:
        raise NoSeriesError
    algebra, dtype = expansion.algebra, jnp.promote_types(op.outputs[0].aval.dtype, jnp.float32)
    radii = expansion.radii(float(jnp.finfo(dtype).eps))
    nodes = [meaning for meaning in algebra.symbols if isinstance(meaning, Node)]

    def function(y: Any, x: Any, *given: Any) -> Any:
        one = jnp.ones((), dtype)
        symbols = [((0, ((index, 1),)), 1.0) for index in range(len(algebra.symbols))]
        step, values = x * one - expansion.centre, algebra.evaluate(symbols, dict(zip(nodes, given)).get, one)
        log_step, *logs = (lax.log(abs(lax.stop_gradient(value))) for value in (step, *values))
        is_exact: Any = True
        for weights, radius in radii.items():
            is_exact &= log_step + sum(weight * logs[index] for index, weight in weights) < radius
        is_near = jnp.where(step == 0, at_centre, is_exact)
        # Elsewhere it would overflow, and JAX, which has no masks, may be the one to differentiate this again.
        near = _evaluated(series, jnp.where(is_near, step, 0), [jnp.where(is_near, value, 1) for value in values])
        is_near &= jnp.isfinite(near)
        return differentiated_as(y, jnp.where(is_near, near.astype(y.dtype), y))

    return rewritten(op, [expansion.x, *nodes], function)


def _evaluated(series: Series, step: Any, values: Sequence[Any]) -> Any:
    """Where the powers of a value grow with those of the step, the two are multiplied first, lest they overflow."""

    def times(factor: Any, monomial: Monomial) -> Any:
        return math.prod((values[index] ** power for index, power in monomial), start=factor)

    rates = [min((dict(m).get(i, 0) // n for n, m in series.terms if n), default=0) for i in range(len(values))]
    ratio = tuple((index, rate) for index, rate in enumerate(rates) if rate > 0)
    polynomials: dict[Monomial, list[Any]] = collections.defaultdict(lambda: [None] * _TERMS)
    for (n, monomial), factor in series.items:
        polynomials[_over(monomial, ratio, n)][n] = factor
    scaled = times(step, ratio)
    return sum((times(horner(scaled, each), m) for m, each in polynomials.items()), jnp.zeros_like(step))


def _may_be_singular(x: Node, series: Series) -> bool:
    """Whether the true chain rule through ``x`` may be 0 times infinity, as for the angle of a rotation vector."""
    graph = x.scope.graph
    if not series[1].terms and graph.context is not None and graph.context.enclosing:
        return True  # the root may be outside this program, and the slope of 0 is right as it is
    before = graph.between((), [x.atom])
    return any((op.name in _SINGULAR or op.has_jaxprs) and op.outputs[0] in graph.active for op in before)


@pattern("select_n")  # before a guard against infinities comes between its ops
def special_case_of_smooth_function(op: Op, graph: Graph) -> Rewrite | None:
    case = _special_case(Node.result(op.outputs[0], graph)) if op.outputs[0].aval.dtype.kind != "c" else None
    if case is None or case[3].name not in _EXPANDED or case[0].atom.aval.dtype.kind == "c":
        return None
    x, centre, special, general = case
    expansion = _Expansion(x, centre)
    try:
        series = expansion.series(general)
        # Around a mere product, a selection is a mask, and what it discards is meant to have no slope.
        if not (expansion.algebra.divided_by_zero or expansion.truncated) or _may_be_singular(x, series):
            return None
        start, given = series[0].terms, expansion.series(special)[0].terms
        tolerance = 2 * float(jnp.finfo(op.outputs[0].aval.dtype).eps)
        if start.keys() != given.keys() or not all(math.isclose(start[m], given[m], rel_tol=tolerance) for m in start):
            return None
        return _by_series(op, expansion, series, at_centre=True)
    except (NoSeriesError, OverflowError):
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


@pattern("div")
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
        if expansion.series(below).lowest == 0:
            return None
        series = expansion.series(quotient)
        return _by_series(op, expansion, series, at_centre=False) if expansion.truncated else None
    except (NoSeriesError, OverflowError):
        return None
