"""Calling the rules of a ``custom_jvp`` or a ``custom_vjp``."""

import inspect
from collections.abc import Sequence
from typing import Any

from jax._src import linear_util as lu
from jax._src.interpreters import ad

from .types import Jaxpr

_MEMOISES_STORES = hasattr(lu, "store_scope")


def trace_custom_vjp_forward(params: Any, perturbed: Sequence[bool]) -> tuple[Jaxpr, Sequence[Any], Sequence[Any]]:
    """A ``custom_vjp``'s forward rule, its constants, and for each residual the operand that it is, if any.

    The backward rule reads the residuals' structure from a store that tracing the forward rule fills. JAX memoises
    that tracing by its arguments, and unless it memoises the store too, that would keep the structure of another call.
    """
    thunk = params["fwd_jaxpr_thunk"].f
    if params["symbolic_zeros"] and not _MEMOISES_STORES:  # only then can the structure depend on what is perturbed
        thunk = inspect.getclosurevars(thunk).nonlocals.get("fn", thunk)
    jaxpr, consts = thunk(*(flag or not params["symbolic_zeros"] for flag in perturbed))
    return jaxpr, consts, params["out_trees"]()[2]


def custom_vjp_cotangents(returned: Any) -> Sequence[Any]:
    """What a flat ``custom_vjp`` backward function returned, without the logs of later versions."""
    with_logs = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], list)
    return returned[0] if with_logs else returned


def primitives_with_jax_rules() -> set[str]:
    """The names in JAX's rule tables, for the test that ours cover them."""
    tables = (ad.primitive_jvps, ad.primitive_linearizations, ad.primitive_transposes, ad.fancy_transposes)
    return {primitive.name for table in tables for primitive in table}
