"""The order of a product's operands, and the fusion barriers around sums, against JAX."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mooncake_jax as mj
from tests.passes.test_lookups import assert_close, normal


@pytest.mark.parametrize("shape", [(600, 8), (8, 600)])
def test_the_gradient_of_lopsided_weights(shape):
    x, w = normal(512, shape[0]), normal(*shape) / 20
    loss = lambda w: jnp.sin(x @ w).sum()
    assert ("mooncake_transposed" if shape[0] > shape[1] else "reduce_precision") in str(mj.explain(loss, w).reverse)
    assert_close(jax.jit(mj.grad(loss))(w), jax.grad(loss)(w))


@pytest.mark.parametrize(
    "product", [lambda h, w: h @ w, lambda h, w: h @ w.T, lambda h, w: (w @ h.T).T, lambda h, w: (w.T @ h.T).T]
)
def test_large_weights_in_a_loop(product):
    w, h = normal(384, 384) / 20, normal(16, 384)
    loss = lambda w, h: lax.scan(lambda h, _: (jnp.tanh(product(h, w)), None), h, length=3)[0].sum()
    assert_close(*(jax.jit(ad.value_and_grad(loss, (0, 1)))(w, h) for ad in (mj, jax)))


def test_large_weights_in_a_loop_under_other_transforms():
    w, h = normal(384, 384) / 20, normal(2, 16, 384)
    loss = lambda h: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=2)[0].sum()
    norm = lambda ad: lambda h: jnp.square(ad.grad(loss)(h)).sum()
    want = jax.vmap(jax.grad(norm(jax)))(h)
    for outer in (mj, jax):
        assert_close(jax.jit(jax.vmap(outer.grad(norm(mj))))(h), want)
    assert_close(jax.export.export(jax.jit(mj.grad(loss)))(h[0]).call(h[0]), jax.grad(loss)(h[0]))


@pytest.mark.parametrize(("terms", "is_fenced"), [(lambda x: (x + 1) / 3, True), (jnp.square, False)])
def test_a_sum_of_much_arithmetic_is_fenced(terms, is_fenced):
    x = normal(512, 256)
    loss = lambda x: jnp.sin(terms(2 * x).sum(0) / 512).sum()
    assert ("reduce_precision" in str(mj.explain(loss, x).forward)) == is_fenced
    assert_close(jax.jit(mj.grad(loss))(x), jax.grad(loss)(x))


def test_the_cotangent_of_a_residual_stream_is_stored_once():
    def loss(w, x):
        for _ in range(3):
            x = x + jnp.sin(x @ w) @ w
        return jnp.square(x).sum()

    w, x = normal(32, 32) / 8, normal(4, 1024, 32)
    assert "mooncake_in_order" in str(mj.explain(loss, w, x, argnums=(0, 1)).reverse)
    assert_close(*(jax.jit(ad.grad(loss, (0, 1)))(w, x) for ad in (mj, jax)))
