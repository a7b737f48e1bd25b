"""Tracing a Python function into a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from .. import _compat
from .ir import Program
from .lazy import LazyTrace
from .read import read
from .refs import without_refs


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
