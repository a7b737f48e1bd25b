import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.passes.layers import assert_no_more_collectives, fast_and_plain, rules

LOGITS = 3 * np.random.default_rng(0).standard_normal((4, 4, 4))
LABELS = np.random.default_rng(1).integers(-4, 4, (4, 4, 1), np.int32)


@pytest.fixture(autouse=True)
def at_any_size(tuned):
    tuned(SUM_LEAST_SIZE=2)


def cross_entropy(x, labels=LABELS):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels, -1)


def by_hand(x):
    terms = jnp.exp(x - x.max(0))
    return terms / terms.sum(0)


SPELLINGS = {
    "recomputed_exponentials": [
        cross_entropy,
        lambda x: jax.nn.log_softmax(x[0], 0)[LABELS[0, :, 0], np.arange(4)],
        lambda x: jax.nn.log_softmax(x[1])[LABELS[0, :2, 0]],
        lambda x: jax.nn.log_softmax(x, (0, 2)),
        lambda x: jnp.take_along_axis(jax.nn.log_softmax(x, 0), LABELS, -1),
        lambda x: jnp.take_along_axis(jax.nn.log_softmax(x), 2 * LABELS, -1, mode="fill", fill_value=0),
        lambda x: jnp.exp(x - x.mean((0, 2), keepdims=True)).sum(2),
    ],
    "saved_probabilities": [
        jax.nn.softmax,
        lambda x: jax.nn.softmax(x, (0, 2)),
        by_hand,
        jax.vmap(jax.nn.softmax, 2, 1),
    ],
}


@pytest.mark.parametrize("rule", SPELLINGS)
def test_agrees_with_the_plain_rules(rule, x64):
    assert all(rule in rules(function, LOGITS) for function in SPELLINGS[rule])
    assert_same(*fast_and_plain(lambda x: [f(x) for f in SPELLINGS[rule]], LOGITS), rtol=1e-10, atol=1e-10)


NEAR_MISSES = {
    "the sum of another axis": lambda x: (terms := jnp.exp(x)) / terms.sum(-1),
    "the sum of other terms": lambda x: jnp.exp(x) / jnp.exp(-x).sum(-1, keepdims=True),
    "a constant sum": lambda x: (terms := jnp.exp(x)) / lax.stop_gradient(terms.sum(-1, keepdims=True)),
    "a peak that varies along the sum": lambda x: jnp.exp(x - x.max(0)).sum(-1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert not set(SPELLINGS) & rules(NEAR_MISSES[name], np.float32(LOGITS))


def test_discarded_rows_do_not_touch_the_gradient():
    x, labels = np.float32(LOGITS), LABELS.copy()
    x[0], labels[1] = -np.inf, -100
    counts = (np.arange(4) > 1)[:, None, None]
    fast, plain = fast_and_plain(
        lambda x: [jnp.where(counts, y, 0) for y in (cross_entropy(x, labels), jax.nn.softmax(x))], x
    )
    assert_same(fast, plain)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_label_that_is_out_of_range_has_no_gradient(dtype):
    x, labels = np.float32(LOGITS), (LABELS % 4).astype(dtype)
    labels[1], labels[2, 0] = 4, np.array(-100).astype(dtype)
    loss = lambda x: cross_entropy(x, labels).sum()
    want = np.where((labels >= 0) & (labels < 4), jax.nn.softmax(x) - (np.arange(4) == labels), 0)
    assert_same(jax.jit(mj.grad(loss))(x), want)


def test_cross_entropy_scatters_into_no_array_of_zeros():
    jaxpr = jax.make_jaxpr(mj.grad(lambda x: cross_entropy(x).sum()))(np.float32(LOGITS))
    made_by = {var: eqn.primitive.name for eqn in equations(jaxpr) for var in eqn.outvars}
    large = [e for e in equations(jaxpr) if e.primitive.name == "scatter-add" and e.outvars[0].aval.size == LOGITS.size]
    assert large
    assert all(made_by[eqn.invars[0]] != "broadcast_in_dim" for eqn in large)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_needs_no_more_collectives(kind):
    function = lambda x: cross_entropy(x, x.argmin(-1, keepdims=True)) * jax.nn.softmax(x)
    assert_no_more_collectives(function, np.float32(LOGITS), kind=kind)
