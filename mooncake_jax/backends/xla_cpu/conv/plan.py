"""Choosing formulations for a geometry by the cost model, and running the choice."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....numerics.geometry import Geometry, Role
from ....target import Target
from ..barriers import after, ready, uninlined_call
from . import costs
from .chunks import Chunks
from .direct import Direct
from .formulation import Formulation, move_axes
from .im2col import Im2col
from .library_call import LibraryCall
from .phases import Phases
from .winograd import Winograd


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Slide windows over one image, the ``source``, to find the other image, the filter, or both."""

    geometry: Geometry
    source: Role
    results: tuple[Role, ...]
    formulation: Formulation
    phased: bool
    chunks: Chunks = dataclasses.field(default_factory=Chunks)
    seconds: float = 0.0
    target: Target = dataclasses.field(default_factory=Target)

    @property
    def name(self) -> str:
        return type(self.formulation).__name__.lower().replace("call", " call")

    def __str__(self) -> str:
        chunks = f" in {self.chunks.count} chunks" * (self.chunks.count > 1)
        return f"{' and '.join(self.results)} by {self.name} over the {self.source}{chunks}"

    def run(self, arrays: Mapping[Role, Array]) -> dict[Role, Array]:
        backwards = self.source == "output"
        other: Role = "input" if backwards else "output"
        g = self.geometry.transposed() if backwards else self.geometry
        phases = Phases(g) if self.phased else None
        g = phases.geometry if phases else g

        def work(x: Array, w: Array | None, dy: Array | None) -> tuple[Array | None, Array | None]:
            if w is not None:
                w = _transposed_filter(w) if backwards else w
                w = phases.split_filter(w) if phases else w
            y, dw = self.chunks.run(self.formulation, g, x, w, dy)
            if dw is not None:
                dw = phases.merge_filter(dw) if phases else dw
                dw = _transposed_filter(dw) if backwards else dw
            return y, dw

        x = arrays[self.source]
        w = arrays["filter"] if other in self.results else None
        dy = arrays[other] if "filter" in self.results else None
        dy = phases.split_output(dy) if phases and dy is not None else dy
        if self.chunks.count > 1:
            y, dw = work(x, w, dy)
        elif self.formulation.is_inline(g, gradient=dy is not None) or (self.target.partitioned and dy is not None):
            # Inside a call, the sum of a filter's gradient over devices could not be merged with the other sums.
            y, dw = work(self.formulation.pad(g, x), w, dy)
        else:
            # XLA starts everything as early as it can. Outside a call or a loop it would transform every filter and
            # every saved image of a model long before they are needed, and hold them all. Only the padding stays
            # outside, to fuse with whatever makes the image.
            is_padded = self.source == "input" and any(axis.low or axis.high for axis in g.axes)
            if is_padded and dy is not None and (flag := ready(self.target, dy)) is not None:
                x = after(flag, x)
            y, dw = uninlined_call(work, self.formulation.pad(g, x), w, dy)
        found = {other: phases.merge_output(y) if phases and y is not None else y, "filter": dw}
        return {role: array for role, array in found.items() if array is not None}


def _transposed_filter(w: Array) -> Array:
    return move_axes(jnp.flip(w, range(w.ndim - 3)), (-3, -1), (-1, -3))


@dataclasses.dataclass(frozen=True)
class Options:
    """What, besides the geometry, the choice depends on."""

    dtype: np.dtype
    exact: bool = False  # rules out Winograd's extra rounding
    # If it is partitioned, XLA would gather the arrays for a loop.
    target: Target = dataclasses.field(default_factory=Target)

    @property
    def formulations(self) -> list[Formulation]:
        exact = [LibraryCall(), Im2col(), Direct(self.target.partitioned)]
        return exact if self.exact else [*exact, *map(Winograd, (4, 6, 8))]


