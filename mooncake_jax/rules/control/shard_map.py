"""``shard_map``: its derivative is the derivative of its body, mapped over the same devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import _compat
from ..._compat import Aval
from ...ad.activity import dependencies
from ...ad.context import Context
from ...ad.cotangents import Cotangent, Masked, dense, form_of, masked, settle, unmask
from ...ad.registry import built_in
from ...ad.site import Site
from ...ad.widening import with_float32_sums
from ...ir.nests import inside_mesh
from ...ir.program import Op
from ...ir.read import program_of
from ...ir.stage import stage
from ...ir.types import vary_like
from .divergence import require_true_types
from .retyping import with_true_types


def _through_body(op: Op, context: Context) -> Sequence[int]:
    with op.eqn.ctx.manager:  # reading a loop in the body may trace, and so need the mesh's axes
        return inside_mesh(op, lambda: dependencies(program_of(op.params["jaxpr"]), context))


def _mapped(site: Site, function: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any) -> Callable[..., Any]:
    mapped = _compat.shard_map_like(site.params, function, tuple(in_specs), out_specs)
    return jax.jit(mapped) if site.context.eager else mapped


def _manual_axes(params: Any) -> list[Any]:
    return [axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"]]


def _copied_over(site: Site, spec: Any) -> tuple[Any, ...]:
    """The axes along which every device holds the same value, where types do not track that."""
    if site.params["check_vma"]:
        return ()
    named = {*jax.tree.leaves(spec.partitions), *spec.unreduced}
    return tuple(axis for axis in _manual_axes(site.params) if axis not in named)


def stacked_spec(params: Any, aval: Aval) -> Any:
    """How to keep a value of the body for the reverse pass: each device's own, along a new leading axis."""
    axes, kind = _manual_axes(params), aval.mat
    if not params["check_vma"]:
        return jax.P(tuple(axes))
    varying = tuple(axis for axis in axes if axis in kind.varying)
    return jax.P(varying or None, unreduced=kind.unreduced & set(axes), reduced=kind.reduced & set(axes))


def _with_full_mask(cotangent: Cotangent) -> Cotangent:
    """A mask of the value's own shape, so that one spec serves for both."""
    value, live = unmask(cotangent)
    return cotangent if live is None else Masked(value, jnp.zeros_like(value, bool) | live)


def _keeps_masks(spec: Any) -> bool:
    return not (spec.unreduced or spec.reduced)


@built_in("reverse", "shard_map", masks=True, dependencies=_through_body)
def shard_map_reverse(site: Site) -> Callable[..., Any]:
    body, in_specs, out_specs = program_of(site.params["jaxpr"]), site.params["in_specs"], site.params["out_specs"]
    seed_specs = [spec.to_ct_spec() for spec in out_specs]
    given_forms = list(site.cotangents or ())

    def prepared(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        return [_with_full_mask(c) if _keeps_masks(spec) else unmask(c)[0] for c, spec in zip(cotangents, seed_specs)]

    def local_seed(cotangent: Cotangent, spec: Any, aval: Aval) -> Cotangent:
        # A result that is copied counts once, so the devices share its cotangent.
        copies = math.prod(site.params["mesh"].shape[axis] for axis in _copied_over(site, spec))
        value, live = unmask(cotangent)
        return None if value is None else masked(vary_like(value / copies if copies > 1 else value, aval), live)

    def local_seeds(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        return list(map(local_seed, cotangents, seed_specs, body.out_avals))

    def derive(cotangents: Sequence[Cotangent]) -> Any:
        typed = with_true_types(body)
        require_true_types(site, typed)
        return with_float32_sums(site.adjoint(typed, site.active, form_of(local_seeds(cotangents))))

    adjoint = inside_mesh(site.op, derive, [seed_specs], _traced_forms(prepared, given_forms))
    kept_specs = [in_specs[index] for index in adjoint.kept]
    saved_specs = [stacked_spec(site.params, var.aval) for var in adjoint.saved]

    def forward(*args: Any) -> Any:
        outputs, residuals = adjoint.run_forward(*args)
        return outputs, [lax.expand_dims(value, [0]) for value in residuals[len(adjoint.kept) :]]

    def finished(cotangent: Cotangent, spec: Any, aval: Aval) -> Cotangent:
        if cotangent is None:
            return None
        if axes := _copied_over(site, spec):
            return lax.psum(dense(cotangent, aval), axes)
        return _with_full_mask(settle(cotangent, aval)) if _keeps_masks(spec) else dense(cotangent, aval)

    def reverse(kept: Sequence[Any], saved: Sequence[Any], cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        residuals = [*kept, *(lax.squeeze(value, [0]) for value in saved)]
        return list(map(finished, adjoint.run_reverse(residuals, local_seeds(cotangents)), in_specs, body.in_avals))

    def rule(*args: Any) -> Any:
        outputs, saved = _mapped(site, forward, in_specs, (list(out_specs), saved_specs))(*args)
        pull = _mapped(site, reverse, (kept_specs, saved_specs, seed_specs), [s.to_ct_spec() for s in in_specs])
        return outputs, lambda cotangents: pull([args[index] for index in adjoint.kept], saved, prepared(cotangents))

    return rule


def _traced_forms(function: Callable[..., Any], forms: Any) -> Any:
    program, tree = stage(function, forms)
    return tree.unflatten(program.out_avals)


@built_in("forward", "shard_map", dependencies=_through_body)
def shard_map_forward(site: Site) -> Callable[..., Any]:
    body = program_of(site.params["jaxpr"])
    pushforward = inside_mesh(site.op, lambda: site.pushforward(with_true_types(body), site.active, site.wanted))

    def with_tangents(specs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(specs), [spec.to_tangent_spec() for spec in specs]

    push = _mapped(
        site, pushforward.run, with_tangents(site.params["in_specs"]), with_tangents(site.params["out_specs"])
    )
    return lambda primals, tangents: push(list(primals), list(tangents))
