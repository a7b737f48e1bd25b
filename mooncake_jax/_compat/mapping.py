"""What ``jax.vmap`` is made of, for the batching rules of our own primitives."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import (
    core,
)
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
