"""Argument checks that the families share. Each returns its argument in one normal, hashable form, or raises.

``where`` is the start of the message, and names the operation and the shapes: see ``describe``.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Axes = int | Sequence[int]
Pairs = tuple[tuple[int, int], ...]
Widths = int | Sequence[int | Sequence[int]]


def describe(operation: str, **arrays: Any) -> str:
    """For example ``conv(x: (8, 5, 5, 3), w: (3, 3, 3, 4))``. Arrays that are ``None`` are left out."""
    shapes = (f"{name}: {np.shape(array)}" for name, array in arrays.items() if array is not None)
    return f"{operation}({', '.join(shapes)})"


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or np.ndim(value) > 0


def integer(where: str, name: str, value: Any, minimum: int | None = 1) -> int:
    """An integer that is known while tracing, as it sets a shape."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{where}: {name} must be an integer that is not traced, but got {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{where}: {name} must be at least {minimum}, but got {number}.")
    return number


def one_each(where: str, name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One entry for each of ``count`` axes, from a sequence of that length or a value for them all."""
    if not is_sequence(value):
        return (value,) * count
    if len(value) != count:
        raise ValueError(f"{where}: {name} must be one number or one for each of {count} axes, but got {value!r}.")
    return tuple(value)


def per_axis(where: str, name: str, value: Any, count: int, minimum: int | None = 1) -> tuple[int, ...]:
    return tuple(integer(where, name, entry, minimum) for entry in one_each(where, name, value, count))


def pairs(where: str, name: str, value: Widths, count: int, minimum: int | None = 0) -> Pairs:
    """``(low, high)`` for each of ``count`` axes, from an int, or one int or pair per axis."""
    found = []
    for entry in one_each(where, name, value, count):
        if is_sequence(entry) and len(entry) != 2:
            raise ValueError(f"{where}: each entry of {name} must be an int or (low, high), but got {entry!r}.")
        low, high = per_axis(where, name, entry, 2, minimum)
        found.append((low, high))
    return tuple(found)


def window_padding(
    where: str, padding: Widths | str, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> Pairs:
    """The padding for a sliding window, which must fit. ``spans`` are its sizes once dilated."""
    if isinstance(padding, str):
        kind = choice(where, "padding", padding.upper(), ("SAME", "VALID"))
        widths = jax.lax.padtype_to_pads(sizes, spans, strides, kind)
    else:
        widths = padding
    found = pairs(where, "padding", widths, len(sizes))
    padded = tuple(size + low + high for size, (low, high) in zip(sizes, found))
    if any(span > size for span, size in zip(spans, padded)):
        raise ValueError(f"{where}: the window spans {tuple(spans)}, which is larger than the padded input, {padded}.")
    return found


def axes(where: str, name: str, value: Axes | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from 0, in the order given. ``None`` is all of them."""
    given: Any = range(ndim) if value is None else value if is_sequence(value) else (value,)
    found = [integer(where, name, axis, None) for axis in given]
    if any(not -ndim <= axis < ndim for axis in found):
        raise ValueError(f"{where}: {name}={value!r} is out of range for {ndim} axes.")
    if len({axis % ndim for axis in found}) != len(found):
        raise ValueError(f"{where}: {name}={value!r} names an axis twice.")
    return tuple(axis % ndim for axis in found)


def axis(where: str, value: int, ndim: int) -> int:
    return axes(where, "axis", integer(where, "axis", value, None), ndim)[0]


def spatial_rank(where: str, name: str, array: Array, allowed: Collection[int] = (1, 2, 3)) -> int:
    """The number of axes between the batch and the channels."""
    if array.ndim - 2 not in allowed:
        counts = " or ".join(map(str, allowed))
        raise ValueError(f"{where}: {name} must be (batch, *spatial, channels), with {counts} spatial axes.")
    return array.ndim - 2


def choice(where: str, name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{where}: {name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}.")
    return value


def known(value: Any) -> np.ndarray | None:
    """The value as a NumPy array, or ``None`` if it is traced and so cannot be checked."""
    return None if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)) else np.asarray(value)


def require(where: str, condition: Any, message: str) -> None:
    """Raise unless the condition holds everywhere, or is traced."""
    holds = known(condition)
    if holds is not None and not holds.all():
        raise ValueError(f"{where}: {message}.")


def key(where: str, value: Any) -> Array:
    dtype = getattr(value, "dtype", np.dtype(object))
    if dtype != np.uint32 and not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"{where}: key must be a PRNG key, such as jax.random.key(0), but got {value!r}.")
    return value


def probability(where: str, name: str, value: Any) -> Any:
    """A number in [0, 1]: a Python float, unless it is traced."""
    if np.ndim(value) != 0:
        raise ValueError(f"{where}: {name} must be a scalar, but has shape {np.shape(value)}.")
    if known(value) is None:
        return value
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{where}: {name} must be a probability, in [0, 1], but got {value}.")
    return float(value)


def broadcasts_to(where: str, name: str, array: Any, shape: Sequence[int]) -> None:
    own = np.shape(array)
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1])):
        raise ValueError(f"{where}: {name} has shape {own}, which does not broadcast to {tuple(shape)}.")


def broadcast_together(where: str, *shapes: Sequence[int], what: str = "the arguments") -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{where}: {what} do not broadcast together.") from None


def inexact(value: ArrayLike) -> Array:
    """An array of real or complex floats. Integers and booleans are promoted, as ``jnp.sin`` promotes them."""
    array = jnp.asarray(value)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(jax.eval_shape(jnp.sin, array).dtype)


def real(where: str, name: str, value: ArrayLike) -> Array:
    """An array of real floats."""
    array = inexact(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{where}: {name} must be real, but has dtype {array.dtype}.")
    return array


def integers(where: str, name: str, value: ArrayLike) -> Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{where}: {name} must hold integers, but has dtype {array.dtype}.")
    return array


def zeros_along(array: Array, count: int, dtype: Any) -> Array:
    """Zeros with the first ``count`` axes of ``array`` and their sharding, and size 1 along its others."""
    return jnp.zeros_like(array.sum(range(count, array.ndim), keepdims=True), dtype)


def widened(array: Array) -> Array:
    """Floats of fewer than 32 bits as float32, in which to accumulate; any other array as it is."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array
