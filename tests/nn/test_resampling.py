import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, channels_first, import_torch, normal, passes_every_check, saved_bytes


def geometry(seed):
    """An image of 1 to 3 spatial axes, and a new size that may shrink, keep or greatly stretch each."""
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    return normal(rng, 2, *rng.integers(1, 7, rank), 2), rng.integers(1, [40, 13, 8][rank - 1], rank).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_linear_against_torch(seed):
    (x, size), align, F = geometry(seed), seed % 2 == 0, import_torch().nn.functional
    mode = ["linear", "bilinear", "trilinear"][len(size) - 1]
    theirs = channels_first(lambda x: F.interpolate(x, size, mode=mode, align_corners=align))
    agrees_with_torch(lambda x: getattr(nn, f"upsample_{mode}")(x, size=size, align_corners=align), theirs, x)


@pytest.mark.parametrize("seed", range(6))
def test_nearest_against_torch(seed):
    (x, size), F = geometry(seed), import_torch().nn.functional
    if seed < 3:
        size = [n * (axis + 2) for axis, n in enumerate(x.shape[1:-1])]
    theirs = channels_first(lambda x: F.interpolate(x, size, mode="nearest"))
    agrees_with_torch(lambda x: nn.upsample_nearest(x, size=size), theirs, x)


def test_scales_and_the_default_alignment():
    x = np.float32([0, 3]).reshape(1, 2, 1)
    np.testing.assert_allclose(np.ravel(nn.upsample_linear(x, 2)), [0, 1, 2, 3], 1e-6)
    assert jax.eval_shape(lambda x: nn.upsample_bilinear(x, (1.5, 0.5)), np.ones((1, 5, 5, 2))).shape == (1, 7, 2, 2)
    for dtype in (np.int32, bool):
        y = nn.upsample_nearest(x.astype(dtype), 2)
        assert y.dtype == dtype
        np.testing.assert_array_equal(y, x.astype(dtype).repeat(2, 1))


def test_an_infinity_reaches_only_its_neighbours():
    def both(x, dy):
        y, pullback = mj.vjp(lambda x: nn.upsample_linear(x[None, :, None], size=5).ravel(), x)
        return y, pullback(dy)[0]

    y, dx = jax.jit(both)(np.float32([np.inf, 1, 3]), np.float32([np.inf, 2, 1, 2, 1]))
    assert (y.tolist(), dx.tolist()) == ([np.inf, np.inf, 1, 2, 3], [np.inf, 3, 2])


def test_pixel_shuffle_against_torch():
    theirs = channels_first(lambda x: import_torch().nn.functional.pixel_shuffle(x, 3))
    agrees_with_torch(lambda x: nn.pixel_shuffle(x, 3), theirs, normal(np.random.default_rng(0), 2, 2, 3, 18))


def test_pixel_shuffle_in_one_and_three_dimensions():
    assert nn.pixel_shuffle(np.arange(8).reshape(1, 2, 4), 2)[0].tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    np.testing.assert_array_equal(nn.pixel_shuffle(np.arange(8).reshape(1, 1, 1, 1, 8), 2).ravel(), np.arange(8))


@pytest.mark.parametrize(
    "f",
    [lambda x: nn.pixel_shuffle(nn.upsample_nearest(x, (2, 1.5)), 2), lambda x: nn.upsample_bilinear(x, size=(19, 2))],
    ids=["nearest", "linear"],
)
def test_rules(f):
    x = normal(np.random.default_rng(1), 1, 2, 3, 4)
    passes_every_check(lambda x: jnp.square(f(x)), x)
    assert saved_bytes(f, x) == 0


def test_bfloat16_accumulates_in_float32():
    gradient = mj.grad(lambda x: nn.upsample_nearest(x, 1024).sum() + nn.upsample_linear(x, 1024).sum())
    assert jax.jit(gradient)(jnp.ones((1, 1, 1), jnp.bfloat16)).item() == 2048


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.upsample_nearest(x), ValueError, r"\(x: \(1, 4, 4, 6\)\): give exactly one of scale and size"),
        (lambda x: nn.upsample_nearest(x, 2, size=8), ValueError, "exactly one"),
        (lambda x: nn.upsample_linear(x, -1), ValueError, "scale=-1 leaves no pixels"),
        (lambda x: nn.upsample_linear(x, (2, 2, 2)), ValueError, "one for each of 2 axes"),
        (lambda x: nn.upsample_linear(x, size=0), ValueError, "size must be at least 1"),
        (lambda x: nn.upsample_linear(x[:, :0], 2), ValueError, "x has no pixels"),
        (lambda x: nn.upsample_trilinear(x, 2), ValueError, "with 3 spatial axes"),
        (lambda x: nn.pixel_shuffle(x, 2), ValueError, "6 channels do not divide"),
        (lambda x: nn.pixel_shuffle(x, 1.5), TypeError, "r must be an integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((1, 4, 4, 6), np.float32))
