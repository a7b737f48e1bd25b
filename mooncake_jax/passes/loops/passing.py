"""Letting an inner loop add into the cotangent buffer of the loop around it.

The cotangent of an array that a loop only reads is accumulated in a buffer of the array's size. An inner loop would
start one from zeros at every outer step. So it is made to return that array too, unchanged, and what follows reads
the one it returned. The cotangent of that extra output is then the buffer so far, and the inner loop goes on with it.
"""

from collections.abc import Sequence

from ... import _compat
from ...ir.loops import PASSES, Loop, annotated
from ...ir.program import Atom, Op, Program, rename, replace_ops
from ...ir.read import CALLS, callee, program_of
from ...ir.rewriter import Rewrite
from ...ir.traits import LOOPS, WRITES
from ...ir.types import is_differentiable
from ...ir.writes import is_large

# Shared calls are opened up only while the body stays below this many ops.
_INLINED_OPS = 5000


def read_by_loops(program: Program) -> list[int]:
    """The positions of the large inputs that a loop in ``program`` takes as constants."""
    if "read by loops" not in program.memo:
        read = {op.inputs[index] for op in opened(program).ops for index in _passable(op)}
        program.memo["read by loops"] = [index for index, var in enumerate(program.inputs) if var in read]
    return program.memo["read by loops"]


def passing(program: Program, passed: Sequence[int]) -> Program:
    """``program`` with arrays passed through its loops, and returning, last, its inputs at the positions ``passed``."""
    key = ("passing", *passed)
    if key not in program.memo:
        flat = opened(program)
        ops: list[Op] = []
        names: dict[Atom, Atom] = {}
        for op in flat.ops:
            ops.extend(rename([op], names))
            if positions := _passable(op):
                ops[-1] = annotated(ops[-1], **{PASSES: positions})
                names.update(zip((op.inputs[index] for index in positions), ops[-1].outputs[len(op.outputs) :]))
        outputs = [names.get(atom, atom) for atom in (*flat.outputs, *(program.inputs[index] for index in passed))]
        program.memo[key] = Program(program.inputs, ops, outputs)
    return program.memo[key]


def _passable(op: Op) -> tuple[int, ...]:
    if op.name in ("while", "cond") and any(atom.aval.sharding.mesh.manual_axes for atom in op.inputs):
        return ()  # devices may take it in different ways, and then it is rewritten
    if op.name in LOOPS:
        positions: Sequence[int] = range(Loop.of(op).const_count)
    elif op.name == "cond":
        positions = sorted({1 + i for jaxpr in op.params["branches"] for i in read_by_loops(program_of(jaxpr))})
    else:
        return ()
    arrays = {op.inputs[index]: index for index in positions}
    return tuple(index for atom, index in arrays.items() if is_large(atom) and is_differentiable(atom.aval))


def opened(program: Program) -> Program:
    """The program with those calls inlined that hide a loop over a large array, or a write to one."""
    if "opened" not in program.memo:
        inlined = replace_ops(program, _hidden_body)
        program.memo["opened"] = inlined if inlined is not program and len(inlined.ops) <= _INLINED_OPS else None
    return program.memo["opened"] or program


def _hidden_body(op: Op) -> Program | None:
    if op.name not in CALLS or not any(map(is_large, op.inputs)):
        return None
    if op.name == "jit" and _compat.has_placement(op.params):
        return None
    called = opened(program_of(callee(op.name, op.params)))
    return called if any(inner.name in (*LOOPS, *WRITES, "cond") for inner in called.ops) else None


def restated(op: Op, program: Program, note: str) -> Rewrite:
    """A loop as another ``program``, which gives the loop's own results and none that it passes."""
    return Rewrite(op.inputs, passing(program, op.params[PASSES]) if PASSES in op.params else program, note)
