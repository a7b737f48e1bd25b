"""What depends on what, as a graph. An element of a value is a *node*, and stands for the inputs that reach it.

An op that moves elements only moves their nodes, and one that mixes them makes new nodes. So the graph is about as
large as the program's arithmetic, even where the sets that it stands for would be far larger.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _compat, tuning
from ...errors import SparsityError
from ...ir.program import Op
from .moves import Array, Shape, compact, spread

NOTHING = np.zeros((), np.int32)  # the node of an element that depends on no input

Mark = tuple[int, int, int, int]


def too_dense(op: Op | None, what: str) -> SparsityError:
    line = op and _compat.user_line(op.source)
    cause = f" It becomes dense at {op.name}{f' at {line}' if line else ''}." if op else ""
    return SparsityError(
        f"{what}, and the limit is {tuning.SPARSE_MOST_ENTRIES:,}.{cause} If the matrix is sparser than the program "
        "shows, pass its pattern as sparsity=. Otherwise use products with it, by mj.jvp or mj.vjp."
    )


class Graph:
    def __init__(self) -> None:
        self.op: Op | None = None  # that is being followed
        self.count, self.edge_count = 1, 0
        self._edges: list[tuple[Array, Array]] = []
        self._origins: list[tuple[int, Op | None]] = [(0, None)]  # the first node of each op

    def fresh(self, shape: Shape) -> Array:
        self._require_room(size := math.prod(shape))
        self._origins.append((self.count, self.op))
        self.count += size
        return np.arange(self.count - size, self.count, dtype=np.int32).reshape(shape)

    def link(self, sources: Array, targets: Array) -> None:
        """Let each target depend on its source, the two broadcast together."""
        sources, targets = compact(sources), compact(targets)
        shape = sources.shape if sources.shape == targets.shape else np.broadcast_shapes(sources.shape, targets.shape)
        self._require_room(math.prod(shape))
        sources, targets = spread(sources, shape), spread(targets, shape)
        is_real = (sources != 0) & (targets != 0) & (sources != targets)
        self._edges.append((sources[is_real], targets[is_real]))
        self.edge_count += len(self._edges[-1][0])

    def union(self, arrays: Sequence[Array], shape: Shape) -> Array:
        """Element by element."""
        parts = [*map(compact, arrays)]
        found = np.asarray(functools.reduce(np.maximum, parts)) if parts else NOTHING
        if len(parts) > 1:
            is_mixed = functools.reduce(np.logical_or, ((x != found) & (x != 0) for x in parts))
            found = self._merged(parts, found, is_mixed)
        return spread(found, shape)

    def reduced(self, nodes: Array, axes: Sequence[int]) -> Array:
        """The union along these axes, which keep size 1."""
        part, axes = compact(nodes), tuple(axes)
        found = np.asarray(part.max(axes, initial=0, keepdims=True))
        found = self._merged([part], found, ((part != found) & (part != 0)).any(axes, keepdims=True))
        return spread(found, tuple(1 if axis in axes else size for axis, size in enumerate(nodes.shape)))

    def _merged(self, parts: Sequence[Array], found: Array, is_mixed: Array) -> Array:
        if not (count := int(np.count_nonzero(is_mixed))):
            return found
        new = np.zeros(found.shape, np.int32)
        new[is_mixed] = self.fresh((count,))
        for part in parts:
            self.link(part, new)
        return np.where(is_mixed, new, found)

    def running(self, nodes: Array, axis: int, is_reversed: bool) -> Array:
        """The union of each element and those before it."""
        self.link(nodes, found := self.fresh(nodes.shape))
        line = np.moveaxis(found, axis, 0)[:: -1 if is_reversed else 1]
        self.link(line[:-1], line[1:])
        return found

    def edges(self, since: Mark = (0, 0, 0, 0)) -> tuple[Array, Array]:
        empty = np.zeros(0, np.int32)
        sources, targets = map(np.concatenate, zip((empty, empty), *self._edges[since[2] :]))
        return sources, targets

    def origin(self, node: Any) -> Op | None:
        return self._origins[bisect.bisect_right(self._origins, node, key=lambda origin: origin[0]) - 1][1]

    def mark(self) -> Mark:
        return self.count, self.edge_count, len(self._edges), len(self._origins)

    def go_back(self, mark: Mark) -> None:
        self.count, self.edge_count = mark[:2]
        del self._edges[mark[2] :], self._origins[mark[3] :]

    def _require_room(self, more: int) -> None:
        if (total := max(self.count, self.edge_count) + more) > tuning.SPARSE_MOST_ENTRIES:
            raise too_dense(self.op, f"To find this pattern would take at least {total:,} links between elements")
