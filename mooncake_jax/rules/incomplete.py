"""The incomplete gamma and beta functions, and gamma samples, which move with their distribution function.

The slope in the limit of integration is a density. The slope in a shape parameter has no closed form: it is the
derivative of a series or continued fraction (DLMF 8.7.1, 8.9.2 and 8.17.22). These are evaluated from their last
term back, over a length fixed in advance, because a test for convergence would stop too soon: at a whole-number
parameter a fraction ends exactly, but its derivative does not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import elementwise
from ..numerics.polynomials import horner
from .slopes import by_forward_passes, in_full_precision, slope_of, zero_with_slope
from .special import BERNOULLI

_MOST_TERMS = 1_000_000


def _unwind(step: Callable[[Any, Any], Any], size: Any, distance: Any) -> Any:
    """Apply ``step(k, rest)`` for ``k`` down to 1, from far enough out that the start is forgotten.

    At the distribution's centre the length needed grows as the root of the parameter ``size``. Away from it, it is
    bounded by that of a geometric series whose ratio has the logarithm ``distance``.
    """
    digits = -math.log(jnp.finfo(size.dtype).eps)
    needed = lax.stop_gradient(jnp.minimum(lax.sqrt(3 * digits * size), 1.5 * digits / abs(distance)))
    longest = jnp.max(jnp.where(needed < _MOST_TERMS, needed, 0), initial=0)
    count = (longest + digits**2 / 12).astype(jnp.int32)
    _, value = lax.while_loop(
        lambda state: state[0] > 0,
        lambda state: (state[0] - 1, step(state[0].astype(size.dtype), state[1])),
        (count, jnp.ones_like(size)),
    )
    return value * jnp.where(needed >= _MOST_TERMS, jnp.nan, 1).astype(size.dtype)


def _power_times(base: Any, exponent: Any, log_base: Callable[[Any], Any]) -> tuple[Any, Any]:
    """``base**exponent`` as a factor and a logarithm. The factor carries it where the base is 0, slopes included."""
    is_zero = base == 0
    return lax.pow(jnp.where(is_zero, base, 1), exponent), exponent * log_base(is_zero)


# ---- gamma


def _is_upper_tail(a: Any, x: Any) -> Any:
    return (x > a) & (x > 1)


def _gamma_tail(a: Any, x: Any) -> Any:
    """The nearer tail's probability, over ``x**a * exp(-x) / gamma(a)``, and times ``a`` for the lower one."""
    is_upper = _is_upper_tail(a, x)

    def step(k: Any, rest: Any) -> Any:
        gap = x - a + 2 * k
        return jnp.where(is_upper, 1 + k * ((a - k) / (gap - 1)) / ((gap + 1) * rest), 1 + rest * x / (a + k))

    value = _unwind(step, a, lax.log(x / a))
    return jnp.where(is_upper, 1 / ((x - a + 1) * value), value)


@in_full_precision
@by_forward_passes
def _log_quantile_slope(a: Any, x: Any, log_x: Any) -> Any:
    """How ``log(x)`` must move with ``a`` to hold ``igamma(a, x)`` fixed."""
    is_upper = _is_upper_tail(a, x)
    slope = slope_of(_gamma_tail, 0)(a, x) + _gamma_tail(a, x) * (log_x - lax.digamma(jnp.where(is_upper, a, a + 1)))
    return jnp.where(is_upper, slope, -slope / a) * jnp.where((a > 0) & (x >= 0), 1, jnp.nan).astype(a.dtype)


def _quantile_slope(a: Any, x: Any) -> Any:
    """How ``x`` must move with ``a`` to hold ``igamma(a, x)`` fixed."""
    inside = jnp.where(x == 0, 1, x)
    return x * _log_quantile_slope(a, inside, lax.log(inside))


@in_full_precision
def _gamma_density(a: Any, x: Any) -> Any:
    is_infinite = x == jnp.inf
    x = jnp.where(is_infinite, 1, x)
    factor, log_power = _power_times(x, a - 1, lambda is_zero: lax.log(jnp.where(is_zero, 1, x)))
    return jnp.where(is_infinite, 0, factor * lax.exp(log_power - x - lax.lgamma(a)))


@in_full_precision
def _igamma_by_shape(a: Any, x: Any) -> Any:
    is_end = (x == 0) | (x == jnp.inf)
    x = jnp.where(is_end, 1, x)
    log_x = lax.log(x)
    return jnp.where(is_end, 0, -lax.exp(a * log_x - x - lax.lgamma(a)) * _log_quantile_slope(a, x, log_x))


