"""Every formulation against the textbook formula, whatever the cost model would choose."""

import dataclasses

import jax
import numpy as np
import pytest

from mooncake_jax import tuning
from mooncake_jax.backends.xla_cpu.conv.chunks import Chunks
from mooncake_jax.backends.xla_cpu.conv.direct import Direct
from mooncake_jax.backends.xla_cpu.conv.im2col import Im2col
from mooncake_jax.backends.xla_cpu.conv.library_call import LibraryCall
from mooncake_jax.backends.xla_cpu.conv.plan import Options, candidates, plan
from mooncake_jax.backends.xla_cpu.conv.winograd import Winograd
from mooncake_jax.numerics.geometry import Axis, Geometry
from mooncake_jax.numerics.winograd import MOST_POINTS, transforms
from mooncake_jax.ops.convolution import Contraction
from mooncake_jax.target import Target
from tests.backends.convolutions import assert_close, random_arrays, random_geometry, textbook

PULLBACK = ("input", "filter")
RESULTS = [("output",), ("input",), ("filter",), PULLBACK]
FLOAT32 = Options(np.dtype(np.float32))


def square(batch, size, inputs, outputs, window, stride=1, groups=1):
    return Geometry(batch, (Axis(size, window, stride, window // 2, window // 2),) * 2, groups, inputs, outputs)


def steps_by(formulation, geometry, results=RESULTS):
    found = (step for roles in results for step in candidates(geometry, roles, FLOAT32))
    return [step for step in found if step.formulation in (formulation, formulation.for_swapped_filter())]


def check(steps, arrays, tolerance=1e-12):
    assert steps
    want = textbook(steps[0].geometry, arrays)
    results = jax.jit(lambda arrays: [step.run(arrays) for step in steps])(arrays)
    for step, found in zip(steps, results):
        assert set(found) == set(step.results)
        for role, array in found.items():
            assert_close(array, want[role], tolerance, f"{step}: {step.geometry}")


def draw(rng, formulation, rank):
    """Steps for a random geometry that the formulation takes on both sides: the output, and the whole pullback."""
    while True:
        geometry = random_geometry(rng, rank, dense=isinstance(formulation, Winograd) and rng.random() < 0.7)
        steps = steps_by(formulation, geometry, [("output",), ("filter",), PULLBACK])
        if steps and steps[-1].results == PULLBACK:
            return [step for step in steps if step.source == "input" or step.results == PULLBACK]


@pytest.fixture
def short_loops(tuned):
    """Has small filters take the paths of large ones, and compiles faster."""
    tuned(DIRECT_MOST_TERMS=5, DIRECT_MOST_POSITIONS=4)


@pytest.mark.parametrize("formulation", [LibraryCall(), Im2col(), Direct(), Winograd()], ids=lambda f: type(f).__name__)
@pytest.mark.parametrize("seed", range(6))
def test_random_geometry(formulation, seed, x64, short_loops):
    rng = np.random.default_rng([seed, len(repr(formulation))])
    steps = draw(rng, formulation, rank=(1, 2, 1, 2, 2, 3)[seed])
    check(steps, random_arrays(rng, steps[0].geometry, np.complex128 if seed == 2 else np.float64))


@pytest.mark.parametrize("formulation", [Im2col(), Direct(), Winograd(4)], ids=lambda f: type(f).__name__)
@pytest.mark.parametrize(("count", "bands"), [(2, 1), (4, 2), (3, 3)])
def test_chunks_and_bands(formulation, count, bands, x64, short_loops):
    rng = np.random.default_rng([count, len(repr(formulation))])
    steps = draw(rng, formulation, rank=1 + (bands == 2))[-2:]
    steps = [
        dataclasses.replace(step, geometry=step.geometry.with_batch(2), chunks=Chunks(count, bands)) for step in steps
    ]
    check(steps, random_arrays(rng, steps[0].geometry))


@pytest.mark.parametrize("formulation", [Im2col(), Direct()], ids=lambda f: type(f).__name__)
def test_windows_that_end_before_the_input_begins(formulation, x64):
    geometry = Geometry(1, (Axis(1, 2, stride=4, low=3),), groups=1, inputs=2, outputs=2)
    check(steps_by(formulation, geometry), random_arrays(np.random.default_rng(0), geometry))


def test_no_spatial_axes(x64):
    geometry = Geometry(3, (), groups=2, inputs=2, outputs=3)
    check(steps_by(Im2col(), geometry), random_arrays(np.random.default_rng(0), geometry))


@pytest.mark.parametrize("window", range(1, MOST_POINTS))
def test_winograd_transforms_correlate(window):
    rng = np.random.default_rng(window)
    for tile in range(1, MOST_POINTS - window + 2):
        x, w, t = rng.standard_normal(tile + window - 1), rng.standard_normal(window), transforms(tile, window)
        np.testing.assert_allclose(t.output.T @ ((t.input @ x) * (t.filter @ w)), np.correlate(x, w), atol=1e-12)


@pytest.mark.parametrize(
    "geometry",
    [square(2, 12, 64, 64, 3), square(2, 8, 16, 16, 5), Geometry(1, (Axis(8, 3, 1, 1, 1),) * 3, 1, 16, 16)],
    ids=["3x3", "5x5", "3x3x3"],
)
def test_winograd_keeps_four_digits_in_float32(geometry):
    arrays = random_arrays(np.random.default_rng(0), geometry, np.float32)
    arrays["input"] = np.maximum(arrays["input"], 0) + 1  # a large mean, as after a relu, costs the most digits
    check(steps_by(Winograd(6 if geometry.rank == 3 else 8), geometry, [("output",), PULLBACK]), arrays, 1e-4)


@pytest.mark.parametrize("formulation", [Im2col(), Direct(), Winograd()], ids=lambda f: type(f).__name__)
def test_ignored_inputs_and_other_groups_do_not_touch_the_results(formulation, x64, short_loops):
    """The first input is cropped, and the last is past the last window."""
    geometry = Geometry(1, (Axis(9, 3, stride=2, low=-1),), groups=2, inputs=1, outputs=2)
    arrays = random_arrays(np.random.default_rng(0), geometry)
    want, steps = textbook(geometry, arrays), steps_by(formulation, geometry)
    arrays["input"][:, [0, 8]] = np.nan
    for array in arrays.values():
        array[..., 1, :] = np.nan
    for found in jax.jit(lambda arrays: [step.run(arrays) for step in steps])(arrays):
        for role, array in found.items():
            assert_close(np.asarray(array)[..., 0, :], want[role][..., 0, :], 1e-12)


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        (square(16, 32, 1, 1, 3, groups=96), Direct),
        (square(8, 28, 1, 1, 31, stride=2, groups=96), Direct),
        (square(16, 32, 16, 96, 1), Im2col),
        (square(16, 16, 128, 128, 3), Winograd),
    ],
)
def test_cost_model_makes_the_clear_choices(geometry, expected):
    assert {type(step.formulation) for roles in RESULTS for step in plan(geometry, roles, FLOAT32)} == {expected}


def test_lowering_where_rank_promotion_is_forbidden():
    geometry = square(16, 32, 1, 1, 3, groups=96)
    arrays = {role: jax.ShapeDtypeStruct(geometry.shape(role), np.float32) for role in ("input", "filter")}
    with jax.numpy_rank_promotion("raise"):
        lowered = jax.jit(Contraction(geometry, ("output",)).__call__).trace(arrays).lower(lowering_platforms=("cpu",))
    assert "stablehlo.convolution" not in lowered.as_text()


def test_tiny_convolutions_compile_no_unrolled_loops():
    steps = (step for roles in RESULTS for step in plan(square(2, 6, 2, 3, 3), roles, FLOAT32))
    assert {type(step.formulation) for step in steps} <= {LibraryCall, Im2col}


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_large_images_are_cut_into_chunks(batch):
    geometry = square(batch, 513, 64, 64, 3)
    for formulation in (Im2col(), Winograd()):
        (step,) = (s for s in candidates(geometry, ("output",), FLOAT32) if s.formulation == formulation)
        assert formulation.scratch(step.chunks.piece(geometry), True, False) * 4 <= 2 * tuning.CONV_CHUNK_BYTES
    partitioned = dataclasses.replace(FLOAT32, target=Target(partitioned=True))
    assert {step.chunks for step in candidates(geometry, PULLBACK, partitioned)} == {Chunks()}
