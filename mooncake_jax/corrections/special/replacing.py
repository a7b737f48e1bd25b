"""Keeping a value exactly as JAX computes it, while giving it other slopes.

The value's own ops stay in the program, so a higher derivative finds them and corrects them again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from ... import _compat
from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import total
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import jax_function
from ...rules.builders import direct_pair
from ...rules.slopes import in_full_precision
from .expressions import Node, call_arguments

Slope = Callable[..., Any]  # of the result and then the arguments
F = TypeVar("F", bound=Callable[..., Any])

WITH_SLOPES = "with_slopes"
_with_slopes = fused(WITH_SLOPES)(lambda y, *xs, slopes: y)


def with_slopes(y: Any, xs: Sequence[Any], slopes: Sequence[Slope | None]) -> Any:
    """``y``, differentiated as an elementwise function of ``xs`` with these slopes. ``None`` stands for 1."""
    xs = [jnp.broadcast_to(jnp.asarray(x, y.dtype), y.shape) for x in xs]
    return _with_slopes(*_compat.match_varying_axes(y, *xs), slopes=tuple(slopes))


def differentiated_as(y: Any, substitute: Any) -> Any:
    """``y``, with the derivatives of another formula for it."""
    return with_slopes(y, [substitute], [None])


def _times(t: Any, slope: Slope | None, values: Sequence[Any]) -> Any:
    return t if slope is None else t * in_full_precision(slope)(*values)


def _reverse(site: Site, *values: Any) -> Any:
    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        t, live = unmask(cotangent)
        each = zip(site.params["slopes"], site.active[1:])
        return [None, *(masked(keep_live(_times(t, f, values), live), live) if on else None for f, on in each)]

    return values[0], pullback


def _forward(site: Site, values: Sequence[Any], tangents: Sequence[Any]) -> Any:
    terms = [_times(t, slope, values) for slope, t in zip(site.params["slopes"], tangents[1:]) if t is not None]
    return values[0], total(terms) if terms else None


def _all_but_the_value(op: Op, context: Any) -> list[int]:
    return [(1 << len(op.inputs)) - 2]


direct_pair(WITH_SLOPES, _reverse, _forward, dependencies=_all_but_the_value)


def rewritten(op: Op, nodes: Sequence[Node], function: Callable[..., Any]) -> Rewrite:
    """``op`` as ``function(result, *values)``, of its own result and the values of ``nodes`` lined up with that."""
    rank = op.outputs[0].aval.ndim

    def replacement(*args: Any) -> Any:
        result = op.bind(*args[len(nodes) :])
        values = [node.aligned(x, rank) for node, x in zip(nodes, args)]
        return function(result[0] if op.multiple_results and len(result) == 1 else result, *values)

    return Rewrite([*(node.atom for node in nodes), *op.inputs], replacement)


# ---- JAX's elementwise custom_jvp functions, known by name

_CORRECTIONS: dict[str | None, Callable[..., Any]] = {}


def corrects(*sources: str) -> Callable[[F], F]:
    """Register ``function(result, *arguments)``, which returns the result with better slopes, for these of JAX's."""

    def decorate(function: F) -> F:
        _CORRECTIONS.update(dict.fromkeys(sources, function))
        return function

    return decorate


def replace_slopes(sources: Sequence[str], *slopes: Slope) -> None:
    corrects(*sources)(lambda y, *xs: with_slopes(y, xs, slopes))


@pattern("custom_jvp_call")
def special_function(op: Op, graph: Graph) -> Rewrite | None:
    correction = _CORRECTIONS.get(jax_function(op))
    arguments = correction and call_arguments(Node.result(op.outputs[0], graph))
    return rewritten(op, arguments, correction) if correction and arguments else None
