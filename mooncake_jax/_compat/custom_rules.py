"""Calling the rules of a ``custom_jvp`` or a ``custom_vjp``."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import custom_derivatives
from jax._src import linear_util as lu
from jax._src.interpreters import ad

from .sources import defined_in_jax
from .types import Eqn, Jaxpr, SymbolicZero, Zero

_MEMOISES_STORES = hasattr(lu, "store_scope")
_RETURNS_LOGS = hasattr(custom_derivatives.custom_vjp, "defvjp_with_logs")


def is_jax_rule(rule: Any) -> bool:
    """Whether JAX wrote it. Those of ``custom_gradient`` and ``defjvps`` only call a user's."""
    origin = defined_in_jax(rule.debug_info)
    return origin is not None and not origin.startswith("custom_derivatives.py")


def is_staged_rule(rule: Any) -> bool:
    """Whether it only evaluates the rule of an equation that is being bound again."""
    return getattr(rule.f, "__qualname__", "").startswith(("lift_jvp.", "lift_fwd."))


def wrapped_like(function: Callable[..., Any], other: Any) -> Any:
    return lu.wrap_init(function, debug_info=other.debug_info)


def set_rule_thunk(params: dict[str, Any], thunk: Callable[..., Any]) -> None:
    """Give a freshly recorded call another way to trace its rule."""
    name = "jvp_jaxpr_fun" if "jvp_jaxpr_fun" in params else "fwd_jaxpr_thunk"
    params[name] = wrapped_like(thunk, params[name])


def with_stores_set_aside(thunk: Callable[[], Any], stores: Sequence[Any]) -> tuple[Any, Callable[[], None]]:
    """``thunk()``, and a function that puts in ``stores`` what it left there. They stay empty until then.

    JAX takes the structure of a call's results from the stores of the function or of its rule, and refuses both.
    """
    if _MEMOISES_STORES:
        with lu.store_scope(fresh=stores) as values:
            result = thunk()
        filled = tuple((store, value) for store, value in values.items() if value is not lu._EMPTY_STORE_VALUE)
        return result, functools.partial(lu.set_stores, filled)

    plain = [getattr(store, "_store", store) for store in stores if store is not None]

    def put(values: Sequence[Any]) -> None:
        for store, value in zip(plain, values):
            store._val = value

    empty = [lu._EMPTY_STORE_VALUE] * len(plain)
    put(empty)
    try:
        return thunk(), functools.partial(put, [store._val for store in plain])
    finally:
        put(empty)


def trace_custom_vjp_forward(params: Any, perturbed: Sequence[bool]) -> tuple[Jaxpr, Sequence[Any], Sequence[Any]]:
    """A ``custom_vjp``'s forward rule, its constants, and for each residual the operand that it is, if any.

    The backward rule reads the residuals' structure from a store that tracing the forward rule fills. JAX memoises
    that tracing by its arguments, and unless it memoises the store too, that would keep the structure of another call.
    """
    thunk = params["fwd_jaxpr_thunk"].f
    # Only with symbolic zeros can the structure depend on what is perturbed.
    if params["symbolic_zeros"] and not _MEMOISES_STORES and inspect.isfunction(thunk):
        thunk = inspect.getclosurevars(thunk).nonlocals.get("fn", thunk)
    jaxpr, consts = thunk(*perturbed)
    return jaxpr, consts, params["out_trees"]()[2]


def custom_vjp_cotangents(returned: Any) -> tuple[Sequence[Any], dict[str, Any] | None]:
    """What a flat ``custom_vjp`` backward function returned: the cotangents, and in later versions its logs."""
    return returned if _RETURNS_LOGS else (returned, None)


def bind_with_ref_contents(
    eqn: Eqn, args: Sequence[Any], contents: dict[int, Any], uncovered: Callable[[], None]
) -> Sequence[Any]:
    """Bind a ``custom_vjp`` call with more operands, which get the cotangents of the references that they came from.

    ``contents`` has those by the references' positions. ``uncovered`` is called if the rule omits one that is needed.
    """
    params = eqn.primitive.get_bind_params(eqn.params)
    (function, forward, backward), count = params["subfuns"], len(args)
    types = {index: jax.typeof(value).to_ct_aval() for index, value in contents.items()}
    perturbed: dict[int, bool] = {}

    def longer_forward(*pairs: Any) -> Any:
        perturbed.update(zip(types, pairs[2 * count + 1 :: 2]))
        return forward.call_wrapped(*pairs[: 2 * count])

    def longer_backward(*given: Any) -> Any:
        cotangents, logs = custom_vjp_cotangents(backward.call_wrapped(*given))
        omitted = [index for index in types if isinstance(cotangents[index], (Zero, SymbolicZero))]
        if any(map(perturbed.get, omitted)):
            uncovered()
        moved = [Zero(aval) if index in omitted else cotangents[index] for index, aval in types.items()]
        kept = [Zero(eqn.invars[i].aval.to_ct_aval()) if i in types else x for i, x in enumerate(cotangents)]
        return ([*kept, *moved], logs) if _RETURNS_LOGS else [*kept, *moved]

    longer = [lambda *given: function.call_wrapped(*given[:count]), longer_forward, longer_backward]
    params["subfuns"] = tuple(map(wrapped_like, longer, params["subfuns"]))
    return eqn.primitive.bind(*args, *contents.values(), **params)


def primitives_with_jax_rules() -> set[str]:
    """The names in JAX's rule tables, for the test that ours cover them."""
    tables = (ad.primitive_jvps, ad.primitive_linearizations, ad.primitive_transposes, ad.fancy_transposes)
    return {primitive.name for table in tables for primitive in table}
