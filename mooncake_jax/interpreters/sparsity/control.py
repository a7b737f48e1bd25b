"""How nodes pass through branches and loops.

A loop whose steps are all alike is followed once. Its part of the graph is then copied for each step, or, if there is
no telling how many, closed into a cycle. A loop that indexes by its counter is followed step by step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import tuning
from ...ir.loops import Loop
from ...ir.program import Op
from ...ir.read import inner_programs
from ...ir.types import is_differentiable
from .facts import Fact, Varies, chosen
from .graph import Mark
from .moves import Array
from .walk import Walk, follows, nodes_of

_FEW_STEPS = 256  # in a longer loop, a float that is zero in only some steps is not worth following them all for


def _joined(walk: Walk, facts: Sequence[Fact]) -> Fact:
    """For a value that may be any of these."""
    first, nodes = facts[0], [x.nodes for x in facts if x.nodes is not None]
    if all(x is first for x in facts):
        return first
    return Fact(first.aval, walk.graph.union(nodes, first.aval.shape) if nodes else None)


@follows("cond")
def _cond(walk: Walk, op: Op, index: Fact, *operands: Fact) -> list[Fact]:
    branches = inner_programs(op)
    results = [walk.run(body, operands) for body, is_taken in zip(branches, chosen(index, len(branches))) if is_taken]
    walk.graph.op = op
    return [_joined(walk, each) for each in zip(*results)]


def _affordable_steps(loop: Loop) -> int:
    return tuning.SPARSE_MOST_STEPPED // (len(loop.body.ops) + 1)


@follows("while")
def _while(walk: Walk, op: Op, *operands: Fact) -> list[Fact]:
    loop, steps = Loop.of(op), 0
    consts, carry, _ = loop.split(operands)
    assert loop.test is not None
    while steps < _affordable_steps(loop) and walk.graph.edge_count < tuning.SPARSE_MOST_LINKS:
        (goes_on,) = walk.run(loop.test, [*consts, *carry])
        may_stop, may_go_on = chosen(goes_on, 2)
        if may_stop and may_go_on:
            break
        if may_stop:
            return carry
        carry, steps = walk.run(loop.body, [*consts, *carry]), steps + 1
    return _Step(walk, op, loop, [*consts, *carry], follows_values=False).closed()


@follows("scan")
def _scan(walk: Walk, op: Op, *operands: Fact) -> list[Any]:
    loop, start, guesses = Loop.of(op), walk.graph.mark(), dict(walk.guesses)
    if loop.length == 0:
        return [*loop.split(operands)[1], *(Fact(var.aval) for var in op.outputs[loop.carry_count :])]
    try:
        step = _Step(walk, op, loop, operands, follows_values=loop.length <= _affordable_steps(loop))
    except Varies as varying:
        if varying.args[0] is not loop:
            raise
        walk.graph.go_back(start)
        walk.guesses = guesses
        return _step_by_step(walk, op, loop, operands)
    if loop.length * step.size <= tuning.SPARSE_MOST_LINKS:
        return step.repeated()
    walk.guesses[op] = "it is too long for its steps to be told apart"
    return step.closed()


def _step_by_step(walk: Walk, op: Op, loop: Loop, operands: Sequence[Fact]) -> list[Any]:
    (consts, carry, xs), order = loop.split(operands), slice(None, None, -1 if op.params["reverse"] else 1)
    avals, rows = loop.split(loop.body.in_avals)[2], []

    def row(x: Fact, aval: Any, at: int) -> Fact:
        if x.is_known:
            return Fact.given(aval, [each[at, ...] for each in x.values()], x.is_rounded)
        return Fact(aval, None if x.nodes is None else x.nodes[at, ...])

    for at in range(loop.length)[order]:
        carry, ys = loop.split_outputs(walk.run(loop.body, [*consts, *carry, *map(row, xs, avals, [at] * len(xs))]))
        rows.append(ys)
    stacks = zip(op.outputs[len(carry) :], zip(*rows[order]))
    has_nodes = lambda ys: any(y.nodes is not None for y in ys)
    return [*carry, *(np.stack([*map(nodes_of, ys)]) if has_nodes(ys) else Fact(var.aval) for var, ys in stacks)]


class _Step:
    """The body, followed once from nodes of its own. With ``follows_values``, to need a counter raises ``Varies``."""

    def __init__(self, walk: Walk, op: Op, loop: Loop, operands: Sequence[Fact], follows_values: bool) -> None:
        self._graph, self._op, self._loop, self._operands = walk.graph, op, loop, operands
        body, self._start = loop.body, walk.graph.mark()
        ends = dict(zip(loop.carried, body.outputs))
        self._changing = [at for at in range(loop.const_count, len(operands)) if ends.get(at) is not body.inputs[at]]
        has_nodes = {at for at in self._changing if operands[at].nodes is not None}
        known = {at for at in self._changing if follows_values and operands[at].is_known}
        while True:
            self._args = list(operands)
            for at in self._changing:
                self._args[at] = self._stand_in(at, at in has_nodes, at in known)
            self._results = walk.run(body, self._args)
            self._graph.op, found = op, dict(zip(loop.carried, self._results))
            gained = {at for at in self._changing if at in found and found[at].nodes is not None} - has_nodes
            lost = {at for at in known if at in found and not found[at].is_known}
            if not gained and not lost:
                break
            has_nodes, known = has_nodes | gained, known - lost
            self._graph.go_back(self._start)
        self._carried = {at: nodes_of(found[at]) for at in has_nodes if at in found}
        self._sliced = has_nodes.difference(found)

    def _stand_in(self, at: int, has_nodes: bool, is_known: bool) -> Fact:
        aval, loop = self._loop.body.in_avals[at], self._loop
        if not is_known:
            return Fact(aval, self._graph.fresh(aval.shape) if has_nodes else None)
        is_followed = not is_differentiable(aval) or (at not in loop.carried and loop.length <= _FEW_STEPS)
        is_full = at not in loop.carried and self._operands[at].support() is np.True_
        return Fact.varying(aval, loop, None if is_followed and not is_full else np.True_)

    @property
    def size(self) -> int:
        now: Mark = self._graph.mark()
        return now[0] - self._start[0] + now[1] - self._start[1]

    def _outputs(self, finals: dict[int, Array], stacked: Any) -> list[Any]:
        loop, count = self._loop, self._loop.carry_count
        unchanged = {at: self._operands[at] for at in loop.carried if at not in self._changing}
        carry = [finals.get(at, unchanged.get(at, Fact(self._args[at].aval))) for at in loop.carried]
        each = zip(self._op.outputs[count:], self._results[count:])
        return [*carry, *(Fact(var.aval) if y.nodes is None else stacked(y.nodes) for var, y in each)]

    def closed(self) -> list[Any]:
        """For any number of steps, each on any row of the ``xs``."""
        for at in (*self._carried, *self._sliced):
            self._graph.link(nodes_of(self._operands[at]), self._args[at].nodes)
        for at, result in self._carried.items():
            self._graph.link(result, self._args[at].nodes)
        return self._outputs({at: self._args[at].nodes for at in self._carried}, lambda nodes: nodes)

    def repeated(self) -> list[Any]:
        graph, first, length = self._graph, self._start[0], self._loop.length
        (sources, targets), count = graph.edges(self._start), graph.count - first
        order = slice(None, None, -1 if self._op.params["reverse"] else 1)

        def in_each_step(nodes: Array) -> Array:
            shifts = np.arange(length, dtype=np.int32).reshape(-1, *[1] * nodes.ndim) * count
            return np.where(nodes >= first, nodes + shifts, nodes)

        graph.fresh(((length - 1) * count,))
        graph.link(in_each_step(sources)[1:], in_each_step(targets)[1:])
        for at in self._sliced:
            graph.link(nodes_of(self._operands[at])[order], in_each_step(self._args[at].nodes))
        finals = {}
        for at, result in self._carried.items():
            starts, ends = in_each_step(self._args[at].nodes), in_each_step(result)
            graph.link(nodes_of(self._operands[at]), starts[0, ...])
            graph.link(ends[:-1], starts[1:])
            finals[at] = ends[-1, ...]
        return self._outputs(finals, lambda nodes: in_each_step(nodes)[order])
