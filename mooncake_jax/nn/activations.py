"""Activation functions. Values and slopes keep their relative accuracy in the tails, and their limits at infinity.

Every one takes real arrays and keeps NaN. Parameters broadcast against ``x`` and are differentiable. The slope at a
kink is PyTorch's. A slope that vanishes in a tail is written in ``x``, as a form such as ``1 - y**2`` would cancel.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..ops.elementary import decay, erfc, logistic, logistic_slope, tanh
from . import _checks
from ._define import activation, unless

__all__ = [
    "celu",
    "elu",
    "gelu",
    "gelu_erf",
    "gelu_sigmoid",
    "gelu_tanh",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leakyrelu",
    "lisht",
    "logcosh",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "sigmoid_fast",
    "softplus",
    "softshrink",
    "softsign",
    "swish",
    "tanh_fast",
    "tanhshrink",
    "trelu",
]

SELU_SCALE = 1.0507009873554804934193349852946
SELU_ALPHA = 1.6732632423543772848170429916717

# Beyond this, exp(-|x|) is 0 in float64. Holding x there keeps an infinite x from meeting that zero.
_SATURATED = 1000.0


def _held(x: Array) -> Array:
    return jnp.clip(x, -_SATURATED, _SATURATED)


def _gated(x: Array, gate: Array) -> Array:
    """``x * gate``, for a gate that vanishes towards minus infinity."""
    return jnp.maximum(x, -_SATURATED) * gate


def _softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(decay(-jnp.abs(x)))


# Sigmoids


@activation(lambda t, x: t * logistic_slope(x))
def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``."""
    return logistic(x)


@activation(lambda t, x: t * (decay(-2 * jnp.abs(x)) * jnp.square(1 + jnp.abs(tanh(x)))))
def tanh_fast(x: Array) -> Array:
    """``tanh(x)``: in float32 on a CPU, by a rational approximation that is within a few roundings."""
    return tanh(x)


sigmoid_fast = sigmoid


@activation(lambda t, x: t * logistic(-x))
def logsigmoid(x: Array) -> Array:
    """``log(sigmoid(x))``."""
    return -_softplus(-x)


@activation(lambda t, x: t * logistic(x))
def softplus(x: Array) -> Array:
    """``log(1 + exp(x))``."""
    return _softplus(x)


@activation(lambda t, x: t * jnp.square(1 / (1 + jnp.abs(x))))
def softsign(x: Array) -> Array:
    """``x / (1 + |x|)``."""
    return jnp.where(jnp.isinf(x), jnp.sign(x), x / (1 + jnp.abs(x)))


@activation(lambda t, x: t * tanh(x))
def logcosh(x: Array) -> Array:
    """``log(cosh(x))``."""
    # It is both -log(1 - y**2) / 2, which cancels far from 0, and |x| - log(1 + |y|), which cancels near it.
    y, near = jnp.abs(tanh(x)), jnp.abs(x) < 1
    log = jnp.log1p(jnp.where(near, -y * y, y))
    return jnp.where(near, -0.5 * log, jnp.abs(x) - log)


@activation(lambda t, x: t * (tanh(x) + jnp.clip(x, -20, 20) * (1 - jnp.square(tanh(x)))))
def lisht(x: Array) -> Array:
    """``x * tanh(x)``."""
    return x * tanh(x)


# The Taylor series of (x - tanh(x)) / x**3, in powers of x**2. For |x| < 0.2 it takes a term per byte of float.
_TANHSHRINK_SERIES = (
    *(1 / 3, -2 / 15, 17 / 315, -62 / 2835, 1382 / 155925),
    *(-21844 / 6081075, 929569 / 638512875, -6404582 / 10854718875),
)


@activation(lambda t, x: t * jnp.square(tanh(x)))
def tanhshrink(x: Array) -> Array:
    """``x - tanh(x)``."""
    series = jnp.zeros_like(x)
    for coefficient in reversed(_TANHSHRINK_SERIES[: x.dtype.itemsize]):
        series = series * (x * x) + coefficient
    return jnp.where(jnp.abs(x) < 0.2, x * x * x * series, x - tanh(x))


# Straight pieces


def relu(x: ArrayLike) -> Array:
    """``max(x, 0)``, with slope 0 at 0."""
    # The engine has its own rule for this very function, and the fast rules for other layers look for it.
    return jax.nn.relu(x)


