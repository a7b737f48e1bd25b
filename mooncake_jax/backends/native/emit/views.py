"""A view whose places are a linear function of its own is just other strides into the same memory."""

import dataclasses
from collections.abc import Mapping

from ..arrays.nodes import Flattened, Formula, Node, Read
from ..code.buffers import Buffer
from .memory import Array


def as_buffer(node: Node, arrays: Mapping[Node, Array], read: Read) -> Buffer | None:
    if isinstance(node, Flattened) and node not in arrays:
        return arrays[node.sources[0]].reshaped(node.shape)  # type: ignore[union-attr]
    if node in arrays or node.moved is None:
        return found if isinstance(found := arrays.get(node), Buffer) else None
    source, moved = node.sources[0], node.moved
    if (base := as_buffer(source, arrays, read)) is None:
        return None
    offset = lambda axis: base.offset(source.own(moved(read, tuple(int(a == axis) for a in range(len(node.shape))))))
    strides = tuple(offset(axis) - offset(None) if size > 1 else 0 for axis, size in enumerate(node.shape))
    start = base.start + offset(None) * base.dtype.itemsize
    return dataclasses.replace(base, shape=node.shape, room=node.shape, strides=strides, start=start)


def viewed(node: Node) -> Node:
    """The array that a loop or a branch may be given in place of ``node``, to save storing a mere view."""
    found = node
    while found.moved is not None and len(found.sources) == 1:
        found = found.sources[0]
    is_costly = isinstance(found, Formula) and found.size > 2 * node.size
    return node if node.is_tiny or found.is_tiny or is_costly else found
