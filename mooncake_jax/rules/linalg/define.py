"""Both modes of a linear algebra op from its tangent map, told which of the results the function uses.

A factorisation is often differentiable only in part: a repeated eigenvalue has no eigenvector derivative, but its
neighbours do. Masked cotangents say which part was used, so that the rest cannot spoil the gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ...ad.conversions import transpose
from ...ad.cotangents import Cotangent, dense_form, settle, unmask, zero_tangent
from ...ad.masks import restrict, used_matrices
from ...ad.registry import BUILT_IN, Rule, register
from ...ad.site import Site
from ...ir.stage import stage


@dataclasses.dataclass(frozen=True)
class Point:
    """Where a tangent map is taken."""

    site: Site
    args: Sequence[Any]
    factors: Sequence[Any]  # the op's results, unless the rule evaluates it in its own way
    live: Sequence[Any]  # for each result, a mask of the elements used, or None if that is not known

    def used(self, index: int, across: int | None = None) -> Any:
        """Which elements of a result are used or, given an axis, which have any used across it. ``None`` is all."""
        live = self.live[index]
        return live if live is None or across is None else live.any(across)


def tangent_map(
    *names: str,
    evaluate: Callable[..., tuple[Sequence[Any], Sequence[Any]]] | None = None,
    obstacle: Callable[[Site], str | None] = lambda site: None,
    **options: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register ``function(point, *tangents)``, which gives a list of the results' tangents; ``None`` is zero.

    The first argument of the op is a stack of matrices. ``evaluate(site, *args)`` gives the results and the factors,
    where the derivative needs more than the op computes. ``obstacle`` says why there is no derivative, if so.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def builder(make: Callable[..., Any]) -> Callable[[Site], Any]:
            def build(site: Site) -> Any:
                reason = obstacle(site)
                return site.note(reason) if reason else make(site, function, evaluate or _evaluate)

            return build

        for name in names:
            register(name, Rule(name, builder(_reverse), builder(_forward), masks=True, **options), BUILT_IN)
        return function

    return decorate


def _evaluate(site: Site, *args: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    results = site.op.run(*args)
    return results, results


def _is_empty(site: Site) -> bool:
    return all(0 in aval.shape for aval, active in zip(site.avals, site.active) if active)


def _push(function: Callable[..., Any], point: Point, tangents: Sequence[Any]) -> list[Any]:
    site = point.site
    if _is_empty(site):
        return [None] * len(site.wanted)
    pushed = function(point, *(zero_tangent(aval) if t is None else t for t, aval in zip(tangents, site.avals)))
    return [*pushed, *[None] * (len(site.wanted) - len(pushed))]


def in_one_call(site: Site, function: Callable[..., Any]) -> Callable[..., Any]:
    """Outside ``jit``, dispatching each small step would cost more than the arithmetic."""
    return jax.jit(function) if site.context.eager else function


def _forward(site: Site, function: Callable[..., Any], evaluate: Callable[..., Any]) -> Callable[..., Any]:
    def push(args: Sequence[Any], factors: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        pushed = _push(function, Point(site, args, factors, [None] * len(site.wanted)), tangents)
        return [tangent if wanted else None for tangent, wanted in zip(pushed, site.wanted)]

    def rule(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        results, factors = evaluate(site, *args)
        pushed = in_one_call(site, push)(args, factors, tangents)
        return (results, pushed) if site.op.multiple_results else (results[0], pushed[0])

    return rule


def _reverse(site: Site, function: Callable[..., Any], evaluate: Callable[..., Any]) -> Callable[..., Any]:
    def push(known: Any, tangents: Sequence[Any]) -> list[Any]:
        each = zip(_push(function, Point(site, *known), tangents), site.out_avals, site.wanted)
        return [zero_tangent(aval) if t is None else t for t, aval, wanted in each if wanted]

    def pull(args: Sequence[Any], factors: Sequence[Any], cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        values, live = zip(*map(unmask, cotangents))
        known = (args, factors, live)
        tangents = [aval.to_tangent_aval() if active else None for aval, active in zip(site.avals, site.active)]
        program, _ = stage(push, jax.tree.map(jax.typeof, known), tangents)
        forms = [dense_form(aval) for aval, wanted in zip(site.out_avals, site.wanted) if wanted]
        # On a copy of the site: this sweep is not over a program that the op holds.
        leaves, scratch = jax.tree.leaves(known), dataclasses.replace(site, inner=[])
        pulled = iter(transpose(scratch, program, len(leaves), forms)(*leaves)[1](jax.tree.leaves(values)))
        stack = site.avals[0].shape[:-2]
        used = used_matrices([cotangent for cotangent in cotangents if cotangent is not None], len(stack))
        each = zip(site.avals, site.active)
        return [restrict(settle(next(pulled), aval), used) if active else None for aval, active in each]

    def rule(*args: Any) -> Any:
        results, factors = evaluate(site, *args)

        def pullback(given: Any) -> list[Cotangent]:
            return in_one_call(site, pull)(args, factors, given if site.op.multiple_results else [given])

        return results if site.op.multiple_results else results[0], pullback

    return rule


def same_derivative_as(name: str, equivalent: Callable[..., Any]) -> None:
    """An op whose derivative is that of ``equivalent(*args, **params)``, a formula for it in plain JAX."""

    def push(point: Point, *tangents: Any) -> list[Any]:
        site = dataclasses.replace(point.site, inner=[])
        program, _ = stage(functools.partial(equivalent, **site.params), *site.avals)
        given = [tangent if active else None for tangent, active in zip(tangents, site.active)]
        return site.pushforward(program, site.active, site.wanted).run(point.args, given)[1]

    tangent_map(name)(push)
