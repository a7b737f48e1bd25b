"""Following an axis through the ops that rearrange an array, to tell a batch axis from a row or a column.

Each axis has a label, or ``None``. An axis of size 1 has none, nor has one that an op makes, cuts or reverses.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .program import Atom, Op, Program
from .read import CALLS, callee, program_of
from .structure import jax_function
from .traits import ELEMENTWISE, VIEWS

Labels = tuple[Hashable, ...]

REARRANGING = VIEWS | {"slice", "rev", "pad"}


def labelled(atom: Atom, labels: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(None if size == 1 else label for size, label in zip(atom.aval.shape, labels))


def before_view(op: Op, labels: Sequence[Any]) -> tuple[Any, ...] | None:
    """The labels of the operand of one of the ``VIEWS`` or a copy, from those of all the result's long axes.

    ``None`` for a reshape that does more than add and remove axes of size 1.
    """
    x = op.inputs[0]
    if len(op.inputs) > 1 or (op.name == "reshape" and op.params["dimensions"] is not None):
        return None
    if op.name == "broadcast_in_dim":
        return labelled(x, [labels[axis] for axis in op.params["broadcast_dimensions"]])
    if op.name == "transpose":
        return labelled(x, [labels[axis] for axis in np.argsort(op.params["permutation"])])
    if [size for size in x.aval.shape if size != 1] != [size for size in op.outputs[0].aval.shape if size != 1]:
        return None
    kept = (label for label in labels if label is not None)
    return tuple(None if size == 1 else next(kept) for size in x.aval.shape)


def body_of(op: Op) -> Program | None:
    """The program of a call, or of one of JAX's own functions with a custom rule."""
    if op.name in CALLS:
        return program_of(callee(op.name, op.params))
    return program_of(op.params["call_jaxpr"]) if jax_function(op) else None


def is_elementwise(op: Op) -> bool:
    body = body_of(op)
    if body is None:
        return op.name in ELEMENTWISE
    spreads_scalar = [inner.name == "broadcast_in_dim" and not inner.inputs[0].aval.shape for inner in body.ops]
    return len(op.outputs) == 1 and all(spreads or is_elementwise(o) for o, spreads in zip(body.ops, spreads_scalar))


def sources(op: Op, position: int) -> Sequence[int | None] | None:
    """For each axis of the result, the axis of one operand that it carries over whole. ``None`` for other ops."""
    before, after = op.inputs[position].aval.shape, op.outputs[0].aval.shape
    found: Sequence[int | None]
    if op.name == "transpose":
        found = op.params["permutation"]
    elif op.name == "broadcast_in_dim":
        places = {place: axis for axis, place in enumerate(op.params["broadcast_dimensions"])}
        found = [places.get(place) for place in range(len(after))]
    elif op.name in ("squeeze", "reshape"):
        long = [axis for axis, size in enumerate(before) if size != 1]
        is_reordered = op.name == "reshape" and op.params["dimensions"] is not None
        if is_reordered or [before[axis] for axis in long] != [size for size in after if size != 1]:
            return None
        found = [None if size == 1 else long.pop(0) for size in after]
    elif op.name == "rev":
        found = [None if axis in op.params["dimensions"] else axis for axis in range(len(after))]
    elif op.name == "pad":
        if any(any(edges) for edges in op.params["padding_config"]):
            return None
        found = range(len(after))
    elif op.name == "dot_general":
        contracted, batch = (pair[position] for pair in op.params["dimension_numbers"])
        free = [axis for axis in range(len(before)) if axis not in (*contracted, *batch)]
        others = [None] * (len(after) - len(batch) - len(free))
        found = [*batch, *others, *free] if position else [*batch, *free, *others]
    elif op.name == "slice" or is_elementwise(op):
        found = range(len(after)) if before else [None] * len(after)
    else:
        return None
    return [axis if axis is not None and before[axis] == size != 1 else None for axis, size in zip(found, after)]


def forwards(op: Op, position: int, labels: Labels) -> Labels | None:
    """The labels of the result, from those of one operand."""
    found = sources(op, position)
    return None if found is None else tuple(None if axis is None else labels[axis] for axis in found)


def backwards(op: Op, position: int, labels: Labels) -> Labels | None:
    """The labels of one operand, from those of the result."""
    found = sources(op, position)
    if found is None:
        return None
    carried = dict(zip(found, labels))
    return tuple(carried.get(axis) for axis in range(op.inputs[position].aval.ndim))
