"""Branches and loops inside ``shard_map`` that each device takes in its own way. ``retyping`` prepares them."""

from collections.abc import Sequence
from typing import Any

from ...engine.cotangents import Cotangent
from ...engine.site import Site
from ...errors import MissingRuleError
from ...program.ir import Op

Axes = frozenset[Any]


def divergent_axes(op: Op) -> Axes:
    """The mesh axes along which devices may disagree on what ``op`` runs."""
    if op.name == "cond":
        return op.inputs[0].aval.mat.varying
    return op.params["cond_jaxpr"].out_avals[0].mat.varying if op.name == "while" else frozenset()


def require_no_shared_cotangent(site: Site, forms: Sequence[Cotangent]) -> None:
    """Refuse a divergent op that gives a cotangent, of these ``forms``, to an operand that is still shared."""
    diverging = divergent_axes(site.op)
    for aval, form in zip(site.avals, forms):
        if diverging and form is not None and (axes := tuple(diverging - aval.mat.varying)):
            raise MissingRuleError(
                f"A value that all devices hold, of type {aval.str_short()}, is used inside a {site.op.name}"
                f"{site.where} that each device takes in its own way, where its cotangent cannot be summed over them. "
                f"Before that, replace the value by jax.lax.pcast(value, {axes}, to='varying')."
            )