@activation(lambda t, x: unless((x <= 0) | (x >= 6), t), straight=True)
def relu6(x: Array) -> Array:
    """``clip(x, 0, 6)``, with slope 0 at 0 and at 6."""
    return jnp.clip(x, 0, 6)


@activation(lambda t, x: unless(jnp.abs(x) >= 1, t), straight=True)
def hardtanh(x: Array) -> Array:
    """``clip(x, -1, 1)``, with slope 0 at -1 and at 1."""
    return jnp.clip(x, -1, 1)


def _ramp(x: Array) -> Array:
    return jnp.clip(x + 3, 0, 6) / 6


@activation(lambda t, x: unless(jnp.abs(x) >= 3, t / 6), straight=True)
def hardsigmoid(x: Array) -> Array:
    """``clip((x + 3) / 6, 0, 1)``, with slope 0 at -3 and at 3."""
    return _ramp(x)


@activation(lambda t, x, a: jnp.where(x > 0, t, t * a), lambda t, x, a: t * unless(x > 0, x), straight=True)
def leakyrelu(x: Array, a: ArrayLike = 0.01) -> Array:
    """``x`` above 0, else ``a * x``. The slope at 0 is ``a``."""
    return jnp.where(x > 0, x, a * x)


def rrelu(key: Array, x: ArrayLike, lo: ArrayLike = 1 / 8, hi: ArrayLike = 1 / 3) -> Array:
    """``leakyrelu`` with a slope for each element, drawn uniformly between ``lo`` and ``hi``."""
    where = _checks.describe("rrelu", x=x, lo=lo, hi=hi)
    x = _checks.real(where, "x", x)
    _checks.broadcasts_to(where, "lo", lo, x.shape)
    _checks.broadcasts_to(where, "hi", hi, x.shape)
    width: Any = hi - lo  # type: ignore[operator]
    _checks.require(where, width >= 0, f"lo must not exceed hi, but got {lo} and {hi}")
    draw = jax.random.uniform(_checks.key(where, key), x.shape, jnp.float32)
    return leakyrelu(x, (lo + width * draw.astype(_checks.widened(x).dtype)).astype(x.dtype))


@activation(lambda t, x, theta: unless(x <= theta, t), lambda t, x, theta: jnp.zeros_like(t), straight=True)
def trelu(x: Array, theta: ArrayLike = 1.0) -> Array:
    """``x`` above ``theta``, else 0. At ``theta``, value and slope are 0. The derivative by ``theta`` is 0."""
    return unless(x <= theta, x)


@activation(
    lambda t, x, lambd: unless(jnp.abs(x) <= lambd, t),
    lambda t, x, lambd: unless(jnp.abs(x) <= lambd, -t * jnp.sign(x)),
    straight=True,
)
def _softshrink(x: Array, lambd: Array) -> Array:
    return x - jnp.clip(x, -lambd, lambd)


def softshrink(x: ArrayLike, lambd: ArrayLike = 0.5) -> Array:
    """``x`` moved ``lambd`` towards 0, but not past it. The slope is 0 at ``-lambd`` and at ``lambd``."""
    where = _checks.describe("softshrink", x=x, lambd=lambd)
    _checks.require(where, lambd >= 0, f"lambd must not be negative, but got {lambd}")  # type: ignore[operator]
    return _softshrink(x, lambd)


# Exponential units


def _negative_part(x: Array) -> Array:
    return unless(x > 0, x)


def _elu(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(x))


def _elu_slope(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, 1, alpha * decay(_negative_part(x)))


@activation(lambda t, x, alpha: t * _elu_slope(x, alpha), lambda t, x, alpha: t * jnp.expm1(_negative_part(x)))
def elu(x: Array, alpha: ArrayLike = 1.0) -> Array:
    """``x`` above 0, else ``alpha * (exp(x) - 1)``. The slope at 0 is ``alpha``."""
    return _elu(x, alpha)


@activation(lambda t, x: t * (SELU_SCALE * _elu_slope(x, SELU_ALPHA)))
def selu(x: Array) -> Array:
    """``1.0507 * elu(x, 1.6733)``, which keeps a mean of 0 and a variance of 1. The slope at 0 is that on the left."""
    return SELU_SCALE * _elu(x, SELU_ALPHA)


