"""The integers that a ``scan`` computes from known ones alone. A reverse pass reads its indices from such results."""

import functools
from collections.abc import Sequence
from typing import Any

from ...ir.loops import Loop
from ...ir.program import Atom, Const, Op, Program, Var
from ...ir.stage import stage
from ...ir.types import is_float
from .facts import is_fixed


def counted(op: Op, known: Sequence[bool]) -> Op | None:
    """An op from those of the scan's operands that are ``known`` to as many of its results as they decide."""
    if op.name != "scan" or op.body is not None or op.eqn.effects or not any(known):
        return None
    loop = Loop.of(op)
    flags = [flag and not is_float(atom) for flag, atom in zip(known, op.inputs)]
    while True:
        ops, decided = _decided(loop.body, flags)
        lost = [at for at, flag in zip(loop.carried, decided) if flags[at] and not flag]
        if not lost:
            break
        flags = [flag and at not in lost for at, flag in enumerate(flags)]
    decided[: loop.carry_count] = loop.split(flags)[1]
    if not any(decided):
        return None
    only = lambda items, flags: [item for item, flag in zip(items, flags) if flag]
    body = Program(only(loop.body.inputs, flags), ops, only(loop.body.outputs, decided)).pruned()
    const_count, carry_count, _ = map(sum, loop.split(flags))
    part = Loop(body, const_count, carry_count, length=loop.length)
    inputs = only(op.inputs, flags)
    program, _ = stage(functools.partial(_run, op, part), *(atom.aval for atom in inputs))
    return Op("counters", inputs, only(op.outputs, decided), {}, op.source, op.eqn, program)


def _run(op: Op, loop: Loop, *operands: Any) -> Any:
    consts, carry, xs = loop.split(operands)
    step = lambda carry, rows: loop.split_outputs(loop.body.run(*consts, *carry, *rows))
    return loop.rebuilt(op, step, consts, carry, xs)


def _decided(body: Program, flags: Sequence[bool]) -> tuple[list[Op], list[bool]]:
    """The ops that need only the inputs with these flags, and which outputs they give."""
    known: set[Var] = {var for var, flag in zip(body.inputs, flags) if flag}

    def is_known(atom: Atom) -> bool:
        return not atom.is_traced and not is_float(atom) if isinstance(atom, Const) else atom in known

    ops = []
    for op in body.ops:
        is_exact = all(map(is_known, op.inputs)) and not any(map(is_float, op.outputs)) and is_fixed(op)
        if (found := op if is_exact else counted(op, [*map(is_known, op.inputs)])) is not None:
            ops.append(found)
            known.update(found.outputs)
    return ops, [*map(is_known, body.outputs)]
