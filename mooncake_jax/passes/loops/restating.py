"""Helpers for the rules that restate a loop in other terms, and differentiate that instead."""

from collections.abc import Callable
from typing import Any

from jax import lax

from ... import _compat
from ...ad.cotangents import is_differentiable, placeholder
from ...ad.registry import has_user_rule
from ...ad.site import Site
from ...config import Config
from ...ir.loops import PASSES, Loop
from ...ir.program import Op, Program
from ...ir.rewriter import rewrite
from ...ir.stage import stage
from ...rules.control.loops.checkpoints import load, store
from ...rules.control.loops.step import step_number
from ..simplify.reads import narrow_read
from .passing import passing


def differentiate_instead(site: Site, program: Program) -> Callable[..., Any]:
    """The reverse rule of a loop, from another program that gives the loop's own results."""
    program = passing(program, site.params.get(PASSES, ()))
    return site.adjoint(program, site.active, site.cotangents or ()).as_rule()


def as_while(op: Op, loop: Loop) -> Program:
    """A ``scan`` as a ``while`` that carries the ``ys``."""
    length = loop.length

    def restated(*operands: Any) -> list[Any]:
        consts, carry, xs = loop.split(operands)

        def step(state: Any) -> Any:
            number, carry, ys = state
            at = length - 1 - number if op.params["reverse"] else number
            carry, new = loop.split_outputs(loop.body.run(*consts, *carry, *load(xs, at)))
            return number + 1, carry, store(ys, at, new)

        ys = [placeholder(_compat.stacked_aval(aval, length)) for aval in loop.split_outputs(loop.body.out_avals)[1]]
        # With `<` for its test, it would be recognised as a scan again.
        _, carry, ys = lax.while_loop(lambda state: state[0] != length, step, (step_number(), carry, ys))
        return [*carry, *ys]

    return stage(restated, *(atom.aval for atom in op.inputs), inline=False)[0]


def narrowed(body: Program, config: Config) -> Program:
    """``body``, reading elements straight from its arrays rather than through views of them."""
    if any(has_user_rule(op, config) for op in body.ops):
        return body
    if "narrowed" not in body.memo:
        floats = {var for op in body.ops for var in op.outputs if is_differentiable(var.aval)}
        found = rewrite(body, floats, lambda op, graph: narrow_read(op, graph) if op.name == "dynamic_slice" else None)
        body.memo["narrowed"] = None if found is body else found
    return body.memo["narrowed"] or body
