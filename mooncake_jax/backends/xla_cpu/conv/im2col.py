"""Convolution as a matrix product with a row for each window (im2col)."""

from __future__ import annotations

import dataclasses

from jax import Array

from ....numerics.geometry import Geometry
from ....target import Target
from ..barriers import fusion_barrier, uninlined_call
from . import costs
from .formulation import Formulation, gather_windows, matmul, move_axes, window_rows


@dataclasses.dataclass(frozen=True)
class Im2col(Formulation):
    """With a single tap and no stride the input already is that matrix."""

    def accepts(self, g: Geometry) -> bool:
        return True

    def seconds(self, target: Target, g: Geometry, output: bool, gradient: bool) -> float:
        depth = g.taps * g.inputs
        regroup = costs.copy(g.elements("output"), g.outputs) if g.groups > 1 else 0
        seconds = output * (costs.matmul(target, g.groups, g.positions, depth, g.outputs) + regroup)
        seconds += gradient * (costs.transposed_matmul(target, g.groups, depth, g.positions, g.outputs) + regroup)
        if copied := self.scratch(g, output, gradient):
            run = g.inputs * g.windows[-1] if _has_long_runs(g) else g.inputs if g.groups == 1 else 1
            seconds += (output + gradient) * costs.copy(copied, run)
        if g.taps > 1:  # padding, and finding each row of each window
            seconds += (output + gradient) * costs.setup(target) + costs.copy(g.elements("input"))
            seconds += (1 if _has_long_runs(g) else 3) * costs.WINDOW_READ * g.positions * g.taps / g.windows[-1]
        return seconds

    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        elements = g.positions * g.taps * g.groups * g.inputs
        return 0 if g.taps == g.groups == 1 and elements == g.elements("input") else elements

    def prepare(self, g: Geometry, w: Array) -> Array:
        return _rows_by_group(w, g.taps * g.inputs)

    def read(self, g: Geometry, x: Array) -> Array:
        if g.taps == 1:
            return _rows_by_group(x[:, *(slice(None, None, axis.stride) for axis in g.axes)], g.positions)
        if _has_long_runs(g):
            rows = uninlined_call(lambda x: window_rows(g.axes, x.reshape(*x.shape[:-2], -1)), x)
            return rows.reshape(1, g.positions, -1)
        strides = [axis.stride for axis in g.axes]
        windows = uninlined_call(lambda x: move_axes(gather_windows(g, x, g.lengths, strides), -2, 0), x)
        return windows.reshape(g.groups, g.positions, -1)

    def output(self, g: Geometry, x: Array, w: Array) -> Array:
        return _groups_inside(matmul(x, w), g.shape("output"))

    def correlate(self, g: Geometry, x: Array, dy: Array) -> Array:
        dy = _rows_by_group(dy, g.positions)
        if g.outputs < min(x.shape[-1], 64):  # twice as fast with the narrow operand on the left
            return fusion_barrier(matmul(dy, x, transpose_a=True)).mT
        return matmul(x, dy, transpose_a=True)

    def finish(self, g: Geometry, correlation: Array) -> Array:
        return _groups_inside(correlation, g.shape("filter"))


def _has_long_runs(g: Geometry) -> bool:
    return g.taps > 1 and g.groups == 1 and g.axes[-1].dilation == 1


def _rows_by_group(array: Array, rows: int) -> Array:
    """From ``(..., groups, channels)`` to ``(groups, rows, channels)``."""
    return move_axes(array.reshape(rows, *array.shape[-2:]), 0, 1)


def _groups_inside(matrices: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of ``_rows_by_group``."""
    return move_axes(matrices, 0, 1).reshape(shape)
