"""Callbacks and prints happen exactly once for each call, whatever surrounds them and however it is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import mooncake_jax as mj

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, t: (t * jnp.cos(x),))
    return g


def custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), tangents[0] * jnp.cos(*primals)))
    return g


def custom_vmap(f):
    return jax.custom_batching.sequential_vmap(f)


SURROUNDINGS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: jax.checkpoint(jax.checkpoint(f)),
    "scan": lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=1)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda y: y > 0.9, f, x),
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x),
    **{wrap.__name__: wrap for wrap in (custom_vjp, custom_jvp, custom_vmap)},
}


def every_transform(f, x):
    """Five calls of ``f``, each giving its slope. Each linear map is applied twice."""
    pullback, pushforward = mj.vjp(f, x)[1], mj.linearize(f, x)[1]
    slope, _ = mj.value_and_grad(mj.grad(f))(x)
    twice = pullback(*pullback(x))[0], pushforward(pushforward(x))
    return [mj.grad(f)(x), mj.jvp(f, (x,), (x,))[1], slope, *(square / slope for square in twice)]


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_callback_runs_once_for_each_call(name):
    seen = []

    def noisy_sine(x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(x)

    slopes = jax.jit(lambda x: every_transform(SURROUNDINGS[name](noisy_sine), x))(np.float32(1))
    jax.effects_barrier()
    np.testing.assert_allclose(slopes, np.cos(1), rtol=1e-5)
    assert seen == [1] * 5


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_result_of_an_effect_is_saved_and_effects_stay_in_order(wrap, capsys):
    draws = iter(np.float32([2, 3, 5, 7]))

    @jax.checkpoint
    def f(x):
        for name in "ab":
            jax.debug.print(name + "={}", x, ordered=True)
            x = x * io_callback(lambda: next(draws), SCALAR, ordered=True)
        return x

    assert wrap(mj.grad(f))(1.0) == 6
    jax.effects_barrier()
    assert capsys.readouterr().out == "a=1.0\nb=2.0\n"
    assert next(draws) == 5


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
@pytest.mark.parametrize("differentiate", [mj.grad, mj.jacfwd])
def test_a_callback_needs_a_rule_only_where_a_derivative_passes(callback, differentiate):
    sine = lambda x: callback(np.sin, SCALAR, x)
    with pytest.raises(mj.MissingRuleError, match=rf"{callback.__name__}\(.*test_effects\.py"):
        differentiate(sine)(np.float32(1))
    slope, _ = differentiate(lambda x: (x * sine(lax.stop_gradient(x)), sine(x)), has_aux=True)(np.float32(1))
    np.testing.assert_allclose(slope, np.sin(1), rtol=1e-6)
