"""The forward Laplacian of Li and others, "A computational framework for neural network-based variational Monte Carlo
with Forward Laplacian" (2024).

For ``y = g(x)``, the Laplacian of ``y`` is ``g'(x)`` applied to that of ``x``, plus the sum of ``g''(x)[v, v]`` over
the columns ``v`` of the Jacobian of ``x``. ``g'`` is the op's forward rule, and ``g''`` is the derivative of that rule.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

from ... import _compat
from ...ad.activity import bits, wanted_variables
from ...ad.build import build_pushforward
from ...ad.context import Context
from ...ad.derivatives import Decision, Pushforward
from ...ad.registry import has_user_rule
from ...ir.loops import Loop
from ...ir.nests import may_be_rebuilt
from ...ir.program import Atom, Const, Op, Program, Var
from ...ir.read import CALLS, callee, program_of
from ...ir.traits import ELEMENTWISE
from ...ir.types import zeros
from ...rules.control.loops.activity import loop_sources
from ..sparsity.detection import flat
from ..sparsity.facts import Fact
from ..sparsity.moves import Array
from ..sparsity.reach import incidence
from ..sparsity.walk import Walk, nodes_of
from .constants import moving_elements
from .layouts import Layout, narrowed, rearranged, shared, summed_into


@dataclasses.dataclass(frozen=True, eq=False)
class Jet:
    """The derivatives of a value. ``second`` has slots for a Hessian's diagonal, and otherwise one, their sum."""

    layout: Layout
    first: Any
    second: Any  # or `None` for zero
    moves: Any = None  # false at the elements that a selection has made constant, if any has


Jets = Sequence[Jet | None]


