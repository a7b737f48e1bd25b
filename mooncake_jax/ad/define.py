"""Helpers that make both modes of a rule from one statement of its calculus."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._compat import Aval
from ..ir.program import Op
from ..ir.types import cast, is_half, sharding_of
from . import contract
from .cotangents import Cotangent, keep_live, masked, unmask, zero_tangent
from .registry import BUILT_IN, Rule, register
from .site import Site

Partial = Callable[..., Cotangent]


def elementwise(name: str, *partials: Partial | None, constant_slopes: bool = False) -> None:
    """An op given by its partial derivatives: ``partial(t, y, *xs)`` is ``t`` times the slope in one argument.

    ``y`` is the op's result. Keyword-only parameters of a partial are taken from the op's. A partial that discards
    elements returns ``Masked``; ``None`` stands for zero. With ``constant_slopes`` no slope can be NaN or infinite.
    """

    def slopes(site: Site) -> list[Partial | None]:
        found = [_with_params(p, site) if p and active else None for p, active in zip(partials, site.active)]
        # A product is rounded once in any case.
        is_widened = is_half(site.out_avals[0]) and not constant_slopes and name != "mul"
        return [p and functools.partial(_in_float32, p) for p in found] if is_widened else found

    def reverse(site: Site) -> Callable[..., Any]:
        def rule(*xs: Any) -> Any:
            y = site.bind(*xs)

            def pull(partial: Partial, aval: Aval, cotangent: Cotangent) -> Cotangent:
                t, live = unmask(cotangent)
                product, chosen = unmask(partial(t, y, *xs))
                if chosen is None and not constant_slopes:
                    product = keep_live(product, live)
                return unbroadcast(masked(cast(product, aval.dtype), both(live, chosen, y.ndim)), aval)

            return y, lambda ct: [p and pull(p, aval, ct) for p, aval in zip(slopes(site), site.avals)]

        return rule

    def forward(site: Site) -> Callable[..., Any]:
        def rule(xs: Sequence[Any], tangents: Sequence[Any]) -> Any:
            y = site.bind(*xs)
            terms = [cast(unmask(p(t, y, *xs))[0], y.dtype) for p, t in zip(slopes(site), tangents) if p]
            return y, broadcast_like(total(terms), y) if terms else None

        return rule

    register(name, Rule(name, reverse, forward, masks=True), BUILT_IN)


def linear(
    name: str, transpose: Callable[..., Sequence[Cotangent]], *, operands: int | None = None, **options: Any
) -> None:
    """An op that is linear in its first ``operands`` arguments together (all, by default).

    ``transpose(site, cotangent, *rest)`` gives their cotangents; ``rest`` are the other arguments, such as indices.
    ``options`` are ``Rule``'s.
    """

    def reverse(site: Site) -> Callable[..., Any]:
        def rule(*xs: Any) -> Any:
            rest = xs[len(xs) if operands is None else operands :]
            return site.bind(*xs), lambda cotangent: [*transpose(site, cotangent, *rest), *[None] * len(rest)]

        return rule

    def forward(site: Site) -> Callable[..., Any]:
        def rule(xs: Sequence[Any], tangents: Sequence[Any]) -> Any:
            given = [zero_tangent(aval) if t is None else t for t, aval in zip(tangents[:operands], site.avals)]
            return site.bind(*xs), site.bind(*given, *xs[len(given) :])

        return rule

    register(name, Rule(name, reverse, forward, **options), BUILT_IN)


def bilinear(name: str, *transposes: Callable[..., Cotangent], **options: Any) -> None:
    """An op that is linear in each of its first two arguments.

    Each of ``transposes`` is ``(site, cotangent, other, *rest)``, and gives the cotangent of one from the other.
    """

    def reverse(site: Site) -> Callable[..., Any]:
        def rule(x: Any, y: Any, *rest: Any) -> Any:
            def pullback(cotangent: Cotangent) -> list[Cotangent]:
                each = zip(transposes, (y, x), site.active)
                return [f(site, cotangent, other, *rest) if on else None for f, other, on in each] + [None] * len(rest)

            return site.bind(x, y, *rest), pullback

        return rule

    def forward(site: Site) -> Callable[..., Any]:
        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            (x, y, *rest), (dx, dy, *_) = primals, tangents
            terms = [site.bind(a, b, *rest) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
            return site.bind(*primals), total(terms)

        return rule

    register(name, Rule(name, reverse, forward, **options), BUILT_IN)


def zero_rule(name: str, *, identity_on_tangents: bool = False, defined_at: str | None = None) -> Rule:
    """The rule for an op whose derivative is zero, through which activity therefore does not pass.

    Inside a linear rule such an op may not see the tangent, unless it is the identity there, as ``stop_gradient`` is.
    """

    def dependencies(op: Op, context: Any) -> list[int]:
        return [(1 << len(op.inputs)) - 1 if context.linear else 0] * len(op.outputs)

    def reverse(site: Site) -> Callable[..., Any]:
        if site.context.linear and not identity_on_tangents:
            raise contract.not_linear(site)
        return lambda *xs: (site.bind(*xs), lambda ct: [ct if site.context.linear else None] * len(xs))

    def forward(site: Site) -> Callable[..., Any]:
        return lambda xs, _: (site.bind(*xs), [None] * len(site.wanted) if site.op.multiple_results else None)

    return Rule(name, reverse, forward, masks=True, dependencies=dependencies, defined_at=defined_at)


def piecewise_constant(*names: str) -> None:
    for name in names:
        register(name, zero_rule(name), BUILT_IN)


def one_to_one(op: Op, context: Any) -> list[int]:
    """The dependencies of an op whose each output comes from the input in the same position."""
    return [1 << index for index in range(len(op.outputs))]


def total(terms: Sequence[Any]) -> Any:
    return functools.reduce(lax.add, terms)


def both(first: Any, second: Any, ndim: int) -> Any:
    """The intersection of two masks, either of which may be ``None`` or a scalar, with rank ``ndim``."""
    live = first if second is None else second if first is None else lax.bitwise_and(first, second)
    return live if live is None or jnp.ndim(live) == ndim else jnp.reshape(live, (1,) * ndim)


def broadcast_like(value: Any, like: Any) -> Any:
    if jnp.shape(value) == jnp.shape(like):
        return value
    return jnp.broadcast_to(value, like.shape, out_sharding=sharding_of(jax.typeof(like)))


def unbroadcast(cotangent: Cotangent, aval: Aval) -> Cotangent:
    """Sum over the axes along which a scalar, or an array with axes of size 1, was implicitly broadcast."""
    value, live = unmask(cotangent)
    if value.shape == aval.shape:
        return cotangent
    axes = [axis for axis, size in enumerate(value.shape) if not aval.shape or size != aval.shape[axis]]
    value = lax.reshape(lax.reduce_sum(value, axes), aval.shape, out_sharding=sharding_of(aval))
    return masked(value, None if live is None else jnp.any(live, axes, keepdims=bool(aval.shape)))


def _in_float32(partial: Partial, *args: Any) -> Cotangent:
    """In float16 a slope such as that of ``rsqrt`` overflows long before its product with a small cotangent does."""
    return partial(*(lax.convert_element_type(x, jnp.float32) if is_half(jax.typeof(x)) else x for x in args))


def _with_params(partial: Partial, site: Site) -> Partial:
    names = _keyword_names(partial)
    return functools.partial(partial, **{name: site.params[name] for name in names}) if names else partial


@functools.cache
def _keyword_names(function: Partial) -> list[str]:
    return inspect.getfullargspec(function).kwonlyargs


def with_axes_kept(cotangent: Cotangent, axes: Sequence[int]) -> tuple[Any, Any]:
    """The value and the mask of a reduction's cotangent, in the frame of what was reduced."""
    value, live = unmask(cotangent)
    return lax.expand_dims(value, axes), None if live is None else lax.expand_dims(live, axes)
