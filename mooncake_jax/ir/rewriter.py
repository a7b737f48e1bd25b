"""The rewriter, which applies every pattern in the package.

A pattern looks at one op and, through a ``Graph``, at what surrounds it. It may answer with a ``Rewrite``: another way
to compute that op's outputs. Ops that nothing needs afterwards are pruned, and shared ones stay.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .. import _compat
from .graph import Graph
from .program import Atom, Op, Program, prune, rename, splice
from .stage import any_promotion, stage


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """``function(*inputs)`` equals the outputs of the op that was matched. A program keeps its own source lines."""

    inputs: Sequence[Atom]
    function: Callable[..., Any] | Program
    note: str | None = None  # for `explain`
    inner: Sequence[Any] = ()  # what was logged of the programs inside the op


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """A pattern's answer for code that is of its kind, but that it cannot take. ``explain`` shows the reason."""

    reason: str


Match = Rewrite | NearMiss | None


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    name: str
    ops: Collection[str]
    match: Callable[[Op, Graph], Match]
    cpu: bool = False  # left out on other platforms
    jit: bool = False  # left out when the program will be run op by op
    frozen: bool = False  # also tried on the ops that no derivative passes through


def pattern(*ops: str, **options: bool) -> Callable[[Callable[[Op, Graph], Match]], Pattern]:
    """Make a ``Pattern`` for ops of these names. It takes effect once ``pipeline.py`` lists it."""
    return lambda match: Pattern(match.__name__, frozenset(ops), match, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class Remark:
    """That a pattern was applied to an op, or nearly was."""

    pattern: Pattern
    op: Op
    note: str | None
    is_applied: bool
    inner: Sequence[Any] = ()

    @property
    def asked_platform(self) -> bool:
        """Whether another platform would have got another program."""
        return self.is_applied and (self.pattern.cpu or any(entry.asked_platform for entry in self.inner))


def rewrite(
    graph: Graph, patterns: Sequence[Pattern], attempt: Callable[[Pattern, Op], Match] | None = None
) -> tuple[Program, list[Remark]]:
    """Give each op that is still needed to the first pattern that takes it, last op first: the largest group wins.

    ``attempt`` stands in for a pattern's own ``match``. If none applies, the program is the very same object.
    """
    program, candidates = graph.program, {name: [p for p in patterns if name in p.ops] for name in graph.program.names}
    if not any(candidates.values()):
        return program, []
    needed, remarks = set(program.outputs), []
    rewrites: dict[Op, Rewrite] = {}
    for op in reversed(program.ops):
        if not op.has_effects and needed.isdisjoint(op.outputs):
            continue
        for candidate in candidates[op.name]:
            found = candidate.match(op, graph) if attempt is None else attempt(candidate, op)
            if isinstance(found, NearMiss):
                remarks.append(Remark(candidate, op, found.reason, is_applied=False))
            elif found is not None:
                remarks.append(Remark(candidate, op, found.note, True, found.inner))
                rewrites[op] = found
                break
        needed.update(rewrites.get(op, op).inputs)
    return _applied(program, rewrites) if rewrites else program, remarks[::-1]


def _applied(program: Program, rewrites: dict[Op, Rewrite]) -> Program:
    ops: list[Op] = []
    names: dict[Atom, Atom] = {}
    for op in program.ops:
        if (found := rewrites.get(op)) is None:
            ops.extend(rename([op], names))
            continue
        if isinstance(found.function, Program):
            replacement, source = found.function, functools.partial(_compat.inlined_source, op.source, keep_line=True)
        else:
            replacement, source = staged_for(op, found.function, found.inputs), op.source
        old, new = ([(x.aval.shape, x.aval.dtype) for x in atoms] for atoms in (op.outputs, replacement.outputs))
        if old != new:
            raise AssertionError(f"A pattern rewrote {op.name}, whose results are {old}, to something giving {new}.")
        names.update(zip(op.outputs, splice(ops, replacement, [names.get(x, x) for x in found.inputs], source)))
    outputs = [names.get(atom, atom) for atom in program.outputs]
    return Program(program.inputs, prune(ops, outputs), outputs)


def staged_for(op: Op, function: Callable[..., Any], inputs: Sequence[Atom], inline: bool = True) -> Program:
    """``function(*inputs)``, traced to stand in the place of ``op``."""
    with _compat.at_source(op.source), op.eqn.ctx.manager, any_promotion():
        return stage(function, *(atom.aval for atom in inputs), inline=inline)[0]
