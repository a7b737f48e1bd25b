"""Window reductions, plain and fast, against a loop over the windows in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax.numerics.windows import Window
from tests.helpers import assert_same
from tests.passes.layers import PLAIN, assert_no_more_collectives, cuda_module, rules

REDUCERS = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}
CONFIGS = (PLAIN, mj.Config())


def pool(kind, window):
    geometry = (window.size, window.stride, window.padding, window.base_dilation, window.dilation)
    return lambda x: lax.reduce_window(x, *REDUCERS[kind], *geometry)


def simple(shape, size, stride, padding=None):
    ones = (1,) * len(shape)
    return Window(shape, size, stride, padding or ((0, 0),) * len(shape), ones, ones)


def random_window(rng):
    """One to three pooled axes, anywhere among the others."""
    pooled = rng.permutation([True] * rng.integers(1, 4) + [False] * rng.integers(0, 3))
    draw = lambda low, high, neutral: tuple(int(rng.integers(low, high)) if p else neutral for p in pooled)
    dilated, spaced, cropped = rng.random(3) < (0.4, 0.2, 0.2)
    padding = tuple(zip(draw(-1 if cropped else 0, 3, 0), draw(0, 3, 0)))
    return Window(draw(6, 9, 2), draw(1, 5, 1), draw(1, 4, 1), padding, draw(1, 2 + dilated, 1), draw(1, 2 + spaced, 1))


def jacobian(kind, window, x):
    """The 0/1 matrix from the input to the output, with ties going to the first element."""
    places = np.full([(n - 1) * b + 1 for n, b in zip(x.shape, window.base_dilation)], -1)
    places[tuple(slice(None, None, b) for b in window.base_dilation)] = np.arange(x.size).reshape(x.shape)
    places = np.pad(places, np.maximum(window.padding, 0), constant_values=-1)
    places = places[tuple(slice(max(-low, 0), None) for low, _ in window.padding)]
    out_shape = jax.eval_shape(pool(kind, window), x).shape
    matrix = np.zeros((*out_shape, x.size), np.float32)
    for index in np.ndindex(out_shape):
        axes = zip(index, window.stride, window.size, window.dilation)
        under = places[tuple(slice(i * step, i * step + (k - 1) * d + 1, d) for i, step, k, d in axes)]
        under = under[under >= 0]
        if kind != "sum" and under.size:
            under = under[getattr(np, f"arg{kind}")(x.ravel()[under])]
        matrix[index][under] = 1
    return matrix


def derivatives(function, x, dx, dy, config):
    y, pullback = mj.vjp(function, x, config=config)
    return y, pullback(dy)[0], mj.jvp(function, (x,), (dx,), config=config)[1]


@pytest.mark.parametrize("seed", range(15))
def test_random_geometry_with_ties(seed):
    rng = np.random.default_rng(seed)
    kind, window = list(REDUCERS)[seed % 3], random_window(rng)
    x, dx = rng.integers(0, 4, (2, *window.shape)).astype(np.float32)
    function, matrix = pool(kind, window), jacobian(kind, window, x)
    dy = rng.integers(1, 9, matrix.shape[:-1]).astype(np.float32)
    y, found = jax.jit(lambda x: (function(x), [derivatives(function, x, dx, dy, config) for config in CONFIGS]))(x)
    assert bool(rules(function, x) & {"saved_winners", "summed_slices"}) == (y.size > 0)
    for each in found:
        assert_same(each, (y, np.tensordot(dy, matrix, dy.ndim).reshape(x.shape), matrix @ dx.ravel()))


def test_the_fast_rules_are_chosen_unless_the_window_is_long():
    x = np.zeros((2, 40), np.float32)
    assert "saved_winners" in rules(pool("max", simple(x.shape, (1, 3), (1, 2))), x)
    assert "summed_slices" in rules(pool("sum", simple(x.shape, (1, 3), (1, 2))), x)
    assert "saved_winners" not in rules(pool("max", simple(x.shape, (1, 40), (1, 1))), x)


def test_the_mean_of_long_windows_is_spread_without_a_window_op():
    x = np.zeros(100, np.float32)
    function = pool("sum", simple(x.shape, (40,), (30,)))
    assert "summed_slices" in rules(function, x)
    got = jax.jit(mj.grad(lambda x: function(x) @ np.float32([1, 2, 4])))(x)
    np.testing.assert_array_equal(got, np.repeat([1, 3, 2, 6, 4], [30, 10, 20, 10, 30]))


def test_padding_never_wins_and_nan_propagates():
    x = np.array([-np.inf, -np.inf, 1, np.nan, 5, np.nan], np.float32)
    y, pullback = mj.vjp(pool("max", simple((6,), (3,), (2,), ((1, 0),))), x)
    np.testing.assert_array_equal(y, [-np.inf, np.nan, np.nan])
    np.testing.assert_array_equal(pullback(np.array([1, 2, 4], np.float32))[0], [1, 0, 0, 6, 0, 0])


@pytest.mark.parametrize("config", CONFIGS)
def test_discarded_elements_do_not_touch_the_gradient(config):
    x = np.array([0, 4, 0, 1, 0], np.float32)

    def gradients(x):
        through = lambda f: mj.grad(lambda x: f(jnp.sqrt(x)).sum(), config=config)(x)
        pairs, skipping = simple((5,), (2,), (2,)), simple((5,), (1,), (2,), ((1, 0),))
        first_only = lambda root: jnp.where(np.array([True, False]), pool("sum", pairs)(root), 0)
        return through(pool("max", pairs)), through(pool("sum", skipping)), through(first_only)

    out_maxed, stepped_over, masked = jax.jit(gradients)(x)
    np.testing.assert_array_equal(out_maxed, [0, 0.25, 0, 0.5, 0])
    np.testing.assert_array_equal(stepped_over, [0, 0.25, 0, 0.5, 0])
    np.testing.assert_array_equal(masked, [np.inf, 0.25, 0, 0, 0])


def test_a_float_with_no_infinity():
    dtype = jnp.float8_e4m3fn
    function = lambda x: lax.reduce_window(x, jnp.finfo(dtype).min, lax.max, (2,), (2,), "VALID")
    y, pullback = mj.vjp(function, np.array([1, 2, 4, 3], dtype))
    assert_same((y, *pullback(y)), (np.array([2, 4], dtype), np.array([0, 2, 4, 0], dtype)))


@pytest.mark.parametrize(("kind", "config"), [(kind, config) for kind in ("max", "sum") for config in CONFIGS])
def test_a_window_that_does_not_fit_gives_a_zero_gradient(kind, config):
    x = np.ones((2, 3), np.float32)
    got = mj.grad(lambda x: pool(kind, simple(x.shape, (1, 5), (1, 1)))(x).sum(), config=config)(x)
    np.testing.assert_array_equal(got, np.zeros_like(x))


def test_any_reducer_with_both_dilations_and_a_start_that_is_not_neutral():
    def log_sum(x, start):
        return lax.reduce_window(x, start, jnp.logaddexp, (2, 3), (1, 2), ((1, 0), (2, 1)), (2, 1), (1, 2))

    mj.testing.check_rule(log_sum, np.random.default_rng(0).standard_normal((3, 6)), 0.3, quick=True, order=1)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_needs_no_more_collectives(kind):
    x = np.random.default_rng(0).standard_normal((4, 6, 4)).astype(np.float32)
    window = simple(x.shape, (1, 3, 2), (1, 2, 2), ((0, 0), (1, 1), (0, 0)))
    assert_no_more_collectives(lambda x: pool("max", window)(x) * pool("sum", window)(x), x, kind=kind)


def test_a_gpu_gets_the_stock_ops():
    x = np.zeros((2, 6, 3), np.float32)
    module = cuda_module(pool("max", simple(x.shape, (1, 2, 1), (1, 2, 1))), x)
    assert "select_and_scatter" in module
    assert "remainder" not in module
