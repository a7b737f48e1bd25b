import jax
import jax.numpy as jnp

import mooncake_jax as mj
from mooncake_jax.ops.hints import transposed

from . import Record, normal


@mj.primitive
def damped(x, rate, *, power=2):
    return jnp.exp(-rate * x) * x**power


def slope_by_jax(x, direction):
    return jax.jvp(mj.differentiable(lambda x: jnp.sin(x) * x), (x,), (direction,))[1]


RECORDS = [
    Record("mooncake_transposed", transposed, [(normal(2, 3),)], lambda x: x.T),
    Record("mooncake_call", damped, [(normal(3), normal(3, seed=1))]),
    Record("mooncake_linear", slope_by_jax, [(normal(3), normal(3, seed=1))]),
]
