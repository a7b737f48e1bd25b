"""Tracing a Python function into a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from .. import _compat
from .._compat import Aval, Jaxpr
from .ir import Program
from .lazy import LazyTrace
from .read import read


def stage(function: Callable[..., Any], *avals: Any, inline: bool = True) -> tuple[Program, PyTreeDef]:
    """Trace ``function`` on pytrees of avals. The program maps their leaves to the leaves of its result."""
    leaves, in_tree = jax.tree.flatten(avals)
    out_trees = []

    def flat(*values: Any) -> list[Any]:
        results, tree = jax.tree.flatten(function(*in_tree.unflatten(values)))
        out_trees.append(tree)
        return results

    return read(*without_refs(*_compat.trace_to_jaxpr(flat, leaves)), inline=inline), out_trees[0]


def stage_user_function(function: Callable[..., Sequence[Any]], args: Sequence[Any], name: str) -> tuple[Program, bool]:
    """Trace the flat function being differentiated, which may look at ``args`` if they are concrete.

    Also returns whether the program will run eagerly, op by op.
    """
    trace = _compat.start_trace(LazyTrace, name)
    trace.know(args)
    jaxpr, consts = _compat.run_trace(trace, function, [jax.typeof(arg) for arg in args])
    trace.finished = True
    return read(*without_refs(jaxpr, consts), eager=trace.eager), trace.eager


def without_refs(jaxpr: Jaxpr, consts: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """Turn mutation into values. A reference from outside is read once, first, and written once, last."""
    if not _compat.uses_refs(jaxpr):
        return jaxpr, consts
    pure = _compat.discharge_refs(_compat.close_jaxpr(jaxpr))
    count = len(jaxpr.outvars)

    def replay(*args: Any) -> list[Any]:
        operands = [*consts, *args]
        is_ref = [_compat.is_ref(jax.typeof(operand)) for operand in operands]
        values = [operand[...] if ref else operand for operand, ref in zip(operands, is_ref)]
        results = _compat.eval_jaxpr(_compat.open_jaxpr(pure), pure.consts, *values)
        refs = [(operand, value) for operand, value, ref in zip(operands, values, is_ref) if ref]
        for (ref, before), after in zip(refs, results[count:], strict=True):
            if after is not before:
                ref[...] = after
        return results[:count]

    avals: list[Aval] = [binder.aval for binder in _compat.binders(jaxpr)[len(consts) :]]
    return _compat.trace_to_jaxpr(replay, avals)
