"""Two forms in which the XLA of JAX 0.10 runs loops and branches as well as later versions do by themselves."""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from ...ir.program import Op, Program, replace_ops
from ...ir.read import program_of
from ...ir.stage import stage
from ...ir.types import zeros
from ...ir.writes import is_large, origins
from ...target import Target
from .barriers import in_order


def as_one_kernel(target: Target, program: Program, *operands: Any) -> Any:
    """A loop of small steps as one kernel, which is up to fifty times faster than a kernel for each op."""

    # XLA aborts on a kernel with an unused argument. It can leave one unused itself, by moving a constant in or by
    # simplifying the loop. So the arguments go through an opaque call outside the kernel and another inside it, and an
    # extra result keeps the inner one alive.
    def kernel(*values: Any) -> Any:
        alive, *hidden = in_order(target, True, *values)
        return alive, *program.run(*hidden)

    results = jax.jit(kernel)(*in_order(target, *operands))
    return set_xla_metadata(results, inlineable="false", xla_cpu_small_call="true")[1:]


def with_loops_for_branches(target: Target, program: Program, *operands: Any) -> Any:
    """XLA may copy an array that a branch changes in part, though not one that a loop changes."""

    def replacement(op: Op) -> Program | None:
        if op.name != "cond":
            return None
        return stage(functools.partial(_branch_by_loops, op), *(atom.aval for atom in op.inputs), inline=False)[0]

    return replace_ops(program, replacement).run(*operands)


def _branch_by_loops(op: Op, *args: Any) -> list[Any]:
    """Each branch is a loop of one step or none. Until one has run, the results hold the arrays that it changes."""
    held = {operand: result for result, operand in origins(op).items() if is_large(op.outputs[result])}
    results = [zeros(var.aval) for var in op.outputs]
    for operand, result in held.items():
        results[result] = args[operand]

    def run(branch: Program, state: Any) -> Any:
        operands = (state[1][held[index]] if index in held else arg for index, arg in enumerate(args[1:], 1))
        return False, branch.run(*operands)

    for number, branch in enumerate(map(program_of, op.params["branches"])):
        _, results = lax.while_loop(
            lambda state: state[0], functools.partial(run, branch), (args[0] == number, results)
        )
    return results
