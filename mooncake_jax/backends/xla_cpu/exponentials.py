"""The exponential of a number that is at most zero, and its relatives, in forms that are quick in float32 on a CPU.

XLA's own handle every argument alike, and take two to ten times as long as a pass over memory. These take one or
two. On other platforms, in other precisions and on small arrays they are XLA's.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from ... import _compat
from ...numerics.polynomials import horner
from .barriers import fusion_barrier

QUICK = "mooncake_quick"
ERF_PEAK = 2 / math.sqrt(math.pi)

_LEAST_SIZE = 1024  # below this, the time saved is less than the time to compile
_quick_p = _compat.Primitive(QUICK)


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
    return _quick_p.bind(x, function="logistic_slope")


def tanh_slope(x: Array) -> Array:
    return 4 * logistic_slope(2 * x)


def erfc_slope(x: Array) -> Array:
    return -ERF_PEAK * decay(-(x * x))


def times_slope(t: Array, y: Array, x: Array, *, function: str) -> Array:
    return t * _FUNCTIONS[function].slope(y, x)


# ---- the formulas, whose polynomials were fitted for the least relative error

_EXP_SERIES = (1, 1, 0.499992307, 0.166671151, 0.0418902729, 0.00831250819)  # for |r| <= log(2) / 2, to 1.1e-7
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23
# Adding this rounds a small number to a whole one, and leaves that, as a biased exponent, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**_FRACTION_BITS + _EXPONENT_BIAS)
_UNDERFLOW = {1: -88.0, -1: -88.7}  # where that is the exponent of zero, or its negative that of infinity

# Of `tanh(x) / x` in `x**2`, to 1.6e-8, up to where `tanh` rounds to 1.
_TANH_ABOVE = (1, 0.134032165, 0.00352194033, 2.10437901e-05, 1.39621268e-08)
_TANH_BELOW = (1, 0.46736541, 0.0259772315, 0.000332875966, 8.02391178e-07)
_TANH_FLAT = 8.7

# Of `erfc(x) * exp(x**2) / t` in `t = 1 / (1 + 0.4 * x)`, for every positive `x` short of underflow, to 5.8e-8.
_ERFC_SERIES = (
    *(0.225626299, 0.226575694, 0.2009587, 0.196962561, 0.0715094176),
    *(0.0997279492, 0.0738435922, -0.1354718, 0.0402676443),
)


def _exp_parts(x: Array, sign: int) -> tuple[Array, Array]:
    """``exp(r)`` and ``2**(sign * n)``, where ``x = r + n * log(2)`` and ``r`` is least. A NaN passes through ``r``."""
    x = jnp.where(x < _UNDERFLOW[sign], _UNDERFLOW[sign], x)
    bits = lax.bitcast_convert_type(x * (sign * math.log2(math.e)) + _ROUNDER, np.int32)
    # In integers, because XLA would cancel the rounder against itself.
    r = x - (bits - _ROUNDER.view(np.int32)).astype(x.dtype) * (sign * math.log(2))
    return horner(r, _EXP_SERIES), lax.bitcast_convert_type(bits << _FRACTION_BITS, x.dtype)


def _decay(x: Array) -> Array:
    return lax.mul(*_exp_parts(x, 1))


def _shared_decay(x: Array) -> Array:
    if _compat.CPU_SUMS_TAKE_IN_SHARED_OPS:  # then both sides of a division would be kept
        return fusion_barrier(_decay(x))
    series, inverse_power = _exp_parts(x, -1)
    return fusion_barrier(series) / inverse_power  # XLA does not repeat a division, so that comes last


def _logistic(x: Array) -> Array:
    small = _decay(-abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def _logistic_slope(x: Array) -> Array:
    """From the argument, because the result has no digits left to subtract once it is near 1."""
    small = decay(jnp.where(x.real < 0, x, -x) if jnp.iscomplexobj(x) else -abs(x))
    return small / lax.square(1 + small)


def _tanh(x: Array) -> Array:
    """Selections are single instructions, where a minimum or a maximum takes several to keep NaN."""
    square = jnp.where(x * x > _TANH_FLAT**2, _TANH_FLAT**2, x * x)
    above, below = x * horner(square, _TANH_ABOVE), horner(square, _TANH_BELOW)
    # The division comes last, as XLA would keep its result in memory for the selections.
    above = jnp.where(above > below, below, jnp.where(above < -below, -below, above))
    return fusion_barrier(above) / fusion_barrier(below)


def _erfc(x: Array) -> Array:
    t = 1 / (1 + 0.4 * abs(x))
    tail = _decay(-(x * x)) * (t * horner(t, _ERFC_SERIES))
    return jnp.where(x < 0, 2 - tail, tail)


# ---- the primitive, which chooses between them and XLA's when it is lowered


class _Function(NamedTuple):
    stock: Callable[[Array], Array]
    for_cpu: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  # from the result and the argument
    is_fenced: bool = False


_FUNCTIONS = {
    "decay": _Function(lax.exp, _decay, lambda y, x: y),
    "shared_decay": _Function(lax.exp, _shared_decay, lambda y, x: y, is_fenced=True),
    "logistic": _Function(lax.logistic, _logistic, lambda y, x: logistic_slope(x)),
    "logistic_slope": _Function(_logistic_slope, _logistic_slope, lambda y, x: -y * tanh(x / 2), is_fenced=True),
    "tanh": _Function(lax.tanh, _tanh, lambda y, x: tanh_slope(x), is_fenced=True),
    "erfc": _Function(lax.erfc, _erfc, lambda y, x: erfc_slope(x)),
}


def _apply(function: str, x: Array) -> Array:
    return _quick_p.bind(x, function=function) if x.dtype == np.float32 else _stock(x, function=function)


def _stock(x: Array, *, function: str) -> Array:
    return _FUNCTIONS[function].stock(x)


def _for_cpu(x: Array, *, function: str) -> Array:
    if not isinstance(x.size, int) or x.size < _LEAST_SIZE:
        return _stock(x, function=function)
    # Under x64, a weakly typed array would become float64 on meeting a Python number.
    y = _FUNCTIONS[function].for_cpu(_compat.convert(x, x.dtype, weak_type=False))
    # Without a fusion_barrier, a sum that follows would take in the polynomial, and put each of its constants in memory.
    return y if _FUNCTIONS[function].is_fenced else fusion_barrier(y)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, function: str) -> tuple[Array, Array]:
    y = _quick_p.bind(primals[0], function=function)
    return y, times_slope(tangents[0], y, primals[0], function=function)


_quick_p.def_impl(_stock)
_quick_p.def_abstract_eval(lambda aval, function: aval)
mlir.register_lowering(_quick_p, mlir.lower_fun(_stock, multiple_results=False))
mlir.register_lowering(_quick_p, mlir.lower_fun(_for_cpu, multiple_results=False), platform="cpu")
batching.defvectorized(_quick_p)
ad.primitive_jvps[_quick_p] = _jvp
