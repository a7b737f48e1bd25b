import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.passes.layers import assert_no_more_collectives, choices, cuda_module, fast_and_plain, gradient, weighted

B, H, T, D = 2, 4, 10, 3
CAUSAL, EVERY, LOOK = "causal", "every tile", "causal if the mask is, at run time"
WINDOW = "a sliding window"
LOWER = np.tril(np.ones((T, T), bool))


@pytest.fixture(autouse=True)
def tiny_tiles(tuned):
    """Then 10 queries make a staircase of two steps. With 23, each step is a loop and a shorter run is left over."""
    tuned(TILE_QUERIES=5, TILE_SCORES=2 * B * 5 * T, TILE_MOST_WIDTHS=2)
    tuned(ATTENTION_LEAST_SCORES=1, ATTENTION_LEAST_QUERIES=1, ATTENTION_LEAST_KEYS=1)


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def strategy(function, *args):
    return next((choice.notes[0] for choice in choices(function, *args) if choice.rule == "tiled_attention"), None)


def attend(q, k, v, before=lambda scores: scores, after=lambda weights: weights, softmax=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", after(softmax(before(jnp.einsum("bqhd,bkhd->bhqk", q, k)))), v)


def masking(mask, fill=-1e30):
    return lambda *qkv: attend(*qkv, lambda scores: jnp.where(mask() if callable(mask) else mask, scores / 2, fill))


def as_flax(q, k, v):
    positions = jnp.broadcast_to(jnp.arange(T), (B, T))
    mask = (positions[:, :, None] >= positions[:, None, :])[:, None].astype(np.float32)
    keep = (np.arange(T * T).reshape(T, T) % 5 > 0) / 0.8
    return attend(q / 2, k, v, lambda s: jnp.where(mask, s, np.finfo(np.float32).min), lambda w: w * keep)


def as_equinox(q, k, v):
    def one_head(q, k, v, keep):
        weights = jax.nn.softmax(jnp.where(~jnp.tril(jnp.ones((T, T), bool)), -np.inf, q @ k.T))
        return jnp.where(keep, weights / 0.8, 0) @ v

    keep = np.random.default_rng(0).random((B, H, T, T)) < 0.8
    return jax.vmap(jax.vmap(one_head, (1, 1, 1, 0), 1))(q, k, v, keep)


def keys_first(q, k, v, temperature):
    """No batch, the softmax written out along the first axis, and a learnt scale for each query."""
    terms = jnp.exp((k @ q.T) * temperature)
    return v.T @ (terms / terms.sum(0))


def relative_bias(q, k, v, bias, by_key):
    return attend(q, k, v, lambda scores: bias + 0.5 * scores + by_key)


def masked_twice(q, k, v):
    mask = LOWER & (np.arange(T) != 4)[:, None]
    return attend(q, k, v, lambda s: jnp.where(mask, s, -np.inf), lambda w: jnp.where(mask, w, 0))


QKV = [(B, T, H, D)] * 3
SPELLINGS = {
    "jax.nn": (lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), [(B, 23, 2, D)] * 3, CAUSAL),
    "grouped keys, window and lengths": (
        lambda *qkv: jax.nn.dot_product_attention(
            *qkv, local_window_size=(2, 1), key_value_seq_lengths=np.int32([7, T])
        ),
        [(B, T, H, D), (B, T, 2, D), (B, T, 2, D)],
        EVERY,
    ),
    "flax": (as_flax, QKV, CAUSAL),
    "equinox": (as_equinox, QKV, CAUSAL),
    "keys first": (keys_first, [(7, D), (5, D), (5, 2), (7,)], EVERY),
    "learnt biases": (relative_bias, [(1, 23, H, D), (1, 5, H, D), (1, 5, H, 2), (H, 23, 5), (5,)], EVERY),
    "additive mask": (lambda *qkv: attend(*qkv, lambda s: s + np.where(LOWER, 0, -1e9)), QKV, CAUSAL),
    "more keys than queries": (masking(np.tri(7, T, T - 7, bool)), [(B, 7, H, D), *QKV[1:]], CAUSAL),
    "a query that sees nothing": (masking(LOWER & (np.arange(T) != 1)[:, None]), QKV, EVERY),
    "a fill that is not hopeless": (masking(LOWER, -3.0), QKV, EVERY),
    "a subtracted mask, and then the scale": (
        lambda q, k, v, bias: attend(q, k, v, lambda s: (s - 1e9 * (1 - LOWER) - bias) / 3),
        [*QKV, (H, 1, T)],
        LOOK,
    ),
    "a scale after the fill": (lambda *qkv: attend(*qkv, lambda s: 0.5 * jnp.where(LOWER, s, -3.0)), QKV, EVERY),
    "a bias after minus infinity": (
        lambda *qkv: attend(*qkv, lambda s: jnp.where(LOWER, s, -np.inf) - np.arange(T)),
        QKV,
        CAUSAL,
    ),
    "the maximum subtracted twice": (
        lambda *qkv: attend(*qkv, lambda s: s - lax.stop_gradient(s.max(-1, keepdims=True))),
        QKV,
        EVERY,
    ),
    "masked twice": (masked_twice, QKV, CAUSAL),
    "softmax's own mask": (
        lambda *qkv: attend(*qkv, softmax=lambda s: jax.nn.softmax(s, where=LOWER & (np.arange(T) != 4)[:, None])),
        QKV,
        CAUSAL,
    ),
    "a cap": (
        lambda q, k, v, bias: attend(q, k, v, lambda s: jnp.where(LOWER, 3 * jnp.tanh(s / 3) + bias, -np.inf) / 2),
        [*QKV, (H, T, T)],
        LOOK,
    ),
    "a causal window": (
        masking(np.tri(23, dtype=bool) & ~np.tri(23, k=-4, dtype=bool)),
        [(B, 23, 2, D)] * 3,
        WINDOW,
    ),
    "a window ahead, with more keys": (
        masking(np.tri(18, 31, 9, bool) & ~np.tri(18, 31, 4, bool)),
        [(B, 18, H, D), *[(B, 31, H, D)] * 2],
        WINDOW,
    ),
    "an additive window on both sides": (
        lambda *qkv: attend(*qkv, lambda s: s + np.where(abs(np.arange(23) - np.arange(23)[:, None]) < 3, 0, -1e9)),
        [(B, 23, H, D)] * 3,
        WINDOW,
    ),
    "a window that leaves a query nothing": (
        masking(np.tri(23, k=-1, dtype=bool) & ~np.tri(23, k=-4, dtype=bool)),
        [(B, 23, H, D)] * 3,
        EVERY,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_agrees_with_the_plain_rules(name, x64):
    function, shapes, expected = SPELLINGS[name]
    args = normal(*shapes)
    assert strategy(function, *args) == expected
    # `jax.nn.dot_product_attention` takes its softmax in float32.
    assert_same(*fast_and_plain(function, *args), atol=1e-5 if "jax.nn" in name or "grouped" in name else 1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_random_layouts(seed):
    """Every axis has the same length, so that mistaking one for another would raise no error."""
    rng = np.random.default_rng(seed)
    shuffled = lambda axes: "".join(rng.permutation(list(axes)))
    batch, group = "bh"[: rng.integers(3)], "g"[: rng.integers(2)]
    q, k, v, scores, out = (shuffled(batch + own) for own in (group + "qd", "kd", "ke", group + "qk", group + "qe"))
    bias, mask = ([3 if rng.random() < 0.6 else 1 for _ in scores] for _ in range(2))
    mask, first, second = rng.random(mask) < 0.8, *rng.choice([1, -1], 2)

    def product(operands, axes, result, order):
        return jnp.einsum(f"{','.join(axes[::order])}->{result}", *operands[::order])

    def function(query, key, value, bias):
        logits = jnp.where(mask, product((query, key), (q, k), scores, first) + bias, -20.0)
        return product((jax.nn.softmax(logits, scores.index("k")), value), (scores, v), out, second)

    args = normal(*([3] * len(axes) for axes in (q, k, v)), bias, dtype=np.float32)
    assert strategy(function, *args) is not None
    assert_same(*fast_and_plain(function, *args), atol=2e-5)


@pytest.mark.usefixtures("without_native")
def test_a_large_batch_is_split_where_there_is_one_device():
    visible = np.arange(T) < np.arange(2, 11)[:, None, None, None]
    function = lambda q, k, v, bias: attend(q, k, v, lambda scores: jnp.where(visible, scores + bias, -1e30))
    args = normal(*[(9, T, 2, D)] * 3, (2, 1, T), dtype=np.float32)
    assert "1x18x10x3xf32" in jax.jit(mj.grad(weighted(function))).lower(*args).as_text()
    assert_same(*fast_and_plain(function, *args), atol=2e-5)


def test_a_mask_that_is_data_is_inspected_at_run_time():
    def function(q, k, v, mask):
        return masking(lax.stop_gradient(mask) > 0)(q, k, v)

    qkv = normal(*[(1, T, 1, D)] * 3, dtype=np.float32)
    assert strategy(function, *qkv, np.float32(LOWER)) == LOOK
    masks = np.float32([LOWER, LOWER.T, LOWER & (np.arange(T) != 1)[:, None]])
    assert_same(
        *jax.jit(lambda masks: lax.map(lambda mask: fast_and_plain(function, *qkv, mask), masks))(masks), atol=1e-5
    )


@jax.custom_jvp
def _softmax(x):
    return jax.nn.softmax(x)


_softmax.defjvp(lambda primals, tangents: (_softmax(*primals), tangents[0]))


def returns_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


NEAR_MISSES = {
    "softmax over the queries": lambda *qkv: attend(*qkv, softmax=lambda s: jax.nn.softmax(s, 2)),
    "softmax over both": lambda *qkv: attend(*qkv, softmax=lambda s: jax.nn.softmax(s, (2, 3))),
    "another row's sum": lambda *qkv: attend(*qkv, softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1)[:, :, None]),
    "another sum": lambda *qkv: attend(*qkv, softmax=lambda s: jnp.exp(s) / jnp.exp(2 * s).sum(-1, keepdims=True)),
    "one more in the sum": lambda *qkv: attend(
        *qkv, softmax=lambda s: (e := jnp.exp(s)) / (1 + e.sum(-1, keepdims=True))
    ),
    "a shift by key": lambda *qkv: attend(
        *qkv, softmax=lambda s: (e := jnp.exp(s - s.max(2, keepdims=True))) / e.sum(-1, keepdims=True)
    ),
    "a user's rule": lambda *qkv: attend(*qkv, softmax=_softmax),
    "a cap after the mask": lambda *qkv: attend(*qkv, lambda s: jnp.tanh(jnp.where(LOWER, s, -1e30))),
    "a cap that varies": lambda *qkv: attend(*qkv, lambda s: jnp.tanh(s) * np.arange(T, dtype=s.dtype)[:, None]),
    "a sum with another mask": lambda *qkv: attend(
        *qkv, softmax=lambda s: (e := jnp.exp(jnp.where(LOWER, s, -np.inf))) / e.sum(-1, where=LOWER.T, keepdims=True)
    ),
    "squared scores": lambda *qkv: attend(*qkv, lambda s: s * s),
    "a scale for each key": lambda *qkv: attend(*qkv, lambda s: s * np.arange(T, dtype=np.float32)),
    "a bias after the mask": lambda *qkv: attend(*qkv, lambda s: jnp.where(LOWER, s, -9.0) + LOWER),
    "a negative scale after the mask": lambda *qkv: attend(*qkv, lambda s: -0.5 * jnp.where(LOWER, s, -9.0)),
    "scores that are subtracted": lambda *qkv: attend(*qkv, lambda s: np.float32(LOWER) - s),
    "the maximum over the queries": lambda *qkv: attend(*qkv, lambda s: s - s.max(2, keepdims=True)),
    "a mask from the scores": lambda *qkv: attend(*qkv, lambda s: jnp.where(s > 0, s, -1e9)),
    "a learnt gate": lambda q, k, v: attend(q, k, v, after=lambda w: w * v[0, :, 0, 0]),
    "dropout to another value": lambda *qkv: attend(*qkv, after=lambda w: jnp.where(LOWER, w, 1)),
    "stopped scores": lambda *qkv: attend(*qkv, lax.stop_gradient),
    "weights that are returned": returns_weights,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert strategy(NEAR_MISSES[name], *normal(*QKV, dtype=np.float32)) is None


def test_a_discarded_query_of_nan_does_not_touch_the_gradient():
    sees = np.arange(T) != 4

    def function(q, k, v, slopes):
        bias = jnp.sqrt(slopes)
        out = attend(q, k, v, lambda scores: jnp.where(LOWER & sees[:, None], scores + bias, -np.inf))
        return jnp.where(sees[:, None, None], out, 0)

    q, k, v = normal(*QKV, dtype=np.float32)
    q[:, 4] = np.nan
    assert strategy(function, q, k, v, np.float32(LOWER)) is not None
    fast, plain = fast_and_plain(function, q, k, v, np.float32(LOWER))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fast))
    assert_same([fast[1][i] for i in (0, 2, 3)], [plain[1][i] for i in (0, 2, 3)], atol=1e-5)


OTHERS = np.arange(T) != 4
UNPADDED = LOWER & (np.arange(T) > 2)
# The step before the softmax, the step after it, and which of the queries and keys has a row of NaN.
SELECTIONS = {
    "a bias as low as the fill": (
        lambda s, bias: jnp.where(LOWER, s + np.where(np.arange(T) > 2, 0, -1e9), -1e9),
        lambda w: jnp.where(LOWER, w, 0),
        None,
    ),
    "a learnt bias that hides every key": (
        lambda s, bias: s + (bias + np.where(UNPADDED, 0, -np.inf)),
        lambda w: jnp.where(UNPADDED, w, 0),
        None,
    ),
    "an infinite factor": (lambda s, bias: s, lambda w: jnp.where(LOWER, w / np.float32(LOWER), 0), None),
    "a dropped query": (lambda s, bias: s, lambda w: jnp.where(OTHERS[:, None], w, 0), 0),
    "a masked query": (lambda s, bias: jnp.where(OTHERS[:, None], s, -1e9), lambda w: w, 0),
    "a masked key": (lambda s, bias: jnp.where(~OTHERS, -1e9, s), lambda w: w, 1),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_what_is_selected_away_touches_nothing(name):
    before, after, spoilt = SELECTIONS[name]
    function = lambda q, k, v, bias: after(jax.nn.softmax(before(q @ k.T, bias))) @ v
    args = normal(*[(T, D)] * 3, (T, T), dtype=np.float32)
    if spoilt is not None:
        args[spoilt][4] = np.nan
    assert strategy(function, *args) is not None
    assert_same(*fast_and_plain(function, *args), atol=1e-5)


def test_strict_promotion():
    def function(q, k, v, scale):
        return jax.nn.softmax((q @ k.T).astype(np.float32) * scale).astype(v.dtype) @ v

    args = *normal(*[(T, D)] * 3, dtype=jnp.bfloat16), np.ones((T, 1), np.float32)
    with jax.numpy_dtype_promotion("strict"):
        assert strategy(function, *args) == EVERY


def test_bfloat16_is_computed_in_float32():
    function, args = jax.nn.dot_product_attention, [a.astype(jnp.bfloat16) for a in normal(*[(1, 5, 2, D)] * 3)]
    assert strategy(function, *args) == EVERY
    (_, fast), (_, plain) = fast_and_plain(function, *args)
    assert_same(fast, plain, rtol=0.05, atol=0.05)


def test_second_order_through_the_tiles():
    mj.testing.check_rule(attend, *normal((1, 20, 1, 2), (1, 3, 1, 2), (1, 3, 1, 2)), quick=True, vmap=False)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_needs_no_more_collectives(kind):
    def function(x, w):
        visible = LOWER & (lax.stop_gradient(x[:, None, None, :, 0, 0]) > -1)
        return masking(visible)(x * w, x, x)

    assert_no_more_collectives(function, *normal(QKV[0], (D,), dtype=np.float32), kind=kind)


def test_no_array_grows_with_the_square_of_the_length(monkeypatch):
    monkeypatch.undo()
    length = 2048
    shapes = [jax.ShapeDtypeStruct((1, length, 2, 8), np.float32)] * 3
    traced = jax.jit(lambda *args: gradient(weighted(SPELLINGS["jax.nn"][0]), args)).trace(*shapes)
    compiled = traced.lower(lowering_platforms=("cpu",)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * length**2


def test_a_gpu_gets_the_stock_products():
    module = cuda_module(SPELLINGS["jax.nn"][0], *normal(*QKV, dtype=np.float32))
    assert module.count("dot_general") == 6
    assert "while" not in module
