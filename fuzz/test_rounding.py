"""Programs on which JAX is accurate, and a rewrite of ours could go wrong once XLA has optimised it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj

from .referee import MULTIPLE, distance


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def assert_as_accurate_as_jax(loss, *args, rule=None, floor=1e-5):
    argnums = tuple(range(len(args)))
    if rule is not None:
        report = mj.explain(loss, *args, argnums=argnums)
        assert rule in {*(row.rule for row in report.rows), *report.rewrites}
    with jax.enable_x64():
        truth = jax.device_get(jax.jit(jax.value_and_grad(loss, argnums))(*(np.float64(x) for x in args)))
    ours, theirs = (distance(jax.jit(engine.value_and_grad(loss, argnums))(*args), truth) for engine in (mj, jax))
    assert theirs < 0.1
    assert ours <= max(floor, MULTIPLE * theirs)


def peak(y):
    return lax.stop_gradient(y.max(-1, keepdims=True))


TIES = {
    "at least the maximum": lambda y: jnp.where(y >= peak(y), y * y, 0),
    "shifted to zero": lambda y: jnp.where(y - peak(y) == 0, y * y, 0),
    "the largest three": lambda y: y * y * (y >= lax.top_k(y, 3)[0][..., -1:]),
    "a floor": lambda y: y * y * (1 + jnp.floor(jnp.tanh(y - peak(y)))),
    "a kink": lambda y: jax.nn.relu(y - peak(y)) + jnp.maximum(y - peak(y), 0),
    "a steep step": lambda y: jnp.tanh((y - peak(y)) * 1e7) / 1e7,
    "a cold softmax": lambda y: y * (terms := jnp.exp((y - peak(y)) * 1e7)) / terms.sum(-1, keepdims=True),
}


@pytest.mark.parametrize("name", TIES)
def test_a_tie_in_a_scan(name):
    def loss(a, b, xs):
        def step(h, x):
            y = x * a + h * b
            return jnp.tanh(y) / 2, TIES[name](y).sum()

        return lax.scan(step, xs[0], xs)[1].sum()

    assert_as_accurate_as_jax(loss, *normal(128, 128, (4, 16, 128)))


@pytest.mark.parametrize("name", ["shifted to zero", "a kink"])
def test_a_tie_in_a_large_layer(name):
    def loss(x, w, a, b, v):
        z = x @ w / 8
        return jnp.cos(TIES[name](z * a + jnp.tanh(z) * b) @ v / 64 + 1).sum()

    assert_as_accurate_as_jax(loss, *normal((2048, 64), (64, 1024), 1024, 1024, (1024, 8)))


COLD = 1.2345e6
LABELS = np.arange(64, dtype=np.int32)[:, None]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jax.nn.logsumexp(x * COLD, -1).sum() / COLD,
        lambda x: jax.checkpoint(lambda z: jax.nn.logsumexp(z, -1))(x * COLD).sum() / COLD,
        lambda x: jax.nn.logsumexp(-0.5 * ((x + 100) / 0.03) ** 2 * 1.1, -1).mean(),
        lambda x: jnp.take_along_axis(jax.nn.log_softmax(x * COLD), LABELS, -1).sum() / COLD,
        lambda x: lax.map(lambda row: jax.nn.logsumexp(row * COLD), x).sum() / COLD,
    ],
)
def test_a_cold_logsumexp(loss):
    assert_as_accurate_as_jax(loss, *normal((64, 128)))


def test_a_cold_logsumexp_of_a_product_keeps_its_fast_rule():
    loss = lambda x, w, b: jax.nn.logsumexp((x * COLD) @ w + b, -1).sum() / COLD
    assert_as_accurate_as_jax(loss, *normal((64, 8), (8, 128), 128), rule="partition_function")


def test_a_cold_logsumexp_of_the_callers_arithmetic():
    (x,) = normal((64, 128))
    gradient = jax.jit(lambda x: mj.grad(lambda z: jax.nn.logsumexp(z, -1).sum())(x * COLD))(x)
    np.testing.assert_allclose(gradient, x == x.max(-1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(("scale", "biased"), [(30.0, False), (1e3, True), (1e5, False)])
def test_cold_attention(scale, biased):
    def loss(q, k, v, bias):
        scores = jnp.einsum("hqd,hkd->hqk", q * scale, k * scale) * 0.3
        scores = scores + bias * scale if biased else jnp.where(np.tri(256, dtype=bool), scores, -np.inf)
        return jnp.sin(jax.nn.softmax(scores) @ v).sum()

    assert_as_accurate_as_jax(loss, *normal(*[(4, 256, 24)] * 3, 256), rule="tiled_attention")


@pytest.mark.parametrize(("shape", "window", "groups"), [((4, 16, 16), (3, 3), 1), ((4, 12, 30), (1, 5), 2)])
def test_a_relu_on_a_blank_background(shape, window, groups):
    def loss(x, w, bias):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups) + bias).sum()

    x, w = normal((*shape, 128 * groups), (*window, 128, 128 * groups))
    x[:, 3:10, 2:11, :128] = 0
    args = x, w, np.zeros(128 * groups, "float32")
    assert "output by winograd" in str(mj.explain(loss, *args, argnums=1))
    assert_as_accurate_as_jax(loss, *args, floor=1e-4)


def test_an_element_that_is_compared_with_its_array():
    def loss(x, a, b):
        y = x * a + jnp.tanh(x) * b
        tops = [lax.dynamic_index_in_dim(y, index) for index in jnp.argsort(y)[:8]]
        return sum(jnp.where(y == top, y * y, 0).sum() for top in tops)

    assert_as_accurate_as_jax(loss, *normal(200, 200, 200))


def test_float16_division_by_a_root():
    x, s = normal((64, 130), (64, 1))
    loss = lambda x, s: (x / jnp.sqrt(s)).astype("float32").sum()
    assert_as_accurate_as_jax(loss, np.float16(x + 600), np.float16(s + 4e4))


def test_float16_division_by_two_roots():
    root = lambda x, axis: jnp.sqrt(lax.stop_gradient(abs(x).mean(axis)))
    loss = lambda x: 1e-3 * (x / root(x, 0) / root(x, None)).astype("float32").sum()
    assert_as_accurate_as_jax(loss, np.float16(normal((64, 130))[0] * 1e-5))


def test_float16_attention_with_a_large_learnt_scale():
    def loss(q, k, v, scale):
        scores = jnp.einsum("hqd,hkd->hqk", q, k) * scale
        return (jax.nn.softmax(jnp.where(np.tri(256, dtype=bool), scores, -np.inf)) @ v).astype("float32").sum() / 64

    q, k, v = normal(*[(4, 256, 4)] * 3)
    args = map(np.float16, (q * 100, k / 1e5, v, np.array(1e3)))
    assert_as_accurate_as_jax(loss, *args)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int8"])
def test_an_index_that_wraps_round(dtype):
    def loss(x):
        index = (x[0] > 99).astype(dtype) - 1
        return lax.dynamic_index_in_dim(x * x, index, keepdims=False, allow_negative_indices=False)

    assert_as_accurate_as_jax(loss, *normal(200))


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 3), (3, 0)])
def test_an_empty_feed_forward_block(inputs, outputs):
    loss = lambda x, up, down: (jnp.tanh(x @ up) @ down).sum()
    assert_as_accurate_as_jax(loss, *normal((6144, inputs), (inputs, 256), (256, outputs)))