def candidates(geometry: Geometry, results: tuple[Role, ...], options: Options) -> Iterator[Algorithm]:
    """Every single algorithm that gives all of ``results``."""
    sides: tuple[tuple[Role, Geometry], ...] = (("input", geometry), ("output", geometry.transposed()))
    for source, g in sides:
        if source in results:
            continue
        ordinary = Phases(g).geometry if Phases.accepts(g) else None
        # Without phases, only the library call takes a dilated input. It would let ignored inputs reach the filter.
        needed = ordinary is None or (ordinary != g and LibraryCall().accepts(g))
        if needed and not (source == "output" and "filter" in results):
            yield _priced(Algorithm(geometry, source, results, LibraryCall(), phased=False), g, options)
        for formulation in options.formulations:
            if options.target.partitioned and "filter" in results and isinstance(formulation, Winograd):
                continue  # devices would exchange the transformed filter, which is several times larger
            if ordinary is not None and formulation.accepts(ordinary):
                variant = formulation.for_swapped_filter() if source == "output" and ordinary == g else formulation
                yield _priced(Algorithm(geometry, source, results, variant, phased=ordinary != g), ordinary, options)


def _priced(algorithm: Algorithm, g: Geometry, options: Options) -> Algorithm:
    """The algorithm with its chunks and its time. ``g`` is the geometry that its formulation sees."""
    wanted = algorithm.results != ("filter",), "filter" in algorithm.results
    scratch = algorithm.formulation.scratch(g, *wanted) * options.dtype.itemsize
    chunks = Chunks() if options.target.partitioned else Chunks.fitting(g, scratch)
    seconds = chunks.count * algorithm.formulation.seconds(options.target, chunks.piece(g), *wanted)
    if algorithm.formulation == LibraryCall():  # XLA has no library convolution for complex numbers
        seconds *= 20 if options.dtype.kind == "c" else costs.CAUTION
    seconds += costs.memory(scratch // chunks.count)
    if chunks.count > 1:
        seconds += costs.copy(g.elements("output"))
    if algorithm.phased:
        seconds += sum(wanted) * costs.copy(g.elements("output"))
    if algorithm.source == "output" and not algorithm.formulation.swapped:
        seconds += sum(wanted) * costs.copy(g.elements("filter"), 1)
    return dataclasses.replace(algorithm, chunks=chunks, seconds=seconds, target=options.target)


def plan(geometry: Geometry, results: tuple[Role, ...], options: Options) -> tuple[Algorithm, ...]:
    """The cheapest algorithms that give ``results``, together or one at a time."""
    plans: list[tuple[Algorithm, ...]] = [(algorithm,) for algorithm in candidates(geometry, results, options)]
    if len(results) > 1:
        plans.append(tuple(plan(geometry, (role,), options)[0] for role in results))
    return min(plans, key=lambda algorithms: sum(algorithm.seconds for algorithm in algorithms))


def algorithms_for(
    target: Target, geometry: Geometry, results: tuple[Role, ...], precision: Any, dtype: np.dtype
) -> tuple[Algorithm, ...]:
    working = _working_type(dtype)
    exact = working != dtype or precision not in (None, (lax.Precision.DEFAULT,) * 2)
    # An exported module may be partitioned later, and may not ask for layouts, which those kernels never do.
    target = dataclasses.replace(target, partitioned=target.partitioned or target.exported)
    return plan(geometry, results, Options(working, exact, target))


def by_cheapest_algorithms(target: Target, *operands: Array, contraction: Any) -> list[Array] | None:
    if not contraction.geometry.is_static:
        return None
    dtype = operands[0].dtype
    arrays = {role: array.astype(_working_type(dtype)) for role, array in zip(contraction.operands, operands)}
    chosen = algorithms_for(target, contraction.geometry, contraction.results, contraction.precision, dtype)
    results = dict(pair for algorithm in chosen for pair in algorithm.run(arrays).items())
    return [results[role].astype(dtype) for role in contraction.results]


def _working_type(dtype: np.dtype) -> np.dtype:
    """Half precisions accumulate in float32."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
