"""The cost model, over programs of basic ops. ``python -m benchmarks native_sweep`` checks that it loses nowhere.

It estimates, in nanoseconds, how much sooner a kernel would finish than XLA's code for the same ops.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ... import tuning
from ...ir.program import Op, Program
from ...ir.traits import BARRIERS, READS, REARRANGEMENTS, WRITES
from .scalars.arithmetic import FUNCTIONS

USUAL_STEPS = 32  # of a `while`
_DISPATCH = 12  # XLA's time for an op of any size, given that it fuses several into one kernel
# For each 4 bytes of an op's result.
_FUSED = 0.02  # XLA stores more of what lies between ops
_SUMMED = 0.1  # it stores what it is about to sum, too
_BY_LIBRARY = 1.0  # it takes most functions of float64, and circular ones of any float, an element at a time
_GATHERED = 1.0  # for each single element; and it computes anew whatever it has fused into the operand
_TRANSPOSED = -0.5  # its transposes are quicker than a gather or our extra pass
_CROSSING = -0.1  # a value that passes between a kernel and XLA's ops is stored, where it might have been fused
_MULTIPLY_ADD = -0.001  # it is about a tenth faster at a large product with nothing round it
_THROUGH_MEMORY = 200  # in instructions
_FREE = BARRIERS | {"reshape", "squeeze", "transpose", "copy", "stop_gradient"}
_CIRCULAR = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")


def programs_in(op: Op) -> list[Program]:
    if "loop" in op.params:
        return [program for program in (op.params["loop"].body, op.params["loop"].test) if program is not None]
    return list(op.params.get("programs", ()))


def _executed(program: Program, times: float = 1) -> Iterator[tuple[Op, float]]:
    """Each op at any depth, and about how often it runs."""
    for op in program.ops:
        inner = programs_in(op)
        length = op.params["loop"].length if "loop" in op.params else 1 / max(len(inner), 1)
        yield op, times
        for body in inner:
            yield from _executed(body, times * (USUAL_STEPS if length is None else length or 1))


def _words(aval: Any) -> float:
    return aval.size * aval.dtype.itemsize / 4


def _multiply_adds(op: Op) -> int:
    if op.name == "mooncake_convolution":
        g = op.params["contraction"].geometry
        return g.positions * g.elements("filter") * len(op.outputs)
    if op.name != "dot_general":
        return 0
    (summed, _), _ = op.params["dimension_numbers"]
    return op.outputs[0].aval.size * math.prod(op.inputs[0].aval.shape[axis] for axis in summed)


def _gain(op: Op) -> float:
    if programs_in(op) or not op.outputs:
        return _DISPATCH
    result = op.outputs[0].aval
    if op.name == "transpose":
        # Where either last axis is short, the vectors run along another, and it is only a change of names.
        is_long = min(result.shape[-1:] + op.inputs[0].aval.shape[-1:], default=0) >= 8 and result.size > 2**14
        is_turned = is_long and op.params["permutation"][-1] != result.ndim - 1
        return _TRANSPOSED * _words(result) * is_turned
    if op.name == "dot_general":
        is_batch = math.prod(result.shape[: len(op.params["dimension_numbers"][1][0])]) >= 16
        return 4 * _DISPATCH + _multiply_adds(op) * (_FUSED if is_batch else _MULTIPLY_ADD)
    if op.name == "mooncake_convolution":
        return _DISPATCH + _SUMMED * sum(_words(atom.aval) for atom in (*op.inputs, *op.outputs))
    if op.name.startswith("reduce_"):
        return _DISPATCH + _SUMMED * _words(op.inputs[0].aval)
    if op.name in WRITES:
        return _DISPATCH + _SUMMED * max(_words(atom.aval) for atom in op.inputs[1:] or op.inputs)
    if op.name == "gather" and set(op.params["slice_sizes"]) == {1}:
        return _DISPATCH + _GATHERED * result.size
    if op.name == "erf" and result.dtype.itemsize == 4:  # XLA's has half the terms, and a few more ulps of error
        return -0.5 * _words(result)
    is_heavy = op.name in FUNCTIONS and FUNCTIONS[op.name].cost >= 40 and result.dtype.itemsize == 8
    rate = _BY_LIBRARY if is_heavy or op.name in _CIRCULAR else 0 if op.name in REARRANGEMENTS | READS else _FUSED
    return _DISPATCH + rate * _words(result)


def is_worthwhile(programs: Iterable[Program], crossing: Iterable[Any], is_nested: bool) -> bool:
    """``crossing`` has the types that pass to or from XLA's ops. A region that ``is_nested`` may run at every step."""
    ops = [each for program in programs for each in _executed(program)]
    # Between the products of a network, transposes become part of them and the other ops their epilogues.
    is_fused = sum(times for op, times in ops if _is_large_product(op, times)) >= 3
    gain = sum(times * max(_gain(op), 0 if is_fused else -math.inf) for op, times in ops)
    least = tuning.NATIVE_LEAST_GAIN * max(1, len(ops) / tuning.NATIVE_USUAL_OPS) / (4 if is_nested else 1)
    return gain + _CROSSING * sum(map(_words, crossing)) >= least


