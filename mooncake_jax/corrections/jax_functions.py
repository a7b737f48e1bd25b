"""JAX's own functions whose derivatives, as JAX writes them, are wrong at an edge or in a tail."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import Partial, elementwise
from ..ad.registry import built_in
from ..ad.site import Site
from ..ir.fused import fused
from ..ir.graph import Graph
from ..ir.program import Atom, Op
from ..ir.read import program_of
from ..ir.rewriter import Rewrite, pattern
from ..ir.structure import behind, jax_function, on_aligned_operands, operands, replayed_on_aligned, scalar_constant
from ..numerics.polynomials import horner
from ..rules.builders import derived_from
from ..rules.elementary import LN2
from ..rules.slopes import in_full_precision, jax_special, zero_with_no_slope
from ..rules.special import I0_SERIES, I1_OVER_X_SERIES, normal_tail_series, normal_tail_start
from .vanishing import vanishing_test

# ---- elementwise custom_jvp functions, known by name

_REPLACEMENTS: dict[str, Callable[[Op], Callable[..., Any]]] = {}


def _replace(source: str, *partials: Partial, value: Callable[..., Any] | None = None) -> None:
    """Give one of JAX's functions these partials. ``value`` is the function, unless the call can be replayed."""
    name = source.partition(":")[2].lstrip("_")
    call = fused(name)(lambda *xs, function: function(*xs))
    _REPLACEMENTS[source] = lambda op: lambda *xs: call(*xs, function=value or replayed_on_aligned(op))
    elementwise(name, *partials)


@pattern("custom_jvp_call")
def known_function(op: Op, graph: Graph) -> Rewrite | None:
    replacement = _REPLACEMENTS.get(jax_function(op) or "")
    if replacement is None or not jnp.issubdtype(dtype := op.outputs[0].aval.dtype, jnp.floating):
        return None
    # JAX's own rule fails on an integer, as in the `xlogy(-1, scale)` of the Gumbel distribution.
    as_float = lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(dtype)
    return on_aligned_operands(op, lambda *xs: replacement(op)(*map(as_float, xs)))


def _over(x: Any, y: Any) -> Any:
    """The slope of ``x * log(y)`` in ``y``, given that the product is 0 for every ``y`` when ``x`` is 0."""
    is_corner = (x == 0) & (y == 0)
    return x / jnp.where(is_corner, 1, y) + zero_with_no_slope(x, is_corner)


def _share(a: Any, b: Any, unit: float) -> Any:
    """The share of ``a`` in a sum of two exponentials. One that is zero has none, even if the other is zero too."""
    return lax.logistic(jnp.where((a == -jnp.inf) & (b == -jnp.inf), -jnp.inf, unit * (a - b)))


@in_full_precision
def _log_ndtr_slope(x: Any) -> Any:
    is_far = x < -normal_tail_start(x.dtype)
    near = jnp.where(is_far, 0, x) / math.sqrt(2)
    library_call = math.sqrt(2 / math.pi) * lax.exp(-(near * near)) / lax.erfc(-near)
    return jnp.where(is_far, -x / (1 + normal_tail_series(x, is_far, -1)), library_call)


@in_full_precision
def _erfcx_slope(y: Any, x: Any) -> Any:
    is_far = math.sqrt(2) * x > normal_tail_start(x.dtype)
    peak = 2 / math.sqrt(math.pi)
    return jnp.where(is_far, peak * normal_tail_series(math.sqrt(2) * x, is_far, -1), 2 * x * y - peak)


@in_full_precision
def _dawsn_slope(y: Any, x: Any) -> Any:
    is_far = math.sqrt(2) * abs(x) > normal_tail_start(x.dtype)
    return jnp.where(is_far, -normal_tail_series(math.sqrt(2) * x, is_far, 1), 1 - 2 * x * y)


def _shares(unit: float) -> tuple[Partial, Partial]:
    return lambda t, y, a, b: t * _share(a, b, unit), lambda t, y, a, b: t * _share(b, a, unit)


_XLOGY = lambda t, _, x, y: t * lax.log(y), lambda t, _, x, y: t * _over(x, y)
_XLOG1PY = lambda t, _, x, y: t * lax.log1p(y), lambda t, _, x, y: t * _over(x, 1 + y)

