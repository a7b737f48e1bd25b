"""Products with looked-up rows, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


TABLE, W = normal(12, 64), normal(64, 96) / 8
IDS = np.random.default_rng(0).integers(0, 10, (16, 20))


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.nanmax(np.abs(b), initial=1))


def recurrent(table, w, ids):
    def step(h, x):
        h = jnp.tanh(jnp.concatenate([x, h], -1) @ jnp.concatenate([w, w.T @ w / 8]))
        return h, h

    return lax.scan(step, jnp.zeros((16, 96)), table[ids].swapaxes(0, 1))[1]


SPELLINGS = {
    "index": lambda table, w, ids: table[ids] @ w,
    "take": lambda table, w, ids: jnp.take(table, ids, 0) @ w,
    "negative": lambda table, w, ids: table[-ids] @ w,
    "moved": lambda table, w, ids: table[ids].swapaxes(0, 1)[::-1] @ w,
    "transposed weights": lambda table, w, ids: jnp.einsum("bti,oi->bto", table[ids], w.T),
    "shared": lambda table, w, ids: (rows := table[ids]) @ w + rows.sum(-1, keepdims=True),
    "joined": lambda table, w, ids: (
        jnp.concatenate([table[ids], jnp.cos(table)[ids // 2]], -1) @ jnp.vstack([w, -2 * w])
    ),
    "in a scan": recurrent,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_table_is_multiplied_before_the_lookup(name):
    loss = lambda table, w, ids: jnp.sin(SPELLINGS[name](table, w, ids)).sum()
    assert "product_before_lookup" in str(mj.explain(loss, TABLE, W, IDS, argnums=(0, 1)))
    assert_close(*(jax.jit(ad.value_and_grad(loss, (0, 1)))(TABLE, W, IDS) for ad in (mj, jax)))


@pytest.mark.parametrize(
    "rows",
    [
        lambda table, ids: table.at[ids + 5].get(mode="fill", fill_value=2.0),
        lambda table, ids: table[ids][..., ::-1],
        lambda table, ids: jnp.tile(table, (30, 1))[ids],
    ],
    ids=["filled with a number", "reversed rows", "large table"],
)
def test_other_lookups_stay_first(rows):
    loss = lambda table, w: jnp.sin(rows(table, IDS) @ w).sum()
    assert "product_before_lookup" not in str(mj.explain(loss, TABLE, W, argnums=(0, 1)))
    assert_close(*(jax.jit(ad.value_and_grad(loss, (0, 1)))(TABLE, W) for ad in (mj, jax)))


def test_a_row_that_is_not_read_or_is_discarded_may_be_nan():
    def loss(table, w, ids):
        return jnp.where((ids != 3)[..., None], jnp.sin(jnp.sqrt(table)[ids] @ w), 0).sum()

    clean = abs(TABLE) + 1
    spoilt = np.where(np.isin(np.arange(12), (3, 11))[:, None], -1, clean).astype(np.float32)
    assert_close(jax.jit(mj.grad(loss, (0, 1)))(spoilt, W, IDS), jax.grad(loss, (0, 1))(clean, W, IDS))


def test_an_index_out_of_range_spoils_the_weights_gradient():
    loss = lambda table, w, ids: (jnp.take(table, ids, 0) @ w).sum()
    ours, theirs = (jax.jit(ad.grad(loss, (0, 1)))(TABLE, W, IDS + 3) for ad in (mj, jax))
    assert np.isnan(ours[1]).all()
    assert_close(ours, theirs)


def test_second_order_under_vmap():
    loss = lambda w, ids: jnp.sin(jnp.asarray(TABLE)[ids] @ w).sum()
    norm = lambda ad: lambda w: jnp.square(jax.vmap(ad.grad(loss), (None, 0))(w, np.stack([IDS, IDS[::-1] // 2]))).sum()
    assert_close(jax.jit(mj.grad(norm(mj)))(W), jax.jit(jax.grad(norm(jax)))(W))
