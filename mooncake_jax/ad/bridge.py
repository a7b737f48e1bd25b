"""Borrowing JAX's rule for a primitive that has none of ours: those of Equinox, Lineax, Pallas and the like.

This is the one module that uses JAX's differentiation, and it uses it on one op at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..errors import MooncakeError
from . import contract
from .registry import ANY_OP, BUILT_IN, Rule, register
from .site import Site

BORROWED = "jax"

# How JAX says that it has no rule. Callbacks raise ValueError, and transposing what is not linear fails an assertion.
_REFUSALS = (NotImplementedError, ValueError, TypeError, AssertionError)
# What JAX's forward mode leaves of a reverse-only rule. These can be transposed, but never run.
_TRANSPOSE_ONLY = ("custom_lin", "call_hi_primitive_linearized")


def borrowed_rule() -> Rule:
    """JAX's rule for an op, in both modes. It declines under ``Config(strict=True)``, or if JAX has none."""
    return Rule(BORROWED, _reverse, _forward, masks=True)


def _reverse(site: Site) -> Callable[..., Any] | None:
    # On a tangent, a primitive may have a transpose and no derivative, or a derivative that hides its linearity.
    for make in (_transposed, _pulled_back) if site.context.linear else (_pulled_back,):
        adjoint = _attempt(contract.trace_reverse_rule, make(site), site)
        if adjoint is not None:
            return adjoint.as_rule(site.op.multiple_results)
    return None


def _forward(site: Site) -> Callable[..., Any] | None:
    pushforward = _attempt(contract.trace_forward_rule, _pushed_forward(site), site)
    if pushforward is None or any(op.name in _TRANSPOSE_ONLY for op in pushforward.program.ops):
        return None
    return pushforward.as_rule(site.op.multiple_results)


def _attempt(trace: Callable[..., Any], function: Callable[..., Any], site: Site) -> Any:
    """The traced rule, or ``None`` with a note of why it cannot be had."""
    if site.config.strict:
        reason = "Config(strict=True) does not allow one to be borrowed from JAX"
    else:
        try:
            return trace(function, Rule(BORROWED), site)
        except MooncakeError:
            raise
        except _REFUSALS as error:
            said = " ".join(str(error).split("\n\n")[0].split()).rstrip(".") or type(error).__name__
            reason = f'JAX has none to borrow, and says: "{said}"'
    if reason not in site.notes:
        site.note(reason)
    return None


def _pulled_back(site: Site) -> Callable[..., Any]:
    def rule(*args: Any) -> Any:
        _, pull, outputs = jax.vjp(_of_active(site, args), *_chosen(args, site.active), has_aux=True)
        return _as_result(site, outputs), _as_pullback(site, pull)

    return rule


def _transposed(site: Site) -> Callable[..., Any]:
    def rule(*args: Any) -> Any:
        function = _of_active(site, args)
        pull = jax.linear_transpose(lambda *active: function(*active)[0], *_chosen(args, site.active))
        return site.bind(*args), _as_pullback(site, pull)

    return rule


def _pushed_forward(site: Site) -> Callable[..., Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = _chosen(primals, site.active), _chosen(tangents, site.active)
        _, pushed, outputs = jax.jvp(_of_active(site, primals), *given, has_aux=True)
        return _as_result(site, outputs), _as_result(site, _in_place(pushed, site.wanted))

    return rule


def _of_active(site: Site, args: Sequence[Any]) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The op as a function of its active arguments, giving the wanted outputs and then all of them."""

    def function(*active: Any) -> tuple[list[Any], list[Any]]:
        each = zip(_in_place(active, site.active), args, site.active)
        result = site.bind(*(new if flag else old for new, old, flag in each))
        outputs = list(result) if site.op.multiple_results else [result]
        return _chosen(outputs, site.wanted), outputs

    return function


def _as_pullback(site: Site, pull: Callable[[list[Any]], Sequence[Any]]) -> Callable[[Any], list[Any]]:
    def pullback(given: Any) -> list[Any]:
        return _in_place(pull(_chosen(given if site.op.multiple_results else [given], site.wanted)), site.active)

    return pullback


def _as_result(site: Site, outputs: Sequence[Any]) -> Any:
    return outputs if site.op.multiple_results else outputs[0]


def _chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags) if flag]


def _in_place(chosen: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The inverse of ``_chosen``, with ``None`` for the rest."""
    values = iter(chosen)
    return [next(values) if flag else None for flag in flags]


# A rule for each mode, so that where JAX has only one of them the engine derives the other.
register(ANY_OP, Rule(BORROWED, reverse=_reverse, masks=True), BUILT_IN)
register(ANY_OP, Rule(BORROWED, forward=_forward), BUILT_IN)
