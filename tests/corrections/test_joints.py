"""Smooth functions that are spelled in pieces, at their joints; and real kinks, which keep JAX's conventions."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu
from jax.numpy import exp, expm1, log1p, maximum, minimum, sign, where

import mooncake_jax as mj

pytestmark = pytest.mark.usefixtures("x64")


def tail(x):
    return log1p(exp(-abs(x)))


def softplus(x):
    return mp.log(1 + mp.exp(x))


def by_one_maximum(x):
    peak = maximum(x, 0)
    return peak + log1p(exp(x - 2 * peak))


def two_sided_sigmoid(x):
    e = exp(-abs(x))
    return where(x > 0, 1 / (1 + e), e / (1 + e))


# name: (spelling, the joint, the same function in one piece)
SMOOTH = {
    "logistic loss": (lambda z: maximum(z, 0) - 0.3 * z + tail(z), 0, lambda z: softplus(z) - 0.3 * z),
    "by relu": (lambda z: relu(z) + tail(z), 0, softplus),
    "by clip": (lambda z: jnp.clip(z, 0) + jnp.log(1 + exp(-abs(z))), 0, softplus),
    "by clamp": (lambda z: lax.clamp(0.0, z, 1e9) + tail(z), 0, softplus),
    "by where": (lambda z: where(z > 0, z, 0) + tail(z), 0, softplus),
    "by a mask": (lambda z: z * (z > 0) + jax.nn.softplus(-abs(z)), 0, softplus),
    "by one maximum": (by_one_maximum, 0, softplus),
    "log-sigmoid": (lambda z: minimum(z, 0) - tail(-z), 0, lambda z: -softplus(-z)),
    "sharpened": (lambda z: relu(z - 2) + tail(3 * (2 - z)) / 3, 2, lambda z: softplus(3 * (z - 2)) / 3),
    "logaddexp": (lambda a: maximum(a, 1.5) + tail(1.5 - a), 1.5, lambda a: 1.5 + softplus(a - 1.5)),
    "log-cosh": (lambda x: maximum(x, -x) + tail(2 * x), 0, lambda x: mp.log(2 * mp.cosh(x))),
    "sigmoid": (two_sided_sigmoid, 0, lambda x: 1 / (1 + mp.exp(-x))),
    "identity": (lambda x: relu(x) - relu(-x), 0, lambda x: x),
    "two squares": (lambda x: maximum(x, 0) ** 2 + minimum(x, 0) ** 2, 0, lambda x: x * x),
    "odd by its sign": (lambda x: sign(x) * jnp.tanh(abs(x)), 0, mp.tanh),
    "errors that cancel": (lambda x: relu(x) - relu(-x) + abs(x) - relu(x) - relu(-x), 0, lambda x: x),
    "twice over": (lambda x: (lambda y: relu(y) + tail(y))(relu(x) - relu(-x)), 0, softplus),
}
# name: (spelling, the joint, its slope), for those with no second derivative
ONCE_SMOOTH = {
    "symlog": (lambda x: sign(x) * log1p(abs(x)), 0, 1),
    "symexp": (lambda x: where(x > 0, 1, -1) * expm1(abs(x)), 0, 1),
    "value rescaling": (lambda x: sign(x) * (jnp.sqrt(abs(x) + 1) - 1) + 0.25 * x, 0, 0.75),
    "Laplace's cdf": (lambda x: 0.5 - 0.5 * sign(x - 1) * expm1(-abs(x - 1)), 1, 0.5),
    "elu": (lambda x: relu(x) + minimum(0, expm1(x)), 0, 1),
    "elu by a maximum": (lambda x: maximum(x, expm1(minimum(x, 0))), 0, 1),
    "elu by masks": (lambda x: (x > 0) * x + (x < 0) * expm1(x), 0, 1),
    "Huber": (lambda e: 0.5 * minimum(abs(e), 2) ** 2 + 2 * relu(abs(e) - 2), -2, -2),
    "Huber by clip": (lambda e: 0.5 * jnp.clip(e, -2, 2) ** 2 + 2 * relu(abs(e) - 2), -2, -2),
}
# At 0. Each is a near miss of one above.
KINKED = {
    "lone": lambda x: maximum(x, 0) * exp(x),
    "sum of kinks": lambda x: maximum(x, 0) + abs(x) + relu(x),
    "leaky": lambda x: relu(x) - 0.999 * relu(-x),
    "wrong tail": lambda x: maximum(x, 0) + tail(2 * x),
    "other joint": lambda x: maximum(x - 1e-9, 0) + tail(x),
    "jump": lambda x: sign(x) * (1 + abs(x)),
    "hole": lambda x: (x > 0) * (x + 1) + (x < 0) * (x + 1),
    "soft threshold": lambda x: sign(x) * relu(abs(x) - 1),
    "stopped": lambda x: lax.stop_gradient(maximum(x, 0)) + tail(x),
    "pruned weight": lambda x: where(x == 0, 0, x) * where(x != 0, 2, 2 + x),
    "celu": jax.nn.celu,
    "unsigned": lambda x: ((x > 0).astype(jnp.uint32) - (x < 0).astype(jnp.uint32)) * abs(x),
    "rounded": lambda x: jnp.floor(relu(x) + 0.5) + relu(x).astype(int) - relu(-x),
}


def each_of(table):
    return pytest.mark.parametrize("name", table)


def agree(got, true, tolerance=1e-10):
    np.testing.assert_allclose(got, true, rtol=tolerance, atol=tolerance, equal_nan=False)


def pushed(engine, f):
    return lambda x: engine.jvp(f, (x,), (jnp.ones_like(x),))[1]


def derivatives(engine, f, x):
    """The value, the slope in both modes, and the curvature in two."""
    slope = engine.grad(f)
    orders = lambda x: [
        *engine.value_and_grad(f)(x),
        pushed(engine, f)(x),
        pushed(engine, slope)(x),
        engine.grad(slope)(x),
    ]
    return np.array(jax.jit(jax.vmap(orders))(np.array(x, float)))


@each_of(SMOOTH)
def test_smooth_at_and_beside_the_joint(name):
    f, joint, true = SMOOTH[name]
    points = [joint, joint - 0.5, joint + 0.25]
    with mp.workdps(30):
        expected = [[float(mp.diff(true, x, order)) for x in points] for order in (0, 1, 1, 2, 2)]
    agree(derivatives(mj, f, points), expected)


@each_of(ONCE_SMOOTH)
def test_slope_where_the_curvature_jumps(name):
    f, joint, slope = ONCE_SMOOTH[name]
    found = jax.jit(lambda x: [f(x), *mj.value_and_grad(f)(x), pushed(mj, f)(x)])(float(joint))
    agree(found[1:], [found[0], slope, slope])


@each_of(KINKED)
def test_a_real_kink_keeps_the_conventions(name):
    agree(derivatives(mj, KINKED[name], [0]), derivatives(jax, KINKED[name], [0]))


X = np.sin(np.arange(1.0, 13)).reshape(6, 2)
Y, COUNTS = np.array([1.0, 0, 1, 1, 0, 1]), np.arange(1, 7)


def binomial(z, y, n):
    return y * z - (n * jnp.clip(z, 0) + special.xlog1py(n.astype(float), exp(-abs(z))))


# Each is the logistic loss of a regression, given the weights, the labels and a weight for each row.
LOSSES = {
    "product written twice": lambda w, y, n: n @ (maximum(X @ w, 0) - y * (X @ w) + tail(X @ w)),
    "separate sums": lambda w, y, n: (n * relu(X @ w)).sum() - (n * y) @ X @ w + 6 * (tail(X @ w) * n).mean(),
    "inner products": lambda w, y, n: (n * (1 - y)) @ relu(X @ w) + (n * y) @ relu(-(X @ w)) + (n * tail(X @ w)).sum(),
    "label on each side": lambda w, y, n: n @ (relu(X @ w) * (1 - y) + relu(-(X @ w)) * y + tail(X @ w)),
    "margins": lambda w, y, n: n @ (maximum(0, (1 - 2 * y) * (X @ w)) + tail(X @ w)),
    "counts": lambda w, y, n: -binomial(X @ w, y * n, n).sum(),
    "counts by vmap": lambda w, y, n: -jax.vmap(binomial, (None, 1, 1), 1)(X @ w, (y * n)[:, None], n[:, None]).sum(),
    "in a loop": lambda w, y, n: lax.scan(
        lambda t, row: (t - binomial(row[0] @ w, *row[1:]), None), 0.0, (X, y * n, n)
    )[0],
    "two scores": lambda w, y, n: (
        n @ (maximum(X[:, 0] * w[0], -(X[:, 1] * w[1])) + tail(X[:, 0] * w[0] + X[:, 1] * w[1]))
        + n @ (X[:, 1] * w[1] - y * (X @ w))
    ),
}


@each_of(LOSSES)
def test_regression_at_zero_weights(name):
    f, args = LOSSES[name], (np.zeros(2), Y, COUNTS)
    gradient = X.T @ (COUNTS * (0.5 - Y))
    agree(mj.grad(f)(*args), gradient)
    agree(jax.jit(mj.grad(f, config=mj.Config(fast_rules=False)))(*args), gradient)
    agree(jax.jit(mj.hessian(f))(*args), X.T * COUNTS @ X / 4)


def test_data_decides_whether_there_is_a_kink():
    f = lambda x, a, b: (a * relu(x) - b * relu(-x)).sum()
    agree(jax.jit(mj.grad(f))(np.zeros(2), np.array([2.0, 2]), np.array([2.0, 3])), [2, 0])


def test_a_bound_that_is_a_parameter():
    f = lambda x, bound: (sign(x) * minimum(abs(x), bound)).sum()
    agree(jax.jit(mj.grad(f, (0, 1)))(np.zeros(2), np.array([2.0, -1])), [[1, 0], [0, 0]])


def test_sums_of_different_terms_are_not_paired():
    f = lambda x: relu(x[:, None] + np.zeros(3)).sum() - relu(-x).sum() + relu(x[::-1]).sum() * x[0]
    agree(jax.jit(mj.grad(f))(np.zeros(3)), np.zeros(3))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("size", [0, 2])
def test_low_precision_and_no_elements(dtype, size):
    f = lambda x: (relu(x) + tail(x) + 0.5 * sign(x) * log1p(abs(x))).sum()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(mj.grad(f))(jnp.zeros(size, dtype))
    assert got.dtype == dtype
    agree(got.astype(float), np.ones(size), 1e-3)


def test_across_devices():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    f = lambda z, n: binomial(z, 0.0, n) + 0.5 * sign(z) * log1p(abs(z))
    with jax.set_mesh(mesh):
        z, n = jax.device_put((np.zeros(6), COUNTS), jax.P("rows"))
        for spread in (f, jax.shard_map(f, out_specs=jax.P("rows"))):
            agree(jax.jit(mj.grad(lambda z, spread=spread: spread(z, n).sum()))(z), 0.5 - COUNTS / 2)


def test_a_users_rule_is_not_second_guessed():
    rules = mj.RuleSet()
    mj.frule("abs", rules=rules)(lambda xs, ts: (abs(xs[0]), 0 * ts[0]))
    agree(mj.grad(lambda x: relu(x) + tail(x), config=mj.Config(rules=rules))(0.0), 0)


def test_a_joint_that_a_selection_discards_costs_nothing():
    smaller = lambda a, b: sign(a) * minimum(abs(a), abs(b))
    minmod = lambda a, b: where(a * b > 0, smaller(a, b), 0)
    unless_negative = lambda a, b: where(a * b >= 0, smaller(a, b), 0)
    assert mj.grad(minmod)(0.0, 1.0) == 0
    assert len(mj.explain(minmod, 0.0, 1.0).rows) < len(mj.explain(unless_negative, 0.0, 1.0).rows)
    assert mj.grad(smaller)(0.0, 1.0) == 1


@jax.enable_x64(False)
def test_a_joint_within_rounding_of_a_singularity():
    clamped = lambda p: jnp.clip(p, np.finfo("f4").tiny, 1 - np.finfo("f4").eps)  # as NumPyro does it
    counts = jnp.array([0, 2, 5], "f4")
    binomial = lambda p: special.xlog1py(5 - counts, -clamped(p)).sum() + jnp.log(clamped(p))
    np.testing.assert_allclose(mj.grad(binomial)(jnp.float32(0.25)), 1 / 0.25 - 8 / 0.75, rtol=1e-6)
