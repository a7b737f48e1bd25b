import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")
WEIGHTS = normal(2, 5), normal(5, 5) / 2, normal(5)


def residuals(ad, order, activation, w):
    u = lambda x, t: activation(activation(jnp.stack([x, t]) @ w[0]) @ w[1]) @ w[2]
    for _ in range(order):
        u = ad.grad(u)
    return jax.vmap(u)(normal(7), normal(7, seed=1))


@pytest.mark.parametrize("activation", [jnp.tanh, jnp.sin, jax.nn.silu, jax.nn.softplus, jax.nn.elu])
def test_training_on_a_third_derivative(activation):
    gradient = lambda ad: jax.jit(ad.value_and_grad(lambda w: (residuals(ad, 3, activation, w) ** 2).sum()))(WEIGHTS)
    assert_same(gradient(mj), gradient(jax), 1e-10, 1e-12)


def test_each_order_adds_one_product_to_a_layer():
    jaxpr = jax.make_jaxpr(lambda w: residuals(mj, 6, jnp.tanh, w))(WEIGHTS)
    assert sum(eqn.primitive.name == "dot_general" for eqn in equations(jaxpr)) <= 2 + 7 + 2


def test_aux_and_an_infinite_slope_beside_the_number():
    f = lambda x: (jnp.sqrt(jnp.stack([x, 0.0])) @ np.array([4.0, 1.0]), 2 * x)
    assert jax.jit(mj.value_and_grad(f, has_aux=True))(4.0) == ((8, 8), 1)
    g = lambda x: (jnp.stack([x, 0.0]) ** 2 @ np.array([4.0, 1.0]), 2 * x)
    assert jax.jit(mj.value_and_grad(g, has_aux=True))(4.0) == ((64, 8), 32)


def test_an_integer_and_a_tangent_that_would_overflow():
    assert (
        jax.jit(mj.grad(lambda k: jnp.tanh(WEIGHTS[2] * k) @ WEIGHTS[2], allow_int=True))(3).dtype == jax.dtypes.float0
    )
    f = lambda t: jnp.log(jnp.exp(np.float32([100, 1]) * t) @ np.float32([1, 1]))
    assert jax.jit(mj.grad(f))(np.float32(0.87)) == pytest.approx(100)
