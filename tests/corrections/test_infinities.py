"""Infinite masks and bounds that meet a parameter. Each is compared with the same function written without them."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import jax.scipy.stats as stats
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, sigmoid, softmax

import mooncake_jax as mj

pytestmark = pytest.mark.usefixtures("x64")

INF = np.inf
POINT = np.array([0.3, 1.2, -0.4])
KEEP = np.array([True, True, False])
BIAS = np.where(KEEP, 0, -INF)
CUTS = np.array([-INF, 0.5, INF])
WEIGHTS = np.array([1.0, 3.0, 2.0])


def masked(x):
    return jnp.where(KEEP, x, -INF)


def first_share(p):
    return log_softmax(p[:2] / p[1])[0]


def half_normal(p, low=0.0):
    return stats.norm.logpdf(1.0, p[0], p[1]) - jnp.log(special.ndtr((p[0] - low) / p[1]))


def truncated(p, low=0.0):
    return stats.truncnorm.logpdf(1.0, (low - p[0]) / p[1], (INF - p[0]) / p[1], p[0], p[1])


def two_bins(cdf):
    with_ends = lambda p: jnp.log(jnp.diff(cdf((CUTS - p[0]) / p[1]))) @ WEIGHTS[:2]
    return with_ends, lambda p: jnp.log(cdf((0.5 - p[0]) / p[1])) + 3 * jnp.log(1 - cdf((0.5 - p[0]) / p[1]))


# name: (with infinities, without)
PAIRS = {
    "masked, then divided": (lambda p: log_softmax(masked(p) / p[1])[0], first_share),
    "biased, then multiplied": (lambda p: log_softmax((1 / p[1]) * (p + BIAS))[0], first_share),
    "overwritten": (lambda p: jnp.log(softmax(p.at[2].set(-INF) / p[1])[0]), first_share),
    "log-probabilities": (lambda p: log_softmax(log_softmax(masked(p)) / p[1])[0], first_share),
    "logarithm of masked weights": (
        lambda p: log_softmax(jnp.log(jnp.where(KEEP, jnp.exp(p), 0)) / p[1])[0],
        first_share,
    ),
    "into a checkpoint": (lambda p: jax.checkpoint(lambda x, t: log_softmax(x / t)[0])(masked(p), p[1]), first_share),
    "soft maximum": (
        lambda p: p[1] * special.logsumexp(masked(p) / p[1]),
        lambda p: p[1] * special.logsumexp(p[:2] / p[1]),
    ),
    "attention": (
        lambda p: (softmax((jnp.outer(p, p) + BIAS) * jnp.exp(p[2])) @ WEIGHTS).sum(),
        lambda p: (softmax(jnp.outer(p, p[:2]) * jnp.exp(p[2])) @ WEIGHTS[:2]).sum(),
    ),
    "ordered probit": two_bins(special.ndtr),
    "ordered logit": two_bins(sigmoid),
    "Cauchy bins": two_bins(stats.cauchy.cdf),
    "density at the ends": (
        lambda p: stats.norm.pdf(CUTS, p[0], p[1]).sum(),
        lambda p: stats.norm.pdf(0.5, p[0], p[1]),
    ),
    "survival": (
        lambda p: jnp.exp(-p[1] * np.array([2.0, INF])).sum(),
        lambda p: jnp.exp(-2 * p[1]),
    ),
    "Weibull survival": (
        lambda p: jnp.exp(-((jnp.maximum(np.array([2.0, INF]) - p[0], 0) / p[1]) ** (1 + p[0]))).sum(),
        lambda p: jnp.exp(-(((2 - p[0]) / p[1]) ** (1 + p[0]))),
    ),
    "sigmoid by hand": (
        lambda p: (p / (1 + jnp.exp(-p * np.array([1, 1, 2000])))).sum(),
        lambda p: (p * sigmoid(p))[:2].sum(),
    ),
}


def agree(got, true):
    np.testing.assert_allclose(got, true, rtol=1e-9, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", PAIRS)
def test_both_modes_and_the_hessian(name):
    f, plain = PAIRS[name]
    ours = jax.jit(lambda p: (*mj.value_and_grad(f)(p), mj.jacfwd(f)(p), mj.hessian(f)(p)))(POINT)
    true = jax.jit(lambda p: (plain(p), jax.grad(plain)(p), jax.grad(plain)(p), jax.hessian(plain)(p)))(POINT)
    for got, expected in zip(ours, true):
        agree(got, expected)


@pytest.mark.parametrize(
    ("f", "plain"),
    [
        PAIRS["biased, then multiplied"],
        (truncated, half_normal),
        (partial(truncated, low=0.8), partial(half_normal, low=0.8)),
    ],
    ids=["softmax", "truncated", "truncated to a tail"],
)
def test_outside_jit(f, plain):
    gradient = jax.jit(jax.grad(plain))(POINT)
    agree(mj.grad(f)(POINT), gradient)
    agree(mj.jvp(f, (POINT,), (WEIGHTS,))[1], gradient @ WEIGHTS)


def test_a_mask_that_is_data_in_a_loop():
    def f(p, biases):
        return lax.scan(lambda total, bias: (total + log_softmax((p + bias) / p[1])[0], None), 0.0, biases)[0]

    got = jax.jit(mj.grad(f, config=mj.Config(fast_rules=False)))(POINT, np.stack([BIAS, BIAS]))
    agree(got, 2 * jax.grad(first_share)(POINT))


@pytest.mark.parametrize("scale", [jnp.divide, lambda x, t: x * (1 / t)])
def test_logits_that_are_data(scale):
    got = jax.jit(mj.grad(lambda t, logits: log_softmax(scale(logits, t))[0]))(1.0, np.array([1, 2, -INF]))
    agree(got, sigmoid(1.0))


def test_ordinary_products_are_not_tested():
    f = lambda w, x: jnp.tanh(w[0] * x + w[1] * jnp.exp(x)).sum() + softmax(jnp.outer(w, w) / w[2])[0, 0]
    assert "inf" not in str(jax.make_jaxpr(mj.grad(f))(POINT, WEIGHTS)).replace("-inf", "")


# name: (function, argument, slope)
NOT_CONSTANT = {
    "a pole beside a mask": (lambda p: jnp.exp((jnp.log(p) + BIAS) / (1 + p[1] ** 2))[0], [0, 0, 1], [1, 0, 0]),
    "fill value beside a mask": (
        lambda p: jnp.exp(masked(p).at[np.array([2, 7])].get(mode="fill", fill_value=1) * p[0]).sum(),
        [1, 2, 3],
        [np.e, 0, 0],
    ),
    "logarithm of a sigmoid": (lambda x: jnp.log(1 / (1 + jnp.exp(-x))), -800, 1),
    "zero times a mask": (lambda t: jnp.exp(t * BIAS)[2], 0, np.nan),
}


@pytest.mark.parametrize("name", NOT_CONSTANT)
def test_other_infinities_are_not_taken_for_constants(name):
    f, x, true = NOT_CONSTANT[name]
    for got in jax.jit(lambda x: (mj.grad(f)(x), mj.jacfwd(f)(x)))(np.array(x, float)):
        agree(np.array(got)[np.isfinite(got)], np.array(true)[np.isfinite(got)])
