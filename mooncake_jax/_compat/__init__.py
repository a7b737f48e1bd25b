"""Every private JAX import, and the differences between the JAX versions in how programs are held and compiled."""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

OLDEST_JAX = (0, 10, 2)
if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"mooncake_jax needs jax {'.'.join(map(str, OLDEST_JAX))} or later, but found {jax.__version__}. "
        "Upgrade it with: pip install --upgrade jax"
    )

# ruff: noqa: E402
from jax._src import (
    ad_checkpoint,
    ad_util,
    api,
    callback,
    core,
    debugging,
    dispatch,
    dtypes,
    sharding_impls,
    source_info_util,
    traceback_util,
)
from jax._src import config as jax_config
from jax._src import linear_util as lu
from jax._src import mesh as mesh_lib
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax as lax_internal
from jax._src.state import discharge
from jax._src.state.types import AbstractRef, ReadEffect, RefEffect

# Any, because these differ between versions in ways that a type checker would trip on.
Aval = Any
Jaxpr = Any
Eqn = Any
SourceInfo = Any

Tracer = core.Tracer
Literal = core.Literal
Primitive = core.Primitive
WrappedFun = lu.WrappedFun
Zero = ad_util.Zero
SymbolicZero = ad_util.SymbolicZero
JaxprTrace: Any = pe.DynamicJaxprTrace
JaxprTracer: Any = pe.DynamicJaxprTracer
EvalTrace = core.EvalTrace

current_source = source_info_util.current
dead_code_rules = pe.dce_rules
eval_jaxpr = core.eval_jaxpr
eval_context = core.eval_context
set_current_trace = core.set_current_trace
to_concrete_value = core.to_concrete_value
pvary = core.pvary
canonicalize_value = dtypes.canonicalize_value
zeros_like_aval = ad_util.zeros_like_aval
# Everything ambient that a trace depends on: x64, matmul precision, the mesh, named axes.
trace_context = jax_config.trace_context
# Leaves JAX's frames and ours out of the traceback of an error in user code.
api_boundary = traceback_util.api_boundary

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
source_info_util.register_exclusion(_OUR_FOLDER)
traceback_util.register_exclusion(_OUR_FOLDER)


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_top_level() -> bool:
    return core.trace_ctx.trace is core.eval_trace


def convert(x: Any, dtype: Any, weak_type: bool) -> jax.Array:
    return lax_internal._convert_element_type(x, dtype, weak_type)


# ---- jaxprs: 0.10 has open and closed ones, later versions have one class

_ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (core.Jaxpr, _ClosedJaxpr))


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def binders(jaxpr: Jaxpr) -> list[Any]:
    """The variables for a jaxpr's constants, then those for its arguments."""
    jaxpr = open_jaxpr(jaxpr)
    return [*jaxpr.constvars, *jaxpr.invars]


