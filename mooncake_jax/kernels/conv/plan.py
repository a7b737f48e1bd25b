"""Choosing formulations for a geometry by the cost model, and running the choice."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import costs
from .chunks import Chunks
from .direct import Direct
from .formulation import Formulation, move_axes
from .geometry import Geometry, Role
from .patches import Patches
from .phases import Phases
from .taps import Taps
from .winograd import Winograd

EXACT: tuple[Formulation, ...] = (Direct(), Patches(), Taps())
FORMULATIONS: tuple[Formulation, ...] = (*EXACT, Winograd(4), Winograd(6))


@dataclasses.dataclass(frozen=True)
class Step:
    """Slide windows over one image, the ``source``, to find the other image, the filter, or both."""

    geometry: Geometry
    source: Role
    results: tuple[Role, ...]
    formulation: Formulation
    phased: bool
    chunks: Chunks
    seconds: float

    def __str__(self) -> str:
        chunks = f" in {self.chunks.count} chunks" * (self.chunks.count > 1)
        name = type(self.formulation).__name__.lower()
        return f"{' and '.join(self.results)} by {name} over the {self.source}{chunks}"

    def run(self, arrays: Mapping[Role, Array]) -> dict[Role, Array]:
        backwards = self.source == "output"
        other: Role = "input" if backwards else "output"
        g = self.geometry.transposed() if backwards else self.geometry
        phases = Phases(g) if self.phased else None
        w = arrays["filter"] if other in self.results else None
        dy = arrays[other] if "filter" in self.results else None
        if w is not None and backwards:
            w = _transposed_filter(w)
        if phases:
            w = None if w is None else phases.split_filter(w)
            dy = None if dy is None else phases.split_output(dy)
        y, dw = self.chunks.run(self.formulation, phases.geometry if phases else g, arrays[self.source], w, dy)
        results: dict[Role, Array] = {}
        if y is not None:
            results[other] = phases.merge_output(y) if phases else y
        if dw is not None:
            dw = phases.merge_filter(dw) if phases else dw
            results["filter"] = _transposed_filter(dw) if backwards else dw
        return results


def _transposed_filter(w: Array) -> Array:
    return move_axes(jnp.flip(w, range(w.ndim - 3)), (-3, -1), (-1, -3))


def candidates(
    geometry: Geometry,
    results: tuple[Role, ...],
    dtype: np.dtype,
    formulations: tuple[Formulation, ...] = FORMULATIONS,
    chunked: bool = True,
) -> Iterator[Step]:
    """Every single step that gives all of ``results``."""
    sides: tuple[tuple[Role, Geometry], ...] = (("input", geometry), ("output", geometry.transposed()))
    for source, g in sides:
        if source in results:
            continue
        gradient, output = "filter" in results, results != ("filter",)
        ordinary = Phases(g).geometry if Phases.accepts(g) else None
        if ordinary != g and not (gradient and source == "output"):
            seconds = Direct().seconds(g, output, gradient) * _penalty(Direct(), dtype)
            yield Step(geometry, source, results, Direct(), False, Chunks(), seconds)
        if ordinary is None:
            continue
        shuffles = len(results) * (ordinary != g) * costs.copy(g.elements("output"), g.groups * g.outputs)
        for formulation in formulations:
            if formulation.accepts(ordinary):
                scratch = formulation.scratch(ordinary, output, gradient) * dtype.itemsize
                chunks = Chunks.fitting(ordinary, scratch) if chunked else Chunks()
                seconds = chunks.count * formulation.seconds(chunks.piece(ordinary), output, gradient)
                seconds = seconds * _penalty(formulation, dtype) + shuffles
                yield Step(geometry, source, results, formulation, ordinary != g, chunks, seconds)


def _penalty(formulation: Formulation, dtype: np.dtype) -> float:
    """XLA has no library convolution for complex numbers."""
    return 20 if formulation == Direct() and dtype.kind == "c" else 1


@functools.lru_cache(maxsize=1024)
def plan(
    geometry: Geometry,
    results: tuple[Role, ...],
    dtype: np.dtype,
    formulations: tuple[Formulation, ...] = FORMULATIONS,
    chunked: bool = True,
) -> tuple[Step, ...]:
    """The cheapest steps that give ``results``, together or one at a time."""
    plans = [(step,) for step in candidates(geometry, results, dtype, formulations, chunked)]
    if len(results) > 1:
        plans.append(tuple(plan(geometry, (role,), dtype, formulations, chunked)[0] for role in results))
    return min(plans, key=lambda steps: sum(step.seconds for step in steps))
