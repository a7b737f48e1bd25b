"""One derivative from two: that for a CPU and that for any other platform.

Under a trace the platform is unknown, and the same jaxpr may be exported for several. So when a rule asks, the
whole derivative is built for each, and ``lax.platform_dependent`` lets lowering keep the one that suits.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from .._compat import Aval
from ..program.stage import stage
from .contract import trace_adjoint
from .cotangents import Cotangent, common_form, placeholder, to_form, zeros
from .derivatives import Adjoint, Pushforward


def join_adjoints(cpu: Adjoint, default: Adjoint, forms: Sequence[Cotangent]) -> Adjoint:
    """``forms`` are those of the outputs' cotangents, which both were derived for."""
    halves, avals = {"cpu": cpu, "default": default}, cpu.forward.in_avals
    results = [common_form(pair, aval) for *pair, aval in zip(cpu.forms, default.forms, avals)]
    # The halves share the places for what they save, as far as the types allow.
    places = {platform: _places([var.aval for var in half.saved]) for platform, half in halves.items()}
    every_place = list(dict.fromkeys(places["cpu"] + places["default"]))

    def forward(platform: str, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, residuals = halves[platform].run_forward(*args)
        saved = dict(zip(places[platform], residuals[len(halves[platform].kept) :]))
        return outputs, [saved[place] if place in saved else placeholder(place[0]) for place in every_place]

    def rule(*args: Any) -> tuple[list[Any], Callable[[Any], list[Cotangent]]]:
        outputs, values = _on_each_platform(lambda platform: forward(platform, args))
        saved = dict(zip(every_place, values))

        def reverse(platform: str, cotangents: Any) -> list[Cotangent]:
            residuals = [*(args[index] for index in halves[platform].kept), *map(saved.get, places[platform])]
            return list(map(to_form, halves[platform].run_reverse(residuals, cotangents), results, avals))

        return outputs, lambda cotangents: _on_each_platform(lambda platform: reverse(platform, cotangents))

    return trace_adjoint(rule, avals, forms, cpu.steps)


def join_pushforwards(cpu: Pushforward, default: Pushforward) -> Pushforward:
    halves = {"cpu": cpu, "default": default}
    active = [any(flags) for flags in zip(cpu.active, default.active)]

    def push(platform: str, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, pushed = halves[platform].split(halves[platform].program.run(*args))
        each = zip(pushed, cpu.program.out_avals, active)
        return outputs, [zeros(aval.to_tangent_aval()) if flag and t is None else t for t, aval, flag in each]

    program, _ = stage(
        lambda *args: _on_each_platform(lambda platform: push(platform, args)), *cpu.program.in_avals, inline=False
    )
    return Pushforward(program, active, cpu.steps)


def _places(avals: Sequence[Aval]) -> list[tuple[Aval, int]]:
    """Each type, with the count of its occurrences so far."""
    counts: collections.Counter[Aval] = collections.Counter()
    places = []
    for aval in avals:
        places.append((aval, counts[aval]))
        counts[aval] += 1
    return places


def _on_each_platform(function: Callable[[str], Any]) -> Any:
    return lax.platform_dependent(cpu=lambda: function("cpu"), default=lambda: function("default"))