def attached_consts(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def close_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """A freshly traced jaxpr as one whose constants are its leading arguments."""
    return _ClosedJaxpr(pe.convert_constvars_jaxpr(jaxpr), ())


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


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carried, _ = params["ft_in"].unpack()
    return len(consts), len(carried)


def has_placement(jit_params: Any) -> bool:
    """Whether a ``jit`` equation asks for shardings, layouts or compiler options."""
    shardings = (*jit_params["in_shardings"], *jit_params["out_shardings"])
    layouts = (*jit_params["in_layouts"], *jit_params["out_layouts"])
    return (
        any(not isinstance(sharding, sharding_impls.UnspecifiedValue) for sharding in shardings)
        or any(layout is not None for layout in layouts)
        or bool(jit_params["compiler_options_kvs"])
    )


def call_placed(
    eqn: Eqn, function: Callable[..., Sequence[Any]], args: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Sequence[Any]:
    """Call ``function`` through a ``jit`` like ``eqn``, with these shardings first and the rest left open."""
    jaxpr, consts = trace_to_jaxpr(function, [jax.typeof(arg) for arg in args])
    jaxpr = close_jaxpr(jaxpr)

    def padded(shardings: Sequence[Any], count: int) -> tuple[Any, ...]:
        given = [sharding_impls.UNSPECIFIED if sharding is None else sharding for sharding in shardings]
        return (*given, *[sharding_impls.UNSPECIFIED] * (count - len(given)))

    operands, results = len(consts) + len(args), len(jaxpr.out_avals)
    params = dict(
        eqn.params,
        jaxpr=jaxpr,
        in_shardings=padded([*[None] * len(consts), *inputs], operands),
        out_shardings=padded(outputs, results),
        in_layouts=(None,) * operands,
        out_layouts=(None,) * results,
        donated_invars=(False,) * operands,
    )
    return eqn.primitive.bind(*consts, *args, **params)


def trace_custom_vjp_forward(params: Any, perturbed: Sequence[bool]) -> tuple[Jaxpr, Sequence[Any], Sequence[Any]]:
    """A ``custom_vjp``'s forward rule, its constants, and for each residual the operand that it is, if any.

    The backward rule reads the residuals' structure from a store that tracing the forward rule fills. JAX memoises
    that tracing by its arguments, so an earlier result would leave the structure of another call in the store.
    """
    thunk = params["fwd_jaxpr_thunk"].f
    if params["symbolic_zeros"]:  # only then can the structure depend on what is perturbed
        thunk = inspect.getclosurevars(thunk).nonlocals.get("fn", thunk)
    jaxpr, consts = thunk(*(flag or not params["symbolic_zeros"] for flag in perturbed))
    return jaxpr, consts, params["out_trees"]()[2]


def custom_vjp_cotangents(returned: Any) -> Sequence[Any]:
    """What a flat ``custom_vjp`` backward function returned, without the logs of later versions."""
    with_logs = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], list)
    return returned[0] if with_logs else returned


# ---- effects and references


def has_effects(effects: Any) -> bool:
    """Whether running something twice, or not at all, could be seen. Naming a mesh axis cannot."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in effects)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def uses_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, (RefEffect, core.InternalMutableArrayEffect)) for effect in jaxpr.effects)


def writes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, RefEffect) and not isinstance(effect, ReadEffect) for effect in jaxpr.effects)


# What `get`, `swap` and `addupdate` do to a reference, done to an array.
get_in_array = discharge._get_discharge
swap_in_array = discharge._swap_discharge
add_in_array = discharge._addupdate_discharge


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    groups = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [value for group in groups for value in group if is_jaxpr(value)]


def optimization_barrier(arrays: Sequence[Any]) -> list[Any]:
    """A barrier that leaves types alone. Inside ``shard_map``, 0.10's makes all its results vary alike."""
    held = list(arrays)
    for kind in dict.fromkeys(jax.typeof(array).mat for array in arrays):
        chosen = [index for index, array in enumerate(arrays) if jax.typeof(array).mat == kind]
        for index, value in zip(chosen, jax.lax.optimization_barrier([arrays[index] for index in chosen])):
            held[index] = value
    return held


def shard_map_like(params: Any, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """``function`` mapped over the same mesh axes as a ``shard_map`` equation with these parameters."""
    options = {"mesh": params["mesh"], "axis_names": params["newly_manual_axes"], "check_vma": params["check_vma"]}
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, **options)


# ---- hi-primitives: ops that are Python objects, and bring their own rules


def jax_hi_primitive(prim: Any) -> str | None:
    """The class name of a ``call_hi_primitive``'s object, if that is one of JAX's own."""
    kind = type(prim)
    return kind.__name__ if kind.__module__.startswith("jax._src.") else None


def expand_hi_primitive(prim: Any, *args: Any) -> list[Any]:
    return prim.out_tree.flatten_up_to(prim.expand(*prim.in_tree.unflatten(args)))


