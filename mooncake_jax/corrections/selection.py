"""Selections that say what they discard in so small a mask that it is followed through products."""

from typing import Any

import jax
from jax import lax

from ..ad.cotangents import Masked, keep_live
from ..ad.define import broadcast_like, elementwise
from ..ir.fused import fused
from ..ir.graph import Graph
from ..ir.program import Op
from ..ir.rewriter import Rewrite, pattern
from ..ir.structure import jax_function


@fused("select_along")
def _select_along(which: Any, *cases: Any) -> Any:
    """``select_n`` whose selector has size 1 along some axes, which keeps the cotangents' masks that small."""
    return lax.select_n(broadcast_like(which, cases[0]), *cases)


@pattern("select_n")
def broadcast_selector(op: Op, graph: Graph) -> Rewrite | None:
    spread = graph.producer(op.inputs[0], "broadcast_in_dim")
    if spread is None or len(spread.inputs) > 1:
        return None
    axes = spread.params["broadcast_dimensions"]
    while (earlier := graph.producer(spread.inputs[0], "broadcast_in_dim")) is not None:
        spread, axes = earlier, [axes[axis] for axis in earlier.params["broadcast_dimensions"]]
    sizes = dict(zip(axes, spread.inputs[0].aval.shape))
    shape = tuple(sizes.get(axis, 1) for axis in range(op.inputs[0].aval.ndim))
    if shape == op.inputs[0].aval.shape:
        return None
    return Rewrite(
        [spread.inputs[0], *op.inputs[1:]],
        lambda which, *cases: _select_along(lax.broadcast_in_dim(which, shape, axes), *cases),
    )


# JAX's rule for relu is right, but is traced anew for each call. This is the same rule, built once.
_relu = fused("relu")(jax.nn.relu)


@pattern("custom_jvp_call")
def jax_relu(op: Op, graph: Graph) -> Rewrite | None:
    return Rewrite(op.inputs, _relu) if jax_function(op) == "nn/functions.py:relu" and len(op.inputs) == 1 else None


elementwise("relu", lambda t, y, x: Masked(keep_live(t, x > 0), ~(x <= 0)))
