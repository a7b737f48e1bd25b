"""Rules made from other rules: one mode from the other, and one rule from two platforms'."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from ..program.ir import Program
from .cotangents import Cotangent, common_form, dense, is_differentiable, to_form, zeros
from .derivatives import Adjoint, Pushforward
from .site import Site


def transpose(site: Site, program: Program, count: int, forms: Sequence[Cotangent]) -> Callable[..., Any]:
    """For a program that is linear in all but its first ``count`` inputs, a reverse rule that takes only those."""
    linear = program.in_avals[count:]
    adjoint = site.adjoint(program, [False] * count + [is_differentiable(aval) for aval in linear], forms, linear=True)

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


def join_adjoints(cpu: Adjoint, default: Adjoint, site: Site) -> Callable[..., Any]:
    """One reverse rule, of which lowering keeps the half that suits its platform."""
    halves = {"cpu": cpu, "default": default}
    forms = [common_form(pair, aval) for *pair, aval in zip(cpu.forms, default.forms, site.avals)]

    def forward(platform: str, args: Sequence[Any]) -> tuple[list[Any], dict[str, list[Any]]]:
        outputs, residuals = halves[platform].run_forward(*args)
        unused = {name: [zeros(var.aval) for var in half.saved] for name, half in halves.items() if name != platform}
        return outputs, {**unused, platform: residuals[len(halves[platform].kept) :]}

    def rule(*args: Any) -> tuple[Any, Callable[[Any], list[Cotangent]]]:
        outputs, saved = _on_each_platform(lambda platform: forward(platform, args))

        def reverse(platform: str, cotangents: Any) -> list[Cotangent]:
            half = halves[platform]
            pulled = half.run_reverse([*(args[index] for index in half.kept), *saved[platform]], cotangents)
            return list(map(to_form, pulled, forms, site.avals))

        result = outputs if site.op.multiple_results else outputs[0]
        return result, lambda cotangents: _on_each_platform(lambda platform: reverse(platform, cotangents))

    return rule


def join_pushforwards(cpu: Pushforward, default: Pushforward, site: Site) -> Callable[..., Any]:
    """One forward rule, of which lowering keeps the half that suits its platform."""
    halves = {"cpu": cpu, "default": default}

    def push(platform: str, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        outputs, pushed = halves[platform].run(primals, tangents)
        each = zip(pushed, site.out_avals, cpu.active, default.active)
        pushed = [zeros(aval.to_tangent_aval()) if t is None and any(flags) else t for t, aval, *flags in each]
        return (outputs, pushed) if site.op.multiple_results else (outputs[0], pushed[0])

    return lambda primals, tangents: _on_each_platform(lambda platform: push(platform, primals, tangents))


def _on_each_platform(function: Callable[[str], Any]) -> Any:
    return lax.platform_dependent(cpu=lambda: function("cpu"), default=lambda: function("default"))
