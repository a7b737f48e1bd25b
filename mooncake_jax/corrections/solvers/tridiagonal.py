"""``eigh_tridiagonal``, differentiated as ``eigh`` of the full matrix.

JAX finds the values by bisection, whose steps only average two bounds, and the vectors by inverse iteration from those.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.registry import built_in
from ...ad.site import Site
from ...errors import MissingRuleError
from ...ir.axes import Labels, forwards, labelled
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.refs import with_tangent_of
from ...ir.rewriter import Rewrite, pattern
from ...numerics.matrices import as_column, as_row, below_diagonal
from ...rules.control.loops.activity import loop_dependencies
from .searches import loop_origin, without_derivative

_BISECTION = "scipy/linalg.py:body"
_INVERSE_ITERATION = "scipy/linalg.py:inverse_iteration_step"


@dataclasses.dataclass(frozen=True)
class _Problem:
    inputs: Sequence[Atom]  # the diagonal, the off-diagonal, and the positions of the values that are wanted
    axes: Sequence[Labels]  # of the first two, those for each axis of `batch`; `None` where one is not mapped
    batch: tuple[int, ...]

    def eigh(self, *args: Any) -> tuple[Any, Any]:
        """The wanted values, and their vectors as rows."""
        d, e = map(self._batch_first, args[:2], self.axes)
        e = jnp.pad(e, [*[(0, 0)] * len(self.batch), (0, 1)])
        depth = below_diagonal(as_row(d) * as_column(d))
        lower = jnp.where(depth == 0, as_row(d).astype(e.dtype), jnp.where(depth == 1, as_row(e.conj()), 0))
        vectors, values = lax.linalg.eigh(lower, symmetrize_input=False)
        return jnp.take(values, args[2], -1), jnp.take(vectors.mT, args[2], -2)

    def _batch_first(self, x: Any, axes: Any) -> Any:
        mapped = [axis for axis in axes if axis is not None]
        x = x.transpose(*mapped, *(axis for axis in range(x.ndim) if axis not in mapped))
        sizes = [1 if axis is None else size for axis, size in zip(axes, self.batch)]
        length = math.prod(x.shape[len(mapped) :])
        return jnp.broadcast_to(x.reshape(*sizes, length), (*self.batch, length))


def _problem(bisection: Op, graph: Graph) -> _Problem | None:
    """The first upper bound takes the maxima of ``d`` plus the sizes of its neighbours, and of ``e`` squared."""
    upper = bisection.inputs[-1]
    maxima = [graph.producer(op.inputs[0]) for op in _nearest(graph, upper, "reduce_max")]
    d = next((op.inputs[0] for op in maxima if op and op.name == "add"), None)
    square = next((op for op in maxima if op and op.name in ("square", "real")), None)
    square = graph.producer(square.inputs[0], "mul") if square and square.name == "real" else square
    consts = bisection.inputs[bisection.params["cond_nconsts"] : -4]
    positions = [atom for atom in consts if atom.aval.dtype.kind == "i" and atom.aval.shape == upper.aval.shape[-1:]]
    if d is None or square is None or len(positions) != 1:
        return None
    diagonals, batch = (d, square.inputs[0]), upper.aval.shape[:-1]
    axes = [_labels_at(upper, atom, graph)[:-1] for atom in diagonals]
    own = [[n for i, n in enumerate(x.aval.shape) if i not in found and n != 1] for x, found in zip(diagonals, axes)]
    if any(len(found) != len(batch) for found in axes) or len(own[0]) != 1 or (own[1] or [1]) != [own[0][0] - 1]:
        return None
    return _Problem([*diagonals, *positions], axes, batch)


def _nearest(graph: Graph, atom: Atom, name: str) -> list[Op]:
    """The ops of this name that lead to ``atom`` with no other between."""
    found, stack, seen = [], [atom], set()
    while stack:
        op = graph.producer(stack.pop())
        if op is not None and op not in seen:
            seen.add(op)
            if op.name == name:
                found.append(op)
            elif op.name != "reduce_min":
                stack.extend(op.inputs)
    return found


def _labels_at(target: Atom, source: Atom, graph: Graph) -> Labels:
    """For each axis of ``target``, the axis of ``source`` that ``vmap`` has carried there."""
    path = set(graph.between([source], [target]))
    labels: dict[Atom, Labels] = {source: labelled(source, range(source.aval.ndim))}
    for op in filter(path.__contains__, graph.program.ops):
        reached = [(position, labels[atom]) for position, atom in enumerate(op.inputs) if atom in labels]
        if reached and op.name == "reduce_max":
            labels[op.outputs[0]] = tuple(x for axis, x in enumerate(reached[0][1]) if axis not in op.params["axes"])
        elif each := [found for position, known in reached if (found := forwards(op, position, known)) is not None]:
            labels[op.outputs[0]] = tuple(next((x for x in axis if x is not None), None) for axis in zip(*each))
    return labels.get(target, ())


@pattern("while")
def tridiagonal_eigenproblem(op: Op, graph: Graph) -> Rewrite | None:
    origin = loop_origin(op)
    if origin not in (_BISECTION, _INVERSE_ITERATION) or len(op.outputs) != 4:
        return None
    bisection = op if origin == _BISECTION else _last_bisection(op, graph)
    problem = None if bisection is None else _problem(bisection, graph)
    if problem is None or op.outputs[1].aval.shape[: len(problem.batch)] != problem.batch:
        return None
    if origin == _INVERSE_ITERATION and op.outputs[1].aval.ndim != len(problem.batch) + 2:
        return None

    def search(*args: Any) -> list[Any]:
        results = without_derivative(op, args[3:])
        values, vectors = problem.eigh(*args[:3])
        if origin == _BISECTION:
            results[2] = with_tangent_of(results[2], values)
        else:
            results[1] = with_tangent_of(results[1], vectors * _phases(lax.stop_gradient(vectors), results[1]))
        return results

    return Rewrite([*problem.inputs, *op.inputs], search)


def _last_bisection(op: Op, graph: Graph) -> Op | None:
    """The one that gives inverse iteration its shifts. Any earlier one belongs to a call that made the matrix."""
    before = {other for other in graph.between((), op.inputs) if other.name == "while"}
    last = next((other for other in reversed(graph.program.ops) if other in before), None)
    return last if last and loop_origin(last) == _BISECTION else None


def _phases(vectors: Any, found: Any) -> Any:
    """What turns each vector into the one that was found. NaN where close values have let the two mix differently."""
    overlap = (vectors.conj() * found).sum(-1, keepdims=True)
    is_same = jnp.abs(overlap) > 1 - jnp.finfo(found.dtype).eps ** 0.5
    return jnp.where(is_same, jnp.sign(overlap), jnp.nan)


@built_in("forward", "while", dependencies=loop_dependencies)
@built_in("reverse", "while", masks=True, dependencies=loop_dependencies)
def unrecognised_eigenproblem(site: Site) -> None:
    if loop_origin(site.op) in (_BISECTION, _INVERSE_ITERATION):
        raise MissingRuleError(
            f"eigh_tridiagonal{site.where} searches for its results, and the matrix that it searches could not be "
            "found in the traced program. Use jnp.linalg.eigh on the full matrix."
        )
