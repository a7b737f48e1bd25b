"""Functions made from the exponential of a number that is at most zero, which are quick in float32 on a CPU.

XLA's own handle every argument alike, and take two to ten times as long as a pass over memory. These take one or
two. On other platforms, in other precisions and on small arrays they are XLA's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from .. import _compat
from .fusion import fence

QUICK = "mooncake_quick"
ERF_PEAK = 2 / math.sqrt(math.pi)

_LEAST_SIZE = 1024  # below this, the time saved is less than the time to compile
_quick_p = _compat.Primitive(QUICK)


def decay(x: Array) -> Array:
    """``exp(x)``, provided that no element is above zero."""
    return _apply("decay", x)


def logistic(x: Array) -> Array:
    return _apply("logistic", x)


def erfc(x: Array) -> Array:
    return _apply("erfc", x)


def logistic_slope(x: Array) -> Array:
    """From the argument, because the result has no digits left to subtract once it is near 1."""
    small = decay(jnp.where(x.real < 0, x, -x) if jnp.iscomplexobj(x) else -abs(x))
    return small / lax.square(1 + small)


def erfc_slope(x: Array) -> Array:
    return -ERF_PEAK * decay(-(x * x))


def times_slope(t: Array, y: Array, x: Array, *, function: str) -> Array:
    return t * _FUNCTIONS[function].slope(y, x)


# ---- the formulas, whose polynomials were fitted for the least relative error

_EXP_SERIES = (1, 1, 0.499992307, 0.166671151, 0.0418902729, 0.00831250819)  # for |r| <= log(2) / 2, to 1.1e-7
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23
# Adding this rounds a small number to a whole one, and leaves that, as a biased exponent, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**_FRACTION_BITS + _EXPONENT_BIAS)
_UNDERFLOW = -88.0  # where that exponent is 0

# Of `erfc(x) * exp(x**2) / t` in `t = 1 / (1 + 0.4 * x)`, for every positive `x` short of underflow, to 5.8e-8.
_ERFC_SERIES = (
    *(0.225626299, 0.226575694, 0.2009587, 0.196962561, 0.0715094176),
    *(0.0997279492, 0.0738435922, -0.1354718, 0.0402676443),
)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _decay(x: Array) -> Array:
    """``2**n * exp(r)``, for the whole ``n`` that makes ``r`` least. A NaN passes through ``r``."""
    x = jnp.where(x < _UNDERFLOW, _UNDERFLOW, x)
    bits = lax.bitcast_convert_type(x * math.log2(math.e) + _ROUNDER, np.int32)
    # In integers, because XLA would cancel the rounder against itself.
    r = x - (bits - _ROUNDER.view(np.int32)).astype(x.dtype) * math.log(2)
    return _polynomial(_EXP_SERIES, r) * lax.bitcast_convert_type(bits << _FRACTION_BITS, x.dtype)


def _logistic(x: Array) -> Array:
    small = _decay(-abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def _erfc(x: Array) -> Array:
    t = 1 / (1 + 0.4 * abs(x))
    tail = _decay(-(x * x)) * (t * _polynomial(_ERFC_SERIES, t))
    return jnp.where(x < 0, 2 - tail, tail)


# ---- the primitive, which chooses between them and XLA's when it is lowered


class _Function(NamedTuple):
    stock: Callable[[Array], Array]
    for_cpu: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  # from the result and the argument


_FUNCTIONS = {
    "decay": _Function(lax.exp, _decay, lambda y, x: y),
    "logistic": _Function(lax.logistic, _logistic, lambda y, x: logistic_slope(x)),
    "erfc": _Function(lax.erfc, _erfc, lambda y, x: erfc_slope(x)),
}


def _apply(function: str, x: Array) -> Array:
    return _quick_p.bind(x, function=function) if x.dtype == np.float32 else _stock(x, function=function)


def _stock(x: Array, *, function: str) -> Array:
    return _FUNCTIONS[function].stock(x)


def _for_cpu(x: Array, *, function: str) -> Array:
    if not isinstance(x.size, int) or x.size < _LEAST_SIZE:
        return _stock(x, function=function)
    # Without the fence, a sum that follows would take in the polynomial, and put each of its constants in memory.
    return fence(_FUNCTIONS[function].for_cpu(x))


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, function: str) -> tuple[Array, Array]:
    y = _apply(function, primals[0])
    return y, times_slope(tangents[0], y, primals[0], function=function)


_quick_p.def_impl(_stock)
_quick_p.def_abstract_eval(lambda aval, function: aval)
mlir.register_lowering(_quick_p, mlir.lower_fun(_stock, multiple_results=False))
mlir.register_lowering(_quick_p, mlir.lower_fun(_for_cpu, multiple_results=False), platform="cpu")
batching.defvectorized(_quick_p)
ad.primitive_jvps[_quick_p] = _jvp