def copies_too_much(program: Program, copied: int) -> bool:
    """Whether a kernel moves far more than its ops compute, as it would if a loop's write were not in place."""
    ends = sum(atom.aval.size for atom in (*program.inputs, *program.outputs))
    return copied > 8 * (work(program) + ends) + 2**16


def suits_matrices(shape: tuple[int, ...]) -> bool:
    """Whether to factorise these inline. That takes three times LAPACK's arithmetic, in whole vectors and no calls."""
    is_alone = math.prod(shape[:-2]) == 1
    return max(shape[-2:]) < tuning.NATIVE_LARGEST_MATRIX + is_alone


def suits_convolution(contraction: Any) -> bool:
    """Not where a dilated input has too many phases to write out, as in the input's gradient of a patch embedding."""
    g = contraction.geometry
    slid = [g.transposed() if role == "input" else g for role in contraction.results if role != "filter"]
    return all(math.prod(axis.input_dilation for axis in each.axes) <= tuning.NATIVE_MOST_PHASES for each in slid)


def suits_unrolling(steps: int, body: Program) -> bool:
    """Whether a loop is like the stages of a Runge-Kutta step, whose indices are better known beforehand."""
    is_small = all(not programs_in(op) and all(var.aval.size <= 128 for var in op.outputs) for op in body.ops)
    return 0 < steps <= 8 and is_small and steps * len(body.ops) <= tuning.NATIVE_MOST_UNROLLED_OPS


def tiny_side(program: Program) -> int:
    """The longest side of an array that is held as separate numbers.

    Vectors of a few more elements save arithmetic. But to read one that was just written in parts, as the stages of a
    Runge-Kutta step are, waits for a trip through memory.
    """
    gain = 0.0
    for op, times in _executed(program):
        shapes = [atom.aval.shape for atom in (*op.inputs, *op.outputs)]
        size, side = max(map(math.prod, shapes), default=0), max(itertools.chain(*shapes), default=0)
        if programs_in(op) or not tuning.NATIVE_TINY_SIDE < side <= tuning.NATIVE_SHORT_SIDE:
            continue
        if op.name in WRITES and size <= tuning.NATIVE_MOST_UNROLLED:
            gain += times * _THROUGH_MEMORY
        elif op.name not in REARRANGEMENTS | READS | _FREE:
            gain -= times * (_multiply_adds(op) or size * (FUNCTIONS[op.name].cost if op.name in FUNCTIONS else 1))
    return tuning.NATIVE_SHORT_SIDE if gain > 0 else tuning.NATIVE_TINY_SIDE


def overwrites_little(program: Program) -> bool:
    """Whether it writes a small part of a large array, which a kernel would have to copy first."""
    writes = (op for op, _ in _executed(program) if op.name in WRITES and len(op.inputs) > 1)
    return any(op.inputs[0].aval.size > 8 * max(x.aval.size for x in op.inputs[1:]) + 1024 for op in writes)


def itemsize(program: Program) -> int:
    """That of the floats that make up most of its work."""
    counts = {4: 0.0, 8: 0.0}
    for op, times in _executed(program):
        for var in op.outputs:
            if getattr(var.aval.dtype, "kind", "") == "f":
                counts[max(var.aval.dtype.itemsize, 4)] += times * var.aval.size
    return max(counts, key=counts.__getitem__)


def has_callbacks(program: Program) -> bool:
    return any(op.name == "pure_callback" for op, _ in _executed(program))


def _is_large_product(op: Op, times: float) -> bool:
    return bool(op.outputs) and _multiply_adds(op) >= max(2**16, 2**20 / times, 9 * op.outputs[0].aval.size)


def is_network(program: Program) -> bool:
    return any(itertools.starmap(_is_large_product, _executed(program)))


def work(program: Program) -> int:
    """About how many operations on elements it takes."""

    def operations(op: Op) -> int:
        if op.name in _FREE:
            return 0
        size = max(x.aval.size for x in op.inputs[1:]) if op.name in WRITES else sum(x.aval.size for x in op.outputs)
        return _multiply_adds(op) or size * (FUNCTIONS[op.name].cost if op.name in FUNCTIONS else 1)

    return int(sum(times * operations(op) for op, times in _executed(program) if not programs_in(op)))
