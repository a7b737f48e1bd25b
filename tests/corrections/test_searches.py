"""Functions of JAX's that search for their results with a ``while`` loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.scipy.linalg import eigh_tridiagonal
from jax.scipy.optimize import minimize

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import assert_matches_differences

pytestmark = pytest.mark.usefixtures("x64")


def values(d, e, **options):
    return eigh_tridiagonal(d, e, eigvals_only=True, **options)


def test_a_selected_value_in_float32_outside_jit():
    d, e = np.float32([1, 3, 6, 2]), np.float32([0.5, -1, 0])
    v = scipy.linalg.eigh_tridiagonal(d, e)[1][:, 2]
    found = mj.grad(lambda d, e: values(d, e, select="i", select_range=(1, 2))[1], (0, 1))(d, e)
    assert_same(found, (v * v, 2 * v[:-1] * v[1:]))


def test_vectors_keep_the_signs_that_were_found():
    d, e, dd, de = normal(4), normal(3), normal(4, seed=1), normal(3, seed=1)
    solve = lambda d, e: eigh_tridiagonal(d, e, select="i", select_range=(1, 2))[1]
    vectors, found = jax.jit(lambda: mj.jvp(solve, (d, e), (dd, de)))()
    up, down = (scipy.linalg.eigh_tridiagonal(d + h * dd, e + h * de)[1][:, 1:3] for h in (1e-6, -1e-6))
    up, down = (x * np.sign((x * vectors).sum(0)) for x in (up, down))
    assert_same(found, (up - down) / 2e-6)


def test_a_complex_matrix():
    def projectors(d, e):
        found, vectors = eigh_tridiagonal(d, e)
        return found, vectors[0] * vectors[1].conj()

    assert_matches_differences(projectors, complex_normal(3), complex_normal(2))


def test_mapped_axes_of_the_same_size_as_the_matrix():
    f = jax.vmap(jax.vmap(values, (1, None)), (2, 1))
    assert_matches_differences(f, normal(3, 3, 2), normal(2, 2))


def test_second_order_of_a_matrix_made_from_eigenvalues():
    twice = lambda eigenvalues, e: eigenvalues(eigenvalues(jnp.array([1.0, 2.0]), e), e)[0]
    full = lambda d, e: jnp.linalg.eigvalsh(jnp.diag(d) + jnp.diag(e, 1) + jnp.diag(e, -1))
    e = np.array([0.7])
    assert_same(jax.jit(mj.hessian(lambda e: twice(values, e)))(e), jax.hessian(lambda e: twice(full, e))(e))


def test_repeated_values_have_a_smooth_sum_and_no_vectors():
    d, e = np.array([2.0, 2.0, 5.0]), np.zeros(2)
    losses = lambda w, v: (w**2).sum(), lambda w, v: v[1, 0] ** 2, lambda w, v: v[1, 2] ** 2
    smooth, tied, simple = jax.jit(lambda: [mj.grad(lambda e, f=f: f(*eigh_tridiagonal(d, e)))(e) for f in losses])()
    assert_same((smooth, simple), (np.zeros(2), np.zeros(2)))
    assert not np.isfinite(tied).all()


def test_lobpcg_values_move_as_rayleigh_quotients():
    a = normal(11, 11) @ normal(11, 11).T
    solve = lambda p: lobpcg_standard(lambda x: a @ x + p[:, None] * x, normal(11, 2))

    @jax.jit
    def derivatives(p):
        second = mj.jvp(mj.grad(lambda p: solve(p)[0][0]), (p,), (p + 1,))[1]
        return mj.jacrev(lambda p: solve(p)[0])(p), mj.jvp(lambda p: solve(p)[1], (p,), (p + 1,))[1], second

    first, *undefined = derivatives(np.zeros(11))
    assert_same(first, np.linalg.eigh(a)[1].T[:-3:-1] ** 2)
    assert all(np.isnan(x).all() for x in undefined)


def minimum(p, start, method="BFGS", **options):
    """At ``x = log(p)``, where the value is ``p - p * log(p)``."""
    return minimize(lambda x, p: (jnp.exp(x) - p * x).sum(), start, (p,), method=method, options=options)


@pytest.mark.parametrize("method", ["BFGS", "l-bfgs-experimental-do-not-rely-on-this"])
def test_minimize_has_the_derivative_of_the_minimum_from_any_start(method):
    p, f = jnp.array([2.0, 0.5]), lambda p, start: (lambda found: (found.x, found.fun))(minimum(p, start, method))
    for derivative in (jax.jit(mj.jacrev(f)), jax.jit(mj.jacfwd(f))):
        for start in (jnp.zeros(2), jnp.log(p)):
            assert_same(derivative(p, start), (jnp.diag(1 / p), -jnp.log(p)), 1e-4, 1e-4)


def test_minimize_to_second_order_and_under_vmap():
    p, f = jnp.array([2.0, 0.5]), lambda p: minimum(p[None], jnp.zeros(1)).x[0]
    assert_same(jax.jit(jax.vmap(mj.grad(mj.grad(f))))(p), -1 / p**2, 1e-4)
    assert_same(jax.jit(mj.grad(lambda p: jax.vmap(f)(p).sum()))(p), 1 / p, 1e-4)


def test_a_search_that_is_cut_short_has_the_derivative_of_its_steps_or_none():
    p, f = jnp.array([2.0, 0.5]), lambda p: minimum(p, jnp.zeros(2), maxiter=1).x
    assert_same(jax.jit(mj.jacfwd(f))(p), jax.jit(jax.jacfwd(f))(p))
    assert jnp.isnan(jax.jit(mj.grad(lambda p: f(p).sum()))(p)).all()


def test_minimize_as_the_solver_of_a_root():
    search = lambda p, x: minimize(lambda x: ((x - p) ** 2).sum(), x, method="BFGS").x
    root = lambda p: lax.custom_root(lambda x: x - p, jnp.ones(1), lambda _, x: search(p, x), lambda _, t: t)[0]
    assert jax.jit(mj.grad(root))(1.0) == 1


def test_minimize_along_a_valley_of_minima():
    f = lambda a: minimize(lambda x: (x[0] - x[1] - a) ** 2, jnp.zeros(2), method="BFGS").x
    assert_same(jax.jit(mj.jacrev(f))(1.0), jnp.array([0.5, -0.5]))
