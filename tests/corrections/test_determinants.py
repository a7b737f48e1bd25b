"""Determinants at every rank."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import assert_matches_differences, gradient

pytestmark = pytest.mark.usefixtures("x64")


def by_minors(a):
    minors = [np.delete(np.delete(a, i, 0), j, 1) for i, j in np.ndindex(a.shape)]
    return np.linalg.det(minors).reshape(a.shape) * (-1) ** np.indices(a.shape).sum(0)


def singular(size):
    of_each_rank = [normal(size, rank) @ normal(rank, size, seed=1) for rank in range(size + 1)]
    zero_columns = [normal(size, size) * (np.arange(size) >= count) for count in (1, 2)]
    return np.stack([*of_each_rank, *zero_columns, np.eye(size, k=1), np.ones((size, size))])


def total_det(a):
    return jnp.linalg.det(a).sum()


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_gradient_is_the_cofactors(size):
    stack = singular(size)
    assert_same(gradient(total_det, stack), np.stack(list(map(by_minors, stack))), rtol=1e-9, atol=1e-11)


def test_partial_products_do_not_overflow():
    values = np.array([1e200, 1e200, 1e-200, 1e-200])
    assert_same(gradient(total_det, np.diag(values)), np.diag(1 / values), rtol=1e-9, atol=0)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_the_logarithm_of_a_determinant_that_is_out_of_range(scale):
    a = normal(2, 2)
    assert_same(gradient(lambda a: jnp.linalg.slogdet(scale * a)[1], a), np.linalg.inv(a).T)


def test_second_order_at_every_rank():
    assert_matches_differences(mj.grad(total_det), singular(4))


def test_third_order_at_the_identity():
    def along_a_line(t):
        return jnp.linalg.det(np.eye(4) + t * np.diag([1.0, 2, 3, 4]))

    def slope(f):
        return lambda t: mj.jvp(f, (t,), (1.0,))[1]

    assert jax.jit(slope(slope(slope(along_a_line))))(0.0) == pytest.approx(6 * 50)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_batch_axes_may_be_anywhere(size):
    both = jax.vmap(jax.vmap(lambda a: (jnp.linalg.det(a), jnp.linalg.slogdet(a)), 2), 1)
    assert_matches_differences(both, complex_normal(*[size] * 4), step=1e-6)
