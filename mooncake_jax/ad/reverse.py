"""The reverse sweep.

Ops are visited last first, so each rule is built knowing the form of the cotangent that reaches it, and an op that
none reaches needs no rule. The two halves of each rule are spliced into the forward and the reverse program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat
from ..ir.program import Atom, Op, Program, Var, rename, splice
from ..ir.stage import stage
from . import cotangents, registry
from .build import build_adjoint
from .context import Context, RecentCache
from .cotangents import Cotangent, Pending, Update
from .derivatives import Adjoint, Step, asked_platform
from .platforms import join_adjoints, on_platform
from .recognise import recognise
from .widening import with_float32_sums


def derive_adjoint(
    program: Program,
    active: Sequence[bool],
    forms: Sequence[Cotangent],
    context: Context,
    *,
    dense: bool = False,
    whole: bool = False,
) -> Adjoint:
    """Differentiate with respect to the ``active`` inputs, given the form of each output's cotangent.

    The inputs' cotangents are left symbolic, unless ``dense`` asks for an array for each active input.
    ``whole`` says that the two passes will be compiled as one, which lets ``registry.CPU_PASSES`` rearrange them.
    """

    def finished(adjoint: Adjoint) -> Adjoint:
        return adjoint if context.enclosing else with_float32_sums(adjoint)

    if context.platform not in ("cpu", None):
        return finished(_sweep(program, active, forms, context, dense))
    swept = adjoint = _sweep(program, active, forms, context.replace(platform="cpu"), dense)
    if whole and context.fast and not context.eager:
        adjoint = functools.reduce(lambda current, improve: improve(current), registry.CPU_PASSES, swept)
    if context.platform is None and asked_platform(swept.steps):
        swept = _sweep(program, active, forms, context.replace(platform="default"), dense)
    if context.platform or adjoint is swept:
        return finished(adjoint)
    return join_adjoints(finished(adjoint), finished(swept), forms)


def _sweep(
    program: Program, active: Sequence[bool], forms: Sequence[Cotangent], context: Context, dense: bool
) -> Adjoint:
    program, resolved = on_platform(program, context.platform)
    program, is_active, by_platform = recognise(program, active, context)
    seeds = jax.tree.map(Var, list(forms))
    totals = _Totals()
    for output, seed in zip(program.outputs, seeds, strict=True):
        if output in is_active:
            totals.add(output, seed)

    forward_parts: list[Sequence[Op]] = []
    steps = []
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
        steps.append(Step(op, built.choice, adjoint.residual_bytes, computed[: adjoint.output_count], by_platform))

        read = [*(op.inputs[index] for index in adjoint.kept), *computed[adjoint.output_count :]]
        leaving = splice(totals.ops, adjoint.reverse, [*read, *jax.tree.leaves(arriving)], op.rule_source)
        for atom, cotangent in zip(op.inputs, adjoint.tree.unflatten(leaving)):
            totals.add(atom, cotangent, op.source)

    found = [
        totals.take_dense(var) if dense and flag else totals.take(var) for var, flag in zip(program.inputs, active)
    ]

    # Later ops were spliced first, and still read the variables that the rules' results have replaced.
    names: dict[Atom, Atom] = {}
    for step in reversed(steps):
        names.update((var, names.get(result, result)) for var, result in zip(step.op.outputs, step.results))
    ops = rename((op for part in reversed(forward_parts) for op in part), names)
    outputs, found = jax.tree.map(lambda atom: names.get(atom, atom), (list(program.outputs), found))
    forward = Program(program.inputs, ops, outputs)
    return Adjoint.assemble(
        forward, jax.tree.leaves(seeds), rename(totals.ops, names), found, [*resolved, *steps[::-1]]
    )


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
            with cotangents.on_mesh_of([*static.values(), *avals][0]):
                staged = stage(functools.partial(function, **static), *tree.unflatten(avals), inline=False)
            self._helpers.put(key, staged)
        return staged[1].unflatten(splice(self.ops, staged[0], atoms, source))
