"""Building blocks for slopes whose own derivatives need care."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _compat
from ..ad.context import Context
from ..ad.define import total
from ..ad.sweeps import Sweeps
from ..config import Config
from ..ir.stage import stage
from ..ir.types import cast
from ..target import Target

Function = Callable[..., Any]

# Our own formulas need no correcting, and the derivative that they end up in goes through the pipeline.
_SWEEPS = Sweeps()


@jax.custom_jvp
def zero_with_no_slope(x: Any, at: Any) -> Any:
    """Zero, whose derivative by ``x`` is NaN where ``at`` is true.

    A slope that is 0 only by convention, as at the tip of a cone, is this and not a constant: a second derivative
    taken through a constant would be finite and wrong.
    """
    return jnp.zeros_like(jnp.where(at, x, x))


@zero_with_no_slope.defjvp
def _no_slope(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    x, at = primals
    return zero_with_no_slope(x, at), tangents[0] * jnp.where(at, jnp.nan, 0).astype(x.dtype)


def rescaled(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """``(a / scale, b / scale, scale)``, where the larger quotient has size 1 and so can be squared safely."""
    scale = lax.stop_gradient(jnp.maximum(abs(a), abs(b)))
    if jnp.iscomplexobj(a):
        return a / cast(scale, a.dtype), b / cast(scale, a.dtype), cast(scale, a.dtype)
    # Two infinities have no ratio, and stay NaN.
    is_alone = jnp.isinf(a) != jnp.isinf(b)
    a, b = (jnp.where(is_alone & jnp.isinf(x), lax.sign(x), x / scale) for x in (a, b))
    return a, b, scale


def unit_vector(a: Any, b: Any) -> list[Any]:
    """``(a, b) / hypot(a, b)``, and zero at the origin."""
    at_origin = (a == 0) & (b == 0)
    *parts, _ = rescaled(jnp.where(at_origin, 1, a), b)
    size = lax.rsqrt(lax.square(parts[0]) + lax.square(parts[1]))
    return [jnp.where(at_origin, zero_with_no_slope(a + b, at_origin), part * size) for part in parts]


def slope_of(function: Function, index: int) -> Function:
    """The derivative by one argument of an elementwise ``function``, whose arguments all have the result's shape."""

    def slope(*args: Any) -> Any:
        program, _ = stage(function, *map(jax.typeof, args))
        active = [position == index for position in range(len(args))]
        pushforward = _SWEEPS.pushforward(program, active, [True], Context(Config(), Target("default"), _SWEEPS))
        (y,), (dy,) = pushforward.run(args, [jnp.ones_like(args[index]) if flag else None for flag in active])
        return jnp.zeros_like(y) if dy is None else dy

    return slope


def differentiated_by(value: Function, slope: Function) -> Function:
    """The elementwise function ``value``, whose derivative by argument ``index`` is ``slope(index, *args)``."""
    wrapped = jax.custom_jvp(value)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = ((index, t) for index, t in enumerate(tangents) if not isinstance(t, _compat.SymbolicZero))
        return wrapped(*primals), total([t * slope(index, *primals) for index, t in given])

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def by_forward_passes(function: Function) -> Function:
    """An elementwise ``function`` whose derivatives, in either mode and of any order, are found in forward mode.

    So a loop inside it is never reversed, and nothing of it is saved but the slope.
    """
    slope = functools.cache(lambda index: by_forward_passes(slope_of(function, index)))
    return differentiated_by(jax.jit(function), lambda index, *args: slope(index)(*args))


def in_full_precision(function: Function) -> Function:
    """``function`` on arguments broadcast together, and in float32 if they are narrower."""

    @functools.wraps(function)
    def widened(*args: Any) -> Any:
        dtype = args[0].dtype
        wide = jnp.float32 if dtype.itemsize < 4 else dtype
        arrays = jnp.broadcast_arrays(*(x.astype(wide) for x in args))
        return function(*_compat.match_varying_axes(*arrays)).astype(dtype)

    return widened


def jax_special(name: str) -> Function:
    """A function of ``jax.scipy.special``, which is slow to import, and is not needed until a program has used it."""

    def function(*xs: Any) -> Any:
        import jax.scipy.special

        return getattr(jax.scipy.special, name)(*xs)

    return function


def zero_with_slope(slope: Function) -> Function:
    """A function that is 0 at the given last argument, whatever the others, and has this ``slope`` by the last.

    An integral is so at its start. A plain 0 would lose the mixed derivatives.
    """

    def by(index: int, *args: Any) -> Any:
        return (slope if index == len(args) - 1 else zero_with_slope(slope_of(slope, index)))(*args)

    return differentiated_by(lambda *args: jnp.zeros_like(args[-1]), by)
