"""Keeping a custom rule in step with its function under ``vmap``.

``vmap`` maps the function and its rule separately, and each may leave the batch on a different axis of a result.
What follows the call is traced for the function's axes. JAX differentiates before that is settled; we differentiate
afterwards, so the rule's results must be moved to those axes, or they would be read transposed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat

# The transforms by which JAX maps a function or the forward rule of a custom_vjp, and the rule of a custom_jvp.
_MAP, _MAP_JVP = "batch_subtrace", "batch_custom_jvp_subtrace"


def _is_map(transform: Any) -> bool:
    return getattr(transform, "__name__", None) in (_MAP, _MAP_JVP)


def _stores(function: Any) -> list[Any]:
    """For each ``vmap`` around it, outermost first, where the axes of its results are left."""
    return [store for (transform, _), store in zip(function.transforms, function.stores) if _is_map(transform)]


def is_mapped(function: Any) -> bool:
    return bool(_stores(function))


def axes(function: Any) -> list[Sequence[int | None]]:
    return [store.val for store in _stores(function)]


def aligned(rule: Any, function: Any) -> Any:
    """``rule`` with its transforms applied again, each ``vmap`` aiming at the axes that it found for ``function``."""
    return _with_aims(rule, [functools.partial(getattr, store, "val") for store in _stores(function)])


def widened(function: Any, rule_axes: Sequence[Sequence[int | None]]) -> Any:
    """If the rule maps a result that ``function`` did not, the function to trace again in its place."""
    aims = [list(theirs[len(theirs) - len(own) :]) for theirs, own in zip(rule_axes, axes(function))]
    if aims == [list(own) for own in axes(function)]:
        return None
    for store in function.stores:
        if store is not None:
            store.reset()
    return _with_aims(function, [aim.copy for aim in aims])


def _with_aims(function: Any, aims: list[Callable[[], Sequence[int | None]]]) -> Any:
    if not aims or len(aims) != len(_stores(function)):
        return function
    bare = functools.partial(function.f, **dict(function.params))
    rebuilt = _compat.WrappedFun(function.f, bare, (), (), function.params, None, function.debug_info)
    for (transform, static), store in zip(reversed(function.transforms), reversed(function.stores)):
        rebuilt = rebuilt.wrap(_aimed(transform, aims.pop()) if _is_map(transform) else transform, static, store)
    return rebuilt


def _aimed(transform: Callable[..., Any], wanted: Callable[[], Sequence[int | None]]) -> Callable[..., Any]:
    def aimed(rule: Any, store: Any, tag: Any, axis: Any, *args: Any) -> Sequence[Any]:
        results = list(transform(rule, store, tag, axis, *args))
        found = list(store.val)
        # Residuals come before the outputs, and tangents after them.
        for index, target in enumerate(wanted(), len(found) - len(wanted())):
            if target is None or target == found[index]:
                continue
            results[index] = output = _compat.move_batch_axis(results[index], axis, found[index], target)
            if transform.__name__ == _MAP_JVP:
                tangent = results[len(found) + index]
                results[len(found) + index] = (
                    _compat.SymbolicZero(jax.typeof(output).to_tangent_aval())
                    if isinstance(tangent, _compat.SymbolicZero)
                    else _compat.move_batch_axis(tangent, axis, found[index], target)
                )
            found[index] = target
        store.reset()
        store.store(tuple(found))  # the backward rule reads its cotangents' axes from here
        return results

    return aimed
