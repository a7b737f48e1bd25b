"""Branches and loops inside ``shard_map`` that each device takes in its own way.

Where such a branch uses a value that all devices hold, the reverse pass must sum that value's cotangent over them.
Done inside the branch, the sum would wait for devices that never come. So the value is marked as varying before the
branch, and the sum follows it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ... import _compat
from ...engine.registry import built_in, pattern
from ...engine.site import Site
from ...errors import MissingRuleError
from ...program.ir import Atom, Const, Op, Program
from ...program.patterns import Graph, Rewrite
from ...program.read import CALLS, program_of
from ...program.stage import stage

Axes = frozenset[Any]


class _CannotRetype(Exception):
    """A custom rule was traced for the types that its arguments had."""


def _divergent_axes(op: Op) -> Axes:
    """The mesh axes along which devices may disagree on what ``op`` runs."""
    if op.name == "cond":
        return op.inputs[0].aval.mat.varying
    return op.params["cond_jaxpr"].out_avals[0].mat.varying if op.name == "while" else frozenset()


def _varying(axes: Axes, values: Sequence[Any]) -> list[Any]:
    return [_compat.pvary(value, tuple(axes - jax.typeof(value).mat.varying)) for value in values]


def _replay(axes: Axes, program: Program, *args: Any) -> list[Any]:
    """Run a program on arguments that vary over more axes than it was traced for. Its results vary over ``axes``."""
    values: dict[Atom, Any] = dict(zip(program.inputs, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else values[atom]

    for op in program.ops:
        operands = [*map(read, op.inputs)]
        is_retyped = any(jax.typeof(x).mat != atom.aval.mat for x, atom in zip(operands, op.inputs))
        values.update(zip(op.outputs, _retyped(axes, op, *operands) if is_retyped else op.run(*operands)))
    return _varying(axes, [*map(read, program.outputs)])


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
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, body = replay(params["cond_jaxpr"], *args[:first]), replay(params["body_jaxpr"], *args[first:second])
        return lax.while_loop(lambda state: test(*state)[0], lambda state: body(*state), _varying(axes, args[second:]))
    if op.name == "scan":
        first, count = _compat.scan_counts(params)

        def step(state: Sequence[Any], row: Sequence[Any]) -> Any:
            results = replay(params["jaxpr"], *args[:first])(*state, *row)
            return results[:count], results[count:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        state, rows = lax.scan(step, _varying(axes, args[first : first + count]), args[first + count :], **options)
        return [*state, *rows]
    if op.name in ("checkpoint", "remat2"):
        return jax.checkpoint(replay(params["jaxpr"]), policy=params["policy"])(*args)
    if op.name in CALLS:
        return replay(*_compat.inner_jaxprs(op))(*args)
    if op.name.startswith(("custom_", "call_hi", "mooncake_")):
        raise _CannotRetype
    return op.run(*_compat.match_varying_axes(*args))


@pattern("cond", "while", fast=False)
def shared_values_vary_first(op: Op, graph: Graph) -> Rewrite | None:
    axes = _divergent_axes(op)
    is_shared = [atom in graph.active and not axes <= atom.aval.mat.varying for atom in op.inputs]
    if not any(is_shared) or not all(axes <= var.aval.mat.varying for var in op.outputs):
        return None

    def function(*args: Any) -> Sequence[Any]:
        return _retyped(axes, op, *(_varying(axes, [x])[0] if shared else x for x, shared in zip(args, is_shared)))

    try:
        program, _ = stage(function, *(atom.aval for atom in op.inputs))
    except _CannotRetype:
        return None
    return Rewrite(op.inputs, program.run)


@built_in("reverse", "pvary", forward=lambda site: None)  # or forward mode would be derived from this, and raise
def no_sum_where_devices_diverge(site: Site) -> None:
    for op, rule in site.context.enclosing:
        # A fast rule has moved ops out of its loop. Those that stayed are enclosed by the loop once more.
        if not rule.fast and (axes := tuple(_divergent_axes(op).intersection(site.params["axes"]))):
            raise MissingRuleError(
                f"A value that all devices hold is used{site.where}, inside a {op.name} that each device takes in its "
                "own way, where its cotangent cannot be summed over them. Before that, replace the value by "
                f"jax.lax.pcast(value, {axes}, to='varying')."
            )
