"""Choosing and checking the arguments and results of a function being differentiated, as JAX does."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _compat
from .._compat import Aval

Argnums = int | Sequence[int]


def require_callable(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"Expected a function to differentiate, but got {function!r}.")


def as_argnums(argnums: Any, name: str = "argnums") -> int | tuple[int, ...]:
    try:
        return tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
    except TypeError:
        raise TypeError(f"{name} must be an int or a sequence of ints, but got {argnums!r}.") from None


def positions(argnums: Argnums, count: int, name: str = "argnums") -> list[int]:
    """``argnums`` as distinct, non-negative positions among ``count`` arguments."""
    given = [argnums] if isinstance(argnums, int) else list(argnums)
    for position in given:
        if not -count <= position < count:
            error = TypeError if position >= 0 else ValueError
            raise error(f"{name}={argnums} names argument {position}, but the call has {count} positional argument(s).")
    found = [position % count for position in given]
    if len(set(found)) != len(found):
        raise ValueError(f"{name}={argnums} names the same argument twice.")
    return found


def choose(
    function: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """``function`` as a function of the arguments at ``argnums`` alone, and those arguments."""
    chosen = positions(argnums, len(args))
    if not chosen:
        raise ValueError("argnums is empty, so there is nothing to differentiate with respect to.")

    def of_chosen(*values: Any) -> Any:
        replaced = dict(zip(chosen, values))
        return function(*(replaced.get(position, arg) for position, arg in enumerate(args)), **kwargs)

    of_chosen.__name__ = name_of(function)
    return of_chosen, tuple(args[position] for position in chosen)


def per_argnums(argnums: Argnums, derivatives: Sequence[Any]) -> Any:
    """Bare for an int, a tuple for a sequence."""
    return derivatives[0] if isinstance(argnums, int) else tuple(derivatives)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", "function")


def type_of(value: Any, role: str) -> Aval:
    try:
        return jax.typeof(value)
    except TypeError:
        raise TypeError(f"{role} must be an array or a number, but is {value!r}, a {type(value).__name__}.") from None


def value_and_aux(result: Any, has_aux: bool) -> Sequence[Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(f"With has_aux=True the function must return a pair (value, aux), but it returned {result}.")
    return result if has_aux else (result, None)


def require_inputs(transform: str, args: Any, *, holomorphic: bool, allow_int: bool) -> None:
    """The conditions that reverse mode puts on the dtypes of what is differentiated."""
    for leaf in jax.tree.leaves(args):
        dtype = type_of(leaf, f"Each input that {transform} differentiates").dtype
        if holomorphic and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{transform} with holomorphic=True requires complex inputs, but got {dtype}.")
        if not allow_int and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{transform} requires real- or complex-valued inputs, but got {dtype}. "
                "Convert the input to floating point, leave it out of argnums, or pass allow_int=True."
            )


def require_outputs(transform: str, avals: Sequence[Aval], *, holomorphic: bool) -> None:
    """The conditions that reverse mode puts on the dtypes of the results."""
    for aval in avals:
        if holomorphic and not jnp.issubdtype(aval.dtype, jnp.complexfloating):
            raise TypeError(f"{transform} with holomorphic=True requires complex outputs, but got {aval.dtype}.")
        if not holomorphic and not jnp.issubdtype(aval.dtype, jnp.floating):
            raise TypeError(
                f"{transform} requires real-valued outputs, but got {aval.dtype}. "
                "Pass holomorphic=True for a holomorphic function, or use vjp for any other."
            )


def require_like(
    given: Any, tree: Any, avals: Sequence[Aval], role: str, errors: Sequence[type[Exception]]
) -> list[Any]:
    """The leaves of (co)tangents that must match ``avals``; ``errors`` are for structure, shape and dtype."""
    leaves, given_tree = jax.tree.flatten_with_path(given)
    if given_tree != tree:
        raise errors[0](f"The {role} must have the tree structure {tree}, but got {given_tree}.")
    for (path, leaf), aval in zip(leaves, avals):
        got = type_of(leaf, f"The {role}{jax.tree_util.keystr(path)}")
        if (got.shape, got.dtype) != (aval.shape, aval.dtype):
            error = errors[2] if got.dtype != aval.dtype else errors[1]
            raise error(
                f"The {role}{jax.tree_util.keystr(path)} must be {aval.str_short()}, but got {got.str_short()}."
                + (" That of an integer or boolean has dtype float0." if aval.dtype == jax.dtypes.float0 else "")
            )
    return [leaf for _, leaf in leaves]


def as_result(value: Any, aval: Aval) -> Any:
    """``value`` as a JAX array that is weakly typed exactly if ``aval`` is."""
    if not hasattr(aval, "weak_type") or aval.dtype == jax.dtypes.float0:
        return value
    if jax.typeof(value).weak_type != aval.weak_type:
        return _compat.convert(value, aval.dtype, aval.weak_type)
    return value if isinstance(value, jax.Array) else jnp.asarray(value)