_replace("scipy/special.py:xlogy", *_XLOGY, value=jax_special("xlogy"))
_replace("scipy/special.py:xlog1py", *_XLOG1PY, value=jax_special("xlog1py"))
_replace("lax/other.py:logaddexp", *_shares(1), value=jnp.logaddexp)
_replace("lax/other.py:logaddexp2", *_shares(LN2), value=jnp.logaddexp2)
_replace("scipy/special.py:log_ndtr", lambda t, y, x: t * _log_ndtr_slope(x))
_replace("scipy/special.py:_erfcx", lambda t, y, x: t * _erfcx_slope(y, x), value=jax_special("erfcx"))
_replace("scipy/special.py:_dawsn", lambda t, y, x: t * _dawsn_slope(y, x), value=jax_special("dawsn"))


# ---- custom_jvp functions whose bodies, with our rules and the patterns below, do better than their rules

_LOGSUMEXP = "ops/special.py:_logsumexp_impl"
_BY_BODY = {_LOGSUMEXP, "numpy/lax_numpy.py:_i0", "scipy/special.py:zeta"}


@built_in("reverse", "custom_jvp_call", masks=True)
@built_in("forward", "custom_jvp_call")
def jax_body(site: Site) -> Callable[..., Any] | None:
    return derived_from(site, program_of(site.params["call_jaxpr"])) if jax_function(site.op) in _BY_BODY else None


# ---- logsumexp

_RESHAPES = ("broadcast_in_dim", "reshape", "transpose", "convert_element_type")

_log_of_sum = fused("log_of_sum")(lambda total, is_empty: lax.log(total))
# The slope is zero, but the terms are not discarded: one that is log(0) must still give NaN.
elementwise("log_of_sum", lambda t, y, total, is_empty: t / jnp.where(is_empty, jnp.inf, total), None)


def _is_shifted(exponent: Atom, summed: Op, graph: Graph) -> bool:
    """Whether each sum's own maximum has been subtracted, so that its exponentials cannot all underflow."""
    values, shift = operands(exponent, graph, "sub")[:2]
    stack = [] if shift is None else [shift]
    while stack:
        atom = behind(stack.pop(), graph, *_RESHAPES, "stop_gradient")
        if (maximum := graph.producer(atom, "reduce_max")) is not None:
            searched = behind(maximum.inputs[0], graph, "stop_gradient")
            return searched is values and tuple(maximum.params["axes"]) == tuple(summed.params["axes"])
        guard = graph.producer(atom, "select_n", "max")
        stack += [] if guard is None else guard.inputs[-2:]
    return False


@pattern("log")
def log_of_exponentials(op: Op, graph: Graph) -> Rewrite | None:
    """A sum of exponentials of ``-inf`` is 0 however they move, so its logarithm is constant."""
    (total,) = op.inputs
    summed = graph.producer(behind(total, graph, *_RESHAPES, "abs"), "reduce_sum")
    if summed is None or not jnp.issubdtype(total.aval.dtype, jnp.floating):
        return None
    terms = behind(summed.inputs[0], graph, *_RESHAPES)
    while (step := graph.producer(terms, "select_n", "mul")) is not None:
        moving = [atom for atom in step.inputs if atom in graph.active]
        if len(moving) != 1:
            return None
        terms = behind(moving[0], graph, *_RESHAPES)
    if (exponential := graph.producer(terms, "exp")) is None:
        return None
    if terms is summed.inputs[0] and _is_shifted(exponential.inputs[0], summed, graph):
        return Rewrite([total], lambda x: _log_of_sum(x, x == 0))
    if (test := vanishing_test(total, math.inf, graph)) is None:
        return None
    return Rewrite([total, *test.atoms()], lambda x, *values: _log_of_sum(x, test.vanishes(values)))


@fused("weighted_exp")
def _weighted_exp(x: Any, weight: Any) -> Any:
    """A second derivative is taken through this body, so it hides a term only where that would overflow."""
    term = lax.exp(x)
    return jnp.where((weight != 0) | jnp.isfinite(term), term, 0) * weight


elementwise("weighted_exp", lambda t, y, x, weight: t * y, lambda t, y, x, weight: t * lax.exp(x))


@pattern("custom_jvp_call")
def weighted_logsumexp(op: Op, graph: Graph) -> Rewrite | None:
    """In the newer JAX it is a call, which would hide from the next pattern how the weights were made."""
    if jax_function(op) != _LOGSUMEXP or not any(atom in graph.active for atom in op.inputs[1:]):
        return None
    return Rewrite(op.inputs, program_of(op.params["call_jaxpr"]).run)


