"""Scientific programs in float64. Each builder returns ``(f, args)``, and ``f`` is differentiated in every argument.

``CLASSIC`` restates the problems on which Mooncake.jl compares Julia's AD systems, at its sizes. A problem written
with array operations takes ``xp``, so that PyTorch can run it too. The builders in ``LOOPS`` take a size.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def waves(x, xp=jnp):
    return xp.sin(xp.cos(xp.exp(x)))


def summed_by_while(function, x):
    def add_one(state):
        index, total = state
        return index + 1, total + function(x[index])

    return lax.while_loop(lambda state: state[0] < len(x), add_one, (0, 0.0))[1]


def mapped_in_place(x):
    flat = x.ravel()
    return lax.fori_loop(0, x.size, lambda i, out: out.at[i].set(waves(flat[i])), jnp.zeros(x.size)).sum()


def two_layers(outer, inner, targets, inputs, xp=jnp):
    hidden = inner @ inputs
    return xp.sum((targets - outer @ (hidden * (hidden >= 0))) ** 2)


def gaussian_process(points, values, noise, xp=jnp):
    count = len(points)
    factor = xp.linalg.cholesky(xp.exp(-((points[:, None] - points) ** 2) / 2) + noise * xp.eye(count))
    if xp is jnp:
        whitened = linalg.solve_triangular(factor, values, lower=True)
    else:
        whitened = xp.linalg.solve_triangular(factor, values[:, None], upper=False)[:, 0]
    return -(whitened @ whitened + count * math.log(2 * math.pi)) / 2 - xp.log(xp.diag(factor)).sum()


def log_normal_model():
    """The log density of a mean and a spread with truncated normal priors, given 100,000 log-normal draws."""
    draws = jnp.exp(1.5 + normal(100_000) / 2)
    mass = float(special.ndtr(4.5) - special.ndtr(-0.45))

    def log_normal(x, mean, spread):
        return -(((x - mean) / spread) ** 2 + math.log(2 * math.pi)) / 2 - jnp.log(spread)

    def density(free):
        fraction = special.expit(free)
        bounded = 0.1 + 9.9 * fraction
        prior = log_normal(bounded, 1.0, 2.0) - math.log(mass) + jnp.log(9.9 * fraction * (1 - fraction))
        return prior.sum() + (log_normal(jnp.log(draws), *bounded) - jnp.log(draws)).sum()

    return density, (normal(2),)


def repeated_product(pair, xp=jnp):
    product, factor = pair
    for _ in range(400):
        product = product * factor
    return product


CLASSIC = {
    "sum_1000": lambda: (lambda x, xp=jnp: xp.sum(x), (normal(1000),)),
    "_sum_1000": lambda: (lambda x: summed_by_while(lambda v: v, x), (normal(1000),)),
    "sum_sin_1000": lambda: (lambda x, xp=jnp: xp.sin(x).sum(), (normal(1000),)),
    "_sum_sin_1000": lambda: (functools.partial(summed_by_while, jnp.sin), (normal(1000),)),
    "kron_sum": lambda: (lambda x, y, xp=jnp: xp.kron(x, y).sum(), (normal(20, 20), normal(40, 40))),
    "kron_view_sum": lambda: (
        lambda x, y, xp=jnp: xp.kron(x[:20, :20], xp.triu(y)).sum(),
        (normal(40, 30), normal(40, 40)),
    ),
    "naive_map_sin_cos_exp": lambda: (mapped_in_place, (normal(10, 10),)),
    "map_sin_cos_exp": lambda: (lambda x: lax.map(waves, x.ravel()).sum(), (normal(10, 10),)),
    "broadcast_sin_cos_exp": lambda: (lambda x, xp=jnp: waves(x, xp).sum(), (normal(10, 10),)),
    "simple_mlp": lambda: (two_layers, (normal(128, 256), normal(256, 128), normal(128, 70), normal(128, 70, seed=1))),
    "gp_lml": lambda: (gaussian_process, (np.arange(128) / 5, normal(128), np.float64(1))),
    "turing_broadcast_benchmark": log_normal_model,
    "large_single_block": lambda: (repeated_product, (np.array([0.9, 0.99]),)),
}


def recurrence(size):
    """A step reads two elements of the carried array and overwrites one."""

    def step(i, y):
        return y.at[i].set(jnp.sin(y[i - 1]) * y[i] + 0.5)

    return lambda x: lax.fori_loop(1, size, step, x).sum(), (normal(size),)


def branchy_reads(size):
    """A step reads one element, in either of two branches."""

    def f(x):
        def step(i, total):
            return lax.cond(x[i] > 0, lambda: total + x[i] ** 2, lambda: total - x[i])

        return lax.fori_loop(0, size, step, 0.0)

    return f, (normal(size),)


def state_table(size):
    """A step fills one 10x10 entry of a carried table from the entry before."""

    def f(first, weights):
        def step(i, table):
            return table.at[i].set(jnp.tanh(table[i - 1] @ weights))

        return lax.fori_loop(1, size, step, jnp.zeros((size, 10, 10)).at[0].set(first)).sum()

    return f, (normal(10, 10), normal(10, 10, seed=1) / 4)


def many_slices(size):
    """No loop: 300 short slices of one long array."""
    return lambda x: sum(jnp.sin(x[start : start + 3]).sum() for start in range(0, 2100, 7)), (normal(size),)


def long_while(size):
    """Euler steps up to a time that depends on an argument."""

    def f(rate, start):
        def step(state):
            time, y = state
            return time + 1 / size, y + jnp.sin(y * rate) / size

        return lax.while_loop(lambda state: state[0] < rate + 0.3, step, (0.0, start))[1].sum()

    return f, (np.float64(0.7), normal(4))


def alignment(size):
    """Nested loops fill a table of about ``size`` cells, each from three neighbours, as in soft time warping."""
    side = math.isqrt(size)

    def f(costs):
        def cell(i, j, table):
            near = jnp.exp(-table[i - 1, j]) + jnp.exp(-table[i, j - 1]) + jnp.exp(-table[i - 1, j - 1])
            return table.at[i, j].set(costs[i, j] - jnp.log(near))

        return lax.fori_loop(1, side, lambda i, t: lax.fori_loop(1, side, functools.partial(cell, i), t), costs)[-1, -1]

    return f, (1 + normal(side, side) / 4,)


def sparse_solve(size):
    """Substitution with a sparse triangular matrix, whose row lengths and columns come from data."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 7, size) * (np.arange(size) > 0)
    starts = jnp.asarray(np.concatenate([[0], np.cumsum(lengths)]))
    columns = jnp.asarray((np.repeat(np.arange(size), lengths) * rng.random(lengths.sum())).astype(int))

    def f(entries, right):
        def row(i, y):
            known = lax.fori_loop(starts[i], starts[i + 1], lambda k, dot: dot + entries[k] * y[columns[k]], 0.0)
            return y.at[i].set(jnp.tanh(y[i] - known))

        return lax.fori_loop(0, size, row, right).sum()

    return f, (normal(len(columns)) / 3, normal(size))


# Each with its usual size.
LOOPS = {
    recurrence: 20_000,
    branchy_reads: 20_000,
    state_table: 2_000,
    many_slices: 100_000,
    long_while: 1_000_000,
    alignment: 10_000,
    sparse_solve: 10_000,
}
