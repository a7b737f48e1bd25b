"""Large programs. Growth is judged by counting work, not by timing it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mooncake_jax as mj
from tests.helpers import compilations, equations


def distinct_equations(jaxpr):
    seen, stack, count = set(), [jaxpr.jaxpr], 0
    while stack:
        eqns = stack.pop().eqns
        count += len(eqns)
        called = {id(e.params["jaxpr"]): e.params["jaxpr"] for e in eqns if "jaxpr" in e.params}
        stack += [inner for key, inner in called.items() if key not in seen]
        seen |= called.keys()
    return count


def test_twenty_thousand_ops():
    def chain(x):
        for _ in range(10_000):
            x = lax.neg(lax.mul(x, np.float32(1.0001)))
        return x

    np.testing.assert_allclose(mj.grad(chain)(np.float32(1)), float(np.float32(1.0001)) ** 10_000, rtol=1e-3)


def test_five_thousand_leaves():
    leaves = list(np.arange(5000, dtype=np.float32))
    gradient = mj.grad(lambda xs: sum(lax.mul(x, x) for x in xs))(leaves)
    np.testing.assert_array_equal(gradient, 2 * np.arange(5000))


def test_jit_thirty_deep():
    f, sharding = jnp.sin, jnp.zeros(()).sharding
    for _ in range(30):
        # A sharding keeps each call from being inlined.
        f = jax.jit(lambda x, f=f: f(x) * 1.01, out_shardings=sharding)
    np.testing.assert_allclose([mj.grad(f)(0.0), mj.jvp(f, (0.0,), (1.0,))[1]], 1.01**30, rtol=1e-5)


def test_shared_calls_do_not_unfold():
    f = jax.jit(lambda x: 0.5 * x)
    for _ in range(16):
        f = jax.jit(lambda x, f=f: f(x) + f(-x))
    assert distinct_equations(jax.make_jaxpr(mj.grad(f))(1.0)) < 1000


def test_loops_and_branches_six_deep():
    def nest(depth):
        f = lambda x: 1.1 * jnp.sin(x)
        wrappers = [
            lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
            lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x),
        ]
        for level in range(depth):
            f = wrappers[level % 2](f)
        return f

    np.testing.assert_allclose(jax.jit(mj.grad(nest(6)))(0.5), jax.jit(jax.grad(nest(6)))(0.5), rtol=1e-5)
    shallow, deep = (len(list(equations(jax.make_jaxpr(mj.grad(nest(depth)))(0.5)))) for depth in (6, 12))
    assert deep < 6 * shallow


def test_fresh_closures_compile_nothing_and_leave_nothing():
    x = jnp.arange(4.0)

    def census(calls):
        for scale in range(calls):
            mj.grad(lambda x, scale=scale: jnp.where(x > 1, jax.nn.softplus(x * (scale + 0.5)), 0).sum())(x)
        gc.collect()
        return len(gc.get_objects())

    before = census(30)
    with compilations() as seen:
        after = census(200)
    assert not [event for event in seen if "compile_duration" in event]
    assert after < before + 200


def test_a_jitted_function_is_derived_and_compiled_once():
    @jax.jit
    def model(x):
        for _ in range(20):
            x = jnp.sin(x) * 1.1
        return lax.scan(lambda total, y: (total * y, None), 1.0, x)[0]

    x = jnp.ones(3)
    first = mj.grad(model)(x)
    with compilations() as seen:
        again = mj.grad(lambda x: model(x))(x)
    assert not [event for event in seen if "compile_duration" in event]
    np.testing.assert_array_equal(first, again)
