"""``eqx.filter_grad`` and ``eqx.filter_value_and_grad`` on this engine."""

import functools
from collections.abc import Callable
from typing import Any

from ..api.arguments import name_of, require_callable
from ..api.transforms import value_and_grad
from ..config import Config, resolve
from . import require

eqx: Any = require("equinox", "equinox")

__all__ = ["filter_grad", "filter_value_and_grad"]


def filter_value_and_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, config: Config | None = None
) -> Callable[..., Any]:
    """As ``eqx.filter_value_and_grad``, and also as a decorator.

    The gradient is by the floating-point arrays of the first argument, and has ``None`` for its other leaves.
    """
    return _wrap(fun, has_aux=has_aux, config=config, with_value=True)


def filter_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, config: Config | None = None
) -> Callable[..., Any]:
    """As ``eqx.filter_grad``, and also as a decorator. With ``has_aux`` the result is ``(gradient, aux)``."""
    return _wrap(fun, has_aux=has_aux, config=config, with_value=False)


def _wrap(fun: Callable[..., Any] | None, *, config: Config | None, **options: Any) -> Callable[..., Any]:
    if fun is None:
        return functools.partial(_wrap, config=config, **options)
    require_callable(fun)
    return eqx.module_update_wrapper(_Gradient(fun, resolve(config), **options))


class _Gradient(eqx.Module):
    """A module, so that the arrays inside ``fun`` are traced by ``eqx.filter_jit`` and not compiled in."""

    fun: Callable[..., Any]
    config: Config = eqx.field(static=True)
    has_aux: bool = eqx.field(static=True)
    with_value: bool = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.fun

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not args:
            raise TypeError(
                f"The gradient of {name_of(self.fun)} is by its first argument, which must be passed by position."
            )
        arrays, rest = eqx.partition(args[0], eqx.is_inexact_array)
        of_arrays = lambda arrays: self.fun(eqx.combine(arrays, rest), *args[1:], **kwargs)
        value, gradient = value_and_grad(of_arrays, has_aux=self.has_aux, config=self.config)(arrays)
        if self.with_value:
            return value, gradient
        return (gradient, value[1]) if self.has_aux else gradient

    def __get__(self, instance: Any, owner: Any) -> Any:
        return self if instance is None else eqx.Partial(self, instance)