def classic_form(eqn: Eqn) -> Jaxpr | None:
    """A jaxpr of ordinary primitives for a hi-primitive that is only a new spelling of them, otherwise ``None``."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    prim = eqn.params["_prim"]
    kind = jax_hi_primitive(prim)
    if kind == "RematTraced":
        prevent_cse = getattr(prim, "prevent_cse", True)
        options = {"policy": prim.policy, "prevent_cse": prevent_cse, "differentiated": False}
        function = lambda *args: ad_checkpoint.remat_p.bind(*args, jaxpr=open_jaxpr(prim.jaxpr), **options)
    elif kind in ("CheckpointName", "CheckpointNameFwd"):
        function = lambda *args: [ad_checkpoint.name_p.bind(*args, name=prim.name)]
    elif kind in ("Einsum", "OptRemat", "Scan3"):
        function = lambda *args: expand_hi_primitive(prim, *args)
    else:
        return None
    with eqn.ctx.manager:
        jaxpr, consts = trace_to_jaxpr(function, [variable.aval for variable in eqn.invars])
    return jaxpr.with_consts(consts) if hasattr(jaxpr, "with_consts") else _ClosedJaxpr(jaxpr, consts)


def hi_flags(prim: Any, flags: Sequence[bool]) -> Any:
    """A flag for each flat argument of a hi-primitive, in the structure that its rules expect."""
    mirror = getattr(api, "mirror_tree_map", None)
    return mirror(lambda flag: flag, prim.in_tree, flags) if mirror else prim.in_tree.unflatten(flags)


def has_foreign_tangent(aval: Aval) -> bool:
    """Whether values of this type have derivatives although they are not floating-point arrays."""
    if aval.is_high:
        return True
    is_extended = hasattr(aval, "dtype") and dtypes.issubdtype(aval.dtype, dtypes.extended)
    return is_extended and aval.to_tangent_aval().dtype != dtypes.float0


# Where a hi-primitive's backward rules add the cotangent of an argument, or drop one that is not wanted.
Accumulator = ad.ValAccum
NullAccumulator = ad.NullAccum


def primitives_with_jax_rules() -> set[str]:
    """The names in JAX's rule tables, for the test that ours cover them."""
    tables = (ad.primitive_jvps, ad.primitive_linearizations, ad.primitive_transposes, ad.fancy_transposes)
    return {primitive.name for table in tables for primitive in table}


# ---- source lines


def at_source(source: SourceInfo) -> Any:
    """A context in which new equations are attributed to ``source``."""
    names = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=names)


def inlined_source(call: SourceInfo, inner: SourceInfo, keep_line: bool) -> SourceInfo:
    traceback = inner.traceback if keep_line else call.traceback
    return source_info_util.SourceInfo(traceback, call.name_stack + inner.name_stack)


def user_line(source: SourceInfo) -> str | None:
    """``file:line (function)`` for the innermost frame that is neither JAX's nor ours."""
    frame = source_info_util.user_frame(source.traceback)
    return None if frame is None else f"{frame.file_name}:{frame.start_line} ({frame.function_name})"


def defined_in_jax(debug_info: Any) -> str | None:
    """``"nn/functions.py:relu"`` and the like for one of JAX's own functions, otherwise ``None``."""
    name, _, place = (debug_info.func_src_info or "").partition(" at ")
    if not place.startswith(_JAX_FOLDER):
        return None
    file = place.removeprefix(_JAX_FOLDER).rpartition(":")[0].replace(os.sep, "/")
    return f"{file.removeprefix('_src/')}:{name}"


# Inside `shard_map`, makes arrays vary over the same mesh axes, as a primitive's operands must.
match_varying_axes = core.auto_insert_reshard

# How much longer XLA's CPU convolution takes than its matrix product with as many multiplications.
CPU_CONVOLUTION_SLOWDOWN = 1.5 if jax.__version_info__ < (0, 11) else 1.0
# Whether a large sum on a CPU takes in an op whose result has several readers.
CPU_SUMS_TAKE_IN_SHARED_OPS = jax.__version_info__ >= (0, 11)


# ---- what a primitive of our own needs

unmapped_aval = core.unmapped_aval
TraceTag = core.TraceTag


