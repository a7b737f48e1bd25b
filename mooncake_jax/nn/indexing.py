"""Reading slices by index, and reducing slices into the slots that indices name.

``idx`` is an integer array that indexes ``axis``, or a tuple of them, broadcast together, that index the axes from
``axis`` on. Indices count from 0, and a negative one is out of range. One that is out of range raises
``IndexError``; if it is traced, ``gather`` gives NaN there and ``scatter`` leaves that slice out.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import frule
from ..api.transforms import jvp
from . import _checks

__all__ = ["gather", "scatter"]

Indices: TypeAlias = ArrayLike | tuple[ArrayLike, ...]

_SYMBOLS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
_REDUCTIONS = (*_SYMBOLS.values(), "max", "min", "mean")


def gather(src: ArrayLike, idx: Indices, *, axis: int = 0) -> Array:
    """``src[idx]`` along ``axis``: the indexed axes give way to those of ``idx``. The pullback keeps only ``idx``."""
    src, indices = jnp.asarray(src), _as_tuple(idx)
    where = _checks.describe("gather", src=src, idx=indices[0])
    axis = _checks.axis(where, axis, src.ndim)
    if axis + len(indices) > src.ndim:
        raise ValueError(f"{where}: idx holds {len(indices)} arrays, more than src has axes from axis={axis} on.")
    arrays = _checked(where, indices, src.shape[axis:])
    mode = "fill" if any(_checks.known(index) is None for index in indices) else "promise_in_bounds"
    # Not a primitive of its own: the rule for ``lax.gather`` adds into one buffer, even from inside a loop.
    view = _checks.widened(src).at[(*[slice(None)] * axis, *arrays)]
    return view.get(mode=mode, wrap_negative_indices=False).astype(src.dtype)


def scatter(
    op: str,
    src: ArrayLike,
    idx: Indices,
    dstsize: int | Sequence[int],
    *,
    init: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Reduce the slices of ``src`` that have the same index. ``src`` has the axes of ``idx`` from ``axis`` on.

    ``op`` is ``"add"``, ``"subtract"``, ``"multiply"``, ``"divide"`` (or their symbols), ``"max"``, ``"min"`` or
    ``"mean"``. ``dstsize`` is the size of each indexed axis of the result, or its whole shape. Every slot starts at
    ``init``, which broadcasts to the result and is differentiable; a mean is added to it. The default is the
    reduction's identity: 0, 1, or an infinity. Ties for a maximum or minimum share the gradient equally, ``init``
    among them, and a NaN wins. The derivatives of a product are right at zeros, to any order.
    """
    src, indices = jnp.asarray(src), _as_tuple(idx)
    where = _checks.describe("scatter", src=src, idx=indices[0], init=init)
    op = _checks.choice(where, "op", op, (*_REDUCTIONS, *_SYMBOLS))
    op = _SYMBOLS.get(op, op)
    index_shape = _checks.broadcast_together(where, *map(jnp.shape, map(jnp.asarray, indices)), what="the indices")
    axis = _checks.axis(where, axis, src.ndim + (not index_shape))
    before, after = src.shape[:axis], src.shape[axis + len(index_shape) :]
    if src.shape != (*before, *index_shape, *after):
        raise ValueError(f"{where}: src must have the shape of idx, {index_shape}, from axis={axis} on.")
    sizes = _sizes(where, dstsize, len(indices), before, after)
    slots = _slots(_checked(where, indices, sizes), sizes)

    src = _checks.inexact(src) if op in ("divide", "mean") else src
    src = _checks.real(where, "src", src) if op in ("max", "min") and jnp.iscomplexobj(src) else src
    dtype = src.dtype if init is None else jnp.result_type(src, init)

    def as_rows(array: Array, shape: Sequence[int]) -> Array:
        merged = _checks.widened(array.astype(dtype)).reshape(*before, math.prod(shape), *after)
        return jnp.moveaxis(merged, axis, 0)

    shape, start = (*before, *sizes, *after), None
    if init is not None:
        _checks.broadcasts_to(where, "init", init, shape)
        start = as_rows(jnp.broadcast_to(jnp.asarray(init), shape), sizes)
    reduced = _reduce(op, as_rows(src, index_shape), slots, start, math.prod(sizes))
    return jnp.moveaxis(reduced, 0, axis).reshape(shape).astype(dtype)


def _as_tuple(idx: Any) -> tuple[Any, ...]:
    return idx if isinstance(idx, tuple) and idx else (idx,)


def _checked(where: str, indices: Sequence[Any], sizes: Sequence[int]) -> list[Array]:
    """The indices as signed arrays of one shape, wide enough for any size."""
    arrays = [_checks.integers(where, "idx", index) for index in indices]
    shape = _checks.broadcast_together(where, *(array.shape for array in arrays), what="the indices")
    for known, size in zip(map(_checks.known, indices), sizes):
        if known is not None and known.size and not 0 <= known.min() <= known.max() < size:
            raise IndexError(f"{where}: idx must lie in [0, {size}), but runs from {known.min()} to {known.max()}.")
    signed = [array.astype(int if array.dtype.itemsize == 8 else jnp.int32) for array in arrays]
    return [jnp.broadcast_to(array, shape) for array in signed]


