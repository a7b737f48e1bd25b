"""The ops that only move elements, in NumPy and for any dtype. Zero stands for whatever fills a gap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode as Mode

from ...ir.program import Op
from ...ir.traits import BARRIERS

Array = Any
Shape = tuple[int, ...]


def compact(x: Array) -> Array:
    """With size 1 along the axes on which it is only broadcast."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)] if 0 in x.strides else x


def spread(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def padded(x: Array, config: Sequence[Sequence[int]], fill: Any = 0) -> Array:
    """``config`` is that of ``lax.pad``."""
    each = list(zip(x.shape, config))
    sizes = [size + max(size - 1, 0) * gap for size, (_, _, gap) in each]
    lows, highs = ([max(widths[side], 0) for widths in config] for side in (0, 1))
    whole = np.full([*map(sum, zip(lows, sizes, highs))], fill, x.dtype)
    whole[tuple(slice(low, low + size, gap + 1) for low, size, (_, _, gap) in zip(lows, sizes, config))] = x
    return whole[tuple(slice(max(-low, 0), n - max(-high, 0)) for n, (low, high, _) in zip(whole.shape, config))]


def _broadcast(op: Op, x: Array) -> Array:
    shape, sizes = op.outputs[0].aval.shape, dict(zip(op.params["broadcast_dimensions"], x.shape))
    return spread(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(op: Op, x: Array) -> Array:
    order = op.params.get("dimensions") if op.name == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(op.outputs[0].aval.shape)


def _slice(op: Op, x: Array) -> Array:
    starts, stops = op.params["start_indices"], op.params["limit_indices"]
    return x[tuple(map(slice, starts, stops, op.params["strides"] or [1] * x.ndim))]


# By op, a function of it and its operands. Several results come as a list.
STATIC: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
    "rev": lambda op, x: np.flip(x, op.params["dimensions"]),
    "tile": lambda op, x: np.tile(x, op.params["reps"]),
    "pad": lambda op, x, fill: padded(x, op.params["padding_config"], fill),
    "concatenate": lambda op, *xs: np.concatenate(xs, op.params["dimension"]),
    "stack": lambda op, *xs: np.stack(xs, op.params["axis"]),
    "unstack": lambda op, x: list(np.moveaxis(x, op.params["axis"], 0)),
    "split": lambda op, x: np.split(x, np.cumsum(op.params["sizes"])[:-1], op.params["axis"]),
}
_UNCHANGED = "copy name stop_gradient pvary device_put sharding_constraint reshard mooncake_cpu_hint"
STATIC |= dict.fromkeys([*_UNCHANGED.split(), *BARRIERS], lambda op, *xs: list(xs))


def moved(op: Op, arrays: Sequence[Array]) -> list[Array]:
    found = STATIC[op.name](op, *arrays)
    return [np.asarray(x) for x in (found if isinstance(found, list) else [found])]


def window(whole: Shape, part: Shape, starts: Sequence[Any]) -> tuple[slice, ...]:
    """Where a dynamic slice lies."""
    moved_in = [min(max(int(start), 0), size - own) for start, size, own in zip(starts, whole, part)]
    return tuple(slice(start, start + own) for start, own in zip(moved_in, part))


def targets(op: Op, indices: Array) -> Array:
    """For each element that a gather reads or a scatter writes, its flat place in the operand, or -1 for none."""
    is_read, whole = op.name == "gather", op.inputs[0].aval.shape
    part = (op.outputs[0] if is_read else op.inputs[2]).aval.shape
    clips = op.params["mode"] != Mode.FILL_OR_DROP if is_read else op.params["mode"] == Mode.CLIP
    window_axes, dropped, indexed, whole_batch, index_batch = op.params["dimension_numbers"]
    batch_axes = [axis for axis in range(len(part)) if axis not in window_axes]
    kept = [axis for axis in range(len(whole)) if axis not in (*dropped, *whole_batch)]
    along = dict(zip(kept, window_axes)) | {axis: batch_axes[other] for axis, other in zip(whole_batch, index_batch)}
    counters, strides = np.indices(part, sparse=True), [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    place, fits = sum(counters[own] * strides[axis] for axis, own in along.items()), np.bool_(math.prod(whole))
    for number, axis in enumerate(indexed):
        start = np.expand_dims(indices[..., number].astype(np.int64), window_axes)
        inside = np.minimum(np.maximum(start, 0), whole[axis] - (part[along[axis]] if axis in along else 1))
        place, fits = place + inside * strides[axis], fits if clips else fits & (inside == start)
    return spread(np.where(fits, place, -1), part)


def taken(x: Array, places: Array) -> Array:
    return np.where(places >= 0, np.take(x, places), x.dtype.type(0)) if x.size else np.zeros(places.shape, x.dtype)
