"""Trading memory for time: computing values again in the reverse pass instead of saving them."""

from collections.abc import Callable, Sequence

import jax

from .. import _compat
from ..ir.exactness import must_save
from ..ir.program import Atom, Op, Program, Var, free_variables, rename, splice
from ..ir.stage import stage
from .derivatives import Adjoint


def safely_repeated(adjoint: Adjoint, plan: Callable[[set[Atom]], set[Op]]) -> set[Op]:
    """The ops that ``plan`` would repeat, once it has been told of every value that a copy could get wrong."""
    saved: set[Atom] = set()
    while True:
        repeated = plan(saved)
        unsafe = must_save(adjoint.forward, repeated, adjoint.reverse, adjoint.seeds) if repeated else None
        if not unsafe:
            return repeated
        saved |= unsafe


def recompute(adjoint: Adjoint, may_repeat: Callable[[Op], bool], *, barrier: bool = True) -> Adjoint:
    """Move to the reverse pass a copy of each pure op that ``may_repeat`` and that leads to a saved value.

    The ``barrier`` stops XLA from merging the copies with their originals, or running them early. It is not
    needed where the two passes end up in different loops.
    """
    needed: set[Atom] = set(adjoint.saved)
    repeated = []
    for op in reversed(adjoint.forward.ops):
        if not needed.isdisjoint(op.outputs) and not op.has_effects and may_repeat(op):
            needed.update(op.inputs)
            repeated.append(op)
    if not repeated:
        return adjoint
    repeated.reverse()

    sources, seeds = free_variables(repeated, ()), adjoint.seeds
    targets = [var for op in repeated for var in op.outputs]
    ops: list[Op] = []
    held = hold(ops, [*sources, *seeds]) if barrier else [*sources, *seeds]
    copies = splice(ops, Program(sources, repeated, targets), held[: len(sources)])
    names = dict(zip([*targets, *sources, *seeds], [*copies, *held]))
    ops.extend(rename(adjoint.reverse.ops, names))
    cotangents = jax.tree.map(lambda atom: names.get(atom, atom), adjoint.cotangents)
    forward = Program(adjoint.forward.inputs, adjoint.forward.ops, adjoint.outputs)
    return Adjoint.assemble(forward, seeds, ops, cotangents, adjoint.log)


def hold(ops: list[Op], variables: Sequence[Var]) -> list[Atom]:
    """Append an optimisation barrier: none of the values that it returns is ready before all are."""
    program, _ = stage(_compat.optimization_barrier, [var.aval for var in variables])
    return splice(ops, program, variables)
