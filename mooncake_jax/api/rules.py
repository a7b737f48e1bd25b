"""Registering rules. A target is an ``mj.primitive``, a JAX ``Primitive`` or the name of one.

The newest rule is tried first, and takes effect for every transform or cache made afterwards. With ``rules=`` it
goes into that ``RuleSet``, and applies only under ``Config(rules=...)``.
"""

import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .. import _compat
from ..ad.bridge import borrowed_rule
from ..ad.contract import describe
from ..ad.define import zero_rule
from ..ad.registry import BUILT_IN, GLOBAL, OWNER_PARAM, Mode, Rule, register
from ..ad.site import Site
from ..config import Config, RuleSet
from ..ir.caches import RecentCache
from ..ir.stage import stage
from ..rules.builders import derived_from
from . import arguments
from .adapter import Adapter
from .call import body_of
from .primitive import Primitive

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Signature:
    """What a staged rule is built for. Under ``vmap`` it describes one example, as the rule will see it.

    Attributes:
        args: for each positional argument, a pytree of ``jax.ShapeDtypeStruct``.
        params: the static arguments, or the parameters of a JAX primitive.
        active: for each positional argument, whether its derivative is needed.
        config: that of the derivative being built.
    """

    def __init__(
        self, args: tuple[Any, ...], params: Mapping[str, Any], active: tuple[bool, ...], platform: str, config: Config
    ) -> None:
        self.args, self.params, self.active, self.config = args, types.MappingProxyType(dict(params)), active, config
        self._platform, self._asked_platform = platform, False
        self._notes: list[str] = []

    @property
    def platform(self) -> str:
        """``"cpu"``, ``"gpu"`` or ``"tpu"``.

        Under ``jit`` the platform is not yet known. A builder that asks then runs for ``"cpu"`` and for
        ``"default"``, which stands for every other, and compilation keeps the rule that applies.
        """
        self._asked_platform = True
        return self._platform

    def note(self, text: str) -> Any:
        """Leave a remark for ``mj.explain``. ``return sig.note(reason)`` declines, and says why."""
        self._notes.append(text)

    def __repr__(self) -> str:
        return f"Signature({self.args}, {dict(self.params)}, active={self.active}, platform={self._platform!r})"


def rrule(target: Any, *, rules: RuleSet | None = None, fast: bool = False) -> Callable[[F], F]:
    """Register the decorated ``rule(*args, **static) -> (result, pullback)`` for reverse mode.

    ``pullback(cotangent)`` returns a tuple with one cotangent for each positional argument; ``None`` is zero.
    A ``fast`` rule is for speed only: ``Config(fast_rules=False)`` leaves it out, and no other mode is derived from it.
    """
    return _registrar("reverse", False, target, rules, fast)


def frule(target: Any, *, rules: RuleSet | None = None, fast: bool = False) -> Callable[[F], F]:
    """Register the decorated ``rule(primals, tangents, **static) -> (result, tangent)`` for forward mode.

    The tangent of an argument that is not being differentiated is zeros.
    """
    return _registrar("forward", False, target, rules, fast)


def staged_rrule(target: Any, *, rules: RuleSet | None = None, fast: bool = False) -> Callable[[F], F]:
    """Register the decorated ``build(sig)``, which returns a rule as ``rrule`` takes, or ``None`` to decline.

    It runs once for each ``Signature``, outside any trace, so it may compute constants for the rule to close over.
    """
    return _registrar("reverse", True, target, rules, fast)


def staged_frule(target: Any, *, rules: RuleSet | None = None, fast: bool = False) -> Callable[[F], F]:
    """As ``staged_rrule``, for a builder of forward rules."""
    return _registrar("forward", True, target, rules, fast)


def zero_derivative(target: T, *, rules: RuleSet | None = None) -> T:
    """Declare that the derivative of ``target`` is zero. Returns ``target``, so it can be a decorator."""
    into = _checked(target, rules)
    register(target, zero_rule("zero_derivative", defined_at=_place(None, into)), into)
    return target


def from_jax(target: T, *, rules: RuleSet | None = None) -> T:
    """Differentiate ``target`` by JAX's rule; for an ``mj.primitive``, by JAX's derivative of its body.

    Returns ``target``. Under ``Config(strict=True)`` the next rule is tried instead.
    """
    borrowed: Any = borrowed_rule()
    builders = {mode: functools.partial(_borrow, borrowed.builder(mode)) for mode in ("reverse", "forward")}
    into = _checked(target, rules)
    register(target, dataclasses.replace(borrowed, **builders, defined_at=_place(None, into)), into)
    return target


