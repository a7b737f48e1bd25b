"""The rules for ``lax.conv_general_dilated``, plain and fast, as a user reaches them."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax.numerics.convolution import Convolution
from mooncake_jax.numerics.geometry import ROLES, Axis, Geometry
from mooncake_jax.ops.convolution import Contraction
from mooncake_jax.target import Target
from tests.backends.convolutions import assert_close, random_arrays, random_convolution, random_geometry, textbook
from tests.helpers import assert_same

PLAIN, FAST = mj.Config(fast_rules=False, strict=True), mj.Config(strict=True)
BOTH = pytest.mark.parametrize("config", [PLAIN, FAST], ids=["plain", "fast"])
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


def same(batch, size, inputs, outputs, window=3, stride=1, groups=1):
    axis = Axis(size, window, stride, window // 2, window // 2)
    return Convolution.channels_last(Geometry(batch, (axis, axis), groups, inputs, outputs))


def operands(convolution, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(convolution.shape(role)).astype(dtype) for role in ROLES]


def pulled(engine, function, x, w, dy, **options):
    y, pullback = engine.vjp(function, x, w, **options)
    return *pullback(dy), y


def check_against_textbook(convolution, arrays, tolerance):
    def results(arrays, config):
        x, w, dy = (convolution.from_canonical(role, arrays[role]) for role in ROLES)
        found = (
            *pulled(mj, convolution.output, x, w, dy, config=config),
            mj.jvp(convolution.output, (x, w), (x, w), config=config)[1] / 2,
        )
        return [convolution.to_canonical(role, array) for role, array in zip((*ROLES, "output"), found)]

    want = textbook(convolution.geometry, arrays)
    for found in jax.jit(lambda arrays: [results(arrays, config) for config in (PLAIN, FAST)])(arrays):
        for role, array in zip((*ROLES, "output"), found):
            assert array.dtype == arrays[role].dtype
            assert_close(array, want[role], tolerance, f"{role}: {convolution}")


@pytest.mark.parametrize("seed", range(10))
def test_random_geometry_and_layout(seed, x64):
    rng = np.random.default_rng(seed)
    geometry = random_geometry(rng, rank=(0, 1, 2, 2, 3, 1, 2, 2, 3, 4)[seed])
    arrays = random_arrays(rng, geometry, np.complex128 if seed % 5 == 1 else np.float64)
    check_against_textbook(random_convolution(rng, geometry), arrays, 1e-12)


@pytest.mark.parametrize(
    ("geometry", "formulation"),
    [
        (Geometry(3, (Axis(13, 3, 1, 1, 2), Axis(18, 3, 1, 0, 1)), 1, 96, 80), "winograd"),
        (Geometry(2, (Axis(11, 3, 2, 0, 1), Axis(9, 2, 1, 1, 0)), 24, 1, 2), "direct"),
        (Geometry(2, (Axis(9, 1, 2), Axis(12, 1, 2)), 1, 40, 72), "im2col"),
    ],
)
def test_sizes_at_which_each_formulation_is_chosen(geometry, formulation):
    assert formulation in Contraction(geometry, ("input", "filter")).describe(Target("cpu"), np.dtype(np.float32))
    rng = np.random.default_rng(0)
    check_against_textbook(random_convolution(rng, geometry), random_arrays(rng, geometry, np.float32), 1e-4)


def test_negative_padding_with_many_channels():
    """XLA's routine in jaxlib 0.10 gets it wrong. Padding wider than the window is negative in the gradient."""
    geometry = Geometry(1, (Axis(4, 3, low=4),), 1, 20, 20)
    arrays = random_arrays(np.random.default_rng(0), geometry, np.float32)
    check_against_textbook(Convolution.channels_last(geometry), arrays, 1e-5)
    cropping = Geometry(1, (Axis(4, 3, low=-1, high=1),), 1, 20, 20)
    arrays = random_arrays(np.random.default_rng(0), cropping, np.float32)
    check_against_textbook(Convolution.channels_last(cropping), arrays, 1e-5)


