"""Branches and loops inside ``shard_map`` that each device takes in its own way. ``retyping`` prepares them.

Such an op is *divergent*. A value is *shared* if its type says that every device holds the same one.
"""

from collections.abc import Sequence
from typing import Any

from ...ad.activity import active_variables
from ...ad.cotangents import Cotangent
from ...ad.site import Site
from ...errors import MissingRuleError
from ...ir.program import Atom, Op, Program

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


def require_true_types(site: Site, body: Program) -> None:
    """Refuse a ``shard_map`` in which an active value follows from a divergent op, and is still typed as shared."""
    if not any(map(divergent_axes, body.ops)):
        return
    active = active_variables(body, site.active, site.context)
    hidden: dict[Atom, Axes] = {}
    for op in body.ops:
        inherited = frozenset().union(*(hidden[atom] for atom in op.inputs if atom in hidden))
        if not (axes := inherited | divergent_axes(op)):
            continue
        hidden.update((var, axes - var.aval.mat.varying) for var in op.outputs)
        # A divergent op's own results are left to its rule, which knows whether they are wanted.
        if inherited and (wrong := [var for var in op.outputs if hidden[var] and var in active]):
            raise MissingRuleError(
                f"The result of {op.name}{site.context.locate(op)} is typed as the same on all devices, but follows "
                "from a branch or a loop that each device takes in its own way. Replace the results of that by "
                f"jax.lax.pcast(result, {tuple(hidden[wrong[0]])}, to='varying')."
            )
