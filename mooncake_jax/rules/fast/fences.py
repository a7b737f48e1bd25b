"""Keeping a large sum from taking in more than it can run quickly.

On a CPU such a sum is a library call, which takes in the arithmetic before it, and even a product. It then writes out
every constant of that arithmetic at full size.
"""

import dataclasses

from ...engine.derivatives import Adjoint
from ...engine.registry import cpu_pass
from ...kernels.fusion import fence
from ...program.costs import is_elementwise
from ...program.ir import Atom, Op, Program, nbytes, splice
from ...program.patterns import Graph
from ...program.stage import stage

_LARGE = 2**19  # bytes
_MOST_OPS = 32


@cpu_pass
def fence_sums(adjoint: Adjoint) -> Adjoint:
    forward, reverse = _fenced(adjoint.forward), _fenced(adjoint.reverse)
    is_same = forward is adjoint.forward and reverse is adjoint.reverse
    return adjoint if is_same else dataclasses.replace(adjoint, forward=forward, reverse=reverse)


def _fenced(program: Program) -> Program:
    graph = Graph(program, ())
    ops: list[Op] = []
    for op in program.ops:
        if op.name == "reduce_sum" and _takes_in_too_much(op.inputs[0], graph):
            fenced = splice(ops, stage(fence, op.inputs[0].aval)[0], op.inputs, op.source)
            ops.append(op.rewired(fenced, op.outputs))
        else:
            ops.append(op)
    return program if len(ops) == len(program.ops) else Program(program.inputs, ops, program.outputs)


def _takes_in_too_much(terms: Atom, graph: Graph) -> bool:
    """Whether the ops that serve only this sum hold a product or several constants."""
    constants, pending = 0, [terms]
    for _ in range(_MOST_OPS):
        if not pending:
            break
        atom = pending.pop()
        op = graph.producer(atom)
        if op is None or nbytes(atom.aval) < _LARGE or len(graph.users(atom)) > 1 or graph.is_output(atom):
            continue
        if op.name == "dot_general":
            return atom is not terms
        if is_elementwise(op) and op.name != "reduce_precision":
            constants += sum(not operand.aval.shape for operand in op.inputs)
            pending.extend(op.inputs)
    return constants > 1