@pytest.mark.parametrize(("dtype", "rounding"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-11)])
def test_half_precision_is_rounded_once(dtype, rounding):
    geometry = Geometry(2, (Axis(300, 3, 1, 1, 1),), 8, 1, 1)
    arrays = {role: abs(array) for role, array in random_arrays(np.random.default_rng(0), geometry, dtype).items()}
    check_against_textbook(Convolution.channels_last(geometry), arrays, rounding)


@BOTH
def test_preferred_element_type(config):
    convolution = same(2, 4, 3, 2)
    x, w, dy = operands(convolution, jnp.bfloat16)
    wide = functools.partial(convolution.output, preferred_element_type=np.float32)
    got = jax.jit(lambda: pulled(mj, wide, x, w, dy.astype(np.float32), config=config))()
    dx, dw, y = jax.jit(lambda: pulled(jax, convolution.output, *(a.astype(np.float32) for a in (x, w, dy))))()
    assert_same(got, (dx.astype(jnp.bfloat16), dw.astype(jnp.bfloat16), y), rtol=1e-2, atol=1e-5)


def test_no_winograd_for_half_or_requested_precision():
    geometry = same(16, 16, 128, 128).geometry
    assert "winograd" in Contraction(geometry, ("output",)).describe(Target("cpu"), np.dtype(np.float32))
    assert "winograd" not in Contraction(geometry, ("output",)).describe(Target("cpu"), np.dtype(jnp.bfloat16))
    assert "winograd" not in Contraction(geometry, ("output",), (lax.Precision.HIGH,) * 2).describe(
        Target("cpu"), np.dtype(np.float32)
    )


@BOTH
@pytest.mark.parametrize("convolution", [same(0, 3, 2, 2), same(2, 3, 0, 2)], ids=["no batch", "no channels"])
def test_empty_arrays(convolution, config):
    x, w, dy = operands(convolution)
    assert_same(pulled(mj, convolution.output, x, w, dy, config=config), tuple(map(np.zeros_like, (x, w, dy))))


@BOTH
@pytest.mark.parametrize("discarded", ["example", "pixels", "channel"])
def test_discarded_outputs_do_not_touch_the_gradient(discarded, config):
    convolution = same(2, 4, 2, 2)
    x, w, _ = operands(convolution)
    bad_x, bad_w = x.copy(), w.copy()
    if discarded == "example":
        keep, bad_x[1] = np.array([True, False]).reshape(2, 1, 1, 1), np.nan
    elif discarded == "pixels":
        keep, bad_x[:, 3] = (np.arange(4) < 2).reshape(1, 4, 1, 1), np.nan
    else:
        keep, bad_w[..., 1] = np.array([True, False]).reshape(1, 1, 1, 2), np.nan

    def loss(x, w):
        return jnp.where(keep, convolution.output(x, w), 0).sum()

    assert_same(jax.jit(mj.grad(loss, (0, 1), config=config))(bad_x, bad_w), jax.jit(jax.grad(loss, (0, 1)))(x, w))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 2, None), (None, None, 1), (1, 0, None), (0, 4, 2)], ids=str)
def test_vmap_of_the_pullback(axes):
    convolution = same(2, 4, 2, 3, stride=2, groups=2)
    pairs = zip(operands(convolution), operands(convolution, seed=1), axes)
    args = [first if axis is None else np.stack([first, second], axis) for first, second, axis in pairs]
    ours, theirs = (jax.vmap(functools.partial(pulled, engine, convolution.output), axes) for engine in (mj, jax))
    assert_same(*jax.jit(lambda *args: (ours(*args), theirs(*args)))(*args), atol=1e-5)


