"""An exponential that overflows in a divisor, as in the sigmoid ``1 / (1 + exp(-x))``.

The quotient is 0 there, and its slope is no larger. The chain rule would multiply a zero by the infinite slope of the
exponential, so that slope is taken as 0. Nothing is discarded: the logarithm of the quotient still gives NaN.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.define import elementwise
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern

_DEPTH = 5

_exp_in_divisor = fused("exp_in_divisor")(lambda x: lax.exp(x))
elementwise("exp_in_divisor", lambda t, y, x: t * jnp.where(y == jnp.inf, 0, y))


def _ways_to_exp(atom: Atom, graph: Graph, depth: int) -> list[Op]:
    """The ops that make ``atom`` out of exponentials by a few sums and products, operands first."""
    op = graph.producer(atom, "exp", "add", "mul", "broadcast_in_dim") if depth and atom in graph.active else None
    if op is None or op.name == "exp":
        return [op] if op is not None and op.params.get("accuracy") is None else []
    earlier = [found for operand in op.inputs for found in _ways_to_exp(operand, graph, depth - 1)]
    return [*earlier, op] if earlier else []


@pattern("div", "integer_pow")
def over_exponential(op: Op, graph: Graph) -> Rewrite | None:
    if (op.name == "integer_pow" and op.params["y"] >= 0) or not jnp.issubdtype(op.outputs[0].aval.dtype, jnp.floating):
        return None
    ops = [*dict.fromkeys(_ways_to_exp(op.inputs[-1], graph, _DEPTH)), op]
    if not any(step.name == "add" for step in ops):
        return None
    computed = {step.outputs[0] for step in ops}
    inputs = [atom for step in ops for atom in step.inputs if atom not in computed]

    def function(*values: Any) -> Any:
        known = dict(zip(inputs, values))
        for step in ops:
            apply = _exp_in_divisor if step.name == "exp" else step.bind
            known[step.outputs[0]] = apply(*map(known.get, step.inputs))
        return known[op.outputs[0]]

    return Rewrite(inputs, function)
