"""``dot_general``: matrix products and every other contraction of two arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ad.cotangents import Cotangent, keep_live, masked, unmask
from ..ad.define import bilinear
from ..ad.site import Site
from ..ir.products import Side, sides
from ..ir.types import cast, sharding_of


def _pull(site: Site, cotangent: Cotangent, other: Any, index: int) -> Cotangent:
    """The cotangent of operand ``index``: that of the result, contracted with the other over its free axes."""
    aval = site.avals[index]
    both_sides = sides(site.params["dimension_numbers"], [operand.ndim for operand in site.avals])
    mine, theirs = both_sides[index], both_sides[1 - index]
    t, live = unmask(cotangent)
    batch = range(len(mine.batch))

    # Only a mask of whole rows or columns is followed. Any other would cost as much as the product itself.
    if (dead_rows := _mask_for(live, theirs, mine)) is not None:
        other = keep_live(other, dead_rows)

    # Of the two orders of the operands, take one that needs no transposition afterwards, if either does.
    matched = [mine.contracted[i] for i in np.argsort(theirs.contracted).tolist()]
    order, swapped_order = [*mine.batch, *mine.free, *matched], [*mine.batch, *matched, *mine.free]
    operands: Any = (t, other)
    dimensions: Any = ((theirs.in_result, theirs.free), (batch, theirs.batch))
    if order != sorted(order) and swapped_order == sorted(swapped_order):
        operands, dimensions, order = operands[::-1], (dimensions[0][::-1], dimensions[1][::-1]), swapped_order

    if all(jax.typeof(operand).sharding.mesh.empty for operand in operands):
        operands, dimensions = _merge_leading_axes(operands, dimensions)
    sharding = sharding_of(aval)
    if sharding is not None:
        spec = sharding.spec
        sharding = sharding.update(
            spec=spec.update(partitions=[(*spec.partitions, *[None] * aval.ndim)[axis] for axis in order])
        )
    precision = site.params["precision"]
    if isinstance(precision, tuple) and (operands[index] is not t):
        precision = precision[::-1]
    product = lax.dot_general(
        *operands, dimensions, precision, site.params["preferred_element_type"], out_sharding=sharding
    )
    value = cast(lax.transpose(product, np.argsort(order).tolist()), aval.dtype)
    rows = _mask_for(live, mine, theirs)
    return masked(keep_live(value, rows), rows)


def _merge_leading_axes(operands: Any, dimensions: Any) -> tuple[Any, Any]:
    """Contract over one axis rather than several leading ones, as the gradient of a layer's weights has.

    XLA would merge them too, but by transposing a whole activation, together with whatever computes it.
    """
    (left, right), (batch, _) = dimensions
    count = len(left)
    if batch or count < 2 or not list(left) == list(right) == list(range(count)):
        return operands, dimensions
    return [lax.collapse(operand, 0, count) for operand in operands], (((0,), (0,)), ((), ()))


def _mask_for(live: Any, side: Side, opposite: Side) -> Any:
    """The result's mask as one for an operand, if it does not vary along the free axes of the opposite one."""
    if live is None or any(live.shape[axis] != 1 for axis in opposite.in_result):
        return None
    places = [*side.batch, *side.free]
    ordered = jnp.transpose(lax.squeeze(live, opposite.in_result), np.argsort(places).tolist())
    return lax.expand_dims(ordered, side.contracted)


bilinear(
    "dot_general",
    lambda site, cotangent, rhs: _pull(site, cotangent, rhs, 0),
    lambda site, cotangent, lhs: _pull(site, cotangent, lhs, 1),
    masks=True,
)
