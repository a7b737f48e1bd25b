import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same
from .oracle import agrees_with_torch, import_torch, normal, passes_every_check, saved_bytes

KEY = jax.random.key(0)
BOTH = pytest.mark.parametrize("drop", [nn.dropout, nn.alpha_dropout])


def test_the_mask_is_a_bernoulli_draw_along_the_chosen_axes():
    x = normal(np.random.default_rng(0), 4, 3, 5).astype(np.float32)
    for axis, shape in [(None, x.shape), ((0, -1), (4, 1, 5)), (1, (1, 3, 1))]:
        keep = jax.random.bernoulli(KEY, 0.75, shape)
        assert_same(nn.dropout(KEY, x, 0.25, axis=axis), np.where(keep, x / 0.75, 0))


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_against_torch_with_the_same_mask(x64, name):
    torch = import_torch()
    keep = torch.tensor(np.asarray(jax.random.bernoulli(KEY, 0.7, (12,))))

    def theirs(x):
        """PyTorch draws its own masks, so of many draws, take for each element one that did as ours."""
        torch.manual_seed(0)
        draws = getattr(torch.nn.functional, name)(x.expand(100, 12).clone(), 0.3, training=True)
        return torch.where(keep, draws.amax(0), draws.amin(0))

    agrees_with_torch(lambda x: getattr(nn, name)(KEY, x, 0.3), theirs, np.linspace(1, 2, 12))


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    x = normal(np.random.default_rng(1), 40_000).astype(np.float32)
    y = np.asarray(jax.jit(lambda x: nn.alpha_dropout(KEY, x, 0.4))(x))
    np.testing.assert_allclose([y.mean(), y.var()], [0, 1], atol=0.025)


@BOTH
def test_rules(drop):
    passes_every_check(lambda x: drop(KEY, x, 0.4), normal(np.random.default_rng(2), 3, 4))


def test_a_traced_probability_and_complex_values():
    x = normal(np.random.default_rng(3), 6, dtype=complex)
    mj.testing.check_rule(lambda x, p: nn.dropout(KEY, x, p), x, np.float64(0.3), order=1, quick=True)


@BOTH
def test_probabilities_of_zero_and_one(drop):
    x = jnp.array([1.0, jnp.inf, jnp.nan])

    def ends(x, zero, one):
        dropped, pullback = mj.vjp(lambda x: drop(KEY, x, one), x)
        return drop(KEY, x, zero), dropped, pullback(jnp.ones(3))[0]

    want = [x, np.zeros(3), np.zeros(3)]
    np.testing.assert_allclose(jax.jit(ends)(x, 0.0, 1.0), want, 1e-6)
    np.testing.assert_array_equal(jax.jit(lambda x: ends(x, 0, 1))(x), want)


@BOTH
def test_a_traced_probability_out_of_range_gives_nan(drop):
    assert np.isnan(jax.jit(jax.vmap(lambda p: drop(KEY, jnp.ones(4), p)))(np.float32([-0.1, 1.5]))).all()


@BOTH
def test_the_pullback_keeps_only_the_mask(drop):
    x = jax.ShapeDtypeStruct((10, 100), "float32")
    assert saved_bytes(lambda x: drop(KEY, x, 0.5), x) <= 1000 + 8
    assert saved_bytes(lambda x: drop(KEY, x, 0.5, axis=0), x) <= 10 + 8


@BOTH
def test_bad_arguments(drop):
    x = np.ones((2, 3), np.float32)
    for p in (-0.1, 1.1, np.nan):
        with pytest.raises(ValueError, match=r"dropout\(x: \(2, 3\)\): p must be a probability"):
            drop(KEY, x, p)
    with pytest.raises(ValueError, match="axis=2 is out of range"):
        drop(KEY, x, 0.5, axis=2)
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        drop(x, KEY, 0.5)
