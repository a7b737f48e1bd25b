"""Gradients that ``jax.grad`` refuses, turns into NaN or gets wrong. Each true value is a closed form."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy.spatial.transform import Rotation

import mooncake_jax as mj

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("x64")

INF, NAN = np.inf, np.nan
norm = jnp.linalg.norm
KEEP = np.array([True, False, True])
POINTS = np.array([[0.0, 0.0], [3.0, 4.0], [-3.0, 4.0]])
PULLS = 2 * np.array([[0.0, -1.6], [1.6, 0.8], [-1.6, 0.8]])
UNREACHABLE = np.array([[0.0, -INF], [0.0, -INF]])
DOSES = np.array([0.0, 3.0])
SPREAD = np.array([[0, 0], [-1, 1]]) / 2**0.5
HILL = 1.5**0.6
softmax = scipy.special.softmax


def masked_entropy(z):
    p = jax.nn.softmax(z, where=KEEP)
    p = p / p.sum()
    return -jnp.sum(p * jnp.log(p), where=KEEP)


def entropy_gradient(z):
    p = softmax(z)
    return -p * (np.log(p) - p @ np.log(p))


def padded_attention(scores):
    allowed = np.array([[True, True], [False, False]])
    return jnp.where(
        allowed.any(1), jax.nn.softmax(scores + np.where(allowed, 0, -INF)) @ np.array([1.0, 3.0]), 0
    ).sum()


def likelihood_of_observed(p):
    y = np.array([1.0, NAN, 4.0])
    return jnp.where(np.isnan(y), 0, jax.scipy.stats.norm.logpdf(y, p[0], p[1])).sum()


def custom_vjp_on_tangent(x):
    triple = jax.custom_vjp(lambda t: 3 * t)
    triple.defvjp(lambda t: (3 * t, None), lambda _, g: (3 * g,))
    cube = jax.custom_jvp(lambda x: x**3)
    cube.defjvp(lambda p, t: (p[0] ** 3, triple(p[0] ** 2 * t[0])))
    return cube(x)


def custom_jvp_closure(p):
    w = p[0]
    scale = jax.custom_jvp(lambda v: w * v)
    scale.defjvp(lambda v, t: (w * v[0], w * t[0]))
    return scale(p[1])


def straight_through_relu(x):
    relu = jax.custom_jvp(jax.nn.relu)
    relu.defjvps(lambda t, y, x: t)
    return relu(x)


def matern(r):
    return (1 + r) * jnp.exp(-r)


def of_distance(kernel):
    """Of the distance that the first two elements make, and a length, which is the third."""
    return lambda x: kernel(norm(x[:2]), x[2])


def adam_step(g):
    return (g / (jnp.sqrt(0.999 * np.zeros(2) + 0.25 * g**2) + 0.5)).sum()


# name: (function, argument, gradient)
DISCARDED = {
    "where of sqrt": (lambda x: jnp.where(x > 1, jnp.sqrt(x), 3 * x).sum(), [-2, 9], [3, 1 / 6]),
    "where of overflow": (lambda x: jnp.where(x > 35, x, jnp.log1p(jnp.exp(x))).sum(), [0, 900], [0.5, 1]),
    "where of atan2": (
        lambda p: jnp.where(KEEP[:2], jnp.arctan2(*p), 0).sum(),
        [[1, 0], [2, 0]],
        [[0.4, 0], [-0.2, 0]],
    ),
    "missing observations": (likelihood_of_observed, [2, 2], [0.25, -3 / 8]),
    "row of NaN in a product": (
        lambda w: jnp.sum(np.array([[1, 2], [NAN, NAN], [3, -1]]) @ w, where=KEEP),
        [0.5, 0.25],
        [4, 1],
    ),
    "masked entropy": (masked_entropy, [0.2, 5, 1.1], np.insert(entropy_gradient([0.2, 1.1]), 1, 0)),
    "padded attention": (padded_attention, np.zeros((2, 2)), [[-0.5, 0.5], [0, 0]]),
    "slice": (lambda x: jnp.sqrt(x)[1:].sum(), [0, 4], [0, 0.25]),
    "gather": (lambda x: jnp.log(x)[np.array([1, 1])].sum(), [0, 4], [0, 0.5]),
    "overwritten": (lambda x: jnp.log(x).at[0].set(1).sum(), [0, 4], [0, 0.25]),
    "max": (lambda x: jnp.log(x).max(), [0, 4], [0, 0.25]),
    "clip": (lambda x: jnp.log(x).clip(-9).sum(), [0, 4], [0, 0.25]),
    "nansum": (lambda x: jnp.nansum(jnp.sqrt(x)), [-1, 4], [0, 0.25]),
    "triangle": (lambda x: jnp.triu(1 / (x[:, None] - x), 1).sum(), [1, 3], [-0.25, 0.25]),
    "top_k": (lambda x: lax.top_k(jnp.log(x), 1)[0].sum(), [0, 4], [0, 0.25]),
    "sort": (lambda x: jnp.sort(jnp.log(x))[-1], [4, 0], [0.25, 0]),
    "cumsum": (lambda x: jnp.cumsum(jnp.sqrt(x))[0], [4, 0], [0.25, 0]),
    "cumprod": (lambda x: jnp.cumprod(jnp.sqrt(x))[1], [4, 9, -1], [0.75, 1 / 3, 0]),
    "cummax": (lambda x: lax.cummax(jnp.log(x)).sum(), [4, 0], [0.5, 0]),
    "row of a product": (lambda x: jnp.sqrt(x).prod(1)[0], [[4, 9], [-1, 0]], [[0.75, 1 / 3], [0, 0]]),
    "row of a spectrum": (lambda x: jnp.fft.rfft(jnp.sqrt(x))[0, 0].real, [[4, 1], [-1, 0]], [[0.25, 0.5], [0, 0]]),
}
LOG_SPACE = {
    "unreachable state": (
        lambda a: special.logsumexp(special.logsumexp(a[:, None] + UNREACHABLE, axis=0)),
        [0.3, -0.4],
        softmax([0.3, -0.4]),
    ),
    "unreachable, by vmap": (
        lambda a: special.logsumexp(jax.vmap(lambda moves: special.logsumexp(a + moves), 1)(UNREACHABLE)),
        [0.3, -0.4],
        softmax([0.3, -0.4]),
    ),
    "unreachable, by where": (
        lambda a: jnp.exp(special.logsumexp(jnp.stack([a, a], 1), axis=0, where=UNREACHABLE == 0)).sum(),
        [0, 0],
        [1, 1],
    ),
    "unreachable, by hand": (
        lambda a: jnp.exp(jnp.log(jnp.exp(a[:, None] + UNREACHABLE).sum(0))).sum(),
        [0, 0],
        [1, 1],
    ),
    "unreachable, by logaddexp": (
        lambda a: jnp.logaddexp(*jnp.logaddexp(*(a[:, None] + UNREACHABLE))),
        [0.3, -0.4],
        softmax([0.3, -0.4]),
    ),
    "running sum from nothing": (lambda a: lax.cumlogsumexp(a + np.array([-INF, -INF, 0]))[-1], [1, 2, 3], [0, 0, 1]),
    "logaddexp of huge values": (lambda a: jnp.logaddexp(*a) + jnp.logaddexp2(*a), [1e20, 1e20], [1, 1]),
    "softplus at the infinities": (lambda x: jax.nn.softplus(x + np.array([INF, -INF])).sum(), [0, 0], [1, 0]),
    "weight of zero": (lambda b: special.logsumexp(np.log([2.0, 6.0]), b=b), [1, 0], [1, 3]),
    "weight of zero, broadcast": (
        lambda b: special.logsumexp(np.log([[2.0, 6.0], [1, 1]]), 1, b).sum(),
        [1, 0],
        [2, 4],
    ),
    "masked weights of padding": (
        lambda w: special.logsumexp(np.array([0, 1e4, NAN, INF, np.log(3)]), b=w * np.array([1, 0, 0, 0, 1])),
        [1, 2, 3, 4, 1],
        [0.25, 0, 0, 0, 0.75],
    ),
    "selected weights of padding": (
        lambda w: special.logsumexp(np.array([0, 1e4, 0]), b=jnp.where(KEEP, w, 0)),
        [1, 2, 3],
        [0.25, 0, 0.25],
    ),
    "weight of zero for NaN": (lambda b: special.logsumexp(np.array([0, NAN]), b=b), [2, 0], [0.5, 0]),
    "xlogy": (lambda p: special.xlogy(DOSES, p).sum(), [0, 0.5], [0, 6]),
    "xlogy by vmap": (lambda p: jax.vmap(special.xlogy, (0, None))(jnp.zeros(2), p).sum() + p[1], [0, 0.5], [0, 1]),
    "xlog1py": (lambda p: special.xlog1py(DOSES, -p).sum(), [1, 0.5], [0, -6]),
    "certain outcome": (lambda p: jax.scipy.stats.bernoulli.logpmf(np.array([0, 1]), p).sum(), [0, 1], [-1, 1]),
}
ROOTS = {
    "squared norm": (lambda x: norm(x - 1) ** 2 + x[0], [1, 1], [1, 0]),
    "pairwise distances": (lambda x: norm(x[:, None] - x, axis=-1).sum(), POINTS, PULLS),
    "distances by vmap": (lambda x: jax.vmap(lambda a: jax.vmap(lambda b: norm(a - b))(x))(x).sum(), POINTS, PULLS),
    "distances by hypot": (lambda x: jnp.hypot(*(x[:, None] - x).T).sum(), POINTS, PULLS),
    "hypot by vmap": (lambda x: jax.vmap(jnp.hypot, (0, None))(x, x).sum(), [0, 3], [0, 2 + 2**0.5]),
    "hypot of a constant": (lambda x: jnp.hypot(x, 0), 0, 0),
    "standardised constant": (
        lambda x: np.array([1, 2, 6]) @ ((x - x.mean()) / (x.std() + 0.5)),
        [2, 2, 2],
        [-4, -2, 6],
    ),
    "root of var": (lambda x: jnp.sqrt(jnp.var(x, ddof=1)) + jnp.nanstd(x), [2, 2], [0, 0]),
    "root of a covariance": (lambda x: jnp.sqrt(jnp.diag(jnp.cov(x))).sum(), [[2, 2], [1, 3]], SPREAD),
    "root of a weighted covariance": (
        lambda x: (jnp.cov(x.T, rowvar=False, aweights=np.ones(2)).diagonal() ** 0.5).sum(),
        [[2, 2], [1, 3]],
        SPREAD,
    ),
    "root of a Gram diagonal": (
        lambda x: jnp.sqrt(jnp.einsum("ii->i", x @ x.T)).sum() + jnp.sqrt(jnp.trace(x[:1].T @ x[:1])),
        [[0, 0], [3, 4]],
        [[0, 0], [0.6, 0.8]],
    ),
    "norm in a branch": (lambda x: jnp.sqrt(lax.cond(x[0] < 1, jnp.sum, lambda y: y[0] + 1, x * x)), [0, 0], [0, 0]),
    "identity rotation": (
        lambda v: np.array([0.5, -1, 2]) @ Rotation.from_rotvec(v).apply(np.array([1.0, 2, 3])),
        [0, 0, 0],
        [7, -0.5, -2],
    ),
    "root of a dot": (lambda x: jnp.sqrt(x @ x) + jnp.sqrt(jnp.einsum("i,i", x - 0, x + 0)), [0, 0], [0, 0]),
    "Mahalanobis": (lambda x: jnp.sqrt(x @ np.array([[2.0, 1], [1, 3]]) @ x), [0, 0], [0, 0]),
    "root mean square": (lambda x: jnp.mean(jnp.square(x)) ** 0.5 + jnp.sqrt(x[0] ** 2.0 + x[1] ** 4), [0, 0], [0, 0]),
    "3-norm": (lambda x: norm(x, 3), [0, 0], [0, 0]),
    "complex norm": (lambda x: norm(lax.complex(x, x)), [0, 0], [0, 0]),
    "masked norm": (lambda x: jnp.sqrt(jnp.sum(KEEP * x**2)) + jnp.sqrt(jnp.sum(x**2, where=KEEP)), [0, 5, 0], [0] * 3),
    "group norms": (
        lambda x: jnp.sqrt(jax.ops.segment_sum(x**2, np.array([0, 1, 1]), 2)).sum(),
        [0, 3, 4],
        [0, 0.6, 0.8],
    ),
    "nearest point": (lambda x: jnp.sqrt(((x - POINTS) ** 2).sum(1).min()), [3, 4], [0, 0]),
    "global norm": (lambda x: jnp.sqrt(sum(x**2 for _ in range(40))), 0, 0),
    "norm through checkpoint": (lambda x: jnp.sqrt(jax.checkpoint(lambda x: x @ x)(x)), [0, 0], [0, 0]),
    "first step of Adam": (adam_step, [0, 1], [2, 0.5]),
    "float powers": (lambda x: np.array([4, 3, 2, 1]) @ x ** jnp.arange(4.0), 0, 3),
    "zero dose": (lambda p: jnp.sum((DOSES / p[0]) ** p[1]), [2, 0.6], [-0.3 * HILL, HILL * np.log(1.5)]),
    "exponent that is truncated": (lambda x: jnp.sqrt(x) ** lax.convert_element_type(2.5, int).astype(float), 4, 1),
    "diffusion from time zero": (lambda d: jnp.sqrt(d * DOSES).sum(), 3, 0.5),
    "cube of a cube root": (lambda x: jnp.cbrt(x) ** 3 + jnp.sqrt(x) ** 2, 0, 2),
}
TAILS_AND_OTHERS = {
    "asinh": (lambda t: jnp.arcsinh(jnp.exp(t)), 400, 1),
    "ratio of tiny values": (lambda t: jnp.exp(t)[0] / jnp.exp(t).sum(), [-400, -400], [0.25, -0.25]),
    "ratio of huge values": (lambda t: jnp.exp(t)[0] / jnp.exp(t).sum(), [400, 400], [0.25, -0.25]),
    "expm1": (lambda x: np.exp(45) * jnp.expm1(x), -45, 1),
    "sigmoid": (lambda x: np.exp(45) * jax.nn.sigmoid(x), 45, 1),
    "tanh": (lambda x: np.exp(90) * jnp.tanh(x), 45, 4),
    "angle of tiny values": (lambda t: jnp.arctan2(*jnp.exp(t)), [-400, -400], [0.5, -0.5]),
    "Bessel functions at zero": (lambda x: special.i0(x) + jnp.i0(x) + special.i1(x), 0, 0.5),
    "ldexp": (lambda x: jnp.ldexp(x, np.array([3, -1])).sum(), [0, 5], [8, 0.5]),
    "exponential density at zero": (lambda x: special.gammainc(1.0, x), 0, 1),
    "beta density at the ends": (lambda x: special.betainc(1.0, 3.0, x).sum(), [0, 1], [3, 0]),
    "betainc by its shapes": (  # x**a and 1 - (1 - x)**b
        lambda p: special.betainc(p[0], 1.0, 0.4) + special.betainc(1.0, p[1], 0.4),
        [2.5, 3.5],
        [0.4**2.5 * np.log(0.4), -(0.6**3.5) * np.log(0.6)],
    ),
    "user's rule for a stock function": (straight_through_relu, -1, 1),
    "custom_vjp on a tangent": (custom_vjp_on_tangent, 2, 12),
    "custom_jvp with a closure": (custom_jvp_closure, [2, 5], [5, 2]),
}
CASES = DISCARDED | LOG_SPACE | ROOTS | TAILS_AND_OTHERS


def each_of(table):
    return pytest.mark.parametrize(("f", "x", "true"), [pytest.param(*table[n], id=n) for n in table])


def agree(got, true):
    np.testing.assert_allclose(got, true, rtol=1e-9, atol=1e-12, equal_nan=False)


@each_of(CASES)
def test_both_modes(f, x, true):
    x = np.array(x, float)
    tangent = np.arange(1.0, x.size + 1).reshape(x.shape)
    found = jax.jit(lambda x: (f(x), mj.value_and_grad(f)(x), mj.jvp(f, (x,), (tangent,))))(x)
    plain, (value, gradient), (again, pushed) = found
    agree([value, again], [plain, plain])
    agree(gradient, true)
    agree(pushed, np.vdot(true, tangent))


def in_a_loop(f):
    return lambda x: lax.scan(lambda total, _: (total + f(x) / 2, None), 0.0, length=2)[0]


WAYS = {
    "eager": mj.grad,
    "plain rules": lambda f: jax.jit(mj.grad(f, config=mj.Config(fast_rules=False))),
    "checkpoint": lambda f: jax.jit(mj.grad(jax.checkpoint(f))),
    "scan": lambda f: jax.jit(mj.grad(in_a_loop(f))),
    "vmap inside": lambda f: jax.jit(mj.grad(lambda x: jax.vmap(f, -1)(jnp.stack([x, x], -1)).mean())),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_calling(way):
    def f(x):
        impossible = jnp.exp(special.logsumexp(x + UNREACHABLE[:, 1]))
        return jnp.where(x > 0, jnp.log(x), x).sum() + jnp.sqrt(jnp.var(x - np.array([0, 4]))) + impossible

    agree(WAYS[way](f)(np.array([0.0, 4.0])), [1, 0.25])


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, lambda f: jax.jit(f, in_shardings=None), lambda f: lambda x: lax.map(f, x)]
)
def test_a_mask_passes_into_a_call(wrap):
    agree(jax.jit(mj.grad(lambda x: jnp.where(x > 0, wrap(jnp.sqrt)(x), 0).sum()))(np.array([-1.0, 4.0])), [0, 0.25])


# Zero times infinity: the true slope, or no finite number at all.
INDETERMINATE = {
    "cube root of a cube": (lambda x: jnp.cbrt(x**3), 0, 1),
    "power of a power": (lambda x: (x**3) ** (1 / 3), 0, 1),
    "cubed later": (lambda x: ((2 * jnp.cbrt(x)) ** 3)[0], [0, 1], [8, 0]),
    "norm of a root": (lambda x: norm(jnp.sqrt(x)) ** 2, [0, 0], [1, 1]),
    "root of a norm": (lambda x: jnp.sqrt(norm(x)), [0, 0], [INF, INF]),
    "power just below 1": (lambda x: x**0.995, 0, INF),
    "root of a plain sum": (lambda x: jnp.sqrt(x[0] ** 2 + x[1]), [0, 0], [0, INF]),
    "root off a Gram diagonal": (lambda x: jnp.sqrt(jnp.diag(x @ x.T, 1))[0], [[0], [1]], [[INF], [0]]),
    "root in the other branch": (lambda x: jnp.sqrt(lax.cond(x < 1, lambda: x, lambda: x * x)), 0, INF),
    "curvature of a rough kernel": (mj.grad(lambda x: jnp.exp(-norm(x[None]))), 0, INF),
    "third derivative of a Matérn kernel": (mj.grad(mj.grad(lambda x: matern(norm(x[None])))), 0, INF),
    "root of a product": (lambda x: jnp.sqrt(x[0] * x[1] ** 2), [0, 1], [INF, 0]),
    "squares that underflow": (norm, [3e-200, 4e-200], [0.6, 0.8]),
    "exponentials that underflow": (lambda x: jnp.log(jnp.exp(x).sum()), [-800, -800], [0.5, 0.5]),
    "exponentials under another row's maximum": (
        lambda x: jnp.log(jnp.exp(x - x.max()).sum(1))[1] + x.max(),
        [[0, 1], [-800, -800]],
        [[0, 0], [0.5, 0.5]],
    ),
    "probabilities of zero": (lambda p: jnp.exp(special.logsumexp(jnp.log(p))), [0, 0], [1, 1]),
    "probabilities of zero, in pairs": (lambda p: jnp.exp(jnp.logaddexp(*jnp.log(p))), [0, 0], [1, 1]),
    "weights all zero": (lambda b: jnp.exp(special.logsumexp(np.zeros(2), b=b)), [0, 0], [1, 1]),
    "weights that cancel": (lambda a: jnp.exp(special.logsumexp(a, b=np.array([1, -1]))), [0, 0], [1, -1]),
    "mixed slope of xlogy": (lambda x: mj.grad(special.xlogy, 1)(x, 0.0), 0, INF),
    "mixed slope of a power": (lambda x: mj.grad(jnp.power, 1)(x, 1.0), 0, -INF),
    "mixed slope at a zero dose": (lambda d: mj.grad(lambda k: jnp.sqrt(d * k))(1.0), 0, INF),
    "curvature of a product of norms": (lambda x: mj.grad(lambda x: norm(x) * norm(2 * x))(x)[0], [0, 0], [4, 0]),
    "curvature of a product of sizes": (mj.grad(lambda x: abs(x + 0j) * abs(2 * x + 0j)), 0, 4),
}


@each_of(INDETERMINATE)
def test_an_indeterminate_form_is_never_finite_and_wrong(f, x, true):
    got = np.array(jax.jit(mj.grad(f))(np.array(x, float)))
    agree(got[np.isfinite(got)], np.array(true)[np.isfinite(got)])


def test_a_scalar_divisor_in_float16():
    """The sum of the quotients, or of their cotangents, is out of range, though the slope is not."""
    x = jnp.full(1024, 2.0**14, jnp.float16)
    agree(jax.jit(mj.grad(lambda s: (x / s).astype(float).sum()))(jnp.float16(128)).astype(float), -1024)


@pytest.mark.parametrize(("dtype", "length"), [(jnp.float16, 2.0**-10), (jnp.float32, 1e-12)])
def test_a_tiny_length_leaves_the_gradient_of_a_kernel_finite(dtype, length):
    f = lambda x, length: jnp.cos(norm(x) / length)
    for got in jax.jit(mj.grad(f, (0, 1)))(jnp.zeros(2, dtype), dtype(length)):
        agree(got.astype(float), 0)


def test_a_kernel_of_a_symbolic_shape():
    gradient = jax.jit(mj.grad(lambda x: matern(norm(x, axis=1)).sum()))
    exported = jax.export.export(gradient)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), float))
    agree(exported.call(POINTS), -POINTS * np.exp(-5))


def test_no_elements():
    def f(x, t):
        masked = jnp.where(x > 0, x, -INF) / t
        return matern(norm(x) / t) + (jnp.exp(masked) + 1 / (1 + jnp.exp(x)) + jnp.sqrt(x) ** 2 + jnp.hypot(x, t)).sum()

    by_x, by_t = jax.jit(mj.grad(f, (0, 1)))(np.zeros((0, 2)), 2.0)
    assert by_x.shape == (0, 2) and by_t == 0


HESSIANS = {
    "where": (lambda x: jnp.where(x > 1, jnp.sqrt(x), x**2).sum(), [-2, 4], np.diag([2, -1 / 32])),
    "minimum of a loss": (lambda x: jnp.sum(jnp.log(x) ** 2, where=KEEP[:2]), [1, 0], np.diag([2, 0])),
    "squared norm": (lambda x: norm(x) ** 2 + jnp.square(x.std()), [0, 0], [[2.5, -0.5], [-0.5, 2.5]]),
    "squared norm over a length": (lambda x: (norm(x[:2]) / x[2]) ** 2, [0, 0, 2], np.diag([0.5, 0.5, 0])),
    **{
        name: (of_distance(kernel), [0, 0, 2], np.diag([curvature, curvature, 0]))
        for name, kernel, curvature in [
            ("Gaussian kernel", lambda d, s: jnp.exp(-d * d), -2),
            ("Gaussian kernel with a length", lambda d, s: jnp.exp(-0.5 * d / s * d / s), -0.25),
            ("rational kernel", lambda d, s: 1 / (1 + (3 * d / s) ** 2), -4.5),
            ("periodic kernel", lambda d, s: jnp.exp(-2 * jnp.sin(d / s) ** 2), -1),
            ("Matérn 3/2", lambda d, s: matern(3**0.5 * d / s), -0.75),
            (
                "Matérn 5/2",
                lambda d, s: (1 + 5**0.5 * d / s + 5 * d**2 / (3 * s**2)) * jnp.exp(-(5**0.5) * d / s),
                -5 / 12,
            ),
            ("Wendland kernel", lambda d, s: jnp.maximum(1 - d / s, 0) ** 4 * (4 * d / s + 1), -5),
            ("sinc of a norm", lambda d, s: jnp.where(d > 0, jnp.sin(d) / d, 1), -1 / 3),
        ]
    },
    "kernel of a clipped distance": (lambda x: matern(jnp.sqrt(jnp.maximum(x @ x, 0))), [0, 0], -np.eye(2)),
    "kernel of scaled data": (
        lambda x: jnp.exp(-(norm((x[:2] - jnp.log(np.ones(2))) / x[2]) ** 2)),
        [0, 0, 2],
        np.diag([-0.5, -0.5, 0]),
    ),
    "norm written twice": (lambda x: norm(x) * norm(x), [0, 0], 2 * np.eye(2)),
    "fourth derivative of a cosine": (mj.grad(mj.grad(lambda x: jnp.cos(2 * norm(x[None])))), 0, 16),
    "cosine of a norm": (lambda x: jnp.cos(3 * norm(x)) + jnp.cos(norm(x)), [0, 0], -10 * np.eye(2)),
    "identity rotation": (ROOTS["identity rotation"][0], [0, 0, 0], [[-4, 0, 1.75], [0, -6.5, 0.5], [1.75, 0.5, 1.5]]),
    "power spectrum": (lambda x: jnp.sum(abs(jnp.fft.fft(x)) ** 2), [1, 1], 4 * np.eye(2)),
    "masked distances": (
        lambda x: jnp.triu(norm(x[:, None] - x, axis=-1), 1).sum(),
        [[0, 0], [2, 0]],
        np.kron([[1, -1], [-1, 1]], np.diag([0, 0.5])).reshape(2, 2, 2, 2),
    ),
    "float powers": (lambda x: np.array([4, 3, 2, 1]) @ x ** jnp.arange(4.0), 0, 4),
    "unreachable state": (LOG_SPACE["unreachable state"][0], [0, 0], [[0.25, -0.25], [-0.25, 0.25]]),
    "xlogy": (LOG_SPACE["xlogy"][0], [0, 0.5], np.diag([0, -12])),
    "Bessel functions at zero": (jnp.i0, 0, 0.5),
    "weight of zero": (LOG_SPACE["weight of zero"][0], [1, 0], [[-1, -3], [-3, -9]]),
    "root of a selected zero": (lambda x: jnp.sqrt(jnp.where(x > 0, x, 0)).sum(), [-2, 4], np.diag([0, -1 / 32])),
    "product with zeros": (jnp.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
}


@each_of(HESSIANS)
def test_hessians(f, x, true):
    for got in jax.jit(lambda x: (mj.hessian(f)(x), mj.jacrev(mj.grad(f))(x)))(np.array(x, float)):
        agree(got, true)
