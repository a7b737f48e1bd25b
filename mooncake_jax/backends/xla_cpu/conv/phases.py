"""A convolution of a dilated input, rewritten as an ordinary one with more output channels.

Where the input is dilated by ``q``, outputs ``q`` apart meet real inputs at the same taps. Each of the ``q`` *phases*
is then a convolution of the undilated input by a part of the filter, and the phases run together as channels. This
serves transposed convolutions, and the input gradient of strided ones.
"""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....numerics.geometry import Axis, Geometry, ceil_div
from .formulation import move_axes, pad_axes


@dataclasses.dataclass(frozen=True)
class _AxisPhases:
    axis: Axis  # of the ordinary convolution
    slots: tuple[int, ...]  # where each of the original taps lies in the flattened (axis.window, phases)
    phases: int  # those that have a tap
    period: int  # all of them
    margins: tuple[int, int]  # the padding that turns the interleaved phases into the original output

    @classmethod
    def cheapest(cls, axis: Axis) -> _AxisPhases:
        period = axis.input_dilation
        if axis.stride > 1:
            return cls(axis, tuple(range(axis.window)), 1, 1, (0, 0))
        options = (cls._starting_at(axis, shift) for shift in range(period))
        return min(options, key=lambda option: option.axis.length * option.axis.window * option.phases)

    @classmethod
    def _starting_at(cls, axis: Axis, shift: int) -> _AxisPhases:
        """The first phase starts ``shift`` before the first output whose window holds an input."""
        period = axis.input_dilation
        before, after = _ignored(axis)
        start, stop = before - shift, axis.length - after
        # Output `start + period * a + phase` meets input `a + offset` at the tap that has this phase and offset.
        places = [start - axis.low + k * axis.dilation for k in range(axis.window)]
        offsets, phases = [ceil_div(place, period) for place in places], [-place % period for place in places]
        count, length = max(phases) + 1, ceil_div(stop - start, period)
        dilation = math.gcd(*(offset - offsets[0] for offset in offsets)) or 1
        window = (offsets[-1] - offsets[0]) // dilation + 1
        ordinary = Axis(axis.size, window, 1, -offsets[0], length + offsets[-1] - axis.size, dilation)
        slots = tuple((offset - offsets[0]) // dilation * count + phase for offset, phase in zip(offsets, phases))
        return cls(ordinary, slots, count, period, (start, axis.length - start - length * period))


def _ignored(axis: Axis) -> tuple[int, int]:
    """How many outputs at either end have only padding in their windows. None are counted if there is a stride."""
    if axis.stride > 1:
        return 0, 0
    return max(axis.low - axis.extent + 1, 0), max(axis.high - axis.extent + 1, 0)


class Phases:
    """The ordinary ``geometry`` that stands for ``original``, and the maps between their arrays.

    It leaves out the outputs that see only padding. In a pullback these are the inputs that the convolution
    ignored, which must not touch the filter gradient even if they are not finite.
    """

    def __init__(self, original: Geometry) -> None:
        self.original = original
        self._axes = [_AxisPhases.cheapest(axis) for axis in original.axes]
        self._counts = tuple(axis.phases for axis in self._axes)
        outputs = math.prod(self._counts) * original.outputs
        self.geometry = dataclasses.replace(original, axes=tuple(axis.axis for axis in self._axes), outputs=outputs)

    @staticmethod
    def accepts(g: Geometry) -> bool:
        return all(a.input_dilation == 1 if a.stride > 1 else sum(_ignored(a)) < a.length for a in g.axes)

    def split_filter(self, w: Array) -> Array:
        for index, axis in enumerate(self._axes):
            if axis.period > 1:
                taps = np.full(axis.axis.window * axis.phases, len(axis.slots))  # past the end: zero
                taps[list(axis.slots)] = range(len(axis.slots))
                w = jnp.take(pad_axes(w, [(0, 1)], index), taps, axis=index, mode="clip")
        return self._phases_to_channels(w, 0, self.geometry.windows, self._counts).reshape(
            self.geometry.shape("filter")
        )

    def merge_filter(self, w: Array) -> Array:
        """The transpose of ``split_filter``."""
        w = self._channels_to_phases(w, 0)
        for index, axis in enumerate(self._axes):
            w = w.reshape(*w.shape[:index], -1, *w.shape[index + 2 :])
            if axis.period > 1:
                w = jnp.take(w, np.array(axis.slots), axis=index, mode="clip")
        return w

    def merge_output(self, y: Array) -> Array:
        y = self._channels_to_phases(y, 1)
        y = pad_axes(y, [width for axis in self._axes for width in ((0, 0), (0, axis.period - axis.phases))])
        y = y.reshape(len(y), *(axis.axis.length * axis.period for axis in self._axes), *y.shape[-2:])
        return pad_axes(y, [axis.margins for axis in self._axes])

    def split_output(self, y: Array) -> Array:
        """The transpose of ``merge_output``."""
        ignored = [_ignored(axis) for axis in self.original.axes]
        y = pad_axes(y, [(-low, -high) for low, high in ignored])
        y = pad_axes(y, [(low - a.margins[0], high - a.margins[1]) for (low, high), a in zip(ignored, self._axes)])
        periods = tuple(axis.period for axis in self._axes)
        return self._phases_to_channels(y, 1, self.geometry.lengths, periods).reshape(self.geometry.shape("output"))

    def _phases_to_channels(self, array: Array, first: int, sizes: tuple[int, ...], periods: tuple[int, ...]) -> Array:
        """Split the spatial axes, which start at ``first``, by phase, and put the phases before the last axis."""
        pairs = [size for pair in zip(sizes, periods) for size in pair]
        array = array.reshape(*array.shape[:first], *pairs, *array.shape[first + len(sizes) :])
        unused = [width for count, period in zip(self._counts, periods) for width in ((0, 0), (0, count - period))]
        return move_axes(pad_axes(array, unused, first), *self._phase_places(first))

    def _channels_to_phases(self, array: Array, first: int) -> Array:
        """Take the phases out of the last axis, and put each after its spatial axis."""
        array = array.reshape(*array.shape[:-1], *self._counts, self.original.outputs)
        return move_axes(array, *reversed(self._phase_places(first)))

    def _phase_places(self, first: int) -> tuple[list[int], list[int]]:
        rank = self.original.rank
        return [first + 2 * index + 1 for index in range(rank)], list(range(-rank - 1, -1))
