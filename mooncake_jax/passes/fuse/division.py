"""Division by a scalar that is being differentiated, as a temperature or a count is."""

from collections.abc import Callable
from typing import Any

from jax import lax

from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import unbroadcast
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.types import is_half

_divide = fused("division_by_scalar")(lambda a, b: lax.div(a, b))


@pattern("div")
def scalar_divisor(op: Op, graph: Graph) -> Rewrite | None:
    dividend, divisor = op.inputs
    if divisor not in graph.active or divisor.aval.shape or not dividend.aval.shape or graph.context.mode != "reverse":
        return None
    return None if is_half(divisor.aval) else Rewrite(op.inputs, _divide)  # the sum could overflow before it is divided


@built_in("reverse", "division_by_scalar", fast=True, masks=True)
def division_by_scalar(site: Site) -> Callable[..., Any] | None:
    """Sum before dividing, so that the divisor is never spread out in memory for the sum."""
    divisor = site.avals[1]

    def rule(a: Any, b: Any) -> Any:
        y = site.bind(a, b)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            t, live = unmask(cotangent)
            # Negate `t` first: XLA would merge a constant `t` with an equal one in the forward pass, and store it.
            moment, any_live = unmask(unbroadcast(masked(keep_live(-t * y, live), live), divisor))
            return [masked(keep_live(t / b, live), live), masked(keep_live(moment / b, any_live), any_live)]

        return y, pullback

    return rule
