"""The stock convolution, in the one layout for which XLA's CPU back end always has a library routine."""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from . import costs
from .formulation import Formulation
from .geometry import Geometry
from .stock import Convolution, correlation_axis


@dataclasses.dataclass(frozen=True)
class Direct(Formulation):
    """Inside a loop XLA does not bring a convolution into that layout by itself, and runs it one product at a time."""

    def accepts(self, g: Geometry) -> bool:
        return True

    def seconds(self, g: Geometry, output: bool, gradient: bool) -> float:
        transposes = sum(costs.copy(g.elements(role), 4) for role in ("input", "filter", "output"))
        return output * _library_seconds(g) + gradient * (_library_seconds(_correlation(g)) + transposes)

    def scratch(self, g: Geometry, output: bool, gradient: bool) -> int:
        return 0

    def output(self, g: Geometry, x: Array, w: Array) -> Array:
        stock = Convolution.channels_last(g, lax.Precision.HIGHEST)
        y = stock.output(stock.from_canonical("input", x), stock.from_canonical("filter", w))
        return stock.to_canonical("output", y)

    def correlate(self, g: Geometry, x: Array, dy: Array) -> Array:
        dw = self.output(_correlation(g), x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -3))
        return jnp.moveaxis(dw, 0, -3)


def _correlation(g: Geometry) -> Geometry:
    """The convolution that gives the filter gradient: batch and input channels change places."""
    return Geometry(g.inputs, tuple(map(correlation_axis, g.axes)), g.groups, g.batch, g.outputs)


def _library_seconds(g: Geometry) -> float:
    """A matrix product per group that reads the windows in place, zeros of a dilated input included."""
    depth = g.taps * g.inputs
    if g.rank > 3:
        return costs.STEP + g.products * 40 * costs.LOOP_PRODUCT
    seconds = costs.matmul(g.groups, g.positions, depth, g.outputs)
    packed = (
        g.rank == 2 and g.groups * max(g.inputs, g.outputs) > 16 and math.prod(a.input_dilation for a in g.axes) == 1
    )
    return seconds if packed else seconds + g.groups * costs.copy(g.positions * depth, g.inputs)
