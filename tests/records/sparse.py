import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from tests.records import Record, normal

A, B = normal(2, 3), normal(3, 2)


def by_coordinates(a, b):
    left, right = (sparse.BCOO.fromdense(x, nse=6) for x in (a, b))
    tidy = left.T.sort_indices().sum_duplicates(nse=6).T
    numbers = (((1,), (0,)), ((), ()))
    entries = sparse.bcoo_dot_general_sampled(a, b, np.int32([[0, 1]]), dimension_numbers=numbers)
    return (tidy @ right).todense() + sparse.todense(left * a) @ b + left @ b + entries[0]


def by_rows(a, b):
    left = sparse.BCSR.fromdense(a, nse=6)
    return left @ b + left.todense() @ b + jnp.sum(sparse.bcsr_extract(left.indices, left.indptr, a * a))


RECORDS = [
    Record(
        "todense bcoo_todense bcoo_fromdense bcoo_extract bcoo_transpose bcoo_sort_indices bcoo_sum_duplicates "
        "bcoo_dot_general bcoo_dot_general_sampled bcoo_spdot_general",
        by_coordinates,
        [(A, B)],
        lambda a, b: (2 * a + a * a) @ b + a[0] @ b[:, 1],
        jax_differentiates=False,
    ),
    Record(
        "bcsr_todense bcsr_fromdense bcsr_extract bcsr_dot_general",
        by_rows,
        [(A, B)],
        lambda a, b: 2 * a @ b + (a * a).sum(),
    ),
]
