import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Record, complex_normal, normal

WITH_ZEROS = np.array([[2.0, 0.0, 3.0], [0.0, 0.0, -1.5], [0.5, 4.0, 2.0]])


def composed_affine_maps(scales, shifts, start):
    """A reducer of two operands that does not commute, from initial values that are not its identity."""
    return lax.reduce((scales, shifts), (start, start), lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1]), [1])


def composed_in_turn(scales, shifts, start):
    scale = shift = start
    for a, b in zip(scales.T, shifts.T):
        scale, shift = scale * a, a * shift + b
    return scale, shift


def ragged(x, w):
    return lax.ragged_dot(x, w, np.array([2, 0, 2], np.int32))


RECORDS = [
    Record("ragged_dot_general", ragged, [(normal(5, 2), normal(3, 2, 4))], options={"vmap": False}),
    Record("reduce_prod", lambda x: (x.prod(1), x.prod(), x[:0].prod(0)), [(WITH_ZEROS,), (complex_normal(2, 1),)]),
    Record(
        "reduce",
        composed_affine_maps,
        [(normal(2, 7), normal(2, 7, seed=1), normal())],
        composed_in_turn,
        jax_differentiates=False,
    ),
    Record("cumsum", lambda x: (lax.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)[0]), [(normal(2, 3),)]),
    Record("cumprod", lambda x: lax.cumprod(x, 1, reverse=True), [(WITH_ZEROS,)]),
    Record("cummax cummin", lambda x: (lax.cummax(x), lax.cummin(x, reverse=True)), [(normal(3),)]),
    Record("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 1), [(normal(2, 3),)]),
    Record("sort", lambda k, v: lax.sort((k, v**2), 0), [(normal(4, 2), normal(4, 2, seed=1))]),
    Record("top_k", lambda x: lax.top_k(x**2, 2, axis=0)[0], [(normal(4, 2),)]),
    Record("approx_top_k", lambda x: lax.approx_min_k(x**2, 2)[0], [(normal(2, 5),)]),
    Record("fft", lambda x: (jnp.fft.rfft2(x), jnp.fft.rfft(x, axis=1)), [(normal(2, 3, 4),)], label="real"),
    Record(
        "fft",
        lambda z: (jnp.fft.fft2(z), jnp.fft.ifft(z), jnp.fft.irfft2(z), jnp.fft.irfft(z, 5)),
        [(complex_normal(2, 3, 3),)],
        label="complex",
    ),
]
