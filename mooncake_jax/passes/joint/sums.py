"""Stopping XLA's CPU back end from fusing into a sum where that makes it slower."""

from ... import tuning
from ...backends.xla_cpu.barriers import fusion_barrier
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.traits import is_cheap_elementwise
from ...ir.types import nbytes
from ...ops.hints import in_order

_MOST_OPS = 32


@pattern("reduce_sum", cpu=True, jit=True)
def barrier_before_sum(op: Op, graph: Graph) -> Rewrite | None:
    """A large sum takes in the arithmetic before it, even a product, and writes out each constant at full size."""
    return Rewrite(op.inputs, lambda x: op.bind(fusion_barrier(x))) if _takes_in_too_much(op.inputs[0], graph) else None


def _takes_in_too_much(terms: Atom, graph: Graph) -> bool:
    """Whether the ops that serve only this sum hold a product or several constants."""
    constants, pending = 0, [terms]
    for _ in range(_MOST_OPS):
        if not pending:
            break
        atom = pending.pop()
        op = graph.producer(atom)
        if (
            op is None
            or nbytes(atom.aval) < tuning.BARRIER_LEAST_BYTES
            or len(graph.users(atom)) > 1
            or graph.is_output(atom)
        ):
            continue
        if op.name == "dot_general":
            return atom is not terms
        if is_cheap_elementwise(op) and op.name != "reduce_precision":
            constants += sum(not operand.aval.shape for operand in op.inputs)
            pending.extend(op.inputs)
    return constants > 1


@pattern("add", cpu=True, jit=True)
def store_residual_stream(op: Op, graph: Graph) -> Rewrite | None:
    """Have a sum stored once, if a product needs it in memory anyway and a later sum adds to it.

    XLA would store it for the product in the shape of a matrix, and compute it again inside the later sum. So each
    layer would repeat all the layers after it, and keep their values alive.
    """

    def feeds_product(user: Op) -> bool:
        is_reshaped = user.name == "reshape" and any(map(feeds_product, graph.users(*user.outputs)))
        return user.name == "dot_general" or is_reshaped

    (total,), users = op.outputs, graph.users(*op.outputs)
    if nbytes(total.aval) < tuning.BARRIER_LEAST_BYTES or total.aval.ndim <= 2:
        return None
    is_stream = any(map(feeds_product, users)) and any(user.name == "add" for user in users)
    return Rewrite(op.inputs, lambda *terms: in_order(op.bind(*terms))) if is_stream else None
