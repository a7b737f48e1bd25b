"""The fused ops of normalisation, softmax and attention, at the least sizes that their patterns accept."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from mooncake_jax.backends.xla_cpu.barriers import fusion_barrier
from mooncake_jax.ops.hints import on_cpu

from . import Record, normal

SEEN = np.arange(1024) < 1000  # with a mask, tiles pay from 2**18 scores


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + 0.1) ** 0.5 * gain + bias


def attention(q, k, v):
    return jax.nn.softmax(jnp.where(SEEN, jnp.einsum("qd,kd->qk", q, k), -np.inf)) @ v


RECORDS = [
    Record("mooncake_cpu_hint", lambda x: on_cpu(x, hint=fusion_barrier), [(normal(3),)], lambda x: x),
    Record("division_by_scalar", lambda x, y: x / y, [(normal(3), normal())], np.divide),
    Record("sum_of_short_rows", lambda x: x.sum((0, 2)), [(normal(256, 8, 2),)], lambda x: x.sum((0, 2))),
    Record("softmax", jax.nn.softmax, [(normal(128, 32),)], lambda x: scipy.special.softmax(x, -1)),
    Record("sum_of_exponentials", jax.nn.log_softmax, [(normal(128, 32),)], lambda x: scipy.special.log_softmax(x, -1)),
    Record(
        "sum_of_squares scale_and_shift", layer_norm, [(normal(128, 32), normal(32), normal(32, seed=1))], layer_norm
    ),
    Record(
        "mooncake_attention mooncake_attention_pullback",
        attention,
        [(normal(256, 2), normal(1024, 2), normal(1024, 3))],
        lambda q, k, v: scipy.special.softmax(np.where(SEEN, np.einsum("qd,kd->qk", q, k), -np.inf), -1) @ v,
    ),
]
