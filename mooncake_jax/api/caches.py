"""Prepared caches: derivatives that are traced, built and compiled once, ahead of their calls.

Every ``prepare_*`` takes the function and example arguments, which may be ``jax.ShapeDtypeStruct``s, and:

- ``argnums``: the arguments to differentiate. Derivatives are bare for an int and a tuple for a tuple.
- ``static_argnums``: arguments whose values are fixed. So is any leaf that is not an array or a number;
  its derivative is ``None``.
- ``has_aux``: the function returns ``(value, aux)``, and so is the cache's ``value``.
- ``config``: how the derivative is built.
- ``kwargs``: examples of the function's keyword arguments, which the cache then takes by the same names. They are not
  differentiated. Those in ``static_argnames`` are fixed.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from .. import _compat
from ..config import Config, resolve
from . import arguments, jacobians
from .arguments import Argnums
from .compiled import PreparedCache
from .patterns import Derivative
from .signatures import CallSignature, of_dynamic_leaves
from .sparse import evaluated
from .transforms import jvp, value_and_grad, vjp

Function = Callable[..., Any]


@_compat.api_boundary
def prepare_gradient_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
) -> PreparedCache:
    """``cache(*args)`` gives ``value, gradient`` of a scalar function."""
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)
    return problem.prepare("gradient", lambda function, primals: problem.gradient(function)(*primals))


@_compat.api_boundary
def prepare_pullback_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
) -> PreparedCache:
    """``cache(cotangent, *args)`` gives ``value, cotangents``."""
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)

    def pull(function: Function, primals: Sequence[Any], cotangent: Any) -> tuple[Any, Any]:
        value, pullback, *aux = vjp(function, *primals, has_aux=has_aux, config=config)
        return problem.value(value, aux), problem.like_arguments(pullback(cotangent))

    return problem.prepare("pullback", pull, cotangent=_tangent_specs(problem.result_specs()))


@_compat.api_boundary
def prepare_derivative_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
) -> PreparedCache:
    """``cache(tangents, *args)`` gives ``value, tangent``."""
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)

    def push(function: Function, primals: Sequence[Any], tangents: Any) -> tuple[Any, Any]:
        value, tangent, *aux = jvp(function, primals, problem.as_tuple(tangents), has_aux, config=config)
        return problem.value(value, aux), tangent

    return problem.prepare("derivative", push, tangents=problem.tangent_specs())


@_compat.api_boundary
def prepare_jacobian_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
    sparse: bool = False,
    sparsity: Any = None,
) -> PreparedCache:
    """``cache(*args)`` gives ``value, jacobian``, by whichever mode needs fewer passes.

    With ``sparse``, or a ``sparsity``, the Jacobian is that of ``sparse_jacobian``.
    """
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)
    if sparse or sparsity is not None:
        return problem.prepare("sparse Jacobian", lambda *each: problem.sparse(False, sparsity, *each)[::2])
    inputs, outputs = jax.tree.leaves(problem.primal_specs), jax.tree.leaves(problem.result_specs())
    # Forward mode needs real inputs, and reverse mode real outputs.
    forward = _all_real(inputs) and (not _all_real(outputs) or _size(inputs) < _size(outputs))
    method = jacobians.by_columns if forward else jacobians.by_rows

    def jacobian(function: Function, primals: Sequence[Any]) -> tuple[Any, Any]:
        value, matrix, *aux = method(function, primals, problem.argnums, has_aux, problem.config)
        return problem.value(value, aux), matrix

    return problem.prepare(f"{'forward' if forward else 'reverse'}-mode Jacobian", jacobian)


@_compat.api_boundary
def prepare_hvp_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
) -> PreparedCache:
    """``cache(vector, *args)`` gives ``value, gradient, hvp`` of a scalar function."""
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)

    def hvp(function: Function, primals: Sequence[Any], vector: Any) -> tuple[Any, Any, Any]:
        first = problem.gradient_then_value(function)
        gradient, product, value = jvp(first, primals, problem.as_tuple(vector), True, config=config)
        return value, gradient, product

    return problem.prepare("Hessian-vector product", hvp, vector=problem.tangent_specs())


@_compat.api_boundary
def prepare_hessian_cache(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    static_argnums: Argnums = (),
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnames: str | Sequence[str] = (),
    sparse: bool = False,
    sparsity: Any = None,
) -> PreparedCache:
    """``cache(*args)`` gives ``value, gradient, hessian`` of a scalar function.

    With ``sparse``, or a ``sparsity``, the Hessian is that of ``sparse_hessian``.
    """
    problem = _Problem(f, args, argnums, static_argnums, has_aux, config, kwargs, static_argnames)
    if sparse or sparsity is not None:
        return problem.prepare("sparse Hessian", lambda *each: problem.sparse(True, sparsity, *each))

    def hessian(function: Function, primals: Sequence[Any]) -> tuple[Any, Any, Any]:
        first = problem.gradient_then_value(function)
        gradient, matrix, value = jacobians.by_columns(first, primals, problem.argnums, True, problem.config)
        return value, gradient, matrix

    return problem.prepare("Hessian", hessian)


class _Problem:
    """A function and its arguments, seen as a function of the arrays and numbers at ``argnums`` alone."""

    def __init__(
        self,
        f: Function,
        args: Sequence[Any],
        argnums: Argnums,
        static: Argnums,
        has_aux: bool,
        config: Config | None,
        kwargs: Mapping[str, Any] | None,
        static_names: str | Sequence[str],
    ) -> None:
        arguments.require_callable(f)
        self.has_aux, self.config, self.name = has_aux, resolve(config), arguments.name_of(f)
        self.argnums = arguments.as_argnums(argnums)
        self.chosen = chosen = arguments.positions(self.argnums, len(args))
        self.static = arguments.positions(arguments.as_argnums(static, "static_argnums"), len(args), "static_argnums")
        if overlap := sorted(set(chosen) & set(self.static)):
            raise ValueError(f"Argument {overlap[0]} is in both argnums and static_argnums, but cannot be both.")
        # From here on, the keyword arguments are more positional ones.
        count, kwargs = len(args), arguments.keywords(kwargs)
        self.keywords, self.names = list(kwargs), [*_argument_names(f, count), *kwargs]
        for name in [static_names] if isinstance(static_names, str) else static_names:
            if name not in kwargs:
                raise ValueError(f"static_argnames names {name!r}, which is not among the kwargs, {self.keywords}.")
            self.static.append(count + self.keywords.index(name))
        self.f = lambda *given: f(*given[:count], **dict(zip(self.keywords, given[count:])))
        self.f.__name__ = self.name
        self.args = args = (*args, *kwargs.values())
        self.signature = CallSignature(args, self.names, self.static)
        self.primal_specs = tuple(self.signature.dynamic_specs()[position] for position in chosen)

    def prepare(self, title: str, derive: Function, **leading: Any) -> PreparedCache:
        """Compile ``derive(function, primals, *leading)``; ``leading`` are the types of the calls' first arguments."""
        count = len(leading)
        static = [count + position for position in self.static]
        signature = CallSignature([*leading.values(), *self.args], [*leading, *self.names], static)

        def derivative(*args: Any) -> Any:
            return derive(*self._restricted(args[count:]), *args[:count])

        return PreparedCache(f"{title} cache of {self.name}", derivative, signature, self.keywords, self.config)

    def _restricted(self, args: Sequence[Any]) -> tuple[Function, tuple[Any, ...]]:
        return of_dynamic_leaves(*arguments.choose(self.f, self.chosen, args, {}))

    def result_specs(self) -> Any:
        def value(*dynamic: Any) -> Any:
            result = self.f(*self.signature.restore(dynamic))
            return arguments.value_and_aux(result, self.has_aux)[0]

        return jax.eval_shape(value, *self.signature.dynamic_specs())

    def tangent_specs(self) -> Any:
        return arguments.per_argnums(self.argnums, _tangent_specs(self.primal_specs))

    def as_tuple(self, tangents: Any) -> tuple[Any, ...]:
        return (tangents,) if isinstance(self.argnums, int) else tangents

    def value(self, value: Any, aux: Sequence[Any]) -> Any:
        return (value, *aux) if self.has_aux else value

    def like_arguments(self, derivatives: Sequence[Any]) -> Any:
        """Structured by ``argnums``, and each sharded as its argument is."""
        return arguments.per_argnums(self.argnums, jax.tree.map(_sharded_like, tuple(derivatives), self.primal_specs))

    def gradient(self, function: Function) -> Function:
        every = tuple(range(len(self.primal_specs)))

        def value_and_gradient(*primals: Any) -> tuple[Any, Any]:
            value, gradients = value_and_grad(function, every, self.has_aux, config=self.config)(*primals)
            return value, self.like_arguments(gradients)

        return value_and_gradient

    def sparse(self, is_hessian: bool, pattern: Any, function: Function, primals: Sequence[Any]) -> tuple[Any, ...]:
        """The value, the gradient if it is for a Hessian, and the matrix."""
        derivative = Derivative(function, range(len(primals)), self.has_aux, self.config, is_hessian, pattern)
        value, first, matrix = evaluated(derivative, primals, {})
        return value, self.like_arguments(first) if is_hessian else None, matrix

    def gradient_then_value(self, function: Function) -> Function:
        """The gradient as the result, and the value as its aux, for differentiating again."""
        return lambda *primals: self.gradient(function)(*primals)[::-1]


def _argument_names(f: Function, count: int) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return [f"args[{position}]" for position in range(count)]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[position] if position < len(named) else f"args[{position}]" for position in range(count)]


def _tangent_specs(specs: Any) -> Any:
    def tangent(spec: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.core.ShapedArray(spec.shape, spec.dtype).to_tangent_aval().dtype
        is_placed = not isinstance(getattr(spec.sharding, "mesh", None), jax.sharding.AbstractMesh)
        return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=spec.sharding if is_placed else None)

    return jax.tree.map(tangent, specs)


def _sharded_like(derivative: Any, spec: Any) -> Any:
    sharding = spec.sharding
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.explicit_axes or derivative.dtype != spec.dtype:
        return derivative
    return jax.lax.with_sharding_constraint(derivative, sharding)


def _all_real(specs: Sequence[Any]) -> bool:
    return all(jax.numpy.issubdtype(spec.dtype, jax.numpy.floating) for spec in specs)


def _size(specs: Sequence[Any]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)
