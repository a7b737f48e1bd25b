"""Roots at zero: norms, standard deviations and ``hypot``.

The root of a sum of squares has slope 0 where the sum is 0. That slope has no derivative, so a Hessian there is NaN,
unless an even function undoes the root.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import elementwise
from ..ir.fused import fused
from ..ir.graph import Graph
from ..ir.program import Atom, Op
from ..ir.rewriter import Rewrite, pattern
from ..ir.structure import as_power, behind, is_same, jax_function, on_aligned_operands, operands, scalar_constant
from ..rules.elementary import power_by_base, power_by_exponent
from ..rules.slopes import unit_vector, zero_with_no_slope
from .vanishing import vanishing_test

# ---- the root of something that vanishes fast enough


@fused("root_of_squares")
def _root(x: Any, at_tip: Any, *, op: str) -> Any:
    return getattr(lax, op)(x)


@fused("power_of_squares")
def _power(x: Any, exponent: Any, at_tip: Any) -> Any:
    return lax.pow(x, exponent)


def _root_slope(t: Any, y: Any, x: Any, at_tip: Any, *, op: str) -> Any:
    y = jnp.where(at_tip, 1, y)
    return t * jnp.where(at_tip, zero_with_no_slope(x, at_tip), 0.5 / y if op == "sqrt" else (1 / 3) / (y * y))


def _power_slope(t: Any, y: Any, x: Any, exponent: Any, at_tip: Any) -> Any:
    return t * jnp.where(at_tip, zero_with_no_slope(x, at_tip), power_by_base(1, y, jnp.where(at_tip, 1, x), exponent))


elementwise("root_of_squares", _root_slope, None)
elementwise("power_of_squares", _power_slope, lambda t, y, x, p, at_tip: power_by_exponent(t, y, x, p), None)


@pattern("sqrt", "cbrt", "pow")
def root_of_squares(op: Op, graph: Graph) -> Rewrite | None:
    base, exponent = op.inputs[0], as_power(op, graph)
    is_real = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in op.inputs)
    if base not in graph.active or not is_real or (exponent is not None and not 0 < exponent < 1):
        return None
    test = vanishing_test(base, math.inf if exponent is None else 1 / exponent, graph)
    if test is None:
        return None
    if op.name != "pow":
        return Rewrite([base, *test.atoms()], lambda x, *values: _root(x, test.vanishes(values), op=op.name))
    return Rewrite(
        [*op.inputs, *test.atoms()], lambda x, p, *values: _power(x, p, test.vanishes(values) & (p > 0) & (p < 1))
    )


# ---- a power that undoes a root


@pattern("square", "integer_pow", "pow", "mul")
def power_of_root(op: Op, graph: Graph) -> Rewrite | None:
    """At zero, ``sqrt(x)**4`` is differentiated as ``x**2``. Elsewhere it stays as it is written."""
    root = graph.producer(op.inputs[0], "sqrt", "cbrt", "abs")
    if root is None or (root.name == "abs" and not jnp.issubdtype(root.inputs[0].aval.dtype, jnp.complexfloating)):
        return None
    exponent, degree = as_power(op, graph), 3 if root.name == "cbrt" else 2
    if exponent is None or exponent <= 0 or exponent % degree:
        return None

    def function(x: Any, *others: Any) -> Any:
        is_zero = x == 0
        y = root.bind(jnp.where(is_zero, 1, x))
        near = jnp.where(is_zero, x, 0)
        near = lax.square(near.real) + lax.square(near.imag) if root.name == "abs" else near
        return jnp.where(is_zero, near ** int(exponent // degree), op.bind(y, *([y] if op.name == "mul" else others)))

    return Rewrite([root.inputs[0], *(op.inputs[1:] if op.name == "pow" else ())], function)


# ---- hypot


_hypot = fused("hypot")(lambda a, b: jnp.hypot(a, b))
elementwise("hypot", lambda t, y, a, b: t * unit_vector(a, b)[0], lambda t, y, a, b: t * unit_vector(a, b)[1])


@pattern("custom_jvp_call")
def jax_hypot(op: Op, graph: Graph) -> Rewrite | None:
    """In the newer JAX, a function that returns the unit vector too."""
    if jax_function(op) != "lax/lax.py:hypot" or (aligned := on_aligned_operands(op, _hypot)) is None:
        return None
    hypot: Any = aligned.function
    return Rewrite(op.inputs, lambda a, b: [hypot(a, b), *op.bind(a, b)[1:]])


@pattern("select_n")
def scaled_hypot(op: Op, graph: Graph) -> Rewrite | None:
    """``where(big == 0, big, big * sqrt(1 + (small / big)**2))``, which is ``hypot`` in the older JAX.

    Taken as written, it has a slope at the origin, and loses its curvature where the two sizes tie.
    """

    def of(atom: Atom | None, name: str) -> Sequence[Any]:
        return operands(atom, graph, name)

    def is_number(atom: Atom | None, number: int) -> bool:
        return atom is not None and scalar_constant(atom, graph) == number

    def tests_origin(atom: Atom | None) -> bool:
        return of(atom, "eq")[0] is big and is_number(of(atom, "eq")[1], 0)

    guard, scaled, big = op.inputs[0], op.inputs[1], op.inputs[-1]
    if len(op.inputs) != 3 or not tests_origin(guard) or of(scaled, "mul")[0] is not big:
        return None
    one, square = of(of(of(scaled, "mul")[1], "sqrt")[0], "add")[:2]
    small, divisor = of(of(square, "square")[0], "div")[:2]
    safe, sizes = of(divisor, "select_n"), of(big, "max")
    if not (is_number(one, 1) and tests_origin(safe[0]) and safe[1] is big and is_number(safe[-1], 1)):
        return None
    for size, again in zip(sizes, of(small, "min")):
        if size is None or again is None or not is_same(size, again, graph):
            return None
        if size in graph.active and not graph.producer(behind(size, graph, "broadcast_in_dim", "transpose"), "abs"):
            return None
    return Rewrite(sizes, _hypot)
