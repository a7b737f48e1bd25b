"""Emitting a ``scan`` whose length may be symbolic, as it is under ``jax.export``."""

from collections.abc import Callable
from typing import Any

from jax import lax


def scan(step: Callable[..., Any], carry: Any, xs: Any, *, length: Any, **options: Any) -> Any:
    """``lax.scan``, which itself takes a symbolic length only from the shapes of its ``xs``."""
    if isinstance(length, int):
        return lax.scan(step, carry, xs, length=length, **options)
    return lax.scan(lambda carry, given: step(carry, given[0]), carry, (xs, lax.iota(int, length)), **options)
