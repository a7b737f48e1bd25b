"""Tracing a Python function into a program."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from .. import _compat
from .lazy import LazyTrace
from .program import Program
from .read import read
from .refs import without_ref_arguments, without_refs


def stage(function: Callable[..., Any], *avals: Any, inline: bool = True) -> tuple[Program, PyTreeDef]:
    """Trace ``function`` on pytrees of avals. The program maps their leaves to the leaves of its result."""
    leaves, in_tree = jax.tree.flatten(avals)
    out_trees = []

    def flat(*values: Any) -> list[Any]:
        results, tree = jax.tree.flatten(function(*in_tree.unflatten(values)))
        out_trees.append(tree)
        return results

    return read(*without_refs(*_compat.trace_to_jaxpr(flat, leaves)), inline=inline), out_trees[0]


@contextlib.contextmanager
def any_promotion() -> Iterator[None]:
    """Our formulas mix ranks and dtypes on purpose, whatever the user has chosen to forbid in their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def x64_for(program: Program) -> AbstractContextManager[None]:
    """The context in which to differentiate a program that may have a ``jax.enable_x64()`` block."""
    jaxprs = (jaxpr for op in program.ops for jaxpr in _compat.inner_jaxprs(op))
    avals = (*program.in_avals, *(var.aval for op in program.ops for var in op.outputs))
    return _compat.x64_if(_compat.needs_x64(jaxprs, avals))


class UserProgram(NamedTuple):
    program: Program  # takes what each Ref argument holds, and gives the new contents after the function's results
    written: list[int]  # the arguments that are Refs, and have new contents
    eager: bool  # it will be run op by op
    x64: bool  # it has 64-bit values, which the caller's mode would narrow


def stage_user_function(function: Callable[..., Sequence[Any]], args: Sequence[Any], name: str) -> UserProgram:
    """Trace the flat function being differentiated, which may look at ``args`` if they are concrete."""
    trace = _compat.start_trace(LazyTrace, name)
    trace.know(args)
    avals = [jax.typeof(arg) for arg in args]
    jaxpr, consts = _compat.run_trace(trace, _compat.transform_scope("jvp")(function), avals)
    trace.finish()
    _compat.require_no_leaks(trace, trace.is_perturbed)
    x64 = _compat.needs_x64([jaxpr])
    with _compat.x64_if(x64):
        has_refs = any(map(_compat.is_ref, avals))
        pure = without_ref_arguments(jaxpr, consts, args) if has_refs else (*without_refs(jaxpr, consts), [])
        return UserProgram(read(pure[0], pure[1], eager=trace.eager), pure[2], trace.eager, x64)
