"""The parts of an array that indexing can name, and cotangents for such parts.

A place can be read, overwritten and added to, each at a cost that does not depend on the size of the array.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import tuning
from .._compat import Aval
from ..ir.types import sharding_of
from ..ir.writes import is_small_part
from .cotangents import Cotangent, Pending, Update, masked, unit_axes, unmask
from .define import both

Shape = tuple[int, ...]
Mode = lax.GatherScatterMode

_STATIC = {"static": True}


def as_signed(index: Any) -> Any:
    """An index that XLA would clamp to the same place, in a type that a conversion to ``int`` does not wrap."""
    index, widest = jnp.asarray(index), jnp.iinfo(jnp.result_type(int))
    if jnp.iinfo(index.dtype).max <= widest.max:
        return index
    return jnp.minimum(index, index.dtype.type(widest.max)).astype(widest.dtype)


class Place(abc.ABC):
    """Part of an array. Subclasses are pytrees, whose leaves are their indices."""

    @abc.abstractmethod
    def add(self, buffer: Any, value: Any) -> Any:
        """``buffer`` with ``value`` added here. For booleans, that is their disjunction."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slice(Place):
    """What ``lax.slice`` reads."""

    starts: Shape = dataclasses.field(metadata=_STATIC)
    strides: Shape = dataclasses.field(metadata=_STATIC)

    def add(self, buffer: Any, value: Any) -> Any:
        spans = [size and (size - 1) * stride + 1 for size, stride in zip(value.shape, self.strides)]
        zero = lax.full((), 0, value.dtype)
        if is_small_part(math.prod(spans), buffer.size) and sharding_of(jax.typeof(buffer)) is None:
            spread = lax.pad(value, zero, [(0, 0, stride - 1) for stride in self.strides])
            return Window(self.starts, spread.shape).add(buffer, spread)
        each = zip(self.starts, spans, self.strides, buffer.shape)
        return buffer + lax.pad(
            value, zero, [(start, size - start - span, step - 1) for start, span, step, size in each]
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window(Place):
    """What ``lax.dynamic_slice`` reads: a block whose corner is moved, if need be, to keep it inside the array."""

    starts: Sequence[Any]
    shape: Shape = dataclasses.field(metadata=_STATIC)

    def read(self, buffer: Any, like: Aval | None = None) -> Any:
        return lax.dynamic_slice(buffer, self.starts, self.shape, allow_negative_indices=False)

    def write(self, buffer: Any, value: Any) -> Any:
        return lax.dynamic_update_slice(buffer, value, self.starts, allow_negative_indices=False)

    def add(self, buffer: Any, value: Any) -> Any:
        return self.write(buffer, self.read(buffer) + value)

    def in_bounds(self, shape: Shape) -> None:
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indexed(Place):
    """What ``lax.gather`` reads: windows that may overlap. One out of bounds is moved inside, or else dropped."""

    indices: Any
    numbers: lax.GatherDimensionNumbers = dataclasses.field(metadata=_STATIC)
    sizes: Shape = dataclasses.field(metadata=_STATIC)  # of one window, along each axis of the array
    clips: bool = dataclasses.field(metadata=_STATIC)
    is_sorted: bool = dataclasses.field(metadata=_STATIC)
    is_unique: bool = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of_gather(indices: Any, params: Any) -> Indexed:
        # A broken promise to stay in bounds is clipped too, and the derivative is that of what was computed.
        clips = params["mode"] != Mode.FILL_OR_DROP
        flags = params["indices_are_sorted"], params["unique_indices"] and not clips
        return Indexed(indices, params["dimension_numbers"], tuple(params["slice_sizes"]), clips, *flags)

    @staticmethod
    def of_scatter(indices: Any, params: Any, operand: Aval, updates: Aval) -> Indexed:
        numbers = lax.GatherDimensionNumbers(*params["dimension_numbers"])
        window = (updates.shape[axis] for axis in numbers.offset_dims)
        single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sizes = tuple(
            jax.core.min_dim(size, 1) if axis in single else next(window) for axis, size in enumerate(operand.shape)
        )
        is_unique = params["unique_indices"] or math.prod(indices.shape[:-1]) == 1
        return Indexed(indices, numbers, sizes, params["mode"] == Mode.CLIP, params["indices_are_sorted"], is_unique)

    @property
    def window_axes(self) -> list[int]:
        """The array's axes that ``numbers.offset_dims`` stand for in the part."""
        single = (*self.numbers.collapsed_slice_dims, *self.numbers.operand_batching_dims)
        return [axis for axis in range(len(self.sizes)) if axis not in single]

    @property
    def shape(self) -> Shape:
        window, batch = iter(self.window_axes), iter(self.indices.shape[:-1])
        rank = len(self.numbers.offset_dims) + self.indices.ndim - 1
        return tuple(self.sizes[next(window)] if i in self.numbers.offset_dims else next(batch) for i in range(rank))

    @property
    def _options(self) -> dict[str, Any]:
        mode = Mode.CLIP if self.clips else Mode.FILL_OR_DROP
        return {"indices_are_sorted": self.is_sorted, "unique_indices": self.is_unique, "mode": mode}

    def per_window(self, values: Any) -> Any:
        """One value for each window, with the rank of the part."""
        return lax.expand_dims(values, self.numbers.offset_dims)

    def read(self, buffer: Any, like: Aval | None = None, fill: Any = 0) -> Any:
        """``like`` gives the part's sharding, where that is explicit."""
        if buffer.size == 0:
            return lax.full(self.shape, fill, buffer.dtype)

        def gather(buffer: Any, indices: Any) -> Any:
            return lax.gather(buffer, indices, self.numbers, self.sizes, fill_value=fill, **self._options)

        return _with_sharding(gather, like, buffer, self.indices)

    def combine(self, scatter: Callable[..., Any], buffer: Any, value: Any) -> Any:
        """Apply one of the ``lax.scatter`` functions here."""

        def combined(buffer: Any, indices: Any, value: Any) -> Any:
            return scatter(buffer, indices, value, lax.ScatterDimensionNumbers(*self.numbers), **self._options)

        if buffer.size == 0 or value.size == 0:
            return buffer
        return _with_sharding(combined, jax.typeof(buffer), buffer, self.indices, value)

    def write(self, buffer: Any, value: Any) -> Any:
        """Where windows overlap, ``value`` must agree with itself."""
        return self.combine(lax.scatter, buffer, value)

    def add(self, buffer: Any, value: Any) -> Any:
        return self.combine(lax.scatter_max if buffer.dtype == bool else lax.scatter_add, buffer, value)

    def in_bounds(self, shape: Shape) -> Any:
        """A mask for the part, false for the windows that an array of this shape drops; ``None`` if none can be."""
        axes = self.numbers.start_index_map
        if self.clips or not axes:
            return None
        indices = self.indices.astype(jnp.int32) if self.indices.dtype.itemsize < 4 else self.indices
        last = jnp.asarray([shape[axis] - self.sizes[axis] for axis in axes], indices.dtype)
        inside = (indices >= 0) & (indices <= lax.expand_dims(last, range(indices.ndim - 1)))
        return self.per_window(inside.all(-1))


def _with_sharding(function: Callable[..., Any], like: Aval | None, *args: Any) -> Any:
    """Explicit sharding cannot infer the result of a gather or a scatter, so it is told."""
    sharding = None if like is None else sharding_of(like)
    return function(*args) if sharding is None else jax.sharding.auto_axes(function, out_sharding=sharding)(*args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part(Update):
    """The cotangent of what was read from a place. With zeros for all its leaves, it adds and marks nothing."""

    place: Place
    value: Any
    live: Any

    def add_to(self, buffer: Any) -> Any:
        return self.place.add(buffer, self.value)

    def mark(self, live: Any) -> Any:
        if isinstance(self.place, Slice) and any(a == 1 != b for a, b in zip(live.shape, self.value.shape)):
            shape = [b if a != 1 or b == 0 else 1 for a, b in zip(live.shape, self.value.shape)]
            return self.place.add(live, jnp.broadcast_to(self.live, shape))
        return self.place.add(live, _full_mask(self.live, self.value))

    def even_axes(self, shape: Sequence[int]) -> set[int]:
        whole = {
            axis
            for axis, size in enumerate(shape)
            if isinstance(self.place, Slice) and size == self.value.shape[axis] != 0
        }
        return whole & unit_axes(self.live, len(shape))

    @classmethod
    def add_all(cls, buffer: Any, updates: Sequence[Part]) -> Any:
        slices = [part for part in updates if isinstance(part.place, Slice)]
        if not isinstance(buffer.size, int) or sharding_of(jax.typeof(buffer)) is not None:
            return super().add_all(buffer, updates)
        tiny = [part for part in slices if part.value.size <= tuning.SCATTER_MOST_SLICE_SIZE]
        if (joined := _concatenated(slices, buffer.shape)) is not None:
            buffer, done = buffer + joined, slices
        elif len(tiny) > tuning.SCATTER_LEAST_SLICES and buffer.ndim:
            buffer, done = _scatter_slices(buffer, tiny), tiny
        else:
            done = []
        added = set(map(id, done))
        return super().add_all(buffer, [part for part in updates if id(part) not in added])


def _concatenated(slices: Sequence[Any], shape: Shape) -> Any:
    """The values of these slices joined, if they cut an array of this shape into pieces along one axis."""
    axes = {axis for part in slices for axis, size in enumerate(part.value.shape) if size != shape[axis]}
    if len(axes) != 1 or any(stride != 1 for part in slices for stride in part.place.strides):
        return None
    (axis,) = axes
    ordered = sorted(slices, key=lambda part: part.place.starts[axis])
    edges = list(itertools.accumulate((part.value.shape[axis] for part in ordered), initial=0))
    if edges != [*(part.place.starts[axis] for part in ordered), shape[axis]]:
        return None
    return lax.concatenate([part.value for part in ordered], axis)


def _scatter_slices(buffer: Any, slices: Sequence[Any]) -> Any:
    positions = [
        np.indices(part.value.shape).reshape(buffer.ndim, -1).T * part.place.strides + part.place.starts
        for part in slices
    ]
    values = jnp.concatenate([part.value.ravel() for part in slices])
    axes = tuple(range(buffer.ndim))
    numbers = lax.ScatterDimensionNumbers((), axes, axes)
    return lax.scatter_add(buffer, np.concatenate(positions), values, numbers, mode=Mode.PROMISE_IN_BOUNDS)


def pending(place: Place, cotangent: Cotangent) -> Pending:
    """The cotangent of an array, from that of what was read from ``place``."""
    value, live = unmask(cotangent)
    return Pending(None, (Part(place, value, np.True_ if live is None else live),))


def cotangent_at(place: Window | Indexed, cotangent: Cotangent, like: Aval) -> Cotangent:
    """The part of an array's cotangent that is at ``place``."""
    value, live = unmask(cotangent)
    if live is not None:
        is_uniform = all(size == 1 for size in live.shape)
        live = live.reshape(()) if is_uniform else place.read(_full_mask(live, value), like)
    return masked(place.read(value, like), both(live, place.in_bounds(value.shape), like.ndim))


def overwritten(place: Window | Indexed, cotangent: Cotangent, part: Cotangent) -> Cotangent:
    """An array's cotangent with ``part`` instead of what it has at ``place``."""
    (value, live), (new, new_live) = unmask(cotangent), unmask(part)
    if live is not None or new_live is not None:
        live = place.write(_full_mask(live, value), _full_mask(new_live, new))
    return masked(place.write(value, new), live)


def _full_mask(live: Any, value: Any) -> Any:
    if live is None:
        return jnp.ones_like(value, bool)
    return live if jnp.shape(live) == value.shape and value.ndim else jnp.zeros_like(value, bool) | live
