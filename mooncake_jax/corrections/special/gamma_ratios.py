"""``betaln`` and ``poch``, whose slopes are differences of ``digamma``."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ad.define import elementwise
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import scalar_constant
from ...ir.types import vary_like
from ...rules.slopes import in_full_precision, jax_special, zero_with_no_slope
from ...rules.special import BERNOULLI
from .expressions import Node, match
from .replacing import replace_slopes

_SHIFT = 10  # from here on, the asymptotic series of digamma is exact in float64
_betaln, _gamma_sign = jax_special("betaln"), jax_special("gammasgn")


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == lax.floor(x))


def _digamma_rise(x: Any, step: Any) -> Any:
    """``digamma(x + step) - digamma(x)``. For a short step the two would cancel, so are subtracted term by term."""
    # Two poles cancel too, by the reflection formula, though only while the step stays whole.
    are_poles = _is_pole(x) & _is_pole(x + step)
    x, h = jnp.where(are_poles, 1 - x, x), jnp.where(are_poles, -step, step)
    is_short = abs(h) < x / 2
    library_call = lax.digamma(jnp.where(is_short, 1, x + h)) - lax.digamma(jnp.where(is_short, 1, x))
    x, h = jnp.where(is_short, x, 1), jnp.where(is_short, h, 0)
    far = x + _SHIFT
    p, q = 1 / (far + h), 1 / far
    polynomial: Any = 0
    divided_difference: Any = 0  # of the asymptotic series, between p**2 and q**2
    for k, number in reversed(list(enumerate(BERNOULLI, 1))):
        polynomial = polynomial * (q * q) + number / (2 * k)
        divided_difference = divided_difference * (p * p) + polynomial
    near = sum(h / (x + k + h) / (x + k) for k in range(_SHIFT))
    short = near + lax.log1p(h * q) + h * p * q * (0.5 + (p + q) * divided_difference)
    return jnp.where(is_short, short, library_call) + zero_with_no_slope(step, are_poles)


_fused_betaln = fused("betaln")(_betaln)
elementwise(
    "betaln",
    lambda t, y, a, b: t * -in_full_precision(_digamma_rise)(a, b),
    lambda t, y, a, b: t * -in_full_precision(_digamma_rise)(b, a),
)


def _may_end_betaln(op: Op, graph: Graph) -> bool:
    """A quick test, because JAX's function has to be traced for the full one."""
    if (library_call := graph.producer(op.inputs[-1], "add")) is not None:
        return graph.producer(library_call.inputs[0], "lgamma") is not None
    if graph.producer(op.inputs[1], "select_n") is None or not np.isnan(scalar_constant(op.inputs[-1], graph) or 0):
        return False
    return {"lgamma", "bitcast_convert_type"} <= {step.name for step in graph.between((), op.outputs)}


@pattern("select_n")
def log_beta(op: Op, graph: Graph) -> Rewrite | None:
    """The older JAX's ``betaln`` sorts its arguments, which spoils its Hessian at a tie.

    The newer one's is right, but has hundreds of selections, which take many seconds to differentiate.
    """
    arguments = match(_betaln, 2, Node.result(op.outputs[0], graph)) if _may_end_betaln(op, graph) else None
    if arguments is None:
        return None
    aval = op.outputs[0].aval

    def function(*values: Any) -> Any:
        aligned = (node.aligned(x, aval.ndim).astype(aval.dtype) for node, x in zip(arguments, values))
        return _fused_betaln(*(vary_like(jnp.broadcast_to(x, aval.shape), aval) for x in aligned))

    return Rewrite([node.atom for node in arguments], function)


def _poch_by_start(y: Any, z: Any, m: Any) -> Any:
    """Near 0 the pole of ``digamma`` meets a zero of the value, so that factor ``z`` is taken out."""
    is_near = abs(z) < jnp.minimum(abs(z + m) / 2, 0.5)
    small, end = jnp.where(is_near, z, 0), jnp.where(is_near, z + m, 1)
    over_z = _gamma_sign(end) * lax.exp(lax.lgamma(end) - lax.lgamma(small + 1))
    near = over_z * (1 + small * (lax.digamma(end) - lax.digamma(small + 1)))
    return jnp.where(is_near, near, y * _digamma_rise(jnp.where(is_near, 1, z), jnp.where(is_near, 0, m)))


replace_slopes(["scipy/special.py:poch"], _poch_by_start, lambda y, z, m: y * lax.digamma(z + m))
