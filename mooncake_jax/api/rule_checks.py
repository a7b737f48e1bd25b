"""Checking what a user's rule returns, in the user's own terms: pytrees, paths and arguments."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef, keystr

from .. import _compat
from .._compat import Aval
from ..ad.contract import Checker, describe
from ..ir.types import is_differentiable


def result_leaves(check: Checker, result: Any, tree: PyTreeDef, avals: Sequence[Aval]) -> list[Any]:
    return _leaves(check, result, tree, avals, "the result", derivative=False)


def tangent_leaves(check: Checker, tangent: Any, tree: PyTreeDef, avals: Sequence[Aval]) -> list[Any]:
    return _leaves(check, tangent, tree, [aval.to_tangent_aval() for aval in avals], "the tangent", derivative=True)


def cotangent_leaves(check: Checker, returned: Any, tree: PyTreeDef, avals: Sequence[Aval]) -> list[Any]:
    """``tree`` is that of the tuple of arguments."""
    trees, remaining = tree.children(), iter(avals)
    if not isinstance(returned, (tuple, list)) or len(returned) != len(trees):
        hint = ". For one argument, write `return (cotangent,)`" if len(trees) == 1 else ". None stands for zero"
        raise check.error(
            f"must have a pullback that returns a tuple of {len(trees)}, one cotangent for each positional argument, "
            f"but it returned {describe(returned)}{hint}"
        )
    found = []
    for position, (cotangent, of_argument) in enumerate(zip(returned, trees)):
        expected = [next(remaining).to_ct_aval() for _ in range(of_argument.num_leaves)]
        what = f"the cotangent of argument {position}"
        found += _leaves(check, cotangent, of_argument, expected, what, derivative=True)
    return found


def _leaves(
    check: Checker, given: Any, tree: PyTreeDef, avals: Sequence[Aval], what: str, derivative: bool
) -> list[Any]:
    """The leaves of ``given``. In a derivative, ``None`` stands for zeros in place of any subtree."""
    if derivative and not any(map(is_differentiable, avals)):
        return [None] * len(avals)
    pairs, given_tree = jax.tree.flatten_with_path(given, is_leaf=lambda node: node is None)
    try:
        parts = given_tree.flatten_up_to(tree.unflatten(range(tree.num_leaves)))
    except (ValueError, TypeError):
        parts = None
    is_allowed = lambda leaf, part: isinstance(part, int) if leaf is not None else derivative or part is None
    if parts is None or not all(is_allowed(leaf, part) for (_, leaf), part in zip(pairs, parts)):
        raise check.error(f"must give {what} the structure {tree}, but gave {jax.tree.structure(given)}")

    found: list[Any] = [None] * len(avals)
    for (path, leaf), index in zip(pairs, parts):
        if leaf is not None and (not derivative or is_differentiable(avals[index])):
            found[index] = check.array(_as_weak(leaf, avals[index]), avals[index], what + keystr(path))
    return found


def _as_weak(value: Any, aval: Aval) -> Any:
    """A Python number has no precision of its own, so its cotangent may come in any."""
    if aval.weak_type and isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return _compat.convert(value, aval.dtype, True) if jnp.issubdtype(aval.dtype, jnp.floating) else value
    return value
