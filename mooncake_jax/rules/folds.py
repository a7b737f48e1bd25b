"""Products, reductions with any reducer, and cumulative ops.

All but ``cumsum`` are differentiated as a tree of their binary operation. Nothing is divided out of a result, so zeros
need no special case, and the depth of the derivative is logarithmic.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..ad.cotangents import Cotangent
from ..ad.define import linear
from ..ad.site import Site
from ..ir.read import program_of
from ..ir.types import sharding_of, vary_like
from .builders import by_formula
from .shapes import move

Combine = Callable[..., Sequence[Any]]


def _axes_first(x: Any, axes: Sequence[int]) -> Any:
    """``x`` with ``axes`` merged into a leading one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in kept)]
    return lax.transpose(x, [*sorted(axes), *kept]).reshape(shape)


def _tree(combine: Combine, rows: Sequence[Any], *, in_order: bool) -> Sequence[Any]:
    """Reduce the leading axis to one row. ``in_order`` joins only neighbours, for an op that may not commute."""

    def halves(x: Any) -> Sequence[Any]:
        if not in_order:
            return lax.split(x, [len(x) // 2] * 2)
        return jnp.unstack(x.reshape(len(x) // 2, 2, *x.shape[1:]), axis=1)

    leftovers = []
    while (count := len(rows[0])) > 1:
        if count % 2:
            rows, last = zip(*(lax.split(x, [count - 1, 1]) for x in rows))
            leftovers.append(last)
        first, second = zip(*map(halves, rows))
        rows = combine(*first, *second)
    for last in reversed(leftovers):
        rows = combine(*rows, *last)
    return rows


def _product(site: Site, x: Any) -> Any:
    rows = _axes_first(x, site.params["axes"])
    if not len(rows):
        return site.bind(lax.stop_gradient(x))
    return lax.squeeze(_tree(lambda a, b: [lax.mul(a, b)], [rows], in_order=False)[0], [0])


def _reduce(site: Site, *args: Any) -> Sequence[Any]:
    count, shape = len(args) // 2, site.out_avals[0].shape
    combine: Combine = program_of(site.params["jaxpr"]).run
    for _ in range(len(shape) + 1):
        combine = jax.vmap(combine)
    rows = [_axes_first(x, site.params["dimensions"]) for x in args[:count]]
    results: Sequence[Any] = [
        vary_like(jnp.broadcast_to(start, shape, out_sharding=sharding_of(aval))[None], aval)
        for start, aval in zip(args[count:], site.out_avals)
    ]
    if len(rows[0]):
        results = combine(*results, *_tree(combine, rows, in_order=True))
    return [lax.squeeze(x, [0]) for x in results]


def _running(combine: Callable[[Any, Any], Any], site: Site, x: Any) -> Any:
    return lax.associative_scan(combine, x, reverse=site.params["reverse"], axis=site.params["axis"])


by_formula("reduce_prod", _product, compiled=True)
by_formula("reduce", _reduce, compiled=True)
_RUNNING: dict[str, Any] = {"cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min, "cumlogsumexp": jnp.logaddexp}
for _name, _combine in _RUNNING.items():
    by_formula(_name, functools.partial(_running, _combine), compiled=True)


def _cumsum(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    backwards = {"axis": site.params["axis"], "reverse": not site.params["reverse"]}
    reached = lambda live: lax.cummax(live.astype(jnp.int8), **backwards) != 0
    return [move(cotangent, lambda value: lax.cumsum(value, **backwards), reached)]


linear("cumsum", _cumsum, masks=True)
