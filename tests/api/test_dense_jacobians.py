"""Dense Jacobians and Hessians that are large enough to be computed a block at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj

pytestmark = pytest.mark.usefixtures("x64")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes blocks")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape) / 3


def assert_same(build, *args):
    found, expected = (jax.jit(build(ad))(*args) for ad in (mj, jax))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True), found, expected)


def layer(p, x):
    h = jnp.tanh(x @ p["w"] + p["b"])
    return {"h": h, "total": jnp.sin(h).sum() * p["scale"]}, h.argmax()


def parameters(width):
    return {"w": normal(5, width), "b": normal(width), "scale": 1.5}


@pytest.mark.parametrize("width", [6, 11, 29])
@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_blocks_that_cross_leaves_and_overlap(name, width):
    assert_same(lambda ad: getattr(ad, name)(layer, (0, 1), has_aux=True), parameters(width), normal(7, 5))


def test_an_integer_result():
    assert_same(lambda ad: ad.jacfwd(lambda x: (jnp.cumsum(x**2), jnp.argsort(x) * 0)), normal(37))


def smooth(x):
    return jax.nn.logsumexp(x.reshape(-1, 5) @ normal(5, 9), -1).sum()


def test_under_further_transforms():
    assert_same(lambda ad: jax.vmap(ad.hessian(smooth)), normal(3, 35))
    assert_same(lambda ad: ad.grad(lambda x: (ad.hessian(smooth)(x) ** 2).sum()), normal(35))
    assert_same(lambda ad: jax.grad(lambda x: (ad.hessian(smooth)(x) ** 2).sum()), normal(35))


def test_a_pullback_with_an_effect_runs_once_for_each_row():
    calls = []
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(calls.append, g) or g,))
    found = jax.block_until_ready(jax.jit(mj.jacrev(lambda x: jnp.cumsum(tap(x))))(normal(35)))
    jax.effects_barrier()
    np.testing.assert_array_equal(found, np.tri(35))
    assert len(calls) == 35


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_a_branch_on_a_known_value_under_vmap(name):
    x = np.arange(1.0, 5.0)
    found = jax.vmap(lambda y: getattr(mj, name)(lambda x: jnp.sin(x) * y if x[0] > 0 else x)(x))(x)
    np.testing.assert_allclose(found, x[:, None, None] * np.diag(np.cos(x)))


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_a_value_that_is_not_differentiated_may_leave_by_any_way(name):
    def f(x, y):
        kept = []
        getattr(mj, name)(lambda x: kept.append(y * 2) or jnp.sin(x))(x)
        return kept[0]

    np.testing.assert_array_equal(jax.jit(f)(np.ones(3), np.arange(3.0)), [0, 2, 4])


HESSIANS = {
    "classifier": (smooth, 400),
    "diffusion": (lambda u: (lax.fori_loop(0, 9, lambda _, u: u + jnp.tanh(jnp.roll(u, 1) - u), u) ** 4).sum(), 128),
    "banded": (lambda x: ((x[1:] - x[:-1] ** 2) ** 2).sum(), 500),
}


@on_cpu
@pytest.mark.parametrize("name", HESSIANS)
def test_a_hessian_takes_no_more_memory_than_that_of_jax(name):
    f, size = HESSIANS[name]
    ours, theirs = (jax.jit(ad.hessian(f)).lower(normal(size)).compile().memory_analysis() for ad in (mj, jax))
    assert ours.temp_size_in_bytes <= theirs.temp_size_in_bytes
    assert_same(lambda ad: ad.hessian(f), normal(size))
