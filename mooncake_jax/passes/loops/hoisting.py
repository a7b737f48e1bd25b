"""Moving work out of a loop before it is differentiated, so that its derivative is outside the loop too.

What is the same at every step moves in front of the loop. In a ``scan`` on a CPU, a product with invariant weights
moves in front if it does not depend on the carry, and behind if the carry does not depend on it, to become one large
product.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...ad.context import Context
from ...ad.registry import OWNER_PARAM, has_user_rule
from ...backends.xla_cpu.barriers import fusion_barrier
from ...config import Config
from ...ir.graph import Graph
from ...ir.loops import RESERVED, Loop, annotated, invariant_ops, is_free, is_harmless, strides
from ...ir.nests import may_be_rebuilt
from ...ir.program import Atom, Op, Program, Var, dependents, free_variables, prune, replace_ops
from ...ir.read import inner_programs
from ...ir.rewriter import Match, Pattern, Rewrite, pattern, staged_for
from ...ir.traits import LOOPS, is_cheap
from ...ir.types import describe_bytes, is_differentiable, nbytes
from ..simplify.reads import narrowed
from ..stage import Stage, remembered
from .passing import restated
from .weights import split_joined_products, weights_of


def hoisting(corrections: Stage) -> list[Pattern]:
    """The two patterns. The ops that one of the ``corrections`` recognises together move together, or stay."""

    @pattern("scan", cpu=True, frozen=True)
    def hoist_products(op: Op, graph: Graph) -> Match:
        """Not in forward mode, which promises to keep nothing for each step."""
        budget = graph.context.config.loop_memory // 2
        return None if graph.context.mode == "forward" else _hoisted(op, graph, corrections, budget)

    @pattern(*LOOPS)
    def hoist_invariants(op: Op, graph: Graph) -> Match:
        return _hoisted(op, graph, corrections, budget=0)

    return [hoist_products, hoist_invariants]


def _hoisted(op: Op, graph: Graph, corrections: Stage, budget: int) -> Match:
    def find() -> Rewrite | None:
        parts = _Parts.of(op, graph.context, corrections, budget)
        if parts is None or (budget and not parts.stacked_bytes):
            return None
        program, products = parts.program(op), sum(x.name == "dot_general" for x in (*parts.before, *parts.after))
        note = f"moves {len(parts.fixed)} invariant op(s) and {products} product(s) out of the loop"
        if parts.stacked_bytes:
            ops = [annotated(x, **{RESERVED: parts.stacked_bytes}) if x.name == "scan" else x for x in program.ops]
            program = Program(program.inputs, ops, program.outputs)
            note += f", which stack {describe_bytes(parts.stacked_bytes)}"
        return restated(op, program, note)

    # The rule for one of JAX's searches must still know it.
    is_kept = (op.name == "while" or graph.active.isdisjoint(op.outputs)) and not may_be_rebuilt(op)
    return None if is_kept else remembered(op, graph.context, ("hoist", budget), find)


class _WatchedGraph(Graph):
    """Notes the ops that a pattern looks at."""

    seen: set[Op]

    def producer(self, atom: Atom, *names: str) -> Op | None:
        op = super().producer(atom, *names)
        if op is not None:
            self.seen.add(op)
        return op


def _corrected_groups(body: Program, context: Context, corrections: Stage) -> dict[Op, set[Op]]:
    """For each op at which a correction matches, the ops that must stay in sight of it."""
    key = ("corrected groups", context.key)
    if key not in body.memo:
        floats = {atom for atom in dependents(body.ops, body.inputs) if is_differentiable(atom.aval)}
        graph, groups = _WatchedGraph(body, floats, context), body.memo.setdefault(key, {})
        for op, each in itertools.product(body.ops, itertools.chain(*corrections.rounds)):
            graph.seen = set()
            if op.name in each.ops and not floats.isdisjoint(op.outputs) and each.match(op, graph) and graph.seen:
                groups[op] = {op, *graph.seen, *groups.get(op, ())}
    return body.memo[key]


@dataclasses.dataclass(frozen=True)
class _Parts:
    """The ops of a loop's body that are to leave it."""

    loop: Loop
    context: Context
    corrections: Stage
    invariants: Sequence[int]  # the positions of the inputs that never change
    fixed: Sequence[Op]
    grouped: Collection[Op]
    before: Sequence[Op] = ()
    after: Sequence[Op] = ()

    @staticmethod
    def of(op: Op, context: Context, corrections: Stage, budget: int) -> _Parts | None:
        """``None`` if nothing would move. Products do only if what they stack fits in ``budget``."""
        loop = Loop.of(op)
        if loop.length == 0 or any(has_user_rule(other, context.config) for other in (op, *loop.body.ops)):
            return None
        # A view that moved out instead of being read through would be made at each step of an outer loop.
        body = _with_inner_loops_hoisted(narrowed(loop.body, context.config), context, corrections)
        invariants = [*range(loop.const_count), *(i for i, stride in strides(body, loop).items() if not stride)]
        parts = _Parts._fixed(dataclasses.replace(loop, body=body), context, corrections, invariants)
        if budget and not loop.may_be_empty and loop.length > 1:
            with_products = parts._with_products()
            parts = with_products if 0 < with_products.stacked_bytes <= budget else parts
        # Scalar arithmetic is not worth a new trace, but the derivative of `pvary` is a sum across devices.
        is_worthwhile = parts.stacked_bytes or any(op.name == "pvary" or op.outputs[0].aval.shape for op in parts.fixed)
        return parts if is_worthwhile else None

    @staticmethod
    def _fixed(loop: Loop, context: Context, corrections: Stage, invariants: Sequence[int]) -> _Parts:
        given = [loop.body.inputs[index] for index in invariants]

        # A group that is recognised as a whole moves as a whole, or stays.
        groups, could_move = _corrected_groups(loop.body, context, corrections), set(invariant_ops(loop.body, given))
        grouped = {member for op, group in groups.items() if op not in could_move for member in group}

        def may_move(op: Op) -> bool:
            is_safe = not loop.may_be_empty or is_harmless(op)
            return is_safe and not (op in grouped or _loses_precision(op) or _has_custom_pullback(op, context.config))

        fixed = invariant_ops(loop.body, given, may_move)
        return _Parts(loop, context, corrections, invariants, [op for op in fixed if not is_free(op)], grouped)

    @property
    def _invariant_ops(self) -> list[Op]:
        body, fixed = self.loop.body, set(self.fixed)
        return invariant_ops(body, [body.inputs[i] for i in self.invariants], lambda op: op in fixed or is_free(op))

    @property
    def _invariant(self) -> set[Atom]:
        inputs = (self.loop.body.inputs[index] for index in self.invariants)
        return {*inputs, *(var for op in self._invariant_ops for var in op.outputs)}

    @property
    def _weights(self) -> list[Atom | None]:
        invariant = self._invariant
        return [weights_of(op, invariant) for op in (*self.before, *self.after)]

    def _with_products(self) -> _Parts:
        loop = self.loop
        carry = [loop.body.inputs[index] for index in loop.carried if index not in self.invariants]
        body = split_joined_products(loop.body, self._invariant, dependents(loop.body.ops, carry))
        parts = _Parts._fixed(dataclasses.replace(loop, body=body), self.context, self.corrections, self.invariants)
        invariant = parts._invariant
        varying = [op for op in body.ops if invariant.isdisjoint(op.outputs)]
        stays = {op for op in varying if op.has_effects or not (is_cheap(op) or weights_of(op, invariant))}
        stays.update(op for op in varying if op in parts.grouped or _has_custom_pullback(op, self.context.config))
        stays.update(op for op in varying if _loses_precision(op) and not invariant.isdisjoint(op.inputs))

        late = dependents(varying, [*carry, *(var for op in stays for var in op.outputs)])
        products = [op for op in varying if op.name == "dot_general" and op not in stays]
        before = prune(varying, [op.outputs[0] for op in products if op.outputs[0] not in late], keep_effects=False)

        needed = [*body.outputs[: loop.carry_count], *(atom for op in stays for atom in op.inputs)]
        early = {*prune(varying, needed), *before, *stays}
        following = dependents(varying, [op.outputs[0] for op in products if op not in early])
        return dataclasses.replace(parts, before=before, after=[op for op in varying if following & {*op.outputs}])

    @property
    def stacked_bytes(self) -> int:
        """A bound on what the products that move need to keep: their operands, their results and its cotangents."""
        if not self.before and not self.after:
            return 0
        touched = {atom for op in (*self.before, *self.after) for atom in (*op.inputs, *op.outputs)}
        varying = touched.difference(self._invariant, self.loop.split(self.loop.body.inputs)[2])
        return self.loop.length * sum(nbytes(atom.aval) for atom in varying if isinstance(atom, Var))

    def program(self, op: Op) -> Program:
        """The whole loop again, from its operands to its own results."""
        return staged_for(op, lambda *operands: self._run(op, operands), op.inputs, inline=False)

    def _run(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        loop, body = self.loop, self.loop.body
        _, carry_in, xs_in = loop.split(body.inputs)
        carry_out, ys_out = loop.split_outputs(body.outputs)
        consts, carry, xs = loop.split(operands)
        moved = {*self.fixed, *self.before, *self.after}
        # Each part runs its own copy of the ops that are free.
        free = [other for other in self._invariant_ops if other not in moved]
        shared = {body.inputs[index]: operands[index] for index in self.invariants}
        shared.update(_evaluate(self._invariant_ops, shared, [var for other in self.fixed for var in other.outputs]))

        # XLA would fold a transposition of the weights into their gradient, which can halve the speed of that product.
        weights = {atom: fusion_barrier(shared[atom]) for atom in self._weights if atom in shared}

        def for_each_step(ops: Sequence[Op], stacks: dict[Any, Any], outputs: Sequence[Atom]) -> dict[Any, Any]:
            def layer(values: Sequence[Any]) -> list[Any]:
                found = _evaluate([*free, *ops], {**shared, **weights, **dict(zip(stacks, values))}, outputs)
                return [found[atom] for atom in outputs]

            return dict(zip(outputs, jax.vmap(layer)(list(stacks.values())))) if outputs else {}

        stacks: dict[Atom, Any] = dict(zip(xs_in, xs))
        stacks.update(for_each_step(self.before, stacks, [var for other in self.before for var in other.outputs]))
        late = {var for other in self.after for var in other.outputs}
        wanted = [*(y for y in ys_out if y not in late), *free_variables([*free, *self.after], ())]
        stacked = [
            atom for atom in dict.fromkeys(wanted) if atom not in stacks and (atom in ys_out or atom not in shared)
        ]
        inside = [other for other in body.ops if other not in moved]
        read = [var for var in free_variables(prune(inside, [*carry_out, *stacked]), body.outputs) if var in stacks]

        def step(carry: Sequence[Any], xs: Sequence[Any]) -> Any:
            given = {**dict(zip(carry_in, carry)), **shared, **dict(zip(read, xs))}
            found = _evaluate(inside, given, [*carry_out, *stacked], with_effects=True)
            return [found[atom] for atom in carry_out], [found[atom] for atom in stacked]

        carry, ys = loop.rebuilt(op, step, consts, carry, [stacks[var] for var in read])
        stacks.update(zip(stacked, ys))
        stacks.update(for_each_step(self.after, stacks, [y for y in ys_out if y in late]))
        return [*carry, *(stacks[atom] for atom in ys_out)]


def _has_custom_pullback(op: Op, config: Config) -> bool:
    """A user's pullback need not be linear: one that clips must see each step's cotangent, and not their sum."""
    if op.name in ("custom_vjp_call", "call_hi_primitive") or OWNER_PARAM in op.params or has_user_rule(op, config):
        return True
    return any(_has_custom_pullback(inner, config) for body in inner_programs(op) for inner in body.ops)


def _loses_precision(op: Op) -> bool:
    """Were ``w.astype(bfloat16)`` to move out, the steps' cotangents for it would be summed in bfloat16."""

    def bits(atoms: Sequence[Atom]) -> list[int]:
        return [jnp.finfo(x.aval.dtype).bits for x in atoms if isinstance(x, Var) and is_differentiable(x.aval)]

    return any(result < operand for result in bits(op.outputs) for operand in bits(op.inputs))


def _evaluate(
    ops: Sequence[Op], given: dict[Any, Any], outputs: Collection[Atom], with_effects: bool = False
) -> dict[Any, Any]:
    needed = prune(ops, outputs, with_effects)
    inputs = free_variables(needed, outputs)
    return dict(zip(outputs, Program(inputs, needed, list(outputs)).run(*(given[var] for var in inputs))))


def _with_inner_loops_hoisted(body: Program, context: Context, corrections: Stage) -> Program:
    """``body``, with what is invariant in its own loops moved out of them, from where it may move further."""

    def hoisted(op: Op) -> Program | None:
        parts = _Parts.of(op, context, corrections, budget=0) if op.name in LOOPS else None
        return None if parts is None else parts.program(op)

    key = ("hoisted", context.key)
    if key not in body.memo:
        found = replace_ops(body, hoisted)
        body.memo[key] = None if found is body else found
    return body.memo[key] or body
