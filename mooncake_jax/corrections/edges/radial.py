"""Smooth functions of a norm, at zero: Gaussian and Matérn kernels, rotations, and the like.

A norm has no second derivative at zero. A function of it whose series has no linear term does, and there it is
differentiated as a series in the sum of squares.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...ir.caches import RecentCache
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import as_power
from ..vanishing import Test, vanishing_test
from .expansions import Expansion, Values
from .formulas import Formula, Node, arrange
from .operations import SMOOTH
from .series import Algebra, NoSeriesError, Series
from .survey import survey_of

_LENGTH = 6

_left_alone = RecentCache(1024)  # layers and time steps repeat their formulas


@jax.custom_jvp
def _remainder(x: Any, order: Any) -> Any:
    """Zero, with derivatives by ``x`` that are NaN from this order on, where a series that was cut would be wrong."""
    return jnp.where(order > 0, jnp.zeros_like(x), jnp.nan)


@_remainder.defjvp
def _remainder_slope(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    x, order = primals
    return _remainder(x, order), tangents[0] * _remainder(x, order - 1)


def _first_odd_power(series: Series) -> float:
    return min((power for power, _ in series.terms if power % 2), default=math.inf)


def _even_series(formula: Formula, root: Node) -> Series | None:
    """The series of the result, if its last op is one that cancels an odd power of ``root``."""
    result = formula.result
    # Most formulas have a pole or a linear term, which a far shorter series shows.
    with contextlib.suppress(NoSeriesError):
        short = Expansion(formula, root, Algebra(2, formula.tolerance).number(0), 1, opens_sums=False)[result]
        if any(power != 0 for power, _ in short.terms):
            return None
    algebra = Algebra(_LENGTH, formula.tolerance)
    expansion = Expansion(formula, root, algebra.number(0), 1, opens_sums=False)
    series = expansion[result]
    if series.lowest < 0 or series.order < 4 or _first_odd_power(series) == 1:
        return None
    if not any(power > 0 and power % 2 == 0 for power, _ in series.terms):
        return None
    # A special case for zero stands for the limit, or else for a jump.
    if (series[0] - expansion.at_point[result][0]).terms:
        return None
    if result.name == "select_n":
        return series if algebra.divided_by_zero else None
    return series if any(_first_odd_power(expansion[x]) < _first_odd_power(series) for x in result.args) else None


def _unclipped(node: Node) -> Node:
    """``max(squares, 0)`` only guards the root against rounding, and its tie would halve the Hessian."""
    others = [arg for arg in node.args if (arg.name, arg.detail) != ("number", 0)]
    return others[0] if node.name in ("max", "relu") and len(others) == 1 else node


def _by_series(
    formula: Formula, root: Node, series: Series, test: Test, value_of: Callable[[Node], Any], *tested: Any
) -> Any:
    values, y = Values(series.algebra, value_of, formula.dtype), value_of(formula.result)
    squares = value_of(_unclipped(root.args[0]))
    end = min(_first_odd_power(series), series.order)
    coefficients = [series[power] for power in range(0, int(min(end, _LENGTH)), 2)]
    here = (squares == 0) & values.hold(finite=coefficients)
    step = jnp.where(squares == 0, squares, 0)
    near = values.polynomial(coefficients, step)
    if end < math.inf:
        # The first term left out is a power of the norm, or half that power of a sum that is zero only by cancelling.
        is_norm = arrange(test.vanishes(tested), root.places) if end % 2 else True
        near += _remainder(*jnp.broadcast_arrays(step, jnp.where(is_norm, end, (end + 1) // 2).astype(step.dtype)))
    return jnp.where(here, near.astype(y.dtype), y)


@pattern(*SMOOTH, "integer_pow", "select_n")
def even_function_of_norm(op: Op, graph: Graph) -> Rewrite | None:
    survey = survey_of(graph)
    if op not in survey.after_roots:
        return None
    if as_power(op, graph) is not None and graph.producer(op.inputs[0], "sqrt"):
        return None  # `power_of_root` takes it, whatever is under the root
    formula = Formula(op, graph, enters_sums=False)
    structure = formula.structure
    for index, root in reversed(list(enumerate(formula.nodes[:-1]))):
        if root.name != "sqrt" or root.op is None or survey.number(root.atom) not in survey.after_roots[op]:
            continue
        # In float16 a coefficient could overflow on its way back, and spoil a gradient that is right as it is.
        if not root.is_active or root.atom.aval.dtype == jnp.float16 or _left_alone.get((structure, index)):
            continue
        try:
            series = _even_series(formula, root)
        except NoSeriesError:
            series = None
        if series is None:
            _left_alone.put((structure, index), True)
        elif (test := vanishing_test(root.op.inputs[0], 2, graph)) is not None:
            return formula.rewrite(functools.partial(_by_series, formula, root, series, test), test.atoms())
    return None
