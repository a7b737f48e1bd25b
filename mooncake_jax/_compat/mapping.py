"""What ``jax.vmap`` is made of, for the batching rules of our own primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core, custom_batching
from jax._src.interpreters import batching

from .traces import current_trace
from .types import Jaxpr, Tracer

unmapped_aval = core.unmapped_aval
TraceTag = core.TraceTag


def batch_jaxpr(jaxpr: Jaxpr, axis: Any, dims: Sequence[int | None]) -> tuple[Jaxpr, Sequence[int | None]]:
    return batching.batch_jaxpr2(jaxpr, axis, tuple(dims))


def under_vmap(function: Callable[..., Any], axis: Any, tag: Any, args: Sequence[Any], dims: Sequence[Any]) -> Any:
    """Call ``function`` on one example of ``args``. Calls with the same ``tag`` may share mapped values."""
    trace = batching.BatchTrace(current_trace(), tag, axis)
    examples = [x if x is None or dim is None else batching.BatchTracer(trace, x, dim) for x, dim in zip(args, dims)]
    with (
        core.set_current_trace(trace),
        core.extend_axis_env_nd([(axis.name, axis.size)]),
        core.add_spmd_axis_names(axis.spmd_name),
        core.add_explicit_mesh_axis_names(axis.explicit_mesh_axis),
    ):
        return function(*examples)


def unmapped(value: Any, tag: Any) -> tuple[Any, int | None]:
    """All the examples of a value from ``under_vmap``, and the axis that runs over them, if any."""
    if isinstance(value, Tracer) and hasattr(value, "batch_dim") and value._trace.tag is tag:
        return value.val, value.batch_dim  # type: ignore[attr-defined]
    return value, None


def move_batch_axis(value: Any, axis: Any, source: int | None, destination: int) -> Any:
    return batching.matchaxis(axis, source, destination, value)


def vmap_where_needed(function: Callable[..., list[Any]], axes: Any, size: int, *args: Any) -> tuple[list[Any], Any]:
    """As ``jax.vmap``, but a result that the examples share stays unmapped. Also gives which are mapped, on axis 0."""
    axis, tag = batching.AxisData(core.no_axis_name, size, None, None), TraceTag()
    leaves, tree = jax.tree.flatten(args, is_leaf=lambda x: x is None)
    dims = jax.tree.leaves(axes, is_leaf=lambda x: x is None)
    results = under_vmap(lambda *examples: function(*tree.unflatten(examples)), axis, tag, leaves, dims)
    found = [unmapped(result, tag) for result in results]
    stacked = [x if dim is None else move_batch_axis(x, axis, dim, 0) for x, dim in found]
    return stacked, [dim is not None for _, dim in found]


def call_vmap_rule(params: Any, size: int, mapped: Sequence[bool], args: Sequence[Any]) -> tuple[list[Any], list[bool]]:
    """The results of the rule of a ``custom_vmap`` equation, and which of them it says are mapped."""
    rule, tree = params["rule"], params["in_tree"]
    results, flags = custom_batching.call_rule(rule, size, tree.unflatten(mapped), tree.unflatten(args))
    custom_batching.check_vmap_rule_trees(rule, params["out_tree"], *map(jax.tree.structure, (results, flags)))
    return jax.tree.leaves(results), jax.tree.leaves(flags)
