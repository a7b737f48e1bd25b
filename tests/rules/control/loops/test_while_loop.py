import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records import normal

from .oracle import agrees_with_jax, strategies

pytestmark = pytest.mark.usefixtures("x64")

SCALAR = jax.ShapeDtypeStruct((), np.float64)


def drift(x, rate, count):
    """Each step's slope differs, and is near 1, so that a step that is missed or repeated shows."""
    return lax.fori_loop(0, count, lambda i, x: x + jnp.sin(rate * x + i) / 100, x).sum()


def primitives(f, *args):
    return {eqn.primitive.name for eqn in equations(jax.make_jaxpr(mj.grad(f))(*args))}


@pytest.mark.parametrize("budget", [64, 400, 2**30])
def test_every_number_of_steps(budget):
    args = normal(2), 0.7
    ours = jax.jit(mj.grad(drift, (0, 1), config=mj.Config(loop_memory=budget)))
    theirs = jax.jit(jax.jacfwd(drift, (0, 1)))
    for count in [*range(130), 1023, 1024, 1025, 5000]:
        assert_same(ours(*args, count), theirs(*args, count), rtol=1e-9, atol=1e-12)


def test_millions_of_steps_in_little_memory():
    def f(x, count):
        return lax.fori_loop(0, count, lambda _, x: x - x * x / count, x)

    gradient = jax.jit(mj.grad(f, config=mj.Config(loop_memory=2**14))).lower(1.0, 1).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 2**15
    assert_same(gradient(1.0, 2_000_000), 0.25, rtol=1e-5)  # x' = -x**2 takes x to x / (1 + x)


def test_vmap_with_a_count_for_each_example():
    args = normal(4, 2), normal(4), np.array([0, 70, 3, 18])
    config = mj.Config(loop_memory=1000)
    agrees_with_jax(drift, *args, config=config, batched=True)
    agrees_with_jax(lambda *args: jnp.sin(jax.vmap(drift)(*args)).sum(), *args, config=config)


def test_a_finished_example_is_not_spoilt_by_the_steps_that_it_sits_out():
    f = lambda x: lax.while_loop(lambda x: x > 0, lambda x: jnp.sqrt(x) - 2, x)
    x, expected = np.array([-1.0, 1.0, 9.0]), np.array([1, 0.5, 1 / 12])
    found = jax.jit(lambda x: [jax.vmap(mj.grad(f))(x), mj.grad(lambda x: jax.vmap(f)(x).sum())(x)])(x)
    assert_same(found, [expected, expected])


def test_nested():
    def f(x, count):
        return lax.fori_loop(0, count, lambda i, x: jnp.sin(x) * drift(x, x[0], 25 * i) / 2, x).sum()

    agrees_with_jax(f, normal(2), 5)


def test_random_keys_are_saved_by_loops_and_branches():
    noisy = jax.checkpoint(lambda x, key: jnp.sin(x * jax.random.normal(key, x.shape)))

    def f(x, count):
        def step(i, state):
            key, used = jax.random.split(state[0])
            return key, lax.cond(i % 2, lambda x: noisy(x, jax.random.split(used)[0]), jnp.cos, state[1])

        key, x = lax.fori_loop(0, count, step, (jax.random.key(0), x))
        return step(count, (key, x))[1].sum()

    agrees_with_jax(f, normal(2), 5)
    jax.eval_shape(jax.vmap(mj.grad(f)), normal(3, 2), np.arange(3))


def test_second_order_under_vmap():
    def curvature(outer, inner):
        return jax.vmap(outer(inner(lambda x, count: drift(x, x, count))), (None, 0))(0.3, np.array([0, 2, 9]))

    ours, theirs = jax.jit(lambda: (curvature(mj.grad, mj.grad), curvature(jax.jacfwd, jax.jacfwd)))()
    assert_same(ours, theirs, rtol=1e-9)


def test_inside_shard_map():
    def f(x, rate):
        own = lambda x, rate: drift(x, rate, (3 * jnp.abs(x[0]) + 2).astype(int))[None]
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        return jnp.sin(
            jax.shard_map(own, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))(x, rate)
        ).sum()

    agrees_with_jax(f, normal(4), 0.7)


def test_a_loop_with_no_steps_discards_its_constants():
    def f(x, w, count):
        root = jnp.sqrt(w)
        return lax.fori_loop(0, count, lambda _, x: x * (root + jnp.log(w)), x).sum()

    assert_same(jax.jit(mj.grad(f, (0, 1)))(np.ones(2), np.zeros(2), 0), (np.ones(2), np.zeros(2)))


@pytest.mark.parametrize(
    ("start", "goes_on", "stride", "is_counted"),
    [
        (0, lambda i: i < 5, 1, True),
        (1, lambda i: i <= 7, 3, True),
        (9, lambda i: i > 2, -2, True),
        (3, lambda i: 9 >= i, 2, True),  # noqa: SIM300
        (5, lambda i: i < 2, 1, True),
        (0, lambda i: i * i < 10, 1, False),
        (np.int8(0), lambda i: i < 126, 100, False),  # it wraps round before it gets there
    ],
)
def test_a_counted_loop_is_a_scan(start, goes_on, stride, is_counted):
    def f(x):
        return lax.while_loop(lambda s: goes_on(s[0]), lambda s: (s[0] + stride, s[1] * x), (start, x))[1]

    assert ("while" not in primitives(f, 1.0)) == is_counted
    if is_counted:
        steps = next(count for count in range(20) if not goes_on(start + count * stride))
        assert jax.jit(mj.grad(f))(1.0) == steps + 1


def test_a_linear_loop_keeps_only_its_count():
    f = lambda x: lax.fori_loop(0, x.argmax(), lambda i, total: total / 2 + x[i], 0.0)
    assert "keeps only the number of steps" in strategies(f, normal(9))


def test_effects_happen_once_and_in_order():
    seen = []

    def f(x):
        def announce(what, i):
            jax.debug.callback(lambda i: seen.append((what, int(i))), i, ordered=True)
            return i

        step = lambda s: (announce("body", s[0]) + 1, jnp.sin(s[1]))
        return lax.while_loop(lambda s: announce("test", s[0]) < 20, step, (0, x))[1]

    jax.block_until_ready(jax.jit(mj.grad(f, config=mj.Config(loop_memory=100)))(0.5))
    jax.effects_barrier()
    assert seen == [(what, i) for i in range(21) for what in ("test", "body")][:-1]


def test_a_step_that_needs_an_effect_is_taped_or_refused():
    draws = iter(range(2, 100))

    def f(x, count):
        return lax.fori_loop(0, count, lambda _, x: x * io_callback(lambda: float(next(draws)), SCALAR), x)

    gradient = jax.jit(mj.grad(f, config=mj.Config(loop_memory=32)))
    assert gradient(1.0, 4) == 2 * 3 * 4 * 5
    with pytest.raises(Exception, match="took 5 steps, but with loop_memory=32 its tape holds 4"):
        jax.block_until_ready(gradient(1.0, 5))
