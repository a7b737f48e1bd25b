"""A linear map applied to every vector of a basis: all at once, or a block of them at a time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef

from .. import _compat, tuning
from ..ad.context import Context
from ..ad.cotangents import zero_tangent
from ..ir.stage import stage
from ..ir.traits import ELEMENTWISE, JOINS, REARRANGEMENTS, SELECTS
from ..ir.types import is_differentiable
from ..target import target_of
from . import arguments

Column = Callable[[Any], list[Any]]  # from the index of a basis vector
_FUSED = ELEMENTWISE | REARRANGEMENTS | JOINS | SELECTS


def on_basis(
    linear_map: Callable[[Any], Any],
    tree: PyTreeDef,
    avals: Sequence[_compat.Aval],
    results: Sequence[_compat.Aval],
    axis: int,
    context: Context,
) -> list[Any]:
    """Each leaf of the map's result, stacked along the ``axis`` 0 or -1 over the basis of a ``tree`` of ``avals``."""
    config = context.config
    starts = [0, *itertools.accumulate(math.prod(aval.shape) for aval in avals)]
    count = starts[-1]

    def at(index: Any) -> list[Any]:
        # Made from its index, so that a chunk never needs the whole identity matrix.
        with _compat.x64_if(_compat.needs_x64((), avals)):
            units = [
                (jnp.arange(start, end) == index).astype(aval.dtype).reshape(aval.shape)
                if is_differentiable(aval)
                else zero_tangent(aval)
                for aval, start, end in zip(avals, starts, starts[1:])
            ]
        leaves = jax.tree.leaves(linear_map(tree.unflatten(units)))
        return [leaf if is_differentiable(aval) else None for leaf, aval in zip(leaves, results)]

    if config.chunk_size is not None and config.chunk_size < count:
        chunked = lax.map(at, jnp.arange(count), batch_size=config.chunk_size)
        stacked = jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), chunked)
    elif config.chunk_size is None and _suits_blocks(at, count, context):
        stacked = _in_blocks(at, count, results, axis)
    else:
        stacked = jax.vmap(at, out_axes=axis)(jnp.arange(count))
    return [_no_slopes(count, aval, axis) if x is None else x for x, aval in zip(stacked, results)]


def _suits_blocks(at: Column, count: int, context: Context) -> bool:
    """On one CPU, blocks take less memory and about as long. They overlap, so the map must have no effects."""
    if not isinstance(count, int) or count < 2 * tuning.JACOBIAN_LEAST_BLOCK or not context.native:
        return False
    if not target_of(()).is_cpu or not jax.sharding.get_abstract_mesh().empty:
        return False
    program, _ = stage(at, jax.typeof(jnp.zeros((), int)))
    if program.names <= _FUSED:  # nothing is stored anyway
        return False
    avals = [var.aval for op in program.ops for var in op.outputs]
    return not program.has_effects and all(type(x) is jax.core.ShapedArray and x.sharding.mesh.empty for x in avals)


def _in_blocks(at: Column, count: int, results: Sequence[_compat.Aval], axis: int) -> list[Any]:
    blocks = min(tuning.JACOBIAN_MOST_BLOCKS, count // tuning.JACOBIAN_LEAST_BLOCK)
    size = -(-count // blocks)

    def step(number: Any, stacks: list[Any]) -> list[Any]:
        start = jnp.minimum(number * size, count - size)
        parts = jax.vmap(at, out_axes=axis)(start + jnp.arange(size))
        return jax.tree.map(
            lambda stack, part: lax.dynamic_update_slice_in_dim(stack, part, start, axis), stacks, parts
        )

    with _compat.x64_if(_compat.needs_x64((), results)):
        empty = [jnp.zeros(_stacked(count, x, axis), x.dtype) if is_differentiable(x) else None for x in results]
    return lax.fori_loop(0, blocks, step, empty)


def _stacked(count: int, aval: _compat.Aval, axis: int) -> tuple[int, ...]:
    return (*aval.shape, count) if axis else (count, *aval.shape)


def _no_slopes(count: int, aval: _compat.Aval, axis: int) -> Any:
    """In a Jacobian, unlike a gradient, JAX gives an integer's zeros the integer's own type."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended) or aval.dtype == jax.dtypes.float0:
        return np.zeros(_stacked(count, aval, axis), jax.dtypes.float0)
    return arguments.as_result(jnp.zeros(_stacked(count, aval, axis), aval.dtype), aval)
