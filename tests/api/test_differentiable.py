"""Under mj.differentiable, JAX's transforms run this engine."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations

X = np.float32([0.5, -0.8, 1.3])


def power(x, count):
    """``x ** 3``, by a loop that JAX cannot reverse."""
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] * x), (0, jnp.ones_like(x)))[1]


def guarded_root(x):
    """JAX's gradient is NaN where ``x`` is negative."""
    return jnp.where(x > 0, jnp.sqrt(x), x).sum()


GUARDED_SLOPE = np.float32([0.5 / 0.5**0.5, 1, 0.5 / 1.3**0.5])
WAYS = {
    "eager": lambda f: jax.grad(f),
    "jit outside": lambda f: jax.jit(jax.grad(f)),
    "jit inside": lambda f: jax.grad(jax.jit(f)),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "vmap inside": lambda f: jax.jit(jax.grad(lambda x: jax.vmap(f)(x).sum())),
    "vmap outside": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "scan": lambda f: jax.jit(jax.grad(lambda x: lax.map(f, x).sum())),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(f)),
    "mj": lambda f: jax.jit(mj.grad(f)),
}


@pytest.mark.parametrize("way", WAYS)
def test_our_rules_run(way):
    assert_same(WAYS[way](mj.differentiable(guarded_root))(X), GUARDED_SLOPE)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_closures_keywords_and_static_values(wrap):
    def outer(x):
        @mj.differentiable
        def f(name, *, scale, times=1):
            return scale * times * guarded_root(x), {"name": name.upper(), "count": times, "signs": x > 0}

        value, aux = f("text", scale=x[0] * 0 + 1, times=2)
        assert (aux["name"], aux["count"]) == ("TEXT", 2)
        return value, aux["signs"]

    assert_same(wrap(jax.grad(outer, has_aux=True))(X), (2 * GUARDED_SLOPE, X > 0))


def test_python_may_branch_on_values_outside_jit():
    f = mj.differentiable(lambda x: x * x if x > 0 else 3 * x)
    assert (jax.grad(f)(2.0), jax.grad(f)(-2.0), f(2.0)) == (4, 3, 4)


def with_infinite_aux(x, y):
    return jnp.sum(x * x), (jnp.log(x), jnp.sqrt(y))


def on_each_platform(x, y):
    square = mj.primitive(jnp.square)
    mj.staged_rrule(square)(lambda sig: sig.note(sig.platform))
    return square(x).sum(), (jnp.log(x), jnp.sqrt(y))


@pytest.mark.parametrize(
    "f",
    [
        with_infinite_aux,
        on_each_platform,
        lambda x, y: lax.cond(y == 0, with_infinite_aux, lambda x, y: (y, (x, y)), x, y),
        lambda x, y: lax.scan(lambda total, x: (total + x * x, jnp.log(x)), 0.0, x),
        jax.checkpoint(with_infinite_aux),
    ],
    ids=["plain", "platforms", "cond", "scan", "checkpoint"],
)
def test_an_auxiliary_output_with_an_infinite_slope_is_harmless(f):
    gradient, _ = jax.jit(jax.grad(mj.differentiable(f), (0, 1), has_aux=True))(np.float32([0, 1]), 0.0)
    assert_same(gradient, (np.float32([0, 2]), np.float32(0)))


def test_an_auxiliary_output_that_a_loop_also_feeds_on():
    def f(x):
        (total, last), _ = lax.scan(lambda c, x: ((c[0] + c[1] * x, jnp.sin(c[1] + x)), None), (0.0, x[0]), x)
        return total, last

    got, want = jax.jit(lambda x: [jax.grad(g, has_aux=True)(x) for g in (mj.differentiable(f), f)])(X)
    assert_same(got, want)


def test_every_order_and_mode_is_ours():
    f = mj.differentiable(power)
    slope = lambda g: lambda x, n: jax.jvp(lambda x: g(x, n), (x,), (jnp.ones_like(x),))[1]
    orders = [jax.grad(jax.grad(f)), jax.hessian(f), jax.grad(slope(f)), slope(slope(f))]
    assert jax.jit(lambda x, n: [g(x, n) for g in orders])(2.0, 3) == [12] * 4


def test_the_forward_pass_runs_once_by_our_rule():
    rules = mj.RuleSet()
    mj.rrule("exp", rules=rules)(lambda x: (y := jnp.exp2(x), lambda dy: (dy * y,)))
    f = mj.differentiable(lambda x: jnp.exp(x).sum(), mj.Config(rules=rules))
    for engine in (jax, mj):
        names = [eqn.primitive.name for eqn in equations(jax.make_jaxpr(engine.value_and_grad(f))(X))]
        assert (names.count("exp2"), names.count("exp")) == (1, 0)


def test_effects_in_a_loop_happen_once_in_each_mode():
    seen = []

    @mj.differentiable
    def f(x):
        return lax.scan(lambda h, _: (jax.debug.callback(seen.append, h) or h * x, None), x, length=2)[0]

    assert jax.jit(lambda x: (jax.grad(f)(x), jax.jvp(f, (x,), (x,))[1]))(2.0) == (12, 24)
    jax.effects_barrier()
    assert sorted(seen) == [2, 2, 4, 4]


def test_a_reference_from_outside_is_written_once():
    calls, scale = jax.new_ref(0), jax.new_ref(3.0)

    @mj.differentiable
    def f(x):
        calls[...] += 1
        return scale[...] * x * x

    assert (jax.grad(f)(2.0), jax.jit(jax.grad(f))(2.0), calls[...]) == (12, 12, 2)


def test_a_call_keeps_nothing_alive():
    data = jnp.asarray(X) + 1
    jax.grad(mj.differentiable(lambda x, data=data: (x * data).sum()))(X)
    reference = weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("wrap", [mj.jit, mj.differentiable, mj.primitive])
def test_a_body_with_what_the_newer_jax_traces_as_hi_primitives(wrap):
    def f(x):
        return jnp.einsum("i,i->", x, x) + jnp.searchsorted(x, x).sum() + jnp.nonzero(x, size=2)[0].sum()

    assert jax.jit(wrap(f))(jnp.arange(4.0)) == 14 + 6 + 3
