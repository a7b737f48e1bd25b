"""One mode of a rule from the other, by transposition."""

from collections.abc import Callable, Sequence
from typing import Any

from ..ir.program import Program
from ..ir.stage import x64_for
from ..ir.types import is_differentiable, zeros
from .cotangents import Cotangent, dense
from .derivatives import Adjoint, Pushforward
from .site import Site


def transpose(site: Site, program: Program, count: int, forms: Sequence[Cotangent]) -> Callable[..., Any]:
    """For a program that is linear in all but its first ``count`` inputs, a reverse rule that takes only those."""
    linear = program.in_avals[count:]
    active = [False] * count + [is_differentiable(aval) for aval in linear]
    with x64_for(program):  # a rule may have such a block where its function has none
        adjoint = site.adjoint(program, active, forms, linear=True)

    def rule(*args: Any) -> tuple[list[Any], Callable[[Any], list[Cotangent]]]:
        # The transpose of a linear map is the same everywhere, and what depends on these zeros is pruned.
        outputs, residuals = adjoint.run_forward(*args, *map(zeros, linear))
        return outputs, lambda cotangents: adjoint.run_reverse(residuals, cotangents)[count:]

    return rule


def reverse_from_forward(pushforward: Pushforward, site: Site) -> Callable[..., Any]:
    """The pullback is the transpose of the tangent program."""
    count = len(pushforward.active)
    forms = [form for form, flag in zip(site.cotangents or (), pushforward.active) if flag]
    transposed = transpose(site, pushforward.program, len(site.active), [*[None] * count, *forms])

    def rule(*args: Any) -> tuple[Any, Callable[[Any], list[Cotangent]]]:
        outputs, pull = transposed(*args)

        def pullback(given: Any) -> list[Cotangent]:
            each = given if site.op.multiple_results else [given]
            pulled = iter(pull([cotangent for cotangent, flag in zip(each, pushforward.active) if flag]))
            return [next(pulled) if flag else None for flag in site.active]

        return outputs[:count] if site.op.multiple_results else outputs[0], pullback

    return rule


def forward_from_reverse(adjoint: Adjoint, site: Site) -> Callable[..., Any]:
    """The pushforward is the transpose of the pullback, which must take and give plain arrays."""
    has_cotangent = [form is not None for form in adjoint.forms]
    transposed = transpose(site, adjoint.reverse, len(adjoint.residuals), adjoint.reverse.out_avals)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        outputs, residuals = adjoint.run_forward(*primals)
        _, pull = transposed(*residuals)
        pulled = iter(pull([tangent for tangent, flag in zip(tangents, has_cotangent) if flag]))
        found = [next(pulled) if wanted else None for wanted in site.wanted]
        pushed = [None if tangent is None else dense(tangent, aval) for tangent, aval in zip(found, site.out_avals)]
        return (outputs, pushed) if site.op.multiple_results else (outputs[0], pushed[0])

    return rule


def with_dense_cotangents(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    """A reverse rule whose pullback gives only arrays and ``None``."""

    def rule(*args: Any) -> tuple[Any, Callable[[Any], list[Cotangent]]]:
        result, pullback = function(*args)
        return result, lambda given: [c if c is None else dense(c, a) for c, a in zip(pullback(given), site.avals)]

    return rule