@pattern("mul")
def weighted_exponential(op: Op, graph: Graph) -> Rewrite | None:
    """``logsumexp`` hides the terms whose weight is zero, but they still have a slope in that weight.

    Padding stays hidden: a term that is NaN or infinite, or whose weight is a constant zero times anything.
    """
    exponential, weight = graph.producer(op.inputs[0], "exp"), op.inputs[1]
    difference = exponential and graph.producer(exponential.inputs[0], "sub")
    hidden = difference and graph.producer(difference.inputs[0], "select_n")
    if not difference or not hidden or weight not in graph.active or len(hidden.inputs) != 3:
        return None
    guard = graph.producer(behind(hidden.inputs[0], graph, *_RESHAPES), "ne")
    if guard is None or behind(guard.inputs[0], graph, *_RESHAPES) is not behind(weight, graph, *_RESHAPES):
        return None
    if [scalar_constant(atom, graph) for atom in (guard.inputs[1], hidden.inputs[1])] != [0, -math.inf]:
        return None

    test = vanishing_test(weight, math.inf, graph)

    def function(is_shown: Any, x: Any, shift: Any, weight: Any, *values: Any) -> Any:
        has_slope = (weight == 0) & (x.real < jnp.inf)
        if test is not None:
            has_slope &= ~test.vanishes(values)
        return _weighted_exp(jnp.where(is_shown | has_slope, x, -jnp.inf) - shift, weight)

    inputs = [hidden.inputs[0], hidden.inputs[2], difference.inputs[1], weight]
    return Rewrite([*inputs, *(test.atoms() if test else ())], function)


# ---- ldexp

_scaled_zero = fused("scaled_zero")(lambda x, power: x)
elementwise("scaled_zero", lambda t, y, x, power: t * lax.pow(jnp.full_like(power, 2), power), None)


@pattern("select_n")
def ldexp_of_zero(op: Op, graph: Graph) -> Rewrite | None:
    """The older JAX's ``ldexp`` passes a zero through as it is, with slope 1."""
    x, (mantissa, scale) = op.inputs[-1], operands(op.inputs[1], graph, "mul")[:2]
    exponent = operands(operands(scale, graph, "pow")[1], graph, "select_n")[1]
    own, power = operands(exponent, graph, "add")[:2]
    parts = own and graph.producer(behind(own, graph, *_RESHAPES), "custom_jvp_call")
    if not parts or jax_function(parts) != "numpy/ufuncs.py:_frexp":
        return None
    unscaled = operands(mantissa, graph, "select_n")[1]
    if unscaled is None or [behind(a, graph, *_RESHAPES) for a in (x, unscaled)] != [parts.inputs[0], parts.outputs[0]]:
        return None

    def function(power: Any, is_special: Any, scaled: Any, x: Any) -> Any:
        return op.bind(is_special, scaled, _scaled_zero(x, power.astype(x.dtype)))

    return Rewrite([power, *op.inputs], function)


# ---- smooth functions that are written with a kink or a pole at zero

_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


def _near_zero(op: Op, x: Atom, series: Callable[[Any], Any]) -> Rewrite:
    """``op``, computed by ``series`` while ``x`` is small."""

    def function(x: Any, *args: Any) -> Any:
        is_near = abs(x) < 1
        return jnp.where(is_near, series(jnp.where(is_near, x, 0)), op.bind(*args))

    return Rewrite([x, *op.inputs], function)


@pattern("mul")
def unscaled_bessel(op: Op, graph: Graph) -> Rewrite | None:
    """``exp(|x|) * i0e(x)``, whose two kinks cancel."""
    scaled = graph.producer(op.inputs[1], "bessel_i0e", "bessel_i1e")
    growth = scaled and graph.producer(op.inputs[0], "exp")
    size = growth and graph.producer(growth.inputs[0], "abs")
    if not scaled or not size or scaled.inputs[0] not in (*size.inputs, *size.outputs):
        return None
    if scaled.name == "bessel_i0e":
        return _near_zero(op, scaled.inputs[0], lambda x: horner(x * x, I0_SERIES))
    return _near_zero(op, scaled.inputs[0], lambda x: x * horner(x * x, I1_OVER_X_SERIES))


@pattern("div")
def sine_over_angle(op: Op, graph: Graph) -> Rewrite | None:
    """``sin(x) / x``, whose slope is otherwise the difference of two terms that grow as ``1 / x``."""
    sine, x = graph.producer(op.inputs[0], "sin"), op.inputs[1]
    if sine is None or sine.inputs[0] is not x:
        return None
    # The quotient is NaN at zero, and stays so.
    return _near_zero(op, x, lambda x: horner(x * x, _SINC_SERIES) * jnp.where(x == 0, jnp.nan, 1).astype(x.dtype))
