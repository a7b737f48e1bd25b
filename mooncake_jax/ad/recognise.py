"""Applying the registered patterns to a program before it is differentiated."""

import functools
from collections.abc import Sequence

from ..ir.program import Atom, Op, Program, dependents
from ..ir.rewriter import Graph, Rewrite, rewrite
from . import registry
from .activity import active_variables
from .context import Context
from .cotangents import is_differentiable


def recognise(program: Program, active: Sequence[bool], context: Context) -> tuple[Program, set[Atom], bool]:
    """The program with its patterns rewritten, its active variables, and whether another platform's might differ."""
    on_cpu = context.platform == "cpu"
    by_platform = context.fast and not on_cpu
    variables = active_variables(program, active, context)
    # The body of a fused op is the very thing that its pattern looks for.
    if context.linear or any(op.body is program for op, _ in context.enclosing):
        return program, variables, by_platform

    def match(patterns: registry.Patterns, op: Op, graph: Graph) -> Rewrite | None:
        nonlocal by_platform
        for pattern in patterns.get(op.name, ()):
            is_tried = (context.fast or not pattern.fast) and (on_cpu or not pattern.cpu)
            found = pattern.match(op, graph) if is_tried else None
            if found is not None:
                replaced = graph.between(set(found.inputs), op.outputs)
                if not any(registry.has_user_rule(other, context.config) for other in replaced):
                    by_platform |= pattern.cpu
                    return found
        return None

    for patterns in (registry.EARLY_PATTERNS, registry.PATTERNS):
        rewritten = rewrite(program, variables, functools.partial(match, patterns), context)
        if rewritten is not program:
            program, variables = rewritten, active_variables(rewritten, active, context)
    return program, variables, by_platform


class _WatchedGraph(Graph):
    """Notes the ops that a pattern looks at."""

    seen: set[Op]

    def producer(self, atom: Atom, *names: str) -> Op | None:
        op = super().producer(atom, *names)
        if op is not None:
            self.seen.add(op)
        return op


def needed_groups(program: Program, context: Context) -> dict[Op, set[Op]]:
    """For each op at which a pattern that is not just for speed matches, the ops that must stay in sight of it."""
    floats = {atom for atom in dependents(program.ops, program.inputs) if is_differentiable(atom.aval)}
    graph = _WatchedGraph(program, floats, context)
    groups: dict[Op, set[Op]] = {}
    for op in program.ops:
        if floats.isdisjoint(op.outputs):
            continue
        for pattern in (*registry.EARLY_PATTERNS.get(op.name, ()), *registry.PATTERNS.get(op.name, ())):
            graph.seen = set()
            if not pattern.fast and pattern.match(op, graph) is not None and graph.seen:
                groups[op] = {op, *graph.seen, *groups.get(op, ())}
    return groups
