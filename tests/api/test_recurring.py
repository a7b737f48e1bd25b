"""Outside jit, derivatives of equal programs are reused. None may be stale."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax import pipeline

X = np.array([0.5, 1.5, 2.0], np.float32)

FUNCTIONS = {
    "factor": lambda x, c: jnp.std(x * c),
    "array": lambda x, c: jnp.linalg.norm(x - np.arange(3, dtype=np.float32) * c),
    "exponent": lambda x, c: jnp.sum(x * x) ** c,
    "index": lambda x, c: x[int(c)] ** 2,
    "inside_scan": lambda x, c: lax.scan(lambda h, v: (jnp.sin(h * c + v), None), x[0], x)[0],
    "inside_cond": lambda x, c: lax.cond(x[0] > 0, lambda: (x * x * c).sum(), lambda: x.sum()),
    "inside_jit": lambda x, c: jax.jit(lambda x: jnp.sin(c * x).sum())(x),
    "rule_of_jax": lambda x, c: jax.nn.relu(x - c).sum() + jax.nn.softplus(c * x).sum(),
    "branch": lambda x, c: jnp.sin(x).sum() if x[1] > c else jnp.cos(x).sum(),
    "same_constant_twice": lambda x, c: (x * c + x * x * (c if c > 1 else 3.0)).sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_changed_constant_is_seen(name):
    for c in (0.5, 2.0, 2.0, 1.25, 0.5):
        f = lambda x: FUNCTIONS[name](x, c)  # noqa: B023
        np.testing.assert_allclose(mj.grad(f)(X), jax.grad(f)(X), rtol=2e-5, atol=1e-6)
        np.testing.assert_allclose(mj.jvp(f, (X,), (X,)), jax.jvp(f, (X,), (X,)), rtol=2e-5, atol=1e-6)


def test_an_equal_program_is_derived_once(monkeypatch):
    derivations, derive = [], pipeline.adjoint
    monkeypatch.setattr(pipeline, "adjoint", lambda *a, **k: derivations.append(1) or derive(*a, **k))
    for c in (1.0, 2.0, 3.0):
        gradient = mj.grad(lambda x: jnp.sinh(jax.nn.relu(x) + c).sum())(X)  # noqa: B023
        np.testing.assert_allclose(gradient, np.cosh(X + c), rtol=1e-5)
    assert len(derivations) == 1


def test_a_constant_that_decides_a_pattern_is_compared():
    def slope_at_zero(exponent):
        return mj.grad(lambda x: jnp.cbrt(x) ** exponent)(0.0)

    assert [slope_at_zero(exponent) for exponent in (3.0, 6.0, 3.0)] == [1, 0, 1]


def test_a_rule_keeps_a_constant_that_the_function_had_too():
    # The rule of arcsinh calls isinf, which is `abs(x) == inf`.
    x = np.linspace(-1, 2, 7, dtype=np.float32)
    for is_edge in (jnp.isinf, lambda x: lax.eq(lax.abs(x), np.float32(0.5))):
        f = lambda x: (lax.asinh(x) + is_edge(x)).sum()  # noqa: B023
        np.testing.assert_allclose(mj.grad(f)(x), 1 / np.hypot(x, 1), rtol=1e-6)
        np.testing.assert_allclose(mj.jvp(f, (x,), (x,))[1], (x / np.hypot(x, 1)).sum(), rtol=1e-6)


def test_a_custom_rule_that_changes_is_seen():
    for slope in (2.0, 3.0):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda xs, ts: (xs[0], slope * ts[0]))  # noqa: B023
        assert mj.grad(identity)(1.0) == slope


def test_a_registered_rule_that_reads_a_global_is_seen():
    rules, slope = mj.RuleSet(), [2.0]
    mj.rrule("sin", rules=rules)(lambda x, **_: (lax.sin(x), lambda t: (t * slope[0],)))
    gradient = mj.grad(lax.sin, config=mj.Config(rules=rules))
    assert gradient(1.0) == 2
    slope[0] = 3.0
    assert gradient(1.0) == 3


def test_no_array_of_the_users_is_kept():
    data = jnp.ones((7, 3))
    np.testing.assert_allclose(mj.grad(lambda x, data=data: jnp.std(data * x))(X), jax.grad(jnp.std)(X), rtol=1e-5)
    alive = weakref.ref(data)
    del data
    gc.collect()
    assert alive() is None


def test_a_reused_pullback_can_be_transformed():
    f = lambda x: x / jnp.std(x)
    for _ in range(2):
        pullback = mj.vjp(f, X)[1]
        np.testing.assert_allclose(jax.vmap(pullback)(jnp.eye(3))[0], jax.jacobian(f)(X), rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(mj.jacrev(pullback)(X)[0], jax.jacobian(f)(X).T, rtol=1e-5, atol=1e-6)
