"""Reductions over sliding windows, and the two ops in which JAX writes their derivatives.

These rules emit XLA's own window ops wherever it has them. The first of equal elements wins a maximum.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from ..ad.cotangents import Cotangent, zero_cotangent
from ..ad.define import linear
from ..ad.masks import spread_cotangent
from ..ad.site import Site
from ..ir.read import read
from ..ir.types import vary_like
from ..numerics import windows
from ..numerics.windows import Window
from .builders import by_formula, direct


def window_of(site: Site, operand: int = 0) -> Window:
    return Window.of(site.avals[operand].shape, site.params)


def _spread_sums(dy: Any, window: Window) -> Any:
    """Each place of the padded input sums the windows that cover it: a window sum over the dilated cotangent."""
    axes = zip(window.extent, window.padding, window.dilated_shape, window.out_shape, window.stride)
    edges = [
        (extent - 1 - low, n + low - (count - 1) * step - 1, step - 1) for extent, (low, _), n, count, step in axes
    ]
    zero = np.zeros((), dy.dtype)
    padded = lax.pad(dy, zero, edges)
    return lax.reduce_window(padded, zero, lax.add, window.size, window.base_dilation, "VALID", None, window.dilation)


def _sum_transpose(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    window = window_of(site)
    if window.empty:
        return [None]
    return [spread_cotangent(functools.partial(_spread_sums, window=window), cotangent, discards=window.has_gaps)]


linear("reduce_window_sum", _sum_transpose, masks=True)


def _selection(x: Any, window: Window, largest: bool) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The linear map that reads an array where ``x`` has each window's extreme, and its transpose."""
    if window.empty:
        return lambda t: jnp.zeros(window.out_shape, t.dtype), lambda _: zero_cotangent(jax.typeof(x))
    if max(window.dilation + window.base_dilation, default=1) > 1 or np.min(window.padding, initial=0) < 0:
        _, winners = windows.extreme_pool(x, window, largest=largest)  # XLA cannot scatter through such windows
        return lambda t: windows.pick(t, window, winners), lambda dy: windows.spread(dy, window, winners)
    params = {
        "select_prim": primitives.ge_p if largest else primitives.le_p,
        "window_dimensions": window.size,
        "window_strides": window.stride,
        "padding": window.padding,
    }
    dilations = {"base_dilation": window.base_dilation, "window_dilation": window.dilation}
    return (
        lambda t: primitives.select_and_gather_add_p.bind(t, x, **params, **dilations),
        lambda dy: primitives.select_and_scatter_add_p.bind(dy, x, **params),
    )


def _selection_at(site: Site, xs: Sequence[Any]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The last argument of all four ops below is the array in which the extremes are sought."""
    largest = site.op.name == "reduce_window_max" or site.params.get("select_prim") is primitives.ge_p
    return _selection(xs[-1], window_of(site, -1), largest)


@direct("reverse", "reduce_window_max", "reduce_window_min", masks=True)
def window_extreme_reverse(site: Site, x: Any) -> Any:
    _, scatter = _selection_at(site, [x])
    return site.bind(x), lambda cotangent: [spread_cotangent(scatter, cotangent, discards=True)]


@direct("forward", "reduce_window_max", "reduce_window_min")
def window_extreme_forward(site: Site, xs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    return site.bind(*xs), _selection_at(site, xs)[0](*tangents)


# Both are linear in their first argument, and piecewise constant in the second.
linear(
    "select_and_gather_add",
    lambda site, cotangent, x: [spread_cotangent(_selection_at(site, [x])[1], cotangent, discards=True)],
    operands=1,
    masks=True,
    dependencies=lambda op, context: [0b11 if context.linear else 0b01],
)
linear(
    "select_and_scatter_add",
    lambda site, cotangent, x: [_selection_at(site, [x])[0](cotangent)],
    operands=1,
    dependencies=lambda op, context: [0b11 if context.linear else 0b01],
)


def _fold_over_taps(site: Site, *args: Any) -> list[Any]:
    """``reduce_window`` with any reducer, as a loop that folds one element into every window at each step."""
    count, window = len(args) // 2, window_of(site)
    combine = read(site.params["jaxpr"], site.params["consts"]).run
    for _ in window.shape:
        combine = jax.vmap(combine)
    totals = [jnp.broadcast_to(start, window.out_shape) for start in args[count:]]
    if window.empty:
        return totals
    padded = [window.pad(x, start) for x, start in zip(args, args[count:])]
    inside = window.pad(jnp.ones(window.shape, bool), False)

    def fold(totals: list[Any], corner: Any) -> tuple[list[Any], None]:
        def tap(a: Any) -> Any:
            block = lax.dynamic_slice(a, list(corner), window.reach)
            return lax.slice(block, (0,) * a.ndim, window.reach, window.stride)

        combined = combine(*totals, *map(tap, padded))
        return [jnp.where(tap(inside), new, old) for new, old in zip(combined, totals)], None

    corners = np.array(list(np.ndindex(*window.size)), np.int32) * np.array(window.dilation, np.int32)
    totals = [vary_like(total, aval) for total, aval in zip(totals, site.out_avals)]
    return lax.scan(fold, totals, corners)[0]


by_formula("reduce_window", _fold_over_taps)
