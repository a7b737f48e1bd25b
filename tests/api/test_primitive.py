"""An mj.primitive is an ordinary JAX function, whose rules apply however it is reached."""

import copy
import gc
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import mooncake_jax as mj
from tests.helpers import assert_same, equations

X = np.float32([[0.3, -1.2, 0.7], [1.1, 0.4, -0.6]])
W = np.float32([0.5, -0.8, 1.3])
ENGINES = pytest.mark.parametrize("engine", [mj, jax], ids=["mj", "jax"])


def plain(x, w):
    return jnp.sin(x * w)


def made(modes, **options):
    """``plain`` with a body that has no slope, so that only its rules give the right derivative."""

    @mj.primitive(**options)
    def wave(x, w):
        return lax.stop_gradient(plain(x, w))

    if "r" in modes:

        @mj.rrule(wave)
        def wave_rrule(x, w):
            return wave(x, w), lambda dy: (dy * w * jnp.cos(x * w), dy * x * jnp.cos(x * w))

    if "f" in modes:

        @mj.frule(wave)
        def wave_frule(primals, tangents):
            (x, w), (dx, dw) = primals, tangents
            return wave(x, w), (dx * w + x * dw) * jnp.cos(x * w)

    return wave


def shard_mapped(f):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = PartitionSpec("i"), PartitionSpec()
    return jax.shard_map(lambda x, w: f(x[0], w)[None], mesh=mesh, in_specs=specs, out_specs=specs[0])


SETTINGS = {
    "library_call": lambda f: lambda x, w: f(x[0], w),
    "jit": lambda f: jax.jit(lambda x, w: f(x[1], w)),
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "nested vmap": lambda f: jax.vmap(jax.vmap(f, (0, None)), (1, 0)),
    "scan": lambda f: lambda x, w: lax.scan(lambda h, row: (f(row + h, w), h), w, x)[0],
    "checkpoint": lambda f: jax.checkpoint(lambda x, w: f(f(x[0], w), w)),
    "shard_map": shard_mapped,
}


def derivatives(engine, f):
    loss = lambda x, w: jnp.sum(f(x, w) ** 2)
    return jax.jit(lambda *xs: (f(*xs), engine.grad(loss, (0, 1))(*xs), engine.jvp(f, xs, xs)))(X, W)


@ENGINES
@pytest.mark.parametrize("setting", SETTINGS)
def test_rules_apply_under_every_transform(engine, setting):
    wrap = SETTINGS[setting]
    assert_same(derivatives(engine, wrap(made("rf"))), derivatives(jax, wrap(plain)))


@ENGINES
@pytest.mark.parametrize("mode", "rf")
def test_one_rule_gives_both_modes_even_under_vmap(engine, mode):
    wrap = SETTINGS["vmap"]
    assert_same(derivatives(engine, wrap(made(mode))), derivatives(jax, wrap(plain)))


@pytest.mark.parametrize("modes", ["r", "f"])
def test_rules_hold_to_third_order_in_any_mixture(modes):
    wave = made(modes)
    slope = lambda engine, f: lambda x: engine.jvp(f, (x,), (jnp.ones_like(x),))[1]
    orders = [
        lambda f: jax.grad(jax.grad(jax.grad(f))),
        lambda f: slope(jax, slope(jax, slope(jax, f))),
        lambda f: jax.grad(slope(jax, mj.grad(f))),
        lambda f: mj.grad(slope(jax, jax.grad(f))),
        lambda f: slope(mj, mj.grad(slope(jax, f))),
    ]
    f = lambda x: wave(x, jnp.float32(2)) ** 2
    got = jax.jit(lambda x: [order(f)(x) for order in orders])(np.float32(0.3))
    np.testing.assert_allclose(got, -32 * np.sin(1.2), rtol=1e-5)


def test_jax_jacobians_and_linearize():
    def everything(f):
        g = lambda w: f(X[0], w)
        push = jax.linearize(g, W)[1]
        return jax.jacfwd(g)(W), jax.jacrev(g)(W), jax.hessian(g)(W), push(W), jax.linear_transpose(push, W)(W)

    assert_same(jax.jit(lambda: everything(made("rf")))(), jax.jit(lambda: everything(plain))())


