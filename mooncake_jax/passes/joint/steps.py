"""The steps of a finished loop: doing once what is the same at each, and keeping the rest cheap."""

import collections
import functools
from typing import Any

from jax import lax

from ... import tuning
from ...ir.graph import Graph
from ...ir.loops import Loop, invariant_ops, is_free, is_harmless, load, store
from ...ir.nests import may_be_rebuilt, names_inside
from ...ir.program import Atom, Op, Program, Var, free_variables, prune, rename, splice
from ...ir.rewriter import Match, Rewrite, pattern, staged_for
from ...ir.stage import stage
from ...ir.traits import LOOPS, is_cheap_elementwise
from ...ir.types import is_half, nbytes
from ...ir.views import is_private
from ...ir.writes import is_large
from ...ops.hints import in_order
from ..stage import remembered, with_each_body


@pattern(*LOOPS)
def hoist_from_step(op: Op, graph: Graph) -> Match:
    """A pullback computes again what is the same at every step, rather than tape it. That moves in front."""

    def find() -> Rewrite | None:
        loop, body = Loop.of(op), Loop.of(op).body
        consts = body.inputs[: loop.const_count]
        fixed = invariant_ops(body, consts, lambda other: not loop.may_be_empty or is_harmless(other))
        if not (hoisted := {other for other in fixed if not is_free(other)}):
            return None
        ops, varying = prune([x for x in body.ops if x not in hoisted], body.outputs), body.inputs[len(consts) :]
        needed = [var for var in free_variables(ops, body.outputs) if var not in set(varying)]
        before, rest = Program(consts, prune(fixed, needed), needed), Program([*needed, *varying], ops, body.outputs)

        def rebuilt(*operands: Any) -> Any:
            ready = before.run(*operands[: len(consts)])
            step = lambda carry, xs: loop.split_outputs(rest.run(*ready, *carry, *xs))
            return loop.rebuilt(op, step, *loop.split(operands))

        return Rewrite(op.inputs, staged_for(op, rebuilt, op.inputs, inline=False))

    return remembered(op, graph.context, "hoist from step", find) if op.body is None and may_be_rebuilt(op) else None


@pattern(*LOOPS)
def store_before_slicing(op: Op, graph: Graph) -> Match:
    """Have a sum, or this step's layer of a stack, stored before it is cut into pieces, as an RNN's gates are.

    Fused into the loops that read the pieces, it would keep them from being vectorised.
    """

    def change(body: Program) -> Program:
        cuts = collections.Counter(x.inputs[0] for x in body.ops if x.name in ("slice", "split") for _ in x.outputs)
        layers = Loop.of(op).split(body.inputs)[2] if op.name == "scan" else []
        sums = [x.outputs[0] for x in body.ops if len(x.outputs) == 1 and is_cheap_elementwise(x)]
        stored = {var for var in (*layers, *sums) if cuts[var] > 1 and is_large(var)}
        ops: list[Op] = []
        names: dict[Atom, Atom] = {}
        for part, variables in (([], layers), *(([x], x.outputs) for x in body.ops)):
            ops.extend(rename(part, names))
            for var in filter(stored.__contains__, variables):
                (names[var],) = splice(ops, stage(in_order, var.aval)[0], [var])
        return Program(body.inputs, ops, [names.get(atom, atom) for atom in body.outputs]) if stored else body

    return None if names_inside(op).isdisjoint(("slice", "split")) else with_each_body(op, graph, "store", change)


@pattern("scan", cpu=True)
def reuse_stacks(op: Op, graph: Graph) -> Match:
    """Write each large stack of results over a stack of the same type that nothing reads after this loop.

    Not in half precision, where a further derivative would take that buffer for a sum of cotangents.
    """
    loop, reused = Loop.of(op), {}
    xs = loop.split(op.inputs)[2]
    room = [x.aval if isinstance(x, Var) and is_private(graph, x) and op.inputs.count(x) == 1 else None for x in xs]
    for index, var in enumerate(loop.split_outputs(op.outputs)[1]):
        if nbytes(var.aval) >= tuning.LOOP_REUSE_BYTES and var.aval in room and not is_half(var.aval):
            reused[index] = room.index(var.aval)
            room[reused[index]] = None
    if not reused or op.body is not None or not may_be_rebuilt(op):
        return None
    find = lambda: Rewrite(op.inputs, staged_for(op, functools.partial(_over_stacks, op, reused), op.inputs, False))
    return remembered(op, graph.context, ("reuse", *reused.items()), find)


def _over_stacks(op: Op, reused: dict[int, int], *operands: Any) -> list[Any]:
    """``reused`` has, by the position of a result among the ``ys``, that of its buffer among the ``xs``."""
    loop = Loop.of(op)
    consts, carry, xs = loop.split(operands)

    def step(state: Any, given: Any) -> Any:
        (carry, buffers), (number, layers) = state, given
        for index, buffer in buffers.items():
            buffers[index], layers[reused[index]] = in_order(buffer, *load([buffer], number))
        carry, ys = loop.split_outputs(loop.body.run(*consts, *carry, *layers))
        for index, buffer in buffers.items():
            (buffers[index],), ys[index] = store([buffer], number, [ys[index]]), None
        return (carry, buffers), ys

    state = carry, {index: xs[position] for index, position in reused.items()}
    others = [None if position in reused.values() else x for position, x in enumerate(xs)]
    (carry, buffers), ys = loop.rebuilt(op, step, consts, state, (lax.iota(int, loop.length), others))
    return [*carry, *(buffers.get(index, y) for index, y in enumerate(ys))]
