"""The slopes of ``hyp1f1`` and ``hyp2f1``.

JAX's are series cut at 250 terms, which also stop at the first zero term, although its derivative is not zero. Here
the functions are computed afresh, by loops that are differentiated in forward mode (DLMF 13.2, 15.2, 15.8, 15.10).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...rules.slopes import Function, differentiated_by, jax_special, slope_of, zero_with_no_slope
from .replacing import replace_slopes

_MOST_TERMS = 100_000
_RESCALING = 2.0**-30
_LAST_SUMMED = 15 / 16  # beyond this, the series of hyp2f1 gives way to steps along its differential equation


def _product(factors: Sequence[Any]) -> Any:
    return functools.reduce(lax.mul, factors)


def _series(uppers: Sequence[Any], lower: Any, x: Any, is_rescaled: Any = False) -> tuple[Any, Any, Any]:
    """The hypergeometric series and ``x`` times its slope, both over ``exp(log_scale)``; and ``log_scale``.

    It runs until an envelope of the terms is negligible. That counts no upper factor as less than 1, because where
    a whole-number parameter ends the series, its derivative by that parameter goes on.
    """
    fixed_uppers, fixed_lower, size = lax.stop_gradient((uppers, lower, abs(x)))
    log_tolerance = math.log(jnp.finfo(x.dtype).eps) - 8

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, is_open, term, value, moment, log_scale, log_envelope, log_peak = state
        k = count.astype(x.dtype)
        term = jnp.where(is_open, term * (_product([a + k for a in uppers]) / (lower + k) * (x / (k + 1))), 0)
        shrinking = size / (abs(fixed_lower + k) * (k + 1))
        log_envelope += lax.log(_product([jnp.maximum(abs(a + k), 1) for a in fixed_uppers]) * shrinking)
        log_peak = jnp.maximum(log_peak, log_envelope)
        may_grow = (fixed_lower + k < 0) | (_product([abs(a) + k for a in fixed_uppers]) * shrinking > 1)
        is_open &= (may_grow | (log_envelope > log_peak + log_tolerance)) & jnp.isfinite(log_envelope)
        factor = jnp.where(is_rescaled & is_open & (log_envelope > log_scale + 21), _RESCALING, jnp.ones_like(x))
        sums = [factor * part for part in (term, value + term, moment + (k + 1) * term)]
        return count + 1, is_open, *sums, log_scale - lax.log(factor), log_envelope, log_peak

    one, zero = jnp.ones_like(x), jnp.zeros_like(x)
    start = (jnp.int32(0), one > 0, one, one, zero, zero, zero, zero - jnp.inf)
    _, is_open, _, value, moment, log_scale, *_ = lax.while_loop(
        lambda state: (state[0] < _MOST_TERMS) & state[1].any(), step, start
    )
    return value * jnp.where(is_open, jnp.nan, one), moment, log_scale


def _confluent(a: Any, b: Any, x: Any) -> Any:
    """Below zero the terms would alternate and cancel, so Kummer's transformation is summed instead."""
    is_mirrored = x < -1
    value, _, log_scale = _series([jnp.where(is_mirrored, b - a, a)], b, jnp.where(is_mirrored, -x, x), is_mirrored)
    root = lax.exp((jnp.where(is_mirrored, x, 0) + log_scale) / 2)  # the whole factor may underflow too soon
    return value * root * root