@ENGINES
def test_works_outside_jit(engine):
    def everything(engine, f):
        g = lambda w: f(X[0], w)
        return g(W), engine.grad(lambda w: g(w).sum())(W), engine.jvp(g, (W,), (W,))

    assert_same(everything(engine, made("rf")), everything(jax, plain))


@ENGINES
def test_each_mode_uses_its_own_rule(engine):
    clipped = mj.primitive(lambda x: x)
    mj.rrule(clipped)(lambda x: (x, lambda dy: (jnp.clip(dy, -1, 1),)))
    mj.frule(clipped)(lambda primals, tangents: (primals[0], 3 * tangents[0]))
    f = jax.checkpoint(lambda x: 5 * clipped(x))
    assert jax.jit(lambda x: (engine.grad(f)(x), engine.jvp(f, (x,), (x,))[1]))(1.0) == (1, 15)


@ENGINES
def test_without_a_rule_the_body_is_differentiated(engine):
    wrap = SETTINGS["vmap"]
    assert_same(derivatives(engine, wrap(mj.primitive(plain))), derivatives(jax, wrap(plain)))


@ENGINES
def test_pytrees_integers_and_static_arguments(engine):
    @mj.primitive
    def pick(table, index, unused=None, *, scale=2.0, axes=[0]):  # noqa: B006
        return {"picked": scale * table["a"][index], "index": index, "total": table["b"].sum(axes)}

    @mj.rrule(pick)
    def pick_rrule(table, index, unused, *, scale, axes):
        def pullback(dy):
            return {"a": jnp.zeros(3).at[index].add(scale * dy["picked"] + dy["total"]), "b": None}, None, None

        return pick(table, index, scale=scale, axes=axes), pullback

    got = jax.jit(engine.grad(lambda table: pick(table, index=1, scale=3.0)["picked"]))({"a": W, "b": W})
    assert_same(got, {"a": np.float32([0, 3, 0]), "b": np.zeros(3, np.float32)})


@ENGINES
def test_numpy_through_callbacks(engine):
    def on_host(function, x):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")

    sine = mj.primitive(lambda x: on_host(np.sin, x))
    mj.rrule(sine)(lambda x: (sine(x), lambda dy: (on_host(np.negative, -dy) * on_host(np.cos, x),)))
    with pytest.raises(mj.MissingRuleError, match="needs both"):
        engine.jvp(sine, (W,), (W,))
    mj.frule(sine)(lambda xs, ts: (sine(*xs), on_host(np.negative, -ts[0]) * on_host(np.cos, *xs)))
    got, want = (
        derivatives(e, jax.vmap(lambda x, w, f=f: f(x * w), (0, None))) for e, f in [(engine, sine), (jax, jnp.sin)]
    )
    assert_same(got, want)


@ENGINES
@pytest.mark.parametrize("mode", "rf")
def test_closing_over_traced_values(engine, mode):
    def f(x, w):
        scale = jnp.exp(w)
        scaled = mj.primitive(lambda x: lax.stop_gradient(x) * scale)
        if mode == "r":
            mj.rrule(scaled)(lambda x: (scaled(x), lambda dy: (dy * scale,)))
        else:
            mj.frule(scaled)(lambda xs, ts: (scaled(*xs), ts[0] * scale))
        return jax.vmap(scaled)(x)

    mapped = jax.jit(jax.vmap(f, (1, 0), 1))
    assert_same(derivatives(engine, mapped), derivatives(jax, lambda x, w: x * jnp.exp(w)))


@ENGINES
def test_results_shared_by_a_batch_count_once(engine):
    def pair(x, w):
        return lax.psum(x * w, "i"), w * w

    both = mj.primitive(pair)
    mj.rrule(both)(
        lambda x, w: (both(x, w), lambda d: (lax.psum(d[0], "i") * w, lax.psum(d[0], "i") * x + 2 * w * d[1]))
    )
    mapped = lambda f: lambda x, w: jnp.stack(jax.vmap(f, (0, None), None, axis_name="i")(x, w))
    assert_same(derivatives(engine, mapped(both)), derivatives(jax, mapped(pair)))


