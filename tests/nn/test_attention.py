import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same
from .oracle import agrees_with_torch, import_torch, normal, passes_every_check

KEY = jax.random.key(0)


def arguments(batch, queries, keys, heads=4, key_heads=2):
    rng = np.random.default_rng([queries, keys])
    shapes = [(queries, heads, 3), (keys, key_heads, 3), (keys, key_heads, 2)]
    return *(normal(rng, *batch, *shape) for shape in shapes), normal(rng, heads, queries, keys)


# The last is large enough to go in tiles.
@pytest.mark.parametrize(("batch", "queries", "keys"), [((), 3, 5), ((2, 2), 130, 140)])
def test_agrees_with_pytorch(batch, queries, keys):
    torch, args = import_torch(), arguments(batch, queries, keys)
    mask = np.random.default_rng(0).random((*batch[1:], 1, queries, keys)) < 0.7
    mask[..., 1, :] = False

    def theirs(q, k, v, bias):
        hidden = torch.tensor(~(mask & np.tri(queries, keys, dtype=bool)))
        heads_first = (a.transpose(-2, -3) for a in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, bias.masked_fill(hidden, -np.inf), enable_gqa=True).transpose(-2, -3)

    ours = functools.partial(nn.dot_product_attention, mask=mask, is_causal=True)
    agrees_with_torch(ours, theirs, *args)
    with jax.enable_x64():  # with no derivative in sight, the body runs
        assert_same(np.asarray(ours(*args)), theirs(*map(torch.tensor, args)).numpy(), 1e-10, 1e-10)


def test_passes_every_check():
    mask = np.array([[True, True, False], [False] * 3])
    attend = functools.partial(nn.dot_product_attention, mask=mask, dropout=0.25, key=KEY, scale=0.3)
    with jax.enable_x64():
        passes_every_check(attend, *arguments((2,), 2, 3))


def test_weights_dropout_and_merged_heads(x64):
    q, k, v, bias = arguments((2,), 5, 6)
    bias[:, 2] = -np.inf
    options = {"dropout": 0.25, "key": KEY, "mask": nn.make_causal_mask(k)[:5]}

    @jax.jit
    def forms():
        merged = (a.reshape(2, a.shape[1], -1) for a in (q, k, v))
        return (
            nn.dot_product_attention(q, k, v, bias, return_weights=True, **options),
            nn.dot_product_attention(*merged, bias, nheads=4, **options),
            nn.dot_product_attention_scores(q, k, bias, is_causal=True),
            nn.dot_product_attention(q, k, v, dropout=1.0, key=KEY),
        )

    (out, weights), merged, undropped, all_dropped = forms()
    assert_same(out, np.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, 2)))
    assert_same(merged, out.reshape(2, 5, 8))
    assert_same(undropped.sum(-1), np.broadcast_to([1.0, 1, 0, 1, 1], (2, 4, 5)))
    assert_same(weights, jnp.where(jax.random.bernoulli(KEY, 0.75, weights.shape), undropped / 0.75, 0))
    assert not all_dropped.any()


def test_memory_is_linear_in_the_length():
    args = [jax.ShapeDtypeStruct((1, 1536, 2, 8), np.float32)] * 3
    attend = functools.partial(nn.dot_product_attention, is_causal=True)
    for function in (attend, mj.grad(lambda *args: attend(*args).sum())):
        compiled = jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1536**2


def test_make_causal_mask():
    np.testing.assert_array_equal(nn.make_causal_mask(2), [[True, False], [True, True]])
    assert nn.make_causal_mask(np.zeros((2, 3, 5)), axis=-1).shape == (5, 5)


Q = np.zeros((2, 3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ((Q, Q[:, :, :3], Q[:, :, :3]), {}, ValueError, "4 query heads do not divide among 3"),
        ((Q, Q[..., :2], Q), {}, ValueError, r"k: \(2, 3, 4, 2\).*the depth of q"),
        ((Q, Q, Q[:, :2]), {}, ValueError, "v must have"),
        ((Q, Q[0], Q), {}, ValueError, "must all be"),
        ((Q, Q, Q), {"nheads": 2}, ValueError, "do not divide into nheads=2"),
        ((Q, Q, Q), {"mask": np.ones((3, 3))}, TypeError, "mask must be boolean"),
        ((Q, Q, Q, np.ones((3, 2))), {}, ValueError, "bias has shape"),
        ((Q, Q, Q), {"dropout": 1.5, "key": KEY}, ValueError, "dropout must be a probability"),
        ((Q, Q, Q), {"dropout": 0.5}, TypeError, "key must be a PRNG key"),
    ],
)
def test_bad_arguments(arrays, options, error, message):
    with pytest.raises(error, match=message):
        nn.dot_product_attention(*arrays, **options)
