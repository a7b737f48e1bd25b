import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.passes.layers import (
    PLAIN,
    assert_no_more_collectives,
    choices,
    cuda_module,
    fast_and_plain,
    gradient,
    rules,
    weighted,
)

FUSED = {"normalisation", "centred_sum_of_squares"}


@pytest.fixture(autouse=True)
def at_any_size(tuned):
    tuned(SUM_LEAST_SIZE=2)


def moments(x, axes):
    return x.mean(axes, keepdims=True), x.var(axes, keepdims=True)


def in_order(x, gain, bias, axes):
    mean, var = moments(x, axes)
    return (x - mean) * lax.rsqrt(var + 0.1) * gain + bias


def as_flax(x, gain, bias, axes):
    mean = x.mean(axes)
    var = jnp.maximum(0, jnp.square(x).mean(axes) - jnp.square(mean))
    mean, var = jnp.expand_dims(mean, axes), jnp.expand_dims(var, axes)
    return (x - mean) * (lax.rsqrt(var + 0.1) * gain) + bias, mean, var


def as_equinox(x, gain, bias, axes):
    mean = x.mean(axes, keepdims=True)
    var = ((x - mean) * (x - mean)).mean(axes, keepdims=True)
    return bias + gain * ((x - mean) / jnp.sqrt(var + 0.1))


def as_keras(x, gain, bias, axes):
    mean, var = moments(x, axes)
    scale = lax.rsqrt(var + 0.1) * gain
    return x * scale + (bias - mean * scale)


def as_haiku_rms(x, gain, bias, axes):
    mean_square = jnp.broadcast_to(jnp.square(x).mean(axes, keepdims=True), x.shape)
    return x * jnp.broadcast_to(gain, x.shape) * lax.rsqrt(mean_square + 0.1) + bias


def by_hand(x, gain, bias, axes):
    """The deviation is shared, and the variance is about a centre that is not the mean."""
    deviation = x - 0.5 * x.mean(axes, keepdims=True)
    return jax.nn.relu(deviation / (jnp.sqrt((deviation**2).sum(axes, keepdims=True)) + 0.1) * gain + bias)


# The shape, the normalised axes, and the axes of the gain and the bias.
LAYOUTS = {
    "batch": ((3, 5, 4, 17), (0, 1, 2), (3,)),
    "batch, channels first": ((3, 4, 5, 2), (0, 2, 3), (1,)),
    "batch, few channels": ((9, 7, 3), (0, 1), (2,)),
    "layer": ((2, 3, 7), (2,), (2,)),
    "layer, batch of one": ((1, 3, 4, 5), (2, 3), (2, 3)),
    "instance": ((2, 9, 3), (1,), (2,)),
    "group": ((2, 9, 6, 3), (1, 3), (2, 3)),
}


def arguments(layout, dtype=np.float64):
    shape, axes, own = LAYOUTS[layout]
    rng = np.random.default_rng(shape)
    small = [n if axis in own else 1 for axis, n in enumerate(shape)]
    return axes, [(1 + rng.standard_normal(each)).astype(dtype) for each in (shape, small, small)]


@pytest.mark.parametrize(
    ("spelling", "layout"),
    [
        *zip([in_order, as_equinox, as_keras, as_flax, as_haiku_rms, by_hand, in_order], LAYOUTS, strict=True),
        *[(as_flax, "batch"), (by_hand, "layer"), (as_equinox, "layer"), (as_keras, "group"), (as_flax, "group")],
    ],
)
def test_agrees_with_the_plain_rules(spelling, layout, x64):
    axes, args = arguments(layout)
    function = lambda *args: spelling(*args, axes)
    assert "normalisation" in rules(function, *args)
    assert_same(*fast_and_plain(function, *args), rtol=1e-9, atol=1e-9)


def test_the_sums_of_squares_and_short_rows_are_recognised():
    axes, args = arguments("group", np.float32)
    for spelling in (in_order, as_equinox, by_hand):
        assert {"centred_sum_of_squares", "sum_of_short_rows"} <= rules(lambda *a, f=spelling: f(*a, axes), *args)