@ENGINES
def test_effects_happen_once(engine):
    seen = []

    @mj.primitive
    def noisy(x):
        jax.debug.callback(seen.append, x)
        return x * x

    jax.jit(lambda x: (engine.grad(noisy)(x), engine.jvp(noisy, (x + 1,), (x,))))(1.0)
    jax.effects_barrier()
    assert sorted(seen) == [1, 2]


@ENGINES
def test_a_linear_primitive_may_be_applied_to_a_tangent(engine):
    roll = mj.primitive(lambda x: jnp.roll(x, 1))
    mj.frule(roll)(lambda xs, ts: (roll(*xs), roll(*ts)))
    f = jax.custom_jvp(lambda x: jnp.roll(x, 1))
    f.defjvp(lambda xs, ts: (f(*xs), roll(*ts)))
    assert_same(jax.jit(engine.grad(lambda x: f(x) @ W + roll(x) @ W))(W), 2 * np.roll(W, -1))


def test_batch_args_turn_vmap_into_one_larger_call():
    shapes = []
    layer = mj.primitive(lambda x, w: x @ w, batch_args=[0])
    mj.staged_rrule(layer)(lambda sig: shapes.append(sig.args[0].shape))
    xs = np.stack([X, 2 * X, 3 * X, 4 * X], 1)
    loss = lambda f: lambda w: jnp.sin(jax.vmap(f, (1, None))(xs, w)).sum()
    assert_same(jax.jit(mj.grad(loss(layer)))(W), jax.jit(jax.grad(loss(jnp.matmul)))(W))
    assert shapes == [(8, 3)]


def test_an_elementwise_primitive_drops_the_slopes_of_discarded_elements():
    root = mj.primitive(jnp.sqrt, elementwise=True)
    mj.rrule(root)(lambda x: (root(x), lambda dy: (dy / (2 * root(x)),)))
    got = jax.jit(mj.grad(lambda x: jnp.where(x > 0, jax.vmap(root)(x), 0).sum()))(np.float32([[-1, 0, 4]]))
    assert_same(got, np.float32([[0, 0, 0.25]]))


def test_export_for_another_platform_with_a_symbolic_batch():
    f = mj.grad(lambda x, w: jax.vmap(made("r"), (0, None))(x, w).sum(), 1)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x, w: (f(x, w), made("")(w, w))), platforms=["cpu", "cuda"])(rows, W)
    assert_same(exported.call(X, W), ((X * np.cos(X * W)).sum(0), np.sin(W * W)))


def test_it_is_one_op_and_behaves_as_a_function():
    wave = made("")
    assert next(equations(jax.make_jaxpr(wave)(W, W))).params["call"].name == wave.__name__ == "wave"
    assert copy.deepcopy(wave) is wave

    class Line(NamedTuple):
        slope: float

        @mj.primitive
        def at(self, x):
            return self.slope * x

    assert jax.jit(mj.grad(lambda line: line.at(3.0)))(Line(2.0)) == (3,)


def test_it_is_freed_with_its_rules():
    wave = made("rf")
    mj.grad(lambda w: wave(w, w).sum())(W)  # noqa: F821
    jax.grad(lambda w: wave(w, w).sum())(W)  # noqa: F821
    reference = weakref.ref(wave)
    del wave
    gc.collect()
    assert reference() is None


def test_mistaken_calls_say_what_to_do():
    scale = mj.primitive(lambda x, *, by: x * by)
    with pytest.raises(TypeError, match="by of <lambda> is static, but got a traced value"):
        jax.jit(lambda x: scale(x, by=x))(1.0)
    with pytest.raises(TypeError, match="a static one must be keyword-only"):
        scale("text", by=2)
    with pytest.raises(TypeError, match="missing a required"):
        scale(1.0)
    with pytest.raises(TypeError, match="wraps a function"):
        mj.primitive(3)
