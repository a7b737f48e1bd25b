"""What ``Config(fast_rules=False)`` does to the kernel ops that rules and ``mj.nn`` use."""

from ..ir.graph import Graph
from ..ir.program import Op
from ..ir.rewriter import Pattern, Rewrite
from ..ops.kernel import KERNEL_OPS, without_implementations


def _reference_body(op: Op, graph: Graph) -> Rewrite | None:
    program = without_implementations(op)
    return None if program is None else Rewrite(op.inputs, program)


reference_body = Pattern("reference_body", KERNEL_OPS.keys(), _reference_body)