NEAR_MISSES = {
    "no root": lambda x, y: (x - x.mean(0)) * x.mean(0) + 1,
    "a scale of full size": lambda x, y: (x - x.mean(0)) * lax.rsqrt(y * y + 1),
    "dividing by the array": lambda x, y: jnp.sqrt(jnp.exp(y).sum(0)) / x,
    "two arrays of full size": lambda x, y: x * y * lax.rsqrt(jnp.exp(y).sum(0)),
    "a covariance": lambda x, y: ((x - x.mean(0)) * (y - x.mean(0))).sum(0),
    "two centres": lambda x, y: ((x - x.mean(0)) * (x - y.mean(0))).sum(0),
    "a cube": lambda x, y: ((x - y.mean(0)) ** 3).sum(0),
    "a centre that varies along the sum": lambda x, y: ((x - y.mean(0)) ** 2).sum(1),
    "a transposed centre": lambda x, y: ((x - y.mean(0, keepdims=True).T) ** 2).sum(0),
    "complex numbers": lambda x, y: ((x + 1j * y) * lax.rsqrt((x + 1j).sum(0))).real,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert not FUSED & rules(NEAR_MISSES[name], *np.ones((2, 9, 9), np.float32))


def test_operands_that_only_look_aligned(x64):
    def function(x, y):
        scale = lax.rsqrt(y.var(0) + 1)
        shared = (x - y.mean(1)[:, None]) * scale
        return (x - y.mean(1)) * scale[:, None] + scale, (y.mean(0) - x) * scale, shared + 1, shared * 2 + y

    assert_same(*fast_and_plain(function, *np.random.default_rng(0).standard_normal((2, 9, 9))), rtol=1e-9)


def test_float32_is_accurate_far_from_zero():
    axes, (x, gain, bias) = arguments("batch", np.float32)
    loss = weighted(lambda *args: in_order(*args, axes))
    got = jax.jit(lambda *args: gradient(loss, args)[1])(x + 100, gain, bias)
    with jax.enable_x64():
        want = jax.jit(lambda *args: gradient(loss, args, jax)[1])(*(np.float64(a) for a in (x + 100, gain, bias)))
    for a, b in zip(got, want):
        assert np.linalg.norm(np.asarray(a) - np.asarray(b)) < 1e-4 * np.linalg.norm(b)


def test_a_learnt_centre_is_accurate_far_from_zero():
    x, centre = np.float32(1e4 + np.random.default_rng(0).standard_normal(10_000)), np.float32(1e4)
    function = lambda centre: ((x - centre) ** 2).sum()
    assert "centred_sum_of_squares" in rules(function, centre)
    np.testing.assert_allclose(jax.jit(mj.grad(function))(centre), -2 * (np.float64(x) - 1e4).sum(), rtol=1e-5)


@pytest.mark.parametrize("layout", ["layer", "instance"])
def test_a_discarded_example_of_nan_does_not_touch_the_gradient(layout):
    axes, (x, gain, bias) = arguments(layout, np.float32)
    x[1] = np.nan
    whole_rows = np.array([True, False])[:, None, None]
    discards = [
        lambda y: jnp.where(whole_rows, y, 0),
        lambda y: jnp.where(jnp.isnan(y), 0, jax.nn.relu(y)),
        lambda y: jnp.where(whole_rows, y @ np.ones((y.shape[2], 2), np.float32), 0),
    ]
    fast, plain = fast_and_plain(lambda *args: [discard(in_order(*args, axes)) for discard in discards], x, gain, bias)
    assert_same(fast, plain, atol=1e-4)
    assert not fast[1][0][1].any()


def test_a_nan_that_is_not_discarded_reaches_the_gradient():
    axes, (x, gain, bias) = arguments("batch", np.float32)
    x[0, 0, 0, 0] = np.nan
    dx = jax.jit(mj.grad(lambda x: jax.nn.relu(in_order(x, gain, bias, axes)).sum()))(x)
    assert np.isnan(dx[..., 0]).all()
    assert np.isfinite(dx[..., 1:]).all()


@pytest.mark.parametrize("config", [PLAIN, mj.Config()])
def test_standardising_a_constant(config):
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    loss = lambda x: (weights * ((x - x.mean(0)) / (x.std(0) + 0.5))).sum()
    assert_same(jax.jit(mj.grad(loss, config=config))(np.ones_like(weights)), 2 * (weights - weights.mean(0)))


def test_a_norm_that_is_broadcast_before_its_root_has_a_slope_at_zero():
    loss = lambda x: (x * jnp.sqrt(jnp.broadcast_to((x * x).sum(-1, keepdims=True), x.shape))).sum()
    assert_same(jax.jit(mj.grad(loss))(np.float32([[0, 0], [3, 4]])), np.float32([[0, 0], [9.2, 10.6]]))


@pytest.mark.parametrize(("layout", "kind"), [("batch", "Auto"), ("group", "Auto"), ("layer", "Explicit")])
def test_a_sharded_batch_needs_no_more_collectives(layout, kind):
    axes, (x, gain, bias) = arguments(layout, np.float32)
    function = lambda *args: jax.nn.relu(in_order(*args, axes))
    assert_no_more_collectives(function, np.concatenate([x, 2 * x]), gain, bias, kind=kind)


def test_inside_shard_map():
    axes, (x, gain, bias) = arguments("layer", np.float32)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = {"in_specs": (jax.P("batch"), jax.P(), jax.P()), "out_specs": jax.P("batch")}
    function = jax.shard_map(lambda *args: in_order(*args, axes), mesh=mesh, **specs)
    assert "normalisation" in {choice.rule for choice in choices(function, x, gain, bias)}
    assert_same(*fast_and_plain(function, x, gain, bias), atol=1e-5)


def test_a_gpu_gets_no_barriers():
    axes, args = arguments("batch", np.float32)
    module = cuda_module(lambda *args: in_order(*args, axes), *args)
    assert "optimization_barrier" not in module
    assert "reduce_precision" not in module
