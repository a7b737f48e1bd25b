"""The ops for which XLA calls a library, and the rest that are not elementwise, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fuzz.guarded import WIDTHS, run_guarded

pytestmark = pytest.mark.usefixtures("x64")


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_like_xla(function, *args, tolerance=1e-11, **target):
    plain = lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    expected = jax.tree.leaves(jax.tree.map(plain, jax.jit(function)(*args)))
    for found, wanted in zip(jax.tree.leaves(run_guarded(function, *args, **target)), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(np.float64(found), np.float64(wanted), rtol=tolerance, atol=tolerance)


BATCHES_AND_SIDES = [((), 1), ((), 3), ((37,), 2), ((2, 9), 4), ((), 7), ((21,), 5), ((), 13), ((5, 9), 6), ((40,), 11)]


@pytest.mark.parametrize(("batch", "side"), BATCHES_AND_SIDES)
def test_factorisations(batch, side):
    def factors(a, wide):
        positive = a @ a.mT + jnp.eye(side)
        squares = lax.linalg.lu(a), jnp.linalg.cholesky(positive), jnp.linalg.qr(a), jnp.linalg.solve(a, wide)
        return squares, lax.linalg.lu(wide), lax.linalg.lu(wide.mT), jnp.linalg.qr(wide.mT, "complete")

    assert_like_xla(factors, normal(*batch, side, side), normal(*batch, side, side + 1))


@pytest.mark.parametrize(("batch", "side"), [((), 3), ((19,), 2), ((), 6)])
def test_every_kind_of_triangular_solve(batch, side):
    def solves(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        each = [dict(zip(names, map(bool, flags))) for flags in np.ndindex(2, 2, 2, 2)]
        unread = lambda lower: jnp.where(jnp.tri(side, dtype=bool) if lower else jnp.tri(side, dtype=bool).T, a, np.nan)
        return [lax.linalg.triangular_solve(unread(o["lower"]), b if o["left_side"] else b.mT, **o) for o in each]

    assert_like_xla(solves, normal(*batch, side, side) + 4 * np.eye(side), normal(*batch, side, 2))


@pytest.mark.parametrize("side", [3, 6])
def test_degenerate_matrices(side):
    singular, indefinite = np.ones((side, side)), np.diag(np.arange(side)[::-1] - 0.5)
    singular[:, 1] = 0
    factors = lambda a, b: (lax.linalg.lu(a), jnp.linalg.cholesky(b), jnp.linalg.qr(b * 1e200), jnp.linalg.qr(0 * b))
    assert_like_xla(factors, singular, indefinite)
    assert np.isnan(run_guarded(jnp.linalg.solve, singular * np.nan, singular)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int16"])
@pytest.mark.parametrize("shape", [(3,), (11,), (40, 5), (2, 33)])
def test_orders_with_ties_and_nan(shape, dtype):
    x = np.round(2 * normal(*shape)).astype(dtype)
    if dtype != "int16":
        x.flat[1::7], x.flat[2::9] = np.nan, -np.inf

    def orders(x):
        running = [f(x, x.ndim - 1, reverse) for f in (lax.cumsum, lax.cummax, lax.cummin) for reverse in (False, True)]
        ranks = jnp.argsort(x), jnp.lexsort((x[..., ::-1], x)), x.argmax(-1), x.argmin(0), lax.top_k(x, 2)
        return running, ranks, jnp.sort(x, 0), jnp.searchsorted(jnp.sort(x.ravel()[:9]), x), lax.cumprod(x % 2 + 1)

    assert_like_xla(orders, x, tolerance=0)


@pytest.mark.parametrize("size", [3, 13, 5000])
def test_an_extreme_keeps_a_nan(size):
    x = normal(size)
    x[size // 2] = np.nan
    assert np.isnan(run_guarded(lambda x: (x.max(), x.min(), x.sum(), x.prod()), x)).all()


def test_long_sums_in_float32_keep_their_digits():
    x = np.full((2**21, 2), 0.1, np.float32)
    whole, columns, running = run_guarded(lambda x: (x.sum(), x.sum(0), x[:, 0].cumsum()[-1]), x)
    np.testing.assert_allclose([whole / 2, *columns, running], float(x[0, 0]) * len(x), rtol=1e-5)


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_numbers_are_jax_s(is_partitionable):
    def draws(key, seed):
        first, second = jax.random.split(jax.random.fold_in(key, seed))
        keys = jax.random.split(jax.random.key(seed), (3, 7))
        bits = [jax.random.bits(first, (5, 7), dtype) for dtype in ("uint8", "uint32", "uint64")]
        each = jax.vmap(jax.random.uniform)(keys[1]), jax.random.randint(second, (33,), -5, 9)
        return keys, bits, each, jax.random.normal(first, (19,)), jax.random.categorical(second, jnp.zeros((4, 6)))

    with jax.threefry_partitionable(is_partitionable):
        assert_like_xla(draws, jax.random.key(3), np.int64(2**40 + 5))


def test_pooling():
    def pools(x):
        window = (2, 3), (2, 1), ((1, 0), (2, 2)), (1, 2), (2, 1)
        return lax.reduce_window(x, 0.0, lax.add, *window), lax.reduce_window(x, -np.inf, lax.max, *window[:3])

    assert_like_xla(pools, normal(9, 21))


@pytest.mark.parametrize("vector_bits", WIDTHS)
@pytest.mark.parametrize(
    "sizes", [(1, 9, 17), (7, 33, 5), (100, 530, 70), (197, 64, 197), (16, 3000, 24), (300, 10, 300)]
)
def test_products_in_every_transposition(sizes, vector_bits):
    (m, k, n), dims = sizes, lambda *axes: (tuple([axis] for axis in axes), ((), ()))
    a, b = normal(m, k, dtype="float32"), normal(k, n, dtype="float32")

    def products(a, at, b, bt, bias):
        each = [lax.dot_general(x, y, dims(i, j)) for x, i in ((a, 1), (at, 0)) for y, j in ((b, 0), (bt, 1))]
        return *each[:3], each[3].T, jnp.maximum(jnp.sin(a) @ b + bias, 0).sum(0)

    found = run_guarded(products, a, a.T.copy(), b, b.T.copy(), b[0], vector_bits=vector_bits)
    a, b = np.float64(a), np.float64(b)
    for x, exact in zip(found, [*[a @ b] * 3, (a @ b).T, np.maximum(np.sin(a) @ b + b[0], 0).sum(0)]):
        assert np.linalg.norm(x - exact) <= 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("width", [24, 72, 100])
def test_weights_packed_for_a_loop(width):
    def recurrent(w, u, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ u.T), h[0] @ u), xs[0], xs)

    assert_like_xla(recurrent, normal(width, width) / 9, normal(width, width).T / 9, normal(4, 5, width))


@pytest.mark.parametrize("shape", [(128, 32), (1024, 32), (32, 4096)])
def test_a_sum_of_equal_terms_does_not_drift(shape):
    axis = int(np.argmax(shape))
    x = np.repeat(np.expand_dims(5 + normal(32, dtype="float32"), axis), max(shape), axis)
    np.testing.assert_allclose(np.ravel(run_guarded(lambda x: x.sum(axis), x)), np.float64(x).sum(axis), rtol=5e-7)


def test_a_running_total_of_bfloat16_does_not_stall():
    found = run_guarded(jnp.cumsum, np.ones(1000, jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(found), np.float32(np.arange(1, 1001).astype(jnp.bfloat16)))


def test_bfloat16():
    def layer(x, w, i):
        y = jnp.concatenate([x @ w, x.at[i].get(mode="fill", fill_value=1.5)[:1] * x], 1)
        return y, y.max(0), jnp.where(y > 0, y, 2).astype("float32"), y.at[i].add(y[:2]), x.astype("int32")

    x, w = (np.round(normal(*shape) * 2).astype(jnp.bfloat16) for shape in [(9, 20), (20, 11)])
    assert_like_xla(layer, x, w, np.array([50, 1]), tolerance=0)
    edges = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1.00391, -3.4e38, np.inf, np.nan, 0])
    assert_like_xla(lambda x: x.astype("bfloat16"), edges, tolerance=0)
