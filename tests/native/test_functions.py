"""Each elementwise primitive: its error in ulps against mpmath, and its edge values in every dtype against XLA."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax

from fuzz.guarded import run_guarded
from mooncake_jax.backends.native.scalars.arithmetic import FUNCTIONS
from mooncake_jax.ops.elementary import decay, elementary, logistic_slope

pytestmark = pytest.mark.usefixtures("x64")
FLOATS = ["float32", "float64"]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]

# By function: the reference, the least and greatest size of an argument, its signs, and the most ulps of error.
ACCURACY = {
    "exp": (mp.exp, 1e-9, 80, (1, -1), 1.5),
    "expm1": (mp.expm1, 1e-25, 80, (1, -1), 2.5),
    "log": (mp.log, 1e-30, 1e30, (1,), 1.5),
    "log1p": (mp.log1p, 1e-25, 1e20, (1,), 1.5),
    "tanh": (mp.tanh, 1e-25, 30, (1, -1), 3.5),
    "logistic": (lambda x: 1 / (1 + mp.exp(-x)), 1e-5, 80, (1, -1), 3),
    "sinh": (mp.sinh, 1e-20, 88, (1, -1), 3),
    "cosh": (mp.cosh, 1e-5, 88, (1, -1), 2),
    "asinh": (mp.asinh, 1e-20, 1e30, (1, -1), 2.5),
    "acosh": (mp.acosh, 1, 1e30, (1,), 2.5),
    "atanh": (mp.atanh, 1e-20, 0.9999, (1, -1), 2.5),
    "sin": (mp.sin, 1e-9, 1e12, (1, -1), 2),
    "cos": (mp.cos, 1e-9, 1e12, (1, -1), 2),
    "tan": (mp.tan, 1e-9, 1e12, (1, -1), 4),
    "asin": (mp.asin, 1e-9, 1, (1, -1), 3.5),
    "acos": (mp.acos, 1e-9, 1, (1, -1), 3.5),
    "atan": (mp.atan, 1e-20, 1e20, (1, -1), 2.5),
    "erf": (mp.erf, 1e-20, 7, (1, -1), 3),
    "erfc": (mp.erfc, 1e-5, 9, (1, -1), 8),
    "erf_inv": (mp.erfinv, 1e-9, 0.9999999, (1, -1), 8),
    "digamma": (mp.digamma, 3, 1e20, (1,), 8),
    "lgamma": (mp.loggamma, 3, 1e30, (1,), 3),
    "rsqrt": (lambda x: 1 / mp.sqrt(x), 1e-30, 1e30, (1,), 1.5),
}


def ulps(found, reference, *args):
    with mp.workprec(200):
        exact = [reference(*(mp.mpf(float(x)) for x in each)) for each in zip(*args)]
        return max(
            abs(mp.mpf(float(a)) - b) / float(np.spacing(abs(found.dtype.type(b)))) for a, b in zip(found, exact)
        )


def spread(low, high, signs, dtype, seed=0):
    rng = np.random.default_rng(seed)
    sizes = np.concatenate([np.geomspace(low, high, 300), rng.uniform(low, min(high, low + 8), 500)])
    return (sizes * rng.choice(signs, len(sizes))).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ACCURACY)
def test_error_in_ulps(name, dtype):
    reference, low, high, signs, most = ACCURACY[name]
    x = spread(low, high, signs, dtype)
    assert ulps(run_guarded(getattr(lax, name), x), reference, x) <= most


@pytest.mark.parametrize("dtype", FLOATS)
def test_error_of_functions_of_two_arguments(dtype):
    x, y = spread(1e-2, 1e2, (1,), dtype), np.random.default_rng(1).permutation(spread(1e-3, 18, (1, -1), dtype))
    assert ulps(run_guarded(lax.pow, x, y), mp.power, x, y) <= 6
    assert ulps(run_guarded(lax.atan2, x - 4, y), mp.atan2, x - 4, y) <= 3
    np.testing.assert_array_equal(run_guarded(lax.rem, x**9, y), np.fmod(x**9, y))
    np.testing.assert_array_equal(run_guarded(lax.rem, y * 3, y), np.fmod(y * 3, y))


@pytest.mark.parametrize("dtype", FLOATS)
def test_digamma_near_and_below_zero(dtype):
    x = spread(1e-6, 3, (1, -1), dtype)[1:-501:2] * np.array(0.99, dtype)
    exact = np.array([float(mp.digamma(float(each))) for each in x])
    np.testing.assert_allclose(
        run_guarded(lax.digamma, x), exact, rtol=8 * np.finfo(dtype).eps, atol=8 * np.finfo(dtype).eps
    )


def test_the_functions_that_fast_rules_use():
    x = spread(1e-5, 80, (1, -1), "float32")
    assert ulps(run_guarded(decay, -abs(x)), mp.exp, -abs(x)) <= 1.5
    assert ulps(run_guarded(logistic_slope, x), lambda x: 1 / (2 * mp.cosh(x / 2)) ** 2, x) <= 5
    np.testing.assert_array_equal(run_guarded(decay, np.float32([0, -200, -np.inf, np.nan])), [1, 0, 0, np.nan])


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(
            [low, low + 1, high, high - 1, 0, 1, 2, 7, 8, 31, 32, 63, 64, *[-1, -2, -65] * (low < 0)], dtype
        )
    sizes = [0, 1e-30, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 17, 60, 128, 256, 1000, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def assert_like_xla(function, *args, rtol=0):
    """In vectors, and in single numbers."""
    expected = jax.jit(function)(*args)
    one_by_one = lambda *args: lax.map(lambda each: function(*each), args)
    for found in run_guarded(lambda *args: (function(*args), one_by_one(*args)), *args):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol, atol=1e-36) if rtol else np.testing.assert_array_equal(
            found, expected
        )


def accepted(function, count):
    """Every combination of edge values, for each dtype that JAX lets the function have."""
    for dtype in ["bool", *INTEGERS, *FLOATS]:
        args = [np.array(each, dtype) for each in zip(*itertools.product(edges(dtype), repeat=count))]
        try:
            jax.eval_shape(function, *args)
        except TypeError:
            continue
        yield dtype, args


def primitive(name):
    return (
        getattr(lax, f"{name}_p").bind
        if name.endswith("_to")
        else getattr(lax, name, None) or getattr(lax, f"bitwise_{name}")
    )


names = str.split
EXACT_OF_ONE = names("neg not floor ceil abs sign square sqrt round is_finite population_count clz")
EXACT_OF_TWO = names("add sub mul div rem max min and or xor lt le gt ge eq ne eq_to lt_to le_to nextafter")
EXACT_OF_TWO += names("shift_left shift_right_logical shift_right_arithmetic")
ROUNDED = {**dict.fromkeys([*ACCURACY, "cbrt"], 1), "pow": 2, "atan2": 2}
WITH_PARAMETERS = {
    "integer_pow": lambda x: jnp.stack([x**n for n in (0, 1, 2, 3)]),
    "clamp": lambda x: lax.clamp(x[::-1], x, jnp.roll(x, 3)),
    "select_n": lambda x: lax.select_n(jnp.arange(len(x)) % 3, x, x[::-1], jnp.roll(x, 1)),
    "add_any": lambda x: jax.grad(lambda y: (y * x).sum() + (y * x).sum())(x) if x.dtype.kind == "f" else x,
    "bitcast_convert_type": lambda x: (
        lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}") if x.dtype != bool else x
    ),
}


def test_every_function_is_tested():
    assert set(FUNCTIONS) == {
        *EXACT_OF_ONE,
        *EXACT_OF_TWO,
        *ROUNDED,
        *WITH_PARAMETERS,
        "convert_element_type",
        elementary.name,
    }


@pytest.mark.parametrize("name", [*EXACT_OF_ONE, *EXACT_OF_TWO])
def test_exact_at_the_edges(name):
    cases = list(accepted(primitive(name), 1 + (name in EXACT_OF_TWO)))
    assert cases
    for _, args in cases:
        if name == "nextafter":  # XLA flushes the step from zero
            args = [x[args[0] != 0] for x in args]
        assert_like_xla(
            primitive(name), *args, rtol=1e-30 if name in ("mul", "div", "square") and args[0].dtype.kind == "f" else 0
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ROUNDED)
def test_rounded_at_the_edges(name, dtype):
    args = [np.array(each, dtype) for each in zip(*itertools.product(edges(dtype), repeat=ROUNDED[name]))]
    if name == "lgamma":  # XLA misses its two roots
        args = [x[(x != 1) & (x != 2)] for x in args]
        assert not run_guarded(lax.lgamma, np.array([1, 2], dtype)).any()
    assert_like_xla(primitive(name), *args, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", WITH_PARAMETERS)
def test_with_parameters(name):
    for _, (x,) in accepted(WITH_PARAMETERS[name], 1):
        found, expected = run_guarded(WITH_PARAMETERS[name], x), jax.jit(WITH_PARAMETERS[name])(x)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-36, strict=True)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_conversions(dtype):
    every = lambda x: [x.astype(new) for new in ["bool", *INTEGERS, *FLOATS]]
    for found, expected in zip(run_guarded(every, edges(dtype)), jax.jit(every)(edges(dtype))):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "name", ["sin", "tan", "tanh", "sinh", "expm1", "log1p", "asinh", "asin", "atan", "erf", "sign"]
)
def test_an_odd_function_keeps_the_sign_of_zero(name):
    assert np.signbit(run_guarded(getattr(lax, name), np.array([0.0, -0.0]))).tolist() == [False, True]


@pytest.mark.parametrize("size", [1, 40])
def test_a_long_line_of_sines_of_huge_arguments(size):
    x = np.linspace(1, 2, size)
    with jax.enable_x64():
        found = run_guarded(lambda x: sum(lax.sin(x * 2.0**power) for power in range(70)), x)
    np.testing.assert_allclose(found, sum(np.sin(x * 2.0**power) for power in range(70)), atol=1e-13)
