"""Ways to steer how XLA's CPU back end fuses operations. None changes a value.

``lax.optimization_barrier`` cannot do these jobs, as older versions of XLA remove it before they fuse.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata

from ...target import Target

T = TypeVar("T")


def uninlined_call(function: Callable[..., T], *arrays: Array | None) -> T:
    """``function(*arrays)``, compiled as a call that nothing fuses into or out of.

    Its arguments and result are then in memory, and its loops run over the shape of its result. Otherwise a
    reshape after it would set the loops, and a loop over merged axes does not vectorise.
    """
    shapes, result_shapes = _shapes(arrays), []

    # Axes of size 1 stay outside: older versions of XLA copy an array to move one across the call.
    def squeezed(*arrays: Array | None) -> Any:
        results = function(*jax.tree.map(jnp.reshape, arrays, shapes))
        result_shapes.append(_shapes(results))
        return jax.tree.map(jnp.squeeze, results)

    results = set_xla_metadata(jax.jit(squeezed)(*jax.tree.map(jnp.squeeze, arrays)), inlineable="false")
    return jax.tree.map(jnp.reshape, results, result_shapes[0])


def _shapes(arrays: Any) -> Any:
    return jax.tree.map(jnp.shape, arrays)


def fusion_barrier(array: Array) -> Array:
    """The array, behind an operation that ordinary loop fusion crosses but library calls and rewrites do not.

    A large sum is a library call that takes in the arithmetic before it, and so forces every slice and
    broadcast that the arithmetic reads into memory.
    """
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


def row_major(array: Array) -> Array:
    """The array, stored in the order of its axes. XLA may leave a transpose undone, and read it with strides."""
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))


def in_order(target: Target, *arrays: Array) -> Any:
    """The arrays, each computed and in memory before anything uses any of them."""
    if target.xla.keeps_barriers:
        return lax.optimization_barrier(arrays)
    return set_xla_metadata(jax.jit(_barrier)(*arrays), inlineable="false")


def _barrier(*arrays: Array) -> Any:
    return lax.optimization_barrier(arrays)


def ready(target: Target, array: Array) -> Array | None:
    """``True``, known only once ``array`` has been computed. Older XLA drops a barrier before it schedules."""
    if 0 in array.shape or target.partitioned:  # reading one element of a partitioned array would take a collective
        return None
    # Fused into a reader, the element would stop that reader from overwriting the array in place.
    return uninlined_call(_first_is_number_or_not, array)


def _first_is_number_or_not(array: Array) -> Array:
    first = lax.slice(array, [0] * array.ndim, [1] * array.ndim).reshape(())
    return (first == first) | (first != first)


def after(flag: Array, array: Array) -> Array:
    """``array``, once ``flag`` from ``ready`` is known. XLA cannot tell that the two are equal."""
    return jnp.where(flag, array, jnp.zeros_like(array))


def transposed(target: Target, array: Array) -> Array | None:
    """``array.mT``, carried out where it stands.

    Left alone, XLA would swap the operands of the product before it, or have the loops after it read with strides.
    """
    # Asking for a layout would gather a partitioned array, and an exported module may not ask for one.
    return None if target.partitioned or target.exported else row_major(fusion_barrier(array).mT)
