import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from . import Record, complex_normal, normal, uniform

X = normal(2, 7)
PAIRS = {"window_dimensions": (1, 3), "window_strides": (1, 2), "padding": ((0, 0), (1, 1))}
UNDILATED = {"base_dilation": (1, 1), "window_dilation": (1, 1)}


def pool(start, reducer, **dilations):
    return lambda x: lax.reduce_window(x, np.asarray(start, x.dtype), reducer, *PAIRS.values(), **dilations)


def reference(start, reduce):
    def function(x):
        padded = np.pad(x, PAIRS["padding"], constant_values=start)
        return reduce(np.lib.stride_tricks.sliding_window_view(padded, 3, axis=1)[:, ::2], axis=-1)

    return function


def value_at_maximum(keys, values, start):
    def keep_larger(a, b):
        return tuple(jnp.where(a[0] >= b[0], x, y) for x, y in zip(a, b))

    return lax.reduce_window((keys, values), (start - 100, start), keep_larger, *PAIRS.values())


RECORDS = [
    Record("reduce_window_sum pool", pool(0, lax.add), [(X,), (complex_normal(2, 7),)], reference(0, np.sum)),
    Record(
        "reduce_window_max pool", pool(-np.inf, lax.max), [(X,)], reference(-np.inf, np.max), [((X[0],), TypeError)]
    ),
    Record("reduce_window_min", pool(np.inf, lax.min), [(X,)], reference(np.inf, np.min)),
    Record(
        "reduce_window",
        pool(1, lax.mul),
        [(uniform(-2, 2, 2, 7).round(),)],
        reference(1, np.prod),
        label="product",
        jax_differentiates=False,
    ),
    Record(
        "reduce_window",
        value_at_maximum,
        [(X, normal(2, 7, seed=1), normal())],
        label="variadic",
        jax_differentiates=False,
    ),
    Record(
        "select_and_gather_add",
        lambda t, x: primitives.select_and_gather_add_p.bind(t, x, select_prim=primitives.ge_p, **PAIRS, **UNDILATED),
        [(normal(2, 7, seed=1), X)],
    ),
    Record(
        "select_and_scatter_add",
        lambda dy, x: primitives.select_and_scatter_add_p.bind(dy, x, select_prim=primitives.le_p, **PAIRS),
        [(normal(2, 4), X)],
    ),
]