class Carrier:
    """Replays programs, with a jet beside each value that depends on the inputs."""

    def __init__(self, context: Context, is_diagonal: bool) -> None:
        self._context, self._is_diagonal = context, is_diagonal
        self._curvatures: dict[Program, Pushforward] = {}
        self.log: list[Any] = []

    def run(
        self, program: Program, args: Sequence[Any], given: Jets, wanted: Sequence[bool], known: Sequence[Fact] = ()
    ) -> tuple[list[Any], Jets]:
        program, active, log = self._context.sweeps.prepare(program, [x is not None for x in given], self._context)
        needed, walk = wanted_variables(program, active, wanted, self._context), Walk()
        values: dict[Atom, Any] = dict(zip(program.inputs, args))
        jets: dict[Atom, Jet | None] = {var: jet for var, jet in zip(program.inputs, given) if var in needed}
        facts: dict[Atom, Fact] = dict(zip(program.inputs, known or map(Fact, program.in_avals)))
        read = lambda atom: atom.value if type(atom) is Const else values[atom]
        self.log += log
        for op in program.ops:
            operands, moving = [*map(read, op.inputs)], [*map(jets.get, op.inputs)]
            about, asked = [walk.read(facts, atom) for atom in op.inputs], [var in needed for var in op.outputs]
            if any(asked) and any(moving):
                with _compat.at_source(op.source), op.eqn.ctx.manager:
                    results, found = self._through(op, operands, moving, asked, about)
                jets.update((var, jet) for var, jet in zip(op.outputs, found) if var in needed)
                facts.update((var, Fact(var.aval)) for var in op.outputs)
            else:
                results = op.run(*operands)
                facts.update(zip(op.outputs, walk.apply(op, about)))
            values.update(zip(op.outputs, results))
        return [*map(read, program.outputs)], [*map(jets.get, program.outputs)]

    def in_layout(self, jet: Jet, new: Layout, matters: Array = np.True_) -> Jet:
        return self._moved(jet, new, lambda x: rearranged(x, jet.layout, new, matters), lambda x: x)

    def _moved(self, jet: Jet, new: Layout, by_slot: Callable[[Any], Any], whole: Callable[[Any], Any]) -> Jet:
        second = None if jet.second is None else (by_slot if self._is_diagonal else whole)(jet.second)
        return Jet(new, by_slot(jet.first), second, jet.moves)

    def _through(
        self, op: Op, args: Sequence[Any], jets: Jets, wanted: Sequence[bool], facts: Sequence[Fact]
    ) -> tuple[Sequence[Any], Jets]:
        is_plain = op.body is None and not has_user_rule(op, self._context.config)
        if is_plain and op.name in CALLS:
            return self.run(program_of(callee(op.name, op.params)), args, jets, wanted, facts)
        if is_plain and (op.name == "scan" or (op.name == "while" and may_be_rebuilt(op))):
            return self._loop(op, args, jets, wanted)
        layouts = [jet.layout for jet in jets if jet]
        is_alike = all(len(x.table) == 1 and np.array_equal(x.table, layouts[0].table) for x in layouts)
        is_elementwise = is_plain and op.name in (*ELEMENTWISE, "select_n")
        if is_elementwise and not is_alike:
            op, args, jets = _broadcast(op, args, jets)
        built = build_pushforward(op, [jet is not None for jet in jets], wanted, self._context)
        self.log.append(Decision(op, built.choice))
        rule = built.derivative
        if is_alike:
            after = [Layout.uniform(layouts[0].table[0], len(var.aval.shape)) for var in op.outputs]
            return self._by_rule(op, rule, args, jets, after)
        parts, count = _elementwise_parts(op, layouts) if is_elementwise else self._parts(rule, jets, facts)
        table, groups = shared(layouts, parts[: len(layouts)], count)
        new = [Layout(table, narrowed(_filled(np.append(groups, -1)[part]))) for part in parts]
        after = new[len(layouts) :]
        if is_plain and op.name == "reduce_sum" and jets[0] and table.shape[1] > 2 * layouts[0].slots:
            into = functools.partial(summed_into, old=layouts[0], new=after[0], axes=op.params["axes"])
            total = self._moved(jets[0], after[0], into, jax.vmap(op.bind))
            moves = None if total.moves is None else total.moves.any(op.params["axes"])
            return op.run(*args), [dataclasses.replace(total, moves=moves)]
        each = iter(zip(new, (part >= 0 for part in parts)))
        return self._by_rule(op, rule, args, [jet and self.in_layout(jet, *next(each)) for jet in jets], after)

    def _curvature(self, rule: Pushforward, jets: Jets) -> Pushforward:
        """From ``(*operands, *tangents, *other tangents)``, the derivative of the rule's tangents by its operands."""
        if (program := rule.program) not in self._curvatures:
            active = [jet is not None for jet in jets] + [False] * (len(program.inputs) - len(jets))
            wanted = [number >= len(rule.active) for number in range(len(program.outputs))]
            self._curvatures[program] = self._context.sweeps.pushforward(program, active, wanted, self._context)
            self.log += self._curvatures[program].log
        return self._curvatures[program]

    def _parts(self, rule: Pushforward, jets: Jets, facts: Sequence[Fact]) -> tuple[list[Array], int]:
        """The op cut into parts that share no element: that of each moving operand's elements, and of each result's."""
        walk, curvature, count = Walk(), self._curvature(rule, jets), len(rule.active)
        seeds = [Fact(aval, walk.graph.fresh(aval.shape)) for aval in rule.program.in_avals[len(jets) :]]
        found, bends = curvature.split(walk.run(curvature.program, [*facts, *seeds, *seeds]))
        pairs = iter(zip(found[count:], bends[count:]))
        results = [
            walk.graph.union([nodes_of(x) for x in next(pairs) if x] if flag else [], x.aval.shape)
            for x, flag in zip(found, rule.active)
        ]
        size = walk.graph.count
        _, labels = csgraph.connected_components(incidence(*walk.graph.edges(), (size, size)), directed=False)
        used, numbers = np.unique(labels[(ends := flat(results))[ends != 0]]), np.full(size, -1)
        numbers[used] = np.arange(len(used))
        return [np.asarray(numbers[labels[nodes]]) for nodes in (*map(nodes_of, seeds), *results)], len(used)

    def _by_rule(self, op: Op, rule: Pushforward, args: Sequence[Any], jets: Jets, after: Sequence[Layout]) -> Any:
        firsts, seconds = [jet and jet.first for jet in jets], [jet and self._second(jet) for jet in jets]
        push, count = jax.vmap(lambda v: rule.run(args, v)[1]), len(rule.active)
        if rule.program.has_effects:
            values, first, second = self._in_one_pass(rule, args, firsts, seconds)
        else:
            # Each run keeps only what is used of it, and the compiler shares the values between them.
            values, first = rule.run(args, jax.tree.map(lambda x: x[0], firsts))[0], push(firsts)
            curvature = self._curvature(rule, jets)
            bend = lambda v: curvature.run([*args, *jax.tree.leaves(v)], v)[1][count:]
            bends = iter(self._collapsed(jax.vmap(bend)(firsts)))
            carried = push(seconds) if any(jet and jet.second is not None for jet in jets) else [None] * count
            second = [_plus(next(bends), x) if flag else None for x, flag in zip(carried, rule.active)]
        is_curved = rule.program.has_effects or any(self._curvature(rule, jets).active)
        moves = moving_elements(op, rule, args, [jet and jet.moves for jet in jets], firsts, is_curved)
        if is_curved and moves[0] is not None:  # the slope at a constant may be infinite
            first, second = jax.tree.map(lambda x: jnp.where(moves[0], x, 0), (first, second))
        return values, [None if each[1] is None else Jet(*each) for each in zip(after, first, second, moves)]

    def _in_one_pass(self, rule: Pushforward, args: Sequence[Any], firsts: Sequence[Any], seconds: Any) -> Any:
        """So that an effect happens once. It costs more, since each slot carries a second derivative of its own."""
        program, count, firsts = rule.program, len(rule.active), jax.tree.leaves(firsts)
        active = [x is not None for x in seconds] + [True] * len(firsts)
        wanted = [number >= count for number in range(len(program.outputs))]
        twice = self._context.sweeps.pushforward(program, active, wanted, self._context)
        self.log += twice.log
        seconds = [jnp.zeros_like(x).at[: len(y)].set(y) for x, y in zip(firsts, jax.tree.leaves(seconds))]

        def each(v: Any, w: Any) -> Any:
            found, pushed = twice.run([*args, *v], [*v, *w])
            return *rule.split(found), rule.split(pushed)[1]

        values, first, second = jax.vmap(each)(firsts, seconds)
        return [x[0] for x in values], first, self._collapsed(second)

    def _second(self, jet: Jet) -> Any:
        return jnp.zeros_like(jet.first[: None if self._is_diagonal else 1]) if jet.second is None else jet.second

    def _collapsed(self, by_slot: Any) -> Any:
        return by_slot if self._is_diagonal else jax.tree.map(lambda x: x.sum(0, keepdims=True), by_slot)

    def _loop(self, op: Op, args: Sequence[Any], jets: Jets, wanted: Sequence[bool]) -> tuple[Sequence[Any], Jets]:
        """It carries the jets too, with a slot for every input that reaches it."""
        loop, inputs = Loop.of(op), functools.reduce(np.union1d, (jet.layout.inputs for jet in jets if jet))
        sources, _ = loop_sources(loop, self._context)
        is_moving = [bool(found & bits(jet is not None for jet in jets)) for found in sources]
        layout = lambda x: Layout.uniform(inputs, jnp.ndim(x))

        def packed(x: Any, jet: Jet | None, is_needed: bool) -> Any:
            if not is_needed:
                return x, None
            jet = self.in_layout(jet, layout(x)) if jet else Jet(layout(x), _no_slopes(x, len(inputs)), None)
            return x, (jet.first, self._second(jet))

        def step(carry: Any, rows: Any) -> Any:
            given = [*consts, *carry, *rows]
            inner = [Jet(layout(x), *pair) if pair else None for x, pair in given]
            asked = [*loop.split(is_moving)[1], *loop.split_outputs(wanted)[1]]
            return loop.split_outputs([*map(packed, *self.run(loop.body, [x for x, _ in given], inner, asked), asked)])

        swapped = lambda each: [(x, pair and tuple(y.swapaxes(0, 1) for y in pair)) for x, pair in each]
        consts, carry, xs = loop.split([*map(packed, args, jets, is_moving)])
        if loop.test is None:
            carry, ys = loop.rebuilt(op, step, (), carry, swapped(xs))
        else:
            goes_on = lambda carry: loop.goes_on([x for x, _ in consts], [x for x, _ in carry])
            carry, ys = jax.lax.while_loop(goes_on, lambda carry: step(carry, ())[0], carry), []
        results = [*carry, *swapped(ys)]
        return [x for x, _ in results], [Jet(layout(x), *pair) if pair else None for x, pair in results]


