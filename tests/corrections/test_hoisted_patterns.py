"""Moving invariant ops out of a loop must not hide a group of ops that is recognised for the sake of its derivative."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj

SOLVES = {
    "least squares at a tie": lambda a, b: jnp.linalg.lstsq(a, b)[0],
    "one triangle": lambda a, b: jsl.solve(a, b, assume_a="pos"),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve_with_an_invariant_matrix(name, x64):
    start = np.array([1.0, -2.0, 3.0])
    f = jax.jit(lambda a: lax.scan(lambda b, _: (SOLVES[name](a, b), None), start, length=2)[0].sum())
    a, steps = 2 * np.eye(3), 1e-6 * np.eye(9).reshape(9, 3, 3)
    differences = np.array([(f(a + step) - f(a - step)) / 2e-6 for step in steps]).reshape(3, 3)
    np.testing.assert_allclose(jax.jit(mj.grad(f))(a), differences, atol=1e-7)