def test_jax_differentiates_our_gradient():
    convolution = same(2, 4, 2, 3, stride=2)
    x, w, _ = operands(convolution)

    def second_order(engine, x, w):
        gradient = engine.grad(lambda x, w: jnp.sin(convolution.output(x, w)).sum(), (0, 1))
        return jax.jvp(gradient, (x, w), (x, w)), jax.vjp(gradient, x, w)[1]((x, w))

    assert_same(*jax.jit(lambda x, w: [second_order(engine, x, w) for engine in (mj, jax)])(x, w), 1e-4, 1e-4)


def test_convolution_in_a_loop_keeps_the_library_layout():
    """In a loop XLA runs any other layout one product at a time."""
    convolution = Convolution(same(2, 4, 2, 2).geometry, lax.ConvDimensionNumbers(*[(0, 1, 2, 3)] * 3))
    x, w, _ = operands(convolution)

    def loss(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(convolution.output(x, w)), None), x, length=3)[0].sum()

    compiled = jax.jit(mj.grad(loss, (0, 1))).lower(x, w).compile()
    assert_same(compiled(x, w), jax.jit(jax.grad(loss, (0, 1)))(x, w), 1e-4, 1e-5)
    if jax.default_backend() == "cpu":
        assert set(re.findall(r"dim_labels=([\w>-]+)", compiled.as_text())) <= {"b01f_01io->b01f"}


def loss_of(convolution):
    return lambda x, w: jnp.square(convolution.output(x, w)).sum()


def test_a_gpu_gets_plain_convolutions():
    convolution = same(8, 32, 1, 1, groups=64)
    gradient = jax.jit(mj.value_and_grad(loss_of(convolution), (0, 1)))
    module = jax.export.export(gradient, platforms=["cuda"])(*operands(convolution)[:2]).mlir_module()
    assert module.count("stablehlo.convolution") == 3
    assert "stablehlo.gather" not in module


def test_symbolic_batch():
    convolution = same(3, 4, 1, 1, groups=2)
    x, w, _ = operands(convolution)
    gradient = jax.jit(mj.grad(loss_of(convolution), (0, 1)))
    exported = jax.export.export(gradient)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 2"), x.dtype), w)
    assert_same(exported.call(x, w), gradient(x, w), atol=1e-5)


def collectives(compiled):
    names = re.findall(r" (all-\w+|collective-\w+|reduce-scatter)(?:-start)?\(", compiled.as_text())
    return collections.Counter(names)


@two_devices
@pytest.mark.parametrize(
    "convolution",
    [
        same(64, 32, 64, 64),
        same(8, 16, 1, 1, stride=2, groups=32),
        same(8, 32, 3, 64, 5, 2),
        same(8, 16, 16, 16, groups=4),
    ],
    ids=["chunked on one device", "depthwise", "stem", "grouped"],
)
def test_a_sharded_batch_adds_no_collectives(convolution):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P())]
    args = [jax.ShapeDtypeStruct(convolution.shape(role), np.float32, sharding=s) for role, s in zip(ROLES, shardings)]
    ours, theirs = (jax.jit(engine.grad(loss_of(convolution), (0, 1))).lower(*args).compile() for engine in (mj, jax))
    assert collectives(ours) <= collectives(theirs)
    assert ours.output_shardings[0].is_equivalent_to(shardings[0], 4)


@two_devices
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_data_parallel_gradient_equals_the_single_device_one(kind):
    convolution = same(4, 8, 1, 1, groups=16)
    x, w, _ = operands(convolution)
    loss = loss_of(convolution)
    want = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    axis_type = jax.sharding.AxisType.Auto if kind == "auto" else jax.sharding.AxisType.Explicit
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",), axis_types=(axis_type,))):
        gradient, specs = mj.grad(loss, (0, 1)), (jax.P("data"), jax.P())
        if kind == "shard_map":
            gradient = jax.shard_map(gradient, in_specs=specs, out_specs=specs)
        assert_same(jax.jit(gradient)(*jax.device_put((x, w), specs)), want, 1e-4, 1e-3)
