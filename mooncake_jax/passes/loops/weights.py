"""Products of a step's values with weights that are the same at every step.

A step has few rows, so such a product spends its time streaming the weights, and accumulating their gradient streams
a matrix of that size twice more. Over all the steps at once it is one ordinary large product.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from ...ad.define import linear, sharding_of, total
from ...ad.derivatives import Adjoint
from ...backends.xla_cpu.transposing import TRANSPOSED, transposed
from ...ir.program import Atom, Op, Program, Var, nbytes, splice
from ...ir.rewriter import Graph, fused
from ...ir.stage import stage

# Masking a matrix of this many bytes at every step would show.
_LARGE_WEIGHTS = 4096
# A product repacks its right operand, which takes a fifth of its time for weights of this many bytes. So those go on
# the left, if the step has one of these numbers of rows, which fill the vectors just as well from the right.
_SLOW_TO_PACK, _WHOLE_VECTORS = 2**19, (16, 32)
_WIDE_RANGE = ("bfloat16", "float32", "float64", "complex64", "complex128")


def weights_of(op: Op, invariant: Collection[Atom]) -> Atom | None:
    """The invariant operand of a product, if it is no smaller than the operand that varies."""
    if op.name != "dot_general" or sharding_of(op.outputs[0].aval) is not None:
        return None
    for weights, other in (op.inputs, op.inputs[::-1]):
        is_fixed = [atom in invariant or not isinstance(atom, Var) for atom in (weights, other)]
        if is_fixed == [True, False] and nbytes(weights.aval) >= nbytes(other.aval) > 0:
            return weights
    return None


def split_joined_products(body: Program, invariant: Collection[Atom], carried: Collection[Atom]) -> Program:
    """Turn ``concatenate([x, h]) @ w`` into a sum of products where only some pieces depend on the carry."""
    graph = Graph(body, ())
    ops: list[Op] = []
    for op in body.ops:
        weights = weights_of(op, invariant)
        side = int(weights is op.inputs[0]) if weights else 0
        joined = graph.producer(op.inputs[side], "concatenate") if weights else None
        if (
            joined is None
            or tuple(op.params["dimension_numbers"][0][side]) != (joined.params["dimension"],)
            or len({piece in carried for piece in joined.inputs}) == 1
            or op.outputs[0].aval.dtype.itemsize < 4  # each term would be rounded on its own
        ):
            ops.append(op)
        else:
            _replace(ops, op, functools.partial(_piece_by_piece, op, side), [op.inputs[1 - side], *joined.inputs])
    return Program(body.inputs, ops, body.outputs).pruned()


def _piece_by_piece(product: Op, side: int, weights: Any, *pieces: Any) -> Any:
    (axis,), (weights_axis,) = (product.params["dimension_numbers"][0][i] for i in (side, 1 - side))
    blocks = jax.lax.split(weights, [piece.shape[axis] for piece in pieces], weights_axis)
    return total([product.bind(*(pair[::-1] if side else pair)) for pair in zip(pieces, blocks)])


def with_weights_laid_out(body: Program, invariant: Collection[Atom]) -> Program:
    """``body`` with each large matrix of weights the way round that XLA multiplies fastest.

    The transposition that this may take is invariant, and so happens once.
    """
    ops: list[Op] = []
    for op in body.ops:
        weights = weights_of(op, invariant)
        if weights is None or weights.aval.ndim != 2 or nbytes(weights.aval) < _LARGE_WEIGHTS:
            ops.append(op)
            continue
        side = int(weights is op.inputs[1])
        (contracted, batch), other = op.params["dimension_numbers"], op.inputs[1 - side].aval
        if batch[0] or len(contracted[0]) != 1 or other.ndim < 2:
            ops.append(op)
            continue
        on_the_left = nbytes(weights.aval) >= _SLOW_TO_PACK and other.ndim == 2
        on_the_left = on_the_left and other.shape[1 - contracted[1 - side][0]] in _WHOLE_VECTORS
        if not on_the_left and (side, *contracted[side]) == (1, 0):
            ops.append(op)
        else:
            _replace(ops, op, functools.partial(_laid_out, op.params, side, on_the_left), op.inputs)
    return Program(body.inputs, ops, body.outputs)


def _laid_out(params: Mapping[str, Any], side: int, on_the_left: bool, *operands: Any) -> Any:
    """The same product, computed as ``weights @ other`` if ``on_the_left``, and otherwise as ``other @ weights``."""
    (axis,), (other_axis,) = (params["dimension_numbers"][0][index] for index in (side, 1 - side))
    weights, other = operands[side] if axis == on_the_left else operands[side].T, operands[1 - side]
    is_swapped = on_the_left == bool(side)
    precision = params["precision"]
    options = (
        precision[::-1] if isinstance(precision, tuple) and is_swapped else precision,
        params["preferred_element_type"],
    )
    if on_the_left:
        product = jax.lax.dot_general(weights, other, (((1,), (other_axis,)), ((), ())), *options)
        return transposed(product) if is_swapped else product
    product = jax.lax.dot_general(other, weights, (((other_axis,), (0,)), ((), ())), *options)
    return jax.numpy.moveaxis(product, -1, 0) if is_swapped else product


def _replace(ops: list[Op], op: Op, function: Callable[..., Any], inputs: Sequence[Atom]) -> None:
    """Append ops that compute the result of ``op`` as ``function(*inputs)``."""
    splice(ops, stage(function, *(atom.aval for atom in inputs))[0], inputs, op.source)
    ops[-1] = ops[-1].rewired(ops[-1].inputs, op.outputs)


linear(TRANSPOSED, lambda site, cotangent: [transposed(cotangent)])

# An identity whose rule takes no masks, so a cotangent loses its mask here.
_unmasked = fused("unmasked")(lambda x: x)
linear("unmasked", lambda site, cotangent: [cotangent])


def with_unmasked_products(body: Program, invariant: Collection[Atom]) -> Program:
    """``body``, with no mask reaching its products with large weights, which would apply it to those at every step."""
    ops: list[Op] = []
    for op in body.ops:
        weights = weights_of(op, invariant)
        if weights is None or nbytes(weights.aval) < _LARGE_WEIGHTS:
            ops.append(op)
        else:
            ops.append(op.rewired(op.inputs, [Var(op.outputs[0].aval)]))
            _replace(ops, op, _unmasked, ops[-1].outputs)
    return Program(body.inputs, ops, body.outputs)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """A cotangent that is a sum of products: ``op`` is one of them, or combines those in ``terms`` linearly."""

    op: Op
    terms: Sequence[Gradient] = ()

    @staticmethod
    def find(atom: Any, producers: Mapping[Atom, Op], depth: int = 16) -> Gradient | None:
        op = producers.get(atom) if isinstance(atom, Var) and depth else None
        if op is None or sharding_of(atom.aval) is not None:
            return None
        if op.name == "dot_general":
            is_worthwhile = 0 < max(nbytes(factor.aval) for factor in op.inputs) <= nbytes(atom.aval)
            return Gradient(op) if is_worthwhile else None
        if op.name not in ("add", "transpose", "reshape", "convert_element_type"):
            return None
        if op.name == "convert_element_type" and op.inputs[0].aval.dtype not in _WIDE_RANGE:
            return None  # the sum over all the steps could overflow where no step's product does
        terms = [Gradient.find(operand, producers, depth - 1) for operand in op.inputs]
        return Gradient(op, terms) if all(terms) else None  # type: ignore[arg-type]

    @property
    def factors(self) -> Any:
        """What each step must stack, as a pytree."""
        return [term.factors for term in self.terms] if self.terms else list(self.op.inputs)

    def over_all_steps(self, stacked: Any) -> Any:
        if self.terms:
            sums = [term.over_all_steps(factors) for term, factors in zip(self.terms, stacked)]
            return total(sums) if self.op.name == "add" else self.op.run(*sums)[0]
        contracted, batch = jax.tree.map(lambda axis: axis + 1, self.op.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in contracted), batch
        params = self.op.params
        if not batch[0] and all(axes == tuple(range(len(axes))) for axes in numbers[0]):
            # XLA folds the transposition into a product of matrices, but copies an operand with more axes.
            stacked = [x.reshape(-1, *x.shape[len(numbers[0][0]) :]) for x in stacked]
            numbers = ((0,), (0,)), batch
        return jax.lax.dot_general(*stacked, numbers, params["precision"], params["preferred_element_type"])


def product_gradients(adjoint: Adjoint, candidates: Sequence[int]) -> dict[int, Gradient]:
    """The cotangents of those inputs among ``candidates`` that are sums of products."""
    producers: dict[Atom, Op] = {var: op for op in adjoint.reverse.ops for var in op.outputs}
    cotangents = adjoint.cotangents
    return {index: found for index in candidates if (found := Gradient.find(cotangents[index], producers))}


def defer_gradients(adjoint: Adjoint, deferred: Mapping[int, Gradient]) -> Adjoint:
    """Take out these cotangents. Their factors become one more, last, entry."""
    rest = [None if index in deferred else cotangent for index, cotangent in enumerate(adjoint.cotangents)]
    factors = {index: gradient.factors for index, gradient in deferred.items()}
    forward = Program(adjoint.forward.inputs, adjoint.forward.ops, adjoint.outputs)
    return Adjoint.assemble(forward, adjoint.seeds, adjoint.reverse.ops, [*rest, factors], adjoint.steps)
