"""The softmax family, arranged so that no array of exponentials is kept."""

from jax import Array, lax

from .sums import Axes, sum_of


def sum_of_exponentials(x: Array, peak: Array, axes: Axes) -> Array:
    """`exp(x - peak).sum(axes, keepdims=True)`."""
    return sum_of(lambda x, peak: lax.exp(x - peak), (x, peak), axes)
