import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, channels_first, import_torch, normal, passes_every_check, saved_bytes

MODES = {nn.pad_zeros: "constant", nn.pad_reflect: "reflect", nn.pad_symmetric: "symmetric"}
MODES |= {nn.pad_repeat: "edge", nn.pad_circular: "wrap"}


@pytest.mark.parametrize("seed", range(3))
def test_against_numpy_even_when_wider_than_the_array(seed):
    """Padding an array of indices says where each element goes, and so gives the gradient too."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, seed + 1)
    widths = rng.integers(0, 7, (len(shape), 2))
    x = np.arange(1, shape.prod() + 1, dtype=np.float32).reshape(shape)
    cotangent = rng.integers(-9, 9, shape + widths.sum(1)).astype(np.float32)

    def both(pad, x):
        y, pullback = mj.vjp(lambda x: pad(x, widths.tolist()), x)
        return y, pullback(cotangent)[0]

    for mode, (y, dx) in zip(MODES.values(), jax.jit(lambda x: [both(pad, x) for pad in MODES])(x)):
        want = np.pad(x, widths, mode)
        np.testing.assert_array_equal(y, want)
        np.testing.assert_array_equal(np.ravel(dx), np.bincount(want.ravel().astype(int), cotangent.ravel())[1:])


@pytest.mark.parametrize(
    ("pad", "mode", "rank"),
    [
        (nn.pad_zeros, "constant", 2),
        (nn.pad_reflect, "reflect", 3),
        (nn.pad_repeat, "replicate", 2),
        (nn.pad_circular, "circular", 1),
    ],
)
def test_against_torch(pad, mode, rank):
    rng, F = np.random.default_rng(rank), import_torch().nn.functional
    widths = rng.integers(0, 3, (rank, 2))
    theirs = channels_first(lambda x: F.pad(x, widths[::-1].ravel().tolist(), mode))
    agrees_with_torch(lambda x: pad(x, widths), theirs, normal(rng, 2, *rng.integers(3, 6, rank), 2))


def test_rules():
    def f(x, val):
        return jnp.stack([nn.pad_constant(x, (2, 1), val, axis=1), *(pad(x, (2, 1), axis=1) for pad in MODES)])

    passes_every_check(f, normal(np.random.default_rng(0), 2, 3), np.float64(0.7))


@pytest.mark.parametrize(
    ("pad", "widths", "axis", "shape"),
    [
        (nn.pad_zeros, 1, None, (7, 8, 9, 10)),
        (nn.pad_reflect, 1, None, (5, 8, 9, 8)),
        (nn.pad_reflect, (1, 2), None, (5, 8, 11, 8)),
        (nn.pad_reflect, (0, 1, 2, 3), None, (5, 7, 12, 8)),
        (nn.pad_zeros, (0, 1, 2, 3), None, (5, 8, 11, 14)),
        (nn.pad_zeros, ((0, 1), 2), None, (5, 7, 11, 8)),
        (nn.pad_repeat, ((0, 1), 0, 0, 2), None, (6, 6, 7, 12)),
        (nn.pad_circular, (1, 2), -1, (5, 6, 7, 11)),
        (nn.pad_symmetric, (1, 2), (3, 0), (9, 6, 7, 10)),
    ],
)
def test_ways_to_give_the_widths(pad, widths, axis, shape):
    x = jax.ShapeDtypeStruct((5, 6, 7, 8), "int32")
    y = jax.eval_shape(lambda x: pad(x, widths, axis=axis), x)
    assert (y.shape, y.dtype) == (shape, "int32")


def test_the_value_is_not_cut_to_fit():
    assert nn.pad_constant(np.ones(1), (0, 1), 1j).tolist() == [1, 1j]
    assert nn.pad_constant(np.arange(2), 1, 0.5).tolist() == [0.5, 0, 1, 0.5]


def test_bfloat16_accumulates_in_float32():
    gradient = jax.jit(mj.grad(lambda x: nn.pad_repeat(x, (1023, 0)).sum()))(jnp.ones(2, jnp.bfloat16))
    assert gradient.tolist() == [1024, 1]


@pytest.mark.parametrize("pad", MODES)
def test_the_pullback_keeps_nothing(pad):
    assert saved_bytes(lambda x: pad(x, 2), jax.ShapeDtypeStruct((2, 8, 8, 3), "float32")) == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.pad_zeros(x, -1), ValueError, r"pad_zeros\(x: \(2, 0, 3\)\): pad must be at least 0"),
        (lambda x: nn.pad_zeros(x, (1, 2)), ValueError, "one for each of 3 axes"),
        (lambda x: nn.pad_zeros(x, [(1, 2, 3)]), ValueError, r"an int or \(low, high\)"),
        (lambda x: nn.pad_zeros(x, 1.5), TypeError, "pad must be an integer"),
        (lambda x: nn.pad_zeros(x, 1, axis=(0, -3)), ValueError, "names an axis twice"),
        (lambda x: nn.pad_constant(x, 1, np.ones(2)), ValueError, "val must be a scalar"),
        (lambda x: nn.pad_reflect(x, 1), ValueError, "empty axis"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 0, 3), np.float32))
