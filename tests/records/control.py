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


RECORDS = [
    Record("cond", branches, [(X, normal(3, seed=1), np.int32(1))]),
    Record("scan unmasked", recurrent, [(normal(32), normal(32, 32) / 6, normal(3, 32))]),
    Record("scan mooncake_in_order mooncake_cpu_form", in_place, [(complex_normal(64),)]),
    Record("while", repeated, [(X, 0.7, jnp.int32(3))], jax_differentiates=False),
]
