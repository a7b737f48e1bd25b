"""``jacrev``, ``jacfwd`` and ``hessian``: a linear map applied to every vector of a basis."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat
from ..ad.cotangents import zero_tangent
from ..config import Config, resolve
from ..debug.watch import reported
from ..ir.types import is_differentiable
from . import arguments
from .arguments import Argnums
from .transforms import linearize, vjp, wraps
from .whole import as_one_program


def jacrev(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    config: Config | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of ``fun``, row by row, as ``jax.jacrev``.

    ``config.chunk_size`` bounds how many rows are computed at a time.
    """
    return _jacobian(by_rows, fun, argnums, has_aux, resolve(config), holomorphic=holomorphic, allow_int=allow_int)


def jacfwd(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    config: Config | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of ``fun``, column by column, as ``jax.jacfwd``.

    ``config.chunk_size`` bounds how many columns are computed at a time.
    """
    return _jacobian(by_columns, fun, argnums, has_aux, resolve(config), holomorphic=holomorphic)


def hessian(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    config: Config | None = None,
) -> Callable[..., Any]:
    """A function that gives the Hessian of ``fun``, forward over reverse, as ``jax.hessian``."""
    first = jacrev(fun, argnums, has_aux, holomorphic, config=config)
    return wraps(fun, jacfwd(first, argnums, has_aux, holomorphic, config=config), "Hessian")


def _jacobian(
    method: Callable[..., Any],
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    config: Config,
    **options: bool,
) -> Callable[..., Any]:
    arguments.require_callable(fun)
    chosen = arguments.as_argnums(argnums)

    @_compat.api_boundary
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, primals = arguments.choose(fun, chosen, args, kwargs)
        run = lambda: method(function, primals, chosen, has_aux, config, **options)[1:]
        matrix, *aux = reported(config, lambda: as_one_program(config, run))
        return (matrix, *aux) if has_aux else matrix

    return wraps(fun, jacobian, "Jacobian")


def by_rows(
    function: Callable[..., Any],
    primals: Sequence[Any],
    argnums: Argnums,
    has_aux: bool,
    config: Config,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> tuple[Any, ...]:
    """The value, the Jacobian and any aux, by reverse mode."""
    arguments.require_inputs("jacrev", primals, holomorphic=holomorphic, allow_int=allow_int)
    value, pullback, *aux = vjp(function, *primals, has_aux=has_aux, config=config)
    outputs, inputs = _avals(value), _avals(primals)
    arguments.require_outputs("jacrev", outputs, holomorphic=holomorphic)
    rows = [_cut(stacked, outputs) for stacked in _on_basis(pullback, value, inputs, config.chunk_size)]
    return value, _nest(value, primals, argnums, lambda output, input: rows[input][output]), *aux


def by_columns(
    function: Callable[..., Any],
    primals: Sequence[Any],
    argnums: Argnums,
    has_aux: bool,
    config: Config,
    holomorphic: bool = False,
) -> tuple[Any, ...]:
    """The value, the Jacobian and any aux, by forward mode."""
    inputs = _avals(primals)
    kind, word = (jnp.complexfloating, "complex") if holomorphic else (jnp.floating, "real floating-point")
    for aval in inputs:
        if _compat.is_ref(aval):
            raise TypeError("jacfwd cannot differentiate with respect to a Ref. Pass its value, ref[...], or use jvp.")
        if not jnp.issubdtype(aval.dtype, kind):
            raise TypeError(
                f"jacfwd with holomorphic={holomorphic} requires {word} inputs, but got {aval.dtype}. "
                "For any other function, use jvp."
            )
    value, pushforward, *aux = linearize(function, *primals, has_aux=has_aux, config=config)
    outputs = _avals(value)
    if holomorphic:
        arguments.require_outputs("jacfwd", outputs, holomorphic=True)
    pushed = _on_basis(lambda tangents: pushforward(*tangents), tuple(primals), outputs, config.chunk_size)
    return value, from_columns(value, primals, argnums, pushed), *aux


def from_columns(value: Any, primals: Sequence[Any], argnums: Argnums, stacks: Sequence[Any]) -> Any:
    """The Jacobian, from the tangent of each leaf of the value, stacked over all the elements of the primals."""
    inputs = _avals(primals)
    columns = [_cut(stacked, inputs) for stacked in stacks]

    def block(output: int, input: int) -> Any:
        part, rank = columns[output][input], inputs[input].ndim
        return part.transpose([*range(rank, part.ndim), *range(rank)])

    return _nest(value, primals, argnums, block)


def _avals(tree: Any) -> list[_compat.Aval]:
    return [arguments.type_of(leaf, "Each input to differentiate") for leaf in jax.tree.leaves(tree)]


def _on_basis(
    linear_map: Callable[[Any], Any], like: Any, results: Sequence[_compat.Aval], chunk_size: int | None
) -> list[Any]:
    """Each leaf of the map's result, stacked over the basis vectors of the space of ``like``."""
    avals, tree = _avals(like), jax.tree.structure(like)
    starts = [0, *itertools.accumulate(math.prod(aval.shape) for aval in avals)]
    count = starts[-1]

    def at(index: Any) -> list[Any]:
        # Made from its index, so that a chunk never needs the whole identity matrix.
        with _compat.x64_if(_compat.needs_x64((), avals)):
            units = [
                (jnp.arange(start, end) == index).astype(aval.dtype).reshape(aval.shape)
                if is_differentiable(aval)
                else zero_tangent(aval)
                for aval, start, end in zip(avals, starts, starts[1:])
            ]
        leaves = jax.tree.leaves(linear_map(tree.unflatten(units)))
        return [leaf if is_differentiable(aval) else None for leaf, aval in zip(leaves, results)]

    if chunk_size is None or chunk_size >= count:
        stacked = jax.vmap(at)(jnp.arange(count))
    else:
        stacked = lax.map(at, jnp.arange(count), batch_size=chunk_size)
    return [_no_slopes(count, aval) if x is None else x for x, aval in zip(stacked, results)]


def _no_slopes(count: int, aval: _compat.Aval) -> Any:
    """In a Jacobian, unlike a gradient, JAX gives an integer's zeros the integer's own type."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended) or aval.dtype == jax.dtypes.float0:
        return np.zeros((count, *aval.shape), jax.dtypes.float0)
    return arguments.as_result(jnp.zeros((count, *aval.shape), aval.dtype), aval)


def _cut(stacked: Any, avals: Sequence[_compat.Aval]) -> list[Any]:
    """Divide the leading axis among the leaves whose basis it runs over."""
    starts = [0, *itertools.accumulate(math.prod(aval.shape) for aval in avals)]
    each = zip(avals, starts, starts[1:])
    return [stacked[start:end].reshape((*aval.shape, *stacked.shape[1:])) for aval, start, end in each]


def _nest(value: Any, primals: Sequence[Any], argnums: Argnums, block: Callable[[int, int], Any]) -> Any:
    """The value's tree, with the arguments' tree at each leaf."""
    outer, inner = jax.tree.structure(value), jax.tree.structure(tuple(primals))
    rows = ([block(output, input) for input in range(inner.num_leaves)] for output in range(outer.num_leaves))
    return outer.unflatten([arguments.per_argnums(argnums, inner.unflatten(row)) for row in rows])
