"""Custom rules that depend on when and where they run: on their closure, a ``vmap`` around them, or on values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj

X, GAINS = jnp.array([0.3, -0.7, 1.1]), jnp.array([2.0, 3.0, 5.0])
kinds = pytest.mark.parametrize("kind", ["jvp", "vjp"])


def custom(kind, function, slope):
    """``function``, whose rule multiplies by ``slope(x)``."""
    if kind == "jvp":
        f = jax.custom_jvp(function)
        f.defjvp(lambda primals, tangents: (f(*primals), slope(*primals) * tangents[0]))
    else:
        f = jax.custom_vjp(function)
        f.defvjp(lambda x: (f(x), slope(x)), lambda saved, g: (saved * g,))
    return f


def check(loss, x, expected):
    """In both modes, in and out of jit."""
    both = lambda x: [mj.grad(loss)(x), mj.jacfwd(loss)(x)]
    np.testing.assert_allclose([*both(x), *jax.jit(both)(x)], [expected] * 4, rtol=1e-5)


@kinds
@pytest.mark.parametrize(
    "stage", [jax.jit, jax.checkpoint, lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]]
)
def test_a_staged_function_that_holds_an_array_under_vmap(kind, stage):
    f = custom(kind, lambda x: x * GAINS.sum(), lambda x: x * GAINS[0])
    check(lambda xs: jax.vmap(stage(f))(xs).sum(), X, 2 * X)


@kinds
@pytest.mark.parametrize("in_axes", [0, None])
def test_a_rule_closes_over_mapped_values(kind, in_axes):
    def one(gain, x):
        return custom(kind, lambda y: gain * y, lambda y: 10 * gain * y)(x) * gain

    x = X if in_axes == 0 else 0.5
    slopes = 10 * GAINS**2 * x
    check(
        lambda x: jax.vmap(one, (0, in_axes))(GAINS + 0 * lax.stop_gradient(x), x).sum(),
        x,
        slopes if in_axes == 0 else slopes.sum(),
    )
    loss = lambda x: jax.vmap(jax.vmap(one, (0, None)), (None, 0))(GAINS, x).sum()
    check(loss, X, 10 * 38 * X)
    np.testing.assert_allclose(mj.hessian(loss)(X), 10 * 38 * np.eye(3), rtol=1e-6)


@kinds
def test_only_the_rule_varies_over_the_batch(kind):
    one = lambda gain, x: custom(kind, lambda y: y, lambda y: gain)(x)
    if kind == "vjp":

        def one(gain, x):
            f = jax.custom_vjp(lambda y: y)
            f.defvjp(lambda y: (y + 0 * gain, gain), lambda saved, g: (saved * g,))
            return f(x)

    check(lambda x: jax.vmap(one, (0, None))(GAINS, x) @ X, 1.0, GAINS @ X)


def test_a_mapped_nondiff_argument():
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def times(gain, x):
        return gain * x

    times.defjvp(lambda gain, primals, tangents: (times(gain, *primals), 10 * gain * tangents[0]))
    check(lambda x: jax.vmap(times)(GAINS, x).sum(), X, 10 * GAINS)


@kinds
def test_a_rule_names_the_mapped_axis(kind):
    f = custom(kind, lambda x: x, lambda x: lax.psum(x, "i") + lax.axis_index("i"))
    check(lambda x: jax.vmap(f, axis_name="i")(x).sum(), X, X.sum() + jnp.arange(3))


@kinds
def test_a_rule_sees_a_loop_variable_as_it_was(kind):
    def f(x):
        for gain in (2.0, 5.0):
            x = custom(kind, lambda y: y, lambda y: gain)(x)  # noqa: B023
        return x

    check(f, 1.0, 10)


def test_a_forward_rule_closes_over_an_intermediate():
    check(lambda x: custom("vjp", lambda y: y, lambda y: 7.0 * (x > 0))(x), 1.0, 7)


@kinds
def test_outside_jit_a_function_and_its_rule_may_branch(kind):
    f = custom(kind, lambda x: x * x if x > 0 else -x, lambda x: 10 * x if x > 0 else 7.0)
    g = lambda x: f(2 * x) * f(1.0)
    assert [mj.value_and_grad(g)(x) for x in (1.0, -1.0, 2.0)] == [(4, 40), (2, 14), (16, 80)]
    assert mj.grad(mj.grad(g))(1.0) == jax.grad(mj.grad(g))(1.0) == 40
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.jit(mj.grad(g))(1.0)


def test_outside_jit_a_custom_vjp_may_be_written_in_numpy():
    f = jax.custom_vjp(lambda x: np.sin(np.asarray(x)))
    f.defvjp(lambda x: (f(x), np.cos(np.asarray(x))), lambda saved, g: (10 * np.asarray(saved) * np.asarray(g),))
    for x in (X, GAINS):
        np.testing.assert_allclose(mj.grad(lambda x: f(2 * x) @ GAINS)(x), 20 * np.cos(2 * x) * GAINS, rtol=1e-6)
    with pytest.raises((mj.MooncakeError, jax.errors.TracerArrayConversionError)):
        mj.jvp(f, (X,), (X,))


def test_a_function_that_only_its_rule_can_evaluate():
    @jax.custom_vjp
    def f(x):
        raise NotImplementedError

    f.defvjp(lambda x: (2 * x, x), lambda x, g: (x * g,))
    assert mj.value_and_grad(f)(3.0) == jax.jit(mj.value_and_grad(f))(3.0) == (6, 3)


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("sequential", [False, True])
def test_custom_vmap_with_a_primal_or_its_tangent_mapped(in_axes, sequential):
    f = jax.custom_batching.custom_vmap(jnp.sin)
    f.def_vmap(lambda size, mapped, x: (x**3, mapped[0]))
    f, reference = (jax.custom_batching.sequential_vmap(jnp.sin), jnp.sin) if sequential else (f, f)
    args = [values if axis == 0 else values[0] for values, axis in zip((X, GAINS), in_axes)]
    push = lambda ad, f: jax.vmap(lambda x, t: ad.jvp(f, (x,), (t,)), in_axes)(*args)
    np.testing.assert_allclose(push(mj, f), push(jax, reference), rtol=1e-6)
