"""A value that all devices hold, in a branch or a loop that each takes in its own way: see ``control/retyping``."""

from collections.abc import Sequence
from typing import Any

from ..ir.graph import Graph
from ..ir.program import Op
from ..ir.rewriter import Rewrite, pattern
from ..ir.stage import stage
from ..rules.control.divergence import divergent_axes
from ..rules.control.retyping import CannotRetypeError, retyped, varying


@pattern("cond", "while")
def shared_values_vary_first(op: Op, graph: Graph) -> Rewrite | None:
    axes = divergent_axes(op)
    is_shared = [atom in graph.active and not axes <= atom.aval.mat.varying for atom in op.inputs]
    used = (var for var in op.outputs if graph.users(var) or graph.is_output(var))
    # After `vmap` each example keeps or drops a step by its own test, so all that the loop carries must vary.
    is_mapped = bool(axes) and op.name == "while" and op.params["cond_jaxpr"].out_avals[0].shape != ()
    if not (any(is_shared) or is_mapped) or not all(axes <= var.aval.mat.varying for var in used):
        return None

    def function(*args: Any) -> Sequence[Any]:
        return retyped(axes, op, *(varying(axes, [x])[0] if shared else x for x, shared in zip(args, is_shared)))

    try:
        program, _ = stage(function, *(atom.aval for atom in op.inputs))
    except CannotRetypeError:
        return None
    return Rewrite(op.inputs, program.run)
