import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
from jax import lax
from jax.lax import linalg

from tests.records import Record, complex_normal, normal

# These rules are made of the others, so the others' records check what second order needs.
FIRST_ORDER = {"jax_differentiates": False, "options": {"order": 1, "vmap": False}}


def dominant(a):
    """Well conditioned, and positive definite whichever triangle is read."""
    return a + (3 + 3 * np.sqrt(a.shape[-1])) * np.eye(a.shape[-1])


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
    return values, u[:, :1] * vh[:1], moduli(u[:, :2], vh), (u[:, None, 2:] * u[:, 2:].conj()).sum(-1)


def reflectors(a, c):
    packed, taus = jnp.linalg.qr(a, mode="raw")
    q = linalg.householder_product(packed.mT, taus)
    return packed, taus, q, linalg.ormqr(packed.mT, taus, c, transpose=True)


def solve_with_aux(a, b):
    def solve(matvec, rhs):
        (p, q), (r, s) = jax.jacfwd(matvec)(rhs)
        return jnp.array([[s, -q], [-r, p]]) @ rhs / (p * s - q * r), 1

    return lax.custom_linear_solve(lambda x: jnp.tanh(a) @ x + 3 * x, b, solve, solve, has_aux=True)


def matrix_cosine(a, t):
    values, vectors = jnp.linalg.eigh(a)
    return (vectors * jnp.cos(t * values)) @ vectors.T


RECORDS = [
    Record("triangular_solve", triangular_solves, [(dominant(complex_normal(2, 3, 3)), complex_normal(2, 3, 2))]),
    Record(
        "tridiagonal_solve",
        linalg.tridiagonal_solve,
        [(normal(2, 3), 5 + normal(2, 3, seed=1), normal(2, 3, seed=2), normal(2, 3, 2))],
    ),
    Record("custom_linear_solve", solve_with_aux, [(normal(2, 2), normal(2))]),
    Record(
        "cholesky",
        lambda a: linalg.cholesky(a, symmetrize_input=False),
        [(dominant(complex_normal(2, 3, 3)),)],
        reference=np.linalg.cholesky,
        jax_differentiates=False,  # JAX 0.10 differentiates the triangle that is not read
    ),
    Record(
        "large_cholesky",
        lambda a: linalg.cholesky(a, symmetrize_input=False),
        [(dominant(normal(65, 65)),)],
        **FIRST_ORDER,
    ),
    Record("symmetrised_cholesky", linalg.cholesky, [(dominant(normal(65, 65)),)], **FIRST_ORDER),
    Record(
        "cholesky_update symmetric_product",
        lambda r, w: (linalg.cholesky_update(jnp.triu(r), w), linalg.symmetric_product(r, r, alpha=2.0, beta=0.5)),
        [(dominant(normal(2, 2)), normal(2))],
        **FIRST_ORDER,
    ),
    Record("lu", lambda a: linalg.lu(a)[0], [(complex_normal(2, 4, 2),)], label="tall"),
    Record("lu", lambda a: linalg.lu(a)[0], [(normal(3, 4),)], label="wide", **FIRST_ORDER),
    Record("qr", linalg.qr, [(complex_normal(4, 2),)], label="full"),
    Record("qr", lambda a: linalg.qr(a, pivoting=True), [(normal(2, 2, 3),)], label="wide", **FIRST_ORDER),
    Record(
        "geqrf householder_product ormqr", reflectors, [(complex_normal(3, 2), complex_normal(3, 1))], **FIRST_ORDER
    ),
    Record("geqp3", lambda a, c: jsl.qr_multiply(a, c, pivoting=True), [(normal(3, 3), normal(2, 3))], **FIRST_ORDER),
    Record("eigh", hermitian_eigenpairs, [(complex_normal(2, 3, 3),)], jax_differentiates=False),
    Record("svd", singular_triples, [(complex_normal(4, 2),)], jax_differentiates=False),
    Record("eig", linalg.eig, [(normal(3, 3),)], **FIRST_ORDER),
    Record("spectral_sum", matrix_cosine, [(normal(3, 3), 0.7)], jax_differentiates=False),
    Record(
        "det slogdet", lambda a: (jnp.linalg.det(a), jnp.linalg.slogdet(a)), [(complex_normal(5, 5),)], **FIRST_ORDER
    ),
    Record("schur", lambda a: moduli(*linalg.schur(a)), [(complex_normal(3, 3),)], **FIRST_ORDER),
    Record("hessenberg", linalg.hessenberg, [(normal(2, 4, 4),)], **FIRST_ORDER),
    Record("tridiagonal", lambda a: linalg.tridiagonal(a, lower=False), [(complex_normal(4, 4),)], **FIRST_ORDER),
    Record(
        "sqrtm",
        jsl.sqrtm,
        [(np.eye(3) + np.eye(3, k=1),)],  # defective
        reference=lambda a: scipy.linalg.sqrtm(a).astype(complex),
        jax_differentiates=False,
    ),
]