def _sizes(where: str, dstsize: Any, count: int, before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int, ...]:
    if _checks.is_sequence(dstsize) and len(dstsize) == len(before) + count + len(after):
        whole, dstsize = tuple(dstsize), tuple(dstsize)[len(before) :][:count]
        if whole != (*before, *dstsize, *after):
            raise ValueError(f"{where}: dstsize={whole} must match src along the axes that are not indexed.")
    return _checks.per_axis(where, "dstsize", dstsize, count, minimum=0)


def _slots(indices: Sequence[Array], sizes: Sequence[int]) -> Array:
    """One flat index for each slice. It is out of range if any of that slice's own indices is."""
    if len(indices) == 1:
        return indices[0].ravel()
    flat, inside = indices[0] * 0, jnp.array(True)
    for index, size in zip(indices, sizes):
        flat, inside = flat * size + index, inside & (index >= 0) & (index < size)
    return jnp.where(inside, flat, math.prod(sizes)).ravel()


def _reduce(op: str, rows: Array, slots: Array, start: Array | None, size: int) -> Array:
    if op in ("max", "min"):
        return _scatter_extreme(rows, slots, start, op=op, size=size)
    if op in ("multiply", "divide"):
        product, base = _scatter_product(rows, slots, size=size), 1 if start is None else start
        return base * product if op == "multiply" else base / product
    total = _sum(rows, slots, size)
    if op == "mean":
        # With indices of their own, older XLA finds the counts and then the pullback beside the sum, not after it.
        counts = _sum(jnp.ones(slots.shape, jnp.int32), jnp.minimum(slots, size), size)
        total = total / _along(jnp.maximum(counts, 1), total).astype(total.dtype)
    if op == "subtract":
        return (0 if start is None else start) - total
    return total if start is None else start + total


def _sum(rows: Array, slots: Array, size: int) -> Array:
    return _filled(rows, size, 0).at[slots].add(rows, mode="drop", wrap_negative_indices=False)


def _filled(rows: Array, size: int, value: Any) -> Array:
    """``size`` rows of ``value``, sharded as ``rows`` are along their other axes."""
    return lax.broadcast(jnp.full_like(rows.sum(0, dtype=rows.dtype), value), (size,))


def _along(vector: Array, rows: Array) -> Array:
    return lax.expand_dims(vector, range(1, rows.ndim))


@built_in_primitive()
def _scatter_extreme(rows: Array, slots: Array, start: Array | None, *, op: str, size: int) -> Array:
    base = _filled(rows, size, _identity(op, rows.dtype))
    extreme = getattr(base.at[slots], op)(rows, mode="drop", wrap_negative_indices=False)
    return extreme if start is None else (jnp.maximum if op == "max" else jnp.minimum)(start, extreme)


def _identity(op: str, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max
    if jnp.issubdtype(dtype, jnp.floating):
        return -jnp.inf if op == "max" else jnp.inf
    return op == "min"


@frule(_scatter_extreme, rules=BUILT_IN)
def _share_among_ties(primals: Sequence[Any], tangents: Sequence[Any], *, op: str, size: int) -> tuple[Array, Array]:
    """The pullback keeps a byte for each element of ``rows``, and a share for each of the result."""
    (rows, slots, start), (d_rows, _, d_start) = primals, tangents
    y = _scatter_extreme(rows, slots, start, op=op, size=size)
    wins = (rows == y.at[slots].get(mode="clip")) | jnp.isnan(rows) if size else jnp.zeros_like(rows, bool)
    ties, dy = _sum(wins.astype(y.dtype), slots, size), _sum(jnp.where(wins, d_rows, 0), slots, size)
    if start is not None:
        stays = (start == y) | jnp.isnan(start)
        ties, dy = ties + stays, dy + jnp.where(stays, d_start, 0)
    return y, dy * (1 / jnp.maximum(ties, 1))


def _product(rows: Array, slots: Array, size: int) -> Array:
    return _filled(rows, size, 1).at[slots].multiply(rows, mode="drop", wrap_negative_indices=False)


@built_in_primitive()
def _scatter_product(rows: Array, slots: Array, *, size: int) -> Array:
    """JAX cannot differentiate a product over repeated indices. As a primitive, it brings our rule with it."""
    return _product(rows, slots, size)


@frule(_scatter_product, rules=BUILT_IN)
def _product_of_the_others(primals: Sequence[Any], tangents: Sequence[Any], *, size: int) -> tuple[Array, Array]:
    """The rule for ``lax.scatter_mul``, but with the primitive for its value, so that JAX can differentiate again."""
    rows, slots = primals
    _, dy = jvp(lambda rows: _product(rows, slots, size), (rows,), (tangents[0],))
    return _scatter_product(rows, slots, size=size), dy
