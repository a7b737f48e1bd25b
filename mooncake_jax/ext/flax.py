"""``nnx.grad`` and ``nnx.value_and_grad`` on this engine. Flax's linen is functional, and needs only ``mj.grad``."""

import functools
from collections.abc import Callable
from typing import Any

from ..api.differentiable import differentiable
from ..config import Config
from . import require

nnx = require("flax.nnx", "flax")

__all__ = ["grad", "value_and_grad"]

_TAG = "mooncake_jax"


def grad(f: Callable[..., Any] | None = None, *, config: Config | None = None, **options: Any) -> Callable[..., Any]:
    """As ``nnx.grad``, whose ``options`` it takes (``argnums``, ``has_aux``, ...), and also as a decorator.

    Batch statistics, random streams and anything else that ``f`` changes in its arguments advance as they do there.
    """
    if f is None:
        return functools.partial(grad, config=config, **options)
    return nnx.grad(_on_this_engine(f, config), **options)


def value_and_grad(
    f: Callable[..., Any] | None = None, *, config: Config | None = None, **options: Any
) -> Callable[..., Any]:
    """As ``nnx.value_and_grad``, whose ``options`` it takes, and also as a decorator."""
    if f is None:
        return functools.partial(value_and_grad, config=config, **options)
    return nnx.value_and_grad(_on_this_engine(f, config), **options)


def _on_this_engine(f: Callable[..., Any], config: Config | None) -> Callable[..., Any]:
    """``differentiable(f)``, lifted as nnx lifts a JAX transform, so that even changes of structure get out."""
    if isinstance(getattr(f, "__self__", None), nnx.Module):
        return f  # nnx refuses a bound method, and says how to call it instead

    @functools.wraps(f)
    def on_trees(pure: Any) -> Any:
        args, kwargs = nnx.from_tree(pure, ctxtag=_TAG, is_inner=True)
        return nnx.to_tree((args, kwargs, f(*args, **kwargs)), ctxtag=_TAG)

    @functools.wraps(f)
    def on_objects(*args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(_TAG):
            pure = nnx.to_tree((args, kwargs), ctxtag=_TAG)
            # Closed over, because the argument of a differentiable function would be copied a second time.
            returned = differentiable(functools.wraps(f)(lambda: on_trees(pure)), config)()
            return nnx.from_tree(returned, ctxtag=_TAG, is_inner=False)[-1]

    return on_objects
