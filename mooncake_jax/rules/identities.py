"""Ops that leave their values as they are, and tell the compiler or the differentiator something."""

from collections.abc import Callable
from typing import Any

from jax import lax

from ..ad.define import elementwise, linear, one_to_one, zero_rule
from ..ad.registry import BUILT_IN, Rule, built_in, register
from ..ad.site import Site
from ..ops.hints import in_order, on_cpu, ready, transposed
from .builders import direct
from .shapes import move

register("stop_gradient", zero_rule("stop_gradient", identity_on_tangents=True), BUILT_IN)

linear("copy", lambda site, cotangent: [cotangent], masks=True)
linear("stage", lambda site, cotangent: [cotangent], masks=True)
linear(transposed.name, lambda site, cotangent: [site.bind(cotangent)])
linear(on_cpu.name, lambda site, cotangent: [move(cotangent, site.bind, lambda live: live)], masks=True)
# A checkpoint name marks the value, not its tangent.
elementwise("name", lambda t, y, x: t, constant_slopes=True)


@direct("reverse", "optimization_barrier", masks=True, dependencies=one_to_one)
def barrier_reverse(site: Site, *xs: Any) -> Any:
    return site.bind(*xs), lax.optimization_barrier


@built_in("forward", "optimization_barrier", dependencies=one_to_one)
def barrier_forward(site: Site) -> Callable[..., Any]:
    return lambda xs, tangents: (site.bind(*xs), lax.optimization_barrier(list(tangents)))


# The pipeline puts the derivative in order again.
@built_in("reverse", in_order.name, masks=True, dependencies=one_to_one)
def unordered_reverse(site: Site) -> Callable[..., Any]:
    return lambda *values: (values, lambda cotangents: cotangents)


@built_in("forward", in_order.name, dependencies=one_to_one)
def unordered_forward(site: Site) -> Callable[..., Any]:
    return lambda values, tangents: (values, tangents)


# It is true whatever it waits for, so a pullback that waits for its cotangent is still linear in that.
register(ready.name, Rule("ready", dependencies=lambda op, context: [0]), BUILT_IN)
