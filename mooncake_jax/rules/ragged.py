"""``ragged_dot_general``: a product whose rows, or terms, are divided into groups.

With its axes labelled as in ``einsum``, each transpose is another such product: of the cotangent and the other
operand, onto this operand's labels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import bilinear
from ..ad.site import Site
from ..errors import MissingRuleError
from ..ir.types import cast, sharding_of

Labels = Sequence[int]
_GROUP = -1


def _labels(site: Site) -> tuple[list[int], list[int], list[int]]:
    """The labels of the two operands' and the result's axes, numbered as the group sizes order their leading axes."""
    numbers = site.params["ragged_dot_dimension_numbers"]
    (left_summed, right_summed), (left_batch, right_batch) = numbers.dot_dimension_numbers
    left_rank, right_rank = (aval.ndim for aval in site.avals[:2])
    order = [*left_batch, *left_summed]
    order += [axis for axis in range(left_rank) if axis not in order]
    left = [order.index(axis) for axis in range(left_rank)]
    known = {axis: label for label, axis in enumerate([*right_batch, *right_summed])}
    known.update(dict.fromkeys(numbers.rhs_group_dimensions, _GROUP))
    right = [known.get(axis, left_rank + axis) for axis in range(right_rank)]
    result = [*range(len(left_batch)), *(n for n in left if n not in right), *(n for n in right if n >= left_rank)]
    return left, right, [_GROUP, *result] if numbers.lhs_ragged_dimensions[0] in left_summed else result


def _permuted(x: Any, labels: Labels, wanted: Labels) -> Any:
    return lax.transpose(x, [labels.index(label) for label in wanted])


def _transpose(index: int, site: Site, cotangent: Any, other: Any, sizes: Any) -> Any:
    if site.params["group_offset"] is not None:
        raise MissingRuleError(f"ragged_dot{site.where} has no derivative when it is given a group_offset.")
    labels = _labels(site)
    target, aval = labels[index], site.avals[index]
    ragged = labels[0][site.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]]
    # Only the right operand may have the axis of groups.
    (a, given), (b, right) = sorted([(cotangent, labels[2]), (other, labels[1 - index])], key=lambda p: _GROUP in p[1])
    left = sorted(given)
    dtype = jnp.promote_types(a.dtype, b.dtype)
    a, b = cast(_permuted(a, given, left), dtype), cast(b, dtype)

    batch, summed = ([n for n in left if n in right and (n in target) == kept] for kept in (True, False))
    dimensions: Any = tuple(tuple(tuple(map(side.index, group)) for side in (left, right)) for group in (summed, batch))
    made = [*batch, *(n for n in left if n not in right), *(n for n in right if n not in left and n != _GROUP)]
    made = [_GROUP, *made] if _GROUP in target else made
    options = {"precision": site.params["precision"], "preferred_element_type": dtype}
    if (sharding := sharding_of(aval)) is not None:
        options["out_sharding"] = sharding.update(
            spec=sharding.spec.update(partitions=[sharding.spec[target.index(n)] for n in made])
        )
    if ragged in batch:  # dividing a batch into groups changes nothing
        product = lax.dot_general(a, b, dimensions, **options)
    else:
        groups = [right.index(_GROUP)] if _GROUP in right else []
        numbers = lax.RaggedDotDimensionNumbers(dimensions, [left.index(ragged)], groups)
        product = lax.ragged_dot_general(a, b, sizes, numbers, **options)
    return cast(_permuted(product, made, target), aval.dtype)


bilinear("ragged_dot_general", functools.partial(_transpose, 0), functools.partial(_transpose, 1))
