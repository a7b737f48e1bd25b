"""Starting, running and leaving JAX's traces."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import config as jax_config
from jax._src import (
    core,
    source_info_util,
)
from jax._src import mesh as mesh_lib
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as pe

from .types import Aval, Jaxpr, canonicalize_value

JaxprTrace: Any = pe.DynamicJaxprTrace
JaxprTracer: Any = pe.DynamicJaxprTracer
EvalTrace = core.EvalTrace
# The traces that only run, record or map an op.
PLAIN_TRACES = (EvalTrace, JaxprTrace, batching.BatchTrace)
eval_context = core.eval_context
set_current_trace = core.set_current_trace
to_concrete_value = core.to_concrete_value
# Everything ambient that a trace depends on: x64, matmul precision, the mesh, named axes.
trace_context = jax_config.trace_context


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_top_level() -> bool:
    return core.trace_ctx.trace is core.eval_trace


def _debug_info(name: str) -> Any:
    return core.DebugInfo("mooncake_jax", name, None, None)


def trace_to_jaxpr(function: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> tuple[Jaxpr, list[Any]]:
    """Trace a function from arrays to a list of arrays, uncached. Returns the jaxpr and its constants."""
    # Not JAX's function for this, which refuses a reference as a result. One may be the residual of a custom rule.
    with pe.TracebackScope():
        return run_trace(start_trace(JaxprTrace, getattr(function, "__name__", "function")), function, avals)


def start_trace(trace_type: Any, name: str) -> Any:
    return trace_type(_debug_info(name), parent_trace=current_trace())


def run_trace(trace: Any, function: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> tuple[Jaxpr, list[Any]]:
    """As ``trace_to_jaxpr``, on a trace from ``start_trace``."""
    with source_info_util.reset_name_stack():
        source = source_info_util.current()
        arguments = [trace.new_arg(aval, source) for aval in avals]
        try:
            with core.set_current_trace(trace):
                results = function(*arguments)
            results = [trace.to_jaxpr_tracer(canonicalize_value(result), source) for result in results]
            return trace.frame.to_jaxpr(trace, results, trace.frame.debug_info, source)
        finally:
            # A constant's tracer keeps its trace alive through a finaliser, so the trace must let go of the tracer.
            trace.frame.tracing_eqns = []


def outside_any_trace() -> Any:
    """A context in which operations run at once, even under ``jit``, ``vmap`` or ``shard_map``."""
    stack = contextlib.ExitStack()
    stack.enter_context(core.eval_context())
    if mesh_lib.get_abstract_mesh().manual_axes:
        stack.enter_context(mesh_lib.use_abstract_mesh(mesh_lib.empty_abstract_mesh))
    return stack


@contextlib.contextmanager
def as_constants(tracers: Sequence[Any]) -> Any:
    """Let a trace take these tracers as constants, to be replaced afterwards, even if their own has finished."""
    finished = [tracer._trace for tracer in tracers if tracer is not None and not tracer._trace.is_valid()]
    for trace in finished:
        trace._invalidated = False
    try:
        yield
    finally:
        for trace in finished:
            trace._invalidated = True
