"""Patterns against the nonzeros of JAX's dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

import mooncake_jax as mj
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")
BAND = np.triu(np.tril(normal(6, 6), 1), -1)
with jax.enable_x64():
    SPARSE = BCOO.fromdense(BAND)
PLACES = np.array([4, 0, 4, 9, -1])


def nonzeros(f, shape, derivative=jax.jacfwd, samples=3):
    points = np.stack([normal(*shape, seed=seed) for seed in range(samples)])
    return np.asarray(jax.jit(jax.vmap(derivative(f)))(points) != 0).any(0).reshape(-1, np.prod(shape, dtype=int))


@jax.custom_vjp
def reversed_slopes(x):
    return x


reversed_slopes.defvjp(lambda x: (x, None), lambda _, c: (c[::-1],))


def written(x):
    ref = jax.new_ref(x)
    ref[1] += ref[4] ** 2
    return ref[...]


def convolved(x, w, **options):
    return lax.conv_general_dilated(x, w, dimension_numbers=("NHWC", "HWIO", "NCHW"), **options)


# Each has exactly the pattern of its dense Jacobian. The input is of shape (6,), unless another is given.
EXACT = {
    "moves": lambda x: jnp.pad(x.reshape(2, 3).T[::-1], 1).ravel()[1::2] + jnp.tile(x, 2)[:10],
    "pad with gaps": lambda x: lax.pad(x, x[0], [(-2, 1, 1)]),
    "joins": lambda x: jnp.stack(jnp.split(jnp.roll(x, 1), 2), 1) * jnp.stack(jnp.unstack(x)[:2]),
    "sums": lambda x: x.reshape(2, 3).sum(0) * x.reshape(3, 2).prod(1),
    "running": lambda x: jnp.stack([jnp.cumsum(x), lax.cumprod(x, reverse=True)]),
    "constant matrix": lambda x: jnp.stack([BAND @ x, jnp.sin(x) @ BAND[:, ::-1]]),
    "batched product": (lambda x: jnp.einsum("bij,bkj->kbi", x, x[:, :2]), (2, 3, 2)),
    "masks": lambda x: jnp.triu(x[:, None] * x).sum(0) + (np.eye(6) * x[::-1, None] * x).sum(1),
    "constant indices": lambda x: x.at[PLACES].get(mode="fill", fill_value=0) + x[PLACES[::-1]],
    "scatters": lambda x: jnp.stack([x.at[PLACES[1:]].set(x[:4] ** 2), x.at[PLACES].add(x[:5], mode="clip")]),
    "along an axis": (lambda x: jnp.take_along_axis(x, np.array([[2], [0]]), 1), (2, 3)),
    "computed indices": lambda x: x[(jnp.arange(6) * 5) % 6] + x[jnp.searchsorted(np.arange(5.0), 2.5)],
    "interpolation": lambda x: jnp.interp(np.array([0.3, 3.6]), np.arange(6.0), x),
    "stop_gradient": lambda x: x * lax.stop_gradient(x.sum()) + jnp.floor(x[::-1]),
    "fourier": (lambda x: jnp.abs(jnp.fft.fft(x * np.arange(1, 4) + 1j)), (2, 3)),
    "triangular solve": lambda x: jax.scipy.linalg.solve_triangular(normal(3, 3), x.reshape(3, 2), trans=1),
    "batch of solves": (lambda x: jnp.linalg.solve(x + 3 * np.eye(2), x[..., :1]), (3, 2, 2)),
    "pooling": (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), "SAME", None, (1, 2)), (4, 5)),
    "stencil": (lambda x: jax.scipy.signal.convolve2d(x, np.array([[0, 1, 0], [1, -4, 2], [0, 1, 0.0]])), (4, 5)),
    "groups": (
        lambda x: convolved(x, normal(2, 2, 1, 4), window_strides=(1, 2), padding="SAME", feature_group_count=2),
        (2, 3, 4, 2),
    ),
    "filter": (lambda w: convolved(normal(1, 3, 3, 2), w, window_strides=(1, 1), padding="VALID"), (2, 2, 2, 3)),
    "scan": lambda x: lax.scan(lambda h, v: ((h[1], v), h[0] * v), (x[0], 1.0), x, reverse=True)[1],
    "stencil steps": (lambda x: lax.fori_loop(0, 3, lambda _, x: x + jnp.sin(jnp.roll(x, 1)), x), (9,)),
    "counter": lambda x: lax.fori_loop(1, 6, lambda i, y: y.at[i].set(x[i] * x[i - 1]), jnp.zeros(6)),
    "nested counters": lambda x: lax.fori_loop(
        0, 6, lambda i, y: y.at[i].set(lax.fori_loop(0, i // 2, lambda j, s: s + x[i - j] ** 2, 0.0)), x
    ),
    "nested scans": lambda x: lax.fori_loop(
        0, 3, lambda i, y: lax.fori_loop(0, 2, lambda j, y: y.at[i].add(x[2 * i + j] ** 2), y), jnp.zeros(3)
    ),
    "scanned masks": lambda x: lax.map(lambda row: (row * x).sum() + jnp.where(row > 0, x[::-1], 0).sum(), BAND),
    "branch on a counter": lambda x: lax.map(lambda i: lax.cond(i < 3, lambda: x[0], lambda: x[i]), jnp.arange(6)),
    "while": lambda x: lax.while_loop(lambda y: y.sum() < 99, lambda y: y + 3 + x[::-1] ** 2, x),
    "checkpoint and jit": lambda x: jax.checkpoint(jax.jit(lambda x: x[1:] * x[:-1]))(jax.nn.softplus(x)),
    "built matrices": lambda x: jnp.stack(
        [jnp.diag(jnp.linspace(1, 2, 5), 1) @ x, jnp.tril(2 * jnp.asarray(BAND)).T @ jnp.triu(BAND).at[0, 0].set(0) @ x]
    ),
    "assembled matrix": lambda x: jnp.zeros((6, 6)).at[np.arange(5), np.arange(1, 6)].add(x[:-1]) @ x,
    "resize": lambda x: jax.image.resize(x, (11,), "linear"),
    "sparse product": lambda x: SPARSE @ x,
    "random constants": lambda x: x[jax.random.permutation(jax.random.key(0), 6)],
    "empty": lambda x: jnp.concatenate([x[:0], x[:2] + x[:0].sum(), jnp.ones(1)]),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_patterns(name):
    f, shape = EXACT[name] if isinstance(EXACT[name], tuple) else (EXACT[name], (6,))
    found = mj.jacobian_sparsity(f, jax.ShapeDtypeStruct(shape, float))
    assert found.dtype == bool
    np.testing.assert_array_equal(found.toarray(), nonzeros(f, shape))


DATA = {
    "row by data": (lambda x: x[jnp.argmax(x[:, 0])], np.tile(np.eye(2), 3)),
    "write by data": (lambda x: x.at[jnp.argmax(x[:, 0])].set(x[0] ** 2), np.eye(6) + np.tile(np.eye(2, 6), (3, 1))),
    "one of each row": (lambda x: x[jnp.arange(3), x.argmax(1)], np.repeat(np.eye(3), 2, 1)),
    "sort": (lambda x: jnp.sort(x, 0), np.tile(np.eye(2), (3, 3))),
    "branches": (lambda x: lax.cond(x[0, 0] > 0, lambda: x[0], lambda: x[2]), np.eye(2, 6) + np.eye(2, 6, 4)),
    "maximum": (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 1), (1, 1), "VALID"),
        np.eye(4, 6) + np.eye(4, 6, 2),
    ),
}


@pytest.mark.parametrize("name", DATA)
def test_what_depends_on_data_is_dense_in_what_it_could_touch(name):
    f, expected = DATA[name]
    np.testing.assert_array_equal(mj.jacobian_sparsity(f, jnp.zeros((3, 2))).toarray(), expected != 0)


def test_no_argument_lends_its_value():
    f = lambda t, x, at: t * x[at]
    assert mj.jacobian_sparsity(f, 0.0, np.zeros(4), np.array([1, 2]), argnums=1).nnz == 8
    assert mj.jacobian_sparsity(lambda x, n: x[:n], np.zeros(4), 3, static_argnums=1).nnz == 3


def test_a_comparison_that_rounding_could_turn_keeps_both_sides():
    f = lambda x: jnp.where(jnp.arange(50) / 49 * 49 < np.arange(50), x, x[::-1])[1::48]
    np.testing.assert_array_equal(mj.jacobian_sparsity(f, np.zeros(50)).nonzero(), [[0, 0, 1, 1], [1, 48, 0, 49]])
    assert mj.jacobian_sparsity(lambda x: jnp.where(jnp.linspace(0, 1, 6) < 0.5, x, 0), np.zeros(6)).nnz == 3


def test_the_sign_of_a_cancellation_is_not_trusted():
    f = lambda x: jnp.where(jnp.sign((jnp.arange(101) * 0.1 - 5) * 3 - (jnp.arange(101) * 0.3 - 15)) > 0, x, 0)
    assert mj.jacobian_sparsity(f, np.zeros(101)).nnz == 101


def test_a_ref():
    assert mj.jacobian_sparsity(written, np.zeros(6)).nnz == 7


def test_a_custom_rule_decides():
    np.testing.assert_array_equal(mj.jacobian_sparsity(reversed_slopes, np.zeros(3)).toarray(), np.eye(3)[::-1])


@pytest.mark.parametrize("name", ["moves", "sums", "masks", "scatters", "scan", "counter", "nested scans", "stencil"])
def test_hessians(name):
    f, shape = EXACT[name] if isinstance(EXACT[name], tuple) else (EXACT[name], (6,))
    energy = lambda x: jnp.sin(f(x)).sum() + x.sum()
    found = mj.hessian_sparsity(energy, np.zeros(shape)).toarray()
    np.testing.assert_array_equal(found, nonzeros(energy, shape, jax.hessian))


def test_dense_values_on_the_way_cost_nothing():
    f = lambda x: jnp.append(x**2, ((x - x.mean()) ** 2).sum() + lax.scan(lambda s, v: (s * v, None), 1.0, x)[0])
    assert mj.jacobian_sparsity(f, np.zeros(200_000)).nnz == 400_000


def test_a_loop_too_long_to_copy_is_closed(tuned):
    tuned(SPARSE_MOST_LINKS=100)
    f = lambda x: lax.fori_loop(0, 1000, lambda _, y: jnp.cos(y) * x[::-1], x)
    report = mj.explain(f, np.zeros(6), sparse=True)
    np.testing.assert_array_equal(report.sparsity.pattern.toarray(), np.eye(6) + np.eye(6)[::-1])
    assert "too long" in str(report)


def test_explain_names_what_made_it_dense():
    def lookup(x):
        return x[jnp.argsort(x)[:2]]

    for report in (mj.explain(lookup, np.zeros(5), sparse=True), mj.explain(mj.sparse_jacobian(lookup), np.zeros(5))):
        (guess,) = report.sparsity.guesses
        assert "gather" in guess and f"test_patterns.py:{lookup.__code__.co_firstlineno + 1}" in guess
        assert "Sparsity: 10 entries of 2 by 5" in str(report)


@pytest.mark.parametrize("last", [lambda x, mean: x - mean, lambda x, mean: jnp.full_like(x, mean)])
def test_a_pattern_too_large_is_refused_with_its_line(last):
    def centred(x):
        mean = x.mean()
        return last(x, mean)

    with pytest.raises(mj.SparsityError, match=rf"reduce_sum at .*:{centred.__code__.co_firstlineno + 1} "):
        mj.jacobian_sparsity(centred, jax.ShapeDtypeStruct((300_000,), float))


def test_a_vast_triangle_is_refused_before_it_fills_memory():
    with pytest.raises(mj.SparsityError, match=r"at least \d+(,\d{3}){3} entries.*cumsum"):
        mj.jacobian_sparsity(jnp.cumsum, jax.ShapeDtypeStruct((500_000,), float))
