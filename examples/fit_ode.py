"""Fit a predator-prey model through an adaptive solver written as a ``while_loop``, which ``jax.grad`` refuses."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import trange

import mooncake_jax as mj

TRUE_RATES = np.float32([1.1, 0.4, 0.1, 0.4])
TIMES = np.linspace(0, 10, 21, dtype=np.float32)
START = np.float32([5, 2])
TOLERANCE = 1e-5


def growth(rates, y):
    (birth, predation, feeding, death), (prey, predators) = rates, y
    return jnp.stack([prey * (birth - predation * predators), predators * (feeding * prey - death)])


def advance(rates, y, duration):
    """The state ``duration`` later, in as many Bogacki-Shampine steps as the tolerance takes."""

    def attempt(state):
        left, h, y = state
        h = jnp.minimum(h, left)
        k1 = growth(rates, y)
        k2 = growth(rates, y + h / 2 * k1)
        k3 = growth(rates, y + 3 * h / 4 * k2)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * growth(rates, proposal)) / 72
        # The choice of step is no part of the model, so the derivative need not follow it.
        ratio = lax.stop_gradient(jnp.max(jnp.abs(error) / (1 + jnp.abs(y)))) / TOLERANCE
        next_h = h * jnp.clip(0.9 * ratio ** (-1 / 3), 0.2, 5)
        return jnp.where(ratio <= 1, left - h, left), next_h, jnp.where(ratio <= 1, proposal, y)

    return lax.while_loop(lambda state: (state[0] > 0) & (state[1] > 1e-9), attempt, (duration, duration, y))[2]


def solve(rates):
    return lax.scan(lambda y, duration: (advance(rates, y, duration),) * 2, START, np.diff(TIMES))[1]


def loss(log_rates, observed):
    return jnp.mean((jnp.log(solve(jnp.exp(log_rates))) - jnp.log(observed)) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    count = parser.parse_args().steps

    observed = solve(TRUE_RATES) * np.random.default_rng(0).lognormal(0, 0.02, (len(TIMES) - 1, 2)).astype(np.float32)
    log_rates = jnp.log(jnp.array([0.8, 0.3, 0.15, 0.5]))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, count))
    moments = optimiser.init(log_rates)

    @jax.jit
    def step(log_rates, moments):
        value, gradient = mj.value_and_grad(loss)(log_rates, observed)
        updates, moments = optimiser.update(gradient, moments)
        return log_rates + updates, moments, value

    for _ in (progress := trange(count, desc="fitting")):
        log_rates, moments, value = step(log_rates, moments)
        progress.set_postfix(loss=f"{value:.5f}", refresh=False)
    print("True rates:  ", *(f"{rate:.3f}" for rate in TRUE_RATES))
    print("Fitted rates:", *(f"{rate:.3f}" for rate in np.exp(log_rates)))


if __name__ == "__main__":
    main()
