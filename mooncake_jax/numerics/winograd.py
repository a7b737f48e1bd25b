"""Winograd's convolution: evaluate tiles and filter as polynomials at a few points, multiply, and interpolate.

Along one axis, a tile of ``m`` outputs of an ``r``-tap filter costs ``m + r - 1`` products instead of ``m * r``.
The products at one point, over all tiles and channels, are one matrix product.
"""

import functools
from typing import NamedTuple

import numpy as np

# With infinity, eight points. More would save more products, and lose more digits.
POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)
MOST_POINTS = len(POINTS) + 1


class Transforms(NamedTuple):
    """One axis's matrices, each with a row per point: ``y = output.T @ ((input @ x) * (filter @ w))``."""

    input: np.ndarray
    filter: np.ndarray
    output: np.ndarray


@functools.cache
def transforms(tile: int, window: int) -> Transforms:
    """Correlation is the transpose of multiplying polynomials with ``tile`` and ``window`` coefficients."""
    count = tile + window - 1

    def evaluation(coefficients: int) -> np.ndarray:
        at_infinity = np.eye(coefficients)[-1:]
        return np.concatenate([np.vander(POINTS[: count - 1], coefficients, increasing=True), at_infinity])

    return Transforms(np.linalg.inv(evaluation(count)).T, evaluation(window), evaluation(tile))
