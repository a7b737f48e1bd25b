"""Ops that treat each position along an axis apart from the others, and so can be done for a few positions only.

A classifier reads the first token alone, so the last layer's work on the others is wasted. And a language model's
logits need never exist all at once.
"""

import functools
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import _compat, tuning
from ...ir.graph import Graph
from ...ir.products import sides
from ...ir.program import Atom, Op, dependents
from ...ir.read import program_of
from ...ir.rewriter import Match, Rewrite, pattern
from ...ir.types import nbytes
from .axes import Axes, is_plain, operand_axes, resized


class _Rows:
    """The ops that serve only ``reader``, by computing ``result`` row by row. ``is_opened`` may stop at any."""

    def __init__(self, graph: Graph, reader: Op, result: Atom, axis: int, is_opened: Callable[[Op], bool]) -> None:
        self._result, self._axis = result, axis
        self._ops: dict[Op, tuple[int, Axes]] = {}  # latest first
        wanted: dict[Atom, set[int | None]] = {result: {axis}}
        pending = [(0, result)]
        while pending:  # from the latest back, so that all the users of a value come before it
            _, atom = heapq.heappop(pending)
            op, (first, *others) = graph.producer(atom), wanted[atom]
            if op is None or first is None or others or op.body or op.has_effects or len(op.outputs) != 1:
                continue
            is_private = not graph.is_output(atom) and all(x is reader or x in self._ops for x in graph.users(atom))
            if is_private and is_opened(op) and (axes := operand_axes(op, first)) is not None:
                self._ops[op] = first, axes
                for operand, own in zip(op.inputs, axes):
                    if operand not in wanted and graph.producer(operand) is not None:
                        heapq.heappush(pending, (-graph.number(operand), operand))
                    wanted.setdefault(operand, set()).add(own)
        made = {op.outputs[0] for op in self._ops}
        self.leaves = [
            (atom, own) for atom, axes in wanted.items() if atom not in made for own in sorted(axes, key=str)
        ]
        self.products = [op for op in self._ops if op.name == "dot_general"]

    def of_part(self, size: int, *parts: Any) -> Any:
        """The result for ``size`` positions, from the leaves at those."""
        values = dict(zip(self.leaves, parts))
        for op, (axis, axes) in reversed(self._ops.items()):
            values[op.outputs[0], axis] = resized(op, [axis], size, *map(values.__getitem__, zip(op.inputs, axes)))
        return values[self._result, self._axis]


@pattern("slice", frozen=True)
def rows_that_are_read(op: Op, graph: Graph) -> Rewrite | None:
    """A slice of a product, and of what follows it row by row, as the same of slices."""
    (whole,), starts, shape = op.inputs, op.params["start_indices"], op.outputs[0].aval.shape
    if not is_plain(whole) or whole.aval.size < tuning.ROWS_LEAST_SIZE or set(op.params["strides"] or ()) - {1}:
        return None
    cut = [axis for axis, size in enumerate(shape) if size < whole.aval.shape[axis]]
    if len(cut) != 1 or 0 in shape:
        return None
    (axis,), size = cut, shape[cut[0]]
    # Where little is cut off, it gains only by moving the slice to the small operand of the first product.
    is_most = 2 * size > whole.aval.shape[axis]
    is_opened = lambda op: not is_most or 8 * op.outputs[0].aval.size > whole.aval.size
    rows = _Rows(graph, op, whole, axis, is_opened)
    sliced = sum(atom.aval.size for atom, own in rows.leaves if own is not None)
    if not rows.products or (is_most and 8 * sliced > whole.aval.size):
        return None

    def narrowed(*values: Any) -> Any:
        part = lambda x, own: x if own is None else lax.slice_in_dim(x, starts[axis], starts[axis] + size, axis=own)
        return rows.of_part(size, *map(part, values, (own for _, own in rows.leaves)))

    return Rewrite([atom for atom, _ in rows.leaves], narrowed, f"computes {size} of {whole.aval.shape[axis]} rows")


@pattern("custom_jvp_call", cpu=True, jit=True, frozen=True)
def logsumexp_of_logits(op: Op, graph: Graph) -> Rewrite | None:
    """In the newer JAX it is a call, whose rule only restates its body."""
    body = op.params["call_jaxpr"]
    is_known = _compat.defined_in_jax(_compat.open_jaxpr(body).debug_info) == "ops/special.py:_logsumexp_impl"
    is_huge = is_known and any(op.outputs[0] in after for _, after in _huge_products(graph))
    return Rewrite(op.inputs, program_of(body).run) if is_huge else None


