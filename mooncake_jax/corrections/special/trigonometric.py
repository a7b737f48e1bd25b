"""Circular and hyperbolic functions that are spelled as the difference of two terms that cancel."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import jax_function
from .expressions import Node, call_arguments
from .replacing import differentiated_as, rewritten, with_slopes


@pattern("sqrt")
def sine_from_cosine(op: Op, graph: Graph) -> Rewrite | None:
    """``sqrt(1 - cos(x)**2)`` is ``abs(sin(x))``. ``sph_harm_y`` spells it so, and has NaN slopes at the poles."""
    difference = graph.producer(op.inputs[0], "sub")
    if difference is None or not jnp.issubdtype(op.inputs[0].aval.dtype, jnp.floating):
        return None
    one, square = Node.result(op.inputs[0], graph).operands()
    is_square = square.name in ("mul", "square") or (square.name == "integer_pow" and square.op.params["y"] == 2)  # type: ignore[union-attr]
    cosines = set(square.operands()) if is_square and one.number == 1 else set()
    if len(cosines) != 1 or (cosine := cosines.pop()).name != "cos":
        return None
    return rewritten(op, cosine.operands(), lambda y, x: differentiated_as(y, abs(lax.sin(x))))


def _log_cosh_slope(y: Any, x: Any) -> Any:
    return lax.tanh(x)


@pattern("custom_jvp_call")
def log_cosh(op: Op, graph: Graph) -> Rewrite | None:
    """``logaddexp(x, -x)``, as in ``logistic.logpdf``, whose two shares cancel near 0."""
    if not any(graph.producer(atom, "neg") for atom in op.inputs) or jax_function(op) != "lax/other.py:logaddexp":
        return None
    arguments = [node.source() for node in call_arguments(Node.result(op.outputs[0], graph)) or ()]
    for x, negated in zip(arguments, arguments[::-1]):
        if negated.name == "neg" and negated.operands() == [x] and jnp.issubdtype(x.atom.aval.dtype, jnp.floating):
            return rewritten(op, [x], lambda y, x: with_slopes(y, [x], [_log_cosh_slope]))
    return None
