"""Seeded random programs, with nested control flow, against finite differences and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same

pytestmark = pytest.mark.slow

SHAPE = (3, 4)


@jax.custom_jvp
def soft_square(x):
    return jnp.log1p(x * x)


soft_square.defjvp(lambda p, t: (soft_square(p[0]), 2 * p[0] / (1 + p[0] ** 2) * t[0]))


def normalised(a, axis):
    return (a - a.mean(axis, keepdims=True)) * lax.rsqrt(a.var(axis, keepdims=True) + 0.5)


def pooled(a):
    return lax.reduce_window(a, -jnp.inf, lax.max, (2, 2), (1, 1), "SAME")


def mutated(a, b, i):
    ref = jax.new_ref(a)
    ref[i % 3] *= b[0]
    return ref[...]


# Each maps two arrays of SHAPE and an integer, which may be traced, to another such array.
STEPS = [
    lambda a, b, i: a + b[0],
    lambda a, b, i: a * jnp.tanh(b),
    lambda a, b, i: a / (2 + jnp.sin(b)),
    lambda a, b, i: soft_square(a) - jax.nn.softplus(b),
    lambda a, b, i: jnp.maximum(a, b + 0.1) + jax.nn.relu(a - 0.05),
    lambda a, b, i: jnp.where(a > 0.02, b, jnp.cos(a)),
    lambda a, b, i: jnp.where((jnp.arange(3) != i % 3)[:, None], a @ b.T @ a / 8, b),
    lambda a, b, i: a.T.reshape(SHAPE) - b.max(1, keepdims=True),
    lambda a, b, i: jnp.concatenate([a[:, :1], b[::-1, 1:]], 1),
    lambda a, b, i: jnp.pad(a[1:, ::2], ((0, 1), (1, 1))) + b,
    lambda a, b, i: a.at[i % 3].set(a[(i + 1) % 3] * b[i % 2]),
    lambda a, b, i: a.at[jnp.array([0, 2, 0]) * (i % 2)].add(b / 2),
    lambda a, b, i: a * b[i % 3, jnp.array([3, 0, 3, 1])],
    lambda a, b, i: lax.dynamic_update_slice(a, lax.dynamic_slice(b, (i, 1), (2, 2)) ** 2, (1, i)),
    lambda a, b, i: jnp.cumsum(a, 1) / 3 + jnp.sort(b, 0),
    lambda a, b, i: jax.nn.softmax(a) * b + normalised(b, 0),
    lambda a, b, i: pooled(a) * jnp.linalg.norm(b + 1, axis=0) / 3,
    mutated,
]


def random_function(rng, depth):
    """A function like those in STEPS, and a twin for JAX in which no loop is a ``while_loop``."""
    plan = [(random_step(rng, depth), *rng.integers(2 + n, size=2)) for n in range(rng.integers(2, 4))]

    def run(twin, a, b, i):
        values = [a, b]
        for step, left, right in plan:
            values.append(step(twin, values[-1 - left // 2], values[right], i))
        return values[-1] + values[-2] / 2

    return run


def random_step(rng, depth):
    if depth == 0 or rng.random() < 0.45:
        step = STEPS[rng.integers(len(STEPS))]
        return lambda twin, *args: step(*args)
    f, g = random_function(rng, depth - 1), random_function(rng, 0)

    def scanned(twin, a, b, i):
        def body(carry, x):
            new = jnp.tanh(f(twin, carry[0], b * x, carry[2]))
            return (new, carry[0], carry[2] + 1), new[0]

        (_, before_last, _), rows = lax.scan(body, (a, jnp.ones(SHAPE), i), b[:, 0], reverse=depth % 2 == 0)
        return before_last + rows

    def looped(twin, a, b, i):
        step = lambda k, c: jnp.sin(f(twin, c, b, k))
        if twin:
            return lax.fori_loop(0, 2, lambda k, c: lax.cond(k < i % 3, step, lambda k, c: c, k, c), a)
        return lax.while_loop(lambda s: s[0] < i % 3, lambda s: (s[0] + 1, step(*s)), (0, a))[1]

    return rng.choice(
        [
            scanned,
            looped,
            lambda twin, a, b, i: lax.cond(a[0, 0] > 0.01, lambda: f(twin, a, b, i), lambda: g(twin, b, a, i)),
            lambda twin, a, b, i: jax.checkpoint(lambda a: f(twin, a, b, i))(a),
            lambda twin, a, b, i: jax.jit(lambda b, i: f(twin, a, b, i))(b, i),
        ]
    )


@pytest.mark.parametrize("seed", range(16))
def test_both_modes(seed, x64):
    rng = np.random.default_rng(seed)
    function = random_function(rng, depth=2)
    a, b, da, db, weights = rng.standard_normal((5, *SHAPE))
    config = mj.Config(strict=True, **({"loop_memory": 4000} if seed % 4 == 0 else {}))

    @jax.jit
    def results(a, b, i):
        ours = lambda a, b: function(False, a, b, i)
        pulled = mj.vjp(ours, a, b, config=config)[1](weights)
        return (
            pulled,
            mj.jvp(ours, (a, b), (da, db), config=config),
            jax.jvp(lambda *xs: function(True, *xs, i), (a, b), (da, db)),
        )

    pulled, (value, pushed), from_jax = results(a, b, 2)
    assert_same((value, pushed), from_jax, 1e-9, 1e-10)
    np.testing.assert_allclose(np.sum(pulled[0] * da + pulled[1] * db), np.sum(weights * pushed), 1e-9, 1e-10)
    up, down = (results(a + step * da, b + step * db, 2)[1][0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(pushed, (up - down) / 2e-6, 1e-5, 1e-6)