@pattern("slice", cpu=True, jit=True, frozen=True)
def shifted_logits(op: Op, graph: Graph) -> Match:
    """So that ``logits_in_blocks`` finds no slice in its way."""
    is_huge = any(op.inputs[0] in after for _, after in _huge_products(graph))
    return rows_that_are_read.match(op, graph) if is_huge else None


@pattern("reduce_sum", cpu=True, jit=True, frozen=True)
def logits_in_blocks(op: Op, graph: Graph) -> Rewrite | None:
    """The sum of a vocabulary head's losses, a block of rows at a time. The reverse pass computes each block again."""
    (terms,), summed = op.inputs, op.params["axes"]
    # In half precision, the blocks' sums would each be rounded.
    for product, after in _huge_products(graph) if is_plain(terms) and terms.aval.dtype.itemsize >= 4 else ():
        logits, shape = product.outputs[0].aval, terms.aval.shape
        if terms not in after or 64 * op.outputs[0].aval.size > logits.size:
            continue
        is_large = functools.partial(_is_like, logits)
        for axis in sorted(summed, key=lambda axis: -shape[axis]):
            rows = _Rows(graph, op, terms, axis, functools.partial(_is_about_logits, after, is_large))
            count = min(shape[axis], -(-nbytes(logits) // tuning.LOGITS_BLOCK_BYTES))
            is_whole = any(own is not None and is_large(x) for x, own in rows.leaves)
            if product in rows.products and count >= 4 and not is_whole:
                function = functools.partial(_in_blocks, op, rows, axis, count)
                return Rewrite([atom for atom, _ in rows.leaves], function, f"in {count} blocks")
    return None


def _is_like(logits: Any, atom: Atom) -> bool:
    return 8 * atom.aval.size > logits.size


def _is_about_logits(after: set[Atom], is_large: Callable[[Atom], bool], op: Op) -> bool:
    return op.outputs[0] in after or is_large(op.outputs[0])


def _huge_products(graph: Graph) -> Sequence[tuple[Op, set[Atom]]]:
    """Each with what is computed from it. Scores of attention and hidden layers are not logits, however large."""
    program, key = graph.program, ("huge products", tuning.LOGITS_LEAST_BYTES)
    if key not in program.memo:
        products = [op for op in program.ops if op.name == "dot_general" and is_plain(op.outputs[0])]
        huge = [op for op in products if nbytes(op.outputs[0].aval) >= tuning.LOGITS_LEAST_BYTES]
        layers = list(filter(_is_matrix_product, products))
        each = ((op, dependents(program.ops, op.outputs)) for op in huge)
        program.memo[key] = [(op, after) for op, after in each if all(after.isdisjoint(x.inputs) for x in layers)]
    return program.memo[key]


def _is_matrix_product(op: Op) -> bool:
    """Not so an ``einsum`` of log-probabilities and labels."""
    return all(side.free for side in sides(op.params["dimension_numbers"], [atom.aval.ndim for atom in op.inputs]))


def _in_blocks(total: Op, rows: _Rows, axis: int, count: int, *values: Any) -> Any:
    length, others = total.inputs[0].aval.shape[axis], [other for other in total.params["axes"] if other != axis]
    size = -(-length // count)
    count, kept = -(-length // size), axis - sum(other < axis for other in others)

    def blocks(x: Any, own: int) -> Any:
        x = jnp.pad(x, [(0, (count * size - length) * (other == own)) for other in range(x.ndim)], mode="edge")
        return jnp.moveaxis(x.reshape(*x.shape[:own], count, size, *x.shape[own + 1 :]), own, 0)

    def block(parts: Sequence[Any]) -> Any:
        terms = rows.of_part(size, *(x if part is None else part for x, part in zip(values, parts)))
        return jnp.moveaxis(lax.reduce_sum(terms, others), kept, 0)

    stacks = [None if own is None else blocks(x, own) for x, (_, own) in zip(values, rows.leaves)]
    found = lax.map(jax.checkpoint(block, prevent_cse=False), stacks)
    return lax.reduce_sum(lax.collapse(found, 0, 2)[:length], [0])
