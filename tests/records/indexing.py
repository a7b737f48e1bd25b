import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Record, complex_normal, normal

X, Z = normal(4, 3), complex_normal(4, 3)
REPEATED = np.array([2, 0, 2, 7, 2], np.int32)  # one is out of bounds
ROWS = normal(5, 3, seed=1)
WITH_ZEROS = ROWS * np.array([[0, 1, 0], [1, 0, 1], [1, 1, 0], [1, 1, 1], [1, 1, 1]])


def slices(x, i):
    window = lax.dynamic_slice(x, (i, 1), (2, 2))
    return x[1:, ::2] ** 2, window**2, lax.dynamic_update_slice(x, window * window, (0, i)) ** 2


def gathers(x, i):
    filled = x.at[i].get(mode="fill", fill_value=2.0)
    return filled**2, x.at[:, i].get(mode="clip") ** 2, jnp.take_along_axis(x, i[:4, None] % 3, 1) ** 2


def scatter(*methods):
    return lambda x, i, updates: [getattr(x.at[i], method)(updates) ** 2 for method in methods]


RECORDS = [
    Record("slice dynamic_slice dynamic_update_slice", slices, [(X, 3)]),
    Record("gather", gathers, [(Z, REPEATED)]),
    Record("scatter scatter-add scatter-sub", scatter("set", "add", "subtract"), [(X, REPEATED, ROWS)]),
    Record("scatter-min scatter-max", scatter("min", "max"), [(X, REPEATED, ROWS)]),
    Record("scatter-mul", scatter("multiply"), [(Z, REPEATED, WITH_ZEROS * (1 + 2j))], jax_differentiates=False),
]
