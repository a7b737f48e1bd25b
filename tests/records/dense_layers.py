import jax.numpy as jnp

from . import Record, normal


def block(x, up, down):
    """Just large enough, in float32, to run in chunks."""
    rows = jnp.linspace(0.5, 1.5, 6144, dtype=x.dtype)[:, None] * x
    return (jnp.tanh(rows @ up) @ down).mean(0)


def embedded(table, w):
    return jnp.tanh(table[jnp.arange(1024) % 3] @ w).mean(0)


RECORDS = [
    Record("feed_forward", block, [(normal(2), normal(2, 256), normal(256, 2) / 16)]),
    Record("product_of_rows", embedded, [(normal(4, 64), normal(64, 16) / 8)]),
]
