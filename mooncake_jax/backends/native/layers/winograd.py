"""Winograd's convolution for windows of 3 by 3, with the matrices of ``numerics/winograd.py``.

The values of a tile at the points are ``(tiles, points, points, channels)``. Each pair of points is one product.
"""

import functools
import itertools
import math

import numpy as np

from ....numerics.geometry import Geometry, ceil_div
from ....numerics.winograd import transforms
from ..arrays.moves import padded, rearranged, reshaped, sliced, transposed, view
from ..arrays.nodes import Flattened, Formula, Node, Read, along
from ..arrays.plans import plan_with
from ..arrays.products import product
from ..arrays.reductions import reduced, summed
from ..arrays.translation import scalar
from ..code.indices import Place
from ..code.instructions import Value
from ..emit.maps import mapped

_TILE = 4
_LEAST_TILES = 48  # in a piece of the batch, which are the rows of its products
_MATRICES = transforms(_TILE, 3)


def suits(g: Geometry) -> bool:
    """The transforms must cost less than the three quarters of the multiplications that they save."""
    is_plain = g.rank == 2 and g.groups == 1 and all((a.window, a.stride, a.dilation) == (3, 1, 1) for a in g.axes)
    tiles = g.batch * math.prod(_counts(g))
    is_large = min(g.inputs, g.outputs) >= 24 and tiles >= 24
    return is_plain and is_large and tiles * _TILE**2 <= 1.8 * g.positions


def _counts(g: Geometry) -> list[int]:
    return [ceil_div(length, _TILE) for length in g.lengths]


def _mixed(x: Node, matrix: np.ndarray, axes: tuple[int, int]) -> Node:
    """``matrix`` applied along each of two axes, which are written out."""
    for axis in reversed(axes):

        def element(read: Read, place: Place, x: Node = x, axis: int = axis) -> Value:
            total = read.code.constant(0, x.dtype)
            for k in np.argsort(abs(matrix[place[axis]] - 1)):  # a factor of 1 first, which needs no multiplication
                if abs(factor := matrix[place[axis], k]) > 1e-9:
                    total = read.code.fma(read(x, (*place[:axis], int(k), *place[axis + 1 :])), factor, total)
            return total

        x = Formula((*x.shape[:axis], len(matrix), *x.shape[axis + 1 :]), x.dtype, [x], element, matrix.shape[1])
        x.fixed_plan = plan_with(x.shape, len(x.shape) - 1, axes)
    return x


def _covered(g: Geometry, image: Node, side: int, lows: tuple[int, ...]) -> Node:
    """``(batch, rows, columns, channels)``, padded to whole tiles of this side. What no window reads is dropped."""
    image, zero = reshaped(image, (*image.shape[:3], image.shape[-1])), scalar(0, image.dtype)
    spans = [length + side - _TILE for length in g.lengths]
    ends = [(low, span - size - low, 0) for low, span, size in zip(lows, spans, image.shape[1:])]
    image = padded(image, zero, [(0, 0, 0), *ends, (0, 0, 0)])
    return padded(image, zero, [(0, 0, 0), *((0, -length % _TILE, 0) for length in g.lengths), (0, 0, 0)])


def _at_points(g: Geometry, image: Node, matrix: np.ndarray) -> Node:
    """``(points, points, tiles, channels)``, from a ``_covered`` image."""
    side, channels = matrix.shape[1], image.shape[-1]
    moved = lambda at: (at[0], at[1] * _TILE + at[3], at[2] * _TILE + at[4], at[5])
    tiles = view(image, (g.batch, *_counts(g), side, side, channels), moved, 5)
    shape = (g.batch * math.prod(_counts(g)), len(matrix), len(matrix), channels)
    return transposed(reshaped(Flattened(_mixed(tiles, matrix, (3, 4))), shape), [1, 2, 0, 3])


def _pieces(g: Geometry, most: int) -> int:
    """Into how many to cut the batch, so that the values at the points stay in the cache."""
    tiles = g.batch * math.prod(_counts(g))
    fitting = (
        count for count in range(4, min(g.batch, most) + 1) if g.batch % count == 0 and tiles >= _LEAST_TILES * count
    )
    return max(fitting, default=1)


