"""Two things that XLA's CPU back end does by itself in later versions, and has to be told in JAX 0.10.

It compiles a loop of small steps to one kernel, which is up to fifty times faster than a kernel for each op. Its limit
for "small" is so low that a function's loop is often under it when the loops of its derivative are not. And it may
copy an array that a branch changes in part, though not one that a loop changes.

The op is wrapped in a call that takes its other form only when it is lowered for a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from ... import _compat
from ...ad.cotangents import zeros
from ...ad.site import Site
from ...backends.xla_cpu.waiting import will_be_partitioned
from ...ir.loops import LOOPS
from ...ir.program import Op, Program, replace_ops
from ...ir.read import CPU_FORM, program_of
from ...ir.stage import stage
from ...ir.traits import inner_programs
from ...rules.control.loops.hints import in_order
from ..remat.min_cut import is_cheap
from .in_place import WRITES, is_large, origins, written_by

T = TypeVar("T")

# The kernel is not vectorised as well as separate ones are, and cannot hold the library calls made for large arrays.
_MOST_ELEMENTS = 128
_MOST_FILLED = 2**14
_OTHER_SIMPLE_OPS = {"pow", "reduce_sum", "reduce_max", "reduce_min", "mooncake_batch_max"}


def in_cpu_form(site: Site, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """``function(*args, **kwargs)``, with each of its loops and branches wrapped if that is safe and likely to help."""
    if not _compat.CPU_LOOPS_NEED_HELP or not site.context.fast or site.config.debug:
        return function(*args, **kwargs)
    program, tree = stage(lambda: function(*args, **kwargs), inline=False)
    given = [const for const in program.consts() if const.is_traced]
    return tree.unflatten(replace_ops(program.hoisted(given), _wrapped).run(*(const.value for const in given)))


def _wrapped(op: Op) -> Program | None:
    if op.name in LOOPS and _is_simple(op):
        form = _as_one_kernel
    elif op.name == "cond" and "branches_platforms" not in op.params and _is_plain_op(op) and _changes_in_place(op):
        form = _with_loops_for_branches
    else:
        return None
    avals = [atom.aval for atom in op.inputs]

    def call(*operands: Any) -> Any:
        jaxpr, consts = _compat.trace_to_jaxpr(op.run, avals)
        return _cpu_form_p.bind(*consts, *operands, jaxpr=_compat.close_jaxpr(jaxpr), form=form)

    return stage(call, *avals, inline=False)[0]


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
        return all(aval.size <= _MOST_ELEMENTS for aval in avals[1:-1])
    if op.name in ("dynamic_slice", "slice", "gather"):
        avals = avals[1:]
    most = _MOST_FILLED if op.name == "broadcast_in_dim" else _MOST_ELEMENTS
    return (is_cheap(op) or op.name in _OTHER_SIMPLE_OPS) and all(aval.size <= most for aval in avals)


def _is_plain(aval: _compat.Aval) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or not aval.sharding.mesh.empty or not isinstance(aval.size, int):
        return False
    is_number = aval.dtype in (jnp.float32, jnp.float64, jnp.complex64, jnp.complex128, jnp.int32, jnp.int64)
    return aval.size > 0 and (is_number or aval.dtype == jnp.bool_)


def _as_one_kernel(program: Program, *operands: Any) -> Any:
    # XLA aborts on a kernel with an unused argument. It can leave one unused itself, by moving a constant in or by
    # simplifying the loop. So the arguments go through an opaque call outside the kernel and another inside it, and an
    # extra result keeps the inner one alive.
    def kernel(*values: Any) -> Any:
        alive, *hidden = in_order(True, *values)
        return alive, *program.run(*hidden)

    results = jax.jit(kernel)(*in_order(*operands))
    return set_xla_metadata(results, inlineable="false", xla_cpu_small_call="true")[1:]


def _with_loops_for_branches(program: Program, *operands: Any) -> Any:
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


def _inline(*operands: Any, jaxpr: _compat.Jaxpr, form: Any) -> Any:
    return _compat.eval_jaxpr(_compat.open_jaxpr(jaxpr), (), *operands)


def _lower_for_cpu(context: Any, *operands: Any, jaxpr: _compat.Jaxpr, form: Any) -> Any:
    if will_be_partitioned(context.module_context.axis_context):
        return mlir.lower_fun(_inline)(context, *operands, jaxpr=jaxpr, form=form)
    return mlir.lower_fun(functools.partial(form, program_of(jaxpr)))(context, *operands)


class _Wrapper(_compat.Primitive):
    def bind_with_trace(self, trace: Any, operands: Any, avals: Any, params: Any) -> Any:
        """Any transformation unwraps the op, as what it makes of it may not suit the other form."""
        if isinstance(trace, _compat.JaxprTrace):
            return super().bind_with_trace(trace, operands, avals, params)
        with _compat.set_current_trace(trace):
            return _inline(*operands, **params)


_cpu_form_p = _Wrapper(CPU_FORM)
_cpu_form_p.multiple_results = True
_cpu_form_p.def_abstract_eval(lambda *_, jaxpr, form: jaxpr.out_avals)
_compat.dead_code_rules[_cpu_form_p] = _compat.prune_call
mlir.register_lowering(_cpu_form_p, mlir.lower_fun(_inline))
mlir.register_lowering(_cpu_form_p, _lower_for_cpu, platform="cpu")
