import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import linear_call

from . import Record, normal

X, Y = normal(2, 3), normal(2, 3, seed=1)


@jax.custom_batching.custom_vmap
def weighted_sine(w, x):
    return w * jnp.sin(x)


@weighted_sine.def_vmap
def _(size, batched, w, x):
    return jnp.sin(x) * w, True


def scaled_shift(scale, x):
    return linear_call(lambda s, x: s * jnp.flip(x, 1), lambda s, t: jnp.flip(s * t, 1), scale, x)


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,), optimize_remat=True)

RECORDS = [
    Record("custom_vmap_call", weighted_sine, [(X, Y)], lambda w, x: w * np.sin(x), jax_differentiates=False),
    Record("linear_call", scaled_shift, [(X, Y)], jax_differentiates=False, options={"vmap": False}),
    Record("remat_opt", lambda x: square(x) * x, [(X,)], lambda x: x**3, jax_differentiates=False),
    Record("call_hi_primitive", lambda x: jnp.ldexp(x, 3) * jnp.frexp(x)[0], [(X,)]),
]
