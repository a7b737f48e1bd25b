"""Following nodes through a program. It is given a derivative, so custom rules have already had their say."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ... import _compat
from ...ir.nests import WRAPPED
from ...ir.program import Atom, Const, Op, Program
from ...ir.read import CALLS, callee, program_of
from ...ir.rewriter import staged_for
from ...ir.types import is_differentiable
from ...ops.kernel import definition
from .counters import counted
from .facts import Fact
from .graph import NOTHING, Graph
from .moves import Array, spread

# From `(walk, op, *operands)` to the nodes or the fact of each result, or to `None` if it cannot say.
Follower = Callable[..., Any]
FOLLOWERS: dict[str, Follower] = {}


def follows(*names: str) -> Callable[[Follower], Follower]:
    return lambda follower: FOLLOWERS.update(dict.fromkeys(names, follower)) or follower


def nodes_of(fact: Fact) -> Array:
    return spread(NOTHING, fact.aval.shape) if fact.nodes is None else fact.nodes


def called(op: Op) -> Program | None:
    """The program that an op only stands for."""
    if op.name in CALLS:
        return program_of(callee(op.name, op.params))
    if op.name in WRAPPED and op.name != "shard_map" and op.body is None:
        return program_of(op.params[WRAPPED[op.name]])
    return definition(op)


class Walk:
    """``guesses`` has, for each op whose result was taken for denser than it may be, the reason."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.guesses: dict[Op, str] = {}
        self._lowerings: dict[Op, Program | None] = {}
        self._counters: dict[Any, Op | None] = {}
        self._constants: dict[Const, Fact] = {}

    def run(self, program: Program, args: Sequence[Fact]) -> list[Fact]:
        facts: dict[Atom, Fact] = dict(zip(program.inputs, args, strict=True))
        for op in program.ops:
            facts.update(zip(op.outputs, self.apply(op, [self.read(facts, atom) for atom in op.inputs])))
        return [self.read(facts, atom) for atom in program.outputs]

    def read(self, facts: dict[Atom, Fact], atom: Atom) -> Fact:
        if type(atom) is not Const:
            return facts[atom]
        return self._constants.get(atom) or self._constants.setdefault(atom, Fact.constant(atom))

    def apply(self, op: Op, operands: Sequence[Fact]) -> list[Fact]:
        results = self._applied(op, operands)
        if op.name != "scan":
            return results
        if (key := (op, tuple(x.is_known for x in operands))) not in self._counters:
            self._counters[key] = counted(*key)
        if (part := self._counters[key]) is None:
            return results
        given = dict(zip(op.inputs, operands))
        known = dict(zip(part.outputs, Fact.results(part, [given[atom] for atom in part.inputs])))
        return [known.get(var, fact) for var, fact in zip(op.outputs, results)]

    def _applied(self, op: Op, operands: Sequence[Fact]) -> list[Fact]:
        has_nodes = any(x.nodes is not None for x in operands)
        if (has_nodes or any(x.is_known for x in operands)) and (body := called(op)) is not None:
            return self.run(body, operands)
        if not has_nodes:
            return Fact.results(op, operands)
        if not any(is_differentiable(var.aval) for var in op.outputs) and not op.has_jaxprs:
            return [Fact(var.aval) for var in op.outputs]
        if op.name not in FOLLOWERS and (body := self._lowered(op)) is not None:
            return self.run(body, operands)
        self.graph.op = op
        found = FOLLOWERS[op.name](self, op, *operands) if op.name in FOLLOWERS else None
        if found is None:
            self.guesses[op] = "which of its operands each result reads is not known"
            totals = [self.graph.reduced(x.nodes, range(x.nodes.ndim)) for x in operands if x.nodes is not None]
            found = [self.graph.union([x.reshape(()) for x in totals], ())] * len(op.outputs)
        each = zip(op.outputs, found if isinstance(found, list) else [found], strict=True)
        return [x if isinstance(x, Fact) else _with_nodes(var.aval, x) for var, x in each]

    def _lowered(self, op: Op) -> Program | None:
        """Another library's primitive is often lowered as ordinary ones."""
        if op not in self._lowerings:
            function = None if op.eqn.effects else _compat.lowered_as(op.eqn.primitive)
            program = function and staged_for(op, functools.partial(function, **op.params), op.inputs)
            self._lowerings[op] = program if program and op.name not in program.names else None
        return self._lowerings[op]


def _with_nodes(aval: Any, nodes: Array) -> Fact:
    return Fact(aval, spread(nodes, aval.shape) if is_differentiable(aval) else None)
