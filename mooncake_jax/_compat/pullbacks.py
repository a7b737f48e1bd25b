"""The markers and containers that programs exchange with the pullback of ``jax.vjp``."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import api
from jax._src.interpreters import ad


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NotSaveable:
    """For a JAX that has no such marker."""


# In `args_res`: an argument that the pullback does not read, and one that the caller must put back.
NotNeeded = api.NotNeeded
NotSaveable: Any = getattr(api, "NotSaveable", _NotSaveable)
AnyAccumulator = ad.GradAccum


def mirrored(tree: Any, leaves: Sequence[Any]) -> Any:
    """``leaves`` in the shape of ``tree``, with tuples for the containers that might not accept them."""
    if hasattr(api, "mirror_tree_map"):
        return api.mirror_tree_map(lambda leaf: leaf, tree, leaves)
    return tree.walk(lambda children, _: tuple(children), lambda leaf: leaf, leaves)


def by_branch(index: Any, values: list[Any]) -> Any:
    """How JAX presents a log that the branches of a ``cond`` do not all make alike."""
    from jax._src.lax.control_flow import conditionals

    return conditionals.CondSum(index, values)
