"""Matrix products, biases and activations. Their rules are those of the ``lax`` operations that they are."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _checks

__all__ = ["batched_adjoint", "batched_mul", "batched_transpose", "batched_vec", "bias_act", "dense_bias_act"]

Activation = Callable[[Array], Array] | None


def batched_mul(a: ArrayLike, b: ArrayLike) -> Array:
    """The products of matrices ``(*batch, m, k)`` and ``(*batch, k, n)``. A batch of 1, or none, broadcasts."""
    where = _checks.describe("batched_mul", a=a, b=b)
    return _product(where, _matrices(where, "a", a), _matrices(where, "b", b))


def batched_vec(a: ArrayLike, b: ArrayLike) -> Array:
    """The products of matrices ``(*batch, m, k)`` and vectors ``(*batch, k)``. A batch of 1, or none, broadcasts."""
    where = _checks.describe("batched_vec", a=a, b=b)
    if jnp.ndim(b) < 1:
        raise ValueError(f"{where}: b must be a vector or a batch of vectors.")
    return _product(where, _matrices(where, "a", a), jnp.asarray(b)[..., None]).squeeze(-1)


def batched_transpose(a: ArrayLike) -> Array:
    """Each matrix of ``(*batch, m, n)``, transposed."""
    return _matrices(_checks.describe("batched_transpose", a=a), "a", a).mT


def batched_adjoint(a: ArrayLike) -> Array:
    """Each matrix of ``(*batch, m, n)``, transposed and conjugated."""
    return _matrices(_checks.describe("batched_adjoint", a=a), "a", a).mT.conj()


def bias_act(activation: Activation, x: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """``activation(x + bias)``, where either may be ``None``. ``bias`` must broadcast to the shape of ``x``."""
    return _bias_act(_checks.describe("bias_act", x=x, bias=bias), activation, x, bias)


def dense_bias_act(activation: Activation, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """``activation(x @ w + bias)`` for ``x`` of shape ``(*batch, in)`` and ``w`` of shape ``(in, out)``."""
    where = _checks.describe("dense_bias_act", x=x, w=w, bias=bias)
    x, w = jnp.asarray(x), jnp.asarray(w)
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"{where}: x must be (*batch, in) and w must be (in, out).")
    return _bias_act(where, activation, x @ w, bias)


def _matrices(where: str, name: str, value: ArrayLike) -> Array:
    if jnp.ndim(value) < 2:
        raise ValueError(f"{where}: {name} must be a matrix or a batch of matrices.")
    return jnp.asarray(value)


def _product(where: str, a: Array, b: Array) -> Array:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{where}: a has {a.shape[-1]} columns, but b has {b.shape[-2]} rows.")
    _checks.broadcast_together(where, a.shape[:-2], b.shape[:-2], what="the batches")
    return a @ b


def _bias_act(where: str, activation: Activation, x: ArrayLike, bias: ArrayLike | None) -> Array:
    if activation is not None and not callable(activation):
        raise TypeError(f"{where}: activation must be a function or None, but got {type(activation).__name__}.")
    x = jnp.asarray(x)
    if bias is not None:
        _checks.broadcasts_to(where, "bias", bias, x.shape)
        # The bias's gradient is a long sum, which this makes in float32.
        x = (_checks.widened(x) + _checks.widened(jnp.asarray(bias))).astype(jnp.result_type(x, bias))
    return x if activation is None else activation(x)