def _no_slopes(x: Any, slots: int) -> Any:
    return jnp.broadcast_to(zeros(jax.typeof(x)), (slots, *jnp.shape(x)))


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _filled(groups: Array) -> Array:
    """The elements that do not matter take the group of a neighbour, so that fewer axes vary."""
    for axis in reversed(range(groups.ndim)):
        groups = np.where(groups < 0, groups.max(axis, keepdims=True, initial=-1), groups)
    return np.asarray(np.maximum(groups, 0))


def _broadcast(op: Op, args: Sequence[Any], jets: Jets) -> tuple[Op, Sequence[Any], Jets]:
    """An elementwise op with its moving operands at full size, so that each of their elements has a slot of its own."""
    shape = op.outputs[0].aval.shape
    whole = jax.vmap(lambda x: jnp.broadcast_to(x, shape))

    def widened(jet: Jet) -> Jet:
        layout = Layout(jet.layout.table, jet.layout.groups.reshape(jet.layout.groups.shape or (1,) * len(shape)))
        moves = None if jet.moves is None else jnp.broadcast_to(jet.moves, shape)
        return Jet(layout, whole(jet.first), jax.tree.map(whole, jet.second), moves)

    args = [jnp.broadcast_to(x, shape) if jet else x for x, jet in zip(args, jets)]
    return op.rewired([Var(jax.typeof(x)) for x in args], op.outputs), args, [jet and widened(jet) for jet in jets]


def _elementwise_parts(op: Op, layouts: Sequence[Layout]) -> tuple[list[Array], int]:
    """As ``Carrier._parts``, but elements whose operands are in the same groups are one part."""
    part = np.zeros((1,) * op.outputs[0].aval.ndim, int)
    for layout in layouts:
        pairs = part * len(layout.table) + layout.groups
        part = np.asarray(np.unique(pairs, return_inverse=True)[1]).reshape(np.shape(pairs))
    return [part] * (len(layouts) + 1), int(part.max(initial=0)) + 1
