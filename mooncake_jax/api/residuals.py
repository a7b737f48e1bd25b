"""What a pullback or a pushforward holds between its calls."""

import collections
from collections.abc import Sequence
from typing import Any

import jax

from .. import _compat
from ..ad.derivatives import Adjoint, decisions
from ..ir.program import Atom, Const, Op, Program
from ..ir.traits import CHECKPOINTS, RECODINGS, is_cheap_elementwise

_DEAR_SLOPES = ("cos", "cosh", "digamma", "pow", "sin", "sinh")


def with_consts_as_residuals(program: Program, residuals: Sequence[Any], start: int = 0) -> tuple[Program, list[Any]]:
    """Turn the arrays and tracers that a program closes over into residuals, so that the pytree shows them.

    ``residuals`` are its inputs from ``start`` on, and the new ones go before them.
    """
    consts = [c for c in program.consts() if isinstance(c.value, jax.Array) and not _compat.is_ref(c.aval)]
    hoisted, count = program.hoisted(consts), len(consts)
    inputs = [*hoisted.inputs[count : count + start], *hoisted.inputs[:count], *hoisted.inputs[count + start :]]
    return Program(inputs, hoisted.ops, hoisted.outputs), [*(const.value for const in consts), *residuals]


def saving_slopes(adjoint: Adjoint) -> Adjoint:
    """Save ``cos(x)`` rather than the argument ``x``, where one such op is all that the reverse pass does with it.

    JAX does, and a program may count on that to drop the argument from ``args_res`` for good.
    """
    if not adjoint.kept or any(decision.op.name in CHECKPOINTS for decision in decisions(adjoint.log)):
        return adjoint
    readers: dict[Atom, list[Op]] = collections.defaultdict(list)
    for op in adjoint.reverse.ops:
        for atom in set(op.inputs):
            readers[atom].append(op)

    def is_slope_of(op: Op, argument: Atom) -> bool:
        is_alone = all(atom is argument or (isinstance(atom, Const) and not atom.aval.shape) for atom in op.inputs)
        return is_alone and (op.name in _DEAR_SLOPES or (is_cheap_elementwise(op) and op.name not in RECODINGS))

    kept = adjoint.residuals[: len(adjoint.kept)]
    moved = {readers[var][0]: None for var in kept if len(readers[var]) == 1 and is_slope_of(readers[var][0], var)}
    if not moved:
        return adjoint
    forward = Program(adjoint.forward.inputs, [*adjoint.forward.ops, *moved], adjoint.outputs)
    ops = [op for op in adjoint.reverse.ops if op not in moved]
    return Adjoint.assemble(forward, adjoint.seeds, ops, adjoint.cotangents, adjoint.log)
