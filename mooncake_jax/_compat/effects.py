"""Effects, references and callbacks."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import (
    callback,
    core,
    debugging,
    dispatch,
    sharding_impls,
)
from jax._src.state import discharge
from jax._src.state.types import ReadEffect, RefEffect

from .types import Jaxpr

# What `get`, `swap` and `addupdate` do to a reference, done to an array.
get_in_array = discharge._get_discharge
swap_in_array = discharge._swap_discharge
add_in_array = discharge._addupdate_discharge
# The same object for all the tracers that stand for one reference.
referent = core.get_referent


def has_effects(effects: Any) -> bool:
    """Whether running something twice, or not at all, could be seen. Naming a mesh axis cannot."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in effects)


def may_repeat_effects(effects: Any) -> bool:
    """Whether an op can be run again while looking for a fault: at worst, it prints again."""
    return all(isinstance(effect, (debugging.DebugEffect, debugging.OrderedDebugEffect)) for effect in effects)


def uses_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, (RefEffect, core.InternalMutableArrayEffect)) for effect in jaxpr.effects)


def writes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, RefEffect) and not isinstance(effect, ReadEffect) for effect in jaxpr.effects)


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


def makes_ref(primitive: Any) -> bool:
    return primitive.ref_allocating
