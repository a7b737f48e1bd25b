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


class AligningTrace(_compat.JaxprTrace):
    """Records a call with a custom rule so that the rule's results are laid out as the function's."""

    __slots__ = ()

    def process_custom_jvp_call(self, primitive: Any, function: Any, rule: Any, /, *args: Any, **params: Any) -> Any:
        return super().process_custom_jvp_call(primitive, function, _aligned(rule, function), *args, **params)

    def process_custom_vjp_call(self, primitive: Any, function: Any, rule: Any, /, *args: Any, **params: Any) -> Any:
        return super().process_custom_vjp_call(primitive, function, _aligned(rule, function), *args, **params)


def _is_map(transform: Any) -> bool:
    return getattr(transform, "__name__", None) in (_MAP, _MAP_JVP)


def _aligned(rule: Any, function: Any) -> Any:
    """``rule`` with its transforms applied again, each ``vmap`` aiming at the axes that it found for ``function``."""
    found = [store for (transform, _), store in zip(function.transforms, function.stores) if _is_map(transform)]
    if not found or len(found) != sum(_is_map(transform) for transform, _ in rule.transforms):
        return rule
    bare = functools.partial(rule.f, **dict(rule.params))
    rebuilt = _compat.WrappedFun(rule.f, bare, (), (), rule.params, None, rule.debug_info)
    for (transform, static), store in zip(reversed(rule.transforms), reversed(rule.stores)):
        rebuilt = rebuilt.wrap(_aimed(transform, found.pop()) if _is_map(transform) else transform, static, store)
    return rebuilt


def _aimed(transform: Callable[..., Any], wanted: Any) -> Callable[..., Any]:
    def aimed(rule: Any, store: Any, tag: Any, axis: Any, *args: Any) -> Sequence[Any]:
        results = list(transform(rule, store, tag, axis, *args))
        axes = list(store.val)
        # Residuals come before the outputs, and tangents after them.
        for index, target in enumerate(wanted.val, len(axes) - len(wanted.val)):
            if target is None or target == axes[index]:
                continue
            results[index] = output = _compat.move_batch_axis(results[index], axis, axes[index], target)
            if transform.__name__ == _MAP_JVP:
                tangent = results[len(axes) + index]
                results[len(axes) + index] = (
                    _compat.SymbolicZero(jax.typeof(output).to_tangent_aval())
                    if isinstance(tangent, _compat.SymbolicZero)
                    else _compat.move_batch_axis(tangent, axis, axes[index], target)
                )
            axes[index] = target
        store.reset()
        store.store(tuple(axes))  # the backward rule reads its cotangents' axes from here
        return results

    return aimed
