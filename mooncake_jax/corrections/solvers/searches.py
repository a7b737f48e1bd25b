"""What the corrections of JAX's searches share. A search runs as it did, and its result gets another's derivative."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from ... import _compat
from ...ir.program import Op


def loop_origin(op: Op) -> str | None:
    """``"scipy/linalg.py:body"`` and the like, for a ``while`` whose body is one of JAX's own functions."""
    return _compat.defined_in_jax(_compat.open_jaxpr(op.params["body_jaxpr"]).debug_info)


def without_derivative(op: Op, args: Sequence[Any]) -> list[Any]:
    return list(op.run(*map(lax.stop_gradient, args)))
