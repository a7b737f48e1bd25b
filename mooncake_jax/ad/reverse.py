"""The reverse sweep.

Ops are visited last first, so each rule is built knowing the form of the cotangent that reaches it, and an op that
none reaches needs no rule. The two halves of each rule are spliced into the forward and the reverse program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat
from ..ir.caches import RecentCache
from ..ir.program import Atom, Op, Program, Var, rename, splice
from ..ir.stage import stage
from ..ir.types import on_mesh_of
from . import cotangents
from .build import build_adjoint
from .context import Context
from .cotangents import Cotangent, Pending, Update
from .derivatives import Adjoint, Decision, Log


def sweep_reverse(
    program: Program, is_active: set[Atom], log: Log, forms: Sequence[Cotangent], context: Context, dense: bool
) -> Adjoint:
    seeds = jax.tree.map(Var, list(forms))
    totals = _Totals()
    for output, seed in zip(program.outputs, seeds, strict=True):
        if output in is_active:
            totals.add(output, seed)

    forward_parts: list[Sequence[Op]] = []
    decided = []
    for op in reversed(program.ops):
        arriving = [totals.take_settled(var, op.source) for var in op.outputs]
        if all(cotangent is None for cotangent in arriving):
            forward_parts.append([op])
            continue
        built = build_adjoint(op, [atom in is_active for atom in op.inputs], _forms(arriving), context)
        adjoint: Adjoint = built.derivative

        part: list[Op] = []
        computed = splice(part, adjoint.forward, op.inputs, op.rule_source)
        forward_parts.append(part)
        decided.append(Decision(op, built.choice, adjoint.residual_bytes, computed[: adjoint.output_count]))

        read = [*(op.inputs[index] for index in adjoint.kept), *computed[adjoint.output_count :]]
        leaving = splice(totals.ops, adjoint.reverse, [*read, *jax.tree.leaves(arriving)], op.rule_source)
        for atom, cotangent in zip(op.inputs, adjoint.tree.unflatten(leaving)):
            totals.add(atom, cotangent, op.source)

    found = [totals.take_dense(var) if dense and var in is_active else totals.take(var) for var in program.inputs]

    # Later ops were spliced first, and still read the variables that the rules' results have replaced.
    names: dict[Atom, Atom] = {}
    for decision in reversed(decided):
        names.update((var, names.get(result, result)) for var, result in zip(decision.op.outputs, decision.results))
    ops = rename((op for part in reversed(forward_parts) for op in part), names)
    outputs, found = jax.tree.map(lambda atom: names.get(atom, atom), (list(program.outputs), found))
    forward = Program(program.inputs, ops, outputs)
    return Adjoint.assemble(forward, jax.tree.leaves(seeds), rename(totals.ops, names), found, [*log, *decided[::-1]])


def _forms(symbolic: Any) -> Any:
    return jax.tree.map(lambda atom: atom.aval.update(weak_type=False) if atom.aval.weak_type else atom.aval, symbolic)


class _Totals:
    """The cotangent of each variable so far, with atoms for leaves, and the reverse ops that compute them."""

    _helpers = RecentCache(1024)

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._bases: dict[Atom, Cotangent] = {}
        self._updates: dict[Atom, list[Update]] = {}

    def add(self, atom: Atom, cotangent: Cotangent, source: Any = None) -> None:
        if isinstance(cotangent, Pending):
            self._updates.setdefault(atom, []).extend(cotangent.updates)
            cotangent = cotangent.base
        if cotangent is not None:
            earlier = self._bases.get(atom)
            self._bases[atom] = cotangent if earlier is None else self._emit(cotangents.add, source, earlier, cotangent)

    def take(self, var: Var) -> Cotangent:
        base, updates = self._bases.pop(var, None), self._updates.pop(var, None)
        return Pending(base, tuple(updates)) if updates else base

    def take_settled(self, var: Var, source: Any) -> Cotangent:
        total = self.take(var)
        return self._emit(cotangents.settle, source, total, aval=var.aval) if isinstance(total, Pending) else total

    def take_dense(self, var: Var) -> Atom:
        return self._emit(cotangents.dense, None, self.take(var), aval=var.aval)

    def _emit(self, function: Callable[..., Cotangent], source: Any, *args: Cotangent, **static: Any) -> Cotangent:
        atoms, tree = jax.tree.flatten(args)
        avals = tuple(atom.aval for atom in atoms)
        key = (function, tree, avals, *static.values(), _compat.trace_context())
        staged = self._helpers.get(key)
        if staged is None:
            with on_mesh_of([*static.values(), *avals][0]):
                staged = stage(functools.partial(function, **static), *tree.unflatten(avals), inline=False)
            self._helpers.put(key, staged)
        return staged[1].unflatten(splice(self.ops, staged[0], atoms, source))
