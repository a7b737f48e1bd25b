import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")
A, B = 0.2 * normal(4, 4), normal(4)


def root(a, start=1.0, **options):
    return mj.fixed_point(lambda x: (x + a / x) / 2, start, **options)


def layer(state, a, b):
    return {"h": jnp.tanh(a @ state["h"] + b * state["s"]), "s": jnp.cos(state["h"][0]) / 3}


def settled(a, b, **options):
    return mj.fixed_point(layer, {"h": jnp.zeros(4), "s": 0.0}, a, b, **options)


def unrolled(a, b):
    return lax.fori_loop(0, 200, lambda _, state: layer(state, a, b), {"h": jnp.zeros(4), "s": jnp.zeros(())})


def by_many_steps(f, start):
    return lax.fori_loop(0, 200, lambda _, x: f(x), start)


@pytest.mark.parametrize("start", [1.0, 2.0, 1e9])
@pytest.mark.parametrize("ad", [mj, jax])
def test_whatever_the_start(ad, start):
    assert_same(
        ad.value_and_grad(root, (0, 1))(4.0, start), (jnp.float64(2), (jnp.float64(0.25), jnp.float64(0))), 1e-12
    )


@pytest.mark.parametrize("options", [{}, {"solver": by_many_steps}, {"linear_solver": by_many_steps}])
def test_both_modes_and_second_order_under_vmap(options):
    def derivatives(ad, f):
        loss = lambda a, b: (f(a, b)["h"] ** 3).sum()
        return jax.jit(jax.vmap(lambda b: (ad.jacfwd(f)(A, b), ad.jacrev(f, 1)(A, b), ad.hessian(loss, 1)(A, b))))

    batch = np.stack([B, 0 * B, -2 * B])
    ours = derivatives(mj, lambda a, b: settled(a, b, **options))
    assert_same(ours(batch), derivatives(jax, unrolled)(batch), 1e-8, 1e-9)


def test_every_order_of_modes():
    for outer, inner in [(mj.grad, mj.grad), (mj.jacfwd, mj.jacfwd), (mj.grad, mj.jacfwd), (jax.grad, jax.grad)]:
        assert jax.jit(outer(inner(root)))(4.0) == pytest.approx(-1 / 32, 1e-10)
    assert mj.grad(lambda t: mj.linearize(root, 4.0)[1](t))(1.0) == pytest.approx(0.25)


@pytest.mark.parametrize("scale", [1e-200, 0.0, 1e200])
def test_the_adjoint_is_as_accurate_at_any_scale(scale):
    slope = mj.grad(lambda b: scale * mj.fixed_point(lambda x: 0.9 * x + b, 0.0))(1.0)
    assert slope == pytest.approx(10 * scale, rel=1e-10, abs=0)


def test_answers_that_are_tiny_zero_or_float32():
    assert mj.fixed_point(lambda x: x / 2 + 1e-40, 0.0) == pytest.approx(2e-40, rel=1e-10, abs=0)
    assert abs(mj.fixed_point(lambda x: 0.9 * x, 1.0)) < 1e-15
    single = mj.grad(lambda b: mj.fixed_point(lambda x: 0.99 * x + b, np.float32(0)))(np.float32(1))
    assert single.dtype == np.float32 and single == pytest.approx(100, 1e-3)


def test_a_long_first_step_does_not_loosen_the_tolerance():
    cube_root = lambda a: mj.fixed_point(lambda x: x - (x**3 - a) / (3 * x**2), np.float32(1e-4))
    assert mj.value_and_grad(cube_root)(np.float32(8)) == pytest.approx((2, 1 / 12), 1e-5)
    assert root(1e-40) == pytest.approx(1e-20, rel=1e-10, abs=0)
    with pytest.raises(mj.ConvergenceError):
        mj.fixed_point(jnp.cos, np.float32(1000), solver=lambda f, x: 3.0)


@pytest.mark.parametrize("solver", [None, lambda f, x: lax.fori_loop(0, 3000, lambda _, x: f(x), x)])
def test_leaves_of_very_different_sizes_and_types(solver):
    step = lambda x, a: (1e5 * a + 0 * x[0], (0.99 * x[1] + 0.01 * a).astype("f4"))
    f = lambda a: mj.fixed_point(step, (0.0, np.float32(0)), a, solver=solver)
    assert mj.grad(lambda a: f(a)[1])(1.0) == pytest.approx(1, 2e-3)
    if solver is None:
        np.testing.assert_allclose(mj.jvp(f, (1.0,), (1.0,)), [[1e5, 1], [1e5, 1]], 2e-3)


def test_shortest_paths_start_at_infinity():
    lengths = np.array([[0, 1, 5, np.inf], [np.inf, 0, 1, np.inf], *np.where(np.eye(4)[2:], 0, np.inf)])
    relax = lambda far: (far[:, None] + lengths).min(0)
    assert mj.fixed_point(relax, np.array([0, *[np.inf] * 3])).tolist() == [0, 1, 2, np.inf]


def test_a_solver_may_find_a_repelling_point_and_close_over_anything():
    f = lambda b: mj.fixed_point(lambda x: 3 * x + b, jnp.zeros(4), solver=lambda f, x: -b / 2)
    assert_same(jax.jit(mj.jacrev(f))(B), -jnp.eye(4) / 2, 1e-10, 1e-12)


