"""A transposition that XLA's CPU back end carries out where it stands.

Left alone, XLA would swap the operands of the product before it, or have the loops after it read with strides.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from ... import _compat
from .barriers import fusion_barrier, row_major
from .waiting import will_be_partitioned

TRANSPOSED = "mooncake_transposed"

_transposed_p = _compat.Primitive(TRANSPOSED)


def transposed(array: Array) -> Array:
    """``array.mT``, for an array that is not sharded explicitly."""
    return _transposed_p.bind(array)


def _lower_for_cpu(context: Any, array: Any) -> Any:
    module = context.module_context
    # Asking for a layout would gather a partitioned array, and an exported module may not ask for one.
    is_free = not will_be_partitioned(module.axis_context) and not module.lowering_parameters.for_export
    function = (lambda x: row_major(fusion_barrier(x).mT)) if is_free else jnp.matrix_transpose
    local = context.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in])
    return mlir.lower_fun(function, multiple_results=False)(local, array)


def _vmap(arrays: Sequence[Array], axes: Sequence[int]) -> tuple[Array, int]:
    return jnp.moveaxis(arrays[0], axes[0], 0).mT, 0


_transposed_p.def_impl(jnp.matrix_transpose)
_transposed_p.def_abstract_eval(lambda aval: aval.update(shape=(*aval.shape[:-2], aval.shape[-1], aval.shape[-2])))
mlir.register_lowering(_transposed_p, mlir.lower_fun(jnp.matrix_transpose, multiple_results=False))
mlir.register_lowering(_transposed_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_transposed_p] = _vmap
ad.deflinear2(_transposed_p, lambda cotangent, _: [transposed(cotangent)])