def _by_each_argument(name: str, function: Callable[[Any, Any], Any]) -> None:
    """Rules for a primitive that computes ``function`` in a way that cannot be differentiated."""
    by_shape, by_x = (in_full_precision(slope_of(function, index)) for index in range(2))
    elementwise(name, lambda t, y, a, x: t * by_shape(a, x), lambda t, y, a, x: t * by_x(a, x))


def _gamma_sample(t: Any, sample: Any, key: Any, a: Any, *, log_space: bool) -> Any:
    # The logarithm is used as it is: for a small shape, the sample itself underflows.
    return t * (_log_quantile_slope(a, lax.exp(sample), sample) if log_space else _quantile_slope(a, sample))


elementwise("igamma", lambda t, y, a, x: t * _igamma_by_shape(a, x), lambda t, y, a, x: t * _gamma_density(a, x))
elementwise("igammac", lambda t, y, a, x: t * -_igamma_by_shape(a, x), lambda t, y, a, x: t * -_gamma_density(a, x))
elementwise("random_gamma", None, _gamma_sample)
_by_each_argument("igamma_grad_a", _igamma_by_shape)
_by_each_argument("random_gamma_grad", _quantile_slope)


# ---- beta


def _stirling_remainder(x: Any) -> Any:
    return horner(lax.square(1 / x), [number / (2 * k * (2 * k - 1)) for k, number in enumerate(BERNOULLI, 1)]) / x


def _log_beta(a: Any, b: Any) -> Any:
    """For a large parameter, the two values of ``lgamma`` that nearly cancel are subtracted in Stirling's formula."""
    big, small = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    is_far = big > 10
    far = jnp.where(is_far, big, 10)
    rise = (far - 0.5) * lax.log1p(small / far) + small * (lax.log(far + small) - 1)
    rise += _stirling_remainder(far + small) - _stirling_remainder(far)
    return lax.lgamma(small) - jnp.where(is_far, rise, lax.lgamma(a + b) - lax.lgamma(big))


def _beta_tail(a: Any, b: Any, x: Any) -> Any:
    """``betainc(a, b, x)`` if ``x`` is below the centre. Otherwise, that minus 1, by way of the other tail."""
    is_upper = x * (a + b + 2) > a + 1
    log_power = a * lax.log(x) + b * lax.log1p(-x)
    a, b, x = jnp.where(is_upper, b, a), jnp.where(is_upper, a, b), jnp.where(is_upper, 1 - x, x)

    def step(k: Any, rest: Any) -> Any:
        middle = a + (2 * k - 1)
        even = k * x * ((b - k) / middle) / (middle + 1)
        odd = -x * ((a + (k - 1)) / (a + (2 * k - 2))) * ((a + b + (k - 1)) / middle)
        return 1 + odd / (1 + even / rest)

    fraction = _unwind(step, jnp.minimum(a, b), lax.log(x * (a + b) / (a + 1)))
    tail = lax.exp(log_power - _log_beta(a + 1, b)) / ((a + b) * fraction)
    return jnp.where(is_upper, -tail, tail)


@functools.cache
def betainc_by_shape(index: int) -> Callable[..., Any]:
    inside = by_forward_passes(slope_of(_beta_tail, index))
    # An infinite mixed derivative is left to the other order of differentiation, lest it spoil the finite ones.
    at_ends = zero_with_slope(lambda *args: jnp.nan_to_num(slope_of(beta_density, index)(*args), posinf=0, neginf=0))

    @in_full_precision
    def slope(a: Any, b: Any, x: Any) -> Any:
        is_end = (x == 0) | (x == 1)
        return jnp.where(is_end, at_ends(a, b, x), inside(a, b, jnp.where(is_end, 0.5, x)))

    return slope


@in_full_precision
def beta_density(a: Any, b: Any, x: Any) -> Any:
    low, log_low = _power_times(x, a - 1, lambda is_zero: lax.log(jnp.where(is_zero, 1, x)))
    high, log_high = _power_times(1 - x, b - 1, lambda is_zero: lax.log1p(-jnp.where(is_zero, 0, x)))
    return low * high * lax.exp(log_low + log_high - _log_beta(a, b))


elementwise(
    "regularized_incomplete_beta",
    lambda t, y, a, b, x: t * jnp.where(jnp.isnan(y), y, betainc_by_shape(0)(a, b, x)),
    lambda t, y, a, b, x: t * jnp.where(jnp.isnan(y), y, betainc_by_shape(1)(a, b, x)),
    lambda t, y, a, b, x: t * beta_density(a, b, x),
)
