"""Loops that look like solvers. The derivative of their steps need not be that of their answer, and may be zero."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from .. import _compat
from ..ad.activity import active_variables, bits, members, op_dependencies, union, wanted_variables
from ..ad.context import Context
from ..ad.registry import OWNER_PARAM
from ..ir.loops import Loop
from ..ir.nests import HOLDERS, Nest, may_be_rebuilt, names_inside, with_bodies
from ..ir.program import Atom, Op, Program, prune, replace_ops
from ..ir.rewriter import staged_for
from ..ir.traits import LOOPS
from ..ir.types import is_float

_WAY_OUT = "If it solves an equation, use mj.fixed_point, whose derivative is that of the solution."


def _touched(ops: Sequence[Op], sources: Iterable[Atom]) -> set[Atom]:
    """What depends on ``sources``, even through a comparison, but not through ``stop_gradient``."""
    found = set(sources)
    for op in ops:
        if op.name != "stop_gradient" and not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _touched_in(loop: Loop, flags: Sequence[bool]) -> list[bool]:
    """For each input of the body, whether the operands with these flags reach it after any number of steps."""
    body, reached = loop.body, list(flags)
    while True:
        found = _touched(body.ops, (var for var, flag in zip(body.inputs, reached) if flag))
        if not (more := [at for at, atom in zip(loop.carried, body.outputs) if atom in found and not reached[at]]):
            return reached
        reached = [flag or at in more for at, flag in enumerate(reached)]


def _stops_at_tolerance(loop: Loop, active: Sequence[bool]) -> bool:
    """Whether its test, or what a step leaves for that, takes a difference or a size of what is differentiated."""
    if loop.test is None:
        return False
    test, reached = loop.test.pruned(), _touched_in(loop, active)
    read = {*test.outputs, *(atom for op in test.ops for atom in op.inputs)}
    left = [atom for at, atom in zip(loop.carried, loop.body.outputs) if test.inputs[at] in read]
    for program, ops in ((test, test.ops), (loop.body, prune(loop.body.ops, left, keep_effects=False))):
        found = _touched(ops, (var for var, flag in zip(program.inputs, reached) if flag))
        if any(op.name in ("sub", "abs", "sqrt") and is_float(op.outputs[0]) and op.outputs[0] in found for op in ops):
            return True
    return False


def _hangs_on_comparisons(op: Op, active: Sequence[bool], wanted: Sequence[bool], context: Context) -> bool:
    """Whether an operand changes the result that is carried, and yet no derivative passes between them."""
    loop, smooth = Loop.as_written(op), union(op_dependencies(op, context), bits(wanted)) & bits(active)
    if loop.test is None and any(
        at not in loop.carried for at in members(smooth)
    ):  # a simulation may well have thresholds
        return False
    reached = _touched_in(
        loop, [flag and at not in loop.carried and not smooth >> at & 1 for at, flag in enumerate(active)]
    )
    return any(reached[at] and flag for at, flag in zip(loop.carried, wanted))


class Solvers:
    """``notes`` gathers what was found. With ``warns``, each is a warning too, and a loop checks that it runs."""

    def __init__(self, context: Context, warns: bool) -> None:
        self._context, self._warns = context, warns
        self._done: dict[tuple[Program, tuple[bool, ...]], Program] = {}
        self.notes: list[str] = []

    def checked(self, program: Program, active: Sequence[bool], wanted: Sequence[bool]) -> Program:
        holders = [op for op in program.ops if op.name in LOOPS or not LOOPS.isdisjoint(names_inside(op))]
        if not holders:
            return program
        moving = active_variables(program, active, self._context)
        floats: set[Atom] = {var for op in program.ops for var in op.outputs if is_float(var)}
        needed = wanted_variables(program, floats, wanted, self._context)
        changed = {}
        for op in holders:
            flags = [atom in moving for atom in op.inputs], [var in needed for var in op.outputs]
            has_rule = op.name.startswith("custom_") or OWNER_PARAM in op.params
            if (
                op.name in HOLDERS
                and all(map(any, flags))
                and not has_rule
                and (op.name == "scan" or may_be_rebuilt(op))
            ):
                changed[op] = self._checked_op(op, *flags)
        return replace_ops(program, changed.get)

    def _checked_op(self, op: Op, active: Sequence[bool], wanted: Sequence[bool]) -> Program | None:
        where = f"The {op.name} at {_compat.user_line(op.source) or 'an unknown line'}"
        if op.name in LOOPS and _hangs_on_comparisons(op, active, wanted, self._context):
            what = "has a result that hangs on what is differentiated by comparisons alone, as a bisection's does"
            self.notes.append(f"{where} {what}, so that part of its derivative is zero. {_WAY_OUT}")
            if self._warns:
                warnings.warn(self.notes[-1], RuntimeWarning, stacklevel=2)
        inner = with_bodies(op, functools.partial(self._checked_body, op, active))
        if op.name != "while" or not _stops_at_tolerance(Loop.as_written(op), active):
            return inner
        self.notes.append(f"{where} looks like a solver. Its steps are differentiated, however few. {_WAY_OUT}")

        def report(has_run: bool) -> None:
            if not has_run:
                message = f"{where} ran no step, so its derivative is that of its start. {_WAY_OUT}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

        def watched(*args: Any) -> Any:
            jax.debug.callback(report, Loop.as_written(op).goes_on((), args).all())
            return (inner or op).run(*args)

        return staged_for(op, watched, op.inputs, inline=False) if self._warns else None

    def _checked_body(self, op: Op, active: Sequence[bool], body: Program) -> Program:
        nest = Nest.of(op)
        first, carried = (nest.first, nest.carried or ()) if nest else (0, ())
        flags = tuple(is_float(var) and (active[first + at] or at in carried) for at, var in enumerate(body.inputs))
        if (body, flags) not in self._done:
            self._done[body, flags] = self.checked(body, flags, [True] * len(body.outputs))
        return self._done[body, flags]