def close_over_constants(jaxpr: Jaxpr, consts: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """A freshly traced jaxpr that keeps its concrete constants and takes the traced ones first; and those."""
    variables = binders(jaxpr)
    fixed = [(var, const) for var, const in zip(variables, consts) if not isinstance(const, Tracer)]
    traced = [(var, const) for var, const in zip(variables, consts) if isinstance(const, Tracer)]
    inputs = [*(var for var, _ in traced), *variables[len(consts) :]]
    reordered = open_jaxpr(jaxpr).replace(constvars=[var for var, _ in fixed], invars=inputs)
    return _ClosedJaxpr(reordered, [const for _, const in fixed]), [const for _, const in traced]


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


def outside_any_trace() -> Any:
    """A context in which operations run at once, even under ``jit``, ``vmap`` or ``shard_map``."""
    stack = contextlib.ExitStack()
    stack.enter_context(core.eval_context())
    if mesh_lib.get_abstract_mesh().manual_axes:
        stack.enter_context(mesh_lib.use_abstract_mesh(mesh_lib.empty_abstract_mesh))
    return stack


def cached_weakly(cls: Any) -> Any:
    """Keep JAX's caches from holding on to a primitive's parameters of this class."""
    core.weakref_cache_key_types.add(cls)
    return cls


# ---- branches and loops

# Before jax 0.12, XLA's CPU back end removes optimisation barriers before it fuses and places copies.
BARRIERS_REACH_CPU_FUSION = jax.__version_info__ >= (0, 12)


def switch(index: Any, branches: Sequence[Callable[[], Any]], platforms: Any) -> Any:
    """``lax.switch`` for an index that is in range. ``platforms`` is a ``cond``'s ``branches_platforms``."""
    from jax._src.lax.control_flow import conditionals

    return conditionals._switch_internal(index, branches, (), branches_platforms=platforms)


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Eqn], effects: Any) -> Jaxpr:
    """A jaxpr of the same kind and signature, made of other equations."""
    inner = open_jaxpr(jaxpr)
    replaced = inner.replace(eqns=list(eqns), effects=effects)
    return replaced if inner is jaxpr else core.ClosedJaxpr(replaced, jaxpr.consts)


def stacked_aval(aval: Aval, length: Any) -> Aval:
    """The type of ``length`` values of type ``aval``, along a new leading axis."""
    return core.unmapped_leading_aval(length, aval)


def layer_aval(aval: Aval) -> Aval:
    """The type of one entry along the leading axis."""
    return core.mapped_leading_aval(aval.shape[0], aval)


# ---- debugging


def may_repeat_effects(effects: Any) -> bool:
    """Whether an op can be run again while looking for a fault: at worst, it prints again."""
    return all(isinstance(effect, (debugging.DebugEffect, debugging.OrderedDebugEffect)) for effect in effects)


def key_impl(dtype: Any) -> Any:
    return dtype._impl


def lower_host_call(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """As ``jax.pure_callback`` is lowered, but run by every device, on NumPy arrays, and logging no exception."""
    axes = ctx.module_context.axis_context
    is_manual = isinstance(axes, sharding_impls.SPMDAxisContext)
    sharding = callback._callback_op_sharding(axes, None, ctx.avals_out) if is_manual else None
    options: Any = {"has_side_effect": False, "returns_token": False, "sharding": sharding}
    call = lambda *arrays: (function(*arrays),)
    return callback.emit_python_callback(ctx, call, None, list(operands), ctx.avals_in, ctx.avals_out, **options)[0]


def forget_failed_callbacks() -> None:
    """Otherwise ``jax.effects_barrier``, which also runs at exit, raises a callback's error a second time."""
    dispatch.runtime_tokens.output_runtime_tokens.clear()


# The XLA of jax 0.10 compiles a loop to one CPU kernel only if a step touches under 1 KiB. Later ones allow far more.
CPU_LOOPS_NEED_HELP = jax.__version_info__ < (0, 11)


def prune_call(used_outputs: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    """JAX's dead-code rule for a pure primitive that calls its closed ``jaxpr`` parameter."""
    if not any(used_outputs):
        return [False] * len(eqn.invars), None
    jaxpr, used_inputs = pe.dce_jaxpr(open_jaxpr(eqn.params["jaxpr"]), used_outputs)
    inputs = [var for var, used in zip(eqn.invars, used_inputs) if used]
    outputs = [var for var, used in zip(eqn.outvars, used_outputs) if used]
    params = {**eqn.params, "jaxpr": core.ClosedJaxpr(jaxpr, ())}
    return used_inputs, eqn.replace(invars=inputs, outvars=outputs, params=params)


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


def direct_call(compiled: Any) -> Callable[..., Any]:
    """A compiled function's entry point in C++, which spares a call one Python frame."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled
