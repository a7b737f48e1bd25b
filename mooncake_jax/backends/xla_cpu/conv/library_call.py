"""XLA's own convolution, in the one layout for which XLA's CPU back end always has a library routine."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from ....numerics.convolution import Convolution, correlation_axis
from ....numerics.geometry import Geometry
from ....target import Target
from . import costs
from .formulation import Formulation


@dataclasses.dataclass(frozen=True)
class LibraryCall(Formulation):
    """Inside a loop XLA does not bring a convolution into that layout by itself, and runs it one product at a time."""

    def accepts(self, g: Geometry) -> bool:
        return g.taps > 1  # otherwise a plain matrix product is always faster

    def seconds(self, target: Target, g: Geometry, output: bool, gradient: bool) -> float:
        transposes = sum(costs.copy(g.elements(role), 1) for role in ("input", "filter", "output"))
        # A stride becomes a dilation of the cotangent, whose rows the library then reads one at a time.
        slowdown = 4 if any(axis.stride > 1 for axis in g.axes) else 1.6
        return output * _library_seconds(target, g) + gradient * (
            slowdown * _library_seconds(target, _correlation(g)) + transposes
        )

    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        return 0

    def is_inline(self, g: Geometry, gradient: bool) -> bool:
        return True

    def pad(self, g: Geometry, x: Array) -> Array:
        return x

    def output(self, g: Geometry, x: Array, w: Array) -> Array:
        plain = Convolution.channels_last(g, lax.Precision.HIGHEST)
        y = plain.output(plain.from_canonical("input", x), plain.from_canonical("filter", w))
        return plain.to_canonical("output", y)

    def correlate(self, g: Geometry, x: Array, dy: Array) -> Array:
        dw = self.output(_correlation(g), x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -3))
        return jnp.moveaxis(dw, 0, -3)


def _correlation(g: Geometry) -> Geometry:
    """The convolution that gives the filter gradient: batch and input channels change places."""
    return Geometry(g.inputs, tuple(map(correlation_axis, g.axes)), g.groups, g.batch, g.outputs)


def _library_seconds(target: Target, g: Geometry) -> float:
    """A matrix product that reads the windows in place, the zeros of a dilated input included."""
    reads = g.positions * g.taps * g.groups  # runs of channels
    seconds = costs.matmul(target, g.groups, g.positions, g.taps * g.inputs, g.outputs) + reads * costs.WINDOW_READ
    if g.groups > 1 or g.rank > 2:
        return 6 * seconds
    if g.rank < 2 or max(g.inputs, g.outputs) <= 16 or any(axis.input_dilation > 1 for axis in g.axes):
        return seconds + costs.copy(reads * max(g.inputs, 8)) / 2  # the fastest routine does not take these
    return seconds * costs.library_slowdown(target)
