"""Taking a program through a stage of the pipeline, and through it again inside the ops that hold programs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from .. import _compat
from ..ad.activity import active_variables
from ..ad.context import Context
from ..ad.derivatives import Log, Snapshot
from ..ad.registry import has_user_rule
from ..ir.caches import RecentCache
from ..ir.fingerprint import Key
from ..ir.graph import Graph
from ..ir.nests import HOLDERS, may_be_rebuilt, names_inside, with_bodies
from ..ir.program import Atom, Op, Program, Var
from ..ir.rewriter import Match, NearMiss, Pattern, Remark, Rewrite, pattern, rewrite
from ..ir.traits import WORTH_A_KERNEL

Round = Sequence[Pattern]

# Outside `jit`, a loop that was rebuilt for each call would be compiled for each. Each entry keeps compiled code alive.
_recent = RecentCache(256)


class Stage:
    """Rounds of patterns. A round sees what the one before has made; in a round, the first to match an op takes it."""

    def __init__(self, name: str, *rounds: Round) -> None:
        self.name, self.rounds = name, rounds


class Draft:
    """A program on its way through the stages. ``active`` marks the inputs to differentiate; ``None`` after that."""

    def __init__(self, program: Program, active: Sequence[bool] | None, context: Context) -> None:
        self.program, self._active, self._context = program, active, context
        self.variables = self._active_variables()
        self.log: list[Remark | Snapshot] = []

    def _active_variables(self) -> set[Atom]:
        flags = self._active or ()
        return active_variables(self.program, flags, self._context) if any(flags) else set()

    def apply(self, stage: Stage, spared: Collection[Op] = ()) -> bool:
        """Whether that changed the program. No pattern starts from an op that is ``spared``."""
        before, context, skipped = self.program, self._context, {var for op in spared for var in op.outputs}
        for patterns in stage.rounds:
            usable = [p for p in patterns if (context.target.is_cpu or not p.cpu) and not (p.jit and context.eager)]
            graph = Graph(self.program, self.variables, context)
            self.program, remarks = rewrite(graph, usable, functools.partial(self._attempt, graph, skipped))
            self.log += remarks
            if self.program is not graph.program:
                self.variables = self._active_variables()
        self.record(stage.name)
        return self.program is not before

    def record(self, name: str) -> None:
        if self._context.explains and name:
            self.log.append(Snapshot(name, self.program))

    def _attempt(self, graph: Graph, skipped: set[Var], pattern: Pattern, op: Op) -> Match:
        if self._active is None:
            return pattern.match(op, graph)
        is_frozen = self.variables.isdisjoint(op.outputs)
        if (is_frozen and (not pattern.frozen or self._context.eager)) or not skipped.isdisjoint(op.outputs):
            return None
        found = pattern.match(op, graph)
        hidden = graph.between(set(found.inputs), op.outputs) if isinstance(found, Rewrite) else ()
        owned = next((other for other in hidden if has_user_rule(other, self._context.config)), None)
        return found if owned is None else NearMiss(f"that would hide {owned.name}, which has a rule of yours")


def remembered(op: Op, context: Context, purpose: Hashable, find: Callable[[], Match]) -> Match:
    """``find()``, which rewrites ``op`` as a program of its own operands, given no more than its signature."""
    try:
        key = Key(op.signature, purpose, context.key, context.target.platform, _compat.trace_context())
    except TypeError:
        return find()
    if (entry := _recent.get(key)) is None:
        found = find()
        entry = [dataclasses.replace(found, inputs=()) if isinstance(found, Rewrite) else found]
        # A custom rule is traced anew for each call, and may close over tracers.
        if not any(
            isinstance(x, _compat.WrappedFun) or getattr(x, "transient", None) is True for x in op.params.values()
        ):
            _recent.put(key, entry)
    return dataclasses.replace(entry[0], inputs=op.inputs) if isinstance(entry[0], Rewrite) else entry[0]


def inside(op: Op, context: Context, purpose: Hashable, change: Callable[[Program], tuple[Program, Log]]) -> Match:
    """``op`` with the programs that it holds changed."""

    def find() -> Rewrite | None:
        log: list[Any] = []

        def changed(body: Program) -> Program:
            program, more = change(body)
            log.extend(more)
            return program

        program = with_bodies(op, changed)
        return None if program is None else Rewrite(op.inputs, program, inner=log)

    return remembered(op, context, purpose, find) if may_be_rebuilt(op) else None


def with_each_body(op: Op, graph: Graph, purpose: str, change: Callable[[Program], Program]) -> Match:
    """As ``inside``, for a change that has nothing to log."""
    return inside(op, graph.context, purpose, lambda body: (change(body), ()))


def at_every_depth(*patterns: Pattern) -> tuple[Round, Round]:
    """The two rounds that apply these patterns, after derivation, to the innermost programs first."""

    def change(context: Context, body: Program) -> tuple[Program, Log]:
        draft = Draft(body, None, context)
        draft.apply(Stage("", *rounds))
        return draft.program, draft.log

    @pattern(*HOLDERS)
    def within(op: Op, graph: Graph) -> Match:
        names = names_inside(op)
        is_relevant = any(not names.isdisjoint(each.ops) for each in patterns)
        return inside(op, graph.context, patterns, functools.partial(change, graph.context)) if is_relevant else None

    rounds = [within], patterns
    return rounds


@pattern(*HOLDERS, cpu=True, frozen=True)
def frozen_programs(op: Op, graph: Graph) -> Match:
    """The rule of an active loop or call sends its body through the pipeline. A frozen one has no rule to do that."""
    if not graph.active.isdisjoint(op.outputs) or names_inside(op).isdisjoint(WORTH_A_KERNEL):
        return None
    context = graph.context.replace(mode=None)

    def change(body: Program) -> tuple[Program, Log]:
        program, _, log = context.sweeps.prepare(body, [False] * len(body.inputs), context)
        return program, log

    return inside(op, context, "frozen", change)
