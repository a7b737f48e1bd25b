"""Every elementwise slope against mpmath, from the smallest normal number to the largest.

An error is allowed only in proportion to how much rounding the argument would change the true slope.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import mpmath as mp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj

TINY = [1e-300, 1e-160, 1e-36, 1e-21, 1e-9, 1e-4]
HUGE = [1e4, 1e9, 1e21, 1e36, 1e160, 1e300]
UNIT = [*TINY, 0.02, 0.3, 0.6, 0.9, 1 - 2**-10, 1 - 2**-22, 1 - 2**-50]
MIDDLE = [1 + 2**-50, 1 + 2**-22, 1.4, 2.7, 5.3, 9.1, 12.5, 20.3, 26.2, 40.7, 84.4, 340.6, 700.2]
MODERATE = UNIT + MIDDLE
POSITIVE = MODERATE + HUGE


def signed(points):
    return [*points, *(-x for x in points)]


def grid(*axes):
    return [tuple(point) for point in np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    exact: Callable
    points: Sequence
    function: Callable | None = None  # by default, the one of that name in `lax`
    digits: int = 760  # enough to see a slope of 1e-300 in a function near 1, with a step of 1e-330
    ulps: float = 8
    second_order: Sequence = ()  # where the Hessian is checked too


def scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def erf_less_limit(x):
    """The same slope as erf, from a function that does not flatten against 1."""
    return mp.erf(x) if abs(x) < 1 else -mp.sign(x) * mp.erfc(abs(x))


def smaller_tail(lower, upper):
    """The same slopes as a distribution function, from whichever tail keeps its digits."""

    def exact(*args):
        return value if (value := lower(*args)) < 0.5 else -upper(*args)

    def with_fixed_tail(point):
        return lower if exact(*point) > 0 else lambda *args: -upper(*args)

    exact.near = with_fixed_tail
    return exact


lower_gamma = smaller_tail(
    lambda a, x: mp.gammainc(a, 0, x, regularized=True), lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True)
)
lower_beta = smaller_tail(
    lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
    lambda a, b, x: mp.betainc(b, a, 0, 1 - x, regularized=True),
)

SPARSE = [1e-300, 1e-160, 1e-30, 1e-20, 0.7, 3.0, 1e20, 1e30, 1e160, 1e300]
GRADED = signed([1e-9, 0.3, 0.9, 1.4, 9.1, 20.3, 26.2, 340.6, 1e4, 1e9])
ELEMENTARY = [
    Case("sqrt", mp.sqrt, POSITIVE),
    Case("rsqrt", lambda x: 1 / mp.sqrt(x), POSITIVE),
    Case("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), signed(POSITIVE), ulps=64),
    Case("square", lambda x: x * x, signed(POSITIVE)),
    Case("one_minus_square", lambda x: 1 - x * x, signed(POSITIVE)),
    Case("integer_pow", lambda x: x**5 + x**-2, signed(POSITIVE), lambda x: x**5 + x**-2),
    Case("abs", abs, signed(POSITIVE)),
    Case("exp", mp.exp, signed(MODERATE)),
    Case("exp2", lambda x: 2**x, signed(MODERATE)),
    Case("expm1", mp.expm1, signed(MODERATE)),
    Case("exp2m1", lambda x: 2**x - 1, signed(MODERATE)),
    Case("log", mp.log, POSITIVE),
    Case("log2", lambda x: mp.log(x, 2), POSITIVE),
    Case("log1p", mp.log1p, signed(UNIT) + MIDDLE + HUGE),
    Case("log2p1", lambda x: mp.log(1 + x, 2), signed(UNIT) + MIDDLE + HUGE),
    Case("logistic", lambda x: 1 / (1 + mp.exp(-x)), signed([*MODERATE, 1e4]), second_order=signed([0.3, 40.7])),
    Case("tanh", mp.tanh, signed([*MODERATE, 1e4]), second_order=signed([0.3, 20.3])),
    *(Case(name, getattr(mp, name), signed([*MODERATE, 1e4])) for name in ["sin", "cos", "tan", "sinpi", "cospi"]),
    Case("tanpi", lambda x: mp.tan(mp.pi * x), signed([*UNIT, 1.4, 9.1, 700.2])),
    *(Case(name, getattr(mp, name), signed(MODERATE)) for name in ["sinh", "cosh"]),
    *(Case(name, getattr(mp, name), signed(UNIT), second_order=[1e-9, 0.9]) for name in ["asin", "acos", "atanh"]),
    *(Case(name, getattr(mp, name), signed(POSITIVE), second_order=GRADED) for name in ["atan", "asinh"]),
    Case("asinpi", lambda x: mp.asin(x) / mp.pi, signed(UNIT)),
    Case("acospi", lambda x: mp.acos(x) / mp.pi, signed(UNIT)),
    Case("atanpi", lambda x: mp.atan(x) / mp.pi, signed(POSITIVE)),
    Case("acosh", mp.acosh, MIDDLE + HUGE),
    Case("mul", lambda a, b: a * b, grid(SPARSE, SPARSE)),
    Case("div", lambda a, b: a / b, grid(SPARSE, SPARSE)),
    Case("rem", lambda a, b: mp.sign(a) * mp.fmod(abs(a), abs(b)), grid(signed([0.3, 9.1, 1e4]), signed([0.71, 3.3]))),
    Case("pow", lambda x, y: x**y, grid(SPARSE, [-2.5, -0.5, 0.0, 1e-9, 0.5, 1.0, 3.0]), second_order=[(3.0, 0.0)]),
    Case("atan2", mp.atan2, grid(SPARSE, signed(SPARSE)), second_order=[(3.0, -0.7)]),
    Case("atan2pi", lambda y, x: mp.atan2(y, x) / mp.pi, grid(SPARSE, SPARSE)),
    Case("hypot", mp.hypot, grid(SPARSE, signed(SPARSE)), jnp.hypot, second_order=[(3.0, -3.0), (0.0, 2.0)]),
    Case("complex abs", mp.hypot, grid(SPARSE, SPARSE), lambda a, b: abs(lax.complex(a, b))),
    Case(
        "logaddexp",
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        grid(signed([0.3, 40.7, 1e9, 1e30]), [0.0, 1e9, 1e30]),
        jnp.logaddexp,
    ),
    Case("sinc", lambda x: mp.sin(x) / x, signed([*UNIT[2:], 1.4, 9.1]), lambda x: jnp.sin(x) / x, ulps=16),
]
SPECIAL = [
    Case("erf", erf_less_limit, signed(MODERATE[2:-2]), digits=120),
    Case("erfc", lambda x: -erf_less_limit(x), signed(MODERATE[2:-2]), digits=120),
    Case("erf_inv", mp.erfinv, signed(UNIT[3:-1]), digits=90, ulps=64),
    Case("lgamma", lambda x: mp.log(abs(mp.gamma(x))), [*POSITIVE[2:-2], -0.3, -9.1, -340.6], digits=120, ulps=64),
    Case("digamma", mp.digamma, [*POSITIVE[3:-2], -0.3, -9.1, -340.6], digits=120, ulps=64, second_order=[-40.7, 2.7]),
    Case("polygamma", lambda x: mp.psi(2, x), POSITIVE[4:-4], lambda x: special.polygamma(2, x), 90, ulps=64),
    Case("bessel_i0e", scaled_bessel(0), signed(POSITIVE[4:-3]), digits=100, ulps=256, second_order=GRADED[1:8]),
    Case("bessel_i1e", scaled_bessel(1), signed(POSITIVE[4:-3]), digits=100, ulps=256, second_order=GRADED[:8]),
    Case(
        "zeta", mp.zeta, grid([1.01, 2.0, 7.5, 20.0], [0.02, 1.4, 40.7]), digits=100, ulps=64, second_order=[(2, 1.4)]
    ),
    Case("log_ndtr", lambda x: mp.log(mp.ncdf(x)), [*GRADED[:5], *GRADED[10:]], special.log_ndtr, 120, ulps=64),
    Case("erfcx", lambda x: mp.erfc(x) * mp.exp(x * x), GRADED[:14], special.erfcx, 120, ulps=1024),
    Case("dawsn", lambda x: mp.erfi(x) / mp.exp(x * x) * mp.sqrt(mp.pi) / 2, GRADED, special.dawsn, 120, ulps=1024),
    Case(
        "igamma",
        lower_gamma,
        [*grid([0.02, 1.0, 3.0, 40.7], [1e-9, 0.3, 1.01, 3.1, 40.0, 300.0]), (700.2, 690.0), (700.2, 710.0)],
        digits=80,
        ulps=256,
        second_order=[(3.0, 0.3), (3.0, 9.1), (0.3, 1.4)],
    ),
    Case(
        "betainc",
        lower_beta,
        [*grid([0.02, 3.0, 40.7], [0.5, 2.0, 340.6], [1e-9, 0.004, 0.3, 0.9]), (340.6, 340.6, 0.49)],
        digits=80,
        ulps=256,
        second_order=[(3.0, 2.0, 0.3), (0.5, 4.0, 0.9)],
    ),
]


def available(cases):
    cases = [case for case in cases if case.function or hasattr(lax, case.name)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def true_derivatives(case, point):
    """The gradient and the Hessian, by central differences in many digits."""
    with mp.workdps(case.digits):
        x = [mp.mpf(value) for value in point]
        exact = case.exact.near(x) if hasattr(case.exact, "near") else case.exact
        scales = [min(abs(value), 1) if abs(value) < 1e15 else abs(value) for value in x]
        sizes = [mp.mpf("1e-22") * (scale or 1) for scale in scales]

        @functools.cache
        def at(*moves):
            return exact(*(value + sum(sign * sizes[i] for sign, i in moves if i == j) for j, value in enumerate(x)))

        gradient = [(at((1, i)) - at((-1, i))) / (2 * size) for i, size in enumerate(sizes)]
        hessian = mp.matrix(len(x))
        for i, j in zip(*np.triu_indices(len(x))):
            if i == j:
                change = at((1, i)) - 2 * at() + at((-1, i))
            else:
                change = at((1, i), (1, j)) - at((1, i)) - at((1, j)) + at()
            hessian[i, j] = hessian[j, i] = change / (sizes[i] * sizes[j])
        sensitivity = [sum(abs(hessian[i, j] * x[j]) for j in range(len(x))) for i in range(len(x))]
        return [np.array(values, float) for values in (case.exact(*x), gradient, sensitivity, hessian.tolist())]


def rounded(points):
    """As columns, and exact in float32 wherever that does not change them much, so that both precisions share them."""
    points = np.array(points, float).reshape(len(points), -1)
    with np.errstate(over="ignore"):
        narrow = points.astype(np.float32).astype(float)
    return np.where((abs(narrow) > 1e-37) & (abs(narrow) < 1e38) & (abs(narrow) != 1), narrow, points).T


def slopes_in_both_modes(function, xs):
    ones = jnp.ones_like(xs[0])
    pulled = mj.vjp(function, *xs)[1](ones)
    pushed = [mj.jvp(lambda x, i=i: function(*xs[:i], x, *xs[i + 1 :]), (xs[i],), (ones,))[1] for i in range(len(xs))]
    return jnp.stack(pulled, 1), jnp.stack(pushed, 1)


@available(ELEMENTARY + SPECIAL)
def test_slopes_hold_over_the_whole_range(case, x64):
    function, xs = case.function or getattr(lax, case.name), rounded(case.points)
    values, slopes, sensitivity, _ = map(np.array, zip(*(true_derivatives(case, point) for point in xs.T.tolist())))
    with np.errstate(over="ignore"):
        arguments = [list(xs.astype(dtype)) for dtype in (np.float32, np.float64)]
    found = jax.jit(lambda each: [slopes_in_both_modes(function, xs) for xs in each])(arguments)
    for given, modes in zip(arguments, found):
        info = np.finfo(given[0].dtype)
        in_range = (xs == given).all(0) & (abs(values) < info.max) & (abs(slopes) < info.max).all(1)
        in_range &= (abs(values) > info.tiny) | (abs(slopes) < 1e3 * info.tiny).all(1) | (values == 0)
        allowed = case.ulps * float(info.eps) * (abs(slopes) + sensitivity) + 16 * float(info.tiny)
        assert in_range.sum() > 3
        for got in map(np.asarray, modes):
            with np.errstate(invalid="ignore"):
                wrong = in_range & ~(abs(got - slopes) <= allowed).all(1)
            assert not wrong.any(), f"{info.dtype}: at {xs.T[wrong]}, got {got[wrong]}, true {slopes[wrong]}"


@available([case for case in ELEMENTARY + SPECIAL if case.second_order])
def test_second_derivatives(case, x64):
    function, xs = case.function or getattr(lax, case.name), rounded(case.second_order)
    true = np.array([true_derivatives(case, point)[3] for point in xs.T.tolist()])
    weights = np.arange(1.0, len(xs) + 1)

    def along_weights(xs):
        return weights @ mj.grad(lambda xs: function(*xs).sum())(xs).sum(1)

    np.testing.assert_allclose(
        jax.jit(mj.grad(along_weights))(xs).T, true @ weights, rtol=1e-8, atol=1e-20 * abs(true).max()
    )


COMPLEX = [
    "sqrt",
    "log",
    "log1p",
    "expm1",
    "logistic",
    "tan",
    "tanh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "acosh",
    "atanh",
]


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_slopes_in_every_quadrant_and_on_the_cuts(name, x64):
    exact = (lambda z: 1 / (1 + mp.exp(-z))) if name == "logistic" else getattr(mp, name)
    sizes = [0.0, 0.4, 30.0] + ([] if name in ("expm1", "logistic", "tan", "tanh") else [1e80])
    points = [complex(a, b) for a, b in grid([*sizes, *(-x for x in sizes[1:])], signed(sizes)) if a or b]
    function = getattr(lax, name)
    values, modes = jax.jit(lambda z: (function(z), slopes_in_both_modes(function, [z])))(np.array(points))

    def true_slope(z, value):
        """On a cut, the slope of the side whose value the op gives."""
        sides = [mp.mpc(z.real or nudge, z.imag or nudge) for nudge in (1e-40, -1e-40)]
        z = min(sides, key=lambda z: abs(exact(z) - value))
        step = mp.mpf("1e-60") * abs(z) * (1 if abs(z.real) > abs(z.imag) else 1j)
        return complex((exact(z + step) - exact(z - step)) / (2 * step))

    with mp.workdps(200):
        true = list(map(true_slope, points, values.tolist()))
    for got in modes:
        np.testing.assert_allclose(got[:, 0], true, rtol=1e-12, atol=0)
