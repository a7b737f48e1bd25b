import itertools

import jax
import numpy as np
import pytest
from scipy import ndimage

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, channels_first, import_torch, normal, passes_every_check, saved_bytes

SETTINGS = [
    *itertools.product([2], ["zeros", "border"], [True, False], ["bilinear"]),
    *[(3, "zeros", False, "bilinear"), (3, "border", True, "bilinear")],
    *[(2, "zeros", True, "nearest"), (3, "border", False, "nearest")],
]


@pytest.mark.parametrize(("rank", "padding_mode", "align_corners", "method"), SETTINGS)
def test_grid_sample_against_torch(rank, padding_mode, align_corners, method):
    rng, F = np.random.default_rng([rank, align_corners, len(padding_mode)]), import_torch().nn.functional
    x, grid = normal(rng, 2, *rng.integers(2, 6, rank), 3), rng.uniform(-1.6, 1.6, (2, *rng.integers(3, 5, rank), rank))
    grid[0] = rng.choice([-1, -0.5, 0, 1], grid.shape[1:])  # on the kinks
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    theirs = channels_first(lambda x, grid: F.grid_sample(x, grid, method, **options))
    agrees_with_torch(lambda x, grid: nn.grid_sample(x, grid, method=method, **options), theirs, x, grid)


def test_grid_sample_rule():
    rng = np.random.default_rng(0)
    x, grid = normal(rng, 2, 3, 4, 2), rng.uniform(-1.3, 1.3, (2, 5, 2))
    passes_every_check(nn.grid_sample, x, grid)


def test_the_pullback_keeps_no_more_than_the_arguments():
    x, grid = np.ones((2, 8, 8, 16), np.float32), np.ones((2, 8, 8, 2), np.float32)
    assert saved_bytes(nn.grid_sample, x, grid) <= x.nbytes + grid.nbytes


def test_kinks_and_points_that_are_not_finite():
    x = np.float32([[0, 1, 4]] * 2).reshape(1, 2, 3, 1)
    grid = np.float32([[[u, 0] for u in (-1, 0, 1, np.inf, -1e30, np.nan)]])

    def both(grid, mode):
        y, pullback = mj.vjp(lambda grid: nn.grid_sample(x, grid, padding_mode=mode), grid)
        return y.ravel(), pullback(np.ones(y.shape, np.float32))[0][0, :5, 0]

    zeros, border = jax.device_get(jax.jit(lambda grid: [both(grid, "zeros"), both(grid, "border")])(grid))
    np.testing.assert_equal(zeros, ([0, 1, 4, 0, 0, np.nan], [1, 3, -4, 0, 0]))
    np.testing.assert_equal(border, ([0, 1, 4, 4, 0, np.nan], [0, 3, 0, 0, 0]))


@pytest.mark.parametrize(("method", "order"), [("bilinear", 1), ("nearest", 0)])
def test_imrotate_against_scipy(x64, method, order):
    x, angles = normal(np.random.default_rng(1), 3, 5, 6, 2), np.array([0.3, -2.0, 7.0])
    got = jax.jit(lambda x: nn.imrotate(x, angles, method=method, rotation_center=(2, 2.5)))(x)
    options = {"axes": (0, 1), "reshape": False, "order": order, "mode": "grid-constant"}
    want = [ndimage.rotate(image, np.degrees(angle), **options) for image, angle in zip(x, angles)]
    np.testing.assert_allclose(got, want, atol=1e-12)


def test_imrotate_turns_about_a_whole_pixel_by_default():
    x = np.arange(1, 17, dtype=np.int32).reshape(1, 4, 4, 1)
    y = jax.jit(lambda x: nn.imrotate(x, np.pi / 2, method="nearest"))(x)
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y[0, 1:, 1:], np.rot90(x[0, 1:, 1:]))


def test_imrotate_rule():
    def f(x, theta, centre):
        return nn.imrotate(x, theta, rotation_center=centre)

    # Its interpolation is that of grid_sample, which gets every check.
    x = normal(np.random.default_rng(2), 1, 3, 4, 2)
    mj.testing.check_rule(f, x, np.float64(0.6), np.array([1.2, 1.7]), order=1, vmap=False, quick=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: nn.grid_sample(x, np.ones((2, 3, 3, 3))),
            r"grid: \(2, 3, 3, 3\).*must have shape \(2, \*points, 2\)",
        ),
        (lambda x: nn.grid_sample(x, np.ones((1, 3, 3, 2))), "grid must have shape"),
        (lambda x: nn.grid_sample(x[0], np.ones((4, 3, 1))), "2 or 3 spatial axes"),
        (lambda x: nn.grid_sample(x, np.ones((2, 2)), padding_mode="reflection"), "padding_mode must be one of"),
        (lambda x: nn.imrotate(x, 1.0, method="cubic"), "method must be one of 'bilinear', 'nearest'"),
        (lambda x: nn.imrotate(x, np.ones(3)), r"theta has shape \(3,\)"),
        (lambda x: nn.imrotate(x, 1.0, rotation_center=1), r"rotation_center must be \(row, column\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 4, 4, 1), np.float32))
