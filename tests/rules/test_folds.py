"""Ties, ragged products, sampling and narrow floats: what the generic checks on records cannot reach."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
import scipy.special
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal

STRICT = mj.Config(strict=True)


def test_ties_are_shared_as_in_jax():
    x, weights = np.float32([1, 1, 0, 1, 2, 2]), np.arange(1, 7, dtype=np.float32)

    def f(x):
        return jnp.stack([lax.cummax(x), lax.cummin(x, reverse=True), jnp.sort(x), lax.top_k(x, 6)[0]]) @ weights

    assert_same(*jax.jit(lambda x: (mj.jacrev(f, config=STRICT)(x), jax.jacrev(f)(x)))(x))


# (dimension numbers, ragged axis, axes of groups, group sizes, the operands' shapes)
RAGGED = {
    "rows": ((([1], [1]), ([], [])), 0, [0], [2, 0, 2], (5, 2), (3, 2, 4)),
    "rows in any layout": ((([3, 0], [0, 3]), ([1], [2])), 2, [1], [[1, 2], [3, 1]], (3, 2, 4, 2), (2, 2, 2, 3, 3)),
    "terms": ((([2, 0], [1, 2]), ([], [])), 0, [], [[1, 2], [3, 1]], (4, 3, 2), (3, 2, 4)),
    "batch": ((([2], [1]), ([0], [0])), 0, [], [1, 2], (3, 2, 4), (3, 4, 2)),
}


@pytest.mark.parametrize("name", RAGGED)
def test_the_pullback_of_a_ragged_product_is_its_transpose(name, x64):
    dimensions, axis, groups, sizes, *shapes = RAGGED[name]
    numbers = lax.RaggedDotDimensionNumbers(dimensions, [axis], groups)
    x, w, dx, dw = (normal(*shape, seed=seed) for seed in range(2) for shape in shapes)

    def f(x, w):
        return lax.ragged_dot_general(x, w, np.array(sizes, np.int32), numbers)

    @jax.jit
    def both_sides():
        y, pullback = mj.vjp(f, x, w, config=STRICT)
        by_x, by_w = pullback(y)
        return [jnp.vdot(by_x, dx), jnp.vdot(by_w, dw)], [jnp.vdot(y, f(dx, w)), jnp.vdot(y, f(x, dw))]

    assert_same(*both_sides(), rtol=1e-12, atol=0)


def test_a_gamma_sample_moves_with_its_quantile(x64):
    shapes, step = np.array([0.0001, 0.002, 0.3, 1.0, 4.0, 50.0]), 1e-6
    draw = lambda a: jax.random.loggamma(jax.random.key(3), a)
    log_samples, slopes = jax.jit(lambda a: mj.jvp(draw, (a,), (jnp.ones_like(a),), config=STRICT))(shapes)

    # Where the sample underflows, its distribution function is x**a / gamma(a + 1).
    is_tiny = log_samples < -50
    levels = scipy.special.gammainc(shapes, np.exp(np.maximum(log_samples, -50)))
    up, down = (np.log(scipy.special.gammaincinv(shapes * (1 + sign * step), levels)) for sign in (1, -1))
    true = np.where(
        is_tiny, (scipy.special.digamma(shapes + 1) - log_samples) / shapes, (up - down) / (2 * step * shapes)
    )
    assert log_samples.min() < -750
    np.testing.assert_allclose(slopes, true, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_floats_keep_their_dtype_and_nearly_their_digits(dtype):
    names = [
        "sqrt",
        "rsqrt",
        "cbrt",
        "exp2",
        "log1p",
        "logistic",
        "tanh",
        "tan",
        "asin",
        "atan",
        "asinh",
        "atanh",
        "erf",
        "digamma",
        "bessel_i1e",
        "cumprod",
    ]
    functions = [getattr(lax, name) for name in names]
    functions += [lambda x, f=f: f(x, 1 + x) for f in (lax.pow, lax.atan2, jnp.hypot, jnp.logaddexp, special.xlogy)]
    functions += [lambda x: jnp.linalg.norm(x[:, None], axis=1)]
    x = np.array([0.125, 0.75])

    def slopes(engine, x):
        return [engine.vjp(f, x)[1](jnp.ones_like(x))[0] for f in functions]

    ours, true = jax.jit(lambda: (slopes(mj, jnp.array(x, dtype)), slopes(jax, jnp.float32(x))))()
    assert_same(ours, [np.asarray(slope).astype(dtype) for slope in true], rtol=4 * float(jnp.finfo(dtype).eps))
