"""Dropping from a reverse pass the terms that come only from cotangents which turned out to be zero.

Under JAX's transforms an auxiliary output is known as such only after the forward pass has run. Its slopes may be
infinite, which would turn its zero cotangent into NaN, and computing with them is wasted anyway.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from .. import _compat
from ..ad.activity import active_variables
from ..ad.context import Context
from ..ir.program import Atom, Op, Program, rename, splice
from ..ir.read import CPU_FORM, program_of
from ..ir.stage import stage
from ..ir.types import zeros


def without_zero_terms(program: Program, zero: Sequence[bool], nonzero: Sequence[bool], context: Context) -> Program:
    """``zero`` and ``nonzero`` mark the inputs that are cotangents; the others are residuals."""
    if not any(zero):
        return program
    # A linear context follows every dependence, even through a comparison.
    live = active_variables(program, nonzero, context.replace(linear=True))
    dead = active_variables(program, zero, context) - live
    names: dict[Atom, Atom] = {}
    ops: list[Op] = []
    for op in program.ops:
        kept = [atom for atom in op.inputs if atom not in dead]
        if op.name in ("add", "add_any") and len(kept) == 1 and kept[0].aval.shape == op.outputs[0].aval.shape:
            names[op.outputs[0]] = names.get(kept[0], kept[0])
        else:
            is_mixed = len(kept) < len(op.inputs) and not live.isdisjoint(op.inputs)
            ops.extend(rename([_inside(op, dead, live, context) if is_mixed else op], names))
    for atom in dead.intersection(program.outputs):
        (names[atom],) = splice(ops, stage(functools.partial(zeros, atom.aval))[0], [])
    return Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs]).pruned()


def _inside(op: Op, dead: set[Atom], live: set[Atom], context: Context) -> Op:
    """The same for the programs in a call, a branch or a scan."""
    zero, nonzero = [atom in dead for atom in op.inputs], [atom in live for atom in op.inputs]
    if op.name == "scan":  # what is carried may start as zero and not stay so
        fixed, carried = _compat.scan_counts(op.params)
        zero[fixed : fixed + carried], nonzero[fixed : fixed + carried] = [False] * carried, [True] * carried

    def simplified(jaxpr: _compat.Jaxpr, skipped: int = 0) -> Any:
        program = without_zero_terms(program_of(jaxpr), zero[skipped:], nonzero[skipped:], context)
        with op.eqn.ctx.manager:
            closed, closed_over = _compat.close_over_constants(*_compat.trace_to_jaxpr(program.run, program.in_avals))
        return jaxpr if closed_over or closed.consts else closed

    if op.name == "cond":
        changes: dict[str, Any] = {"branches": tuple(simplified(branch, 1) for branch in op.params["branches"])}
    elif op.name in ("scan", "jit", CPU_FORM):
        changes = {"jaxpr": simplified(op.params["jaxpr"])}
    else:
        return op
    return dataclasses.replace(op, params={**op.params, **changes})
