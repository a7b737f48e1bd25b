"""Emitting a ``scan`` whose length may be symbolic, as it is under ``jax.export``."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from .. import _compat


def scan(step: Callable[..., Any], carry: Any, xs: Any, *, length: Any, **options: Any) -> Any:
    """``lax.scan``, which itself takes a symbolic length only from the shapes of its ``xs``."""
    if isinstance(length, int):
        return lax.scan(step, carry, xs, length=length, **options)
    return lax.scan(lambda carry, given: step(carry, given[0]), carry, (xs, lax.iota(int, length)), **options)


def scan_like(params: Any, step: Callable[..., Any], carry: Any, xs: Any) -> Any:
    """A scan with the length, direction and unrolling of the one that has these parameters."""
    return scan(step, carry, xs, **{name: params[name] for name in ("length", "reverse", "unroll")})


def rescanned(params: Any, body: Callable[..., tuple[Sequence[Any], Any]], operands: Sequence[Any]) -> Any:
    """That scan's results with another ``body``, which gives a step's results and an aux; and the auxes, stacked."""
    fixed, count = _compat.scan_counts(params)

    def step(carry: Sequence[Any], rows: Sequence[Any]) -> Any:
        results, aux = body(*operands[:fixed], *carry, *rows)
        return results[:count], (results[count:], aux)

    carry, (ys, aux) = scan_like(params, step, list(operands[fixed : fixed + count]), operands[fixed + count :])
    return [*carry, *ys], aux
