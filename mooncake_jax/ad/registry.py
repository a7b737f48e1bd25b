"""Where rules are kept, and the order in which they are tried."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import jax

from .. import _compat
from ..config import Config, RuleSet
from ..ir.program import Op
from ..ops.kernel import KERNEL_OPS

Mode = Literal["reverse", "forward"]
Builder = Callable[[Any], Any]  # takes a `Site`
F = TypeVar("F", bound=Callable[..., Any])

# The target of rules that are tried, last, for every op.
ANY_OP = "*"
# The parameter in which a primitive of ours carries the object that rules are registered for.
OWNER_PARAM = "mooncake_owner"


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A way to differentiate one kind of op. A builder takes a ``Site`` and returns a function, or declines.

    ``reverse`` builds ``rule(*args) -> (result, pullback)``, and ``pullback(cotangent)`` gives one cotangent per
    argument. ``forward`` builds ``rule(primals, tangents) -> (result, tangent)``. Zeros are ``None`` throughout.
    """

    name: str
    reverse: Builder | None = None
    forward: Builder | None = None
    fast: bool = False  # for speed only, so left out when `Config.fast_rules` is off
    masks: bool = False  # the pullback takes `Masked` cotangents; otherwise it gets their values
    # (op, context) -> for each output, a bit set of the inputs that it depends on. By default, all of them.
    dependencies: Callable[[Op, Any], Sequence[int]] | None = None
    defined_at: str | None = None  # where a user wrote it

    def builder(self, mode: Mode) -> Builder | None:
        return self.reverse if mode == "reverse" else self.forward


class RuleOwner:
    """Something other than a name that has rules. It keeps them itself, so that they are freed with it."""

    def __init__(self) -> None:
        self.rules: weakref.WeakKeyDictionary[RuleSet, list[Rule]] = weakref.WeakKeyDictionary()
        self.used = False  # whether a trace may hold it


BUILT_IN = RuleSet()
GLOBAL = RuleSet()


class _Generation:
    """Counts registrations, so that nothing built before one is used after it."""

    number = 0
    used = False


def generation() -> int:
    _Generation.used = True
    return _Generation.number


def register(target: Any, rule: Rule, rules: RuleSet = GLOBAL) -> None:
    """Add a rule for a primitive, its name, or a target carried in ``OWNER_PARAM``."""
    if isinstance(target, RuleOwner):
        target.rules[rules] = [rule, *target.rules.get(rules, ())]
        if not target.used:
            return
    else:
        key = target.name if isinstance(target, _compat.Primitive) else target
        rules._rules[key] = [rule, *rules._rules.get(key, ())]
    _Generation.number += 1
    if _Generation.used:
        _Generation.used = False
        jax.clear_caches()  # a jitted function that has already been traced holds the old rule


def built_in(mode: Mode, *names: str, **options: Any) -> Callable[[F], F]:
    """Register the decorated builder as a built-in rule for these ops. ``options`` are ``Rule``'s."""

    def decorate(builder: F) -> F:
        for name in names:
            builders: dict[str, Any] = {mode: builder}
            register(name, Rule(builder.__name__, **builders, **options), BUILT_IN)
        return builder

    return decorate


def _tiers(op: Op, config: Config) -> Iterator[Sequence[Rule]]:
    """The rules for ``op`` from each set that has any, in order of precedence."""
    sets = [rules for rules in (config.rules, GLOBAL, BUILT_IN) if rules is not None]
    if OWNER_PARAM in op.params:
        yield from filter(None, map(op.params[OWNER_PARAM].rules.get, sets))
    yield from filter(None, (rules._rules.get(op.name) for rules in sets))


def label(op: Op) -> str:
    """What to call ``op`` in a message."""
    if op.name in ("custom_jvp_call", "custom_vjp_call"):
        return _compat.open_jaxpr(op.params["call_jaxpr"]).debug_info.func_name
    return op.params[OWNER_PARAM].__name__ if OWNER_PARAM in op.params else op.name


def newest_rule(op: Op, config: Config) -> Rule | None:
    return next((tier[0] for tier in _tiers(op, config)), None)


def has_user_rule(op: Op, config: Config) -> bool:
    return any(op.name in rules._rules for rules in (config.rules, GLOBAL) if rules is not None)


def fallbacks() -> Sequence[Rule]:
    return BUILT_IN._rules.get(ANY_OP, ())


def candidates(op: Op, mode: Mode, config: Config) -> Iterator[Rule]:
    """The rules to try for ``op``: the config's, the global ones, then the built-in ones.

    Within each, the newest first. A rule for the other mode comes after those for this one, but before any older
    rule that covers both modes: it is meant to replace that.
    """
    for tier in (*_tiers(op, config), fallbacks() if op.body is None and op.name not in KERNEL_OPS else ()):
        other_mode: list[Rule] = []
        for rule in tier:
            if rule.builder(mode) is None:
                other_mode += [] if rule.fast else [rule]
                continue
            if rule.reverse and rule.forward:
                yield from other_mode
                other_mode = []
            yield rule
        yield from other_mode
