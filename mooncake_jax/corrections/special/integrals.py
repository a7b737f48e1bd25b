"""Functions defined by an integral, or as the inverse of one, whose slopes are therefore in closed form."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ir.graph import Graph
from ...ir.program import Op, Program, prune
from ...ir.read import program_of
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import jax_function
from ...numerics.polynomials import horner
from ...rules.incomplete import beta_density, betainc_by_shape
from ...rules.slopes import Function, jax_special, zero_with_no_slope
from ...rules.special import normal_tail_series, normal_tail_start
from .expressions import Node, call_arguments, match, search
from .replacing import corrects, replace_slopes, rewritten, with_slopes

_expn, _spence = jax_special("expn"), jax_special("spence")


# ---- the dilogarithm

_LOG_OVER_GAP_SERIES = [-1 / k for k in range(1, 28)]  # exact in float64 up to 1/4


def _spence_slope(y: Any, x: Any) -> Any:
    is_near = abs(1 - x) < 0.25
    near = horner(jnp.where(is_near, 1 - x, 0), _LOG_OVER_GAP_SERIES)
    return jnp.where(is_near, near, lax.log(x) / jnp.where(is_near, 1, 1 - x))


@pattern("select_n", "cond", "jit")
def dilogarithm(op: Op, graph: Graph) -> Rewrite | None:
    """``spence`` has constant special cases at 0 and 1. It is a ``piecewise`` of four, mapped or not."""
    cases = len(op.inputs) - 1 if op.name == "select_n" else len(op.params.get("branches", ()))
    if (cases != 4 and op.params.get("name") != "_piecewise") or op.outputs[0].aval.dtype not in ("float32", "float64"):
        return None
    arguments = match(_spence, 1, Node.result(op.outputs[0], graph)) if len(op.outputs) == 1 else None
    return rewritten(op, arguments, lambda y, x: with_slopes(y, [x], [_spence_slope])) if arguments else None


# ---- the Fresnel integrals


def _sine_and_cosine(x: Any) -> tuple[Any, Any]:
    """Of ``pi * x**2 / 2``. The even whole part of ``x`` contributes whole turns, and is taken off before rounding."""
    even = 2 * lax.round(x / 2)
    angle = math.pi * ((x - even) * (x + even) / 2 - 2 * lax.round((x - even) * (x + even) / 4))
    return lax.sin(angle), lax.cos(angle)


_FRESNEL_SLOPES = (lambda y, x: _sine_and_cosine(x)[0], lambda y, x: _sine_and_cosine(x)[1])


@corrects("third_party/scipy/special.py:fresnel")
def _fresnel(results: Any, x: Any) -> Any:
    """The older JAX's slopes have a constant special case at every odd number."""
    return [with_slopes(y, [x], [slope]) for y, slope in zip(results, _FRESNEL_SLOPES)]


# ---- the exponential integrals


def _expn_slope(y: Any, n: Any, x: Any) -> Any:
    inverse = 1 / jnp.where(n > 1, 1, x)
    lowest = lax.exp(-x) * inverse
    return -jnp.where(n > 1, _expn(jnp.maximum(n - 1, 1), x), jnp.where(n == 1, lowest, lowest * (1 + inverse)))


@pattern("custom_jvp_call")
def exponential_integral(op: Op, graph: Graph) -> Rewrite | None:
    """The older JAX's slope of ``expn(0, x)`` is NaN, and so is the second derivative of ``exp1``.

    The order is no operand of the call. It is whatever the body first compares with 0.
    """
    if jax_function(op) != "scipy/special.py:expn":
        return None
    call, body = Node.result(op.outputs[0], graph), program_of(op.params["call_jaxpr"])
    arguments = call_arguments(call)
    inner = Graph(body)
    comparison = next((step for step in body.ops if step.name == "lt"), None)
    if not arguments or comparison is None:
        return None
    compared = Node.result(comparison.inputs[0], inner).source().atom
    order = search(Node.result(body.outputs[0], inner), lambda node: node.atom is compared)
    if order is None or order.atom is body.inputs[-1]:
        return None
    order_of = Program(body.inputs, prune(body.ops, [order.atom]), [order.atom])
    rank = call.atom.aval.ndim

    def function(*args: Any) -> Any:
        n, x = order.aligned(order_of.run(*args)[0], rank), arguments[0].aligned(args[-1], rank)
        return with_slopes(op.bind(*args)[0], [lax.stop_gradient(n), x], [None, _expn_slope])

    return Rewrite(op.inputs, function)


# ---- the Faddeeva function


def _wofz_slope(w: Any, z: Any) -> Any:
    """Far from 0 the two terms of the differential equation cancel, so the asymptotic series is used."""
    peak, scaled = 2j / math.sqrt(math.pi), math.sqrt(2) * z
    is_far = abs(scaled) > normal_tail_start(z.dtype)
    # Below the real axis there is an exponential as well. Near the axis it is negligible.
    mirrored = jnp.where(is_far & (z.imag < 0), z, 0)
    far = -peak * normal_tail_series(scaled, is_far, 1) - 4 * mirrored * lax.exp(-mirrored * mirrored)
    return jnp.where(is_far, far, peak - 2 * z * w)


replace_slopes(["scipy/special.py:_wofz"], _wofz_slope)


# ---- quantiles of the beta distribution, which JAX does not differentiate by the shapes


def _beta_quantile_by_shape(index: int) -> Function:
    def slope(x: Any, a: Any, b: Any, level: Any) -> Any:
        inside = jnp.where((x == 0) | (x == 1), 0.5, x)
        moved = -betainc_by_shape(index)(a, b, inside) / beta_density(a, b, inside)
        return jnp.where((x == 0) | (x == 1), zero_with_no_slope(level, (x == 0) | (x == 1)), moved)

    return slope


replace_slopes(
    ["scipy/special.py:_betaincinv"],
    _beta_quantile_by_shape(0),
    _beta_quantile_by_shape(1),
    lambda x, a, b, level: 1 / beta_density(a, b, x),
)
