"""The plain JAX behind the primitives of ``jax.experimental.sparse``, which is not imported until a user has."""

import sys
from collections.abc import Callable
from typing import Any


def sparse_implementation(name: str) -> Callable[..., Any] | None:
    """The function that lowers the primitive ``name`` on a CPU, to gathers, scatters and other such primitives."""
    module = sys.modules.get("jax.experimental.sparse." + ("api" if name == "todense" else name.partition("_")[0]))
    return getattr(module, f"_{name}_impl", None)
