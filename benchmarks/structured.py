"""Sparse derivatives against asdex, Laplacians against folx, and fixed points and high orders against JAX, in float64.

Arguments, if any, name the problems to run. The column of a peer that is not installed stays empty.
"""

import importlib.util
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mooncake_jax as mj

from .harness import distance, race, report, temporary_megabytes, timed
from .science import five_point, into, normal

JACOBIANS, HESSIANS, LAPLACIANS, OTHERS = {}, {}, {}, {}


@into(JACOBIANS)
def bratu(n=200):
    return lambda u: five_point(jnp.pad(u, 1)) + 0.01 * jnp.exp(u), normal(n, n)


@into(JACOBIANS)
def tridiagonal():
    return lambda x: (3 - 2 * x) * x - jnp.pad(x[:-1], (1, 0)) - 2 * jnp.pad(x[1:], (0, 1)) + 1, normal(2000)


@into(JACOBIANS)
def multiple_shooting():
    weights = normal(4, 4)
    step = lambda before, now: (now, now - before - 0.01 * jnp.tanh(before @ weights))
    return lambda states: lax.scan(step, states[0], states[1:])[1], normal(5000, 4)


@into(JACOBIANS)
def bordered():
    return lambda x: jnp.append(jnp.sin(x[:-1]) * x[-1], (x**2).sum()), normal(2000)


@into(HESSIANS)
def rosenbrock():
    return lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), normal(2000)


@into(HESSIANS)
def minimal_surface():
    area = lambda u: jnp.sqrt(1 + jnp.diff(u, axis=0)[:, 1:] ** 2 + jnp.diff(u, axis=1)[1:] ** 2).sum()
    return area, normal(150, 150)


@into(HESSIANS)
def springs(n=5000):
    a = np.arange(2 * n) % n
    b = (a + np.random.default_rng(0).integers(1, 40, 2 * n)) % n
    return lambda x: ((jnp.linalg.norm(x[a] - x[b], axis=-1) - 1) ** 2).sum(), normal(n, 2)


def perceptron(*sizes):
    layers = [(normal(m, n) / m**0.5, 0.1 * normal(n)) for m, n in itertools.pairwise(sizes)]

    def apply(x):
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    return apply


@into(LAPLACIANS)
def dense_network():
    network = perceptron(30, 128, 128, 128, 1)
    return lambda x: network(x)[0], normal(128, 30)


@into(LAPLACIANS)
def small_network():
    network = perceptron(3, 32, 32, 32, 1)
    return lambda x: network(x)[0], normal(2048, 3)


@into(LAPLACIANS)
def wave_function():
    single, pair, orbitals = perceptron(4, 32, 32), perceptron(4, 16, 16), perceptron(80, 64, 10)

    def f(x):
        x = x.reshape(10, 3)
        r, d = jnp.sqrt((x * x).sum(-1, keepdims=True)), x[:, None] - x
        h = jnp.tanh(single(jnp.concatenate([x, r], -1)))
        g = jnp.tanh(pair(jnp.concatenate([d, jnp.sqrt((d * d).sum(-1, keepdims=True) + 1)], -1))).mean(1)
        features = jnp.concatenate([h, g, jnp.broadcast_to(h.mean(0), h.shape)], -1)
        return jnp.linalg.slogdet(orbitals(features) * jnp.exp(-r) + 3 * jnp.eye(10))[1]

    return f, normal(64, 30)


@into(OTHERS)
def sinkhorn():
    """JAX differentiates as many steps as it takes to converge."""
    targets = normal(300, 2, seed=1)

    def cost(x, ad):
        squares = ((x[:, None] - targets) ** 2).sum(-1)
        k = jnp.exp(-2 * squares)
        step, start = lambda u: 1 / (k @ (1 / (u @ k))), jnp.ones(len(x))
        u = mj.fixed_point(step, start, rtol=1e-9) if ad is mj else lax.fori_loop(0, 150, lambda _, u: step(u), start)
        return u @ (k * squares) @ (1 / (u @ k))

    return lambda ad: ad.grad(lambda x: cost(x, ad)), normal(300, 2)


