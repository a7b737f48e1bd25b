"""Loops that touch a few elements of a large array at each step: the gradient must do the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal
from tests.rules.control.loops.oracle import whole_array_passes

pytestmark = pytest.mark.usefixtures("x64")

SIZE, STEPS = 6000, 12
ORDER = np.random.default_rng(0).integers(0, 30, (STEPS, 3))


def advance(i, y):
    return y.at[i].set(jnp.sin(y[i - 1]) * y[i] + 0.5)


def recurrence(x, n):
    return lax.fori_loop(1, STEPS, advance, x).sum()


def traced_bound(x, n):
    return lax.fori_loop(1, n, advance, x)[:20].sum()


def reads_in_branches(x, n):
    def step(i, total):
        return lax.cond(x[i] > 0, lambda: total + x[i] * x[i + 1], lambda: jnp.sin(total) - x[i])

    return lax.fori_loop(0, STEPS, step, 0.0)


def writes_in_branches(x, n):
    def step(i, y):
        return lax.cond(y[i] > 0, lambda: advance(i, y), lambda: y)

    return lax.fori_loop(1, STEPS, step, x).sum()


def reads_in_inner_loops(x, n):
    def step(i, total):
        inner = lambda: lax.fori_loop(0, i % 4, lambda j, s: jnp.sin(s) + x.reshape(-1, 4)[i, j] ** 2, total)
        return lax.fori_loop(0, 3, lambda j, s: s * x[i + j], jnp.sin(lax.cond(x[i] > 0, inner, lambda: total)))

    return lax.fori_loop(0, STEPS, step, 0.5)


def table_in_nested_scans(x, n):
    def row(i, table):
        scale = lax.fori_loop(0, 3, lambda j, s: jnp.sin(s + table[i - 1, j]), jnp.sin(table[i, 0]))
        cell = lambda j, table: table.at[i, j].set(jnp.sin(table[i - 1, j] * table[i, j - 1]) + scale)
        return lax.fori_loop(1, 4, cell, table)

    return lax.fori_loop(1, STEPS, row, x.reshape(-1, 4)).sum()


def indices_from_data(x, n):
    def step(y, at):
        y = y.at[at].set(jnp.sin(y[at + 1]))
        return y.at[at + 2].add(y[at] ** 2).at[at].max(y[at + 3] * 0.9), y[at[0]]

    y, seen = lax.scan(step, x, ORDER)
    return y.sum() + seen.sum()


def views(x, n):
    def step(i, y):
        return y.at[0, i].set(jnp.sin(y[0][i - 1]) * y.T[i, 0] + (y * x.reshape(1, -1)).ravel()[i - 20] + y[0, 2:][i])

    return lax.fori_loop(1, STEPS, step, x[None]).sum()


def references(x, n):
    y, weights = jax.new_ref(x), jax.new_ref(2 * x)

    def step(i, _):
        y[i] = jnp.sin(y[i - 1]) * y[i] + weights[i]

    lax.fori_loop(1, STEPS, step, None)
    return y[...].sum()


@jax.jit
def shared(i, y):
    for _ in range(4):
        y = advance(i, y)
    return y


def calls(x, n):
    return lax.fori_loop(1, STEPS, lambda i, y: shared(i + 1, shared(i, y)), x).sum()


def ragged_inner_loop(x, n):
    def row(i, y):
        total = lax.fori_loop(0, i % 4, lambda j, s: s + jnp.sin(y[i - j]) * x[j], 0.0)
        return lax.fori_loop(0, i % 3, lambda j, y: advance(i + j, y), y.at[i].add(jnp.sin(total)))

    return lax.fori_loop(3, STEPS, row, x).sum()


def ragged_under_a_branch(x, n):
    def row(state, at):
        def tangle(a, b):
            mix = lambda _, pair: lax.fori_loop(0, at[1] % 3, lambda j, p: (advance(j + 1, p[0]), p[1]), pair)
            a, b = lax.fori_loop(0, 2, mix, (a, b))
            return a, b.at[at[2]].set(jnp.sin(a[1] * b[1]))

        a, b = lax.cond(at[0] % 2, tangle, lambda a, b: (a, advance(2, b)), *state)
        return (a, b), jnp.sin(a[2] * b[at[2]])

    (a, b), seen = lax.scan(row, (x, 2 * x), ORDER, reverse=True)
    return a @ b + seen.sum()


PROGRAMS = [
    recurrence,
    traced_bound,
    reads_in_branches,
    writes_in_branches,
    reads_in_inner_loops,
    table_in_nested_scans,
    indices_from_data,
    views,
    references,
    calls,
    ragged_inner_loop,
    ragged_under_a_branch,
]


@pytest.mark.parametrize("f", PROGRAMS)
def test_no_step_of_the_gradient_passes_over_the_array(f):
    x, direction = normal(SIZE), normal(SIZE, seed=1)
    gradient = jax.jit(mj.grad(f)).lower(x, STEPS).compile()
    slope = jax.jit(lambda x, n: jax.jvp(lambda x: f(x, n), (x,), (direction,))[1])(x, STEPS)
    assert_same(gradient(x, STEPS) @ direction, slope, rtol=1e-10)
    assert whole_array_passes(gradient, SIZE) == []
