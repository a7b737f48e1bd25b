"""Kernel ops that change no value, and tell XLA's CPU back end how to compute it. Elsewhere they are not there."""

import jax.numpy as jnp
from jax.interpreters import ad

from ..backends.xla_cpu import barriers
from .kernel import kernel_op, same_axes

# in_order(*arrays): each is computed and in memory before anything uses any of them.
in_order = kernel_op("in_order", lambda *arrays: arrays, same_axes, {"cpu": [barriers.in_order]}, multiple_results=True)
ad.primitive_jvps[in_order] = lambda primals, tangents, **_: (in_order(*primals), tangents)
ad.primitive_transposes[in_order] = lambda cotangents, *_, **__: cotangents

# ready(array): `True`, but known only once the floating-point array has been computed. See `barriers.after`.
ready = kernel_op(
    "ready", lambda _: jnp.array(True), lambda op, arrays, _: (op(*arrays), None), {"cpu": [barriers.ready]}
)

# transposed(array): `array.mT`, for an array that is not sharded explicitly.
transposed = kernel_op("transposed", jnp.matrix_transpose, implementations={"cpu": [barriers.transposed]})
ad.deflinear2(transposed, lambda cotangent, _, **params: [transposed(cotangent, **params)])

# on_cpu(array, hint=...): `hint(array)`, which applies to its derivatives too.
on_cpu = kernel_op("cpu_hint", lambda x, hint: x, same_axes, {"cpu": [lambda target, x, hint: hint(x)]})
ad.deflinear2(on_cpu, lambda cotangent, _, **params: [on_cpu(cotangent, **params)])
