"""Solve Bratu's equation by Newton's method, with a sparse Jacobian, and draw the pattern and the result."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.sparse import csc_array
from scipy.sparse.linalg import spsolve

import mooncake_jax as mj


def residual(u):
    """The Laplacian of ``u`` plus ``6 * exp(u)``, on the unit square, with zero on its edge."""
    v = jnp.pad(u, 1)
    return (v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u) * (len(u) + 1) ** 2 + 6 * jnp.exp(u)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="of a side of the grid")
    parser.add_argument("--picture", default="bratu.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    u = np.zeros((options.size, options.size))
    print("Jacobian:", mj.explain(residual, u, sparse=True).sparsity)
    linearised = mj.prepare_jacobian_cache(residual, u, sparse=True)
    for step in range(20):
        value, jacobian = linearised(u)
        print(f"Step {step}: the largest residual is {abs(value).max():.1e}")
        if abs(value).max() < 1e-8:
            break
        matrix = csc_array((jacobian.data, tuple(np.asarray(jacobian.indices).T)), jacobian.shape)
        u = u - spsolve(matrix, np.ravel(value)).reshape(u.shape)
    print(f"Peak: {u.max():.4f}")

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.spy(mj.jacobian_sparsity(residual, np.zeros((8, 8))), markersize=2)
    left.set_title("The Jacobian's pattern, for an 8 by 8 grid")
    figure.colorbar(right.imshow(u, extent=(0, 1, 0, 1)))
    right.set_title("The solution")
    figure.savefig(options.picture, dpi=80)
    print("Drawn in", options.picture)


if __name__ == "__main__":
    main()
