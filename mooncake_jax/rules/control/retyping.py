"""Marking values as varying around the branches and loops that each device takes in its own way.

Where such a branch uses a value that all devices hold, the reverse pass must sum that value's cotangent over them.
Done inside the branch, the sum would wait for devices that never come. So the value is marked as varying before the
branch, and the sum follows it.

JAX types the results of such an op by its branches alone, so one may be typed as shared although it differs between
devices. Its cotangent would then be summed too early, and only one device's copy of it would be saved.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ... import _compat
from ...ad.registry import pattern
from ...ir.loops import LOOPS, Loop
from ...ir.program import Atom, Const, Op, Program
from ...ir.read import CALLS, program_of
from ...ir.rewriter import Graph, Rewrite
from ...ir.scans import scan
from ...ir.stage import stage
from ...ir.traits import inner_programs
from .divergence import Axes, divergent_axes

_CHECKPOINTS = ("checkpoint", "remat2")
_HINTS = ("mooncake_in_order", "mooncake_batch_max", "mooncake_is_batched")


class _CannotRetype(Exception):
    """A custom rule was traced for the types that its arguments had."""


def _hidden_axes(program: Program) -> dict[Op, Axes]:
    """The ops that have, or hold, a result which is used and may differ along axes that its type does not name."""
    if "hidden axes" not in program.memo:
        used = {*program.outputs, *(atom for op in program.ops for atom in op.inputs)}
        found = {}
        for op in program.ops:
            axes = divergent_axes(op)
            own = [axes - var.aval.mat.varying for var in op.outputs if axes and var in used]
            bodies = inner_programs(op) if op.name in ("cond", *LOOPS, *_CHECKPOINTS, *CALLS) else ()
            inner = [hidden for body in bodies for hidden in _hidden_axes(body).values()]
            if hidden := frozenset().union(*own, *inner):
                found[op] = hidden
        program.memo["hidden axes"] = found
    return program.memo["hidden axes"]


def with_true_types(body: Program) -> Program:
    """The body of a ``shard_map``, with all that follows from a divergent op typed as varying, where that can be."""
    if not (axes := frozenset().union(*_hidden_axes(body).values())):
        return body
    try:
        program, _ = stage(functools.partial(_run_retyped, axes, body), *body.in_avals, inline=False)
    except _CannotRetype:
        return body
    return program if [aval.mat for aval in program.out_avals] == [aval.mat for aval in body.out_avals] else body


def _varying(axes: Axes, values: Sequence[Any]) -> list[Any]:
    return [_compat.pvary(value, tuple(axes - jax.typeof(value).mat.varying)) for value in values]


def _replay(axes: Axes, program: Program, *args: Any) -> list[Any]:
    """Run a program on arguments that vary over more axes than it was traced for. Its results vary over ``axes``."""
    return _varying(axes, _run_retyped(axes, program, *args))


def _run_retyped(axes: Axes, program: Program, *args: Any) -> list[Any]:
    values: dict[Atom, Any] = dict(zip(program.inputs, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else values[atom]

    for op in program.ops:
        operands = [*map(read, op.inputs)]
        is_retyped = any(jax.typeof(x).mat != atom.aval.mat for x, atom in zip(operands, op.inputs))
        is_retyped |= op in _hidden_axes(program)
        values.update(zip(op.outputs, _retyped(axes, op, *operands) if is_retyped else op.run(*operands)))
    return [*map(read, program.outputs)]


def _retyped(axes: Axes, op: Op, *args: Any) -> Sequence[Any]:
    params = op.params

    def replay(jaxpr: _compat.Jaxpr, *leading: Any) -> Callable[..., list[Any]]:
        return functools.partial(_replay, axes, program_of(jaxpr), *leading)

    if op.name == "pvary":
        return _varying(frozenset(params["axes"]), args)
    if op.name == "cond":
        branches = [replay(branch, *args[1:]) for branch in params["branches"]]
        return _compat.switch(args[0], branches, params.get("branches_platforms"))
    if op.name == "while":
        loop = Loop.of(op)
        assert loop.test is not None
        consts, carry, _ = loop.split(args)
        test, body = (functools.partial(_replay, axes, program, *consts) for program in (loop.test, loop.body))
        return lax.while_loop(lambda state: test(*state)[0], lambda state: body(*state), _varying(axes, carry))
    if op.name == "scan":
        first, count = _compat.scan_counts(params)

        def step(state: Sequence[Any], row: Sequence[Any]) -> Any:
            results = replay(params["jaxpr"], *args[:first])(*state, *row)
            return results[:count], results[count:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        state, rows = scan(step, _varying(axes, args[first : first + count]), args[first + count :], **options)
        return [*state, *rows]
    if op.name in _CHECKPOINTS:
        return jax.checkpoint(replay(params["jaxpr"]), policy=params["policy"])(*args)
    if op.name in CALLS:
        return replay(*_compat.inner_jaxprs(op))(*args)
    if op.name in _HINTS:
        return op.run(*args)
    if op.name.startswith(("custom_", "call_hi", "mooncake_", "shard_map")):
        raise _CannotRetype
    return op.run(*_compat.match_varying_axes(*args))


@pattern("cond", "while", fast=False)
def shared_values_vary_first(op: Op, graph: Graph) -> Rewrite | None:
    axes = divergent_axes(op)
    is_shared = [atom in graph.active and not axes <= atom.aval.mat.varying for atom in op.inputs]
    used = (var for var in op.outputs if graph.users(var) or graph.is_output(var))
    # After `vmap` each example keeps or drops a step by its own test, so all that the loop carries must vary.
    is_mapped = bool(axes) and op.name == "while" and op.params["cond_jaxpr"].out_avals[0].shape != ()
    if not (any(is_shared) or is_mapped) or not all(axes <= var.aval.mat.varying for var in used):
        return None

    def function(*args: Any) -> Sequence[Any]:
        return _retyped(axes, op, *(_varying(axes, [x])[0] if shared else x for x, shared in zip(args, is_shared)))

    try:
        program, _ = stage(function, *(atom.aval for atom in op.inputs))
    except _CannotRetype:
        return None
    return Rewrite(op.inputs, program.run)
