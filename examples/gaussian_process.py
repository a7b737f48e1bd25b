"""Sample the hyperparameters of a Gaussian process with NumPyro's NUTS, on this engine's gradients."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

import mooncake_jax as mj

TRUTH = {"amplitude": 1.5, "length": 0.7, "noise": 0.2}


def covariance(x, amplitude, length, noise):
    return amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * jnp.eye(len(x))


def model(x, y):
    scales = {name: numpyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in TRUTH}
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance(x, **scales)), obs=y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=150)
    parser.add_argument("--samples", type=int, default=400, help="and as many again for warming up")
    options = parser.parse_args()
    numpyro.enable_x64()

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, options.points)
    y = np.linalg.cholesky(covariance(x, **TRUTH)) @ rng.standard_normal(len(x))

    start, potential, constrain, _ = initialize_model(jax.random.key(0), model, model_args=(x, y))
    kernel = NUTS(potential_fn=mj.differentiable(potential))  # NumPyro's own jax.grad now runs this engine's rules
    sampler = MCMC(kernel, num_warmup=options.samples, num_samples=options.samples, postprocess_fn=constrain)
    sampler.run(jax.random.key(1), init_params=start.z)
    for name, samples in sampler.get_samples().items():
        print(f"{name:9} {samples.mean():.3f} +- {samples.std():.3f} (true {TRUTH[name]})")


if __name__ == "__main__":
    main()
