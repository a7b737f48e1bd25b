"""Scientific losses in float64. A builder returns ``(f, args)``, and every argument is differentiated.

SMALL_STEPS do many operations on a few numbers each, where XLA's dispatch costs more than the arithmetic.
ARRAYS are stencils, pair sums and batches of tiny matrices, where its temporaries do.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SMALL_STEPS, ARRAYS = {}, {}


def into(table):
    return lambda build: table.setdefault(build.__name__, build)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))


def runge_kutta(rate, y, steps, h):
    def step(y, _):
        a = rate(y)
        b = rate(y + h / 2 * a)
        c = rate(y + h / 2 * b)
        y = y + h / 6 * (a + 2 * b + 2 * c + rate(y + h * c))
        return y, y

    return lax.scan(step, y, length=steps)[1]


def five_point(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def predator_prey(y, p):
    return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


@into(SMALL_STEPS)
def lorenz():
    def f(p):
        rate = lambda y: jnp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])
        return ((runge_kutta(rate, jnp.ones(3), 2000, 1e-3) - data) ** 2).mean()

    data = normal(2000, 3)
    return f, (jnp.array([10.0, 28.0, 2.6]),)


@into(SMALL_STEPS)
def kalman():
    def f(a, h, q, r):
        def step(state, y):
            mean, cov = a @ state[0], a @ state[1] @ a.T + jnp.diag(jnp.exp(q))
            spread = h @ cov @ h.T + jnp.diag(jnp.exp(r))
            gain = jnp.linalg.solve(spread, h @ cov).T
            fit = jax.scipy.stats.multivariate_normal.logpdf(y, h @ mean, spread)
            return (mean + gain @ (y - h @ mean), cov - gain @ spread @ gain.T), fit

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), data)[1].sum()

    data = normal(500, 2)
    return f, (0.8 * jnp.eye(4) + 0.05 * normal(4, 4), normal(2, 4), 0.1 * normal(4), 0.1 * normal(2))


@into(SMALL_STEPS)
def hidden_markov():
    def f(logits, means):
        moves, fits = jax.nn.log_softmax(logits), -((data[:, None] - means) ** 2) / 2
        step = lambda a, fit: (jax.nn.logsumexp(a[:, None] + moves, 0) + fit, None)
        return jax.nn.logsumexp(lax.scan(step, fits[0], fits[1:])[0])

    data = normal(2000)
    return f, (normal(6, 6), normal(6))


@into(SMALL_STEPS)
def compartments():
    """A carry of many scalar leaves, as hydrology and neuron models have."""

    def f(rates):
        def step(levels, rain):
            flows = [k * v * v / (1 + v) for k, v in zip(rates, levels)]
            return [v + a - b for v, a, b in zip(levels, [rain, *flows], flows)], flows[-1]

        return (lax.scan(step, [1.0] * len(rates), data)[1] ** 2).sum()

    data = abs(normal(600))
    return f, (list(0.3 + 0.02 * normal(40)),)


@into(SMALL_STEPS)
def robot_arm():
    """A Python loop over joints, inside a scan over a trajectory."""

    def tip(angles):
        frame, place = jnp.eye(3), jnp.zeros(3)
        for angle, axis in zip(angles, axes):
            k = jnp.cross(jnp.eye(3), axis)
            frame = frame @ (jnp.eye(3) + jnp.sin(angle) * k + (1 - jnp.cos(angle)) * k @ k)
            place = place + frame[:, 0]
        return place

    axes = normal(7, 3) / jnp.linalg.norm(normal(7, 3), axis=1, keepdims=True)
    step = lambda q, u: (q + 0.01 * u, jnp.linalg.norm(tip(q) - 2))
    return lambda controls: lax.scan(step, jnp.ones(7), controls)[1].sum(), (normal(300, 7),)


@into(SMALL_STEPS)
def adaptive_ode():
    from jax.experimental.ode import odeint

    times = jnp.linspace(0, 10, 20)
    f = lambda p: (odeint(lambda y, t, p: predator_prey(y, p), jnp.ones(2), times, p) ** 2).mean()
    return f, (jnp.array([1.5, 1.0, 1.0, 3.0]),)


@into(SMALL_STEPS)
def diffrax_stiff():
    import diffrax as dx

    def rate(t, y, k):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def f(log_k):
        problem = (dx.ODETerm(rate), dx.Kvaerno5(), 0, 100.0, 2e-4, jnp.array([1.0, 0, 0]), jnp.exp(log_k))
        return dx.diffeqsolve(*problem, stepsize_controller=dx.PIDController(1e-7, 1e-9)).ys[0, 2]

    return f, (jnp.log(jnp.array([0.04, 3e7, 1e4])),)


@into(SMALL_STEPS)
def stochastic_volatility():
    """A particle filter: random numbers, a cumulative sum, a search and a gather at every step."""

    def f(p):
        def step(x, given):
            (move, pick), y = jax.random.split(given[0]), given[1]
            x = p[0] * x + p[1] * jax.random.normal(move, x.shape)
            fit = -(x + y * y * jnp.exp(-x)) / 2
            marks = (jnp.arange(16) + jax.random.uniform(pick)) / 16
            return x[jnp.searchsorted(jnp.cumsum(jax.nn.softmax(fit)), marks)], jax.nn.logsumexp(fit)

        return lax.scan(step, jnp.zeros(16), (jax.random.split(jax.random.key(0), 500), data))[1].sum()

    data = normal(500)
    return f, (jnp.array([0.9, 0.3]),)


@into(ARRAYS)
def wave():
    def f(speed):
        def step(state, kick):
            u, before = state
            after = (2 * u - before + 0.2 * speed**2 * five_point(jnp.pad(u, 1))).at[48, 5].add(kick)
            return (after, u), after[::4, -6]

        pulse = jnp.exp(-(((jnp.arange(300) - 30) / 8) ** 2))
        return (lax.scan(step, (jnp.zeros_like(speed),) * 2, pulse)[1] ** 2).sum()

    return f, (1 + 0.05 * normal(96, 96),)


@into(ARRAYS)
def burgers():
    def rate(u):
        ahead, behind = jnp.roll(u, -1) - u, u - jnp.roll(u, 1)
        slope = jnp.where(ahead * behind > 0, jnp.sign(ahead) * jnp.minimum(abs(ahead), abs(behind)), 0)
        left, right = u + slope / 2, jnp.roll(u - slope / 2, -1)
        flux = (left**2 + right**2) / 4 - jnp.maximum(abs(left), abs(right)) * (right - left) / 2
        return jnp.roll(flux, 1) - flux

    f = lambda u: (lax.fori_loop(0, 400, lambda _, u: u + 0.2 * rate(u), u) ** 4).sum()
    return f, (jnp.sin(jnp.linspace(0, 6.28, 1024)) + 0.01 * normal(1024),)


@into(ARRAYS)
def lennard_jones():
    def f(x):
        same = jnp.eye(len(x), dtype=bool)
        sixth = (((x[:, None] - x) ** 2).sum(-1) + same) ** -3
        return jnp.where(same, 0, 2 * (sixth**2 - sixth)).sum()

    return f, (1.15 * np.indices((10, 10, 10)).reshape(3, -1).T + 0.02 * normal(1000, 3),)


@into(ARRAYS)
def kernel_sum():
    f = lambda x, y, w: (jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) * w).sum(1).var()
    return f, (normal(1500, 3), normal(1500, 3, seed=1), normal(1500))


@into(ARRAYS)
def finite_elements():
    nodes = np.arange(64 * 64).reshape(64, 64)
    a, b, c, d = (corner.ravel() for corner in (nodes[:-1, :-1], nodes[1:, :-1], nodes[:-1, 1:], nodes[1:, 1:]))
    triangles = np.concatenate([np.stack([a, b, c], 1), np.stack([b, d, c], 1)])
    rest = jnp.asarray(np.indices((64, 64)).reshape(2, -1).T, float)

    def energy(x, x0):
        strain = (x[1:] - x[0]).T @ jnp.linalg.inv((x0[1:] - x0[0]).T)
        growth = jnp.log(jnp.linalg.det(strain))
        return (strain**2).sum() / 2 - growth + growth**2

    return lambda u: jax.vmap(energy)((rest + u)[triangles], rest[triangles]).sum(), (0.05 * normal(64 * 64, 2),)


@into(ARRAYS)
def many_filters():
    """The Kalman filter for 32 sets of parameters at once."""
    f, args = kalman()
    scales = 1 + 1e-3 * jnp.arange(32)
    return lambda *batch: jax.vmap(f)(*batch).sum(), tuple(jnp.tensordot(scales, a, 0) for a in args)