def test_sinkhorn_whose_potentials_are_fixed_only_up_to_a_constant():
    def cost(x, solve):
        k = jnp.exp(-((x[:, None] - B) ** 2))
        u = solve(lambda u: 1 / (k @ (1 / (u @ k))), jnp.ones(4))
        return (u[:, None] * k / (u @ k) * (x[:, None] - B) ** 2).sum()

    assert_same(mj.grad(cost)(A[0], mj.fixed_point), jax.grad(cost)(A[0], by_many_steps), 1e-8, 1e-10)


def test_memory_does_not_grow_with_the_steps():
    def memory(steps):
        f = lambda b: mj.fixed_point(lambda x: jnp.tanh(x) / 2 + b, b, max_steps=steps).sum()
        return jax.jit(mj.grad(f)).lower(normal(1000)).compile().memory_analysis().temp_size_in_bytes

    assert memory(10) == memory(100_000) < 20 * 8000


def test_it_has_a_pattern_and_a_laplacian():
    assert mj.jacobian_sparsity(lambda a: root(a, jnp.ones(4)), B).nnz == 4
    assert_same(mj.laplacian(lambda a: root(a, jnp.ones(4)).sum())(B**2), (-0.25 * abs(B) ** -3).sum(), 1e-9)


FAILURES = {
    "in 3 steps": lambda a: root(a, 1e6, max_steps=3),
    "not finite": lambda a: mj.fixed_point(lambda x: a * x * x + 1, 1.0),
    "by its solver": lambda a: root(a, solver=lambda f, x: f(x)),
    "derivative of mj.fixed_point": mj.grad(lambda a: mj.fixed_point(lambda x: 2 * x - a, a)),
}


@pytest.mark.parametrize("message", FAILURES)
def test_failure_is_never_silent(message):
    with pytest.raises(mj.ConvergenceError, match=message):
        FAILURES[message](4.0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(jax.jit(jax.vmap(FAILURES[message]))(jnp.array([1.0, 4.0])))


def test_nan_instead_of_an_error():
    found = jax.vmap(mj.value_and_grad(lambda a: root(a, max_steps=8, throw=False)))(jnp.array([4.0, 1e12]))
    np.testing.assert_allclose(found, [[2, np.nan], [0.25, np.nan]])
    assert np.isnan(mj.vjp(root, 4.0)[1](np.nan))


def test_mistakes():
    with pytest.raises(TypeError, match="keep the types"):
        mj.fixed_point(lambda x: x[1:], B)
    with pytest.raises(TypeError, match="floating-point"):
        mj.fixed_point(lambda x: x, np.arange(3))
    with pytest.raises(TypeError, match="fixed point alone"):
        root(4.0, solver=lambda f, x: (x, "info"))
    with pytest.raises(ValueError, match="rtol"):
        root(4.0, rtol=-1)


# ---- loops that should have been fixed points


def newton(a, start=2.0):
    return lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, start)


def halved(a, ends):
    middle = (ends[0] + ends[1]) / 2
    return lax.cond(middle**2 < a, lambda: (middle, ends[1]), lambda: (ends[0], middle))


def bisection(a, top=9.0):
    return lax.while_loop(lambda ends: ends[1] - ends[0] > 1e-9, lambda ends: halved(a, ends), (0.0, top))[0]


TRAPS = {
    "ran no step": newton,
    "while at .* ran no step": lambda a: lax.map(newton, a * jnp.ones(1))[0],
    "ran no step, so": lambda a: jax.vmap(newton)(a * jnp.array([1, 2.0])).sum(),
    "scan at .* as a bisection": lambda a: lax.fori_loop(0, 40, lambda _, ends: halved(a, ends), (0.0, a + 1))[0],
    "while at .* comparisons alone": bisection,
    "comparisons alone, as": lambda a: bisection(a, a + 1),
    "scan at .* comparisons alone": lambda a: lax.fori_loop(0, 40, lambda _, ends: halved(a, ends), (0.0, 9.0))[0],
}


@pytest.mark.parametrize("message", TRAPS)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_debug_mode_reports_a_solver_whose_derivative_is_lost(message, wrap):
    with pytest.warns(RuntimeWarning, match=f"({message}).*mj.fixed_point"):
        wrap(mj.grad(TRAPS[message], config=mj.Config(debug=True)))(4.0).block_until_ready()
        jax.effects_barrier()
    assert "mj.fixed_point" in str(mj.explain(TRAPS[message], 4.0))


def test_other_loops_are_left_in_peace():
    polished = lambda a: (lambda x: (x + a / x) / 2)(lax.stop_gradient(bisection(a)))
    growth = lambda a: lax.while_loop(lambda h: h < 100, lambda h: h * a, 1.0)
    spikes = lambda a: lax.fori_loop(0, 9, lambda _, v: jnp.where(v > a, 0, v + a / 3), 0.0)
    for f in (root, polished, growth, spikes):
        assert not mj.explain(f, 4.0).solvers
    with warnings.catch_warnings(action="error"):
        assert mj.grad(newton, config=mj.Config(debug=True))(9.0) == pytest.approx(1 / 6)
        mj.grad(lambda a: jax.vmap(newton)(a).sum(), config=mj.Config(debug=True))(jnp.array([9.0, 16.0]))
        jax.effects_barrier()
