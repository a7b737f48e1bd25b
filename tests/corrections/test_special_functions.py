"""``jax.scipy.special`` and ``jax.scipy.stats`` against mpmath, at their branch switches and special points."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

import mooncake_jax as mj

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("x64")
TINY, SMALL = 2.0**-66, 2.0**-12


def grid(*axes):
    return list(itertools.product(*axes))


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    exact: Callable
    points: Sequence[tuple]
    by: Sequence[int] = ()  # the arguments that are differentiated; by default, all
    order: int = 2
    in_float32: bool = False  # as well


def exact_derivative(case, point, *indices):
    """By one-sided differences in many digits. A probability of 1 is approached from below, all else from above."""
    with mp.workdps(70 * len(indices) + 20):

        def difference(x, indices):
            if not indices:
                return case.exact(*x)
            index = indices[0]
            step = mp.mpf(2) ** -100 * (-1 if point[index] == 1 else min(abs(point[index]), 1) or 1)
            moved = [value + step * (i == index) for i, value in enumerate(x)]
            return (difference(moved, indices[1:]) - difference(x, indices[1:])) / step

        return float(mp.re(difference(list(map(mp.mpf, point)), indices)))


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def faddeeva(x, y):
    z = mp.mpc(x, y)
    return mp.exp(-z * z) * mp.erfc(-1j * z)


def box_cox(x, power):
    return (x**power - 1) / power if power else mp.log(x)


def binomial(k, n, p):
    return mp.binomial(n, k) * p**k * (1 - p) ** (n - k)


def beta_quantile(a, b, level):
    return mp.findroot(lambda x: mp.betainc(a, b, 0, x, regularized=True) - level, (0.3, 0.31))


def generalised_normal(x, power):
    return mp.sign(x) * mp.gammainc(1 / power, 0, abs(x) ** power, regularized=True) / 2


def harmonic(theta):
    return special.sph_harm_y(np.full(theta.shape, 2), np.full(theta.shape, 1), theta, 0 * theta, n_max=2).real


def poisson_entropy(rate):
    logs = [k * mp.log(rate) - rate - mp.loggamma(k + 1) for k in range(12)]
    return -sum(log * mp.exp(log) for log in logs)


def pareto_hazard(shape, z):
    safe = jnp.where(shape != 0, shape, 1.0)
    return jnp.where(shape != 0, jnp.log1p(safe * z) / safe, z)


NEAR_ZERO = grid([0, TINY, -SMALL, 0.5, -20])
COUNTS = [(k, 5, p) for k in (0, 1, 2, 5) for p in (0, 0.5, 1)]
CASES = [
    Case("tanh", jnp.tanh, mp.tanh, NEAR_ZERO, order=3, in_float32=True),
    Case("sigmoid", jax.nn.sigmoid, logistic, NEAR_ZERO, order=3, in_float32=True),
    Case("softplus", jax.nn.softplus, lambda x: mp.log1p(mp.exp(x)), NEAR_ZERO, order=3),
    Case("logistic.logpdf", stats.logistic.logpdf, lambda x: -2 * mp.log(mp.cosh(x / 2)), NEAR_ZERO),
    Case("log1mexp", jax.nn.log1mexp, lambda x: mp.log1p(-mp.exp(-x)), grid([SMALL, 60, 800]), in_float32=True),
    Case("log_ndtr", special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), grid([-6, -6.5, -11.5, 2]), in_float32=True),
    Case("polygamma", lambda x: special.polygamma(0, x), mp.digamma, grid([-30.25, -SMALL, 2])),
    Case("spence", special.spence, lambda x: mp.polylog(2, 1 - x), grid([SMALL, 0.5, 1, 1.25, 2, 9]), in_float32=True),
    Case("fresnel", lambda x: special.fresnel(x)[1], mp.fresnelc, grid([0, 0.5, 1, -3, 30.25])),
    Case("exp1", special.exp1, mp.e1, grid([0.5, 2]), order=3),
    Case("expn", lambda n, x: special.expn(n, x), mp.expint, grid([0, 3], [0.5, 2]), by=[1]),
    Case(
        "wofz",
        lambda x, y: special.wofz(lax.complex(x, y)).imag,
        lambda x, y: faddeeva(x, y).imag,
        [(0.5, 0.25), (1e6, 0), (3, 1e4), (9, -9)],
    ),
    Case("sph_harm_y", harmonic, lambda theta: mp.spherharm(2, 1, theta, 0), grid([0, SMALL, 2, np.pi]), order=1),
    Case(
        "beta.logpdf",
        stats.beta.logpdf,
        lambda x, a, b: mp.log(x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)),
        [(0.25, 2, 2), (0.5, 9, 9), (0.25, 0.5, 8)],
        by=[1],
    ),
    Case("betaln of a literal", lambda a: special.betaln(a, 1.0), lambda a: -mp.log(a), grid([1, 1e9])),
    Case("poch", special.poch, mp.rf, [(0, 2), (TINY, 0.5), (2.5, 0), (30, 2.0**-40), (-2.5, 2)], order=1),
    Case("betainc", lambda b, x: special.betainc(1.0, b, x), lambda b, x: 1 - (1 - x) ** b, [(2.5, 0)]),
    Case("boxcox", special.boxcox, box_cox, grid([0.25, 3], [0, TINY, SMALL, 0.5, -2]), in_float32=True),
    Case("boxcox of 0", special.boxcox, box_cox, [(0, 2)], order=1),
    Case("boxcox of data", special.boxcox, box_cox, [(0, 2), (3, 0)], by=[1], order=1),
    Case("gennorm.cdf of data", stats.gennorm.cdf, generalised_normal, [(0, 2), (0.25, 1.5)], by=[1], order=1),
    Case(
        "utility",
        lambda c, g: jnp.where(g == 1, jnp.log(c), (c ** (1 - g) - 1) / (1 - g)),
        lambda c, g: box_cox(c, 1 - g),
        grid([3], [1, 1 + SMALL, 2]),
    ),
    Case("pareto_hazard", pareto_hazard, lambda k, z: mp.log1p(k * z) / k if k else z, grid([0, SMALL, 0.5], [0, 3])),
    Case("exprel", lambda x: jnp.where(x == 0, 1, jnp.expm1(x) / x), lambda x: mp.expm1(x) / x if x else 1, NEAR_ZERO),
    Case("x / tanh", lambda x: x / jnp.tanh(x), lambda x: x / mp.tanh(x), NEAR_ZERO[1:], in_float32=True),
    Case("hyp1f1", special.hyp1f1, mp.hyp1f1, [*grid([0, -3, 2.5], [2.5], [0, -30, 80]), (1.5, 2.5, 220)], order=1),
    Case(
        "hyp1f1 again",
        lambda a, x: special.hyp1f1(a, 2.5, x),
        lambda a, x: mp.hyp1f1(a, 2.5, x),
        grid([0, 2.5], [0, -60, 70]),
        in_float32=True,
    ),
    Case(
        "hyp2f1",
        special.hyp2f1,
        mp.hyp2f1,
        [*grid([0, -2, 0.75], [1.5], [4.5], [0.5, -3, 1 - SMALL, 1]), (-20, 2.5, 2.5, 0.875)],
        by=[0, 3],
        order=1,
    ),
    Case("gennorm.cdf", stats.gennorm.cdf, generalised_normal, grid([0, -SMALL, 0.25, 2], [1, 2, 8]), order=1),
    Case(
        "gamma.sf",
        lambda x, s: stats.gamma.sf(x, 0.5, scale=s),
        lambda x, s: mp.erfc(mp.sqrt(x / s)),
        grid([0, 3], [2]),
        by=[1],
        order=1,
    ),
    Case(
        "gamma.pdf",
        stats.gamma.pdf,
        lambda x, a: x ** (a - 1) * mp.exp(-x) / mp.gamma(a),
        grid([0, 2], [2, 3, 20]),
        order=1,
    ),
    Case(
        "binom.logpmf", stats.binom.logpmf, lambda *xs: mp.log(binomial(*xs)), [(0, 5, 0), (5, 5, 1), (0, 0, 0)], by=[2]
    ),
    Case("binom.pmf", stats.binom.pmf, binomial, COUNTS, by=[2], in_float32=True),
    Case(
        "poisson.pmf",
        stats.poisson.pmf,
        lambda k, m: m**k * mp.exp(-m) / mp.factorial(k),
        grid([0, 1, 2, 20], [0, 3]),
        by=[1],
    ),
    Case("geom.pmf", stats.geom.pmf, lambda k, p: p * (1 - p) ** (k - 1), grid([1, 2], [0, 1]), by=[1]),
    Case(
        "multinomial.pmf",
        jax.vmap(lambda p, q: stats.multinomial.pmf(np.array([1, 2]), 3, jnp.stack([p, q]))),
        lambda p, q: 3 * p * q * q,
        [(0, 1), (1, 0), (0.5, 0.5)],
        order=1,
    ),
    Case("poisson.entropy", stats.poisson.entropy, poisson_entropy, grid([2.0**-60, SMALL]), order=1, in_float32=True),
    Case(
        "gumbel_r.pdf",
        lambda x, s: stats.gumbel_r.pdf(x, 0, s),
        lambda x, s: mp.exp(-x / s - mp.exp(-x / s)) / s,
        grid([-1600, -200, 1], [2]),
        in_float32=True,
    ),
    Case("gumbel_l.cdf", stats.gumbel_l.cdf, lambda x: -mp.expm1(-mp.exp(x)), grid([-800, 1, 800]), order=1),
    Case("gumbel_l.ppf", stats.gumbel_l.ppf, lambda p: mp.log(-mp.log1p(-p)), grid([0.25])),
]
if hasattr(special, "betaincinv"):
    CASES.append(Case("betaincinv", special.betaincinv, beta_quantile, [(2, 3, 0.375)], order=1))


def derivatives(function, xs, by, order):
    """The slopes by the arguments in ``by`` in reverse mode, and the slopes of those in forward mode."""

    def slopes(moving):
        return mj.grad(lambda moving: function(*(moving.get(i, x) for i, x in enumerate(xs))).sum())(moving)

    def pushed(function, index):
        return lambda at: mj.jvp(lambda x: function({**at, index: x}), (at[index],), (jnp.ones_like(at[index]),))[1]

    found, functions = {}, {(): slopes}
    for _ in range(order):
        for path, f in functions.items():
            found.update({(i, *path): slope for i, slope in f({i: xs[i] for i in by}).items()})
        functions = {(*path, i): pushed(f, i) for path, f in functions.items() for i in by}
    return found


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_against_mpmath(case):
    by, exact = case.by or range(len(case.points[0])), {}
    for dtype, rtol in [(np.float64, 1e-9), (np.float32, 3e-4)][: 1 + case.in_float32]:
        with jax.enable_x64(dtype is np.float64):
            xs = list(np.array(case.points, dtype).T)
            found = jax.jit(lambda xs: derivatives(case.function, xs, by, case.order))(xs)
        for path, got in found.items():
            if (key := tuple(sorted(path))) not in exact:
                exact[key] = np.array([exact_derivative(case, point, *key) for point in case.points])
            # The step of the differences leaves a trace in a derivative that is zero, and terms may cancel to give one.
            atol = np.where(abs(exact[key]) < 1e-26, 8 * np.finfo(dtype).eps, 0)
            assert (abs(got - exact[key]) <= rtol * abs(exact[key]) + atol).all(), (path, dtype, got, exact[key])


def log_beta(a, b):
    return lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)


def box_cox_series(x, power):
    """Its first derivatives are right at a power of 0."""
    return jnp.log(x) + power * jnp.log(x) ** 2 / 2


LAYOUTS = {
    "broadcast": lambda f, a, b: f(a[:, None], b),
    "axes of size 1": lambda f, a, b: f(a[:, None, None], b[None, None]),
    "mapped apart": lambda f, a, b: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(a, b),
    "mapped over columns": lambda f, a, b: jax.vmap(jax.jit(f), (1, 0))(a[:, None] * jnp.ones(2), b * jnp.ones((2, 2))),
    "scanned": lambda f, a, b: lax.scan(lambda _, a: (None, f(a, b)), None, a)[1],
    "scalars": lambda f, a, b: f(a[1], b[0]),
    "empty": lambda f, a, b: f(a[:0, None], b),
}
# A function, a plainer one with the same slopes at the points, and the points.
SPELLINGS = {
    "boxcox": (special.boxcox, box_cox_series, [0.5, 3], [0, 0]),
    "spence": (lambda a, b: special.spence(a * b), lambda a, b: 1 - a * b, [1, 1], [1, 1]),
    "hyp1f1": (lambda a, x: special.hyp1f1(a, 1, x), lambda a, x: a * (x + x * x / 4), [0, 0], [2.0**-24, 2.0**-22]),
    "poisson": (lambda a, b: stats.poisson.pmf(1, a * b), lambda a, b: a * b, [0, 0], [2, 3]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_however_it_is_broadcast_or_mapped(name):
    function, plain, *points = SPELLINGS[name]

    def losses(f, a, b):
        results = {layout: lay_out(f, a, b) for layout, lay_out in LAYOUTS.items()}
        return {layout: y.ravel() @ jnp.arange(1.0, y.size + 1) for layout, y in results.items()}

    def gradient(engine, f, **options):
        return engine.grad(lambda xs: sum(losses(f, *xs).values()), **options)

    xs = np.array(points, float)
    got = jax.jit(gradient(mj, function, config=mj.Config(fast_rules=False)))(xs)
    np.testing.assert_allclose(got, jax.jit(gradient(jax, plain))(xs), rtol=1e-12)


def test_arguments_that_are_one_array_laid_out_in_two_ways():
    x, weights = np.array([0.5, 2.0]), np.array([[1.0, 2.0], [3.0, 5.0]])
    loss = lambda f: lambda x: (weights * f(x[:, None], x[None, :])).sum()
    np.testing.assert_allclose(jax.jit(mj.grad(loss(special.betaln)))(x), jax.grad(loss(log_beta))(x), rtol=1e-12)


def test_outside_jit_the_value_is_jax_s_own():
    for function, x, slope in [(special.spence, 1.0, -1), (functools.partial(stats.binom.logpmf, 0, 5), 0.0, -5)]:
        assert mj.value_and_grad(function)(x) == (function(x), slope)
    np.testing.assert_array_equal(mj.grad(lambda x: special.spence(x).sum())(np.array([0.0, 1.0])), [-np.inf, -1])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(dtype):
    function = lambda x: special.boxcox(dtype(np.e), x) + stats.bernoulli.pmf(dtype(1), x) + special.fresnel(x + 1)[0]
    got = jax.jit(mj.grad(function))(dtype(0))
    assert got.dtype == dtype and abs(got - 2.5) < 0.04


def stand_in(x):
    return jnp.where(x == 0, 1.0, x)


NEAR_MISSES = {
    "another constant": lambda x, y: jnp.where(x == 0, 2, jnp.expm1(stand_in(x)) / stand_in(x)),
    "another value": lambda x, y: jnp.where(x == 0, 4 - y, jnp.expm1(stand_in(x) * y) / stand_in(x)),
    "a pole": lambda x, y: jnp.where(x == 0, 0, y / stand_in(x)),
    "a mask": lambda x, y: jnp.where(x == 0, 0, x * y),
    "a kink": lambda x, y: jnp.where(x == 0, 0, jnp.sin(x) * abs(stand_in(x))),
    "a branch point": lambda x, y: jnp.where(x == 0, 0, jnp.sqrt(stand_in(x))),
    "a shifted stand-in": lambda x, y: jnp.where(x == 0, 0, jnp.sin(x) * (x + (x == 0))),
    "another piecewise": lambda x, y: jnp.piecewise(x + 1, [x < -1, x == 0, x == -1], [np.nan, 0, 1.6, jnp.exp]),
    "a stopped argument": lambda x, y: special.spence(jnp.where(x > 1, y, lax.stop_gradient(y))[None])[0],
    "another sum of lgamma": lambda x, y: jnp.where(jnp.maximum(x, y) < 8, lax.lgamma(y) + lax.lgamma(x + y), y),
    "a sine of twice the angle": lambda x, y: jnp.sqrt(1 - jnp.cos(y) * jnp.cos(2 * y)),
    "a sign and another power": lambda x, y: lax.sign(x + 0.1) * lax.igamma(0.7, abs(x + 0.1) ** 2.0),
    "an uneven logaddexp": lambda x, y: jnp.logaddexp(x, -y),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_the_slopes_of_what_was_written(name):
    ours, theirs = (jax.jit(engine.grad(NEAR_MISSES[name], (0, 1)))(0.0, 2.0) for engine in (mj, jax))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_a_special_case_still_hides_the_root_before_it():
    def rotated(v):
        angle = jnp.sqrt(v * v * v * v + v * v)
        return v * jnp.where(angle == 0, 1, jnp.sin(angle) / angle)

    assert jax.jit(mj.value_and_grad(mj.grad(rotated)))(0.0) == (1, 0)


def sixth_power(x):
    return (x * x * x) * (x * x * x)


FAR_FROM_THE_SPECIAL_POINT = {
    "a power of a series": (lambda x, a: jnp.sin(x) ** 4 / x, [0.3, 1.5, 2.3]),
    "a product of series": (lambda x, a: jnp.where(x == 0, 0, jnp.sin(x) ** 3), [0.3, 2.3]),
    "terms that vanish with a": (lambda x, a: jnp.where(x == 0, 1, jnp.exp(a * x + sixth_power(x))), [0.3, 0.8, 1.2]),
    "a series that overflows": (lambda x, a: jnp.log1p(x) / x, [0.5, 1e4]),
    "a power that overflows": (lambda x, a: stats.poisson.pmf(30.0, x), [25.0]),
    "a slope's series that overflows": (lambda x, a: special.spence(x), [0.875, 1e3]),
}


@pytest.mark.parametrize("name", FAR_FROM_THE_SPECIAL_POINT)
def test_far_from_the_special_point_jax_agrees_and_can_differentiate_again(name):
    function, points = FAR_FROM_THE_SPECIAL_POINT[name]

    def first_and_second(engine, x, a):
        slopes = lambda x: engine.grad(lambda x: function(x, a).sum())(x)
        return slopes(x), jax.grad(lambda x: slopes(x).sum())(x)

    with jax.enable_x64(False):
        ours, theirs = (jax.jit(functools.partial(first_and_second, e))(np.array(points), 1e-3) for e in (mj, jax))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, equal_nan=False)
