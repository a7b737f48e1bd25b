import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same
from ..passes.layers import saved_on_cpu
from .oracle import agrees_with_torch, import_torch, normal, passes_every_check

X = 3 * normal(np.random.default_rng(0), 2, 3, 4)


def family(x, axis):
    total = jnp.broadcast_to(nn.logsumexp(x, axis=axis, keepdims=True), x.shape)
    return jnp.stack([nn.softmax(x, axis=axis), nn.logsoftmax(x, axis=axis), total])


@pytest.mark.parametrize("axis", [1, (2, 0), None])
def test_agrees_with_pytorch(axis):
    torch = import_torch()

    def theirs(x):
        total = torch.logsumexp(x, (0, 1, 2) if axis is None else axis, keepdim=True)
        if isinstance(axis, int):
            return torch.stack([x.softmax(axis), x.log_softmax(axis), total.expand(x.shape)])
        return torch.stack([(x - total).exp(), x - total, total.expand(x.shape)])

    agrees_with_torch(functools.partial(family, axis=axis), theirs, X + 800)


def test_passes_every_check():
    passes_every_check(functools.partial(family, axis=(0, 2)), X / 3)


def test_logsumexp_defaults_to_all_axes():
    np.testing.assert_allclose(nn.logsumexp(X), np.log(np.exp(X).sum()), rtol=1e-6)


def test_infinities_and_nan():
    x = np.array([[np.inf, 1, np.inf], [-np.inf, 0, 0], [-np.inf] * 3, [np.nan, np.inf, 0]], np.float32)
    probabilities = np.array([[0.5, 0, 0.5], [0, 0.5, 0.5], [np.nan] * 3, [np.nan] * 3])
    np.testing.assert_array_equal(nn.softmax(x), probabilities)
    np.testing.assert_allclose(np.exp(nn.logsoftmax(x)), probabilities, rtol=1e-6)
    np.testing.assert_allclose(nn.logsumexp(x, axis=1), [np.inf, np.log(2), -np.inf, np.nan], rtol=1e-6)
    probabilities[2] = 0
    np.testing.assert_array_equal(mj.grad(lambda x: nn.logsumexp(x, axis=1).sum())(x), probabilities)
    assert nn.logsumexp(np.zeros(0)) == -np.inf


@pytest.mark.parametrize("function", [nn.softmax, nn.logsoftmax])
def test_a_discarded_row_does_not_touch_the_gradient(function):
    x = np.array([[0, 1], [-np.inf, -np.inf]], np.float32)
    loss = lambda x: function(x)[0, 0]
    assert_same(jax.jit(mj.grad(loss))(x), np.concatenate([jax.grad(loss)(x[:1]), np.zeros((1, 2), np.float32)]))


@pytest.mark.parametrize("function", [nn.softmax, nn.logsoftmax, nn.logsumexp])
def test_keeps_one_array(function):
    x = np.zeros((8, 64), np.float32)
    assert saved_on_cpu(function, x) < 1.3 * x.nbytes


@pytest.mark.parametrize(("x", "axis", "error"), [(X, 3, ValueError), (X, (0, -3), ValueError), (X + 0j, 0, TypeError)])
def test_bad_arguments(x, axis, error):
    with pytest.raises(error, match=r"softmax\(x: \(2, 3, 4\)\)"):
        nn.softmax(x, axis=axis)
