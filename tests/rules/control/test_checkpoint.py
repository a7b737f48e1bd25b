"""Checkpoint policies: what is saved, what runs again, and that the derivative is unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import mooncake_jax as mj
from tests.helpers import assert_same, equations

policies = jax.checkpoint_policies
NAMED = policies.save_only_these_names("wide")
OFFLOADED = policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["wide"], offload_src="device", offload_dst="pinned_host"
)
X = np.sin(np.arange(6.0, dtype=np.float32)).reshape(2, 3)
W = np.cos(np.arange(21.0, dtype=np.float32)).reshape(3, 7) / 2
MESH = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))


def layer(h):
    """Only the named value has an axis of 7."""
    return jnp.sin(checkpoint_name(jnp.sin(h) @ W, "wide"))[:, 2:5] * h


@jax.jit
def long_layer(h):
    h = layer(h)
    for _ in range(65):
        h = h * 1.001
    return h


@jax.custom_vjp
def with_rule(h):
    return layer(h)


with_rule.defvjp(lambda h: jax.vjp(layer, h), lambda pull, g: pull(g))


def scanned(f, **options):
    return lambda h: lax.scan(lambda h, s: (f(h) + s, None), h, jnp.arange(4.0) / 4, **options)[0]


def branched(f):
    return lambda h: lax.switch(jnp.int32(h[0, 1] > 0), [jnp.cos, f, lambda h: f(2 * h)], h)


PLACES = {
    "top": layer,
    "scan": scanned(layer),
    "reversed scan": scanned(layer, reverse=True, unroll=2),
    "map": lambda h: lax.map(layer, jnp.stack([h, 2 * h])).sum(0),
    "cond": branched(layer),
    "cond in scan": scanned(branched(layer)),
    "shared jit": lambda h: long_layer(long_layer(h)),
    "placed jit": jax.jit(layer, in_shardings=jax.NamedSharding(MESH, jax.P("d"))),
    "checkpoint": jax.checkpoint(layer),
    "checkpoint in scan": scanned(jax.checkpoint(layer)),
    "shard_map": jax.shard_map(layer, mesh=MESH, in_specs=jax.P("d"), out_specs=jax.P("d")),
    "constant scan": lambda h: h * scanned(layer)(lax.stop_gradient(h)),
}


def count(name, function, *args):
    return sum(eqn.primitive.name == name for eqn in equations(jax.make_jaxpr(function)(*args)))


def wide(linear_map):
    return [leaf for leaf in jax.tree.leaves(linear_map) if leaf.shape[-1:] == (7,) and leaf.shape != W.shape]


@pytest.mark.parametrize("f", PLACES.values(), ids=PLACES)
def test_policy_reaches_a_name(f):
    def kept(policy):
        return len(wide(jax.eval_shape(lambda x: mj.vjp(jax.checkpoint(f, policy=policy), x)[1], X)))

    assert kept(None) == 0 < kept(NAMED)
    gradient = lambda ad, f: jax.jit(ad.grad(lambda x: (f(x) ** 2).sum()))(X)
    assert_same(gradient(mj, jax.checkpoint(f, policy=NAMED)), gradient(jax, f))


@pytest.mark.parametrize("place", ["top", "scan", "cond in scan", "shared jit", "checkpoint", "shard_map"])
def test_saved_products_do_not_run_again(place):
    def products(policy):
        pullback = jax.eval_shape(lambda x: mj.vjp(jax.checkpoint(PLACES[place], policy=policy), x)[1], X)
        return count("dot_general", lambda pull: pull(X), pullback)

    assert products(policies.dots_saveable) == products(policies.everything_saveable) < products(None)


def test_policy_reaches_a_name_in_a_custom_rule():
    f = jax.checkpoint(scanned(with_rule), policy=NAMED)
    y, pullback = mj.vjp(f, X)
    assert [leaf.shape for leaf in wide(pullback)] == [(4, 2, 7)]
    assert_same(pullback(y), jax.vjp(scanned(layer), X)[1](y))


def test_policy_sees_a_convolution_in_a_scan():
    convolve = lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
    net = lambda x, w: lax.scan(lambda h, _: (jnp.sin(convolve(h, w))[..., :4], None), x, length=3)[0]
    _, pullback = mj.vjp(jax.checkpoint(net, policy=policies.dots_saveable), jnp.ones((2, 9, 4)), jnp.ones((3, 4, 5)))
    assert [leaf.size for leaf in jax.tree.leaves(pullback)].count(3 * 2 * 9 * 5) == 1


@pytest.mark.parametrize(
    "f",
    [
        jax.checkpoint(layer, policy=OFFLOADED),
        jax.checkpoint(layer, policy=policies.offload_dot_with_no_batch_dims("device", "pinned_host")),
        jax.checkpoint(scanned(layer), policy=OFFLOADED),
        jax.checkpoint(branched(layer), policy=OFFLOADED),
        jax.checkpoint(jax.checkpoint(layer), policy=OFFLOADED),
        scanned(jax.checkpoint(layer, policy=OFFLOADED, prevent_cse=False)),
    ],
    ids=["name", "product", "scan inside", "cond inside", "checkpoint inside", "scan outside"],
)
def test_offloaded_values_are_kept_on_the_host(f):
    avals = jax.make_jaxpr(lambda x: wide(mj.vjp(f, x)[1]))(X).out_avals
    assert {aval.memory_space for aval in avals} == {jax.memory.Space.Host}
    loss = lambda x: (f(x) ** 2).sum()
    expected = jax.jvp(loss, (X,), (X,))[1]
    for gradient in (jax.jit(mj.grad(loss)), mj.grad(loss)):
        assert_same((gradient(X) * X).sum(), expected)


@pytest.mark.parametrize(
    "f",
    [
        jax.checkpoint(layer, policy=NAMED),
        jax.checkpoint(scanned(branched(layer)), policy=NAMED),
        jax.checkpoint(PLACES["shared jit"], policy=policies.dots_saveable),
        scanned(jax.checkpoint(layer, policy=NAMED)),
    ],
    ids=["top", "scan inside", "shared jit", "scan outside"],
)
def test_linearize_saves_what_the_policy_says(f):
    y, push = mj.linearize(f, X)
    assert wide(push)
    assert_same((y, push(X + 1)), jax.jvp(f, (X,), (X + 1,)))


def test_second_order_and_vmap_keep_custom_rules():
    @jax.custom_jvp
    def steep(x):
        return jnp.sin(x)

    steep.defjvp(lambda xs, ts: (steep(xs[0]), 3 * jnp.cos(xs[0]) * ts[0]))
    net = scanned(lambda h: layer(steep(h)) / 3)
    second = lambda f: jax.jit(jax.vmap(mj.grad(lambda x: (mj.grad(lambda x: f(x).sum())(x) ** 2).sum())))(X[None])
    assert_same(second(jax.checkpoint(net, policy=NAMED)), second(net))


def test_a_scan_that_prints_keeps_no_tape_and_prints_once():
    seen = []

    def step(h):
        jax.debug.callback(seen.append, h)
        return layer(h)

    y, pullback = mj.vjp(jax.checkpoint(scanned(step)), X)
    assert_same(pullback(y), jax.vjp(scanned(layer), X)[1](y))
    jax.effects_barrier()
    assert len(seen) == 4 and not wide(pullback)


@pytest.mark.parametrize("forward_first", [False, True])
def test_prevent_cse_by_argument(forward_first):
    f = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), prevent_cse=(False, True))
    loss = (lambda w, x: mj.jvp(lambda x: f(w, x), (x,), (x,))[1]) if forward_first else f
    found = equations(jax.make_jaxpr(mj.grad(loss, (0, 1)))(W, X))
    held = {var.aval.shape for eqn in found if eqn.primitive.name == "optimization_barrier" for var in eqn.invars}
    assert X.shape in held and W.shape not in held


def test_both_passes_read_the_same_half_precision_value():
    loss = jax.checkpoint(lambda x: layer(x).sum(), policy=NAMED)
    half = jax.checkpoint(lambda x: jnp.sin(checkpoint_name(x * x, "wide")).sum(), policy=NAMED)
    assert count("reduce_precision", mj.grad(half), X.astype(jnp.bfloat16)) == 1
    assert count("reduce_precision", mj.grad(loss), X) == 0
