"""Following one axis of a result back to an op's operands, and doing the op for fewer positions along it."""

import math
from collections.abc import Collection
from typing import Any

from ...ir.products import sides
from ...ir.program import Atom, Op, Var
from ...ir.traits import ELEMENTWISE

Axes = list[int | None]


def operand_axes(op: Op, axis: int) -> Axes | None:
    """For each operand, the axis that runs with this one of the result. ``None`` if the op mixes positions along it."""
    name, params, shape = op.name, op.params, op.outputs[0].aval.shape
    before = op.inputs[0].aval.shape if op.inputs else ()
    if name in ELEMENTWISE:
        return [axis if atom.aval.shape and atom.aval.shape[axis] == shape[axis] else None for atom in op.inputs]
    if name == "broadcast_in_dim":
        each = enumerate(params["broadcast_dimensions"])
        return [next((own for own, new in each if new == axis and before[own] == shape[axis]), None)]
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "squeeze"):
        gone = params["dimensions" if name == "squeeze" else "axes"]
        return [[own for own in range(len(before)) if own not in gone][axis]]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name == "reshape" and params["dimensions"] is None:
        is_same = lambda own: before[own] == shape[axis] and math.prod(before[:own]) == math.prod(shape[:axis])
        own = next(filter(is_same, range(len(before))), None)
        return None if own is None else [own]
    if name == "iota":
        return None if params["dimension"] == axis else []
    return {"dot_general": _product_axes, "gather": _gather_axes}.get(name, lambda *_: None)(op, axis)


def _product_axes(op: Op, axis: int) -> Axes:
    left, right = sides(op.params["dimension_numbers"], [atom.aval.ndim for atom in op.inputs])
    free = *((own, None) for own in left.free), *((None, own) for own in right.free)
    return list([*zip(left.batch, right.batch), *free][axis])


def _gather_axes(op: Op, axis: int) -> Axes | None:
    numbers = op.params["dimension_numbers"]
    if axis in numbers.offset_dims:
        return None
    own = axis - sum(other < axis for other in numbers.offset_dims)
    return [dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims)).get(own), own]


def resized(op: Op, axes: Collection[int], size: int, *operands: Any) -> Any:
    name = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}.get(op.name)
    shape = tuple(size if axis in axes else old for axis, old in enumerate(op.outputs[0].aval.shape))
    changed = op.alone(**({name: shape} if name else {})).ops[0]
    return changed.run(*operands)[0]


def is_plain(atom: Atom) -> bool:
    return isinstance(atom, Var) and atom.aval.sharding.mesh.empty and all(isinstance(n, int) for n in atom.aval.shape)
