"""Each way that the native back end convolves, between guard pages, against the textbook formula."""

import dataclasses

import numpy as np
import pytest

from fuzz.guarded import WIDTHS, run_guarded
from mooncake_jax.backends.native.layers import winograd
from mooncake_jax.numerics.geometry import ROLES, Axis, Geometry
from mooncake_jax.ops.convolution import Contraction

from ..backends.convolutions import random_arrays, random_geometry, textbook

# Groups, inputs and outputs: few of each, depthwise, a stem, grouped, and dense.
CHANNELS = [(2, 2, 3), (1, 1, 1), (19, 1, 1), (32, 1, 1), (1, 3, 20), (1, 1, 16), (3, 9, 7), (1, 17, 33), (8, 1, 2)]


def every_role(geometry, arrays, **target):
    contraction = Contraction(geometry, ("output",))
    return run_guarded(lambda arrays: {role: contraction.find(role, arrays) for role in ROLES}, arrays, **target)


def assert_right(geometry, seed=0):
    arrays = random_arrays(np.random.default_rng(seed), geometry, np.float32)
    found, expected = every_role(geometry, arrays, vector_bits=WIDTHS[seed % 2]), textbook(geometry, arrays)
    for role in ROLES:
        assert np.linalg.norm(found[role] - expected[role]) <= 1e-5 * np.linalg.norm(expected[role]), role


@pytest.mark.parametrize("seed", range(45))
def test_random_geometries(seed, tuned):
    tuned(NATIVE_CHUNK_WORK=300, NATIVE_MOST_PHASES=27)
    geometry = random_geometry(np.random.default_rng(seed), [2, 2, 1, 2, 3][seed % 5])
    groups, inputs, outputs = CHANNELS[seed % len(CHANNELS)]
    assert_right(dataclasses.replace(geometry, groups=groups, inputs=inputs, outputs=outputs), seed)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("size", "window", "stride", "groups"), [(12, 7, 1, 24), (9, 5, 1, 40), (16, 5, 2, 16)])
def test_wide_depthwise(size, window, stride, groups, seed):
    assert_right(Geometry(2, (Axis(size, window, stride, window // 2, window // 2),) * 2, groups, 1, 1), seed)


WINOGRAD = [
    Geometry(3, (Axis(12, 3, 1, 1, 1), Axis(16, 3, 1, 1, 1)), 1, 32, 48),
    Geometry(2, (Axis(15, 3, 1, 0, 2), Axis(19, 3, 1, -1, 1)), 1, 25, 37),
    Geometry(7, (Axis(7, 3, 1, 1, 1), Axis(10, 3, 1, 2, -2)), 1, 40, 24),
]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("geometry", WINOGRAD)
def test_winograd(geometry, seed):
    assert winograd.suits(geometry)
    assert_right(geometry, seed)


def test_winograd_gives_exactly_zero_on_a_blank_background():
    arrays = random_arrays(np.random.default_rng(0), WINOGRAD[0], np.float32)
    arrays["input"][:, 2:] = 0
    found = every_role(WINOGRAD[0], arrays)["output"]
    assert found[:, :3].all() and not found[:, 3:].any()


@pytest.mark.parametrize("geometry", [WINOGRAD[2], Geometry(2, (Axis(8, 3, 2), Axis(10, 3, 2)), 1, 3, 16)])
def test_an_input_that_no_window_reads_may_be_nan(geometry):
    arrays = random_arrays(np.random.default_rng(0), geometry, np.float32)
    arrays["input"][:, :, -1] = np.nan
    assert all(np.isfinite(found).all() for found in every_role(geometry, arrays).values())


def test_a_mask_of_which_half_is_constant():
    """LLVM 22 made a plain load of that half."""
    assert_right(Geometry(2, (Axis(7, 1, 3, 1, 1), Axis(8, 1, 1, 0, 1)), 1, 1, 16), seed=1)
