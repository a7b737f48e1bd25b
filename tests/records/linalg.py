import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import lax
from jax.lax import linalg

from tests.records import Record, complex_normal, normal


def dominant(a):
    """Well conditioned, and positive definite whichever triangle is read."""
    return a + 6 * np.eye(a.shape[-1])


def moduli(*arrays):
    """Free of the arbitrary sign or phase of a vector."""
    return [(x * x.conj()).real for x in arrays]


def triangular_solves(a, b):
    return (
        linalg.triangular_solve(a, b, left_side=True, lower=True, transpose_a=True, conjugate_a=True),
        linalg.triangular_solve(a, b.mT, conjugate_a=True, unit_diagonal=True),
    )


def hermitian_eigenpairs(a):
    vectors, values = linalg.eigh(a, lower=False, symmetrize_input=False)
    return values, moduli(vectors)


def singular_triples(a):
    u, values, vh = linalg.svd(a)
    size = values.shape[-1]
    return values, u[..., :, :1] * vh[..., :1, :], moduli(u[..., :size], vh), u[..., size:] @ u[..., size:].mT.conj()


def reflectors(a, c):
    packed, taus = jnp.linalg.qr(a, mode="raw")
    q = linalg.householder_product(packed.mT, taus)
    return packed, taus, q, linalg.ormqr(packed.mT, taus, c, transpose=True)


def solve_with_aux(a, b):
    def solve(matvec, rhs):
        return jnp.linalg.solve(jax.jacfwd(matvec)(rhs), rhs), 1

    return lax.custom_linear_solve(lambda x: jnp.tanh(a) @ x + 3 * x, b, solve, solve, has_aux=True)


RECORDS = [
    Record("triangular_solve", triangular_solves, [(dominant(complex_normal(2, 3, 3)), complex_normal(2, 3, 2))]),
    Record(
        "tridiagonal_solve",
        linalg.tridiagonal_solve,
        [(normal(2, 3), 5 + normal(2, 3, seed=1), normal(2, 3, seed=2), normal(2, 3, 2))],
    ),
    Record("custom_linear_solve", solve_with_aux, [(normal(3, 3), normal(3))]),
    Record(
        "cholesky",
        lambda a: linalg.cholesky(a, symmetrize_input=False),
        [(dominant(complex_normal(2, 3, 3)),)],
        reference=np.linalg.cholesky,
        jax_differentiates=False,  # JAX 0.10 differentiates the triangle that is not read
    ),
    Record(
        "cholesky_update symmetric_product",
        lambda r, w: (linalg.cholesky_update(jnp.triu(r), w), linalg.symmetric_product(r, r, alpha=2.0, beta=0.5)),
        [(dominant(normal(2, 2)), normal(2))],
        jax_differentiates=False,
    ),
    Record("lu", lambda a: linalg.lu(a)[0], [(complex_normal(2, 4, 2),), (normal(3, 4),)]),
    Record("qr", linalg.qr, [(complex_normal(4, 2),)], label="full"),
    Record("qr", lambda a: linalg.qr(a, pivoting=True), [(normal(2, 2, 3),)], label="wide", jax_differentiates=False),
    Record(
        "geqrf householder_product ormqr",
        reflectors,
        [(complex_normal(3, 2), complex_normal(3, 1))],
        jax_differentiates=False,
        options={"order": 1},
    ),
    Record(
        "geqp3",
        lambda a, c: jsl.qr_multiply(a, c, pivoting=True),
        [(normal(3, 3), normal(2, 3))],
        jax_differentiates=False,
        options={"order": 1},
    ),
    Record("eigh", hermitian_eigenpairs, [(complex_normal(2, 3, 3),)], jax_differentiates=False),
    Record("svd", singular_triples, [(complex_normal(4, 2),), (normal(2, 2, 3),)], jax_differentiates=False),
    Record("eig", linalg.eig, [(normal(3, 3),)], jax_differentiates=False),
]
