"""``jax.experimental.sparse``. Each function is a polynomial of degree two at most, so differences are exact."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.experimental.sparse.linalg import spsolve

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import complex_normal, normal
from tests.rules.linalg.probes import STRICT, assert_matches_differences

pytestmark = pytest.mark.usefixtures("x64")

# Unsorted, with a duplicate, an entry outside one axis, and padding.
PAIRS = np.int32([[2, 1], [0, 3], [2, 1], [1, 0], [3, 2], [3, 4]])
BATCHED = np.stack([PAIRS, PAIRS[::-1] % 3])
# The last entry is past the last row.
COLUMNS, STARTS = np.int32([3, 0, 1, 1, 2, 0]), np.int32([0, 2, 2, 5])
PATTERN = np.array([[1.0, 0, 2, 0], [0, 0, 0, 3], [0, 4, 0, 0]])


def bcoo(data, indices=PAIRS, shape=(3, 4)):
    return sparse.BCOO((data, indices), shape=shape)


def bcsr(data):
    return sparse.BCSR((data, COLUMNS, STARTS), shape=(3, 4, *data.shape[1:]))


def coo(data):
    return sparse.COO((data, *map(jnp.asarray, PAIRS.T)), shape=(3, 4))


def csr(data):
    return sparse.CSR((data, jnp.asarray(COLUMNS), jnp.asarray(STARTS)), shape=(3, 4))


def contract(a, b, contracted, batch=((), ())):
    return sparse.bcoo_dot_general(a, b, dimension_numbers=(contracted, batch))


def sampled(a, b, indices):
    return sparse.bcoo_dot_general_sampled(a, b, indices, dimension_numbers=(((1,), (0,)), ((), ())))


CASES = {
    "todense": (lambda v: [(f(v).todense(), sparse.todense(f(v))) for f in (bcoo, bcsr, coo, csr)], (6,)),
    "todense with dense axes": (lambda v: (bcoo(v, shape=(3, 4, 2)).todense(), bcsr(v).todense()), (6, 2)),
    "todense with shared indices": (lambda v: bcoo(v, PAIRS[None], (2, 3, 4)).todense(), (2, 6)),
    "todense with shared data": (lambda v: bcoo(v, BATCHED, (2, 3, 4)).todense(), (1, 6)),
    "fromdense with padding": (
        lambda x: [
            kind.fromdense(x * PATTERN + np.eye(3, 4) * x[0, 0], nse=9).data
            for kind in (sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR)
        ],
        (3, 4),
    ),
    "fromdense in blocks": (lambda x: sparse.BCOO.fromdense(x, nse=4, n_batch=1, n_dense=1).data, (2, 3, 2)),
    "extract": (
        lambda x: (
            [sparse.bcoo_extract(bcoo(np.ones(6)), x, assume_unique=flag).data for flag in (False, True)],
            sparse.bcsr_extract(COLUMNS, STARTS, x),
        ),
        (3, 4),
    ),
    "reorder": (
        lambda v: [a.data for a in (bcoo(v).T, bcoo(v).sort_indices(), bcoo(v).sum_duplicates(nse=4))],
        (6,),
    ),
    "reorder in batches": (
        lambda v: bcoo(v, BATCHED, (2, 3, 4, 2)).transpose((0, 2, 1, 3)).sum_duplicates(nse=6).sort_indices().data,
        (2, 6, 2),
    ),
    "products": (lambda v, x: [(f(v) @ x, f(v) @ x[:, 0]) for f in (bcoo, bcsr, coo, csr)], (6,), (4, 2)),
    "transposed products": (
        lambda v, x: [
            x.T @ bcoo(v),
            sparse.coo_matmat(coo(v), x, transpose=True),
            sparse.coo_matvec(coo(v), x[:, 0], transpose=True),
            sparse.csr_matmat(csr(v), x, transpose=True),
            sparse.csr_matvec(csr(v), x[:, 0], transpose=True),
        ],
        (6,),
        (3, 2),
    ),
    "batched products": (
        lambda v, x: [
            contract(bcoo(v, BATCHED, (2, 3, 4)), x, ((2,), (1,)), ((0,), (0,))),
            contract(bcoo(v, BATCHED, (2, 3, 4)), x, ((0, 2), (0, 1))),
            contract(bcoo(v, PAIRS[None], (2, 3, 4)), x, ((2,), (1,))),
        ],
        (2, 6),
        (2, 4, 2),
    ),
    "product with dense axes": (lambda v, x: contract(bcoo(v, shape=(3, 4, 2)), x, ((1,), (0,))), (6, 2), (4, 5)),
    "sampled": (lambda a, b: [sampled(a, b, PAIRS), sampled(a, b, PAIRS[:3, :1])], (3, 2), (2, 4)),
    "sparse times sparse": (lambda v, w: [(bcoo(v) @ bcoo(w).T).todense(), (bcoo(v) * bcoo(w)).todense()], (6,), (6,)),
    "batched sparse times sparse": (
        lambda v: contract(*[bcoo(v, BATCHED, (2, 3, 4))] * 2, ((2,), (2,)), ((0,), (0,))).data,
        (2, 6),
    ),
    "no entries": (lambda v, x: (bcoo(v, PAIRS[:0]) @ x, bcoo(v, PAIRS[:0]).todense()), (0,), (4,)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_both_modes_match_differences(case):
    f, *shapes = case
    assert_matches_differences(f, *(normal(*shape, seed=seed) for seed, shape in enumerate(shapes)), step=1e-3)


def test_complex_products_to_second_order():
    loss = lambda v, x: jnp.abs(sparse.coo_matvec(coo(v), (bcoo(v) @ bcoo(v).T) @ x, transpose=True)).sum()
    assert_matches_differences(mj.grad(loss, (0, 1), config=STRICT), complex_normal(6), complex_normal(3))


def test_a_zero_block_that_is_stored_has_a_slope():
    f = lambda x: sparse.BCOO.fromdense(x, nse=1, n_batch=1, n_dense=1).todense().sum()
    assert_same(mj.grad(f)(PATTERN * np.c_[[1, 0, 1]]), np.ones((3, 4)))


def test_padding_that_is_not_a_number_stays_out():
    data = np.where(PAIRS[:, 0] < 3, 1.0, np.nan)
    found = mj.grad(lambda v, x: (bcoo(v) @ x).sum(), (0, 1), config=STRICT)(data, np.arange(4.0))
    assert_same(found, (np.array([1.0, 3, 1, 0, 0, 0]), np.array([1.0, 2, 0, 1])))


def test_spsolve_with_padding():
    columns, starts = np.int32([0, 2, 1, 2, 0, 1, 1]), np.int32([0, 2, 4, 6])
    rows = np.repeat(np.arange(3), 2)
    loss = lambda solve: lambda v, b: jnp.sin(solve(v, b)).sum()
    library_call = lambda v, b: jnp.linalg.solve(jnp.zeros((3, 3)).at[rows, columns[:6]].add(v[:6]), b)
    args = np.array([1.0, 4, 2, 1, -1, 3, 7]), normal(3)
    found = jax.jit(mj.hessian(loss(lambda v, b: spsolve(v, columns, starts, b)), (0, 1), config=STRICT))(*args)
    assert_same(found, jax.jit(jax.hessian(loss(library_call), (0, 1)))(*args), 1e-9, 1e-12)


def test_importing_the_package_does_not_import_sparse():
    script = "import sys, mooncake_jax; assert 'jax.experimental.sparse' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
