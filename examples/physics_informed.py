"""Train a network to solve Poisson's equation in the unit cube, with a loss on its Laplacian."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import optax
from tqdm import trange

import mooncake_jax as mj

SIZES = 3, 32, 32, 1


def exact(x):
    return jnp.sin(jnp.pi * x).prod()


def solution(layers, x):
    """It is zero on the cube's faces, whatever the weights."""
    h = 2 * x - 1
    for w, b in layers[:-1]:
        h = jnp.tanh(h @ w + b)
    return (h @ layers[-1][0] + layers[-1][1])[0] * (4 * x * (1 - x)).prod()


def loss(layers, points):
    residual = lambda x: mj.laplacian(solution, argnums=1)(layers, x) + 3 * jnp.pi**2 * exact(x)
    return jnp.mean(jax.vmap(residual)(points) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    count, draw = parser.parse_args().steps, jax.nn.initializers.lecun_normal()
    layers = [
        (draw(jax.random.key(n), shape), jnp.zeros(shape[1])) for n, shape in enumerate(itertools.pairwise(SIZES))
    ]
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, count))

    @mj.jit
    def step(layers, moments, number):
        value, gradient = mj.value_and_grad(loss)(layers, jax.random.uniform(jax.random.key(number), (256, 3)))
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(layers, updates), moments, value

    moments = optimiser.init(layers)
    for number in (progress := trange(count, desc="training")):
        layers, moments, value = step(layers, moments, number)
        progress.set_postfix(loss=f"{value:.2e}", refresh=False)
    errors = jax.vmap(lambda x: solution(layers, x) - exact(x))(jax.random.uniform(jax.random.key(count), (1000, 3)))
    print(f"Largest error at new points, where the solution's peak is one: {abs(errors).max():.5f}")


if __name__ == "__main__":
    main()
