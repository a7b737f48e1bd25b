"""``jacrev``, ``jacfwd`` and ``hessian``: a linear map applied to every vector of a basis."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _compat
from ..config import Config, resolve
from ..debug.watch import reported
from . import arguments
from .arguments import Argnums
from .bases import on_basis
from .linear_maps import linearized
from .pullbacks import pulled_back
from .traced import Traced
from .transforms import wraps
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
        _, matrix, *aux = reported(config, lambda: method(function, primals, chosen, has_aux, config, **options))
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
    traced = Traced(function, primals, has_aux, config)
    arguments.require_outputs("jacrev", traced.out_avals, holomorphic=holomorphic)

    def run() -> Any:
        outputs, pullback = pulled_back(traced, saveable=arguments.flags(True, primals, "saveable_args"))
        stacks = on_basis(pullback, traced.out_tree, traced.out_avals, _avals(primals), 0, traced.context)
        return outputs, [*zip(*(_cut(stacked, traced.out_avals, 0) for stacked in stacks))]

    return _finished(traced, run, primals, argnums)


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
    traced = Traced(function, primals, has_aux, config)
    if holomorphic:
        arguments.require_outputs("jacfwd", traced.out_avals, holomorphic=True)

    def run() -> Any:
        outputs, pushforward = linearized(traced)
        pushed = lambda tangents: pushforward(*tangents)
        stacks = on_basis(pushed, traced.in_tree, inputs, traced.out_avals, -1, traced.context)
        return outputs, [_cut(stacked, inputs, stacked.ndim - 1) for stacked in stacks]

    return _finished(traced, run, primals, argnums)


def _finished(traced: Traced, run: Callable[[], Any], primals: Sequence[Any], argnums: Argnums) -> tuple[Any, ...]:
    """``run`` gives the program's outputs, and the Jacobian's blocks by leaf of the value and then of the primals."""
    with traced.precision():
        outputs, blocks = as_one_program(traced.context, run)
        value, aux = traced.value_and_aux(outputs)
    matrix = _nest(value, primals, argnums, lambda output, input: blocks[output][input])
    return (value, matrix, aux) if traced.has_aux else (value, matrix)


def from_columns(value: Any, primals: Sequence[Any], argnums: Argnums, stacks: Sequence[Any]) -> Any:
    """The Jacobian, from the tangent of each leaf of the value, stacked over all the elements of the primals."""
    columns = [_cut(x.transpose(*range(1, x.ndim), 0), _avals(primals), x.ndim - 1) for x in stacks]
    return _nest(value, primals, argnums, lambda output, input: columns[output][input])


def _avals(tree: Any) -> list[_compat.Aval]:
    return [arguments.type_of(leaf, "Each input to differentiate") for leaf in jax.tree.leaves(tree)]


def _cut(stacked: Any, avals: Sequence[_compat.Aval], axis: int) -> list[Any]:
    """Divide an axis among the leaves whose basis it runs over."""
    ends = itertools.pairwise([0, *itertools.accumulate(math.prod(aval.shape) for aval in avals)])
    parts = (stacked[(*[slice(None)] * axis, slice(*span))] for span in ends)
    return [x.reshape((*x.shape[:axis], *aval.shape, *x.shape[axis + 1 :])) for x, aval in zip(parts, avals)]


def _nest(value: Any, primals: Sequence[Any], argnums: Argnums, block: Callable[[int, int], Any]) -> Any:
    """The value's tree, with the arguments' tree at each leaf."""
    outer, inner = jax.tree.structure(value), jax.tree.structure(tuple(primals))
    rows = ([block(output, input) for input in range(inner.num_leaves)] for output in range(outer.num_leaves))
    return outer.unflatten([arguments.per_argnums(argnums, inner.unflatten(row)) for row in rows])
