"""One small network under each of JAX's stricter or stranger modes."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal

PARAMS = jax.tree.map(np.float32, {"filter": normal(3, 1, 4), "recurrent": normal(4, 4) / 2, "head": normal(4, 3)})
X = np.float32(normal(2, 8, 4))


def loss(params, x):
    x = lax.conv_general_dilated(x, params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)
    x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-2)
    step = lambda h, x: (jax.nn.softplus(h @ params["recurrent"] + x), None)
    h, _ = lax.scan(step, x[:, 0], x.swapaxes(0, 1))
    return -jax.nn.log_softmax(h @ params["head"])[:, 1].max()


@pytest.fixture(scope="module")
def want():
    return jax.jit(jax.grad(loss))(PARAMS, X)


@pytest.mark.parametrize(
    "modes",
    [
        lambda: [jax.checking_leaks(), jax.enable_checks(True)],
        lambda: [jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")],
        lambda: [jax.enable_x64(), jax.default_matmul_precision("highest")],
        lambda: [jax.disable_jit()],
    ],
    ids=["checks", "strict promotion", "wide", "no jit"],
)
def test_modes(modes, want):
    with contextlib.ExitStack() as stack:
        for mode in modes():
            stack.enter_context(mode)
        assert_same(jax.jit(mj.grad(loss))(PARAMS, X), want, atol=2e-5)


def test_export_with_a_symbolic_batch(want):
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("b, 8, 4"), X.dtype)
    assert_same(export.export(jax.jit(mj.grad(loss)))(PARAMS, batch).call(PARAMS, X), want, atol=2e-5)


def test_per_example_gradients():
    ours, theirs = (jax.vmap(ad.grad(loss), (None, 0)) for ad in (mj, jax))
    assert_same(*jax.jit(lambda *args: (ours(*args), theirs(*args)))(PARAMS, X[:, None]), atol=2e-5)


SYMBOLIC = {
    "counted loop": lambda x: jax.lax.fori_loop(0, x.shape[0], lambda i, s: s + jnp.sin(x[i]).sum(), 0.0),
    "overwritten row": lambda x: jnp.sin(x).at[0].set(1.0).sum() + jnp.sin(x[0]).sum(),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_export_of_indexing_with_a_symbolic_size(name):
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.float32)
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.testing.assert_allclose(export.export(jax.jit(mj.grad(SYMBOLIC[name])))(rows).call(x), np.cos(x), rtol=1e-5)


def test_a_saved_key_where_the_platforms_differ():
    @jax.checkpoint
    def noisy(x, key):
        return jax.nn.softmax(x * jax.random.uniform(key, x.shape))[0]

    f = lambda x, key: noisy(x, jax.random.split(key)[0])
    args = jnp.linspace(0, 1, 4096), jax.random.key(0)
    np.testing.assert_allclose(jax.jit(mj.grad(f))(*args), jax.grad(f)(*args), rtol=1e-4, atol=1e-12)


def relu_twice(x):
    return jax.nn.relu(2 * x)


def with_closures(x):
    gate = x > 0
    f = jax.custom_vjp(lambda y: 2 * y)
    f.defvjp(lambda y: (2 * y, None), lambda _, g: (2 * g * gate,))

    def one(gain):
        g = jax.custom_jvp(lambda y: gain * y)
        g.defjvp(lambda primals, tangents: (gain * primals[0], gain * tangents[0]))
        return g(f(x))

    return jax.vmap(one)(jnp.full(2, 0.5)).sum()


LEAK_FREE = {
    "checkpoint": jax.checkpoint(relu_twice),
    "scan": lambda x: lax.scan(lambda c, _: (relu_twice(c), None), x, length=1)[0],
    "while": lambda x: lax.while_loop(lambda c: c < 1.5, relu_twice, x),
    "cond": lambda x: lax.cond(x > 0, relu_twice, jax.nn.softplus, x),
    "jit": lambda x: jax.jit(lambda y: relu_twice(x) + 0 * jax.nn.silu(y))(x),
    "primitive": lambda x: mj.primitive(lambda y: relu_twice(y))(x),
    "differentiable": mj.differentiable(relu_twice),
    "closures": with_closures,
}


@pytest.mark.parametrize("name", LEAK_FREE)
def test_the_leak_checker_finds_nothing(name):
    f = lambda x, scale: LEAK_FREE[name](x) * scale
    with jax.check_tracer_leaks():
        both = lambda x, scale: (mj.grad(f)(x, scale), mj.jvp(lambda x: f(x, scale), (x,), (x,))[1])
        assert jax.jit(both)(1.0, 3.0) == (6, 6)


def test_the_leak_checker_finds_a_users_leak():
    kept = []
    with jax.check_tracer_leaks(), pytest.raises(Exception, match="Leaked trace"):
        mj.grad(lambda x: kept.append(2 * x) or x)(1.0)


def test_a_value_without_a_derivative_may_be_kept():
    kept = []
    with jax.check_tracer_leaks():
        mj.grad(lambda x: kept.append(lax.stop_gradient(2 * x)) or x)(1.5)
    assert kept[0] + 1 == jnp.sum(jnp.stack([kept[0], 1.0])) == 4
    mj.grad(lambda x: kept.append(2 * x) or x)(1.5)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        kept[1] + 1


def in_float64(x):
    """Its slope is ``cos(x)``, of which float32 would lose every digit."""
    with jax.enable_x64():
        y = x.astype(jnp.float64)
        step = lambda total, _: (total + jnp.sin(y) * (1e9 + 0.5) - jnp.tanh(jnp.exp(y)), None)
        total = lax.scan(step, jnp.float64(0), length=2)[0] - 2e9 * jnp.sin(y) + 2 * jnp.tanh(jnp.exp(y))
        return total.astype(jnp.float32)


@pytest.mark.parametrize(("wrap", "inner"), [(lambda f: f, jax.checkpoint), (jax.jit, lambda f: f)])
def test_float64_inside_the_function(wrap, inner):
    f, x = inner(in_float64), jnp.float32(0.5)

    def slopes(x):
        one = jnp.ones_like(x)
        linear = mj.vjp(f, x)[1](one)[0], mj.linearize(f, x)[1](one), mj.jvp(f, (x,), (one,))[1]
        return mj.grad(f)(x), *linear, -mj.hessian(f)(x) / jnp.tan(x), jax.grad(mj.differentiable(f))(x)

    found = wrap(slopes)(x)
    assert {slope.dtype for slope in found} == {x.dtype}
    np.testing.assert_allclose(found, np.cos(0.5), rtol=1e-5)


def test_float32_inside_the_function(x64):
    def f(x):
        y = x.astype(jnp.float32)
        with jax.enable_x64(False):
            return jnp.sum(jax.nn.softmax(y * np.arange(3.0))[jnp.array([2, 1])] * 2.5)

    found = jax.jit(mj.grad(f))(jnp.float64(0.5))
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, jax.grad(f)(jnp.float64(0.5)), rtol=1e-5)


def test_profiles_show_the_scopes_that_jax_shows():
    @jax.jit
    def layer(w, x):
        with jax.named_scope("mix"):
            return jnp.sin(x @ w)

    def scopes(transform):
        loss = jax.named_scope("net")(lambda w: layer(w, w).sum())
        lowered = jax.jit(jax.named_scope("step")(lambda w: transform(loss, w))).lower(jnp.ones((2, 2)))
        return set(
            re.findall(r'op_name="jit\(<lambda>\)/([^"]*)/dot_general"', lowered.as_text("hlo", debug_info=True))
        )

    forward, reverse = "step/jvp(net)/jit(layer)/mix", "step/transpose(jvp(net))/jit(layer)/mix"
    assert scopes(lambda f, w: mj.grad(f)(w)) == scopes(lambda f, w: mj.vjp(f, w)[1](1.0)) == {forward, reverse}
    assert scopes(lambda f, w: mj.jvp(f, (w,), (w,))) == scopes(lambda f, w: mj.linearize(f, w)[1](w)) == {forward}
