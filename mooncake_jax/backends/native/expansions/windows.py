"""Pooling with few taps, as a stencil: one shifted slice for each tap."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array, lax


def _taps(
    x: Array, fill: Any, window: Sequence[int], strides: Sequence[int], padding: Any, spread: Any, dilation: Any
) -> Iterator[tuple[tuple[int, ...], Array]]:
    x = lax.pad(x, np.asarray(fill, x.dtype), [(*ends, step - 1) for ends, step in zip(padding, spread)])
    reach = [size - (taps - 1) * step for size, taps, step in zip(x.shape, window, dilation)]
    for tap in itertools.product(*map(range, window)):
        starts = [at * step for at, step in zip(tap, dilation)]
        yield tap, lax.slice(x, starts, [start + size for start, size in zip(starts, reach)], strides)


def pooled(
    combine: Callable[[Array, Array], Array],
    fill: float,
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Any,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    taps = _taps(x, fill, window_dimensions, window_strides, padding, base_dilation, window_dilation)
    return functools.reduce(combine, (part for _, part in taps))
