"""Two things that XLA's CPU back end does by itself in later versions, and has to be told in JAX 0.10.

It compiles a loop of small steps to one kernel. Its limit for "small" is so low that a function's loop is often under
it when the loops of its derivative are not. And it may copy an array that a branch changes in part.
"""

import functools

import jax
import jax.numpy as jnp

from ... import _compat, tuning
from ...backends.xla_cpu.loops import as_one_kernel, with_loops_for_branches
from ...ir.graph import Graph
from ...ir.nests import may_be_rebuilt
from ...ir.program import Op
from ...ir.read import CPU_FORM, inner_programs
from ...ir.rewriter import Match, Rewrite, pattern, staged_for
from ...ir.traits import LOOPS, WRITES, is_cheap
from ...ir.writes import origins, written_by
from ...ops.loops import in_cpu_form
from ..stage import remembered

_OTHER_SIMPLE_OPS = {"pow", "reduce_sum", "reduce_max", "reduce_min", "mooncake_batch_max"}


@pattern(*LOOPS, "cond")
def help_older_xla(op: Op, graph: Graph) -> Match:
    context = graph.context
    if context.target.xla.compiles_small_loops or context.config.debug or not may_be_rebuilt(op):
        return None

    def find() -> Rewrite | None:
        if op.name == "cond":
            form = with_loops_for_branches if _is_plain_op(op) and _changes_in_place(op) else None
        else:
            form = as_one_kernel if _is_simple(op) else None
        return form and Rewrite(op.inputs, staged_for(op, functools.partial(in_cpu_form, op, form), op.inputs, False))

    return remembered(op, context, "older XLA", find)


def _changes_in_place(op: Op) -> bool:
    return any(op.inputs[operand] in written_by(op) for operand in origins(op).values())


def _is_plain_op(op: Op) -> bool:
    return not op.eqn.effects and all(_is_plain(atom.aval) for atom in (*op.inputs, *op.outputs))


def _is_simple(op: Op) -> bool:
    avals = [atom.aval for atom in (*op.inputs, *op.outputs)]
    if not _is_plain_op(op):
        return False
    if op.name in (*LOOPS, "cond", "jit", CPU_FORM):
        return all(_is_simple(inner) for body in inner_programs(op) for inner in body.ops)
    if op.name == "mooncake_in_order" or (op.name == "select_n" and not avals[0].shape):
        return True  # the second is `unless_finished`, which XLA removes
    if op.name in (*WRITES, "gather") and op.name != "dynamic_update_slice" and avals[1].size > avals[1].shape[-1]:
        return False  # only with a single index does it become a slice
    if op.name in WRITES:
        return all(aval.size <= tuning.ONE_KERNEL_MOST_ELEMENTS for aval in avals[1:-1])
    if op.name in ("dynamic_slice", "slice", "gather"):
        avals = avals[1:]
    most = tuning.ONE_KERNEL_MOST_FILLED if op.name == "broadcast_in_dim" else tuning.ONE_KERNEL_MOST_ELEMENTS
    return (is_cheap(op) or op.name in _OTHER_SIMPLE_OPS) and all(aval.size <= most for aval in avals)


def _is_plain(aval: _compat.Aval) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or not aval.sharding.mesh.empty or not isinstance(aval.size, int):
        return False
    is_number = aval.dtype in (jnp.float32, jnp.float64, jnp.complex64, jnp.complex128, jnp.int32, jnp.int64)
    return aval.size > 0 and (is_number or aval.dtype == jnp.bool_)
