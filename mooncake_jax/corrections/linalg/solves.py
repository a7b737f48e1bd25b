"""``jax.scipy.linalg.solve(..., assume_a="pos")``, whose derivative JAX takes for a matrix that it never read."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...numerics.matrices import hermitian_from
from ...rules.linalg.implicit import is_positive_solve, operand_groups


@pattern("custom_linear_solve")
def positive_solve(op: Op, graph: Graph) -> Rewrite | None:
    """Its solver reads one triangle and its ``matvec`` both, so give that the matrix which the solver sees."""
    if not is_positive_solve(op):
        return None
    matvec, vecmat, solver, *_ = operand_groups(op.params, op.inputs)
    if not len(matvec) == len(vecmat) == len(solver) == 1:
        return None
    select = graph.producer(_behind(solver[0], graph)[0], "select_n")
    cholesky = select and graph.producer(select.inputs[-1], "cholesky")
    if cholesky is None:
        return None
    a, read = _behind(cholesky.inputs[0], graph)
    views = [_behind(atom, graph) for atom in (*matvec, *vecmat)]
    if any(source is not a for source, _ in views):
        return None

    def as_seen(x: Any, axes: Sequence[int]) -> Any:
        places = [axes.index(axis) for axis in read[-2:]]
        return jnp.moveaxis(hermitian_from(jnp.moveaxis(x, places, (-2, -1))), (-2, -1), places)

    def solve(*args: Any) -> Any:
        matrices = [as_seen(x, axes) for x, (_, axes) in zip(args, views)]
        return op.eqn.primitive.bind(*matrices, *args[2:], **op.params)

    return Rewrite(op.inputs, solve)


def _behind(atom: Atom, graph: Graph) -> tuple[Atom, list[int]]:
    """The array that ``atom`` is a transposed or conjugated view of, and which of its axes each axis is."""
    axes = list(range(atom.aval.ndim))
    while (step := graph.producer(atom, "transpose", "conj", "stop_gradient")) is not None:
        atom = step.inputs[0]
        axes = [step.params["permutation"][axis] for axis in axes] if step.name == "transpose" else axes
    return atom, axes
