"""The sizes of a convolution, apart from the order of its arrays' axes.

A convolution ties three arrays together. The kernels take them in one *canonical* layout::

    input   (batch, *sizes,   groups, inputs)
    filter  (*windows, inputs, groups, outputs)
    output  (batch, *lengths, groups, outputs)

The sum of ``conv(input, filter) * output`` is linear in each of the three. Its gradient by ``output`` is the
convolution, and its gradients by ``input`` and ``filter`` are the pullback. So every operation in this package is
"given two of the roles, find the third". A *tap* is one position in the filter's window.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal

import jax

Role = Literal["input", "filter", "output"]
ROLES: tuple[Role, ...] = ("input", "filter", "output")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def dilated(size: int, dilation: int) -> int:
    """The span of ``size`` elements that lie ``dilation`` apart."""
    return 0 if size == 0 else (size - 1) * dilation + 1


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis. Output ``o`` meets tap ``k`` at ``o * stride + k * dilation - low`` in the dilated input."""

    size: int
    window: int
    stride: int = 1
    low: int = 0
    high: int = 0
    dilation: int = 1
    input_dilation: int = 1

    @property
    def extent(self) -> int:
        """The span of the dilated window."""
        return dilated(self.window, self.dilation)

    @property
    def spread(self) -> int:
        """The span of the dilated input."""
        return dilated(self.size, self.input_dilation)

    @property
    def length(self) -> int:
        """The size of the output."""
        return jax.core.max_dim((self.spread + self.low + self.high - self.extent) // self.stride + 1, 0)

    @property
    def reach(self) -> int:
        """The span of the padded input that the windows cover."""
        return dilated(self.length, self.stride) + self.extent - 1

    def transposed(self) -> Axis:
        """The axis of the convolution that slides the reversed filter over the output to give the input."""
        return Axis(
            size=self.length,
            window=self.window,
            stride=self.input_dilation,
            low=self.extent - 1 - self.low,
            high=self.spread + self.low - dilated(self.length, self.stride),
            dilation=self.dilation,
            input_dilation=self.stride,
        )


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution's sizes. ``inputs`` and ``outputs`` count the channels of one group."""

    batch: int
    axes: tuple[Axis, ...]
    groups: int
    inputs: int
    outputs: int

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(axis.window for axis in self.axes)

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.windows)

    @property
    def positions(self) -> int:
        """The number of windows in the whole batch."""
        return self.batch * math.prod(self.lengths)

    @property
    def is_empty(self) -> bool:
        return any(0 in self.shape(role) for role in ROLES)

    @property
    def is_static(self) -> bool:
        """Whether no size is symbolic, as sizes may be under ``jax.export``."""
        return not any(jax.export.is_symbolic_dim(size) for role in ROLES for size in self.shape(role))

    def shape(self, role: Role) -> tuple[int, ...]:
        """The canonical shape of an array."""
        if role == "filter":
            return (*self.windows, self.inputs, self.groups, self.outputs)
        if role == "input":
            return (self.batch, *(axis.size for axis in self.axes), self.groups, self.inputs)
        return (self.batch, *self.lengths, self.groups, self.outputs)

    def elements(self, role: Role) -> int:
        return math.prod(self.shape(role))

    def with_axes(self, axes: Iterable[Axis]) -> Geometry:
        return dataclasses.replace(self, axes=tuple(axes))

    def with_batch(self, batch: int) -> Geometry:
        return dataclasses.replace(self, batch=batch)

    def transposed(self) -> Geometry:
        """The convolution whose input is this one's output, and whose output is this one's input."""
        axes = tuple(axis.transposed() for axis in self.axes)
        return Geometry(self.batch, axes, self.groups, inputs=self.outputs, outputs=self.inputs)
