import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same


@pytest.mark.parametrize("length", [1, 3])
def test_a_loop_whose_arguments_are_all_constants(length):
    f = lambda x, w: lax.scan(lambda state, _: ((state[0] * w, 1.0), None), (x, w), length=length)[0][0]
    assert_same(jax.jit(lambda: mj.grad(f, 1)(1.0, 2.0))(), np.float32(length * 2 ** (length - 1)))


def test_a_gpu_gets_none_of_it():
    def f(x, count):
        def step(i, y):
            return lax.cond(y[i] > 0, lambda: y.at[i].set(jnp.sin(y[i - 1])), lambda: y)

        return lax.fori_loop(1, count, step, x).sum()

    module = jax.export.export(jax.jit(mj.grad(f)), platforms=["cuda"])(jnp.ones(500), 9).mlir_module()
    assert "stablehlo.case" in module
    assert "xla_cpu_small_call" not in module
    assert "inlineable" not in module
