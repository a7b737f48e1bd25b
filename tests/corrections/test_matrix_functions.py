"""Functions of a matrix at repeated eigenvalues and singular values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import UNITARY, assert_matches_differences, gradient, with_spectrum

pytestmark = pytest.mark.usefixtures("x64")

TIED = with_spectrum([2, 2, 5])

OF_EIGH = {
    "scaled columns": (lambda w, v: (v * jnp.log(w)) @ v.T, 2 * np.eye(3)),
    "complex": (lambda w, v: v.conj() @ (jnp.exp(1j * w)[:, None] * v.T), with_spectrum([2, 2, 5], UNITARY)),
    "real of complex": (lambda w, v: (v / w) @ (jnp.log(w) * v).conj().T, with_spectrum([2, 2, 5], UNITARY)),
    "complex of real": (lambda w, v, t: (v * jnp.exp(1j * t * w)) @ v.T, TIED, 0.3),
    "diag": (lambda w, v: v @ jnp.diag(jax.nn.softplus(w) / w.sum()) @ v.T, TIED),
    "einsum": (lambda w, v: jnp.einsum("bij,bj,bkj->bik", v, jnp.sqrt(w), v), np.stack([TIED, np.eye(3)])),
    "applied": (lambda w, v, b: v @ ((v.T @ b) / w), TIED, normal(3)),
    "truncated": (lambda w, v: (v[:, ::-1][:, 1:] * w[::-1][1:] ** 2) @ v[:, :2][:, ::-1].T, TIED),
    "discarded root": (lambda w, v: (v * jnp.sqrt(jnp.maximum(w, 0))) @ v.T, with_spectrum([-1, -1, 4])),
    "sliced after scaling": (lambda w, v: (v * w**2)[:, :2] @ v[:, :2].T, TIED),
    "reversed after scaling": (lambda w, v: (v * w**2)[:, ::-1] @ v[:, ::-1].T, TIED),
    "stationary at the tie": (
        lambda w, v: (v * (w - 3 * jnp.log(w))[:, None]) @ v.mT,
        np.eye(3) * (3 + 1e-14 * normal(4, 1, 3)),
    ),
    "weights of other values": (lambda w, v: (v * w[::-1]) @ v.T, normal(3, 3)),
}
OF_SVD = {
    "polar": (lambda u, s, vh: u[:, :2] @ vh, UNITARY[:, :2]),
    "zero values": (lambda u, s, vh: (u * jnp.tanh(s)) @ vh[:3], np.eye(3, 4) * [1, 0, 0, 0]),
    "values overwritten": (lambda u, s, vh: (u * s.at[1:].set(0)) @ vh, np.diag([2.0, 0, 0])),
    "rotation of planar points": (
        lambda u, s, vh: u @ jnp.diag(jnp.array([1, 1, jnp.sign(jnp.linalg.det(u @ vh))])) @ vh,
        np.diag([3.0, 2, 0]),
    ),
    "projector": (lambda u, s, vh: u[:, :2] @ u[:, :2].T, np.eye(5, 4) * [1, 1, 0, 0]),
}


@pytest.mark.parametrize("name", OF_EIGH)
def test_functions_of_eigh(name):
    function, *args = OF_EIGH[name]
    assert_matches_differences(lambda a, *rest: function(*jnp.linalg.eigh(a), *rest), *args)


@pytest.mark.parametrize("name", OF_SVD)
def test_functions_of_svd(name):
    function, a = OF_SVD[name]
    assert_matches_differences(lambda a: function(*jnp.linalg.svd(a)), a)


def test_least_squares_with_orthonormal_columns():
    assert_matches_differences(lambda a, b: jnp.linalg.lstsq(a, b)[:2], UNITARY[:, :2], complex_normal(3))


def test_least_squares_of_deficient_rank_agrees_with_the_pseudo_inverse():
    a, b = normal(4, 1) @ normal(1, 3), normal(4)
    want = jax.jit(jax.grad(lambda a: (jnp.linalg.pinv(a) @ b).sum()))(a)
    assert_same(gradient(lambda a: jnp.linalg.lstsq(a, b)[0].sum(), a), want)


def test_hessian_of_a_sum_over_tied_eigenvalues():
    assert_matches_differences(mj.grad(lambda a: jnp.log(jnp.linalg.eigvalsh(a)).sum()), TIED)


def test_a_cut_through_a_tie_gives_nan():
    def loss(a):
        _, v = jnp.linalg.eigh(a)
        return (v[:, 1:] @ v[:, 1:].T * normal(3, 3)).sum()

    assert not np.isfinite(gradient(loss, TIED)).all()


def test_a_rule_for_the_factorisation_is_honoured():
    def loss(a):
        w, v = jnp.linalg.eigh(a)
        return (v * w @ v.T).sum() + a[0, 0]

    rules = mj.RuleSet()
    mj.staged_rrule("eigh", rules=rules)(lambda sig: lambda a, **_: (jax.lax.linalg.eigh(a), lambda _: (None,)))
    assert_same(jax.jit(mj.grad(loss, config=mj.Config(rules=rules)))(TIED), np.diag([1.0, 0, 0]))
