"""Fused ops: several ops under one name, so that a rule can be given for them together."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .. import _compat
from .program import Program
from .read import FUSED
from .stage import stage

_fused_p = _compat.Primitive(FUSED)
_fused_p.multiple_results = True
_fused_p.def_abstract_eval(lambda *avals, body, **_: body.out_avals)


def fused(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make ``function(*arrays, **hashable_params)`` one op called ``name``, for use inside a ``Rewrite``.

    Rules are registered for it by that name. Where they all decline, the function itself is differentiated.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=512)
        def body_for(avals: tuple[Any, ...], params: tuple[Any, ...], _: Any) -> tuple[Program, Any]:
            return stage(functools.partial(function, **dict(params)), *avals)

        @functools.wraps(function)
        def call(*arrays: Any, **params: Any) -> Any:
            items = tuple(sorted(params.items()))
            body, tree = body_for(tuple(map(jax.typeof, arrays)), items, _compat.trace_context())
            return tree.unflatten(_fused_p.bind(*arrays, name=name, params=items, body=body, function=call))

        return call

    return decorate
