"""One derivative from two: that for a CPU and that for any other platform.

Under a trace the platform is unknown, and the same jaxpr may be exported for several. So when a rule asks, the
whole derivative is built for each, and ``lax.platform_dependent`` lets lowering keep the one that suits.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from .. import _compat
from .._compat import Aval
from ..ir.nests import numbered
from ..ir.stage import stage
from ..ir.types import placeholder, zeros
from .context import Context
from .contract import trace_adjoint
from .cotangents import Cotangent, common_form, to_form
from .derivatives import Adjoint, Pushforward, asked_platform

D = TypeVar("D", Adjoint, Pushforward)


def for_each_platform(
    derive: Callable[[Context], D], finish: Callable[[D, Context], D], join: Callable[[D, D], D], context: Context
) -> D:
    """``finish(derive())``. Each is done again for the other platforms only if it asked which it was for."""
    if context.target.platform is not None:
        return finish(derive(context), context)
    cpu, others = (context.replace(target=context.target.on(platform)) for platform in ("cpu", "default"))
    derived = derive(cpu)
    finished = finish(derived, cpu)
    if not asked_platform(finished.log):
        return finished
    return join(finished, finish(derive(others) if asked_platform(derived.log) else derived, others))


def join_adjoints(cpu: Adjoint, default: Adjoint, forms: Sequence[Cotangent]) -> Adjoint:
    """``forms`` are those of the outputs' cotangents, which both were derived for."""
    halves, avals = {"cpu": cpu, "default": default}, cpu.forward.in_avals
    results = [common_form(pair, aval) for *pair, aval in zip(cpu.forms, default.forms, avals)]
    # The halves share the places for what they save, as far as the types allow. An unused one is filled with zeros.
    places = {platform: numbered(_kind(var.aval) for var in half.saved) for platform, half in halves.items()}
    types = {place: var.aval for name, half in halves.items() for place, var in zip(places[name], half.saved)}

    def forward(platform: str, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, residuals = halves[platform].run_forward(*args)
        saved = dict(zip(places[platform], residuals[len(halves[platform].kept) :]))
        return outputs, [_shaped(saved[at], aval) if at in saved else placeholder(aval) for at, aval in types.items()]

    def rule(*args: Any) -> tuple[list[Any], Callable[[Any], list[Cotangent]]]:
        outputs, values = _on_each_platform(lambda platform: forward(platform, args))
        saved = dict(zip(types, values))

        def reverse(platform: str, cotangents: Any) -> list[Cotangent]:
            own = [_shaped(saved[at], var.aval) for at, var in zip(places[platform], halves[platform].saved)]
            residuals = [*(args[index] for index in halves[platform].kept), *own]
            with _compat.transform_scope("transpose"):  # the caller's does not reach inside the branch
                return list(map(to_form, halves[platform].run_reverse(residuals, cotangents), results, avals))

        return outputs, lambda cotangents: _on_each_platform(lambda platform: reverse(platform, cotangents))

    return trace_adjoint(rule, avals, forms, cpu.log)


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
    return Pushforward(program, active, cpu.log)


def _kind(aval: Aval) -> Hashable:
    """What values must have in common to share a place. Where no sharding is in the way, their shapes may differ."""
    is_plain = isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.empty and aval.ndim > 1
    return (aval.size, aval.dtype, aval.weak_type, aval.memory_space) if is_plain else aval


def _shaped(value: Any, aval: Aval) -> Any:
    return value if jax.typeof(value).shape == aval.shape else lax.reshape(value, aval.shape)


def _on_each_platform(function: Callable[[str], Any]) -> Any:
    return lax.platform_dependent(cpu=lambda: function("cpu"), default=lambda: function("default"))
