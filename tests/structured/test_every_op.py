"""Sparse Jacobians and Laplacians against dense ones, over the records of the rules and over random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import mooncake_jax as mj
from tests.test_random_programs import SHAPE, random_function
from tests.test_records import each_record, of_floats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-8, 1e-9 * (1 + np.abs(expected).max(initial=0)))


@each_record(lambda record: record.options.get("vmap", True))
def test_records(record):
    function, args = of_floats(record, record.samples[0])
    whole, unravel = ravel_pytree([(x.real, x.imag) if np.iscomplexobj(x) else x for x in args])
    moving = np.random.default_rng(0).permutation(whole.size)[:30]

    def f(x):
        parts = unravel(whole.at[moving].set(x))
        return ravel_pytree(function(*(p[0] + 1j * p[1] if isinstance(p, tuple) else p for p in parts)))[0]

    def both_ways(x):
        found = [(mj.sparse_jacobian(f)(x).todense(), mj.jacfwd(f)(x))]
        if record.options.get("order", 2) > 1:
            found.append((mj.laplacian(f)(x), jnp.trace(mj.jacfwd(mj.jacfwd(f))(x), axis1=1, axis2=2)))
        return found

    for found, expected in jax.jit(both_ways)(whole[moving]):
        assert_close(found, expected)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    function, (x, index) = random_function(rng, depth=seed // 4), (rng.standard_normal(24), jnp.int32(2))

    def check(i):
        f = lambda x: function(False, *x.reshape(2, *SHAPE), i).ravel()
        energy = lambda x: jnp.sin(f(x)).sum()
        hessian = mj.hessian(energy)(x)
        return [
            (mj.sparse_jacobian(f)(x).todense(), mj.jacfwd(f)(x)),
            (mj.sparse_hessian(energy)(x).todense(), hessian),
            (mj.hessian_diagonal(energy)(x), jnp.diag(hessian)),
        ]

    for found, expected in jax.jit(check)(index) if seed % 2 else jax.jit(lambda: check(2))():
        assert_close(found, expected)
