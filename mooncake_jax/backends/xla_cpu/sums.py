"""Sums of elementwise expressions that XLA's CPU back end runs at the speed of memory, with no temporary.

It does so provided that nothing else shares any part of the expression, that the expression holds no
selection, and that the last axis is long enough for vector instructions.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ... import tuning
from .barriers import fusion_barrier

Axes = tuple[int, ...]


def total(x: Array, axes: Axes) -> Array:
    """`x.sum(axes, keepdims=True)`."""
    return sum_of(lambda x: x, (x,), axes)


def sum_of(term: Callable[..., Array], arrays: Sequence[Array | None], axes: Axes) -> Array:
    """`term(*arrays).sum(axes, keepdims=True)` for an elementwise `term`. The first array has the full shape."""
    shape = arrays[0].shape  # type: ignore[union-attr]
    start = short_rows(shape, axes)
    if start is not None:
        arrays = [None if a is None else _merged(a, shape, start) for a in arrays]
    # These copies cannot be merged with the same subexpression elsewhere, which would put it in memory.
    terms = term(*(lax.optimization_barrier(arrays) if len(jax.tree.leaves(arrays)) > 1 else arrays))
    # The barrier keeps the arithmetic after the sum out of its library call, which broadcasts badly.
    if start is None:
        return fusion_barrier(terms.sum(axes, keepdims=True))
    partial = fusion_barrier(terms.sum([axis for axis in axes if axis < start], keepdims=True))
    return partial.reshape(*partial.shape[:start], *shape[start:]).sum(axes, keepdims=True)


def short_rows(shape: Sequence[int], axes: Axes) -> int | None:
    """The first of the last few axes, if a sum should merge them into one long enough for vector instructions.

    That pays when they are a mix of kept and summed axes, as the groups and channels of a group normalisation.
    """
    start = len(shape) - 1
    while start > 0 and math.prod(shape[start:]) < tuning.SUM_LEAST_ROW:
        start -= 1
    mixed = len({axis in axes for axis in range(start, len(shape)) if shape[axis] > 1}) > 1
    shrinkage = math.prod(shape[axis] for axis in axes if axis < start)
    return start if mixed and shrinkage >= tuning.SUM_LEAST_SHRINKAGE else None


def _merged(a: Array, shape: Sequence[int], start: int) -> Array:
    return jnp.broadcast_to(a, (*a.shape[:start], *shape[start:])).reshape(*a.shape[:start], -1)
