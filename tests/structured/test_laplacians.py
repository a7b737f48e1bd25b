import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")
X, W = normal(5, 3), normal(3, 4)


def pairs(x):
    d = x[:, None] - x
    return jnp.tanh(jnp.sqrt((d * d).sum(-1, keepdims=True) + 1) * d @ W)


FUNCTIONS = {
    "network": lambda x: jax.nn.gelu(jax.nn.softplus(x.ravel() @ normal(15, 6)) @ normal(6, 2)),
    "pairs": lambda x: (pairs(x).mean(1) ** 2).prod(0),
    "pair energy": lambda x: jnp.triu(pairs(x)[..., 0], 1).sum(),
    "determinant": lambda x: jnp.linalg.slogdet(jnp.tanh(x @ normal(3, 5)) + 3 * jnp.eye(5))[1],
    "small solves": lambda x: jnp.linalg.solve(x[:, :, None] * x[:, None] + jnp.eye(3), x[..., None]),
    "attention": lambda x: jax.nn.softmax(x @ x.T) @ jax.nn.standardize(x),
    "joins": lambda x: jnp.sin(jnp.concatenate([x[:, :2] * x[:, 1:], jnp.pad(x, 1)[1:-1], pairs(x).sum(0)], 1)[::2]),
    "neighbours": lambda x: jax.ops.segment_sum(jnp.exp(x[np.arange(4)] * x[1:]), np.array([0, 0, 2, 1]), 3) ** 2,
    "by data": lambda x: jnp.sort(x, 1) ** 3 * x[jnp.argmax(x[:, 0])] + jnp.where(x > 0, x, x[0, 0] ** 2),
    "norms": lambda x: jnp.exp(-jnp.linalg.norm(x, axis=1)) * jnp.cumsum(x[:, 0]),
    "complex": lambda x: jnp.exp(1j * x).prod(1),
    "scan": lambda x: lax.scan(lambda h, row: (jnp.sin(h * row + x[0, 0]), h**2), jnp.ones(3), x),
    "while": lambda x: lax.while_loop(lambda h: h.sum() < 30, lambda h: h + jnp.cosh(x[1] * h / 9), x[0]),
    "branch": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jax.checkpoint(jnp.exp), x * x[::-1]),
    "linear, constant, empty": lambda x: (2 * x.T, jnp.ones(2), x[:0] ** 2),
}


def hessians(f, x):
    return jax.tree.map(lambda h: h.reshape(*h.shape[:-4], x.size, x.size), jax.jit(jax.jacfwd(jax.jacfwd(f)))(x))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_the_dense_hessian(name):
    f = FUNCTIONS[name]
    traces = jax.tree.map(lambda h: jnp.trace(h, axis1=-2, axis2=-1), hessians(f, X))
    expected = jax.jit(lambda x: (f(x), jax.jacfwd(f)(x)))(X)
    assert_same(jax.jit(mj.value_grad_and_laplacian(f))(X), (*expected, traces), 1e-9, 1e-10)


@pytest.mark.parametrize("name", ["pairs", "pair energy", "joins", "neighbours", "scan", "while"])
def test_diagonals(name):
    f = lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(FUNCTIONS[name](x)))
    assert_same(jax.jit(mj.hessian_diagonal(f))(X), jnp.diag(hessians(f, X)).reshape(X.shape), 1e-9, 1e-10)


@pytest.mark.parametrize("config", [None, mj.Config(chunk_size=4)])
def test_pytrees_and_aux_outside_jit(config):
    f = lambda name, p, t: (jnp.sin(p["x"] * t).sum() * p["y"] ** 2, name)
    p, bend = {"x": X, "y": 2.0}, -jnp.sin(X / 2)
    expected = {"x": bend, "y": -2 * bend.sum()}, 4 * (bend * X**2).sum()
    diagonal, aux = mj.hessian_diagonal(f, (1, 2), True, config=config)("kept", p, 0.5)
    assert aux == "kept"
    assert_same(diagonal, expected, 1e-12, 1e-12)
    total = sum(x.sum() for x in jax.tree.leaves(expected))
    assert_same(mj.laplacian(f, (1, 2), True, config=config)("", p, 0.5)[0], total, 1e-12, 1e-12)