def _towards_one(a: Any, b: Any, c: Any, start: Any, value: Any, slope: Any, gap: Any) -> Any:
    """``hyp2f1`` at ``1 - gap``, from its value and slope at ``1 - start``, by Taylor series in the distance from 1.

    Unlike the closed formulas for that region, this has no special case when ``c - a - b`` is a whole number.
    """
    terms = int(-2.2 * math.log(jnp.finfo(gap.dtype).eps))

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, s, value, rate = state  # `rate` is `s` times the slope by `s`
        reach = jnp.minimum(0.5, 2 / lax.stop_gradient(1 + abs(c - a - b) + s * (abs(a) + abs(b))))
        following = jnp.maximum(s * (1 - reach), gap)
        t, drift = (following - s) / s, (a + b + 1) * (1 - s) - c

        def add_term(index: Any, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            before, last, value, rate = sums  # the last two terms, and the sums so far
            n = index.astype(s.dtype)
            new = s * (n + a) * (n + b) * before * t - (n + 1) * ((1 - 2 * s) * n + drift) * last
            new /= (1 - s) * (n + 1) * (n + 2)
            return last, new * t, value + new * t, rate + (n + 2) * new

        sums = (value, rate * t, value + rate * t, rate)
        *_, value, rate = lax.fori_loop(jnp.int32(0), jnp.int32(terms), add_term, sums)
        return count + 1, following, value, rate * (1 + t)

    goes_on = lambda state: (state[0] < _MOST_TERMS // terms) & (state[1] > gap).any()
    _, end, value, _ = lax.while_loop(goes_on, step, (jnp.int32(0), start, value, -start * slope))
    return value * jnp.where(end > gap, jnp.nan, jnp.ones_like(end))


def _reciprocal_gamma(x: Any) -> tuple[Any, Any]:
    """``1 / gamma(x)`` as a factor and a logarithm, which are smooth at the poles."""
    is_reflected, whole = x < 0.5, lax.round(x)
    log_gamma = lax.lgamma(jnp.where(is_reflected, 1 - x, x))
    sine = lax.sin(math.pi * (x - whole)) * (1 - 2 * abs(lax.rem(whole, jnp.full_like(x, 2))))
    return jnp.where(is_reflected, sine / math.pi, 1), jnp.where(is_reflected, log_gamma, -log_gamma)


def _at_one(a: Any, b: Any, c: Any) -> Any:
    """Gauss's sum."""
    (p, log_p), (q, log_q), (r, log_r) = map(_reciprocal_gamma, (c - a, c - b, c))
    return p * q / r * lax.exp(log_p + log_q - log_r + lax.lgamma(c - a - b))


def _diverges(a: Any, b: Any, c: Any, x: Any) -> Any:
    return (x > 1) | ((x == 1) & (c - a - b <= 0))


def _gauss(a: Any, b: Any, c: Any, x: Any) -> Any:
    inside = jnp.where(x < 1, x, 0)
    # Pfaff's transformation takes a negative argument into (0, 1), and Euler's makes the parameters less negative.
    is_pfaff = inside < -0.25
    z, gap = jnp.where(is_pfaff, inside / (inside - 1), inside), jnp.where(is_pfaff, 1 / (1 - inside), 1 - inside)
    p, q = a, jnp.where(is_pfaff, c - b, b)
    is_euler = (z > 0.25) & (jnp.minimum(p, q) < jnp.minimum(jnp.minimum(c - p, c - q), -1))
    exponent = jnp.where(is_pfaff, a, 0) + jnp.where(is_euler, c - p - q, 0)
    p, q = jnp.where(is_euler, c - p, p), jnp.where(is_euler, c - q, q)

    is_far = z > _LAST_SUMMED
    value, moment, _ = _series([p, q], c, jnp.where(is_far, _LAST_SUMMED, z))
    value = _towards_one(p, q, c, jnp.where(is_far, 1 - _LAST_SUMMED, gap), value, moment / _LAST_SUMMED, gap)
    value = jnp.where(x == 1, _at_one(a, b, c), value * lax.pow(gap, exponent))
    return value * jnp.where(_diverges(a, b, c, x) | jnp.isnan(x), jnp.nan, jnp.ones_like(x))


def _gauss_or_special_case(a: Any, b: Any, c: Any, x: Any) -> Any:
    """Where the series diverges, JAX knows some closed forms. They have no slopes by the parameters."""
    diverges = _diverges(a, b, c, x)
    known = jax_special("hyp2f1")(*lax.stop_gradient((a, b, c, jnp.where(diverges, x, 0))))
    return jnp.where(diverges, known + zero_with_no_slope(a + b + c, diverges), _gauss(a, b, c, x))


@functools.cache
def _derivative(function: Function, by_x: int, by_parameters: tuple[int, ...]) -> Function:
    """A derivative of a hypergeometric function. Each one by ``x`` only shifts the parameters, so those come first."""

    def shifted(*args: Any) -> Any:
        *uppers, lower, x = args
        base: Function = _gauss_or_special_case if function is _gauss and not by_parameters else function
        factors = [_product([a + k for a in uppers]) / (lower + k) for k in range(by_x)]
        return _product([*factors, base(*(a + by_x for a in uppers), lower + by_x, x)])

    def slope(index: int, *args: Any) -> Any:
        if index == len(args) - 1:
            return _derivative(function, by_x + 1, by_parameters)(*args)
        return _derivative(function, by_x, tuple(sorted((*by_parameters, index))))(*args)

    return differentiated_by(jax.jit(functools.reduce(slope_of, by_parameters, shifted)), slope)


def _replace(name: str, function: Function, parameters: int) -> None:
    def slope(by_x: int, *by_parameters: int) -> Function:
        return lambda y, *args: _derivative(function, by_x, by_parameters)(*args)

    sources = [f"scipy/special.py:{name}", f"scipy/special.py:_{name}"]
    replace_slopes(sources, *(slope(0, index) for index in range(parameters)), slope(1))


_replace("hyp1f1", _confluent, 2)
_replace("hyp2f1", _gauss, 3)
