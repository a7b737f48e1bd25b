"""Making one computation wait for another on a CPU, where older XLA drops barriers before it schedules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching, mlir

from ... import _compat
from .barriers import uninlined_call

_ready_p = _compat.Primitive("mooncake_ready")


def ready(array: Array) -> Array:
    """``True``, but known only once the floating-point ``array`` has been computed."""
    return _ready_p.bind(lax.stop_gradient(array))


def after(flag: Array, array: Array) -> Array:
    """``array``, once ``flag`` from ``ready`` is known. XLA cannot tell that the two are equal."""
    return jnp.where(flag, array, jnp.zeros_like(array))


def will_be_partitioned(axis_context: Any) -> bool:
    """At lowering, whether XLA will go on to split the computation among devices."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return any(size > 1 and name not in axis_context.manual_axes for name, size in axis_context.mesh.shape.items())
    return getattr(axis_context, "num_devices", 1) > 1


def _first_is_number_or_not(array: Array) -> Array:
    first = lax.slice(array, [0] * array.ndim, [1] * array.ndim).reshape(())
    return (first == first) | (first != first)


def _lower(context: Any, array: Any) -> Any:
    # Reading one element of a partitioned array would take a collective.
    if 0 in context.avals_in[0].shape or will_be_partitioned(context.module_context.axis_context):
        return mlir.lower_fun(lambda _: jnp.array(True), multiple_results=False)(context, array)
    # Fused into a reader, the element would stop that reader from overwriting the array in place.
    return mlir.lower_fun(lambda x: uninlined_call(_first_is_number_or_not, x), multiple_results=False)(context, array)


def _vmap(arrays: Sequence[Array], _: Any) -> tuple[Array, None]:
    return _ready_p.bind(*arrays), None


_ready_p.def_impl(lambda _: jnp.array(True))
_ready_p.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_ready_p, _lower)
batching.primitive_batchers[_ready_p] = _vmap