@pytest.mark.parametrize("ad", [mj, jax])
def test_training_on_it(ad):
    def loss(laplacian, w):
        u = lambda x: jnp.tanh(jnp.tanh(x @ w) @ w.T).sum()
        return (jax.vmap(laplacian(u))(X) ** 2).mean()

    expected = jax.grad(loss, 1)(lambda u: lambda x: jnp.trace(jax.hessian(u)(x)), W)
    assert_same(jax.jit(lambda w: ad.grad(loss, 1)(mj.laplacian, w))(W), expected, 1e-9, 1e-10)


def test_the_biharmonic():
    assert_same(mj.laplacian(mj.laplacian(lambda x: (x @ x) ** 2))(X[0]), jnp.float64(120))


def test_a_rule_of_the_users_gives_the_second_order_too():
    @mj.primitive
    def sine(x):
        return jax.pure_callback(np.sin, x, x)

    mj.frule(sine)(lambda p, t: (sine(*p), jnp.cos(*p) * t[0]))
    assert_same(mj.laplacian(lambda x: sine(x**2).sum())(X), (2 * np.cos(X**2) - 4 * X**2 * np.sin(X**2)).sum())


def test_an_effect_happens_once():
    seen = []
    noisy = lambda x: (jax.debug.callback(seen.append, x[0]), x**3)[1]
    f = lambda x: lax.cond(x[0] < 99, noisy, jnp.sin, x**2).sum()
    assert_same(jax.jit(mj.laplacian(f))(X[0]), (30 * X[0] ** 4).sum())
    jax.effects_barrier()
    assert len(seen) == 1


def test_a_pair_keeps_six_slots():
    jaxpr = jax.make_jaxpr(mj.laplacian(lambda x: pairs(x).sum()))(normal(40, 3))
    assert max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars) <= 6 * 40 * 40 * 4


def test_mistakes():
    with pytest.raises(TypeError, match="real floating-point"):
        mj.laplacian(jnp.sin)(1j)
    with pytest.raises(TypeError, match="scalar-output"):
        mj.hessian_diagonal(jnp.sin)(X)


EYE = np.eye(5, dtype=bool)
MASKED = {
    "contact": lambda x, _: jax.nn.relu(x) ** 1.5 + jnp.sqrt(jnp.maximum(x, 0)) + jnp.clip(x, 0, 1) ** 0.5,
    "zero diagonal": lambda _, squares: jnp.exp(-jnp.sqrt(2 * jnp.where(EYE, 0, squares).T)),
    "infinite diagonal": lambda _, squares: 1 / jnp.asarray(squares).at[np.arange(5), np.arange(5)].set(np.inf) ** 3,
    "padding": lambda x, _: jnp.sqrt(jnp.pad(x**2 + 1, 1).sum(0)),
}


@pytest.mark.parametrize("name", MASKED)
def test_an_infinite_slope_at_a_constant_is_dropped(name):
    f = lambda x: MASKED[name](x, ((x[:, None] - x) ** 2).sum(-1)).sum()
    slope, step = jax.jit(jax.vmap(f)), 1e-4 * np.eye(15).reshape(15, 5, 3)
    differences = ((slope(X + step) + slope(X - step) - 2 * f(X)) / 1e-8).reshape(X.shape)
    assert_same(jax.jit(mj.hessian_diagonal(f))(X), differences, 1e-3, 1e-4)
    assert_same(jax.jit(mj.laplacian(f))(X), differences.sum(), 1e-3)


def test_a_slope_that_is_only_zero_here_is_not_taken_for_a_constant():
    assert jnp.isnan(mj.laplacian(lambda x: jnp.sqrt(x * x * x * x))(0.0))
