"""Sums of half-precision cotangents, at sizes where the answer is exact and a half-precision sum would stall."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import compilations, equations

N = 4096  # a float16 sum of ones stops at 2048, and a bfloat16 one at 256


def total(y):
    return y.astype(jnp.float32).sum()


def in_loop(step):
    return lax.fori_loop(0, N, step, np.float32(0))


def in_while(w):
    return lax.while_loop(lambda s: s < N * w[0], lambda s: s + total(w[:1]), np.float32(0)) + N * total(w[1:])


def carried(w):
    """The cotangent of the carry is the running sum."""
    step = lambda state, _: (state + jnp.zeros_like(state), total(state))
    return lax.scan(step, w, length=N)[1].sum()


def in_branches(w):
    return in_loop(lambda i, s: s + lax.cond(i % 2, lambda: total(w), lambda: total(w[0]) + total(w[1])))


def in_nested_loops(w):
    return lax.fori_loop(0, 64, lambda _, s: lax.fori_loop(0, 64, lambda _, s: s + total(w), s), np.float32(0))


def in_shared_call(w):
    @jax.jit
    def layer(w):
        for _ in range(70):  # too long to be inlined
            w = w[::-1]
        return total(jnp.broadcast_to(w, (N // 2, 2)))

    return layer(w) + layer(w)


def by_custom_rule(w):
    spread = jax.custom_vjp(lambda w: jnp.broadcast_to(w, (N, 2)))
    spread.defvjp(lambda w: (spread(w), None), lambda _, g: (lax.reduce_sum(g, [0]),))
    return total(spread(w))


def sharded(w):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    local = lambda w, x: total(x + w)[None]
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    return mapped(w, jnp.zeros((2 * N, 2), w.dtype)).sum() / 2


# Each uses both elements of its argument N times.
USES = {
    "broadcast": lambda w: total(jnp.zeros((N, 2), w.dtype) + w),
    "scalar": lambda w: total(jnp.ones(N, w.dtype) * w[0]) + total(jnp.ones(N, w.dtype) - -w[1]),
    "tile": lambda w: total(jnp.tile(w, N)),
    "repeat": lambda w: total(jnp.repeat(w, N)),
    "padding": lambda w: sum(total(lax.pad(jnp.zeros(1, w.dtype), x, [(N, 0, 0)])) for x in w),
    "gather": lambda w: total(w[np.arange(2 * N) % 2]),
    "mapped read": lambda w: total(jax.vmap(lambda i: lax.dynamic_index_in_dim(w, i))(np.arange(2 * N) % 2)),
    "cumsum": lambda w: total(jnp.cumsum(jnp.pad(w[None], [(0, N - 1), (0, 0)]), 0)),
    "product": lambda w: total(jnp.ones((N, 2), w.dtype) @ w),
    "scan": lambda w: in_loop(lambda _, s: s + total(w)),
    "reads in a scan": lambda w: lax.fori_loop(0, 2 * N, lambda i, s: s + total(w[i % 2]), np.float32(0)),
    "while": in_while,
    "carry": carried,
    "branches": in_branches,
    "nested loops": in_nested_loops,
    "checkpoint": lambda w: in_loop(jax.checkpoint(lambda _, s: s + total(w))),
    "shared call": in_shared_call,
    "custom rule": by_custom_rule,
    "shard_map": sharded,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", USES)
def test_a_sum_does_not_stall(name, dtype):
    gradient = jax.jit(mj.grad(USES[name]))(jnp.ones(2, dtype))
    assert gradient.dtype == dtype
    assert gradient.tolist() == [N, N]


@pytest.mark.parametrize("config", [None, mj.Config(fast_rules=False), mj.Config(loop_memory=2000)])
def test_a_float32_weight_gets_the_sum_unrounded(config):
    def loss(w):
        w = w.astype(jnp.bfloat16)
        return lax.scan(lambda s, x: (s + total(jnp.square(w) * x), None), np.float32(0), jnp.ones(1001, w.dtype))[0]

    assert jax.jit(mj.grad(loss, config=config))(1.0) == 2002


def test_a_weight_that_is_used_often():
    loss = lambda w: sum(total(w @ w) for _ in range(300))
    assert (jax.jit(mj.grad(loss))(jnp.ones((1, 1), "bfloat16")) == 600).all()


@pytest.mark.parametrize("steps", [200, 1000])
def test_a_bias_and_a_state_whose_cotangents_products_read(steps):
    def loss(bias, state, w):
        def step(state, x):
            return state + (x @ w if steps > 256 else 0), 3 * total(x @ w + bias) + 3 * total(state)

        return lax.scan(step, state, jnp.ones((steps, 1), w.dtype))[1].sum()

    by_bias, by_state, _ = jax.jit(mj.grad(loss, (0, 1, 2)))(*(jnp.ones(n, "bfloat16") for n in (1, 1, (1, 1))))
    assert by_bias == by_state == jnp.bfloat16(3 * steps)


def test_a_sum_whose_total_alone_a_product_reads():
    def loss(w):
        shared = jnp.ones((1, 1), w.dtype) @ w
        return lax.scan(lambda _, x: (None, total(shared * x)), None, jnp.full(200, 3, w.dtype))[1].sum()

    assert jax.jit(mj.grad(loss))(jnp.ones((1, 1), "bfloat16")) == 600


def test_overlapping_windows():
    pooled = lambda x: total(lax.reduce_window(x, -np.inf, lax.max, (512,), (1,), "VALID"))
    assert mj.grad(pooled)(jnp.zeros(1023, "bfloat16").at[511].set(1))[511] == 512


def test_outside_jit_a_loop_is_compiled_once():
    gradient, w = (
        mj.grad(lambda w, step=lambda s, _: (s, total(s)): lax.scan(step, w, length=N)[1].sum()),
        jnp.ones(2, "bfloat16"),
    )
    gradient(w), gradient(w)
    with compilations() as seen:
        assert gradient(w).tolist() == [N, N]
    assert not [event for event in seen if "compile_duration" in event]


def test_second_order_and_vmap():
    loss = lambda w: in_loop(lambda _, s: s + total(w * w)) / 2
    w = jnp.ones((3, 2), "bfloat16")
    assert (jax.jit(jax.vmap(mj.grad(lambda w: total(mj.grad(loss)(w)))))(w) == N).all()


def test_a_slope_that_overflows_float16():
    normalised = lambda x: (x * lax.rsqrt((x * x).sum()))[0]
    x = jnp.full(4, 2.0**-7, "float16")
    assert mj.grad(normalised)(x).tolist() == [48, -16, -16, -16]
    assert mj.jvp(normalised, (x,), (jnp.eye(4, dtype=x.dtype)[1] / 64,))[1] == -0.25


def test_a_residual_stream_stays_in_half_precision():
    def loss(ws, h):
        return total(lax.scan(lambda h, w: (h + jnp.tanh(h @ w[0]) @ w[1] + (h @ w[0]) @ w[1], None), h, ws)[0])

    jaxpr = jax.make_jaxpr(mj.grad(loss, 1))(jnp.ones((12, 2, 8, 8), "bfloat16"), jnp.ones((3, 8), "bfloat16"))
    carried = [var.aval for eqn in equations(jaxpr) if eqn.primitive.name == "scan" for var in eqn.outvars]
    assert {aval.dtype.name for aval in carried if aval.shape == (3, 8)} == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_whose_gradient_is_left_unreduced(dtype):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    loss = lambda w, x: total(x @ w) + total(2 * x @ w) + total(3 * x @ w)
    with jax.set_mesh(mesh):
        w = jax.device_put(jnp.eye(4, dtype=dtype), jax.P(reduced={"d"}))
        x = jax.device_put(jnp.ones((8, 4), dtype), jax.P("d"))
        gradient = jax.jit(lambda w, x: jax.reshard(mj.grad(loss)(w, x), jax.P()))(w, x)
    assert (np.asarray(gradient) == 48).all()


UNREDUCED = {
    "mj.jit": lambda loss: mj.jit(mj.grad(loss)),
    "jax.grad under mj.jit": lambda loss: mj.jit(jax.grad(loss)),
    "jax.grad of mj.jit": lambda loss: jax.grad(mj.jit(loss)),
    "differentiable": lambda loss: jax.grad(mj.differentiable(loss)),
    "tangent of a gradient": lambda loss: (
        lambda w, x: jax.jvp(mj.differentiable(lambda w: jax.grad(loss)(w, x)), (w,), (w,))[1]
    ),
    "vjp": lambda loss: lambda *args: mj.vjp(loss, *args)[1](1.0)[0],
}


@pytest.mark.parametrize("way", UNREDUCED)
def test_an_unreduced_gradient_leaves_every_entry_point(way):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    gradient = UNREDUCED[way](lambda w, x: jnp.square(x @ w).sum())
    with jax.set_mesh(mesh):
        w, x = jax.device_put(jnp.eye(4), jax.P(reduced={"d"})), jax.device_put(jnp.ones((8, 4)), jax.P("d"))
        found = jax.jit(lambda w, x: jax.reshard(gradient(w, x), jax.P()))(w, x)
    np.testing.assert_array_equal(found, np.full((4, 4), 16, "float32"), strict=True)
