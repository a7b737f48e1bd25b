"""Choosing formulations for a geometry by the cost model, and running the choice."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....numerics.geometry import Geometry, Role
from ..barriers import uninlined_call
from ..waiting import after, ready
from . import costs
from .chunks import Chunks
from .direct import Direct
from .formulation import Formulation, move_axes
from .im2col import Im2col
from .library_call import LibraryCall
from .phases import Phases
from .winograd import Winograd


@dataclasses.dataclass(frozen=True)
class Step:
    """Slide windows over one image, the ``source``, to find the other image, the filter, or both."""

    geometry: Geometry
    source: Role
    results: tuple[Role, ...]
    formulation: Formulation
    phased: bool
    chunks: Chunks = dataclasses.field(default_factory=Chunks)
    seconds: float = 0.0
    partitioned: bool = False

    @property
    def name(self) -> str:
        return type(self.formulation).__name__.lower()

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
        elif self.formulation.is_inline(g, gradient=dy is not None) or (self.partitioned and dy is not None):
            # Inside a call, the sum of a filter's gradient over devices could not be merged with the other sums.
            y, dw = work(self.formulation.pad(g, x), w, dy)
        else:
            # XLA starts everything as early as it can. Outside a call or a loop it would transform every filter and
            # every saved image of a model long before they are needed, and hold them all. Only the padding stays
            # outside, to fuse with whatever makes the image.
            if self.source == "input" and dy is not None and any(axis.low or axis.high for axis in g.axes):
                x = after(ready(dy), x)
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
    partitioned: bool = False  # XLA will split the arrays among devices, and would gather them for a loop

    @property
    def formulations(self) -> list[Formulation]:
        exact = [LibraryCall(), Im2col(), Direct(self.partitioned)]
        return exact if self.exact else [*exact, *map(Winograd, (4, 6, 8))]


def candidates(geometry: Geometry, results: tuple[Role, ...], options: Options) -> Iterator[Step]:
    """Every single step that gives all of ``results``."""
    sides: tuple[tuple[Role, Geometry], ...] = (("input", geometry), ("output", geometry.transposed()))
    for source, g in sides:
        if source in results:
            continue
        ordinary = Phases(g).geometry if Phases.accepts(g) else None
        # Without phases, only the stock routine takes a dilated input. It would let ignored inputs reach the filter.
        needed = ordinary is None or (ordinary != g and LibraryCall().accepts(g))
        if needed and not (source == "output" and "filter" in results):
            yield _priced(Step(geometry, source, results, LibraryCall(), phased=False), g, options)
        for formulation in options.formulations:
            if options.partitioned and "filter" in results and isinstance(formulation, Winograd):
                continue  # devices would exchange the transformed filter, which is several times larger
            if ordinary is not None and formulation.accepts(ordinary):
                variant = formulation.for_swapped_filter() if source == "output" and ordinary == g else formulation
                yield _priced(Step(geometry, source, results, variant, phased=ordinary != g), ordinary, options)


def _priced(step: Step, g: Geometry, options: Options) -> Step:
    """The step with its chunks and its time. ``g`` is the geometry that its formulation sees."""
    wanted = step.results != ("filter",), "filter" in step.results
    scratch = step.formulation.scratch(g, *wanted) * options.dtype.itemsize
    chunks = Chunks() if options.partitioned else Chunks.fitting(g, scratch)
    seconds = chunks.count * step.formulation.seconds(chunks.piece(g), *wanted)
    if step.formulation == LibraryCall():  # XLA has no library convolution for complex numbers
        seconds *= 20 if options.dtype.kind == "c" else costs.CAUTION
    seconds += costs.memory(scratch // chunks.count)
    if chunks.count > 1:
        seconds += costs.copy(g.elements("output"))
    if step.phased:
        seconds += sum(wanted) * costs.copy(g.elements("output"))
    if step.source == "output" and not step.formulation.swapped:
        seconds += sum(wanted) * costs.copy(g.elements("filter"), 1)
    return dataclasses.replace(step, chunks=chunks, seconds=seconds, partitioned=options.partitioned)


@functools.lru_cache(maxsize=1024)
def plan(geometry: Geometry, results: tuple[Role, ...], options: Options) -> tuple[Step, ...]:
    """The cheapest steps that give ``results``, together or one at a time."""
    plans: list[tuple[Step, ...]] = [(step,) for step in candidates(geometry, results, options)]
    if len(results) > 1:
        plans.append(tuple(plan(geometry, (role,), options)[0] for role in results))
    return min(plans, key=lambda steps: sum(step.seconds for step in steps))
