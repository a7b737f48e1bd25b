"""Checks the native back end's cost model: where it takes a region, that should be no slower than XLA's code.

Arguments, if any, are parts of the names of the cases to run.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mooncake_jax as mj

from .harness import distance, race, report

SHAPES = [(100,), (10_000,), (1_000_000,), (100_000, 3), (10_000, 12), (512, 512), (4096, 50), (16, 32, 32, 8)]
OF_ONE_ARRAY = {
    "product and sum": lambda x: x * x + x,
    "functions": lambda x: jnp.tanh(x) * jnp.exp(x),
    "softmax": jax.nn.softmax,
    "columns standardised": lambda x: jnp.tanh((x - x.mean(0)) / x.std(0)),
    "transposed": lambda x: (2 * x.T).ravel(),
    "running sum": lambda x: jnp.cumsum(x, -1),
}
FUNCTIONS = "sin atan log1p asinh erf lgamma erf_inv cbrt"


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / len(w) + x), None), xs[0], xs)[0]


def shifted(a):
    return a + 99 * jnp.eye(a.shape[-1], dtype=a.dtype)


def cases():
    """A name, a function and the shapes of its arguments."""
    for (name, f), shape in itertools.product(OF_ONE_ARRAY.items(), SHAPES):
        yield name, f, [shape]
    for name in FUNCTIONS.split():
        yield name, lambda x, name=name: getattr(lax, name)(abs(x) / 9), [(100_000,)]
    for batch, width in [(1, 8), (1, 32), (1, 256), (4, 16), (16, 64), (64, 8), (4, 128)]:
        yield "recurrent", recurrent, [(width, width), (100, batch, width)]
    for batch, n in [(1000, 3), (1000, 8), (500, 12), (50, 32), (1, 16)]:
        yield "products", jnp.matmul, [(batch, n, n)] * 2
        yield "solves", lambda a, b: jnp.linalg.solve(shifted(a), b), [(batch, n, n), (batch, n, 1)]
        yield "cholesky", lambda a: jnp.linalg.cholesky(shifted(a)), [(batch, n, n)]
    for m, k, n in [
        (2048, 256, 1024),
        (32768, 64, 16),
        (16, 1024, 256),
        (100_000, 3, 32),
        (512, 576, 8),
        (128, 256, 70),
    ]:
        yield "product", jnp.matmul, [(m, k), (k, n)]
    for width in (1, 3, 256):
        yield "rows", lambda x: x[np.arange(10_000) ** 2 % 4999] ** 2, [(5000, width)]
    yield "sort", jnp.sort, [(200, 64)]
    yield "stencil", lambda u: u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] - 3 * u[1:-1, 1:-1], [(500, 500)]
    yield "filter", lambda u, k: jax.scipy.signal.convolve2d(u, k, "same"), [(300, 300), (3, 3)]


def speed_up(transform, args):
    """``None`` where the model declines."""
    native, plain = (jax.jit(transform(mj.Config(native=flag))).lower(*args) for flag in (True, False))
    if "@mooncake_" not in native.as_text():
        return None
    native, plain = native.compile(), plain.compile()
    assert distance(native(*args), plain(*args)) < 1e-3
    times = race({"native": lambda: native(*args), "plain": lambda: plain(*args)}, seconds=0.2)
    return times["plain"] / times["native"]


def row_for(name, f, shapes, dtype):
    args = [jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype) for shape in shapes]
    loss, argnums = lambda *args: (f(*args) ** 2).sum(), tuple(range(len(args)))
    return {
        "case": f"{name}, {dtype} {' '.join(map(str, shapes))}",
        "function": speed_up(lambda config: mj.jit(f, config=config), args),
        "gradient": speed_up(lambda config: mj.value_and_grad(loss, argnums, config=config), args),
    }


def main():
    jax.config.update("jax_enable_x64", True)
    chosen = [case for case in cases() if any(part in case[0] for part in sys.argv[1:] or [""])]
    rows = [row_for(*case, dtype) for case in chosen for dtype in ("float32", "float64")]
    report("native_sweep", "Native code's speed over XLA's, where the cost model takes it", rows)
    ratios = np.array([row[column] for row in rows for column in ("function", "gradient") if row[column]])
    print(f"{len(ratios)} of {2 * len(rows)} taken; median {np.median(ratios):.2f}; {(ratios < 0.9).sum()} below 0.9")


if __name__ == "__main__":
    main()
