import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same, equations
from .oracle import agrees_with_torch, import_torch, normal, passes_every_check, saved_bytes

KEY = jax.random.key(0)


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def _elu(x, alpha=1):
    return x if x > 0 else alpha * mp.expm1(x)


DEFINITIONS = {
    "sigmoid": _sigmoid,
    "tanh_fast": mp.tanh,
    "logsigmoid": lambda x: -mp.log1p(mp.exp(-x)),
    "softplus": lambda x: mp.log1p(mp.exp(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "logcosh": lambda x: mp.log(mp.cosh(x)),
    "lisht": lambda x: x * mp.tanh(x),
    "tanhshrink": lambda x: x - mp.tanh(x),
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "hardtanh": lambda x: min(max(x, -1), 1),
    "hardsigmoid": lambda x: min(max((x + 3) / 6, 0), 1),
    "hardswish": lambda x: x * min(max((x + 3) / 6, 0), 1),
    "leakyrelu": lambda x: x if x > 0 else x / 100,
    "trelu": lambda x: x if x > 1 else 0,
    "softshrink": lambda x: mp.sign(x) * max(abs(x) - 0.5, 0),
    "elu": _elu,
    "celu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "swish": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2,
    "gelu_erf": lambda x: x * mp.ncdf(x),
    "mish": lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
}
NAMES = list(DEFINITIONS)
WITH_PARAMETER = ["leakyrelu", "elu", "celu", "softshrink", "trelu"]


def value_and_slope(f, x):
    y, pullback = mj.vjp(f, x)
    return y, pullback(jnp.ones_like(y))[0]


def of_all(x):
    """``{name: (value, slope)}``, from one compiled program."""
    return jax.device_get(jax.jit(lambda x: {name: value_and_slope(getattr(nn, name), x) for name in NAMES})(x))


@pytest.mark.parametrize(("dtype", "reach", "tolerance"), [("float64", 200.0, 1e-12), ("float32", 60.0, 3e-5)])
def test_values_and_slopes_keep_their_relative_accuracy(x64, dtype, reach, tolerance):
    sizes = np.array([1e-6, 1e-3, 0.19, 0.21, 0.6, 2.0, 5.0, 9.0, 19.0, 21.0, 35.0, reach], dtype)
    x = np.r_[-sizes, sizes]
    for name, got in of_all(x).items():
        with mp.workdps(400):
            points, f, step = [mp.mpf(float(v)) for v in x], DEFINITIONS[name], mp.mpf(10) ** -25
            want = np.array([(f(v), (f(v + step) - f(v - step)) / (2 * step)) for v in points], float).T
        np.testing.assert_allclose(got, want, tolerance, 100 * np.finfo(dtype).tiny, err_msg=name)


def test_infinities_give_the_limits_and_nan_stays():
    for name, (y, slope) in of_all(np.float32([-np.inf, np.inf, -1e30, 1e30, np.nan])).items():
        np.testing.assert_allclose(slope[:2], slope[2:4], equal_nan=False, err_msg=name)
        limits = np.where(np.abs(y[2:4]) > 1e20, np.copysign(np.inf, y[2:4]), y[2:4])
        np.testing.assert_allclose(y[[0, 1, 4]], [*limits, np.nan], err_msg=name)


def test_slopes_at_the_kinks():
    kinks = [-3, -1, -0.5, 0, 0.5, 1, 3, 6]
    found = of_all(np.float32(kinks))
    pinned = {
        "relu": {0: 0},
        "relu6": {0: 0, 6: 0},
        "leakyrelu": {0: 0.01},
        "hardtanh": {-1: 0, 1: 0},
        "hardsigmoid": {-3: 0, 3: 0},
        "hardswish": {-3: 0, 3: 1},
        "softshrink": {-0.5: 0, 0.5: 0},
        "trelu": {1: 0},
        "elu": {0: 1},
        "selu": {0: 1.7580993},
        "softplus": {0: 0.5},
        "logsigmoid": {0: 0.5},
        "softsign": {0: 1},
    }
    for name, slopes in pinned.items():
        assert {x: found[name][1][kinks.index(x)] for x in slopes} == pytest.approx(slopes), name
    assert found["trelu"][0][kinks.index(1)] == 0
    assert mj.grad(nn.elu)(0.0, 0.25) == 0.25


def test_smooth_activations_have_the_right_curvature_at_zero(x64):
    names = ["sigmoid", "softplus", "logsigmoid", "swish", "mish", "gelu", "gelu_erf", "lisht", "logcosh"]
    got = jax.jit(lambda x: [mj.grad(mj.grad(getattr(nn, name)))(x) for name in names])(0.0)
    np.testing.assert_allclose(got, [float(mp.diff(DEFINITIONS[name], 0, 2)) for name in names], atol=1e-12)


def test_against_torch_kinks_included():
    torch = import_torch()
    F = torch.nn.functional
    pairs = [(getattr(nn, name), getattr(F, name)) for name in NAMES if hasattr(F, name) and "gelu" not in name]
    pairs += [
        (nn.sigmoid_fast, F.sigmoid),
        (nn.tanh_fast, F.tanh),
        (nn.swish, F.silu),
        (nn.gelu_erf, F.gelu),
        (nn.leakyrelu, F.leaky_relu),
        *((f, lambda x: F.gelu(x, approximate="tanh")) for f in (nn.gelu, nn.gelu_tanh, nn.gelu_sigmoid)),
        (lambda x: nn.elu(x, alpha=0.25), lambda x: F.elu(x, 0.25)),
        (lambda x: nn.celu(x, 2), lambda x: F.celu(x, 2)),
        (lambda x: nn.trelu(x, 0.5), lambda x: F.threshold(x, 0.5, 0)),
        (lambda x: nn.softshrink(x, 1), lambda x: F.softshrink(x, 1)),
    ]
    x = np.r_[3 * normal(np.random.default_rng(1), 30), -3, -1, -0.5, 0, 0.5, 1, 3, 6]
    agrees_with_torch(
        lambda xs: jnp.stack([ours(x) for (ours, _), x in zip(pairs, xs)]),
        lambda xs: torch.stack([theirs(x) for (_, theirs), x in zip(pairs, xs)]),
        np.tile(x, (len(pairs), 1)),
        tolerance=1e-7,  # PyTorch's hardsigmoid has 1/6 in float32
    )


@pytest.mark.parametrize("names", [NAMES[:8], NAMES[8:16], NAMES[16:]], ids=lambda names: names[0])
def test_rules(names):
    x = 3 * normal(np.random.default_rng(2), len(names), 6)
    passes_every_check(lambda xs: jnp.stack([getattr(nn, name)(x) for name, x in zip(names, xs)]), x)


def test_parameters_are_differentiable_and_broadcast():
    rng = np.random.default_rng(3)

    def f(x, p):
        return jnp.stack([*(getattr(nn, name)(x, p) for name in WITH_PARAMETER), nn.rrelu(KEY, x, p / 2, p)])

    passes_every_check(f, normal(rng, 4, 3), rng.uniform(0.3, 0.9, 3))
    assert nn.leakyrelu(-1.0, jnp.array([1.0, 2.0])).tolist() == [-1, -2]


@pytest.mark.parametrize("name", NAMES)
def test_the_pullback_keeps_the_argument_or_a_mask(name):
    straight = name in ("relu6", "hardtanh", "hardsigmoid", "leakyrelu", "trelu", "softshrink")
    assert saved_bytes(getattr(nn, name), jax.ShapeDtypeStruct((1000,), "bfloat16")) <= (1000 if straight else 2000) + 8


def test_discarded_values_do_not_touch_the_gradient():
    def f(x):
        flat = nn.relu(jnp.sqrt(x) - 1) + nn.hardtanh(jnp.sqrt(x) - 2) + nn.trelu(jnp.sqrt(x))
        return flat + jnp.where(x > 1, nn.sigmoid(jnp.log(x - 1)), 0)

    assert jax.jit(mj.grad(f))(0.0) == 0


def test_dtypes():
    def dtype(f, *args):
        return jax.eval_shape(f, *args).dtype

    half = jnp.ones(2, jnp.float16)
    assert dtype(nn.sigmoid, jnp.arange(3)) == jnp.float32
    assert dtype(lambda x: nn.elu(x, 2), half) == dtype(lambda x: nn.rrelu(KEY, x), half) == jnp.float16
    assert dtype(nn.elu, half, jnp.ones(2)) == jnp.float32


def test_the_gradient_of_a_parameter_is_summed_in_float32():
    x, a = -jnp.ones(1024, jnp.bfloat16), jnp.bfloat16(0.5)
    assert jax.jit(mj.grad(lambda a: nn.leakyrelu(x, a).sum()))(a) == -1024


def test_rrelu_draws_a_slope_for_each_element():
    x = jnp.repeat(jnp.array([-2.0, 0.0, 2.0]), 2000).reshape(3, -1)
    y, slope = jax.device_get(jax.jit(lambda x: value_and_slope(lambda x: nn.rrelu(KEY, x), x))(x))
    assert_same(y, slope * np.asarray(x))
    assert (slope[2] == 1).all()
    np.testing.assert_allclose(np.quantile(slope[:2], [0, 0.5, 1]), [1 / 8, 11 / 48, 1 / 3], atol=0.005)


@pytest.mark.parametrize("axis", [0, -1])
def test_glu_against_torch(axis):
    x, F = normal(np.random.default_rng(4), 4, 3, 6), import_torch().nn.functional
    agrees_with_torch(lambda x: nn.glu(x, axis), lambda x: F.glu(x, axis), x)


def test_glu_rule():
    passes_every_check(nn.glu, normal(np.random.default_rng(5), 3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.glu(x), ValueError, r"glu\(x: \(2, 3\)\).*even size along axis=-?\d"),
        (lambda x: nn.glu(x, 2), ValueError, "axis=2 is out of range"),
        (lambda x: nn.elu(x, np.ones(2)), ValueError, r"alpha: \(2,\).*do not broadcast"),
        (lambda x: nn.celu(x, 0), ValueError, "alpha must not be 0"),
        (lambda x: nn.softshrink(x, -1), ValueError, "lambd must not be negative"),
        (lambda x: nn.rrelu(KEY, x, 0.5, 0.1), ValueError, "lo must not exceed hi"),
        (lambda x: nn.rrelu(x, 0.1), TypeError, "key must be a PRNG key"),
        (lambda x: nn.gelu(1j * x), TypeError, "x must be real"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), np.float32))


def test_a_large_network_computes_its_activations_again():
    x, w = jax.ShapeDtypeStruct((8192, 256), "float32"), jax.ShapeDtypeStruct((256, 256), "float32")
    gradient = mj.grad(lambda w, x: nn.gelu(nn.gelu(nn.gelu(x @ w) @ w) @ w).sum())
    assert any(eqn.primitive.name == "mooncake_ready" for eqn in equations(jax.make_jaxpr(gradient)(w, x)))


@pytest.mark.usefixtures("without_native")
def test_a_feed_forward_block_is_recognised(x64, tuned):
    tuned(FEED_FORWARD_LEAST_BYTES=2000, FEED_FORWARD_CHUNK_BYTES=1000)
    rng = np.random.default_rng(6)
    args = normal(rng, 36, 3), normal(rng, 3, 10), normal(rng, 10), np.float64(0.3)

    def loss(library):
        return lambda x, w, b, alpha: jnp.sin(library.elu(library.gelu(x @ w + b), alpha) @ w.T).sum()

    ours = mj.grad(loss(nn), (0, 1, 2, 3))
    assert any(eqn.primitive.name == "scan" for eqn in equations(jax.make_jaxpr(ours)(*args)))
    assert_same(jax.jit(ours)(*args), jax.jit(jax.grad(loss(jax.nn), (0, 1, 2, 3)))(*args), 1e-10, 1e-12)
