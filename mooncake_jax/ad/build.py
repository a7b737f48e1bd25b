"""Building the derivative of one op: the first rule that accepts its signature, traced once."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from .. import _compat
from ..errors import MissingRuleError
from ..ir.caches import RecentCache
from ..ir.fingerprint import Key
from ..ir.program import Op
from ..ir.read import CALLS
from ..ir.stage import any_promotion
from ..ir.types import is_differentiable
from ..ops.kernel import definition
from . import contract, conversions, registry
from .context import Context
from .cotangents import Cotangent, dense_form
from .derivatives import Adjoint, Choice, Pushforward
from .registry import Mode, Rule
from .site import Site

# Outside jit every call builds its derivative anew, so built-in rules are remembered between derivatives.
# Few are kept for ops that hold jaxprs, because each keeps compiled code alive.
_recent_ops = RecentCache(4096)
_recent_calls = RecentCache(48)

BY_BODY = Rule("body", masks=True)  # for a fused op or a kernel op whose rules all decline


@dataclasses.dataclass(frozen=True)
class Built:
    derivative: Any  # an Adjoint or a Pushforward
    choice: Choice
    rule: Rule


def build_adjoint(op: Op, active: Sequence[bool], forms: Sequence[Cotangent], context: Context) -> Built:
    return _cached("reverse", Site(op, tuple(active), tuple(form is not None for form in forms), forms, context))


def build_pushforward(op: Op, active: Sequence[bool], wanted: Sequence[bool], context: Context) -> Built:
    return _cached("forward", Site(op, tuple(active), tuple(wanted), None, context))


def _cached(mode: Mode, site: Site) -> Built:
    key = _signature_key(mode, site)
    if key is None:
        return _build(mode, site)
    # What was built for a CPU without asking for the platform serves every platform, so its key names none.
    target = site.context.target
    keys = (key, (key, target.platform))
    built = site.context.built.get(keys[0]) or site.context.built.get(keys[1])
    if built is not None:
        return built
    recent = _recent_calls if site.op.has_jaxprs else _recent_ops
    built = recent.get(keys[0]) or recent.get(keys[1])
    is_new, built = built is None, built or _build(mode, site)
    key = keys[built.choice.asked_platform or not target.is_cpu]
    if is_new and _outlives_this_trace(built, site.op):
        recent.put(key, built)
    site.context.built[key] = built
    return built


def _signature_key(mode: Mode, site: Site) -> Hashable | None:
    leaves, tree = jax.tree.flatten(site.cotangents)
    request = (mode, site.active, site.wanted, tree, tuple(leaves))
    try:
        return Key(site.op.signature, request, site.context.key, _compat.trace_context())
    except TypeError:  # another library's primitive may have unhashable parameters
        return None


def _outlives_this_trace(built: Built, op: Op) -> bool:
    """A user's rule may read globals that change, and any Python callable may close over a tracer."""
    is_transient = lambda value: isinstance(value, _compat.WrappedFun) or getattr(value, "transient", None) is True
    if built.rule.defined_at or any(map(is_transient, op.params.values())):
        return False
    if built.choice.ran_user_code and op.name not in CALLS:  # a jitted function is traced once, as in JAX
        return False
    derivative = built.derivative
    programs = [derivative.forward, derivative.reverse] if isinstance(derivative, Adjoint) else [derivative.program]
    return not any(const.is_traced for program in programs for const in program.consts())


def _build(mode: Mode, site: Site) -> Built:
    with _compat.at_source(site.op.source), site.op.eqn.ctx.manager, any_promotion():
        built = _first_accepting(mode, site)
        if site.context.eager and built.rule.fast:  # its many small steps only pay once XLA has fused them
            compiled = built.derivative.as_rule(site.op.multiple_results, compiled=True)
            return dataclasses.replace(built, derivative=_trace(mode, compiled, BY_BODY, site))
        return built


def _first_accepting(mode: Mode, site: Site) -> Built:
    op, outer = site.op, site.context
    if outer.linear and any(flag and not is_differentiable(aval) for flag, aval in zip(site.active, site.avals)):
        raise contract.not_linear(site)
    for rule in registry.candidates(op, mode, site.config):
        if rule.fast and not outer.fast:
            continue
        site.context = outer.replace(enclosing=(*outer.enclosing, (op, rule)))
        builder = rule.builder(mode)
        function = builder(site) if builder else _from_other_mode(mode, rule, site, outer)
        if function is not None:
            derivative = _trace(mode, function, rule if builder else dataclasses.replace(rule, masks=True), site)
            # A rule that sweeps the op's own programs has had their ops checked one by one.
            if outer.linear and mode == "reverse" and not (builder and site.swept):
                contract.require_linear(derivative, site)
            site.context = outer
            site.ran_user_code |= rule.defined_at is not None
            return Built(derivative, site.choice(rule), rule)
    if (body := definition(op)) is None:
        raise _missing_rule(site)
    site.context = outer.replace(enclosing=(*outer.enclosing, (op, BY_BODY)))
    if mode == "reverse":
        derivative = site.adjoint(body, site.active, site.cotangents or ())
    else:
        derivative = site.pushforward(body, site.active, site.wanted)
    site.context = outer
    return Built(derivative, site.choice(BY_BODY), BY_BODY)


def _trace(mode: Mode, function: Callable[..., Any], rule: Rule, site: Site) -> Any:
    trace = contract.trace_reverse_rule if mode == "reverse" else contract.trace_forward_rule
    return trace(function, rule, site)


def _from_other_mode(mode: Mode, rule: Rule, site: Site, outer: Context) -> Callable[..., Any] | None:
    if outer.linear and any(rule is enclosing for _, enclosing in outer.enclosing):
        return None  # the rule applies its own op to the tangent, so transposing it this way would never end
    other: Mode = "forward" if mode == "reverse" else "reverse"
    forms = [dense_form(aval) if wanted else None for aval, wanted in zip(site.out_avals, site.wanted)]
    mirror = dataclasses.replace(site, cotangents=forms if other == "reverse" else None)
    function = rule.builder(other)(mirror)  # type: ignore[misc]
    site.asked_platform |= mirror.asked_platform
    site.ran_user_code |= mirror.ran_user_code
    if function is None:
        return None
    derivative: Adjoint | Pushforward = _trace(other, function, rule, mirror)
    try:
        if isinstance(derivative, Pushforward):
            return conversions.reverse_from_forward(derivative, site)
        densified = conversions.with_dense_cotangents(derivative.as_rule(site.op.multiple_results), mirror)
        return conversions.forward_from_reverse(_trace(other, densified, rule, mirror), site)
    except MissingRuleError as error:
        raise MissingRuleError(
            f"{registry.label(site.op)}{site.where} has a rule for {other} mode only, and {mode} mode cannot be "
            f"derived from it. A rule made of callbacks needs both mj.rrule and mj.frule. The cause: {error}"
        ) from None


def _missing_rule(site: Site) -> MissingRuleError:
    types = ", ".join(aval.str_short() for aval in site.avals)
    reasons = "".join(f" {note[0].upper()}{note[1:].rstrip('.')}." for note in site.notes)
    return MissingRuleError(
        f"There is no rule to differentiate {site.op.name}({types}){site.where}.{reasons} "
        f"Give it one with @mj.rrule({site.op.name!r}), or wrap the call in an @mj.primitive that has a rule. "
        "If its derivative does not matter, apply jax.lax.stop_gradient to its arguments."
    )
