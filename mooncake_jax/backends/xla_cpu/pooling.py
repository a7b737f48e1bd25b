"""Pooling as arithmetic on shifted slices, which XLA turns into vector loops. Its own window ops are scalar loops."""

import functools
from collections.abc import Callable

from jax import Array

from ...numerics.windows import Window, taps_of
from ...target import Target


def by_slices(target: Target, x: Array, *, window: Window, reducer: Callable[..., Array], start: float) -> Array | None:
    if not window.unrollable:
        return None
    for stage in window.stages():
        x = functools.reduce(reducer, taps_of(x, stage, start))
    return x
