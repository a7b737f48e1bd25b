"""Applying the registered patterns to a program before it is differentiated."""

import functools
from collections.abc import Sequence

from ..program.ir import Atom, Op, Program
from ..program.patterns import Graph, Rewrite, rewrite
from . import registry
from .activity import active_variables
from .context import Context


def recognise(program: Program, active: Sequence[bool], context: Context) -> tuple[Program, set[Atom]]:
    """The program with its patterns rewritten, and its active variables."""
    variables = active_variables(program, active, context)
    # The body of a fused op is the very thing that its pattern looks for.
    if context.linear or any(op.body is program for op, _ in context.enclosing):
        return program, variables

    def match(patterns: registry.Patterns, op: Op, graph: Graph) -> Rewrite | None:
        for pattern, fast in patterns.get(op.name, ()):
            found = pattern(op, graph) if context.fast or not fast else None
            if found is not None:
                replaced = graph.between(set(found.inputs), op.outputs)
                if not any(registry.has_user_rule(other, context.config) for other in replaced):
                    return found
        return None

    for patterns in (registry.EARLY_PATTERNS, registry.PATTERNS):
        rewritten = rewrite(program, variables, functools.partial(match, patterns))
        if rewritten is not program:
            program, variables = rewritten, active_variables(rewritten, active, context)
    return program, variables
