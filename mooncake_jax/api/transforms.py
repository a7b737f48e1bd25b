"""``grad``, ``value_and_grad``, ``vjp``, ``jvp`` and ``linearize``: drop-in replacements for JAX's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _compat, pipeline
from ..ad.cotangents import dense_form
from ..ad.derivatives import Adjoint
from ..config import Config, resolve
from ..ir.logs import run_with_logs
from ..ir.types import vary_like
from . import arguments
from .arguments import Argnums
from .linear_maps import linearized, store_tangents, tangent_seeds
from .pullbacks import pulled_back
from .traced import Traced, as_cotangents, as_tangents


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    with_logs: bool = False,
    config: Config | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the value of the scalar ``fun`` and its gradient, as ``jax.value_and_grad``.

    Args:
        fun: returns a scalar, or ``(scalar, aux)`` with ``has_aux``.
        argnums: which positional arguments to differentiate. A sequence gives a tuple of gradients.
        has_aux: the value is then ``(scalar, aux)``.
        holomorphic: promise that ``fun`` is holomorphic, with complex inputs and output.
        allow_int: accept integer and boolean inputs, whose gradients have dtype ``float0``.
        reduce_axes: must be empty, as in JAX.
        with_logs: the gradient is then ``(gradient, logs)``, with a dict of what the backward rules logged.
        config: how the derivative is built.
    """
    arguments.require_no_reduce_axes("grad", reduce_axes)
    arguments.require_callable(fun)
    chosen, options = arguments.as_argnums(argnums), resolve(config)

    @_compat.api_boundary
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        function, primals = arguments.choose(fun, chosen, args, kwargs)
        arguments.require_inputs("grad", primals, holomorphic=holomorphic, allow_int=allow_int)
        traced = Traced(function, primals, has_aux, options)
        require_scalar(traced)
        arguments.require_outputs("grad", traced.out_avals, holomorphic=holomorphic)

        with traced.precision():
            if not with_logs and (forwards := pipeline.slope(traced.program, traced.context)) is not None:
                *outputs, slope = pipeline.runner(forwards, traced.context)(*traced.args)
                cotangents, logs = [slope.astype(traced.in_avals[0].dtype)], None
            else:
                both = functools.partial(_both_passes, traced, traced.adjoint(), arguments.positions(chosen, len(args)))
                outputs, cotangents, logs = both(True) if with_logs else pipeline.natively(traced.context, both)
            value, aux = traced.value_and_aux(outputs)
            gradients = traced.in_tree.unflatten(as_cotangents(cotangents, traced.in_avals))
            gradient = arguments.per_argnums(chosen, gradients)
        return (value, aux) if has_aux else value, (gradient, logs) if with_logs else gradient

    return wraps(fun, value_and_gradient, "Value and gradient")


def _both_passes(traced: Traced, adjoint: Adjoint, positions: Sequence[int], with_logs: bool = False) -> Any:
    outputs, residuals = adjoint.run_forward(*traced.args)
    outputs, watch = traced.watch(positions).outputs(outputs)
    seeds = [_one(dense_form(traced.out_avals[0]))]
    with _compat.transform_scope("transpose"):
        operands = [*residuals, *seeds]
        pulled, logs = run_with_logs(adjoint.reverse, operands) if with_logs else (adjoint.reverse.run(*operands), None)
    return outputs, watch.cotangents(adjoint.tree.unflatten(pulled), seeds), logs


def grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    with_logs: bool = False,
    config: Config | None = None,
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar ``fun``, as ``jax.grad``.

    The arguments are those of ``value_and_grad``. With ``has_aux`` the result is ``(gradient, aux)``, and
    ``with_logs`` adds the logs at the end.
    """
    value_and_gradient = value_and_grad(
        fun, argnums, has_aux, holomorphic, allow_int, reduce_axes, with_logs=with_logs, config=config
    )

    @_compat.api_boundary
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, derivative = value_and_gradient(*args, **kwargs)
        if not has_aux:
            return derivative
        return (derivative[0], value[1], derivative[1]) if with_logs else (derivative, value[1])

    return wraps(fun, gradient, "Gradient")


@_compat.api_boundary
def vjp(
    fun: Callable[..., Any],
    *primals: Any,
    has_aux: bool = False,
    reduce_axes: Sequence[Any] = (),
    saveable_args: Any = True,
    in_nzs: Any = None,
    config: Config | None = None,
) -> tuple[Any, ...]:
    """``(fun(*primals), pullback)``, and then the aux with ``has_aux``, as ``jax.vjp``.

    ``pullback(cotangent)`` gives a tuple with a cotangent for each primal. It is a pytree of the values that the
    forward pass saved, and may be called many times.

    ``saveable_args`` and ``in_nzs`` are trees of bools over the primals. Where the first is false, the pullback does
    not hold the argument, and the caller puts it in ``pullback.args_res``. Where the second is, the cotangent is zero.
    """
    arguments.require_no_reduce_axes("vjp", reduce_axes)
    arguments.require_callable(fun)
    make = functools.partial(pulled_back, saveable=arguments.flags(saveable_args, primals, "saveable_args"))
    return _with_linear_map(make, fun, primals, has_aux, in_nzs, config)


@_compat.api_boundary
def linearize(
    fun: Callable[..., Any], *primals: Any, has_aux: bool = False, in_nzs: Any = None, config: Config | None = None
) -> tuple[Any, ...]:
    """``(fun(*primals), pushforward)``, and then the aux with ``has_aux``, as ``jax.linearize``.

    ``pushforward(*tangents)`` gives the tangent of the value. It is a pytree, and may be called many times.
    ``in_nzs`` is a tree of bools over the primals; where it is false, the tangent is taken for zero.
    """
    arguments.require_callable(fun)
    return _with_linear_map(linearized, fun, primals, has_aux, in_nzs, config)


@_compat.api_boundary
def jvp(
    fun: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    config: Config | None = None,
) -> tuple[Any, ...]:
    """``fun(*primals)`` and its derivative along ``tangents``, and then the aux with ``has_aux``, as ``jax.jvp``."""
    arguments.require_callable(fun)
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError(
            "The primals and tangents given to jvp must be tuples or lists, "
            f"but got {type(primals).__name__} and {type(tangents).__name__}."
        )
    leaves, tree = jax.tree.flatten(tuple(primals))
    avals = [arguments.type_of(leaf, "Each primal").to_tangent_aval() for leaf in leaves]
    given = arguments.require_like(tuple(tangents), tree, avals, "tangents", (TypeError, ValueError, TypeError))

    traced = Traced(fun, primals, has_aux, resolve(config))
    seeds = tangent_seeds(given, traced.in_avals, traced.active)
    with traced.precision():
        outputs, pushed = pipeline.natively(
            traced.context, functools.partial(traced.pushforward().run, traced.args, seeds)
        )
        outputs, watch = traced.watch().outputs(outputs)
        value, aux = traced.value_and_aux(outputs)
        pushed, count = watch.tangents(pushed, jax.tree.leaves(seeds)), len(traced.out_avals)
        store_tangents([given[index] for index in traced.written], pushed[count:], traced.wanted[count:])
        tangent = traced.out_tree.unflatten(as_tangents(pushed, traced.out_avals))
    return (value, tangent, aux) if has_aux else (value, tangent)


def wraps(fun: Callable[..., Any], derivative: Callable[..., Any], what: str) -> Callable[..., Any]:
    """Give ``derivative`` the name and signature of ``fun``, which ``jit`` needs for ``static_argnames``."""
    functools.update_wrapper(derivative, fun, assigned=("__module__", "__name__", "__qualname__"), updated=())
    derivative.__doc__ = f"{what} of {arguments.name_of(fun)}, which takes the same arguments."
    return derivative


def _with_linear_map(
    make: Callable[[Traced], tuple[Sequence[Any], Any]],
    fun: Callable[..., Any],
    primals: Sequence[Any],
    has_aux: bool,
    in_nzs: Any,
    config: Config | None,
) -> tuple[Any, ...]:
    nonzero = None if in_nzs is None else arguments.flags(in_nzs, primals, "in_nzs")
    traced = Traced(fun, primals, has_aux, resolve(config), nonzero)
    with traced.precision():
        outputs, linear_map = make(traced)
        value, aux = traced.value_and_aux(outputs)
    return (value, linear_map, aux) if has_aux else (value, linear_map)


def require_scalar(traced: Traced) -> None:
    is_array = jax.tree_util.treedef_is_leaf(traced.out_tree) and traced.out_tree.num_leaves == 1
    if not is_array or traced.out_avals[0].shape != ():
        got = traced.out_tree.unflatten([aval.str_short() for aval in traced.out_avals])
        raise TypeError(
            f"Gradient only defined for scalar-output functions, but the output was {got}. "
            "Reduce it to a scalar, pass has_aux=True if it is a pair (scalar, aux), or use jacrev."
        )


def _one(aval: _compat.Aval) -> Any:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return vary_like(jnp.ones((), aval.dtype, out_sharding=sharding), aval)
