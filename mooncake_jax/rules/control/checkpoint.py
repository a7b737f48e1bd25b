"""``jax.checkpoint``: the reverse pass computes again what the policy does not let the forward pass save."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ...engine.activity import dependencies
from ...engine.context import Context
from ...engine.recompute import recompute
from ...engine.registry import built_in
from ...engine.site import Site
from ...program.ir import Op
from ...program.read import program_of


def _through_body(op: Op, context: Context) -> Sequence[int]:
    return dependencies(program_of(op.params["jaxpr"]), context)


def _is_saved(op: Op, policy: Callable[..., Any] | None) -> bool:
    # An extreme is compared with its operand, which may round differently if only that is computed again.
    if policy is None or op.name in ("reduce_max", "reduce_min"):
        return False
    if op.body is not None:
        return any(_is_saved(inner, policy) for inner in op.body.ops)
    verdict = policy(op.eqn.primitive, *(atom.aval for atom in op.inputs), **op.params)
    # Offloading policies answer with markers. What they would move to the host is saved where it is.
    return bool(verdict) and type(verdict).__name__ != "RecomputeType"


@built_in("reverse", "remat2", masks=True, dependencies=_through_body)
def checkpoint_reverse(site: Site) -> Callable[..., Any]:
    adjoint = site.adjoint(program_of(site.params["jaxpr"]), site.active, site.cotangents or ())
    if site.context.linear:  # recomputing would tie the residuals to the tangents
        return adjoint.as_rule()
    policy, barrier = site.params["policy"], site.params["prevent_cse"]
    barrier = any(barrier) if isinstance(barrier, tuple) else barrier
    # The policy knows the user's ops, and not what a fast rule has put in their place.
    saved = {result for step in adjoint.steps if _is_saved(step.op, policy) for result in step.results}
    may_repeat = lambda op: saved.isdisjoint(op.outputs) and not _is_saved(op, policy)
    return recompute(adjoint, may_repeat, barrier=barrier).as_rule()


@built_in("forward", "remat2", dependencies=_through_body)
def checkpoint_forward(site: Site) -> Callable[..., Any]:
    """Still a checkpoint, for the sake of a reverse pass over this one."""
    rule = site.pushforward(program_of(site.params["jaxpr"]), site.active, site.wanted).as_rule()
    prevent_cse = site.params["prevent_cse"]
    return jax.checkpoint(rule, policy=site.params["policy"], prevent_cse=prevent_cse is not False)
