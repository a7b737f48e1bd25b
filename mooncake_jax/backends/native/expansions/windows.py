"""Convolutions and pooling with few taps, as stencils: one shifted slice for each tap."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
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


def convolution(x: Array, weights: Array, *, dimension_numbers: Any, feature_group_count: int, **params: Any) -> Array:
    x, weights = x.transpose(dimension_numbers.lhs_spec), weights.transpose(dimension_numbers.rhs_spec)
    (outputs, inputs, *window), groups, ones = weights.shape, feature_group_count, (1,) * (x.ndim - 2)
    x, weights = x.reshape(len(x), groups, 1, inputs, *x.shape[2:]), weights.reshape(groups, -1, inputs, *window)
    strides, spread, dilation = ((1, 1, 1, 1, *params[n]) for n in ("window_strides", "lhs_dilation", "rhs_dilation"))
    taps = _taps(x, 0, (1, 1, 1, 1, *window), strides, [*[(0, 0)] * 4, *params["padding"]], spread, dilation)
    terms = (part * weights[(..., *tap[4:])].reshape(1, groups, -1, inputs, *ones) for tap, part in taps)
    total = functools.reduce(jnp.add, terms).sum(3)
    return total.reshape(len(x), outputs, *total.shape[3:]).transpose(np.argsort(dimension_numbers.out_spec))
