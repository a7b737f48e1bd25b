"""Reading images at arbitrary points."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import rrule
from . import _checks

__all__ = ["grid_sample", "imrotate"]

_METHODS = ("bilinear", "nearest")


def grid_sample(
    x: ArrayLike, grid: ArrayLike, *, padding_mode: str = "zeros", align_corners: bool = True, method: str = "bilinear"
) -> Array:
    """Interpolate ``x``, of shape ``(batch, *spatial, channels)`` with 2 or 3 spatial axes, at the points of ``grid``.

    ``grid`` is ``(batch, *points, 2 or 3)`` and the result ``(batch, *points, channels)``. A point lists the last
    spatial axis first, ``(x, y)`` or ``(x, y, z)``, as in PyTorch and NNlib. Coordinates of -1 and 1 are the centres
    of the corner pixels, or their outer edges without ``align_corners``. Outside lie ``"zeros"`` or the ``"border"``.

    It is differentiable in both arguments, and the pullback keeps nothing of the result's size. On a pixel's centre
    the slope is that towards the next pixel; with ``"border"`` it is 0 on the outermost centres. ``"nearest"`` rounds
    a half to the even pixel.
    """
    where = _checks.describe("grid_sample", x=x, grid=grid)
    method = _checks.choice(where, "method", method, _METHODS)
    x, grid = _image(where, x, method, (2, 3)), _checks.real(where, "grid", grid)
    if grid.ndim < 2 or grid.shape[0] != x.shape[0] or grid.shape[-1] != x.ndim - 2:
        raise ValueError(f"{where}: grid must have shape ({x.shape[0]}, *points, {x.ndim - 2}).")
    border = _checks.choice(where, "padding_mode", padding_mode, ("zeros", "border")) == "border"
    points = []
    for size, unit in zip(x.shape[1:-1], jnp.unstack(_checks.widened(grid), axis=-1)[::-1]):
        point = (unit + 1) * ((size - 1) / 2) if align_corners else ((unit + 1) * size - 1) / 2
        points.append(jnp.where(point <= 0, 0, jnp.where(point >= size - 1, size - 1, point)) if border else point)
    return _interpolate(x, points) if method == "bilinear" else _nearest(x, [jnp.round(point) for point in points])


def imrotate(
    x: ArrayLike, theta: ArrayLike, *, method: str = "bilinear", rotation_center: Sequence[ArrayLike] | None = None
) -> Array:
    """Turn images ``(batch, rows, columns, channels)`` by ``theta`` radians, anticlockwise with row 0 on top.

    ``theta`` is a scalar or one angle for each image. ``rotation_center`` is ``(row, column)``, by default the
    pixel ``(rows // 2, columns // 2)``, as in NNlib. With ``"bilinear"`` both are differentiable. Outside lie zeros.
    ``"nearest"`` rounds a half upwards, and takes any dtype.
    """
    where = _checks.describe("imrotate", x=x, theta=theta)
    method = _checks.choice(where, "method", method, _METHODS)
    x = _image(where, x, method, (2,))
    batch, height, width, _ = x.shape
    _checks.broadcasts_to(where, "theta", theta, (batch,))
    centre = (height // 2, width // 2) if rotation_center is None else rotation_center
    if not _checks.is_sequence(centre) or len(centre) != 2 or any(map(np.ndim, centre)):
        raise ValueError(f"{where}: rotation_center must be (row, column), but got {rotation_center!r}.")

    dtype = jnp.result_type(_checks.widened(_checks.inexact(x)).real, _checks.real(where, "theta", theta))
    angle = jnp.asarray(theta, dtype).reshape(-1, 1, 1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    down, right = jnp.arange(height, dtype=dtype)[:, None] - centre[0], jnp.arange(width, dtype=dtype) - centre[1]
    points = [centre[0] + cos * down + sin * right, centre[1] + cos * right - sin * down]
    points = [point + _checks.zeros_along(x, 1, dtype)[..., 0] for point in points]
    return _interpolate(x, points) if method == "bilinear" else _nearest(x, [jnp.floor(p + 0.5) for p in points])


def _image(where: str, x: ArrayLike, method: str, ranks: Sequence[int]) -> Array:
    image = jnp.asarray(x) if method == "nearest" else _checks.inexact(x)
    _checks.spatial_rank(where, "x", image, ranks)
    _checks.require(where, 0 not in image.shape[1:-1], "x has no pixels")
    return image


def _places(sizes: Sequence[int], pixels: Sequence[Array]) -> Array:
    """The flat index of whole-numbered coordinates: the first past the end for any outside the image."""
    flat, inside = jnp.int32(0), jnp.array(True)
    for size, pixel in zip(sizes, pixels):
        flat, inside = flat * size + pixel.astype(jnp.int32), inside & (pixel >= 0) & (pixel < size)
    return jnp.where(inside, flat, math.prod(sizes))


def _pixels(x: Array) -> Array:
    return _checks.widened(x).reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])


def _read(x: Array, places: Array) -> Array:
    return jax.vmap(lambda image, at: image.at[at].get(mode="fill", fill_value=0))(_pixels(x), places)


def _nearest(x: Array, pixels: Sequence[Array]) -> Array:
    return _read(x, _places(x.shape[1:-1], pixels)).astype(x.dtype)


def _corners(x: Array, points: Sequence[Array]) -> Iterator[tuple[Sequence[int], Array, list[Array]]]:
    """For each corner of the cells around the points: its side on each axis, its place, and its weight's factors."""
    sizes = x.shape[1:-1]
    # Two pixels out, everything is zero. Stopping there keeps an infinite coordinate from giving NaN.
    points = [jnp.clip(point, -2, size + 1) for point, size in zip(points, sizes)]
    below = [jnp.floor(point) for point in points]
    shares = [(point - low)[..., None] for point, low in zip(points, below)]
    for sides in itertools.product((0, 1), repeat=len(sizes)):
        places = _places(sizes, [low + side for low, side in zip(below, sides)])
        yield sides, places, [share if side else 1 - share for share, side in zip(shares, sides)]


def _product(factors: Sequence[Array]) -> Array:
    return functools.reduce(jnp.multiply, factors)


@built_in_primitive(batch_args=[0, 1])
def _interpolate(x: Array, points: Sequence[Array]) -> Array:
    """``points`` holds a coordinate in pixels for each spatial axis, in order. Outside the image lie zeros."""
    terms = [_read(x, places) * _product(factors) for _, places, factors in _corners(x, points)]
    return functools.reduce(jnp.add, terms).astype(x.dtype)


@rrule(_interpolate, rules=BUILT_IN)
def _spread_to_corners(x: Array, points: Sequence[Array]) -> tuple[Array, Callable[[Array], Any]]:
    def pullback(dy: Array) -> tuple[Array, list[Array]]:
        dy = _checks.widened(dy)
        dx = jnp.zeros_like(_pixels(x))
        d_points = [jnp.zeros_like(point) for point in points]
        for sides, places, factors in _corners(x, points):
            spread = (dy * _product(factors)).astype(dy.dtype)
            dx = jax.vmap(lambda image, at, rows: image.at[at].add(rows, mode="drop"))(dx, places, spread)
            d_weight = (dy * _read(x, places)).real.sum(-1).astype(points[0].dtype)
            for axis, side in enumerate(sides):
                slope = _product([*factors[:axis], *factors[axis + 1 :]])[..., 0]
                d_points[axis] += d_weight * (slope if side else -slope)
        return dx.reshape(x.shape).astype(x.dtype), d_points

    return _interpolate(x, points), pullback
