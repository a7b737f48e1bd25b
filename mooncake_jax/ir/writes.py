"""Which arrays an op changes in part, at any depth."""

from collections.abc import Sequence
from typing import Any

from .. import tuning
from .loops import Loop
from .program import Atom, Op, Program, Var
from .read import program_of
from .traits import LOOPS, WRITES
from .types import nbytes


def is_small_part(part: Any, whole: Any) -> bool:
    """Whether ``part`` elements out of ``whole`` are few enough to be worth handling on their own."""
    return isinstance(part, int) and isinstance(whole, int) and 4 * part < whole


def is_large(atom: Atom) -> bool:
    return isinstance(atom, Var) and nbytes(atom.aval) >= tuning.IN_PLACE_LEAST_BYTES


def written_by(op: Op) -> Sequence[Atom]:
    """The large operands of which ``op`` may change a part."""
    if op.name in WRITES:
        whole, part = op.inputs[0], op.inputs[1 if op.name == "dynamic_update_slice" else 2]
        return [whole] if is_large(whole) and is_small_part(part.aval.size, whole.aval.size) else []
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
    return {index: index for index in range(len(op.outputs)) if op.name in (*WRITES, "mooncake_in_order")}


def _origins_within(program: Program) -> dict[int, int]:
    sources: dict[Atom, int] = {var: index for index, var in enumerate(program.inputs)}
    for op in program.ops:
        pairs = ((op.outputs[result], op.inputs[operand]) for result, operand in origins(op).items())
        sources.update({new: sources[old] for new, old in pairs if old in sources})
    return {index: sources[atom] for index, atom in enumerate(program.outputs) if atom in sources}
