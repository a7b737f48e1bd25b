"""When native code is worth it."""

import math
from collections.abc import Iterator, Sequence

from ... import tuning
from ...ir.program import Op, Program
from ...ir.traits import LOOPS, WRITES
from .scalars.arithmetic import FUNCTIONS

_USUAL_STEPS = 32  # of a `while`


def programs_in(op: Op) -> list[Program]:
    """Those of a basic op."""
    if "loop" in op.params:
        return [program for program in (op.params["loop"].body, op.params["loop"].test) if program is not None]
    return list(op.params.get("programs", ()))


def _every_op(program: Program) -> Iterator[Op]:
    for op in program.ops:
        yield op
        for inner in programs_in(op):
            yield from _every_op(inner)


def itemsize(program: Program) -> int:
    """That of the floats in most of its elements."""
    avals = [var.aval for op in _every_op(program) for var in op.outputs if getattr(var.aval.dtype, "kind", "") == "f"]
    return max((4, 8), key=lambda size: sum(aval.size for aval in avals if aval.dtype.itemsize == size))


def left_to_xla(op: Op) -> str | None:
    return None


def overwrites_little(program: Program) -> bool:
    writes = (op for op in _every_op(program) if op.name in WRITES)
    return any(op.inputs[0].aval.size > 8 * max(x.aval.size for x in op.inputs[1:]) + 1024 for op in writes)


def is_worthwhile(programs: Sequence[Program], is_nested: bool) -> bool:
    return tuning.NATIVE_LEAST_GAIN < 0 or any(op.name in LOOPS for each in programs for op in _every_op(each))


def has_callbacks(program: Program) -> bool:
    return any(op.name == "pure_callback" for op in _every_op(program))


def multiply_adds(op: Op) -> int:
    (summed, _), _ = op.params["dimension_numbers"]
    return op.outputs[0].aval.size * math.prod(op.inputs[0].aval.shape[axis] for axis in summed)


def is_network(program: Program) -> bool:
    """Whether it multiplies large matrices."""
    products = (op for op in _every_op(program) if op.name == "dot_general")
    return any(multiply_adds(op) >= max(2**20, 16 * op.outputs[0].aval.size) for op in products)


def work(program: Program) -> int:
    """About how many operations on elements it takes."""
    total = 0
    for op in program.ops:
        steps = (op.params["loop"].length or _USUAL_STEPS) if "loop" in op.params else 1
        size = multiply_adds(op) if op.name == "dot_general" else sum(var.aval.size for var in op.outputs)
        total += steps * sum(map(work, programs_in(op))) or size * (
            FUNCTIONS[op.name].cost if op.name in FUNCTIONS else 1
        )
    return total
