"""Stopping XLA's CPU back end from fusing where that makes a gradient slower."""

import dataclasses

from ...ad.derivatives import Adjoint
from ...ad.registry import cpu_pass
from ...backends.xla_cpu.barriers import fusion_barrier
from ...ir.program import Atom, Op, Program, nbytes, rename, splice
from ...ir.rewriter import Graph
from ...ir.stage import stage
from ...ir.traits import is_elementwise
from ...rules.control.loops.hints import in_order

_LARGE = 2**19  # bytes
_MOST_OPS = 32


@cpu_pass
def fence_sums(adjoint: Adjoint) -> Adjoint:
    """A large sum takes in the arithmetic before it, even a product, and writes out each constant at full size."""
    forward, reverse = _fenced(adjoint.forward), _fenced(adjoint.reverse)
    is_same = forward is adjoint.forward and reverse is adjoint.reverse
    return adjoint if is_same else dataclasses.replace(adjoint, forward=forward, reverse=reverse)


def _fenced(program: Program) -> Program:
    graph = Graph(program, ())
    ops: list[Op] = []
    for op in program.ops:
        if op.name == "reduce_sum" and _takes_in_too_much(op.inputs[0], graph):
            fenced = splice(ops, stage(fusion_barrier, op.inputs[0].aval)[0], op.inputs, op.source)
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


@cpu_pass
def store_residual_stream(adjoint: Adjoint) -> Adjoint:
    """Have a sum of cotangents stored once, if a product needs it in memory anyway and a later sum adds to it.

    XLA would store it for the product in the shape of a matrix, and compute it again inside the later sum. So each
    layer would repeat all the layers after it, and keep their values alive.
    """
    reverse, graph = adjoint.reverse, Graph(adjoint.reverse, ())

    def feeds_product(user: Op) -> bool:
        return user.name == "dot_general" or (
            user.name == "reshape" and any(map(feeds_product, graph.users(*user.outputs)))
        )

    ops: list[Op] = []
    names: dict[Atom, Atom] = {}
    for op in reverse.ops:
        ops.extend(rename([op], names))
        if op.name == "add" and nbytes((total := op.outputs[0]).aval) >= _LARGE and total.aval.ndim > 2:
            users = graph.users(total)
            if any(map(feeds_product, users)) and any(user.name == "add" for user in users):
                (names[total],) = splice(ops, stage(in_order, total.aval)[0], [total], op.source)
    stored = Program(reverse.inputs, ops, reverse.outputs)
    return dataclasses.replace(adjoint, reverse=stored) if names else adjoint
