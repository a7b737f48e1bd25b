"""Fit the Lotka-Volterra equations to the fur trade's records with Diffrax and L-BFGS, with our gradient and JAX's.

The data is thousands of pelts bought by the Hudson's Bay Company from 1900 to 1920, after C. G. Hewitt, "The
Conservation of the Wild Life of Canada" (1921).
"""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import mooncake_jax as mj

HARE = "30 47.2 70.2 77.4 36.3 20.6 18.1 21.4 22 25.4 27.1 40.3 57 76.6 52.3 19.5 11.2 7.6 14.6 16.2 24.7"
LYNX = "4 6.1 9.8 35.2 59.4 41.7 19 13 8.3 9.1 7.4 8 12.3 19.5 45.7 51.1 29.7 15.8 9.7 10.1 8.6"
PELTS = np.array([HARE.split(), LYNX.split()], float).T
GUESS = np.log([0.6, 0.03, 0.7, 0.03, *PELTS[0]])  # four rates, and the populations in 1900


def growth(_, log_populations, rates):
    (birth, predation, death, feeding), (hare, lynx) = rates, jnp.exp(log_populations)
    return jnp.stack([birth - predation * lynx, feeding * hare - death])


def misfit(unknowns):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(growth),
        diffrax.Tsit5(),
        t0=0,
        t1=len(PELTS) - 1,
        dt0=0.1,
        y0=unknowns[4:],
        args=jnp.exp(unknowns[:4]),
        saveat=diffrax.SaveAt(ts=jnp.arange(len(PELTS), dtype=float)),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
    )
    return jnp.mean((solution.ys - np.log(PELTS)) ** 2)


def main():
    jax.config.update("jax_enable_x64", True)
    for name, engine in (("mooncake_jax", mj), ("jax", jax)):
        began = time.perf_counter()
        gradient = jax.jit(engine.value_and_grad(misfit)).lower(GUESS).compile()
        compiled = time.perf_counter()
        fit = minimize(gradient, GUESS, jac=True, method="L-BFGS-B")
        seconds = time.perf_counter() - compiled
        print(f"Rates by {name}:", *(f"{rate:.4f}" for rate in np.exp(fit.x[:4])))
        print(f"  {fit.nfev} gradients in {seconds * 1e3:.0f} ms, after {compiled - began:.1f} s of compiling")


if __name__ == "__main__":
    main()
