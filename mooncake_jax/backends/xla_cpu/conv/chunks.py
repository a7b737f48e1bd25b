"""Running a formulation on a piece of the batch at a time, so that its temporary arrays stay small.

XLA asks the system for its temporary memory on every call, and a fresh page costs as much as ten passes over it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .... import tuning
from ....numerics.geometry import Geometry, ceil_div
from .formulation import Formulation, pad_axes


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Each image is cut into ``bands`` along its first axis, and the bands of all images into ``count`` chunks."""

    count: int = 1
    bands: int = 1

    @classmethod
    def fitting(cls, g: Geometry, scratch_bytes: int) -> Chunks:
        # Every chunk reads the whole filter, so it should be the smaller part.
        wanted = min(ceil_div(scratch_bytes, tuning.CONV_CHUNK_BYTES), g.positions // (4 * g.inputs))
        if scratch_bytes <= tuning.CONV_LOOP_BYTES or wanted < 2:
            return cls()
        if wanted < 2 * g.batch or g.rank == 0:
            divisors = (count for count in range(1, g.batch + 1) if g.batch % count == 0)
            return cls(min(divisors, key=lambda count: max(count / wanted, wanted / count)))
        bands = min(ceil_div(wanted, g.batch), ceil_div(g.axes[0].length, tuning.CONV_LEAST_ROWS))
        return cls(g.batch * bands, bands)

    def piece(self, g: Geometry) -> Geometry:
        """The geometry of one chunk."""
        if self.bands > 1:
            axis = g.axes[0]
            size = (ceil_div(axis.length, self.bands) - 1) * axis.stride + axis.extent
            g = g.with_axes([dataclasses.replace(axis, size=size, low=0, high=0), *g.axes[1:]])
        return g.with_batch(g.batch * self.bands // self.count)

    def run(
        self, formulation: Formulation, g: Geometry, x: Array, w: Array | None, dy: Array | None
    ) -> tuple[Array | None, Array | None]:
        """The output if ``w`` is given, and the filter gradient if ``dy`` is. A single chunk comes padded."""
        piece = self.piece(g)
        weights = None if w is None else formulation.prepare(piece, w)

        def both(x: Array, dy: Array | None) -> tuple[Array | None, Array | None]:
            x = formulation.read(piece, x if self.count == 1 else formulation.pad(piece, x))
            y = None if weights is None else formulation.output(piece, x, weights)
            return y, None if dy is None else formulation.correlate(piece, x, dy)

        if self.count == 1:
            y, correlation = both(x, dy)
        else:
            pieces = self._cut_input(g, x), None if dy is None else self._cut_output(g, dy)
            y, correlation = _map_and_sum(both, pieces)
            y = None if y is None else self._join_output(g, y)
        return y, None if correlation is None else formulation.finish(piece, correlation)

    def _cut_input(self, g: Geometry, x: Array) -> Array:
        piece = self.piece(g)
        if self.bands > 1:
            axis, band = g.axes[0], piece.axes[0]
            rows = np.arange(self.bands)[:, None] * band.length * band.stride + np.arange(band.size)
            x = pad_axes(x, [(axis.low, axis.reach - axis.size - axis.low)])
            x = jnp.take(pad_axes(x, [(0, int(rows.max()) + 1 - axis.reach)]), rows, axis=1, mode="clip")
        return x.reshape(self.count, *piece.shape("input"))

    def _cut_output(self, g: Geometry, y: Array) -> Array:
        if self.bands > 1:
            y = pad_axes(y, [(0, -g.axes[0].length % self.bands)])
        return y.reshape(self.count, *self.piece(g).shape("output"))

    def _join_output(self, g: Geometry, y: Array) -> Array:
        if self.bands == 1:
            return y.reshape(g.shape("output"))
        return y.reshape(g.batch, -1, *y.shape[3:])[:, : g.axes[0].length]


def _map_and_sum(function: Callable[..., tuple[Any, Any]], pieces: tuple[Any, ...]) -> tuple[Any, Any]:
    """Over the leading axis of ``pieces``, stack the function's first result and sum its second."""
    function = jax.jit(function)  # traced once, for the shape of the sum and for the loop
    count, anything = len(pieces[0]), pieces[0][(0,) * pieces[0].ndim]

    def step(index: int | Array, results: tuple[Any, Any]) -> tuple[Any, Any]:
        stack, running = results
        entry, summand = function(*jax.tree.map(lambda piece: lax.dynamic_index_in_dim(piece, index, 0, False), pieces))
        stack = jax.tree.map(lambda stack, entry: lax.dynamic_update_index_in_dim(stack, entry, index, 0), stack, entry)
        return stack, jax.tree.map(jnp.add, running, summand)

    entry, summand = jax.eval_shape(function, *jax.tree.map(lambda piece: piece[0], pieces))
    # Filled from the data, because XLA would allocate a constant at the start of the whole program.
    stack = jax.tree.map(lambda entry: lax.broadcast(anything, (count, *entry.shape)), entry)
    return lax.fori_loop(0, count, step, (stack, jax.tree.map(jnp.zeros_like, summand)))
