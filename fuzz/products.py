"""Gradients of random products, between guard pages, against JAX in float64.

Each has several axes of every kind in any order, formulas for operands, and an epilogue.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj
from mooncake_jax import tuning

from .guarded import WIDTHS, run_guarded

_MOST_MULTIPLY_ADDS = 3e7
_OPERANDS = [
    lambda x: x,
    lambda x: x,
    jnp.tanh,
    lambda x: x[::-1],
    lambda x: x[np.arange(len(x)) * 7 % len(x)],
    lambda x: jnp.broadcast_to(x[..., :1], x.shape),
]
_EPILOGUES = [
    lambda y, z, axis: y * y + y * z,
    lambda y, z, axis: jnp.sin((y * z).mean(axis)),
    lambda y, z, axis: jnp.sin((y + z).mean(axis) + 1),
    lambda y, z, axis: jax.nn.gelu(y + z.mean(axis, keepdims=True)) * z,
    lambda y, z, axis: jax.nn.softmax(y, axis) * z,
    lambda y, z, axis: jnp.tanh(2 * y).T * z.T,
]


def random_product(seed):
    rng = np.random.default_rng(seed)
    pick = lambda items: items[rng.integers(len(items))]
    batch, rows, columns, terms = groups = [pick(each) for each in (["", "b"], ["m", "mi"], ["n", "nj"], ["k", "kl"])]
    sizes = {"b": 3, "all": math.inf}
    while math.prod(sizes.values()) > _MOST_MULTIPLY_ADDS:
        options = lambda group: [1, 5, 9, 16, 17, 66] if len(group) > 1 else [3, 9, 24, 28, 65, 130, 515]
        sizes = {"b": 3} | {axis: pick(options(group)) for group in groups[1:] for axis in group}
    left, right, out = (
        rng.permutation([*batch, *a, *b]) for a, b in [(rows, terms), (terms, columns), (rows, columns)]
    )
    formula, scale = f"{''.join(left)},{''.join(right)}->{''.join(out)}", math.prod(map(sizes.get, terms)) ** -0.5
    first, second, epilogue, axis = pick(_OPERANDS), pick(_OPERANDS), pick(_EPILOGUES), int(rng.integers(len(out)))

    def loss(x, w, z):
        return epilogue(jnp.einsum(formula, first(x), second(w)) * scale, z, axis).sum()

    return loss, [rng.standard_normal([*map(sizes.get, axes)], pick(["f4", "f4", "f8"])) for axes in (left, right, out)]


# For two programs in three, so that small arrays take the paths of large ones.
_AS_IF_LARGE = dict(NATIVE_BOX_TERMS=32, NATIVE_BAND_ROWS=12, NATIVE_CHUNK_WORK=500, ROWS_LEAST_SIZE=32)
_AS_IF_LARGE |= dict(NATIVE_LEAST_FETCHED=64, NATIVE_LEAST_CHAINED=64)


def compare_with_float64(seed):
    loss, args = random_product(seed)
    with jax.enable_x64(), tuning.overridden(**_AS_IF_LARGE if seed % 3 else {}):
        found = run_guarded(mj.grad(loss, (0, 1, 2)), *args, vector_bits=WIDTHS[seed % len(WIDTHS)])
        expected = jax.device_get(jax.jit(jax.grad(loss, (0, 1, 2)))(*(x.astype(float) for x in args)))
    for ours, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - exact) <= 1e-4 * np.linalg.norm(exact) + 1e-6
