"""Taking apart a derivative that was joined for two platforms, or every further order would double it."""

from ..ir.graph import Graph
from ..ir.program import Op
from ..ir.read import program_of
from ..ir.rewriter import Rewrite, pattern


def _branch(op: Op, index: int) -> Rewrite | None:
    if op.params.get("branches_platforms") != (("cpu",), None):
        return None
    return Rewrite(op.inputs[1:], program_of(op.params["branches"][index]))


@pattern("cond", cpu=True)
def cpu_branch(op: Op, graph: Graph) -> Rewrite | None:
    return _branch(op, 0)


@pattern("cond")
def other_branch(op: Op, graph: Graph) -> Rewrite | None:
    return _branch(op, 1)
