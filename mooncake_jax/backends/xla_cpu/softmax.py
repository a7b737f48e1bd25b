"""The softmax family, arranged to keep as few arrays as it can."""

from jax import Array, lax

from .sums import Axes, sum_of


def sum_of_exponentials(x: Array, peak: Array, axes: Axes) -> Array:
    """`exp(x - peak).sum(axes, keepdims=True)`."""
    return sum_of(lambda x, peak: lax.exp(x - peak), (x, peak), axes)


def softmax(x: Array, axes: Axes) -> Array:
    terms = lax.exp(x - lax.stop_gradient(x).max(axes, keepdims=True))
    return terms / terms.sum(axes, keepdims=True)


def softmax_pullback(y: Array, dy: Array, axes: Axes) -> Array:
    return y * (dy - sum_of(lax.mul, (y, dy), axes))
