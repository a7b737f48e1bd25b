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
from ...ir.loops import Loop
from ...ir.program import Atom, Const, Op, Program
from ...ir.read import CALLS, inner_programs, program_of
from ...ir.scans import rescanned
from ...ir.stage import stage
from ...ir.traits import CHECKPOINTS, LOOPS
from .divergence import Axes, divergent_axes

_HINTS = ("mooncake_in_order", "mooncake_batch_max", "mooncake_is_batched")


class CannotRetypeError(Exception):
    """A custom rule was traced for the types that its arguments had."""


def _hidden_axes(program: Program) -> dict[Op, Axes]:
    """The ops that have, or hold, a result which is used and may differ along axes that its type does not name."""
    if "hidden axes" not in program.memo:
        used = {*program.outputs, *(atom for op in program.ops for atom in op.inputs)}
        found = {}
        for op in program.ops:
            axes = divergent_axes(op)
            own = [axes - var.aval.mat.varying for var in op.outputs if axes and var in used]
            bodies = inner_programs(op) if op.name in ("cond", *LOOPS, *CHECKPOINTS, *CALLS) else ()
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
    except CannotRetypeError:
        return body
    return program if [aval.mat for aval in program.out_avals] == [aval.mat for aval in body.out_avals] else body


def varying(axes: Axes, values: Sequence[Any]) -> list[Any]:
    return [_compat.pvary(value, tuple(axes - jax.typeof(value).mat.varying)) for value in values]


def _replay(axes: Axes, program: Program, *args: Any) -> list[Any]:
    """Run a program on arguments that vary over more axes than it was traced for. Its results vary over ``axes``."""
    return varying(axes, _run_retyped(axes, program, *args))


def _run_retyped(axes: Axes, program: Program, *args: Any) -> list[Any]:
    values: dict[Atom, Any] = dict(zip(program.inputs, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else values[atom]

    for op in program.ops:
        operands = [*map(read, op.inputs)]
        is_retyped = any(jax.typeof(x).mat != atom.aval.mat for x, atom in zip(operands, op.inputs))
        is_retyped |= op in _hidden_axes(program)
        values.update(zip(op.outputs, retyped(axes, op, *operands) if is_retyped else op.run(*operands)))
    return [*map(read, program.outputs)]


def retyped(axes: Axes, op: Op, *args: Any) -> Sequence[Any]:
    params = op.params

    def replay(jaxpr: _compat.Jaxpr, *leading: Any) -> Callable[..., list[Any]]:
        return functools.partial(_replay, axes, program_of(jaxpr), *leading)

    if op.name == "pvary":
        return varying(frozenset(params["axes"]), args)
    if op.name == "cond":
        branches = [replay(branch, *args[1:]) for branch in params["branches"]]
        return _compat.switch(args[0], branches, params.get("branches_platforms"))
    if op.name == "while":
        loop = Loop.of(op)
        assert loop.test is not None
        consts, carry, _ = loop.split(args)
        test, body = (functools.partial(_replay, axes, program, *consts) for program in (loop.test, loop.body))
        return lax.while_loop(lambda state: test(*state)[0], lambda state: body(*state), varying(axes, carry))
    if op.name == "scan":
        consts, carry, xs = Loop.of(op).split(args)
        step = replay(params["jaxpr"])
        return rescanned(params, lambda *values: (step(*values), None), [*consts, *varying(axes, carry), *xs])[0]
    if op.name in CHECKPOINTS:
        return jax.checkpoint(replay(params["jaxpr"]), policy=params["policy"])(*args)
    if op.name in CALLS:
        return replay(*_compat.inner_jaxprs(op))(*args)
    if op.name in _HINTS:
        return op.run(*args)
    if op.name.startswith(("custom_", "call_hi", "mooncake_", "shard_map")):
        raise CannotRetypeError
    return op.run(*_compat.match_varying_axes(*args))