def _celu_by_alpha(t: Array, x: Array, alpha: Array) -> Array:
    z = _held(_negative_part(x) / alpha)
    return t * (jnp.expm1(z) - z * jnp.exp(z))


@activation(lambda t, x, alpha: t * jnp.exp(_negative_part(x) / alpha), _celu_by_alpha)
def _celu(x: Array, alpha: Array) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(x / alpha))


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """``x`` above 0, else ``alpha * (exp(x / alpha) - 1)``, so that the slope at 0 is 1 from both sides."""
    _checks.require(_checks.describe("celu", x=x, alpha=alpha), alpha != 0, "alpha must not be 0")
    return _celu(x, alpha)


# Gated units


def _swish_slope(z: Array, x_dz: Array) -> Array:
    """The slope of ``x * sigmoid(z)``, from ``x`` times the slope of ``z``. Where ``1 - gate`` cancels, 1 swamps it."""
    gate = logistic(z)
    return gate * (1 + x_dz * (1 - gate))


@activation(lambda t, x: t * _swish_slope(x, _held(x)))
def swish(x: Array) -> Array:
    """``x * sigmoid(x)``, also called SiLU."""
    return _gated(x, logistic(x))


@activation(lambda t, x: t * unless(x <= -3, jnp.where(x >= 3, 1, x / 3 + 0.5)))
def hardswish(x: Array) -> Array:
    """``x * hardsigmoid(x)``, with slope 0 at -3 and 1 at 3."""
    return _gated(x, _ramp(x))


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_logit(x: Array, cubic: float = _GELU_CUBIC) -> Array:
    return x * (_GELU_LINEAR + cubic * x * x)


@activation(lambda t, x: t * _swish_slope(_gelu_logit(_held(x)), _gelu_logit(_held(x), 3 * _GELU_CUBIC)))
def gelu(x: Array) -> Array:
    """``x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``. ``gelu_tanh`` and ``gelu_sigmoid`` are the same."""
    return _gated(x, logistic(_gelu_logit(_held(x))))


gelu_tanh = gelu_sigmoid = gelu


def _normal_cdf(x: Array) -> Array:
    return 0.5 * erfc(-math.sqrt(0.5) * x)


def _gelu_erf_slope(x: Array) -> Array:
    z = -math.sqrt(0.5) * x
    return _normal_cdf(x) - z * decay(-(z * z)) * math.pi**-0.5


@activation(lambda t, x: t * _gelu_erf_slope(_held(x)))
def gelu_erf(x: Array) -> Array:
    """``x`` times the standard normal distribution function: the function that ``gelu`` approximates."""
    return _gated(x, _normal_cdf(_held(x)))


def _mish_gate(x: Array) -> tuple[Array, Array]:
    """``tanh(softplus(x))`` and its slope, which are rational in ``exp(x)``."""
    small = decay(-jnp.abs(x))
    a, b = jnp.where(x < 0, small, 1), jnp.where(x < 0, 1, small)  # exp(x) is a / b, and neither can overflow
    above = a * (a + 2 * b)
    below = above + 2 * b * b
    return above / below, 4 * a * (a + b) * b * b / jnp.square(below)


def _mish_slope(x: Array) -> Array:
    gate, slope = _mish_gate(x)
    return gate + _held(x) * slope


@activation(lambda t, x: t * _mish_slope(x))
def mish(x: Array) -> Array:
    """``x * tanh(softplus(x))``."""
    return _gated(x, _mish_gate(x)[0])


@activation(lambda t, a, b: t * logistic(b), lambda t, a, b: t * (a * logistic_slope(b)))
def _glu(a: Array, b: Array) -> Array:
    return a * logistic(b)


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """``a * sigmoid(b)``, where ``a`` and ``b`` are the first and second halves of ``x`` along ``axis``."""
    where = _checks.describe("glu", x=x)
    x = _checks.real(where, "x", x)
    axis = _checks.axis(where, axis, x.ndim)
    if x.shape[axis] % 2:
        raise ValueError(f"{where}: x must have an even size along axis={axis}, to be split in halves.")
    # The pullback of a split would join its halves along the last axis, which XLA does in a pass of its own.
    halves = x.reshape(*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :])
    return _glu(*jnp.unstack(halves, axis=axis))
