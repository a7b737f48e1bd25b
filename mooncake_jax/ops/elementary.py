"""The exponential of a number that is at most zero, and its relatives, as one kernel op."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from ..backends.xla_cpu.exponentials import by_polynomials
from .kernel import kernel_op, same_axes

ERF_PEAK = 2 / math.sqrt(math.pi)


def decay(x: Array) -> Array:
    """``exp(x)``, provided that no element is above zero."""
    return _apply("decay", x)


def shared_decay(x: Array) -> Array:
    """``decay``, for a result that several loops read. Older XLA would compute that again in each."""
    return _apply("shared_decay", x)


def logistic(x: Array) -> Array:
    return _apply("logistic", x)


def tanh(x: Array) -> Array:
    return _apply("tanh", x)


def erfc(x: Array) -> Array:
    return _apply("erfc", x)


def logistic_slope(x: Array) -> Array:
    """One op in every precision, with a slope of its own: that of its formula would cancel near 0."""
    return elementary(x, function="logistic_slope")


def tanh_slope(x: Array) -> Array:
    return 4 * logistic_slope(2 * x)


def erfc_slope(x: Array) -> Array:
    return -ERF_PEAK * decay(-(x * x))


def _logistic_slope(x: Array) -> Array:
    """From the argument, because the result has no digits left to subtract once it is near 1."""
    small = lax.exp(jnp.where(x.real < 0, x, -x) if jnp.iscomplexobj(x) else -abs(x))
    return small / lax.square(1 + small)


class _Function(NamedTuple):
    reference: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  # from the result and the argument


_FUNCTIONS = {
    "decay": _Function(lax.exp, lambda y, x: y),
    "shared_decay": _Function(lax.exp, lambda y, x: y),
    "logistic": _Function(lax.logistic, lambda y, x: logistic_slope(x)),
    "logistic_slope": _Function(_logistic_slope, lambda y, x: -y * tanh(x / 2)),
    "tanh": _Function(lax.tanh, lambda y, x: tanh_slope(x)),
    "erfc": _Function(lax.erfc, lambda y, x: erfc_slope(x)),
}


def _reference(x: Array, *, function: str) -> Array:
    return _FUNCTIONS[function].reference(x)


def _apply(function: str, x: Array) -> Array:
    return (elementary if x.dtype == np.float32 else _reference)(x, function=function)


def times_slope(t: Array, y: Array, x: Array, *, function: str) -> Array:
    return t * _FUNCTIONS[function].slope(y, x)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> tuple[Array, Array]:
    y = elementary(*primals, **params)
    return y, times_slope(tangents[0], y, primals[0], function=params["function"])


elementary = kernel_op("elementary", _reference, same_axes, {"cpu": [by_polynomials]})
ad.primitive_jvps[elementary] = _jvp
