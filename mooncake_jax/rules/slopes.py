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


def by_forward_passes(function: Function) -> Function:
    """An elementwise ``function`` whose derivatives, in either mode and of any order, are found in forward mode.

    So a loop inside it is never reversed, and nothing of it is saved but the slope.
    """
    wrapped = jax.custom_jvp(jax.jit(function))

    @functools.cache
    def slope(index: int) -> Function:
        return by_forward_passes(slope_of(function, index))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = ((index, t) for index, t in enumerate(tangents) if not isinstance(t, _compat.SymbolicZero))
        return wrapped(*primals), total([t * slope(index)(*primals) for index, t in given])

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def in_full_precision(function: Function) -> Function:
    """``function`` on arguments broadcast together, and in float32 if they are narrower."""

    @functools.wraps(function)
    def widened(*args: Any) -> Any:
        dtype = args[0].dtype
        wide = jnp.float32 if dtype.itemsize < 4 else dtype
        return function(*_compat.match_varying_axes(*jnp.broadcast_arrays(*(x.astype(wide) for x in args)))).astype(
            dtype
        )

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
    wrapped = jax.custom_jvp(lambda *args: jnp.zeros_like(args[-1]))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        last = len(primals) - 1
        given = ((index, t) for index, t in enumerate(tangents) if not isinstance(t, _compat.SymbolicZero))
        terms = [
            t * (slope if index == last else zero_with_slope(slope_of(slope, index)))(*primals) for index, t in given
        ]
        return wrapped(*primals), total(terms)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
