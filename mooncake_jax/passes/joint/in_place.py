"""Keeping a write to part of an array from copying all of it.

XLA updates in place only if it can tell that every read of the old array comes first. It cannot when the read's
value is used elsewhere too, and it makes matters worse by fusing copies of reads and writes into later ops. In a
loop that is a copy of the array per step. So each read is put before the write, and tied to it.
"""

import collections
from collections.abc import Mapping, Sequence

from ...ir.graph import Graph
from ...ir.nests import names_inside
from ...ir.program import Atom, Op, Program, rename, splice
from ...ir.rewriter import Match, pattern
from ...ir.stage import stage
from ...ir.traits import LOOPS, WRITES
from ...ir.writes import written_by
from ...ops.hints import in_order
from ..stage import with_each_body


@pattern(*LOOPS, "cond")
def write_in_place(op: Op, graph: Graph) -> Match:
    return None if names_inside(op).isdisjoint(WRITES) else with_each_body(op, graph, "in place", _sequenced)


def _sequenced(program: Program) -> Program:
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
    is_same = not names and ordered == list(program.ops)
    return program if is_same else Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs])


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
