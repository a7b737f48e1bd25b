"""Ways to make a primitive and its rules from one statement of its calculus."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import Signature, frule, rrule, staged_frule, staged_rrule
from . import _checks

Operation = Callable[..., Array]


def _elementwise(formula: Operation, partials: Sequence[Operation], straight: bool) -> Operation:
    @built_in_primitive(elementwise=True)
    @functools.wraps(formula)
    def operation(*xs: Array) -> Array:
        return formula(*map(_checks.widened, xs)).astype(xs[0].dtype)

    def times_slope(partial: Operation, t: Array, xs: Sequence[Array]) -> Array:
        return partial(*map(_checks.widened, (t, *xs)))

    @staged_frule(operation, rules=BUILT_IN)
    def partial_derivatives(sig: Signature) -> Callable[..., Any]:
        def rule(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            y = operation(*xs)
            terms = [
                times_slope(partial, t, xs) for partial, t, active in zip(partials, tangents, sig.active) if active
            ]
            return y, jnp.broadcast_to(functools.reduce(operator.add, terms), y.shape).astype(y.dtype)

        return rule

    def slopes_from_arguments(sig: Signature) -> Callable[..., Any] | None:
        """Keeps ``x`` rather than the slope, since the result can then be computed again instead of kept."""
        shape = jnp.broadcast_shapes(*(arg.shape for arg in sig.args))
        if any(active and arg.shape != shape for arg, active in zip(sig.args, sig.active)):
            sig.note("an argument is broadcast")
            return None

        def rule(*xs: Array) -> tuple[Array, Callable[[Array], Any]]:
            def pullback(dy: Array) -> tuple[Array | None, ...]:
                each = zip(partials, xs, sig.active)
                return tuple(times_slope(partial, dy, xs).astype(x.dtype) if on else None for partial, x, on in each)

            return operation(*xs), pullback

        return rule

    if not straight:
        staged_rrule(operation, rules=BUILT_IN)(slopes_from_arguments)
    return operation


def activation(*partials: Operation, straight: bool = False) -> Callable[[Operation], Operation]:
    """Make a checked primitive of a formula in real arrays that broadcast together.

    ``partial(t, *xs)`` is ``t`` times the slope in one argument. Formula and partials see at least float32.
    For a function made of ``straight`` pieces the pullback is the transpose of the forward rule: that keeps only
    which piece each element is on, and knows that ``unless`` discards elements.
    """

    def decorate(formula: Operation) -> Operation:
        signature, operation = inspect.signature(formula), _elementwise(formula, partials, straight)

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
