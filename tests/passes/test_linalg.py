"""The blocked Cholesky pullback."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(("factor", "shape"), [(jnp.linalg.cholesky, (2, 67, 67)), (jsl.cholesky, (101, 101))])
def test_agrees_with_the_plain_rule(factor, shape):
    a = normal(*shape) + 30 * np.eye(shape[-1])

    def loss(a):
        return jnp.sum(factor(a) * normal(*shape, seed=1))

    assert "blocked_cholesky" in str(mj.explain(loss, a))
    fast, plain = jax.jit(lambda a: (mj.grad(loss)(a), mj.grad(loss, config=mj.Config(fast_rules=False))(a)))(a)
    assert_same(fast, plain, rtol=1e-10, atol=1e-12)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="recomputation is for CPUs")
@pytest.mark.usefixtures("without_native")
def test_a_kernel_matrix_is_computed_again_rather_than_kept():
    size = 1024

    def loss(x):
        kernel = jnp.exp(-((x[:, None] - x) ** 2))
        return jnp.sum(jnp.tanh(kernel @ x))

    text = jax.jit(mj.grad(loss)).lower(normal(size)).compile().as_text()
    assert text.count(f"f64[{size},{size}]{{1,0}} exponential(") >= 2
