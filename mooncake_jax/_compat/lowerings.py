"""Primitives that JAX, or another library, lowers by tracing a function; and what a call primitive must register."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax._src import callback, checkify, core, debugging, mesh
from jax._src.interpreters import ad, mlir
from jax._src.lib import xla_client
from jax._src.random import prng

from .jaxprs import open_jaxpr
from .types import Jaxpr


def _random_seed(seeds: Any, *, impl: Any) -> Any:
    return prng.random_wrap(prng.random_seed_impl_base(seeds, impl=impl), impl=impl)


def _random_split(keys: Any, *, shape: Any, **_: Any) -> Any:
    impl = keys.dtype._impl
    return prng.random_wrap(
        prng.random_split_impl_base(impl, prng.random_unwrap(keys), keys.ndim, shape=shape), impl=impl
    )


def _random_fold_in(keys: Any, data: Any) -> Any:
    impl = keys.dtype._impl
    return prng.random_wrap(prng.random_fold_in_impl_base(impl, prng.random_unwrap(keys), data, keys.shape), impl=impl)


def _random_bits(keys: Any, *, out_sharding: Any = None, **params: Any) -> Any:
    return prng.random_bits_impl_base(keys.dtype._impl, prng.random_unwrap(keys), keys.ndim, **params)


_RANDOM: dict[str, Callable[..., Any]] = {
    "random_seed": _random_seed,
    "random_split": _random_split,
    "random_fold_in": _random_fold_in,
    "random_bits": _random_bits,
}


def lowered_as(primitive: Any) -> Callable[..., Any] | None:
    """The function of operands and parameters that a primitive is replaced by on a CPU, if it is lowered that way."""
    entry = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings.get(primitive)
    rule = getattr(entry, "rule", None)
    if getattr(rule, "__qualname__", "").startswith("lower_fun."):
        return inspect.getclosurevars(rule).nonlocals["fun"]  # type: ignore[arg-type]
    return _RANDOM.get(primitive.name)


def host_function(params: Any) -> Callable[..., Any]:
    """What a ``pure_callback`` with these parameters does to NumPy arrays."""
    return functools.partial(callback.pure_callback_impl, **params)


# ---- for a primitive that calls its ``jaxpr`` parameter, which has no constants


def may_be_called(jaxpr: Jaxpr) -> bool:
    """Whether JAX would need no more of such a primitive than that it lowers its body."""
    manual, passing = (
        mesh.get_abstract_mesh().manual_axes,
        (debugging.DebugEffect, debugging.OrderedDebugEffect, callback.IOEffect),
    )
    is_passed = lambda effect: (
        effect.name in manual if isinstance(effect, core.NamedAxisEffect) else isinstance(effect, passing)
    )
    # In the newer JAX, an unreduced array is a high-level type, which has another shape once it is lowered.
    is_plain = all(type(aval) is core.ShapedArray and not aval.is_high for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
    return is_plain and all(map(is_passed, jaxpr.effects))


def lower_inline(ctx: Any, *operands: Any, jaxpr: Jaxpr, **_: Any) -> Any:
    module = ctx.module_context if ctx.platforms is None else ctx.module_context.replace(platforms=ctx.platforms)
    options = {"dim_var_values": ctx.dim_var_values, "const_lowering": ctx.const_lowering}
    head: Any = module, open_jaxpr(jaxpr), ctx.name_stack, ctx.tokens_in, []
    results, tokens = mlir.jaxpr_subcomp(*head, *operands, **options, outer_traceback=xla_client.Traceback())
    ctx.set_tokens_out(tokens)
    return results


def transpose_call(cotangents: Any, *operands: Any, jaxpr: Jaxpr, **_: Any) -> list[Any]:
    return ad.backward_pass(open_jaxpr(jaxpr), False, (), operands, cotangents)


def check_inside(call: Any) -> None:
    """Let ``checkify`` see the body. Later versions pass a context first."""
    count = list(inspect.signature(checkify.checkify_jaxpr).parameters).index("jaxpr")

    def rule(*args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
        error, enabled, *operands = args[count:]
        return checkify.checkify_jaxpr(*args[:count], jaxpr, enabled, error, *operands)

    checkify.error_checks[call] = rule
