"""Winograd's convolution, which `numerics/winograd.py` explains, in loops and products that suit XLA."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....numerics.geometry import Geometry, ceil_div
from ....numerics.winograd import Transforms, transforms
from ....target import Target
from ..barriers import uninlined_call
from . import costs
from .formulation import Formulation, matmul, move_axes, pad_axes, pad_input, total


@dataclasses.dataclass(frozen=True)
class Winograd(Formulation):
    """Tiles have at most ``points`` points along an axis, and as few as cover the output with that many tiles."""

    points: int = 6
    swapped: bool = False  # keep the transformed filter as (outputs, inputs), which spares transposing it

    def accepts(self, g: Geometry) -> bool:
        dense = all(axis.stride == axis.dilation == 1 and axis.window < self.points for axis in g.axes)
        return dense and g.taps > 1 and g.rank <= (3 if self.points <= 6 else 2)  # errors multiply over the axes

    def seconds(self, target: Target, g: Geometry, output: bool, gradient: bool) -> float:
        points, rows = self._points(g), g.batch * math.prod(self._counts(g))
        reading = (
            costs.setup(target) + costs.copy(g.elements("input")) + self._transform_seconds(g, g.inputs, overlap=True)
        )
        weights = costs.matmul(target, 1, points, g.taps, g.inputs * g.groups * g.outputs)
        around = weights + self._transform_seconds(g, g.outputs, overlap=False)
        forward = costs.matmul(target, points * g.groups, rows, g.inputs, g.outputs)
        backward = costs.transposed_matmul(target, points * g.groups, g.inputs, rows, g.outputs)
        return reading + output * (forward + around) + gradient * (backward + around)

    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        return self._points(g) * g.batch * math.prod(self._counts(g)) * g.groups * (g.inputs + g.outputs)

    def for_swapped_filter(self) -> Formulation:
        return dataclasses.replace(self, swapped=True)

    def prepare(self, g: Geometry, w: Array) -> Array:
        w = move_axes(w, *self._channel_places())
        return matmul(self._filter_transform(g, w.dtype), w.reshape(g.taps, -1)).reshape(-1, *w.shape[-3:])

    def pad(self, g: Geometry, x: Array) -> Array:
        steps = zip(self._tiles(g), self._counts(g), g.windows)
        return pad_input(g, x, [tile * (count + ceil_div(window - 1, tile)) for tile, count, window in steps])

    def read(self, g: Geometry, x: Array) -> tuple[Array, Array | None]:
        """The values at the points, and ``_occupied``. An input gradient, which no kink follows, does without that."""
        values = self._evaluate(g, x, [t.input for t in self._transforms(g)])
        return values, None if self.swapped else self._occupied(g, x)

    def _occupied(self, g: Geometry, x: Array) -> Array:
        """For each output and group, 0 if its window holds only zeros, and otherwise 1.

        The rest of the tile would leave its rounding there, and on a blank background a ``relu`` would take that
        for a positive input.
        """
        found = abs(x).sum(-1)
        for axis, (tile, count, window) in enumerate(zip(self._tiles(g), self._counts(g), g.windows), 1):
            found = total(lax.slice_in_dim(found, tap, tap + tile * count, axis=axis) for tap in range(window))
        return (found != 0).astype(x.dtype)

    def output(self, g: Geometry, x: tuple[Array, Array | None], w: Array) -> Array:
        values, occupied = x
        matrices = [t.output for t in self._transforms(g)]
        y = move_axes(matmul(values, w, transpose_b=self.swapped), 1, 2).reshape(
            *map(len, matrices), g.batch, *self._counts(g), -1
        )
        last = next(index for index, matrix in enumerate(matrices) if matrix.size > 1)
        for index in reversed(range(g.rank)):
            y = _interpolate_axis(y, index, matrices[index], occupied if index == last else None)
        y = pad_axes(y, [(0, length - size) for length, size in zip(g.lengths, y.shape[1:])])
        return y.reshape(g.shape("output"))

    def correlate(self, g: Geometry, x: tuple[Array, Array | None], dy: Array) -> Array:
        dy = pad_axes(dy, [(0, -length % tile) for length, tile in zip(g.lengths, self._tiles(g))])
        dy = self._evaluate(g, dy, [t.output for t in self._transforms(g)])
        return matmul(dy, x[0], transpose_a=True) if self.swapped else matmul(x[0], dy, transpose_a=True)

    def finish(self, g: Geometry, correlation: Array) -> Array:
        dw = matmul(self._filter_transform(g, correlation.dtype).T, correlation.reshape(len(correlation), -1))
        return move_axes(dw.reshape(*g.windows, *correlation.shape[1:]), *reversed(self._channel_places()))

    def _channel_places(self) -> tuple[int, int]:
        """Where a filter's inputs are, and where the matrices at the points have them."""
        return -3, -1 if self.swapped else -2

    def _evaluate(self, g: Geometry, array: Array, matrices: Sequence[np.ndarray]) -> Array:
        """From a padded canonical array to ``(points, groups, tiles, channels)``."""
        values = array.reshape(*array.shape[:-2], -1)
        for index, (matrix, tile) in enumerate(zip(matrices, self._tiles(g))):
            values = _evaluate_axis(values, index, matrix, tile)
        return move_axes(values.reshape(self._points(g), -1, *array.shape[-2:]), 1, 2)

    def _counts(self, g: Geometry) -> list[int]:
        return [ceil_div(a.length, self.points - a.window + 1 if a.window > 1 else 1) for a in g.axes]

    def _tiles(self, g: Geometry) -> list[int]:
        return [ceil_div(length, count) for length, count in zip(g.lengths, self._counts(g))]

    def _transforms(self, g: Geometry) -> list[Transforms]:
        return [transforms(tile, window) for tile, window in zip(self._tiles(g), g.windows)]

    def _points(self, g: Geometry) -> int:
        return math.prod(len(t.input) for t in self._transforms(g))

    def _filter_transform(self, g: Geometry, dtype: np.dtype) -> Array:
        return jnp.asarray(functools.reduce(np.kron, [t.filter for t in self._transforms(g)]), dtype)

    def _transform_seconds(self, g: Geometry, channels: int, overlap: bool) -> float:
        """A loop per axis between an image and its values at the points, and a copy to separate the groups."""
        tiles, seconds = self._tiles(g), 0.0
        elements = float(g.batch * math.prod(self._counts(g)) * math.prod(tiles) * g.groups * channels)
        for tile, window in zip(tiles, g.windows):
            if (points := tile + window - 1) > 1:
                elements *= points / tile
                seconds += costs.loop(elements, points if overlap else tile, g.groups * channels)
        seconds *= 1.15 + 16 / (g.groups * channels)  # each loop takes its data from the other core, in short runs
        return seconds + (g.groups > 1) * costs.copy(elements, channels)


