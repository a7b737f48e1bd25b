"""Nested loops as one loop, where an inner ``while`` indexes a large array that the outer loop changes in place.

To run its steps again the inner loop needs that array, so the outer loop would save all of it at every step. A
single loop saves only the elements read. It is a small machine: the code between the starts and ends of the inner
loops is cut into blocks, what passes between blocks is kept in registers, and a counter says which block is next.
Such a large array is called a *table* here.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import _compat, tuning
from ...ad.registry import has_user_rule
from ...config import Config
from ...ir.graph import Graph
from ...ir.loops import Loop, as_while
from ...ir.program import Atom, Op, Program, Var, free_variables, replace_ops, splice
from ...ir.read import program_of
from ...ir.rewriter import Match, NearMiss, pattern, staged_for
from ...ir.traits import LOOPS, READS, WRITES
from ...ir.types import nbytes, placeholder
from ...ir.writes import origins, written_by
from ..simplify.reads import narrowed
from ..stage import remembered
from .passing import opened, restated


@pattern(*LOOPS)
def flatten_loops(op: Op, graph: Graph) -> Match:
    context, avals = graph.context, [atom.aval for atom in op.inputs]
    tables = {_kind(atom) for atom in written_by(op) if _is_table(atom)} if context.mode == "reverse" else None
    if not tables or Loop.of(op).length == 0 or any(_compat.is_ref(a) or not a.sharding.mesh.empty for a in avals):
        return None
    return remembered(op, context, "flatten", lambda: _flattened(op, _Machine(context.config, tables)))


def _flattened(op: Op, machine: _Machine) -> Match:
    inner = list(machine.inner_ops(op))
    if not any(map(machine.is_ragged, inner)) or any(has_user_rule(other, machine.config) for other in inner):
        return None
    if not all(map(_only_indexes, inner)):
        return NearMiss("the loops do more with a large array than index it, which every flattened step would pay for")
    inputs = [Var(atom.aval) for atom in op.inputs]
    outputs = [Var(var.aval) for var in op.outputs[: len(Loop.of(op).body.outputs)]]
    results = machine.add(Program(inputs, [op.rewired(inputs, outputs)], outputs), inputs, ())
    program = staged_for(op, functools.partial(machine.run, inputs, results), inputs, inline=False)
    return restated(op, program, f"runs with its inner loops as one loop of {len(machine.blocks) - 2} blocks")


def _is_table(atom: Atom) -> bool:
    return nbytes(atom.aval) >= tuning.FLATTEN_LEAST_BYTES


def _kind(atom: Atom) -> Any:
    return atom.aval.shape, atom.aval.dtype


def _only_indexes(op: Op) -> bool:
    if op.name in LOOPS:
        loop = Loop.of(op)
        stacks = [*loop.split(op.inputs)[2], *loop.split_outputs(op.outputs)[1]]
        return loop.length != 0 and not any(map(_is_table, stacks))
    if op.name in WRITES or op.name in READS:
        return not any(map(_is_table, [*op.inputs[1:], *(op.outputs if op.name in READS else ())]))
    is_branch = op.name == "cond" and "branches_platforms" not in op.params
    return is_branch or not any(map(_is_table, [*op.inputs, *op.outputs]))


@dataclasses.dataclass(eq=False)
class _Block:
    ops: list[Op] = dataclasses.field(default_factory=list)
    moves: dict[Var, Atom] = dataclasses.field(default_factory=dict)  # assigned all at once, after the ops
    choice: list[Atom] = dataclasses.field(default_factory=list)  # the index into `targets`, if there are several
    targets: Sequence[_Block] = ()

    @property
    def reads(self) -> list[Var]:
        return free_variables(self.ops, [*self.moves.values(), *self.choice])


class _Machine:
    def __init__(self, config: Config, tables: Collection[Any]) -> None:
        self.config, self.tables = config, tables
        self.blocks = [_Block()]
        # A variable is its own register, unless it takes over that of an array which is not needed any more.
        self.registers: dict[Atom, Atom] = {}

    def _register(self, atom: Atom) -> Any:
        return self.registers.get(atom, atom)

    def _bodies(self, op: Op) -> list[Program]:
        branches = op.params["branches"] if op.name == "cond" else ()
        programs = [Loop.of(op).body] if op.name in LOOPS else map(program_of, branches)
        return [narrowed(opened(program), self.config) for program in programs]

    def inner_ops(self, op: Op) -> Iterator[Op]:
        for body in self._bodies(op):
            for inner in body.ops:
                yield inner
                yield from self.inner_ops(inner)

    def is_ragged(self, op: Op) -> bool:
        """Whether ``op`` is, or holds, a ``while`` that takes one of the tables, and so must be cut into blocks."""
        loops = (other for other in (op, *self.inner_ops(op)) if other.name == "while")
        return any(_kind(atom) in self.tables for loop in loops for atom in loop.inputs)

    # ---- cutting a program into blocks

    def add(self, program: Program, args: Sequence[Atom], owned: Collection[Atom]) -> list[Atom]:
        """Append ``program``. Nothing after it reads those of its ``args`` that are ``owned``."""
        ops: list[Op] = []
        results = splice(ops, replace_ops(program, self._scan_as_while), args)
        mine = {*owned, *(var for op in ops for var in op.outputs)}.difference(results)
        last_user = {atom: op for op in ops for atom in op.inputs}
        for op in ops:
            spent = [
                atom for atom in op.inputs if atom in mine and last_user[atom] is op and op.inputs.count(atom) == 1
            ]
            if self.is_ragged(op):
                self._expand(op, spent)
            else:
                self._take_over(op, spent)
                self.blocks[-1].ops.append(op)
        return results

    def _scan_as_while(self, op: Op) -> Program | None:
        if op.name != "scan" or not self.is_ragged(op):
            return None
        return as_while(op, dataclasses.replace(Loop.of(op), body=self._bodies(op)[0]))

    def _take_over(self, op: Op, spent: Collection[Atom]) -> None:
        free = set(filter(_is_table, spent))
        for result, operand in origins(op).items():
            if op.inputs[operand] in free:
                free.remove(op.inputs[operand])
                self.registers[op.outputs[result]] = self._register(op.inputs[operand])

    def _jump(self, moves: Any, choice: Sequence[Atom], targets: Sequence[_Block], following: _Block) -> None:
        block = self.blocks[-1]
        block.moves, block.choice, block.targets = dict(moves), list(choice), targets
        self.blocks.append(following)

    def _expand(self, op: Op, spent: Collection[Atom]) -> None:
        """Append a ``while`` or a ``cond`` as blocks."""
        bodies, after = self._bodies(op), _Block()
        self._take_over(op, spent)
        if op.name == "cond":
            starts = [_Block() for _ in bodies]
            self._jump((), op.inputs[:1], starts, starts[0])
            for body, following in zip(bodies, [*starts[1:], after]):
                self._jump(zip(op.outputs, self.add(body, op.inputs[1:], spent)), (), [after], following)
            return

        loop, start = Loop.of(op), _Block()
        consts, carry, _ = loop.split(op.inputs)
        for following in (start, after):
            goes_on = splice(self.blocks[-1].ops, loop.test, [*consts, *carry])  # type: ignore[arg-type]
            self._jump(zip(op.outputs, carry), goes_on, [after, start], following)
            if following is start:
                carry = self.add(bodies[0], [*consts, *op.outputs], op.outputs)

    # ---- running the blocks

    def run(self, inputs: Sequence[Var], outputs: Sequence[Atom], *operands: Any) -> list[Any]:
        first, *middle, last = self.blocks
        passed = {var for block in self.blocks for var in block.reads}.union(outputs)
        numbers = {block: number for number, block in enumerate(self.blocks)}

        def stores(block: _Block) -> dict[Var, Atom]:
            computed = {var: var for op in block.ops for var in op.outputs if var in passed}
            return {self._register(var): atom for var, atom in (computed | block.moves).items()}

        def execute(block: _Block, values: dict[Any, Any]) -> tuple[Any, list[Any]]:
            stored = list(stores(block).values())
            program = Program(block.reads, block.ops, [*stored, *block.choice])
            results = program.run(*(values[self._register(var)] for var in block.reads))
            targets = [jnp.int32(numbers[target]) for target in block.targets]
            return lax.select_n(results[-1], *targets) if block.choice else targets[0], results[: len(stored)]

        fixed = dict(zip(inputs, operands))
        counter, initial = execute(first, fixed)
        fixed.update(zip(stores(first), initial))
        changing = list(dict.fromkeys(register for block in middle for register in stores(block)))

        def step(state: Any) -> Any:
            counter, values = state[0], fixed | dict(zip(changing, state[1]))
            for block in middle:
                skipped = counter, [values[register] for register in stores(block)]
                run = functools.partial(execute, block, dict(values))
                counter, stored = lax.cond(counter == numbers[block], run, lambda skipped=skipped: skipped)
                values.update(zip(stores(block), stored))
            return counter, [values[register] for register in changing]

        start = [fixed[register] if register in fixed else placeholder(register.aval) for register in changing]
        _, final = lax.while_loop(lambda state: state[0] != numbers[last], step, (counter, start))
        values = fixed | dict(zip(changing, final))
        return [values[self._register(var)] for var in outputs]
