"""Ways to make a primitive and its rules from one statement of its calculus."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..api.primitive import built_in_primitive
from ..api.rules import frule, rrule, staged_frule
from ..engine.registry import BUILT_IN
from . import _checks

Operation = Callable[..., Array]


def _elementwise(*partials: Operation) -> Callable[[Operation], Operation]:
    """Make a primitive of a formula in arrays that broadcast together. Its result has the dtype of the first.

    ``partial(t, *xs)`` is ``t`` times the slope in one argument. Formula and partials see at least float32.
    The pullback is the transpose of this forward rule, so it keeps only what multiplies ``t``, and knows that
    ``unless`` discards elements.
    """

    def decorate(formula: Operation) -> Operation:
        @built_in_primitive(elementwise=True)
        @functools.wraps(formula)
        def operation(*xs: Array) -> Array:
            return formula(*map(_checks.widened, xs)).astype(xs[0].dtype)

        @staged_frule(operation, rules=BUILT_IN)
        def partial_derivatives(sig: Any) -> Callable[..., Any]:
            def rule(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
                y, wide = operation(*xs), [_checks.widened(x) for x in xs]
                each = zip(partials, tangents, sig.active)
                terms = [partial(_checks.widened(t), *wide) for partial, t, active in each if active]
                return y, jnp.broadcast_to(functools.reduce(operator.add, terms), y.shape).astype(y.dtype)

            return rule

        return operation

    return decorate


def activation(*partials: Operation) -> Callable[[Operation], Operation]:
    """``_elementwise`` for users: arguments may be numbers, keywords or defaults, and are checked and promoted."""

    def decorate(formula: Operation) -> Operation:
        signature, operation = inspect.signature(formula), _elementwise(*partials)(formula)

        @functools.wraps(formula)
        def checked(*args: Any, **kwargs: Any) -> Array:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            where = _checks.describe(formula.__name__.lstrip("_"), **bound.arguments)
            x, *parameters = (_checks.real(where, name, value) for name, value in bound.arguments.items())
            _checks.broadcast_together(where, *map(jnp.shape, [x, *parameters]))
            dtype = jnp.result_type(x, *bound.args[1:])
            return operation(x.astype(dtype), *(p.astype(jnp.promote_types(dtype, jnp.float32)) for p in parameters))

        return checked

    return decorate


def unless(discarded: Array, value: Array) -> Array:
    return jnp.where(discarded, 0, value)


def transposes(first: Operation, second: Operation, batch_args: Sequence[int] = ()) -> tuple[Operation, Operation]:
    """Primitives for two linear functions that take the same keywords, and of which each is the other's pullback."""
    primitive = built_in_primitive(batch_args=batch_args)
    pair = primitive(first), primitive(second)
    _linear(*pair)
    _linear(*pair[::-1])
    return pair


def _linear(operation: Any, transposed: Operation) -> None:
    @frule(operation, rules=BUILT_IN)
    def linear(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> tuple[Array, Array]:
        return operation(*primals, **params), operation(*tangents, **params)

    @rrule(operation, rules=BUILT_IN)
    def transpose(x: Array, **params: Any) -> tuple[Array, Callable[[Array], tuple[Array]]]:
        return operation(x, **params), lambda dy: (transposed(dy, **params),)
