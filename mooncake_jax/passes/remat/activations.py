"""Saving less on a CPU: an activation is computed again, when it is needed, from values that are saved anyway.

XLA's temporary memory is mapped afresh on every call once it is large, and touching a new page costs several
passes over it. So of a layer's product, its normalised form and its activation, only the first is worth keeping.
"""

import functools

import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.derivatives import Adjoint
from ...ad.recompute import safely_repeated
from ...backends.xla_cpu.barriers import after
from ...ir.program import Atom, Op, Program, Var, dependents, prune, rename, splice
from ...ir.rewriter import Pattern, Remark
from ...ir.stage import stage
from ...ir.traits import REARRANGEMENTS, is_cheap_elementwise
from ...ir.types import nbytes
from ...ops.hints import ready

# For the log. This pass works on both programs at once, which the rewriter does not.
_RECOMPUTED = Pattern("recompute_activations", (), lambda op, graph: None, cpu=True)


def _is_large(atom: Atom) -> bool:
    return isinstance(atom, Var) and nbytes(atom.aval) >= tuning.REMAT_LEAST_BYTES


def _is_cheap(op: Op) -> bool:
    return is_cheap_elementwise(op) or op.name in REARRANGEMENTS


def recompute_activations(adjoint: Adjoint) -> Adjoint:
    large = [var for var in adjoint.saved if _is_large(var)]
    if sum(nbytes(var.aval) for var in large) < tuning.REMAT_LEAST_TOTAL or any(
        v.aval.sharding.mesh.explicit_axes for v in large
    ):
        return adjoint
    repeated = safely_repeated(adjoint, functools.partial(_worth_repeating, adjoint, set(large)))
    return _with_recomputation(adjoint, {var: op for op in repeated for var in op.outputs}) if repeated else adjoint


def _worth_repeating(adjoint: Adjoint, saved: set[Var], exact: set[Atom]) -> set[Op]:
    """The cheap ops that compute large values from what stays saved. Those in ``exact`` do stay."""
    repeated: list[Op] = []
    costs: dict[Atom, tuple[frozenset[Atom], frozenset[Op]]] = {
        var: (frozenset([var]), frozenset()) for var in adjoint.forward.inputs
    }
    inputs = set(adjoint.forward.inputs)
    for op in adjoint.forward.ops:
        operands = [atom for atom in op.inputs if _is_large(atom)]
        # Transposed weights are slow to make, and are seldom much of what is saved.
        is_cheap = _is_cheap(op) and not (op.name == "transpose" and op.inputs[0] in inputs)
        is_candidate = is_cheap and exact.isdisjoint(op.outputs)
        if any(map(_is_large, op.outputs)) and all(atom in costs for atom in operands) and is_candidate:
            sources = frozenset().union(*(costs[atom][0] for atom in operands))
            ops = frozenset([op]).union(*(costs[atom][1] for atom in operands))
            if len(sources) <= tuning.REMAT_MOST_SOURCES and len(ops) <= tuning.REMAT_MOST_OPS:
                repeated.append(op)
                costs.update(dict.fromkeys(op.outputs, (sources, ops)))
                continue
        costs.update((var, (frozenset([var]), frozenset())) for var in op.outputs if var in saved)
    return set(prune(repeated, saved, keep_effects=False))


def _with_recomputation(adjoint: Adjoint, recipes: dict[Atom, Op]) -> Adjoint:
    """Put each recomputation just before its first reader, waiting for the latest large cotangent."""
    ops: list[Op] = []
    copies: dict[Atom, Atom] = {}
    waited: dict[Atom, Atom] = {}  # the flag for the current anchor, and the sources that already wait for it
    anchor: Var | None = None

    def emit(function: object, *args: Atom) -> Atom:
        return splice(ops, stage(function, *(arg.aval for arg in args))[0], args)[0]  # type: ignore[arg-type]

    def source(atom: Atom, must_wait: bool) -> Atom:
        if anchor is None or not (must_wait or _is_large(atom)):
            return atom
        if anchor not in waited:
            waited[anchor] = emit(lambda x: ready(lax.stop_gradient(x)), anchor)
        if atom not in waited:
            waited[atom] = emit(after, waited[anchor], atom)
        return waited[atom]

    def again(atom: Atom, must_wait: bool = False) -> Atom:
        if atom not in recipes:
            return source(atom, must_wait)
        if atom not in copies:
            op = recipes[atom]
            # An outer product has no large operand to wait for, and XLA would merge it with the original.
            is_outer = len(op.inputs) > 1 and not any(map(_is_large, op.inputs))
            inputs = [again(operand, is_outer and isinstance(operand, Var)) for operand in op.inputs]
            ops.append(op.rewired(inputs, [Var(var.aval) for var in op.outputs]))
            copies.update(zip(op.outputs, ops[-1].outputs))
        return copies[atom]

    from_seeds = dependents(adjoint.reverse.ops, adjoint.seeds)
    for op in adjoint.reverse.ops:
        names = {atom: again(atom) for atom in op.inputs if atom in recipes}
        ops.extend(rename([op], names))
        if (latest := _anchor_among(op, from_seeds)) is not None:
            anchor = latest
            waited.clear()

    forward = Program(adjoint.forward.inputs, adjoint.forward.ops, adjoint.outputs)
    note = f"computes {len(recipes)} value(s) again in the reverse pass"
    remark = Remark(_RECOMPUTED, next(iter(recipes.values())), note, is_applied=True)
    return Adjoint.assemble(forward, adjoint.seeds, ops, adjoint.cotangents, [*adjoint.log, remark])


def _anchor_among(op: Op, from_seeds: set[Atom]) -> Var | None:
    """A cotangent that will be in memory whatever XLA fuses, so that waiting for it costs nothing."""
    if _is_cheap(op):
        return None
    return next((var for var in op.outputs if var in from_seeds and jnp.issubdtype(var.aval.dtype, jnp.floating)), None)
