"""The forward sweep: each op that lies between an active input and a wanted output is replaced by its rule."""

from collections.abc import Sequence

from ..ir.program import Atom, Op, Program, Var, rename, splice
from .activity import wanted_variables
from .build import build_pushforward
from .context import Context
from .derivatives import Decision, Log, Pushforward


def sweep_forward(
    program: Program, is_active: set[Atom], log: Log, wanted: Sequence[bool], context: Context
) -> Pushforward:
    log = list(log)
    is_wanted = wanted_variables(program, is_active, wanted, context)
    seeds = {var: Var(var.aval.to_tangent_aval()) for var in program.inputs if var in is_active}
    tangents: dict[Atom, Atom] = {**seeds}  # type: ignore[dict-item]
    names: dict[Atom, Atom] = {}
    ops: list[Op] = []
    for op in program.ops:
        has_tangent = [atom in tangents and atom in is_wanted for atom in op.inputs]
        if is_wanted.isdisjoint(op.outputs) or not any(has_tangent):
            ops.extend(rename([op], names))
            continue
        built = build_pushforward(op, has_tangent, [var in is_wanted for var in op.outputs], context)
        log.append(Decision(op, built.choice))
        args = [names.get(atom, atom) for atom in op.inputs]
        args += [tangents[atom] for atom, flag in zip(op.inputs, has_tangent) if flag]
        outputs, pushed = built.derivative.split(splice(ops, built.derivative.program, args, op.rule_source))
        names.update(zip(op.outputs, outputs))
        tangents.update((var, tangent) for var, tangent in zip(op.outputs, pushed) if tangent is not None)

    found = [flag and atom in tangents for atom, flag in zip(program.outputs, wanted)]
    results = [names.get(atom, atom) for atom in program.outputs]
    results += [tangents[atom] for atom, flag in zip(program.outputs, found) if flag]
    return Pushforward(Program([*program.inputs, *seeds.values()], ops, results).pruned(), found, log)
