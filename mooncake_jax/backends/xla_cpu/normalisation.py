"""The two steps of a normalisation that touch every element: a sum of squares, and a scale and shift.

Everything between them (dividing by the count, epsilon, the root, running averages, a mean over devices)
is arithmetic on small arrays. Each small array here has the rank of `x`, and size 1 where it is constant.
Each pullback is a few sums that need no temporary, and one elementwise pass.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, lax

from ... import tuning
from .sums import Axes, sum_of


class Affine(NamedTuple):
    """The operands of `(x - centre) * scales[0] * scales[1] * ... + bias`."""

    x: Array
    centre: Array | None
    scales: Sequence[Array]
    bias: Array | None


def constant_axes(small: Array, x: Array) -> Axes:
    """The axes of `x` along which `small` is broadcast."""
    return tuple(axis for axis, (n, full) in enumerate(zip(small.shape, x.shape)) if n != full)


def sum_of_squares(x: Array, centre: Array, axes: Axes) -> Array:
    """`((x - centre) ** 2).sum(axes, keepdims=True)`."""
    return sum_of(lambda x, centre: lax.square(x - centre), (x, centre), axes)


def scale_and_shift(operands: Affine) -> Array:
    x, centre, scales, bias = operands
    y = _product([x if centre is None else x - centre, *scales])
    return y if bias is None else y + bias


def small_cotangents(operands: Affine, dy: Array) -> tuple:
    """The cotangents of the centre, of each scale and of the bias."""
    x, centre, scales, bias = operands
    shared = _shared_axes(operands)

    def weighted_sum(axes: Axes, factors: Sequence[Array], with_x: bool) -> Array:
        def term(dy: Array, x: Array | None, centre: Array | None, *factors: Array) -> Array:
            return _product([dy, *([] if x is None else [x if centre is None else x - centre]), *factors])

        return sum_of(term, (dy, *((x, centre) if with_x else (None, None)), *factors), axes)

    @functools.cache
    def moment(with_x: bool) -> Array:
        return weighted_sum(shared, (), with_x)

    def pull(target: Array, factors: Sequence[Array], with_x: bool = False) -> Array:
        """`dy * prod(factors)`, perhaps times `x - centre`, summed to the shape of `target`."""
        axes = constant_axes(target, x)
        if shared:  # batch, group and instance normalisation: two passes serve every operand
            return _product([moment(with_x), *factors]).sum(axes, keepdims=True)
        varies = [not set(axes) <= set(constant_axes(factor, x)) for factor in factors]
        inside = weighted_sum(axes, list(itertools.compress(factors, varies)), with_x)
        return _product([inside, *(factor for factor, varying in zip(factors, varies) if not varying)])

    return (
        None if centre is None else -pull(centre, scales),
        [pull(scale, [*scales[:i], *scales[i + 1 :]], with_x=True) for i, scale in enumerate(scales)],
        None if bias is None else pull(bias, ()),
    )


def _shared_axes(operands: Affine) -> Axes:
    """The axes along which every small operand is constant, if summing over those first is worthwhile."""
    x, centre, scales, bias = operands
    each = [set(constant_axes(small, x)) for small in (centre, *scales, bias) if small is not None]
    axes = tuple(sorted(set.intersection(*each)))
    return axes if math.prod(x.shape[axis] for axis in axes) >= tuning.SUM_LEAST_SHRINKAGE else ()


def _product(factors: Sequence[Array]) -> Array:
    return functools.reduce(operator.mul, factors)