def _evaluate_axis(array: Array, index: int, matrix: np.ndarray, tile: int) -> Array:
    """Turn spatial axis ``index`` into tiles, and add an axis of points after the ``index`` earlier ones."""
    if matrix.size == 1:
        return jnp.expand_dims(array, index)
    axis = 2 * index + 1
    array = array.reshape(*array.shape[:axis], -1, tile, *array.shape[axis + 1 :])
    count = array.shape[axis] - (matrix.shape[1] - 1) // tile

    def element(array: Array, k: int) -> Array:
        return array[(slice(None),) * axis + (slice(k // tile, k // tile + count), k % tile)]

    return uninlined_call(lambda array: _mix(matrix, [element(array, k) for k in range(matrix.shape[1])], index), array)


def _interpolate_axis(array: Array, index: int, matrix: np.ndarray, occupied: Array | None) -> Array:
    """Turn the last axis of points, with the tiles of spatial axis ``index``, back into that spatial axis."""
    if matrix.size == 1:
        return array.squeeze(index)
    axis = 2 * index + 1

    def interpolated(array: Array, occupied: Array | None) -> Array:
        y = _mix(matrix.T, jnp.unstack(array, axis=index), axis + 1)
        if occupied is None:
            return y
        groups = occupied.shape[-1]
        factor = occupied.reshape(*y.shape[:-1], groups)
        return y * (factor if groups == 1 else jnp.repeat(factor, y.shape[-1] // groups, -1))

    array = uninlined_call(interpolated, array, occupied)
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """The combinations of ``parts`` that the matrix's rows give, along a new ``axis``."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    columns = matrix.T.astype(parts[0].dtype)
    return total(column.reshape(shape) * jnp.expand_dims(part, axis) for column, part in zip(columns, parts))
