"""Ops that choose among values, and so discard the others: these start the masks that cotangents carry."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..ad.cotangents import Cotangent, Masked, keep_live, unmask, zero_tangent
from ..ad.define import both, broadcast_like, elementwise
from ..ad.registry import built_in, pattern
from ..ad.site import Site
from ..ir.program import Op
from ..ir.rewriter import Graph, Rewrite, fused, jax_function


def _share(t: Any, wins: Any, ties: Any, loses: Any) -> Masked:
    """All of ``t`` for a win and half for a tie. A NaN gets none, but is not discarded either."""
    return Masked(jnp.where(wins, t, keep_live(t * 0.5, ties)), ~loses)


elementwise(
    "max", lambda t, y, a, b: _share(t, a > b, a == b, a < b), lambda t, y, a, b: _share(t, b > a, a == b, b < a)
)
elementwise(
    "min", lambda t, y, a, b: _share(t, a < b, a == b, a > b), lambda t, y, a, b: _share(t, b < a, a == b, b > a)
)


def _only(t: Any, chosen: Any) -> Masked:
    return Masked(keep_live(t, chosen), chosen)


elementwise(
    "clamp",
    lambda t, y, low, x, high: _only(t, (low > x) & (low < high)),
    lambda t, y, low, x, high: Masked(keep_live(t, (x > low) & (x < high)), ~((x < low) | (x > high))),
    lambda t, y, low, x, high: _only(t, (high < x) | (high < low)),
)


@fused("select_along")
def _select_along(which: Any, *cases: Any) -> Any:
    """``select_n`` whose selector has size 1 along some axes, which keeps the cotangents' masks that small."""
    return lax.select_n(broadcast_like(which, cases[0]), *cases)


@pattern("select_n", fast=False)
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


@built_in("reverse", "select_n", "select_along", masks=True)
def select_reverse(site: Site) -> Callable[..., Any]:
    def rule(which: Any, *cases: Any) -> Any:
        def pull(index: int, cotangent: Cotangent) -> Masked:
            t, live = unmask(cotangent)
            chosen = (which if index else jnp.logical_not(which)) if jax.typeof(which).dtype == bool else which == index
            return Masked(keep_live(t, chosen), both(live, chosen, t.ndim))

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            return [None, *(pull(i, cotangent) if active else None for i, active in enumerate(site.active[1:]))]

        return site.bind(which, *cases), pullback

    return rule


@built_in("forward", "select_n", "select_along")
def select_forward(site: Site) -> Callable[..., Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        cases = [zero_tangent(aval) if t is None else t for t, aval in zip(tangents[1:], site.avals[1:])]
        return site.bind(*primals), site.bind(primals[0], *cases)

    return rule


# JAX's rule for relu is right, but is traced anew for each call. This is the same rule, built once.
_relu = fused("relu")(jax.nn.relu)
elementwise("relu", lambda t, y, x: Masked(keep_live(t, x > 0), ~(x <= 0)))


@pattern("custom_jvp_call", fast=False)
def stock_relu(op: Op, graph: Graph) -> Rewrite | None:
    return Rewrite(op.inputs, _relu) if jax_function(op) == "nn/functions.py:relu" and len(op.inputs) == 1 else None
