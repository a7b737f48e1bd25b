"""Implicit differentiation of solves and roots."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import assert_matches_differences, gradient, with_spectrum

pytestmark = pytest.mark.usefixtures("x64")

POSITIVE = with_spectrum([1, 2, 3])


def test_an_iterative_solver_on_a_tangent_uses_its_transpose_solve():
    @jax.custom_jvp
    def solve(b):
        return cg(POSITIVE, b, tol=1e-12)[0]

    solve.defjvp(lambda primals, tangents: (solve(*primals), cg(POSITIVE, *tangents, tol=1e-12)[0]))
    assert_same(gradient(lambda b: solve(b).sum(), normal(3)), np.linalg.solve(POSITIVE, np.ones(3)))


@pytest.mark.parametrize("lower", [False, True])
def test_a_positive_solve_reads_one_triangle_of_a_hermitian_matrix(lower):
    solve = jax.vmap(lambda a, b: jsl.solve(a, b, assume_a="pos", lower=lower), (1, None))
    a = complex_normal(3, 2, 3) + 9 * np.eye(3)[:, None]
    assert_matches_differences(solve, a, complex_normal(3, 2))


def test_without_a_transpose_solve_only_forward_mode_works():
    def solve(a):
        return lax.custom_linear_solve(lambda x: a * x, 1.0, lambda matvec, b: b / matvec(1.0))

    assert mj.jvp(solve, (2.0,), (1.0,))[1] == -0.25
    with pytest.raises(TypeError, match="transpose_solve"):
        mj.grad(solve)(2.0)


def test_a_missing_right_hand_side_does_not_touch_the_gradient():
    b = np.stack([normal(3), np.full(3, np.nan)], 1)

    def loss(a, b):
        return jnp.linalg.solve(a, b)[:, 0].sum() + jsl.solve_triangular(a, b)[:, 0].sum()

    assert_same(gradient(loss, POSITIVE, b), jax.jit(jax.grad(loss))(POSITIVE, b[:, :1]))


def test_a_root_to_second_order():
    def root(a):
        def solve(f, x):
            return lax.fori_loop(0, 60, lambda _, x: x - f(x), x), 60.0

        def tangent_solve(g, y):
            return cg(g, y, tol=1e-12)[0]

        x, _ = lax.custom_root(lambda x: x - 0.3 * jnp.tanh(x + a), jnp.zeros(2), solve, tangent_solve, has_aux=True)
        return jnp.prod(x)

    assert_matches_differences(mj.value_and_grad(root, config=mj.Config(strict=True)), normal(2))
