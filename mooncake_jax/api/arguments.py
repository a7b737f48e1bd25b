"""Choosing and checking the arguments and results of a function being differentiated, as JAX does."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _compat
from .._compat import Aval

Argnums = int | Sequence[int]


def require_callable(function: Any) -> None:
    if not callable(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"Expected a function, but got {function!r}.")


def as_argnums(argnums: Any, name: str = "argnums") -> int | tuple[int, ...]:
    try:
        is_several = isinstance(argnums, Iterable) and getattr(argnums, "ndim", 1) > 0
        return tuple(map(operator.index, argnums)) if is_several else operator.index(argnums)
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


def keywords(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)):
        raise TypeError(f"kwargs must be a dict of the function's keyword arguments, by name, but got {kwargs!r}.")
    return dict(kwargs or {})


def per_argnums(argnums: Argnums, derivatives: Sequence[Any]) -> Any:
    """Bare for an int, a tuple for a sequence."""
    return derivatives[0] if isinstance(argnums, int) else tuple(derivatives)


def paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))]


def for_each_leaf(prefix: Any, tree: Any, is_entry: Callable[[Any], bool], name: str) -> list[Any]:
    """The entry of ``prefix`` above each leaf of ``tree``. Containers match if they have as many children."""
    if is_entry(prefix):
        return [prefix] * tree.num_leaves
    if jax.tree_util.all_leaves([prefix]):
        raise ValueError(f"{name} must be a bool, or a tuple-tree or pytree of bools, but is {prefix!r}.")
    children, node = jax.tree.leaves(prefix, is_leaf=lambda x: x is not prefix), tree.node_data()
    keys_differ = node is not None and node[0] is dict and isinstance(prefix, dict) and sorted(prefix) != list(node[1])
    if node is None or len(children) != len(tree.children()) or keys_differ:
        raise ValueError(f"{name} must form a tree prefix of the arguments, but is {prefix!r} where they are {tree}.")
    each = enumerate(zip(children, tree.children()))
    return [x for index, pair in each for x in for_each_leaf(*pair, is_entry, f"{name}[{index}]")]


def flags(prefix: Any, args: Sequence[Any], name: str) -> list[bool]:
    """A bool for each leaf of ``args``."""
    return for_each_leaf(prefix, jax.tree.structure(tuple(args)), lambda x: isinstance(x, bool), name)


def require_no_reduce_axes(transform: str, reduce_axes: Any) -> None:
    if reduce_axes:
        raise NotImplementedError(f"The reduce_axes argument to {transform} is deprecated in JAX. Use jax.lax.psum.")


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
        aval = type_of(leaf, f"Each input that {transform} differentiates")
        if _compat.is_ref(aval):
            raise TypeError(
                f"{transform} cannot differentiate with respect to a Ref-typed argument, as it has no Ref for the "
                "gradient. Pass the value, ref[...], or use vjp and its pullback's with_refs."
            )
        dtype = aval.dtype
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
        if (got.shape, got.dtype, _compat.is_ref(got)) != (aval.shape, aval.dtype, _compat.is_ref(aval)):
            error = errors[2] if got.shape == aval.shape or got.dtype != aval.dtype else errors[1]
            raise error(
                f"The {role}{jax.tree_util.keystr(path)} must be {aval.str_short()}, but got {got.str_short()}."
                + (" That of an integer or boolean has dtype float0." if aval.dtype == jax.dtypes.float0 else "")
            )
    return [leaf for _, leaf in leaves]


def as_result(value: Any, aval: Aval) -> Any:
    """``value`` as a JAX array that is weakly typed exactly if ``aval`` is."""
    if _compat.is_ref(aval) or not hasattr(aval, "weak_type") or aval.dtype == jax.dtypes.float0:
        return value
    if jax.typeof(value).weak_type != aval.weak_type:
        return _compat.convert(value, aval.dtype, aval.weak_type)
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def require_real(what: str, inputs: Sequence[Any]) -> None:
    for x in inputs:
        aval = x if isinstance(x, jax.core.AbstractValue) else type_of(x, "Each input to differentiate")
        if _compat.is_ref(aval) or not jnp.issubdtype(aval.dtype, jnp.floating):
            raise TypeError(f"{what} requires real floating-point inputs, but got {aval.str_short()}.")
