"""Products and attention between guard pages, at awkward sizes and both widths, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from fuzz.guarded import WIDTHS, run_guarded
from mooncake_jax import tuning


def assert_gradients(f, shapes, seed):
    arrays = [np.random.default_rng([seed, n]).standard_normal(shape, "f4") for n, shape in enumerate(shapes)]
    every = tuple(range(len(arrays)))
    found = run_guarded(mj.value_and_grad(f, every), *arrays, vector_bits=WIDTHS[seed % 2])
    with jax.enable_x64():
        expected = jax.device_get(jax.jit(jax.value_and_grad(f, every))(*(x.astype(float) for x in arrays)))
    for ours, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(ours - exact) <= 1e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize("seed", range(16))
def test_products_in_every_transposition_with_an_epilogue(seed):
    sizes = dict(zip("mkn", np.random.default_rng(seed).choice([1, 5, 7, 16, 17, 31, 64, 97, 200, 385], 3)), b=3)
    left, right = ("mk", "km", "bmk", "kbm")[seed // 2 % 4], ("kn", "nk")[seed // 8]
    right = "b" + right if left == "kbm" else right
    out = "bmn" if "b" in left else "mn"

    def f(x, w, bias, residual):
        return ((jax.nn.gelu(jnp.einsum(f"{left},{right}->{out}", x, w) / 8 + bias) + residual) ** 2).sum()

    assert_gradients(f, [[sizes[axis] for axis in axes] for axes in (left, right, "n", out)], seed)


@pytest.mark.parametrize("seed", range(12))
def test_products_side_by_side_in_many_blocks(seed):
    """They have unequal numbers of terms, and one operand is gathered, so that fetching ahead follows indices."""
    rng = np.random.default_rng(seed)
    batch, rows, columns, few, many = (
        int(rng.integers(*span)) for span in [(1, 4), (9, 70), (9, 90), (9, 30), (40, 99)]
    )
    ids = rng.integers(50, size=(batch, rows), dtype="int32")

    def f(x, v, table, w):
        return jnp.sin((x @ v + table[ids] @ w.T) / 8 + 1).sum()

    small = dict(NATIVE_BOX_TERMS=16, NATIVE_BAND_ROWS=12, NATIVE_LEAST_FETCHED=64, NATIVE_CHUNK_WORK=2000)
    with tuning.overridden(**small):
        assert_gradients(f, [(batch, rows, few), (few, columns), (50, many), (columns, many)], seed)


VIEWS = {
    "reversed": lambda x: x[::-1, ::-1],
    "strided": lambda x: x[::2, 1::2],
    "broadcast": lambda x: jnp.broadcast_to(x[:, :1], x.shape),
    "cut": lambda x: x[3:, 2:-2],
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_product_reads_views_in_place(view, seed):
    def f(x, w):
        return jnp.sin(view(x) @ view(w).T / 16).sum() + jnp.sin(view(x).T @ view(x) / 16).sum()

    assert_gradients(f, [(29, 140), (67, 140)], seed)


@pytest.mark.parametrize("vector_bits", WIDTHS)
@pytest.mark.parametrize(
    ("formula", "left", "right", "dtype"),
    [
        ("mk,ijk->mij", (8, 256), (16, 66, 256), "f4"),  # columns on two axes are padded past the operand's end
        ("mk,kij->mij", (40, 256), (256, 16, 72), "f4"),
        ("mk,kn->mn", (24, 2003), (2003, 28), "f4"),  # an epilogue's load that is the same at every column
        ("mk,kn->mn", (16, 3000), (3000, 9), "f8"),
    ],
)
def test_a_product_stays_within_its_buffers(formula, left, right, dtype, vector_bits):
    a, b = (np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype) for shape in (left, right))
    with jax.enable_x64():
        found = run_guarded(lambda a, b: jnp.einsum(formula, a, b), a, b, vector_bits=vector_bits)
    np.testing.assert_array_equal(found, np.einsum(formula, a, b))


def test_a_function_that_is_stored_in_the_nest_of_its_only_reader():
    def f(x, w, bias):
        return jnp.sin(jax.lax.conv_general_dilated(jnp.tanh(x), w, (1, 1), "SAME") / 20 + bias).sum()

    assert_gradients(f, [(2, 64, 54, 36), (3, 64, 2, 3), (1, 3, 1, 1)], 1)


def test_a_perceptron_stores_little_more_than_its_layers():
    """Each activation is computed from its layer's product wherever it is read."""
    x, w = jnp.ones((2048, 256)), jnp.ones((256, 256))
    f = lambda ws, x: functools.reduce(lambda x, w: jax.nn.gelu(x @ w + 1), ws, x).var()
    assert mj.prepare_gradient_cache(f, [w] * 4, x).memory_analysis().temp_size_in_bytes < 8 * x.nbytes


@pytest.mark.parametrize("formula", ["mk,kn->mn", "km,kn->mn", "nk,mk->mn"])
def test_an_operand_that_is_cut_from_joined_arrays(formula):
    """Its last block reaches into a piece that is not needed."""
    f = lambda a, b: jnp.einsum(formula, jnp.sin(jnp.concatenate([a, a @ a])[:100]), b)
    a, b = np.random.default_rng(0).standard_normal((2, 100, 100), "f4")
    np.testing.assert_allclose(run_guarded(f, a, b), np.einsum(formula, np.sin(a), b), atol=1e-4)


def dropped(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4)
    kept = jax.random.bits(jax.random.key(0), weights.shape, "uint32") > 2**30
    return jnp.einsum("bhqk,bkhd->bqhd", jnp.where(kept, weights / 0.75, 0), v)


def attention(**options):
    return lambda *arrays: jax.nn.dot_product_attention(*arrays, **options)


# The function, the lengths of queries and keys, the heads of keys, and the depth.
ATTENTION = {
    "plain": (attention(), 197, 197, 4, 24),
    "crossed": (attention(), 65, 333, 4, 17),
    "causal": (attention(is_causal=True), 257, 257, 4, 32),
    "grouped": (attention(is_causal=True), 130, 130, 2, 16),
    "padded": (attention(key_value_seq_lengths=np.int32([150, 3])), 150, 150, 4, 8),
    "sliding": (attention(local_window_size=(20, 0)), 400, 400, 4, 16),
    "biased": (attention(bias=np.cos(np.arange(4 * 129, dtype="f4")).reshape(1, 4, 1, 129)), 191, 129, 4, 16),
    "dropout": (dropped, 131, 140, 4, 20),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, seed):
    attend, queries, keys, heads, depth = ATTENTION[name]
    f, shapes = lambda *xs: jnp.sin(attend(*xs) + 1).sum(), [(2, queries, 4, depth), *[(2, keys, heads, depth)] * 2]
    assert "attention" in mj.explain(f, *(np.zeros(shape, "f4") for shape in shapes), argnums=(0, 1, 2)).rewrites
    assert_gradients(f, shapes, seed)


def test_a_row_that_is_discarded_keeps_its_nan_out_of_a_product():
    x, w = np.random.default_rng(0).standard_normal((2, 96, 96), "f4")
    x[5], is_kept = np.nan, np.arange(96)[:, None] != 5
    f = lambda w, x: jnp.where(is_kept, jnp.tanh(x @ w / 10), 0).sum()
    np.testing.assert_allclose(run_guarded(mj.grad(f), w, x), jax.grad(f)(w, np.nan_to_num(x)), atol=1e-4)
