"""The two commonest kinds of rule builder: one with nothing to prepare, and one that differentiates a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..ad.activity import dependencies
from ..ad.context import Context
from ..ad.registry import BUILT_IN, Builder, Mode, Rule, built_in, register
from ..ad.site import Site
from ..ir.program import Op, Program
from ..ir.stage import stage

Function = Callable[..., Any]


def _builder(rule: Function) -> Builder:
    return functools.wraps(rule)(lambda site: functools.partial(rule, site))


def direct(mode: Mode, *names: str, **options: Any) -> Callable[[Function], Builder]:
    """As ``built_in``, for a rule that never declines. It takes the site before its own arguments."""
    return lambda rule: built_in(mode, *names, **options)(_builder(rule))


def direct_pair(name: str, reverse: Function, forward: Function, **options: Any) -> None:
    """Register two such rules as one for both modes. The pullback takes masks."""
    register(name, Rule(name, _builder(reverse), _builder(forward), masks=True, **options), BUILT_IN)


def derived_from(site: Site, program: Program, compiled: bool = False) -> Function:
    """The derivative of a ``program`` that stands for the op, as a rule for the mode that is being built."""
    if site.cotangents is None:
        return site.pushforward(program, site.active, site.wanted).as_rule(site.op.multiple_results, compiled)
    return site.adjoint(program, site.active, site.cotangents).as_rule(site.op.multiple_results, compiled)


def by_formula(name: str, function: Function, compiled: bool = False) -> None:
    """Give an op the derivatives of ``function(site, *args)``, which computes the same from simpler ops."""

    def build(site: Site) -> Function:
        return derived_from(site, stage(functools.partial(function, site), *site.avals)[0], compiled)

    register(name, Rule(name, build, build, masks=True), BUILT_IN)


def through(body_of: Callable[[Op], Program]) -> Callable[[Op, Context], Sequence[int]]:
    """A rule's ``dependencies``, for an op that has those of its body."""
    return lambda op, context: dependencies(body_of(op), context)
