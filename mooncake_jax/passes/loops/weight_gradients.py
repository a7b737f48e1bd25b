"""The gradient of a loop's weights as one product after the loop, of factors that each step stacks.

Summing it step by step would stream a matrix of the weights' size twice more at every step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ...ad.define import total
from ...ad.derivatives import Adjoint
from ...ir.program import Atom, Op, Program, Var
from ...ir.types import nbytes, sharding_of

_WIDE_RANGE = ("bfloat16", "float32", "float64", "complex64", "complex128")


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
    return Adjoint.assemble(forward, adjoint.seeds, adjoint.reverse.ops, [*rest, factors], adjoint.log)
