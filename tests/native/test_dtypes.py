"""The ops that combine many elements, in each narrow type, along an axis that is long enough to overflow or stall."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fuzz.guarded import run_guarded

pytestmark = pytest.mark.slow
ROWS = np.arange(700) % 3
ANY_TYPE = {
    "extremes": lambda x: (x.max(0), x.min(1), x.argmax(0), x.argmin(1), jnp.nanargmax(x, 0)),
    "sorts": lambda x: (jnp.sort(x), jnp.argsort(x[:40], 0, descending=True), jnp.searchsorted(jnp.sort(x[0]), x[1])),
    "extremes of rows": lambda x: (x[:3].at[ROWS].max(x), x[:3].at[ROWS].min(x)),
    "reads": lambda x: (x.at[ROWS * 400].get(mode="fill"), jnp.roll(x, x.argmax()), jnp.tril(x), jnp.pad(x, 2, "edge")),
}
NUMBERS = {
    "running extremes": lambda x: (lax.cummax(x), lax.cummin(x, 1, reverse=True), *lax.top_k(x, 3)),
    "sums": lambda x: (lax.reduce_sum(x, [0]), lax.reduce_prod(x[:3], [0])),
    "running sums": lambda x: (lax.cumsum(x), lax.cumsum(x, 1, reverse=True), lax.cumprod(x[:3])),
    "products": lambda x: (x.T @ x, x[:, 0] @ x[:, 1], x @ x[0]),
}
FLOATS = {
    "means": lambda x: (x.mean(0), x.var(0), jax.nn.logsumexp(x, 0), jax.nn.softmax(x, 0), lax.cumlogsumexp(x)),
    "a triangular solve": lambda x: [lax.linalg.triangular_solve(x[:5, :5] / 8 + jnp.eye(5, dtype=x.dtype), x[:9, :5])],
}
FUNCTIONS = ANY_TYPE | NUMBERS | FLOATS
CASES = [(name, "bool") for name in ANY_TYPE]
CASES += [(name, dtype) for name in ANY_TYPE | NUMBERS for dtype in ("int8", "uint8", "uint32")]
CASES += [(name, "bfloat16") for name in FUNCTIONS]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_like_xla(name, dtype):
    random = np.random.default_rng(0)
    if dtype == "bfloat16":
        x = random.uniform(0.5, 2, (700, 11)).astype(dtype)
        x[5::90, 7], x[3::200, 9], x[8, 10] = np.nan, np.inf, -np.inf
        expected = jax.jit(FUNCTIONS[name])(np.float32(x))  # XLA's own sums of bfloat16 may round at each step
    else:
        x = random.integers(0, 2 if dtype == "bool" else 2**32, (700, 11)).astype(dtype)
        expected = jax.jit(FUNCTIONS[name])(x)
    for found, wanted in zip(run_guarded(FUNCTIONS[name], x), expected, strict=True):
        tolerance = 2**-5 if found.dtype == jnp.bfloat16 else 0
        np.testing.assert_allclose(np.float64(found), np.float64(wanted), tolerance, tolerance / 100)
