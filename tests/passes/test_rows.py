"""Computing only the rows that are read, and a vocabulary head's logits a block at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj

pytestmark = pytest.mark.usefixtures("x64")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape) / 3


def assert_rewritten(pattern, loss, *args, is_expected=True):
    argnums = tuple(range(len(args)))
    assert (pattern in mj.explain(loss, *args, argnums=argnums).rewrites) == is_expected
    found, expected = (jax.jit(ad.value_and_grad(loss, argnums))(*args) for ad in (mj, jax))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12), found, expected)


def block(x, w):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
    x = x + jnp.where(kept, jax.nn.gelu(jax.nn.standardize(x) @ w + w[0]) @ w.T, 0)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) + jnp.arange(x.shape[1])[:, None]


READS = {
    "first": lambda y: y[:, 0],
    "a few in the middle": lambda y: y[:, 3:6],
    "one example": lambda y: y[1],
    "after a transpose": lambda y: y.transpose(2, 0, 1)[..., -1],
    "after splitting the heads": lambda y: y.reshape(4, 11, 2, 4)[:, :2],
}


@pytest.mark.parametrize("read", READS)
def test_rows_that_are_read(read, tuned):
    tuned(ROWS_LEAST_SIZE=64)
    loss = lambda x, w: jnp.sin(READS[read](block(x, w))).sum()
    assert_rewritten("rows_that_are_read", loss, normal(4, 11, 8), normal(8, 16))


@pytest.mark.parametrize("after", [lambda y: y[:, 0] + y.mean(1), lambda y: (y - y.mean(1, keepdims=True))[:, 0]])
def test_rows_that_are_all_needed(after, tuned):
    tuned(ROWS_LEAST_SIZE=64)
    loss = lambda x, w: jnp.sin(after(block(x, w))).sum()
    assert_rewritten("rows_that_are_read", loss, normal(4, 11, 8), normal(8, 16), is_expected=False)


KEPT = np.array([True, False, True, True])[:, None, None]
POOLS = {
    "of tokens": lambda x, y, w: (x + (y + w[0])).mean(1),
    "of an image": lambda x, y, w: (x - y).reshape(4, 11, 2, 4).transpose(1, 0, 2, 3).mean((0, 1)),
    "scaled, with whole examples dropped": lambda x, y, w: (x + -y * w[1] / 0.75 * KEPT).sum(1),
    "with a term for each place": lambda x, y, w: (y + x[:1]).sum((0, 1)),
    "of columns": lambda x, y, w: (y * x[..., :1] + 1).sum(2),
    "of two layers": lambda x, y, w: (y + jnp.cos(x) @ w.T).sum(1, keepdims=True),
}
NOT_LINEAR = {
    "weighted": lambda x, y, w: (y * x).sum(1),
    "squared": lambda x, y, w: (y * y).sum(1),
    "inverted": lambda x, y, w: (2 / (y + 9)).sum(1),
    "masked by row": lambda x, y, w: jnp.where(x > 0, y, 0).sum(1),
    "also read whole": lambda x, y, w: y.sum(1) + y.max(1),
    "rows and columns": lambda x, y, w: y.sum((1, 2)),
}


@pytest.mark.parametrize("name", POOLS | NOT_LINEAR)
def test_sum_before_product(name, tuned):
    tuned(ROWS_LEAST_SIZE=64)
    loss = lambda x, w: jnp.sin((POOLS | NOT_LINEAR)[name](x, jnp.tanh(x) @ w, w)).sum()
    assert_rewritten("sum_before_product", loss, normal(4, 11, 8), normal(8, 8), is_expected=name in POOLS)


LABELS = np.random.default_rng(0).integers(0, 200, (3, 23))
PRESENT = np.arange(23) < np.array([[23], [9], [15]])
HEADS = {
    "by logsumexp, shifted": lambda z: (
        jax.nn.logsumexp(z := z[:, :-1], -1) - jnp.take_along_axis(z, LABELS[:, 1:, None], -1)[..., 0]
    ).mean(),
    "by log_softmax, masked": lambda z: (
        -jnp.where(PRESENT, jnp.take_along_axis(jax.nn.log_softmax(z), LABELS[..., None], -1)[..., 0], 0).sum()
    ),
    "by one_hot, smoothed": lambda z: (
        -((jax.nn.log_softmax(z) * (0.9 * jax.nn.one_hot(LABELS, 200) + 0.0005)).sum(-1) * PRESENT).sum()
    ),
    "by a product with the labels": lambda z: (
        -jnp.einsum("btv,btv->bt", jax.nn.log_softmax(z), jax.nn.one_hot(LABELS, 200)).sum()
    ),
    "all axes at once": lambda z: -(jax.nn.log_softmax(z) * jax.nn.one_hot(LABELS, 200)).sum(),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_tied_vocabulary_head(head, tuned):
    tuned(LOGITS_LEAST_BYTES=2**16, LOGITS_BLOCK_BYTES=2**14, ROWS_LEAST_SIZE=64)
    loss = lambda table, bias: HEADS[head](jnp.tanh(table[LABELS]) @ table.T + bias)
    assert_rewritten("logits_in_blocks", loss, normal(200, 8), normal(200))


def test_the_memory_of_a_large_head():
    def loss(hidden, table, ids):
        return -jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), ids[..., None], -1).mean()

    shapes = [jax.ShapeDtypeStruct(*each) for each in [((4, 2048, 256), "f4"), ((32000, 256), "f4"), ((4, 2048), "i4")]]
    with jax.enable_x64(False):
        memory = jax.jit(mj.value_and_grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 2048 * 32000 * 4 / 4


def test_the_scores_of_a_long_sequence_are_not_taken_for_logits():
    def loss(x, w):
        x = (x @ w).reshape(4, 4096, 4, 16)
        return jnp.square(jax.nn.dot_product_attention(x, x, x, is_causal=True)).sum((1, 2, 3)).sum()

    shapes = jax.ShapeDtypeStruct((4, 4096, 64), "f4"), jax.ShapeDtypeStruct((64, 64), "f4")
    rewrites = mj.explain(loss, *shapes).rewrites
    assert "attention" in rewrites and "logits_in_blocks" not in rewrites


def test_a_scaling_that_is_spelt_as_a_product():
    loss = lambda x, scales: jnp.sin(jnp.einsum("bhqk,kh->bhqk", x, scales)).sum()
    assert_rewritten("product_without_sum", loss, normal(2, 3, 4, 5), normal(5, 3))
