"""Calls that were not inlined. Their derivatives are calls too, so a shared function is derived once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ... import _compat
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.program import Op, Program
from ...ir.read import CALLS, callee, program_of
from ..builders import through


def _body(op: Op) -> Program:
    return program_of(callee(op.name, op.params))


def _is_placed(site: Site) -> bool:
    return site.op.name == "jit" and _compat.has_placement(site.params)


def _placed_call(site: Site, program: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any]:
    return lambda *args: _compat.call_placed(site.op.eqn, program.run, args, inputs, outputs)


@built_in("reverse", *CALLS, masks=True, dependencies=through(_body))
def call_reverse(site: Site) -> Callable[..., Any]:
    adjoint = site.adjoint(_body(site.op), site.active, site.cotangents or ())
    if not _is_placed(site):
        return adjoint.as_rule(compiled=True)

    # A cotangent is sharded as its value is.
    inputs, outputs = site.params["in_shardings"], site.params["out_shardings"]
    forward = _placed_call(site, adjoint.forward, inputs, outputs)
    placed = [
        s if hasattr(form, "shape") else None for form, s in zip(adjoint.forms, inputs) for _ in jax.tree.leaves(form)
    ]
    reverse = _placed_call(site, adjoint.reverse, (), placed)

    def rule(*args: Any) -> Any:
        results, residuals = adjoint.run_forward(*args, run=forward)
        return results, functools.partial(adjoint.run_reverse, residuals, run=reverse)

    return rule


@built_in("forward", *CALLS, dependencies=through(_body))
def call_forward(site: Site) -> Callable[..., Any]:
    pushforward = site.pushforward(_body(site.op), site.active, site.wanted)
    if not _is_placed(site):
        return pushforward.as_rule(compiled=True)

    def with_tangents(shardings: Sequence[Any], active: Sequence[bool]) -> list[Any]:
        return [*shardings, *(sharding for sharding, flag in zip(shardings, active) if flag)]

    inputs = with_tangents(site.params["in_shardings"], site.active)
    call = _placed_call(
        site, pushforward.program, inputs, with_tangents(site.params["out_shardings"], pushforward.active)
    )
    return lambda primals, tangents: pushforward.split(call(*primals, *jax.tree.leaves(tangents)))
