"""Judging one program: against float64, our error may be only a small multiple of JAX's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj

from .programs import Parameters

MULTIPLE = 10
# An error this small passes in any case. Winograd's convolution sets that of float32.
FLOORS = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}
# A value that lands within rounding of a kink or a tie can fail one draw of the data. A fault fails most of them.
DRAWS = 3


def distance(got, want):
    """The relative error of the worst leaf. One whose true value is about 0 is judged against the largest."""
    pairs = [[np.asarray(x, np.float64) for x in pair] for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True)]
    with np.errstate(invalid="ignore"):
        floor = 1e-3 * max(np.linalg.norm(b) for _, b in pairs) + 1e-300
        errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) + floor) for a, b in pairs]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def derivative(program, engine, dtype):
    def loss(arrays):
        return program.loss(Parameters(arrays, dtype, for_jax=engine is jax))

    def pulled_back(arrays):
        value, pullback = engine.vjp(loss, arrays)
        return value, pullback(jnp.ones_like(value))

    def pushed_forward(arrays):
        tangents = [jnp.cos(jnp.arange(x.size) % 7).reshape(x.shape).astype(program.draft.dtype) for x in arrays]
        tangents = [t.astype(x.dtype) for t, x in zip(tangents, arrays)]
        return engine.jvp(loss, (arrays,), (tangents,))

    def for_two_inputs(arrays):
        inputs = jnp.stack([arrays[0], arrays[0][::-1] / 2])
        return jax.vmap(lambda x: engine.value_and_grad(loss)([x, *arrays[1:]]))(inputs)

    transforms = {"vjp": pulled_back, "jvp": pushed_forward, "vmap of grad": for_two_inputs}
    return jax.jit(transforms.get(program.transform, engine.value_and_grad(loss)))


@dataclasses.dataclass(frozen=True)
class Verdict:
    errors: list  # ours and JAX's, for each draw on which JAX is near enough to the truth to be compared with
    failures: int

    @property
    def is_wrong(self):
        return self.failures > DRAWS // 2

    def __str__(self):
        return ", ".join(f"{ours:.0e} (jax {theirs:.0e})" for ours, theirs in self.errors) or "JAX has no answer"


def in_float64(function, arrays):
    with jax.enable_x64():
        return jax.device_get(function([x.astype("float64") for x in arrays]))


def judge(program, seed):
    """Raises whatever our derivative does, provided that JAX's runs."""
    dtype, rng = program.draft.dtype, np.random.default_rng(seed)
    ours, theirs, exact = (derivative(program, *pair) for pair in ((mj, dtype), (jax, dtype), (jax, "float64")))
    errors, failures = [], 0
    for draw in range(DRAWS):
        arrays = program.arrays(rng)
        try:
            truth = in_float64(exact, arrays)
            their_error = distance(theirs(arrays), truth)
        except (ValueError, TypeError, IndexError, ZeroDivisionError):
            if arrays[0].size:
                raise
            break  # some of JAX's ops refuse an empty axis
        our_error = distance(ours(arrays), truth)
        if our_error > max(FLOORS[dtype], MULTIPLE * their_error):
            # XLA may contract `y - y[0]` to a rounding error, in float64 as well. Op by op it cannot, but that is slow.
            with jax.disable_jit():
                truth = in_float64(exact, arrays)
            our_error, their_error = distance(ours(arrays), truth), distance(theirs(arrays), truth)
        if their_error < 1:
            errors.append((our_error, their_error))
            failures += our_error > max(FLOORS[dtype], MULTIPLE * their_error)
        if draw + 1 - failures > DRAWS // 2:
            break
    return Verdict(errors, failures)
