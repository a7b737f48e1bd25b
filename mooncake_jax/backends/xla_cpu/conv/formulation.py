"""What a formulation of convolution provides, and the steps that several of them share."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....numerics.geometry import Axis, Geometry
from ....target import Target


class Formulation(abc.ABC):
    """One way to compute the output and the filter gradient of a convolution, on canonical arrays.

    The input gradient is the output of the transposed geometry, so it needs no method. Both results start from
    ``read``, which a pullback therefore runs once. ``prepare`` and ``finish`` stay outside a loop over chunks.
    """

    swapped = False  # whether it takes a filter whose inputs and outputs are swapped in memory at no cost

    @abc.abstractmethod
    def accepts(self, g: Geometry) -> bool:
        """Whether the formulation is valid for the geometry, and worth pricing."""

    @abc.abstractmethod
    def seconds(self, target: Target, g: Geometry, output: bool, gradient: bool) -> float:
        """The cost model's time, in float32, for the output, the filter gradient or both."""

    @abc.abstractmethod
    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        """The number of temporary elements that chunks would shrink."""

    def is_inline(self, g: Geometry, gradient: bool) -> bool:
        """Whether its steps are best left for XLA to fuse and schedule with the rest of the program."""
        return False

    def for_swapped_filter(self) -> Formulation:
        """The variant for a filter, and a filter gradient, that memory holds with inputs and outputs swapped."""
        return self

    def prepare(self, g: Geometry, w: Array) -> Array:
        """The filter as ``output`` wants it."""
        return w

    def pad(self, g: Geometry, x: Array) -> Array:
        """The part of reading the input that is no more than a copy."""
        return pad_input(g, x)

    def read(self, g: Geometry, x: Array) -> Any:
        """The result of ``pad`` as ``output`` and ``correlate`` want it."""
        return x

    @abc.abstractmethod
    def output(self, g: Geometry, x: Any, w: Array) -> Array:
        """The convolution, from the results of ``read`` and ``prepare``."""

    @abc.abstractmethod
    def correlate(self, g: Geometry, x: Any, dy: Array) -> Array:
        """A form of the filter gradient that may be summed over chunks, from the result of ``read``."""

    def finish(self, g: Geometry, correlation: Array) -> Array:
        """The filter gradient, from the sum of the results of ``correlate``."""
        return correlation


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def move_axes(array: Array, source: int | Sequence[int], target: int | Sequence[int]) -> Array:
    """``jnp.moveaxis``, as a reshape where only axes of size 1 change places: XLA would copy for the transpose."""
    order = np.moveaxis(np.empty(range(array.ndim), bool), source, target).shape
    long_axes = [axis for axis in order if array.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return array.reshape([array.shape[axis] for axis in order])
    return array.transpose(order)


def pad_axes(x: Array, widths: Sequence[tuple[int, int]], first: int = 1) -> Array:
    """Pad consecutive axes with zeros, starting at axis ``first``. A negative width crops."""
    if not any(low or high for low, high in widths):
        return x
    config = [(0, 0, 0)] * x.ndim
    config[first : first + len(widths)] = [(low, high, 0) for low, high in widths]
    return lax.pad(x, np.zeros((), x.dtype), config)


def pad_input(g: Geometry, x: Array, sizes: Sequence[int] | None = None) -> Array:
    """The part of the padded input that the windows cover, extended with zeros to ``sizes`` if those are given."""
    unused = [min(max(axis.low + axis.size - axis.reach, 0), axis.size) for axis in g.axes]
    x = pad_axes(x, [(0, -count) for count in unused])
    each = zip(g.axes, sizes or [axis.reach for axis in g.axes], unused)
    return pad_axes(x, [(axis.low, size - axis.low - axis.size + count) for axis, size, count in each])


def gather_windows(g: Geometry, padded: Array, counts: Sequence[int], steps: Sequence[int]) -> Array:
    """From ``(batch, *spatial, ...)``, a grid of windows ``steps`` apart: ``(batch, prod(counts), *windows, ...)``.

    One gather stands for a slice per tap. It fuses and vectorises as they would, and compiles in constant time.
    """
    corners = (np.indices(counts).reshape(g.rank, -1).T * steps).astype(np.int32)
    spatial = tuple(range(1, g.rank + 1))
    numbers = lax.GatherDimensionNumbers((0, *range(2, padded.ndim + 1)), (), spatial)
    sizes = (g.batch, *(axis.extent for axis in g.axes), *padded.shape[g.rank + 1 :])
    windows = lax.gather(padded, jnp.asarray(corners), numbers, sizes, mode="promise_in_bounds")
    return windows[:, :, *(slice(None, None, axis.dilation) for axis in g.axes)]


def window_rows(axes: Sequence[Axis], padded: Array) -> Array:
    """From ``(batch, *spatial, channels)``, a row for each window. The last axis must have no dilation.

    The taps along that axis are then one run with their channels, and XLA copies long runs several times faster.
    """
    batch, channels, spatial = len(padded), padded.shape[-1], tuple(range(1, len(axes) + 1))
    scale = np.array([*[1] * (len(axes) - 1), channels])
    corners = np.indices([axis.length for axis in axes]).reshape(len(axes), -1).T * [axis.stride for axis in axes]
    numbers = lax.GatherDimensionNumbers((0, *(axis + 1 for axis in spatial)), (), spatial)
    sizes = (batch, *(scale * [axis.extent for axis in axes]).tolist())
    runs = lax.collapse(padded, len(axes))
    windows = lax.gather(runs, (corners * scale).astype(np.int32), numbers, sizes, mode="promise_in_bounds")
    return lax.collapse(windows[:, :, *(slice(None, None, axis.dilation) for axis in axes)], 2)


def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """``a @ b`` over equal leading axes, whatever the default precision is."""
    leading = tuple(range(a.ndim - 2))
    contracted = (a.ndim - 1 - transpose_a,), (b.ndim - 2 + transpose_b,)
    return lax.dot_general(a, b, (contracted, (leading, leading)), lax.Precision.HIGHEST)
