import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Record, complex_normal, normal

X = normal(3)


def branches(x, y, which):
    return lax.switch(which, [lambda: (x * y, y), lambda: (jnp.sin(x[which]) * y, x), lambda: (y, 2 * y)])


def recurrent(h, w, xs):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return h, h[0] * x

    return lax.scan(step, h, xs, reverse=True)


def repeated(x, rate, count):
    return lax.fori_loop(0, count, lambda i, y: jnp.sin(y * rate) + x[i], x)


def in_place(x):
    return lax.fori_loop(1, 5, lambda i, y: y.at[i].set(jnp.sin(y[i - 1]) * y[i]), x)


def projected(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + x @ w), None), xs[0], xs)[0]


def ragged(table, count):
    """An inner loop of unknown length reads a large array that the outer one changes."""

    def row(i, table):
        return table.at[i].set(lax.fori_loop(0, i % count, lambda k, y: jnp.sin(y + table[k]), table[i]))

    return lax.fori_loop(0, 4, row, table)[:4]


RECORDS = [
    Record("scan", projected, [(normal(3, 3), normal(4, 3))], label="hoisted"),
    Record("scan", ragged, [(normal(512), np.int32(3))], label="flattened", jax_differentiates=False),
    Record("cond", branches, [(X, normal(3, seed=1), np.int32(1))]),
    Record("scan unmasked", recurrent, [(normal(32), normal(32, 32) / 6, normal(3, 32))]),
    Record("scan mooncake_in_order mooncake_cpu_form", in_place, [(complex_normal(64),)]),
    Record("while", repeated, [(X, 0.7, jnp.int32(3))], jax_differentiates=False),
]
