import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, import_torch, normal, passes_every_check


@pytest.mark.parametrize(
    ("left", "right", "dtype"), [((3,), (3,), float), ((1,), (3,), complex), ((2, 3), (), float), ((), (2,), float)]
)
def test_batched_products_against_torch(left, right, dtype):
    rng = np.random.default_rng(len(left))
    m, k, n = rng.integers(1, 6, 3)
    a, b = normal(rng, *left, m, k, dtype=dtype), normal(rng, *right, n, k, dtype=dtype)
    agrees_with_torch(
        lambda a, b: nn.batched_mul(a, nn.batched_adjoint(b)) + nn.batched_vec(a, b[..., 0, :])[..., None],
        lambda a, b: a @ b.mH + a @ b[..., 0, :, None],
        a,
        b,
    )
    np.testing.assert_array_equal(nn.batched_transpose(a.astype(np.complex64)), a.astype(np.complex64).mT)


def test_dense_layers_against_torch():
    rng, F = np.random.default_rng(1), import_torch().nn.functional
    agrees_with_torch(
        lambda x, w, b: nn.dense_bias_act(nn.mish, x, w, b) + nn.bias_act(None, nn.dense_bias_act(None, x, w), b),
        lambda x, w, b: F.mish(F.linear(x, w.T, b)) + F.linear(x, w.T, b),
        *(normal(rng, *shape) for shape in [(2, 3, 4), (4, 5), (5,)]),
    )


def test_rules():
    def f(a, w, b):
        return nn.batched_vec(nn.batched_mul(nn.batched_transpose(a), nn.dense_bias_act(nn.swish, a, w, b)), b)

    rng = np.random.default_rng(2)
    passes_every_check(f, normal(rng, 2, 3, 4), normal(rng, 4, 5), normal(rng, 5))


def test_bfloat16_accumulates_in_float32():
    """A running sum of ones would stop at 256."""
    x, w, b = (jnp.ones(shape, jnp.bfloat16) for shape in [(1024, 1024), (1024, 1), (1,)])
    y, (dw, db) = jax.jit(mj.value_and_grad(lambda w, b: nn.dense_bias_act(None, x, w, b).mean(), (0, 1)))(w, b)
    assert (y, dw[0, 0], db[0]) == (1024, 1, 1)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (nn.batched_mul, [(2, 3, 4), (2, 5, 6)], r"a: \(2, 3, 4\), b: \(2, 5, 6\).*4 columns, but b has 5 rows"),
        (nn.batched_mul, [(2, 3, 4), (3, 4, 6)], "the batches do not broadcast"),
        (nn.batched_mul, [(2, 3, 4), (4,)], "b must be a matrix"),
        (nn.batched_vec, [(2, 3, 4), ()], "b must be a vector"),
        (nn.batched_adjoint, [(4,)], "a must be a matrix"),
        (lambda *a: nn.dense_bias_act(None, *a), [(2, 3), (4, 3)], r"w must be \(in, out\)"),
        (lambda *a: nn.bias_act(None, *a), [(2, 3), (2,)], r"bias has shape \(2,\), which does not broadcast"),
    ],
)
def test_bad_shapes(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        function(*(np.ones(shape, np.float32) for shape in shapes))


def test_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match="activation must be a function or None"):
        nn.bias_act(np.ones(3), np.ones(3))
