"""Tracing a rule into programs, and checking what it returns on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .. import _compat
from .._compat import Aval
from ..errors import RuleError
from ..ir.program import Op, Program, Var, dependents, splice
from ..ir.stage import stage
from ..ir.types import vary_like
from .cotangents import Cotangent, Masked, Pending, dense, masked, unmask
from .derivatives import Adjoint, Log, Pushforward
from .registry import Rule, label
from .site import Site


def trace_adjoint(
    function: Callable[..., Any], avals: Sequence[Aval], forms: Sequence[Cotangent], log: Log = ()
) -> Adjoint:
    """The forward pass is what ``function`` does, and the reverse pass is what its pullback does.

    It returns a list of outputs, and its pullback takes a list of cotangents, which have these ``forms``.
    """
    traced = []

    def forward(*args: Any) -> tuple[list[Any], list[Any]]:
        outputs, pullback = function(*args)
        program, tree = stage(pullback, list(forms), inline=False)
        captured = [const for const in program.consts() if const.is_traced]
        traced.append((program.hoisted(captured), tree))
        return outputs, [const.value for const in captured]

    program, _ = stage(forward, *avals, inline=False)
    ((reverse, tree),) = traced
    outputs, captured = program.outputs[: len(forms)], program.outputs[len(forms) :]
    seeds = [Var(aval) for aval in reverse.in_avals[len(captured) :]]
    ops: list[Op] = []
    cotangents = tree.unflatten(splice(ops, reverse, [*captured, *seeds]))
    return Adjoint.assemble(Program(program.inputs, program.ops, outputs), seeds, ops, cotangents, log)


def trace_reverse_rule(function: Callable[..., Any], rule: Rule, site: Site) -> Adjoint:
    check = Checker(rule, site)

    def checked(*args: Any) -> tuple[list[Any], Callable[..., list[Cotangent]]]:
        result, pullback = check.pair(function(*args), "(result, pullback)")

        def reverse(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
            given = [cotangent if rule.masks else unmask(cotangent)[0] for cotangent in cotangents]
            return check.cotangents(pullback(given if site.op.multiple_results else given[0]))

        return check.outputs(result), reverse

    return trace_adjoint(checked, site.avals, site.cotangents or ())


def trace_forward_rule(function: Callable[..., Any], rule: Rule, site: Site) -> Pushforward:
    check = Checker(rule, site)
    active: list[bool] = []

    def push(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        result, tangent = check.pair(function(primals, tangents), "(result, tangent)")
        outputs, pushed = check.outputs(result), check.tangents(tangent)
        active.extend(tangent is not None for tangent in pushed)
        return outputs, pushed

    tangents = tuple(aval.to_tangent_aval() if flag else None for aval, flag in zip(site.avals, site.active))
    program, _ = stage(push, tuple(site.avals), tangents, inline=False)
    return Pushforward(program, active)


def require_linear(adjoint: Adjoint, site: Site) -> None:
    """An op is linear in its active inputs only if its pullback does not look at them."""
    inputs = (var for var, flag in zip(adjoint.forward.inputs, site.active) if flag)
    if not dependents(adjoint.forward.ops, inputs).isdisjoint(adjoint.residuals):
        raise not_linear(site)


def not_linear(site: Site) -> RuleError:
    outer = [rule for _, rule in site.context.enclosing if rule.defined_at]
    owner = f"The rule {outer[-1].name}, defined at {outer[-1].defined_at}," if outer else "A custom rule"
    return RuleError(
        f"{owner} must be linear in its tangent or cotangent for the other mode to be derived from it, but "
        f"{label(site.op)}{site.where} is applied to it nonlinearly, or branches or indexes on it. "
        "Make the rule linear, or give a rule for each mode with mj.rrule and mj.frule."
    )


class Checker:
    """Checks a rule's results for count, shape and dtype, and drops those that nobody asked for."""

    def __init__(self, rule: Rule, site: Site) -> None:
        self.rule, self.site = rule, site

    def error(self, problem: str) -> RuleError:
        defined = f", defined at {self.rule.defined_at}," if self.rule.defined_at else ""
        return RuleError(f"The rule {self.rule.name}{defined} for {label(self.site.op)}{self.site.where} {problem}.")

    def pair(self, returned: Any, expected: str) -> Sequence[Any]:
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise self.error(f"must return {expected}, but returned {describe(returned)}")
        return returned

    def outputs(self, result: Any) -> list[Any]:
        results = self._each_output(result, "result")
        return [self.array(x, aval, f"result {i}") for i, (x, aval) in enumerate(zip(results, self.site.out_avals))]

    def tangents(self, tangent: Any) -> list[Any]:
        each = zip(self._each_output(tangent, "tangent"), self.site.out_avals, self.site.wanted)
        return [
            self.array(t, aval.to_tangent_aval(), f"tangent {i}") if wanted and t is not None else None
            for i, (t, aval, wanted) in enumerate(each)
        ]

    def cotangents(self, returned: Any) -> list[Cotangent]:
        each = zip(self._sequence(returned, len(self.site.active), "cotangent"), self.site.avals, self.site.active)
        return [
            self._cotangent(cotangent, aval.to_ct_aval(), f"the cotangent of argument {i}") if active else None
            for i, (cotangent, aval, active) in enumerate(each)
        ]

    def _each_output(self, returned: Any, noun: str) -> Sequence[Any]:
        return self._sequence(returned, len(self.site.wanted), noun) if self.site.op.multiple_results else [returned]

    def _sequence(self, returned: Any, count: int, noun: str) -> Sequence[Any]:
        if not isinstance(returned, (tuple, list)) or len(returned) != count:
            raise self.error(f"must return a tuple of {count} {noun}(s), but returned {describe(returned)}")
        return returned

    def _cotangent(self, cotangent: Cotangent, aval: Aval, what: str) -> Cotangent:
        if cotangent is not None and (axes := _extra_axes(cotangent, aval)):
            # Inside `shard_map`, each device has its own share of the cotangent of a value that they all hold.
            whole = dense(cotangent, aval) if isinstance(cotangent, (Pending, Masked)) else cotangent
            cotangent = lax.psum(whole, axes)
        if isinstance(cotangent, Pending):
            return Pending(self._cotangent(cotangent.base, aval, what), cotangent.updates)
        if isinstance(cotangent, Masked):
            return masked(self.array(cotangent.value, aval, what), cotangent.live)
        return None if cotangent is None else self.array(cotangent, aval, what)

    def array(self, value: Any, aval: Aval, what: str) -> Any:
        try:
            got = jax.typeof(value)
        except TypeError:
            raise self.error(f"must give {aval.str_short()} for {what}, but gave {describe(value)}") from None
        if got == aval or not hasattr(aval, "shape"):
            return value
        if got.shape == aval.shape and got.weak_type and got.dtype.kind == aval.dtype.kind:
            value = _compat.convert(value, aval.dtype, aval.weak_type)
        elif (got.shape, got.dtype) != (aval.shape, aval.dtype):
            raise self.error(f"must give {aval.str_short()} for {what}, but gave {got.str_short()}")
        if got.sharding != aval.sharding and aval.sharding.mesh.explicit_axes:
            value = jax.sharding.reshard(value, aval.sharding)
        return vary_like(value, aval)


def _extra_axes(cotangent: Cotangent, aval: Aval) -> tuple[Any, ...]:
    """The mesh axes over which a cotangent varies although its value does not."""
    manual = aval.sharding.mesh.manual_axes
    if not manual:
        return ()
    arrays = [leaf for leaf in jax.tree.leaves(cotangent) if isinstance(leaf, jax.Array)]
    varying = {axis for array in arrays for axis in jax.typeof(array).mat.varying} - aval.mat.varying
    return tuple(axis for axis in manual if axis in varying)


def describe(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return jax.typeof(value).str_short() if isinstance(value, jax.Array) else repr(value)
