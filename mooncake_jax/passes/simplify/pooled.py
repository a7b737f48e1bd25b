"""A sum over the rows of a layer's result, as the layer of the sum: a network that pools its tokens needs only that.

The layer's product, and both of those in its reverse pass, then have one row where they had many.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.traits import SUMS
from .axes import Axes, is_plain, operand_axes, resized

Part = Callable[[Mapping[Atom, Any]], Any]  # from the values of the rewrite's inputs

_MOST_DEPTH = 8
_LEAST_ROWS = 8
_MOVES = ("reshape", "transpose", "neg")


@pattern("reduce_sum", frozen=True)
def sum_before_product(op: Op, graph: Graph) -> Rewrite | None:
    (terms,), aval = op.inputs, op.inputs[0].aval
    # In half precision, the sum of the rows would be rounded more than the product's own sums are.
    if not is_plain(terms) or aval.dtype not in (np.float32, np.float64) or aval.size < tuning.ROWS_LEAST_SIZE:
        return None
    axes = [axis for axis in op.params["axes"] if aval.shape[axis] > 1]
    search = _Search(graph)
    total = search.opened(terms, axes, _MOST_DEPTH) if math.prod(aval.shape[a] for a in axes) >= _LEAST_ROWS else None
    if total is None:
        return None
    inputs = list(dict.fromkeys(search.inputs))
    return Rewrite(inputs, lambda *values: lax.squeeze(total(dict(zip(inputs, values))), op.params["axes"]))


class _Search:
    """A total keeps its axes, with one position along each."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs: list[Atom] = []

    def opened(self, atom: Atom, axes: Sequence[int], depth: int) -> Part | None:
        """The total of ``atom``, if it is linear in a product that serves nothing else."""
        graph, op = self._graph, self._graph.producer(atom, *SUMS, *_MOVES, "mul", "div", "dot_general")
        if op is None or op.body or not depth or len(graph.users(atom)) > 1 or graph.is_output(atom):
            return None
        followed = [operand_axes(op, axis) for axis in axes]
        if None in followed:
            return None
        own: list[Axes] = [list(each) for each in zip(*followed)]  # type: ignore[arg-type]
        varying = [k for k, x in enumerate(op.inputs) if not all(self._is_level(x, axis) for axis in own[k])]
        linear = _linear_operands(op, varying)
        if any(op.inputs[k].aval.dtype != atom.aval.dtype for k in linear) or not linear:
            return None
        whole: Any = {k: own[k] for k in linear if None not in own[k]}
        if op.name == "dot_general":
            inner: dict[int, Part | None] = {}
            is_found = bool(whole) and not op.params["dimension_numbers"][1][0]  # a batch may be that of attention
        else:
            inner = {k: self.opened(op.inputs[k], summed, depth - 1) for k, summed in whole.items()}
            is_found = any(inner.values())
        if not is_found:
            return None
        parts = [
            inner.get(k) or (self._total(x, whole[k]) if k in whole else self._broadcast_total(x, atom, axes))
            if k in linear
            else self._first(x, own[k])
            for k, x in enumerate(op.inputs)
        ]
        return lambda values: resized(op, axes, 1, *(part(values) for part in parts))

    def _is_level(self, atom: Atom, axis: int | None) -> bool:
        op = self._graph.producer(atom, "broadcast_in_dim")
        return axis is None or (op is not None and operand_axes(op, axis) == [None])

    def _total(self, atom: Atom, axes: Sequence[int]) -> Part:
        self.inputs.append(atom)
        return lambda values: jnp.sum(values[atom], axes, keepdims=True)

    def _broadcast_total(self, atom: Atom, like: Atom, axes: Sequence[int]) -> Part:
        self.inputs.append(atom)
        return lambda values: jnp.sum(jnp.broadcast_to(values[atom], like.aval.shape), axes, keepdims=True)

    def _first(self, atom: Atom, axes: Axes) -> Part:
        self.inputs.append(atom)
        limits = [1 if axis in axes else size for axis, size in enumerate(atom.aval.shape)]
        return lambda values: lax.slice(values[atom], [0] * len(limits), limits)


def _linear_operands(op: Op, varying: Sequence[int]) -> Sequence[int]:
    """Those to sum first. The others must be the same in each row."""
    if op.name in ("mul", "div", "dot_general"):
        return varying if len(varying) == 1 and (op.name != "div" or varying[0] == 0) else ()
    return range(len(op.inputs))
