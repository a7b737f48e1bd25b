"""mj.differentiable passes on what a function changes in the Flax objects that it is given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mooncake_jax as mj
from tests.helpers import assert_same

X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


def model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))


def loss(network, x):
    return jnp.sin(network(x)).mean()


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_statistics_and_random_streams_advance_as_without_it(wrap):
    def two_steps(f):
        network, gradient = model(), wrap(nnx.grad(f))
        return gradient(network, X), gradient(network, X), nnx.state(network, nnx.Any(nnx.BatchStat, nnx.RngCount))

    assert_same(two_steps(mj.differentiable(loss)), two_steps(loss), atol=1e-5)


def test_a_module_that_does_not_change_may_come_from_outside_the_transform():
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    assert_same(jax.grad(lambda x: mj.differentiable(layer)(x).sum())(X), jax.grad(lambda x: layer(x).sum())(X))
