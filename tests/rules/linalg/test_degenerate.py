"""Factorisations of which only a part has a derivative."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import ROTATION, UNITARY, assert_matches_differences, gradient, with_spectrum

pytestmark = pytest.mark.usefixtures("x64")

TIED = np.stack([np.diag([1.0, 1.0, 4.0]), with_spectrum([2, 2, 5])])


def stationary(a):
    values, vectors = jnp.linalg.eig(a)
    leading = vectors[:, jnp.argmax(values.real)]
    return (leading / leading.sum()).real


def rank_one(a):
    u, values, vh = jnp.linalg.svd(a)
    return values[0] * jnp.outer(u[:, 0], vh[0])


def leading_qr(a):
    q, r = jnp.linalg.qr(a)
    return q[:, 0] ** 2, r[0] ** 2


WELL_DEFINED = {
    "eigenvector beside a tie": (lambda a: jnp.linalg.eigh(a)[1][..., -1] ** 2, TIED),
    "large eigenvalues": (lambda a: jnp.linalg.eigh(1e18 * a)[1] ** 2, np.diag([1.0, 3.0])),
    "Hessian of an eigenvalue beside a tie": (mj.grad(lambda a: jnp.linalg.eigvalsh(a)[:, -1].sum()), TIED),
    "rank one of rank one": (rank_one, np.eye(4, 3) * [2, 0, 0]),
    "values of a full svd": (lambda a: jnp.linalg.svd(a)[1], normal(4, 2)),
    "null vector beside a tie": (lambda a: jnp.linalg.svd(1e170 * a)[2][-1] ** 2, ROTATION[:2]),
    "stationary distribution beside a tie": (stationary, 0.4 * np.eye(3) + 0.2),
    "qr before a zero column": (leading_qr, normal(4, 3) * [1, 0, 0]),
    "first column of r before a zero column": (lambda a: jnp.linalg.qr(a)[1][:, 0] ** 2, normal(4, 3) * [1, 0, 0]),
    "null space where qr skips a reflector": (lambda a: jnp.linalg.qr(a, "complete")[0][:, 2] ** 2, np.eye(3, 2)),
    "lu with a zero last pivot": (lambda a: lax.linalg.lu(a)[0], np.array([[1.0, 2.0], [2.0, 4.0]])),
}


@pytest.mark.parametrize("name", WELL_DEFINED)
def test_the_part_that_is_used_has_its_derivative(name):
    assert_matches_differences(*WELL_DEFINED[name])


def gradient_of_weighted_sum(f):
    def loss(a):
        y = jax.tree.leaves(f(a))
        return sum((part * normal(*part.shape, seed=3)).real.sum() for part in y)

    return mj.grad(loss)


def leading_projector(a):
    vector = jnp.linalg.eigh(a)[1][..., -1]
    return vector[..., None] * vector[..., None, :].conj()


# Rounding splits repeated zeros by as much as their own size, so that they do not look tied.
RANK_ONE = np.outer(normal(4), normal(3, seed=1))
SMOOTH = {
    "eigenvector": (leading_projector, np.stack([np.diag([1, 1, 4]), with_spectrum([0, 0, 4], UNITARY)])),
    "singular vectors": (rank_one, RANK_ONE),
    "complex singular vectors": (rank_one, np.eye(3, 4) * complex_normal(1) * [2, 0, 0, 0]),
    "qr": (leading_qr, RANK_ONE[:3]),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_the_part_that_is_used_has_its_second_derivative(name):
    f, a = SMOOTH[name]
    assert_matches_differences(gradient_of_weighted_sum(f), a)


def exponential(a):
    values, vectors = jnp.linalg.eigh(a)
    return (vectors * jnp.exp(values)) @ vectors.T


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (exponential, with_spectrum([0, 0, 4])),
        (lambda a: jnp.linalg.eigvals(a).real.max(), with_spectrum([0, 0, 4])),
        (lambda a: jnp.linalg.svd(a)[2][-1] ** 2, normal(4, 2) @ normal(2, 3, seed=1)),
    ],
)
def test_a_second_derivative_through_vectors_that_rounding_chose_is_nan(f, a):
    first, second = jax.jit(lambda a: mj.jvp(gradient_of_weighted_sum(f), (a,), (normal(*a.shape),)))(a)
    assert np.isfinite(first).all()
    assert not np.isfinite(second).all()


def test_a_tied_eigenvector_gives_nan_whether_or_not_rounding_splits_the_tie():
    def unrecognised_logarithm(a):
        values, vectors = jnp.linalg.eigh(a)
        terms = vectors[:, :, None] * vectors[:, None] * jnp.log(values)[:, None, None]
        return (terms.sum(-1) * normal(3, 3)).sum()

    assert not np.isfinite(gradient(unrecognised_logarithm, TIED)).all((1, 2)).any()


def test_a_zero_cotangent_at_a_split_tie_does_no_harm():
    a = np.diag([1, 1 + 1e-15, 4])
    got = gradient(lambda a: (jnp.linalg.eigh(a)[1] ** 2 * np.array([0, 0, 1.0])).sum(), a)
    assert_same(got, np.zeros((3, 3)))


def test_a_defective_matrix_gives_nan_or_the_right_value():
    a = np.array([[0, 1, 0.3], [0, 0, 0.5], [0, 0, 1]]).T
    got = gradient(lambda a: jnp.linalg.eigvals(a).real.max(), a)
    want = np.outer([0.8, 0.5, 1], [0, 0, 1])  # the left and right eigenvectors
    assert not np.isfinite(got).all() or np.allclose(got, want)


def test_a_discarded_matrix_does_not_touch_the_gradient():
    def losses(a, keep):
        b = jnp.ones((len(a), 3, 1))
        results = [
            jnp.linalg.cholesky(a),
            jnp.linalg.slogdet(a)[1][:, None, None],
            jnp.linalg.solve(a, b),
            jsl.solve_triangular(a, b),
            jnp.linalg.eigh(a)[1] ** 2,
        ]
        return sum(jnp.where(keep[:, None, None], jnp.sin(result), 0).sum() for result in results)

    good = with_spectrum([1, 2, 3])
    got = gradient(losses, np.stack([good, np.zeros((3, 3))]), np.array([True, False]))
    assert_same(got[0], jax.jit(jax.grad(losses))(good[None], np.array([True]))[0])
    assert_same(got[1], np.zeros((3, 3)))


def test_the_triangle_that_is_not_read_may_be_nan():
    def loss(x):
        a = jnp.sqrt(x)
        return jsl.cholesky(a, lower=True).sum() + jsl.solve_triangular(a, jnp.ones(2), lower=True).sum()

    assert_matches_differences(mj.grad(loss), np.array([[4.0, 1.0], [1.0, 9.0]]))
    got = gradient(loss, np.array([[4.0, -1.0], [1.0, 9.0]]))
    assert np.isfinite(got).all()
    assert got[0, 1] == 0


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (3, 0)])
def test_empty_matrices(shape):
    def loss(a):
        results = [lax.linalg.lu(a)[0], lax.linalg.qr(a), lax.linalg.svd(a)]
        if shape[-1] == shape[-2]:
            results += [jnp.linalg.cholesky(a), jnp.linalg.eigh(a), jnp.linalg.det(a), jsl.solve_triangular(a, a)]
        return sum(result.sum() for result in jax.tree.leaves(results))

    a = np.zeros(shape)
    got, (_, slope) = jax.jit(lambda a: (mj.grad(loss)(a), mj.jvp(loss, (a,), (a,))))(a)
    assert (got.shape, slope) == (shape, 0)


def test_a_subset_of_vectors_is_refused_with_the_way_out():
    with pytest.raises(mj.MissingRuleError, match="slice the results"):
        jax.eval_shape(mj.grad(lambda a: lax.linalg.eigh(a, subset_by_index=(0, 1))[0].sum()), np.eye(3))
