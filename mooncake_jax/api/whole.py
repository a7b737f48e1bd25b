"""A transform of several steps as one program for the native back end, which can then fuse across them."""

from collections.abc import Callable
from typing import Any

import jax

from .. import _compat, pipeline
from ..ad.context import Context


def as_one_program(context: Context, function: Callable[[], Any], asynchronous: bool = False) -> Any:
    """``function()``. Only the results that are traced leave the call, so the others may be anything."""
    results: list[Any] = []

    def run() -> list[Any]:
        leaves, tree = jax.tree.flatten(function())
        results.extend([tree, [None if isinstance(x, _compat.Tracer) else x for x in leaves]])
        return [x for x in leaves if isinstance(x, _compat.Tracer)]

    traced = iter(pipeline.natively(context, run, asynchronous))
    return results[0].unflatten([next(traced) if x is None else x for x in results[1]])
