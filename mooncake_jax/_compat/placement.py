"""Calls and barriers that keep the sharding of their values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import (
    core,
    sharding_impls,
)

from .jaxprs import close_jaxpr
from .traces import trace_to_jaxpr
from .types import Eqn

pvary = core.pvary
# Inside `shard_map`, makes arrays vary over the same mesh axes, as a primitive's operands must.
match_varying_axes = core.auto_insert_reshard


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
