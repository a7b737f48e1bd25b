"""Optimisers, samplers and solvers that call ``jax.grad`` themselves, given a function from ``mj.differentiable``."""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import scipy.stats
from jax import lax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.util import initialize_model

import mooncake_jax as mj
from tests.helpers import assert_same

RNG = np.random.default_rng(0)
X = RNG.standard_normal((20, 3), np.float32)
Y = np.tanh(X @ np.float32([1, -0.5, 0.2])) + 0.1 * RNG.standard_normal(20, np.float32)
KEY = jax.random.key(0)


def assert_same_run(run, config):
    """``run(wrap)`` applies ``wrap`` to the function whose gradient the library takes."""
    assert_same(run(lambda f: mj.differentiable(f, config)), run(lambda f: f), rtol=2e-3, atol=2e-4)


def misfit(w):
    return jnp.sum((jnp.tanh(X @ w) - Y) ** 2) + jnp.sum(w**2) / 10


def model(x, y):
    w = numpyro.sample("w", dist.Normal(jnp.zeros(3), 1.0))
    numpyro.sample("y", dist.Normal(jnp.tanh(x @ w), numpyro.sample("noise", dist.HalfNormal(1.0))), obs=y)


def test_optax_lbfgs_with_its_line_search(witnessed):
    def run(wrap):
        f, solver, start = wrap(misfit), optax.lbfgs(), jnp.zeros(3)

        def step(carry, _):
            w, state = carry
            value, gradient = optax.value_and_grad_from_state(f)(w, state=state)
            updates, state = solver.update(gradient, state, w, value=value, grad=gradient, value_fn=f)
            return (w + updates, state), (w, value)

        path, values = lax.scan(step, (start, solver.init(start)), length=6)[1]
        assert values[-1] < values[0] / 10
        return path, values

    assert_same_run(run, witnessed)


def test_numpyro_nuts(witnessed):
    start, potential, *_ = initialize_model(KEY, model, model_args=(X, Y))

    def run(wrap):
        kernel = NUTS(potential_fn=wrap(potential), step_size=0.02, adapt_step_size=False, max_tree_depth=3)
        sampler = MCMC(kernel, num_warmup=0, num_samples=8, progress_bar=False)
        sampler.run(KEY, init_params=start.z)
        assert np.ptp(sampler.get_samples()["noise"]) > 0
        return sampler.get_samples()

    assert_same_run(run, witnessed)


def test_numpyro_svi(witnessed):
    def run(wrap):
        elbo = Trace_ELBO()
        elbo.loss = wrap(elbo.loss)
        result = SVI(model, autoguide.AutoNormal(model), optax.adam(0.05), elbo).run(KEY, 20, X, Y, progress_bar=False)
        assert result.losses[-1] < result.losses[0]
        return result.params, result.losses

    assert_same_run(run, witnessed)


def test_blackjax_nuts_in_two_chains(witnessed):
    def run(wrap):
        nuts = blackjax.nuts(wrap(lambda w: -misfit(w)), 0.05, jnp.ones(3), max_num_doublings=3)
        step = lambda state, key: (nuts.step(key, state)[0], state.position)
        chain = lambda key: lax.scan(step, nuts.init(jnp.zeros(3)), jax.random.split(key, 8))[1]
        positions = jax.jit(jax.vmap(chain))(jax.random.split(KEY))
        assert np.ptp(positions) > 0
        return positions

    assert_same_run(run, witnessed)


def test_diffrax_fit(witnessed):
    """This engine is outside the solve, and inside it too, where Diffrax's adjoint calls ``jax.vjp`` on the field."""
    field = lambda t, y, w: jnp.tanh(w @ y)

    def run(value_and_grad, field):
        def loss(w):
            controller = diffrax.PIDController(1e-3, 1e-5)
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(field), diffrax.Bosh3(), 0, 1, 0.1, X[0], w, stepsize_controller=controller
            )
            return jnp.sum((solution.ys[0] - Y[:3]) ** 2)

        def step(w, _):
            value, gradient = value_and_grad(loss)(w)
            return w - 0.3 * gradient, value

        w, losses = lax.scan(step, X[:3] / 3, length=5)
        assert losses[-1] < losses[0]
        return w, losses

    ours = run(mj.value_and_grad, mj.differentiable(field, witnessed))
    assert_same(ours, run(jax.value_and_grad, field), rtol=2e-3, atol=2e-4)


COUNTS = np.arange(20) % 4
LOGITS = {
    "Bernoulli": (lambda z, n: dist.Bernoulli(logits=z).log_prob(n % 2), COUNTS % 2 - 0.5, 0.25),
    "Binomial": (lambda z, n: dist.Binomial(n + 3, logits=z).log_prob(n), COUNTS - (COUNTS + 3) / 2, (COUNTS + 3) / 4),
    "Geometric": (lambda z, n: dist.Geometric(logits=z).log_prob(n), (1 - COUNTS) / 2, (COUNTS + 1) / 4),
}


@pytest.mark.parametrize("name", LOGITS)
def test_numpyro_regression_at_zero_weights(name):
    log_prob, slopes, curvatures = LOGITS[name]
    f = lambda w, n: log_prob(X @ w, n).sum()
    for gradient in (mj.grad(f), jax.jit(mj.grad(f))):
        np.testing.assert_allclose(gradient(jnp.zeros(3), COUNTS), X.T @ slopes, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(mj.hessian(f))(jnp.zeros(3), COUNTS), -(X.T * curvatures) @ X, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("base", "reference"),
    [
        (dist.Normal, scipy.stats.norm),
        (dist.Cauchy, scipy.stats.cauchy),
        (dist.Laplace, scipy.stats.laplace),
        (dist.Logistic, scipy.stats.logistic),
        (lambda *p: dist.StudentT(5.0, *p), lambda *p: scipy.stats.t(5, *p)),
    ],
)
def test_numpyro_truncation_at_infinity(base, reference):
    f = lambda p: dist.TruncatedDistribution(base(p[0], p[1]), low=0.0, high=jnp.inf).log_prob(1.0)
    true = lambda p: reference(*p).logpdf(1) - reference(*p).logsf(0)
    p = np.array([0.3, 1.2])
    differences = [(true(p + step) - true(p - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    for gradient in (mj.grad(f), jax.jit(mj.grad(f))):
        np.testing.assert_allclose(gradient(p), differences, rtol=1e-4)
