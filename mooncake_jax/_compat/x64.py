"""Programs with 64-bit values from a ``jax.enable_x64()`` block, met where that mode is off.

An equation does not record the mode, and ``jax.numpy`` would narrow what a rule computes from such values.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir

from .jaxprs import binders, inner_jaxprs, is_jaxpr, open_jaxpr
from .types import Aval, Jaxpr

_WIDE = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))
_found: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()
_is_forced = contextvars.ContextVar("x64_is_forced", default=False)


def _any_wide(avals: Iterable[Aval]) -> bool:
    return any(getattr(aval, "dtype", None) in _WIDE for aval in avals)


def _holds_wide(jaxpr: Jaxpr) -> bool:
    eqns = open_jaxpr(jaxpr).eqns
    variables = (*binders(jaxpr), *(var for eqn in eqns for var in eqn.outvars))
    if _any_wide(var.aval for var in variables):
        return True
    return any(_remembered(inner) for eqn in eqns if eqn.params for inner in inner_jaxprs(eqn))


def _remembered(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _found:
        _found[jaxpr] = _holds_wide(jaxpr)
    return _found[jaxpr]


def needs_x64(jaxprs: Iterable[Jaxpr], avals: Iterable[Aval] = ()) -> bool:
    """Whether any of these has a 64-bit type although the caller has that mode off."""
    is_off = not jax.enable_x64.value or _is_forced.get()
    return is_off and (_any_wide(avals) or any(map(_remembered, jaxprs)))


@contextlib.contextmanager
def _forced(on: bool) -> Iterator[None]:
    token = _is_forced.set(on)
    try:
        with jax.enable_x64(on):
            yield
    finally:
        _is_forced.reset(token)


def x64_if(needed: bool) -> contextlib.AbstractContextManager[None]:
    return _forced(True) if needed else contextlib.nullcontext()


def callers_x64(avals: Iterable[Aval]) -> contextlib.AbstractContextManager[None]:
    """Undo ``x64_if`` around a user's rule for values of these types, unless they are the ones that need it."""
    return _forced(False) if _is_forced.get() and not _any_wide(avals) else contextlib.nullcontext()


def lower_with_x64_if_needed(prefix: str) -> None:
    """Mend the lowering rules of the primitives with this prefix, which trace ``jax.numpy`` in the caller's mode."""

    def lower(rule: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
        with x64_if(needs_x64(filter(is_jaxpr, params.values()), (*context.avals_in, *context.avals_out))):
            return rule(context, *operands, **params)

    for table in (mlir._lowerings, *mlir._platform_specific_lowerings.values()):
        for primitive, entry in table.items():
            if primitive.name.startswith(prefix):
                table[primitive] = dataclasses.replace(entry, rule=functools.partial(lower, entry.rule))
