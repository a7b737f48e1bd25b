"""The quick float32 functions, on arrays large enough to use them, against SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mooncake_jax as mj
from mooncake_jax.ops import elementary as exponentials

EPS, TINY = np.finfo(np.float32).eps, np.finfo(np.float32).tiny
SIZES = np.concatenate([np.linspace(0, 12, 20_000), np.linspace(12, 100, 20_000), np.logspace(-37, 38, 2000)])
SIGNED = np.concatenate([SIZES, -SIZES]).astype(np.float32)


def logistic_slope(x):
    return special.expit(x) * special.expit(-x)


def erfc_slope(x):
    return -2 / np.sqrt(np.pi) * np.exp(-x * x)


def assert_accurate(got, want, condition):
    """To four roundings, and one of the argument. XLA flushes what is below the smallest normal number."""
    assert np.all(abs(got - want) <= EPS * (4 + condition / 2) * abs(want) + 4 * TINY)


CASES = {
    "decay": (-abs(SIGNED), np.exp, np.exp, abs),
    "shared_decay": (-abs(SIGNED), np.exp, np.exp, abs),
    "logistic": (SIGNED, special.expit, logistic_slope, abs),
    "tanh": (SIGNED, np.tanh, lambda x: 4 * logistic_slope(2 * x), lambda x: 2 * abs(x)),
    "erfc": (SIGNED, special.erfc, erfc_slope, lambda x: 2 * x * x),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("engine", [mj, jax], ids=["ours", "jax"])
def test_value_and_slope(name, engine):
    x, value, slope, condition = CASES[name]
    function, exact = getattr(exponentials, name), x.astype(np.float64)
    y, dy = jax.jit(lambda x: engine.jvp(function, (x,), (jnp.ones_like(x),)))(x)
    assert_accurate(y, value(exact), np.minimum(condition(exact), 200))
    assert_accurate(dy, slope(exact), np.minimum(condition(exact), 200))


@pytest.mark.parametrize("name", CASES)
def test_limits_and_nan(name):
    x = np.tile(np.array([-np.inf, np.nan, -0.0, 0.0 if "decay" in name else np.inf], np.float32), 512)
    got, want = jax.jit(getattr(exponentials, name))(x), CASES[name][1](x)
    np.testing.assert_allclose(got, want, rtol=EPS, atol=0)


def test_tanh_reaches_one_and_never_passes_it():
    x = np.linspace(4, 12, 2**20, dtype=np.float32)
    y = np.asarray(jax.jit(exponentials.tanh)(x))
    assert y.max() == 1 and (y[x > 8.71] == 1).all()


@pytest.mark.usefixtures("without_native")
def test_only_a_cpu_gets_the_formulas():
    gradient = jax.jit(mj.grad(lambda x: jnp.square(jax.nn.gelu(x, approximate=False)).sum()))
    text = {p: gradient.trace(SIGNED).lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda")}
    assert "shift_left" in text["cpu"] and "erfc" not in text["cpu"] and "exponential" not in text["cpu"]
    assert "shift_left" not in text["cuda"] and "exponential" in text["cuda"]  # newer JAX spells erfc out


def test_second_derivatives_under_vmap():
    x = np.linspace(-9, 9, 2048, dtype=np.float32)
    want = logistic_slope(x.astype(np.float64)) * np.tanh(-x.astype(np.float64) / 2)
    for outer in (mj, jax):
        got = jax.jit(jax.vmap(outer.grad(mj.grad(jax.nn.sigmoid))))(x)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_a_weakly_typed_float32_stays_so_under_x64(name):
    with jax.enable_x64(False):
        x = jnp.full(2048, -0.5)
    with jax.enable_x64(True):
        y = jax.jit(getattr(exponentials, name))(x)
    assert y.dtype == np.float32
    assert_accurate(y, CASES[name][1](-0.5), 1)