@into(OTHERS)
def hessian_of_pairs():
    def energy(x):
        squares = ((x[:, None] - x) ** 2).sum(-1) + jnp.eye(len(x))
        return jnp.triu(squares**-6 - squares**-3, 1).sum()

    return lambda ad: ad.hessian(energy), 2 * normal(64, 3)


def of_order(order):
    def derivative(ad):
        def loss(w):
            u = lambda x: jnp.tanh(jnp.tanh(x * w[0]) @ w[1]) @ w[2]
            for _ in range(order):
                u = ad.grad(u)
            return (jax.vmap(u)(normal(1024)) ** 2).mean()

        return ad.grad(loss)

    return lambda: (derivative, (normal(32), normal(32, 32) / 6, normal(32, seed=1)))


OTHERS |= {f"order_{order}": of_order(order) for order in range(1, 7)}


def peer(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def raced(name, builders, x, comparable=lambda found: found):
    """``builders`` has, by contestant, what makes its function. One that refuses the problem is left out."""
    compiled, row = {}, {"problem": name}
    for who, build in builders.items():
        try:
            compiled[who], seconds = timed(lambda build=build: jax.jit(build()).lower(x).compile())
        except NotImplementedError:
            continue
        row[f"{who}: preparation (s)"] = seconds
        assert distance(*(comparable(compiled[each](x)) for each in ("ours", who))) < 1e-6, f"{name}: {who} differs"
    times = race({who: lambda call=call: call(x) for who, call in compiled.items()}, seconds=1.5)
    return {"problem": name} | {f"{who} (ms)": seconds * 1e3 for who, seconds in times.items()} | row, compiled


def sparse_row(name):
    (f, x), kind = (JACOBIANS | HESSIANS)[name](), "hessian" if name in HESSIANS else "jacobian"
    builders = {"ours": lambda: getattr(mj, f"sparse_{kind}")(f)}
    if asdex := peer("asdex"):
        builders["asdex"] = lambda: getattr(asdex, kind)(f, x)

    def weighted(matrix):
        indices = np.ravel_multi_index(np.asarray(matrix.indices).T, matrix.shape)
        return np.bincount(indices % 1009, matrix.data, 1009)

    row, _ = raced(name, builders, x, weighted)
    return row | {"passes": sum(mj.explain(builders["ours"](), x).sparsity.passes)}


def laplacian_row(name):
    f, points = LAPLACIANS[name]()
    builders = {
        "ours": lambda: jax.vmap(mj.laplacian(f)),
        "JAX": lambda: jax.vmap(lambda x: jnp.trace(jax.hessian(f)(x))),
    }
    if folx := peer("folx"):
        builders["folx"] = lambda: jax.vmap(lambda x: folx.forward_laplacian(f, 6)(x).laplacian)
    return raced(name, builders, points)[0]


def other_row(name):
    derivative, x = OTHERS[name]()
    row, compiled = raced(name, {"ours": lambda: derivative(mj), "JAX": lambda: derivative(jax)}, x)
    return row | {f"{who}: memory (MB)": temporary_megabytes(each) for who, each in compiled.items()}


def main():
    jax.config.update("jax_enable_x64", True)
    for name, title, table, row_for in [
        ("sparse", "Sparse Jacobians and Hessians", JACOBIANS | HESSIANS, sparse_row),
        ("laplacians", "Laplacians", LAPLACIANS, laplacian_row),
        ("orders", "Fixed points and higher orders", OTHERS, other_row),
    ]:
        if rows := [row_for(each) for each in table if each in (sys.argv[1:] or table)]:
            report(name, title, rows)


if __name__ == "__main__":
    main()
