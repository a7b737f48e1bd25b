import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax.target import Target, compiling_for
from tests.helpers import assert_same, equations
from tests.records import normal

PLAIN = mj.Config(fast_rules=False)


@pytest.fixture(autouse=True)
def small_arrays_count_as_large(tuned, x64, without_native):
    tuned(FEED_FORWARD_LEAST_BYTES=2000, FEED_FORWARD_CHUNK_BYTES=1000)


def arguments(*leading):
    weights = {"up": normal(3, 10), "gate": normal(10, 3), "bias": normal(10), "down": normal(10, 4), "slope": 0.3}
    return weights, normal(*leading, 3)


def gated(w, x):
    return (jax.nn.silu(jnp.einsum("...i,hi->...h", x, w["gate"])) * (x @ w["up"])) @ w["down"]


def plain(activation):
    return lambda w, x: activation(x @ w["up"] + w["bias"]) @ w["down"]


BLOCKS = {
    **{name: plain(getattr(jax.nn, name)) for name in ("relu", "relu6", "gelu", "mish", "elu", "hard_swish")},
    "gated": gated,
    "one example at a time": jax.vmap(lambda w, x: w["down"].T @ jnp.tanh(w["gate"] @ x + w["bias"]), (None, 0)),
    "learnt slope": lambda w, x: jax.nn.leaky_relu(x @ w["up"], w["slope"]) @ w["gate"],
    "transposed": lambda w, x: jnp.einsum("...h,ih->...i", jnp.tanh(x @ w["up"]), w["up"]),
}
NEAR_MISSES = {
    "shared": lambda w, x: (lambda h: h @ w["down"] + h.sum())(jnp.tanh(x @ w["up"])),
    "two inputs": lambda w, x: (jnp.tanh(x @ w["up"]) * (jnp.sin(x) @ w["up"])) @ w["down"],
    "row scale": lambda w, x: (jnp.tanh(x @ w["up"]) * x[..., :1]) @ w["down"],
    "across rows": lambda w, x: jax.nn.softmax(x @ w["up"], 0) @ w["down"],
}


def gradient(block, config=None):
    return mj.value_and_grad(lambda w, x: jnp.sin(block(w, x)).sum(), (0, 1), config=config)


def count(primitive, function, *args):
    return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(function)(*args))].count(primitive)


@pytest.mark.parametrize(("name", "leading"), list(zip(BLOCKS, [(3, 15), (1, 7, 5), (37,), (36,)] * 3)))
def test_blocks_agree_with_the_plain_rules(name, leading):
    args = arguments(*leading)
    assert count("scan", gradient(BLOCKS[name]), *args) == (0 if leading == (37,) else 2)
    assert_same(*jax.jit(lambda *args: [gradient(BLOCKS[name], c)(*args) for c in (None, PLAIN)])(*args), 1e-10, 1e-12)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert count("scan", gradient(NEAR_MISSES[name]), *arguments(36)) == 0


@pytest.mark.parametrize("rows", [20, 36])
def test_a_mapped_scalar_is_not_taken_for_a_bias(rows):
    w, x = {"up": normal(3, 20), "down": normal(20, 4)}, normal(rows, 3)
    block = lambda w, x: jax.vmap(jnp.logaddexp)(x @ w["up"], x[:, 0]) @ w["down"]
    assert_same(*jax.jit(lambda *args: [gradient(block, c)(*args) for c in (None, PLAIN)])(w, x), 1e-10, 1e-12)


def test_passes_check_rule():
    mj.testing.check_rule(gated, *arguments(36))


def test_discarded_rows_may_hold_nan():
    weights, x = arguments(36)
    keep = np.arange(36) % 5 > 0
    loss = lambda w, x: jnp.where(keep[:, None], gated(w, x), 0).sum()
    assert_same(jax.jit(mj.grad(loss))(weights, np.where(keep[:, None], x, np.nan)), jax.grad(loss)(weights, x))


def test_activations_are_computed_again_rather_than_saved(tuned):
    tuned(FEED_FORWARD_LEAST_BYTES=2**40, REMAT_LEAST_BYTES=256, REMAT_LEAST_TOTAL=0)

    def residual_network(w, x):
        for block in ("gelu", "relu", "mish"):
            x = jax.nn.relu(x + BLOCKS[block](w, x)[:, :3] / 4)
        return x

    args, ours, reference = arguments(36), gradient(residual_network), gradient(residual_network, PLAIN)
    assert count("mooncake_ready", ours, *args) > 0
    assert_same(jax.jit(ours)(*args), jax.jit(reference)(*args), 1e-10, 1e-12)

    # What makes a recomputation wait must pass through JAX's transforms and ours.
    def again(first, ad):
        slope = lambda x: jax.vmap(lambda x: first(args[0], x)[1][0]["up"].sum())(x).sum()
        return jax.jit(ad.grad(slope))(args[1][None])

    assert_same([again(ours, mj), again(ours, jax)], [again(reference, jax)] * 2, 1e-9, 1e-11)


def top_two(h):
    return jnp.where(h >= jax.lax.top_k(h, 2)[0][:, 1:], h, 0)


@pytest.mark.parametrize(
    ("select", "primitive", "times"),
    [
        (lambda h: h.max(0, keepdims=True), "erf", 1),
        (lambda h: h.reshape(6, 6, 10).min(1), "erf", 1),
        (top_two, "ge", 1),
        (lambda h: jnp.maximum(h, 0), "erf", 2),
    ],
)
def test_what_is_compared_with_its_own_maximum_is_not_computed_again(select, primitive, times, tuned):
    """Whether the second computation does round differently depends on how XLA fuses the two."""
    tuned(FEED_FORWARD_LEAST_BYTES=2**40, REMAT_LEAST_BYTES=256, REMAT_LEAST_TOTAL=0)
    block = lambda w, x: select(jax.lax.erf(x @ w["up"]) + w["bias"]) @ w["down"]
    args = arguments(36)
    assert_same(jax.jit(gradient(block))(*args), jax.jit(gradient(block, PLAIN))(*args), 1e-10, 1e-12)
    with compiling_for(Target("cpu")):
        assert count(primitive, gradient(block), *args) == times
