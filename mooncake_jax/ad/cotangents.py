"""Cotangents, kept symbolic for as long as that saves work or keeps a NaN out.

A cotangent is ``None`` (zero), an array, a ``Masked`` array, or ``Pending`` updates. All are pytrees, and the
same pytree with avals for leaves is the cotangent's *form*, which is part of what a rule is built for.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import Aval
from ..ir.types import vary_like, zeros

Cotangent = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masked:
    """The cotangent of a value of which the function discarded some elements.

    ``live`` is false at those, and ``value`` is already zero there, so ignoring the mask is always allowed.
    Its use is to tell a discarded element from one whose slope happens to be zero: only at the former may an
    infinite slope be dropped. ``live`` has the rank of ``value``, and size 1 along axes where it does not vary.
    """

    value: Any
    live: Any


class Update(abc.ABC):
    """A cotangent for part of an array. Subclasses are pytrees, and live beside the rules that make them."""

    @abc.abstractmethod
    def add_to(self, buffer: jax.Array) -> jax.Array:
        """``buffer`` plus this update."""

    @abc.abstractmethod
    def mark(self, live: jax.Array) -> jax.Array:
        """``live``, made true at the live elements of this update. It may have size 1 along the ``even_axes``."""

    def even_axes(self, shape: Sequence[int]) -> set[int]:
        """The axes of an array of this shape along which this update's live elements do not vary."""
        return set()

    @classmethod
    def add_all(cls, buffer: jax.Array, updates: Sequence[Any]) -> jax.Array:
        """Add several updates of this class; for a subclass that can do better than one at a time."""
        return functools.reduce(lambda total, update: update.add_to(total), updates, buffer)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """``base`` (``None``, an array or ``Masked``) plus updates that have not been added yet."""

    base: Cotangent
    updates: tuple[Update, ...]


def zero_tangent(aval: Aval) -> Any:
    return zeros(aval.to_tangent_aval())


def zero_cotangent(aval: Aval) -> Any:
    return zeros(aval.to_ct_aval())


def dense_form(aval: Aval) -> Aval:
    """The form of a plain array cotangent for a value of type ``aval``."""
    return aval.to_ct_aval().update(weak_type=False)


def form_of(cotangent: Cotangent) -> Cotangent:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).update(weak_type=False), cotangent)


def unmask(cotangent: Cotangent) -> tuple[Any, Any]:
    """``(value, live)`` of an array or ``Masked`` cotangent; ``live`` is ``None`` if every element is."""
    return (cotangent.value, cotangent.live) if isinstance(cotangent, Masked) else (cotangent, None)


def masked(value: Any, live: Any) -> Cotangent:
    """The inverse of ``unmask``."""
    return value if live is None else Masked(value, live)


def keep_live(value: Any, live: Any) -> Any:
    """``value`` with zeros where ``live`` is false."""
    return value if live is None else jnp.where(live, value, lax.full((), 0, value.dtype))


def add(first: Cotangent, second: Cotangent) -> Cotangent:
    """The sum of two cotangents of any kind, for the same value."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, Pending) or isinstance(second, Pending):
        first, second = (c if isinstance(c, Pending) else Pending(c, ()) for c in (first, second))
        return Pending(add(first.base, second.base), first.updates + second.updates)
    (x, x_live), (y, y_live) = unmask(first), unmask(second)
    return masked(lax.add(x, y), None if x_live is None or y_live is None else lax.bitwise_or(x_live, y_live))


def settle(cotangent: Cotangent, aval: Aval) -> Cotangent:
    """Add any pending updates into one buffer, for a value of type ``aval``."""
    if not isinstance(cotangent, Pending):
        return cotangent
    total, live = unmask(cotangent.base)
    if total is None:
        total, live = zeros(dense_form(aval)), False
    for _, run in itertools.groupby(cotangent.updates, type):
        updates = list(run)
        total = updates[0].add_all(total, updates)
    if live is not None:
        # XLA folds a mask that is constant, slowly, so it is kept as small as it can be.
        even = unit_axes(live, total.ndim) if aval.sharding.mesh.empty else set()
        even = even.intersection(*(update.even_axes(total.shape) for update in cotangent.updates))
        shape = tuple(1 if axis in even else size for axis, size in enumerate(total.shape))
        if jnp.shape(live) != shape or not shape:
            live = jnp.zeros_like(total, bool, shape if even else None) | live
        for update in cotangent.updates:
            live = update.mark(live)
    return masked(total, live)


def unit_axes(live: Any, rank: int) -> set[int]:
    """The axes along which a mask has size 1."""
    return {axis for axis, size in enumerate(jnp.shape(live) or (1,) * rank) if size == 1}


def dense(cotangent: Cotangent, aval: Aval) -> Any:
    """A cotangent of any kind as an array, for a value of type ``aval``."""
    if cotangent is None:
        return zero_cotangent(aval)
    if isinstance(cotangent, Pending):
        base = zeros(dense_form(aval)) if cotangent.base is None else unmask(cotangent.base)[0]
        return settle(Pending(base, cotangent.updates), aval)
    return unmask(cotangent)[0]


def common_form(forms: Sequence[Cotangent], aval: Aval) -> Cotangent:
    """A form, never ``Pending``, that cotangents of all these forms can take without losing a mask."""
    if all(form is None for form in forms):
        return None
    value = dense_form(aval)
    masks = [_mask_shape(form, aval) for form in forms]
    if all(mask is None for mask in masks):
        return value
    shape = jnp.broadcast_shapes(*(mask for mask in masks if mask is not None))
    return Masked(value, value.update(shape=shape, dtype=np.dtype(bool), sharding=_mask_sharding(shape, value)))


def _mask_sharding(shape: Sequence[int], aval: Aval) -> Any:
    axes = [None if size == 1 else axis for size, axis in zip(shape, aval.sharding.spec.partitions)]
    return aval.sharding.update(spec=jax.P(*axes))


def mask_like(live: Any, shape: Sequence[int], aval: Aval) -> Any:
    """``live`` broadcast to ``shape``, and sharded like the value of type ``aval`` that it is a mask for."""
    live = jnp.broadcast_to(live, shape)
    return jax.sharding.reshard(live, _mask_sharding(shape, aval)) if aval.sharding.mesh.explicit_axes else live


def _mask_shape(form: Cotangent, aval: Aval) -> tuple[int, ...] | None:
    if form is None:
        return (1,) * aval.ndim
    if isinstance(form, Pending):
        return None if _mask_shape(form.base, aval) is None else aval.shape
    return form.live.shape if isinstance(form, Masked) else None


def to_form(cotangent: Cotangent, form: Cotangent, aval: Aval) -> Cotangent:
    """``cotangent`` in a form from ``common_form``."""
    if not isinstance(form, Masked):
        return None if form is None else dense(cotangent, aval)
    value, live = (zeros(form.value), False) if cotangent is None else unmask(settle(cotangent, aval))
    live = mask_like(True if live is None else live, form.live.shape, form.value)
    return Masked(value, vary_like(live, form.value))
