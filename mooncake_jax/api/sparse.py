"""Sparse Jacobians and Hessians: one pass for each colour, and then each entry picked from where it lies."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat, pipeline, tuning
from ..ad.context import Context
from ..config import Config, resolve
from ..debug.watch import reported
from ..interpreters.sparsity.colouring import Colouring
from ..target import current_target
from .arguments import Argnums
from .patterns import Derivative, as_number, as_seeds
from .transforms import linearize, vjp, wraps
from .whole import as_one_program

Function = Callable[..., Any]


def sparse_jacobian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, sparsity: Any = None, config: Config | None = None
) -> Function:
    """A function that gives the Jacobian of ``fun`` as a ``BCOO`` of shape ``(outputs.size, inputs.size)``.

    Pytrees are flattened as by ``ravel_pytree``. The pattern is found each time the function is traced, so call it
    under ``jit``. ``sparsity`` is a pattern to use instead: a dense, SciPy or ``BCOO`` array. It must cover every
    nonzero, since one that it leaves out is added to some other entry.
    """
    return _transform(Derivative(fun, argnums, has_aux, resolve(config), False, sparsity), "Sparse Jacobian")


def sparse_hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, sparsity: Any = None, config: Config | None = None
) -> Function:
    """As ``sparse_jacobian``, for the Hessian of the scalar ``fun``. ``sparsity`` may be one triangle."""
    return _transform(Derivative(fun, argnums, has_aux, resolve(config), True, sparsity), "Sparse Hessian")


def _transform(derivative: Derivative, title: str) -> Function:
    @_compat.api_boundary
    def matrix(*args: Any, **kwargs: Any) -> Any:
        result, _, found = reported(derivative.config, lambda: evaluated(derivative, args, kwargs))
        return (found, result[1]) if derivative.has_aux else found

    matrix._mooncake_sparse = derivative  # type: ignore[attr-defined]  # for `explain`
    return wraps(derivative.fun, matrix, title)


def evaluated(derivative: Derivative, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any, Any]:
    """The function's own result, what the matrix is the Jacobian of, and the matrix."""
    from jax.experimental.sparse import BCOO  # it takes as long to import as this whole package

    config, sparsity = derivative.config, derivative.sparsity(args, kwargs)
    function, primals = derivative.differentiated(config, args, kwargs)
    context = Context(config, current_target(), pipeline.SWEEPS, _compat.is_top_level())
    run = lambda: _entries(function, primals, sparsity._colouring, config)
    # Python takes as long to put a BCOO together as a small kernel does to fill it, so the two should overlap.
    value, result, entries = as_one_program(
        context, run, asynchronous=sparsity.pattern.nnz <= tuning.SPARSE_MOST_OVERLAPPED
    )
    indices = jnp.asarray(np.stack(sparsity.pattern.tocoo().coords, 1, dtype=np.int32))
    matrix = BCOO((entries, indices), shape=sparsity.pattern.shape, indices_sorted=True, unique_indices=True)
    return result, value, matrix


def _entries(function: Function, primals: Sequence[Any], colouring: Colouring, config: Config) -> tuple[Any, Any, Any]:
    (forward, reverse), passes = colouring.passes, []
    if reverse and not forward:
        value, pullback, result = vjp(function, *primals, has_aux=True, config=config)
    else:
        value, pushforward, result = linearize(function, *primals, has_aux=True, config=config)
        if reverse:  # by transposing, so that the function runs once
            pullback = vjp(pushforward, *jax.tree.map(jnp.zeros_like, primals), config=config)[1]
    if forward:
        passes.append(_compressed(lambda seeds: pushforward(*seeds), primals, colouring.columns, config))
    if reverse:
        passes.append(_compressed(pullback, value, colouring.rows, config))
    dtype = functools.reduce(jnp.promote_types, map(jnp.result_type, jax.tree.leaves((primals, value))), np.dtype(bool))
    results = jnp.concatenate([jnp.zeros(0, dtype), *(x.astype(dtype) for x in passes)])
    if results.size > np.iinfo(jnp.result_type(int)).max:
        raise OverflowError(
            f"The {forward + reverse} passes give {results.size:,} numbers, too many to index in 32 bits."
        )
    sources = colouring.sources.astype(np.int32 if results.size < 2**31 else np.int64)
    return value, result, results.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _compressed(linear_map: Function, like: Any, colours: Any, config: Config) -> Any:
    """The results of a pass for each colour, one after another. ``colours`` has one for each element of ``like``."""
    shapes, count = [jnp.shape(leaf) for leaf in jax.tree.leaves(like)], int(colours.max()) + 1
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    parts = [colours[start:stop].reshape(shape).astype(np.int32) for (start, stop), shape in zip(ends, shapes)]

    def one(colour: Any) -> Any:
        found = jax.tree.leaves(linear_map(as_seeds(like, [lax.eq(part, colour) for part in parts])))
        dtype = functools.reduce(jnp.promote_types, (as_number(x).dtype for x in found))
        return jnp.concatenate([jnp.ravel(as_number(x)).astype(dtype) for x in found])

    every = jnp.arange(count, dtype=np.int32)
    is_whole = config.chunk_size is None or config.chunk_size >= count
    return (jax.vmap(one)(every) if is_whole else lax.map(one, every, batch_size=config.chunk_size)).ravel()