def overlay(target: Any, *, rules: RuleSet | None = None) -> Callable[[F], F]:
    """Register the decorated function as the body of ``target`` that differentiation sees.

    It takes and returns what the target does. Inside it, the target has the rules that it had before.
    """
    into = _checked(target, rules)

    def decorate(body: F) -> F:
        _require_function(body, "overlay")

        def build(site: Site) -> Callable[..., Any] | None:
            if rule in site.context.suspended:
                return None
            program, _ = stage(Adapter(site, rule).replacement(body), *site.avals)
            site.context = site.context.replace(suspended=site.context.suspended | {rule})
            return derived_from(site, program)

        rule: Rule = Rule(arguments.name_of(body), build, build, masks=True, defined_at=_place(body, into))
        register(target, rule, into)
        return body

    return decorate


def _registrar(mode: Mode, staged: bool, target: Any, rules: RuleSet | None, fast: bool) -> Callable[[F], F]:
    into = _checked(target, rules)

    def decorate(function: F) -> F:
        _require_function(function, "rule")
        stages = _Stages(function) if staged else None

        def build(site: Site) -> Callable[..., Any] | None:
            adapter = Adapter(site, rule)
            adapt = adapter.reverse if mode == "reverse" else adapter.forward
            if stages is None:
                return adapt(function, lambda: None)
            signature, built = stages.build(adapter)

            def finished() -> None:  # the rule, as well as its builder, may look at the platform
                site.asked_platform |= signature._asked_platform

            finished()
            site.notes.extend(signature._notes or ([] if built else [f"{rule.name} declined"]))
            return built and adapt(built, finished)

        builders: dict[str, Any] = {mode: build}
        rule = Rule(arguments.name_of(function), **builders, fast=fast, masks=True, defined_at=_place(function, into))
        register(target, rule, into)
        return function

    return decorate


class _Stages:
    """What a staged rule's builder has returned for each signature."""

    def __init__(self, builder: Callable[[Signature], Any]) -> None:
        self._builder, self._built, self._lock = builder, RecentCache(1024), threading.RLock()

    def build(self, adapter: Adapter) -> tuple[Signature, Any]:
        site = adapter.site
        platform = site.context.target.platform or "cpu"
        key = (adapter.key, platform, site.config)
        with self._lock:
            if (found := self._built.get(key)) is None:
                signature = Signature(
                    adapter.arg_specs, adapter.call.statics, adapter.active_args, platform, site.config
                )
                with _compat.outside_any_trace():  # what it computes is kept, so must hold no tracer
                    built = self._builder(signature)
                if built is not None and not callable(built):
                    raise adapter.check.error(f"must return a rule or None, but returned {describe(built)}")
                self._built.put(key, found := (signature, built))
        return found


class _BodySite(Site):
    """JAX's derivative of an ``mj.primitive`` is this engine's, so what it is shown is the body."""

    def bind(self, *args: Any) -> Any:
        return body_of(self.op).run(*args)


def _borrow(builder: Callable[[Site], Any], site: Site) -> Any:
    return builder(_BodySite(**vars(site)) if OWNER_PARAM in site.params else site)


def _checked(target: Any, rules: RuleSet | None) -> RuleSet:
    if not isinstance(target, (Primitive, _compat.Primitive, str)):
        raise TypeError(
            f"A rule's target must be an mj.primitive, a JAX Primitive such as jax.lax.sin_p, or the name of one, "
            f"but got {target!r}. To give a function a rule, decorate it with @mj.primitive."
        )
    if rules is not None and not isinstance(rules, RuleSet):
        raise TypeError(f"rules must be an mj.RuleSet or None, but got {rules!r}.")
    return GLOBAL if rules is None else rules


def _require_function(function: Any, what: str) -> None:
    if not callable(function):
        raise TypeError(f"Expected a function as the {what}, but got {function!r}.")


def _place(function: Any, rules: RuleSet) -> str | None:
    """``file:line`` of a user's function, or else of its registration. A built-in rule has none."""
    if rules is BUILT_IN:
        return None
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is not None:
        return f"{code.co_filename}:{code.co_firstlineno}"
    return _compat.user_line(_compat.current_source()) or "an unknown line"