def _in_pieces(image: Node, count: int) -> Node:
    return reshaped(image, (count, image.shape[0] // count, *image.shape[1:]))


def output(g: Geometry, x: Node, w: Node, keeps_zeros: bool) -> Node:
    weights = reshaped(w, (3, 3, g.inputs, g.outputs))
    if weights.plan.lane == 2:  # that of the transposed convolution
        weights = along(weights, 3)
    weights = _mixed(weights, _MATRICES.filter, (0, 1))
    if (count := _pieces(g, g.batch)) == 1:
        return _output(g, keeps_zeros, weights, x)
    piece = functools.partial(_output, g.with_batch(g.batch // count), keeps_zeros)
    return reshaped(mapped(piece, [weights], [_in_pieces(x, count)]), g.shape("output"))


def _output(g: Geometry, keeps_zeros: bool, weights: Node, x: Node) -> Node:
    x, (rows, columns) = _covered(g, x, _TILE + 2, tuple(a.low for a in g.axes)), _counts(g)
    found = product(_at_points(g, x, _MATRICES.input), weights, 2, 1, x.dtype)
    found.order = [2, 0, 1, 3]
    moved = lambda at: (at[2], at[4], (at[0] * rows + at[1]) * columns + at[3], at[5])
    tiles = view(found, (g.batch, rows, _TILE + 2, columns, _TILE + 2, g.outputs), moved, 5)
    y = _mixed(tiles, _MATRICES.output.T, (2, 4))
    y = _without_rounding_of_zero(y, x) if keeps_zeros else y
    return sliced(
        reshaped(Flattened(y), (g.batch, rows * _TILE, columns * _TILE, 1, g.outputs)), [0] * 5, g.shape("output")
    )


def _without_rounding_of_zero(y: Node, x: Node) -> Node:
    """Where a window holds only zeros, the rest of its tile would leave rounding, which a ``relu`` takes for input."""
    sizes = reduced("reduce_sum", x.plan, [0, 1, 2], x.dtype, [x], lambda read, place: abs(read(x, place)))

    def is_occupied(read: Read, at: Place) -> Value:
        first, *rest = (read(sizes, (at[0], at[1] + i, at[2] + j)) for i, j in itertools.product(range(3), repeat=2))
        return sum(rest, first).ne(0).to(x.dtype)

    occupied = Formula((x.shape[0], x.shape[1] - 2, x.shape[2] - 2), x.dtype, [sizes], is_occupied, 18)

    def element(read: Read, at: Place) -> Value:
        return read(y, at) * read(occupied, (at[0], at[1] * _TILE + at[2], at[3] * _TILE + at[4]))

    found = Formula(y.shape, y.dtype, [y, occupied], element)
    found.fixed_plan = y.plan
    return found


def filter_gradient(g: Geometry, x: Node, dy: Node) -> Node:
    # Each piece has a sum of its own, which should be smaller than the values that it comes from.
    count = _pieces(g, min(16, g.batch * math.prod(_counts(g)) // max(g.inputs, g.outputs)))
    if count == 1:
        return _filter_gradient(g, x, dy)
    piece = functools.partial(_filter_gradient, g.with_batch(g.batch // count))
    return summed(mapped(piece, [], [_in_pieces(x, count), _in_pieces(dy, count)]))


def _filter_gradient(g: Geometry, x: Node, dy: Node) -> Node:
    values = _at_points(g, _covered(g, x, _TILE + 2, tuple(a.low for a in g.axes)), _MATRICES.input)
    slopes = _at_points(g, _covered(g, dy, _TILE, (0, 0)), _MATRICES.output)
    found = product(transposed(values, [0, 1, 3, 2]), slopes, 2, 1, x.dtype)
    return rearranged(_mixed(found, _MATRICES.filter.T, (0, 1)), g.shape("filter"), [0, 1, 2, 4])
