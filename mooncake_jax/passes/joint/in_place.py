"""Keeping a write to part of an array from copying all of it.

XLA updates in place only if it can tell that every read of the old array comes first. It cannot when the read's
value is used elsewhere too, and it makes matters worse by fusing copies of reads and writes into later ops. In a
loop that is a copy of the array per step. So each read is put before the write, and tied to it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ...ad.places import is_small_part
from ...ir.loops import LOOPS, Loop
from ...ir.program import Atom, Op, Program, Var, nbytes, rename, splice
from ...ir.read import CPU_FORM, program_of
from ...ir.stage import stage
from ...rules.control.loops.hints import in_order

# Copying an array smaller than this costs no more than avoiding it would.
_LARGE_BYTES = 512

WRITES = ("dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


def is_large(atom: Atom) -> bool:
    return isinstance(atom, Var) and nbytes(atom.aval) >= _LARGE_BYTES


def written_by(op: Op) -> Sequence[Atom]:
    """The large operands of which ``op`` may change a part."""
    if op.name in WRITES:
        whole, part = op.inputs[0], op.inputs[1 if op.name == "dynamic_update_slice" else 2]
        return [whole] if is_large(whole) and is_small_part(part.aval.size, whole.aval.size) else []
    if op.name == CPU_FORM:
        return [op.inputs[index] for index in written_inputs(program_of(op.params["jaxpr"]))]
    if op.name not in (*LOOPS, "cond") or not any(map(is_large, op.inputs)):
        return []
    if op.name in LOOPS:
        loop = Loop.of(op)
        return [op.inputs[index] for index in written_inputs(loop.body) if index in loop.carried]
    branches = map(program_of, op.params["branches"])
    return [op.inputs[1 + index] for index in sorted({i for body in branches for i in written_inputs(body)})]


def written_inputs(program: Program) -> list[int]:
    """The positions of the inputs of which ``program`` may change a part."""
    if "written" not in program.memo:
        written: set[Atom] = set()
        for op in reversed(program.ops):
            written.update(written_by(op))
            if op.name == "mooncake_in_order":
                written.update(atom for atom, var in zip(op.inputs, op.outputs) if var in written)
        program.memo["written"] = [index for index, var in enumerate(program.inputs) if var in written]
    return program.memo["written"]


def origins(op: Op) -> dict[int, int]:
    """For each result that is an operand, perhaps changed in place, the position of that operand."""
    if op.name in LOOPS:
        return dict(enumerate(Loop.of(op).carried))
    if op.name == "cond":
        each = (_origins_within(program_of(branch)) for branch in op.params["branches"])
        return {result: 1 + operand for found in each for result, operand in found.items()}
    if op.name == CPU_FORM:
        return _origins_within(program_of(op.params["jaxpr"]))
    return {index: index for index in range(len(op.outputs)) if op.name in (*WRITES, "mooncake_in_order")}


def _origins_within(program: Program) -> dict[int, int]:
    sources: dict[Atom, int] = {var: index for index, var in enumerate(program.inputs)}
    for op in program.ops:
        pairs = ((op.outputs[result], op.inputs[operand]) for result, operand in origins(op).items())
        sources.update({new: sources[old] for new, old in pairs if old in sources})
    return {index: sources[atom] for index, atom in enumerate(program.outputs) if atom in sources}


def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` of pytrees of arrays, in a form that XLA runs in place."""

    def ordered(*args: Any) -> Any:
        program, tree = stage(function, *jax.tree.map(jax.typeof, args), inline=False)
        return tree.unflatten(sequenced(program).run(*jax.tree.leaves(args)))

    return ordered


def sequenced(program: Program) -> Program:
    """The same program, in a form that XLA runs in place."""
    writers = {atom: op for op in program.ops for atom in written_by(op)}
    if not writers:
        return program
    ordered = _writes_last(program.ops, {op for op in writers.values() if not op.has_effects})
    users: dict[Atom, list[Op | None]] = collections.defaultdict(list)
    for op in ordered:
        for atom in dict.fromkeys(op.inputs):
            users[atom].append(op)
    for atom in program.outputs:
        users[atom].append(None)

    ops: list[Op] = []
    names: dict[Atom, Atom] = {}

    def tie(atoms: Sequence[Atom]) -> None:
        hint, _ = stage(in_order, *(atom.aval for atom in atoms))
        names.update(zip(atoms, splice(ops, hint, [names.get(atom, atom) for atom in atoms])))

    for op in ordered:
        ops.extend(rename([op], names))
        written = [atom for atom in op.inputs if writers.get(atom) is op]
        for atom in written:
            writers.pop(atom, None)
        waiting = [atom for atom in dict.fromkeys(op.inputs) if atom in writers]
        results = [var for var in op.outputs if users[var]]
        if results and any(not _leads_only_to(op, writers[atom], users) for atom in waiting):
            tie([*waiting, *results])
        elif written and op.name in WRITES and set(users[op.outputs[0]]) - {None, writers.get(op.outputs[0])}:
            tie(op.outputs)
    return Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs])


def _writes_last(ops: Sequence[Op], writes: set[Op]) -> list[Op]:
    """The ops, with each of ``writes`` put off until something needs its result."""
    ordered: list[Op] = []
    delayed: dict[Atom, Op] = {}

    def release(atoms: Sequence[Atom]) -> None:
        for atom in atoms:
            if (write := delayed.get(atom)) is not None:
                ordered.append(write)
                for var in write.outputs:
                    del delayed[var]

    for op in ops:
        release(op.inputs)
        if op in writes:
            delayed.update(dict.fromkeys(op.outputs, op))
        else:
            ordered.append(op)
    release(list(delayed))
    return ordered


def _leads_only_to(read: Op, write: Op, users: Mapping[Atom, Sequence[Op | None]]) -> bool:
    """Whether the write is the one use of what was read, as in ``x[i] += 1``, which XLA gets right by itself."""
    op: Op | None = read
    while op is not None and op is not write:
        following = [user for var in op.outputs for user in users[var]]
        op = following[0] if len(following) == 1 else None
    return op is write and write.name in WRITES
