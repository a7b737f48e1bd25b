"""From a rule as users write it, on pytrees and for one example, to the flat rule that the engine traces."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from .. import _compat
from ..ad import contract
from ..ad.cotangents import Cotangent, add, dense, dense_form, keep_live, masked, unmask, zero_tangent
from ..ad.registry import OWNER_PARAM, Rule
from ..ad.site import Site
from ..ir.lazy import revive
from ..ir.program import Program, Var
from . import rule_checks
from .call import Call, body_of
from .primitive import frozen

Function = Callable[..., Any]


class Adapter:
    """One op, which calls an ``mj.primitive`` or is a JAX primitive, as a user's rule sees it."""

    def __init__(self, site: Site, rule: Rule) -> None:
        self.site, self.rule, self.check = site, rule, contract.Checker(rule, site)
        self.target = site.params.get(OWNER_PARAM)
        self.call: Call = _as_call(site) if self.target is None else site.params["call"]
        self.skipped = len(self.call.closed_over)  # operands that the rule is not given
        self.in_tree: Any = self.call.in_tree
        self.out_tree: Any = self.call.out_tree
        self.avals = self.call.in_avals[self.skipped :]

    @property
    def arg_specs(self) -> tuple[Any, ...]:
        return self.in_tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.avals])

    @property
    def active_args(self) -> tuple[bool, ...]:
        flags = iter(self.site.active[self.skipped :])
        return tuple(any([next(flags) for _ in range(arg.num_leaves)]) for arg in self.in_tree.children())

    @property
    def key(self) -> Hashable:
        types = tuple((aval.shape, aval.dtype) for aval in self.avals)
        return self.in_tree, types, self.call.statics_key, self.active_args

    def with_params(self, function: Function) -> Function:
        """``function`` with the static arguments filled in. It may leave out those that are ``None``."""
        params = self.call.statics
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # a function written in C
            return functools.partial(function, **params)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            if missing := [name for name, value in params.items() if name not in parameters and value is not None]:
                raise self.check.error(f"must take the static argument(s) {', '.join(missing)}, or **params")
            params = {name: value for name, value in params.items() if name in parameters}
        return functools.partial(function, **params)

    def results(self, result: Any) -> list[Any]:
        return rule_checks.result_leaves(self.check, self._as_output(result), self.out_tree, self.call.out_avals)

    def tangents(self, tangent: Any) -> list[Any]:
        return rule_checks.tangent_leaves(self.check, self._as_output(tangent), self.out_tree, self.call.out_avals)

    def _as_output(self, returned: Any) -> Any:
        """A tuple will do for the list of a JAX primitive's results."""
        return list(returned) if self.target is None and isinstance(returned, tuple) else returned

    def reverse(self, rrule: Function, finished: Callable[[], None]) -> Function:
        """The engine's reverse rule. ``finished`` is called once the user's code has run."""
        rrule = self.with_params(rrule)

        def flat(*operands: Any) -> tuple[list[Any], Function]:
            returned = rrule(*self.in_tree.unflatten(operands[self.skipped :]))
            result, pullback = self.check.pair(returned, "(result, pullback)")
            if not callable(pullback):
                raise self.check.error(
                    f"must return (result, pullback), but {contract.describe(pullback)} is no function"
                )

            def pull(cotangents: Sequence[Any]) -> list[Any]:
                pulled = pullback(self.out_tree.unflatten(map(dense, cotangents, self.call.out_avals)))
                finished()
                leaves = rule_checks.cotangent_leaves(self.check, pulled, self.in_tree, self.avals)
                return [*[None] * self.skipped, *leaves]

            return self.results(result), pull

        rule = flat if self._is_self_contained else self._reverse_in_scope(flat)
        for batching in self.call.batchings:
            rule = batching.reverse_rule(rule)
        return self._for_engine(rule)

    def forward(self, frule: Function, finished: Callable[[], None]) -> Function:
        """The engine's forward rule. ``finished`` is called once the user's code has run."""
        frule = self.with_params(frule)

        def flat(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            given = [zero_tangent(aval) if t is None else t for t, aval in zip(tangents[self.skipped :], self.avals)]
            returned = frule(self.in_tree.unflatten(primals[self.skipped :]), self.in_tree.unflatten(given))
            finished()
            result, tangent = self.check.pair(returned, "(result, tangent)")
            return self.results(result), self.tangents(tangent)

        rule = flat if self._is_self_contained else self._forward_in_scope(flat)
        for batching in self.call.batchings:
            rule = batching.forward_rule(rule)
        in_closure = self._active_closure()
        body = self.site.pushforward(body_of(self.site.op), in_closure, self.site.wanted) if in_closure else None

        def whole(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            outputs, pushed = rule(primals, tangents)
            if body is not None:
                _, more = body.run(primals, [t if flag else None for t, flag in zip(tangents, in_closure)])
                pushed = list(map(add, pushed, more))
            return self._bare(outputs), self._bare(pushed)

        return whole

    def replacement(self, body: Function) -> Function:
        """A flat function for the whole op, from one that stands for the target."""
        body = self.with_params(body)

        def flat(*operands: Any) -> list[Any]:
            return self.results(body(*self.in_tree.unflatten(operands[self.skipped :])))

        def in_scope(*operands: Any) -> list[Any]:
            with self._closure_usable():
                jaxpr, consts = _compat.trace_to_jaxpr(flat, [jax.typeof(operand) for operand in operands])
            return _compat.eval_jaxpr(jaxpr, [self._current(const, operands) for const in consts], *operands)

        return functools.reduce(lambda inner, batching: batching.function(inner), self.call.batchings, in_scope)

    def _for_engine(self, rule: Function) -> Function:
        site, in_closure = self.site, self._active_closure()
        body = site.adjoint(body_of(site.op), in_closure, site.cotangents or ()).as_rule() if in_closure else None

        def whole(*operands: Any) -> tuple[Any, Function]:
            outputs, pullback = rule(*operands)
            through_body = body(*operands)[1] if body else None

            def pull(given: Any) -> list[Cotangent]:
                cotangents = given if site.op.multiple_results else [given]
                pulled = self._masked(pullback([unmask(cotangent)[0] for cotangent in cotangents]), cotangents)
                return list(map(add, pulled, through_body(cotangents))) if through_body else pulled

            return self._bare(outputs), pull

        return whole

    def _masked(self, pulled: list[Any], cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        """An element discarded from an elementwise op's result is discarded from its arguments too."""
        if self.target is None or not self.target.elementwise or self.call.batchings or len(cotangents) != 1:
            return pulled
        value, live = unmask(cotangents[0])
        return [masked(keep_live(c, live), live) if c is not None and c.shape == value.shape else c for c in pulled]

    def _bare(self, values: Sequence[Any]) -> Any:
        return values if self.site.op.multiple_results else values[0]

    # ---- closures

    @property
    def _is_self_contained(self) -> bool:
        return self.target is None or self.rule.defined_at is None

    def _active_closure(self) -> list[bool]:
        """The active values that the function closes over, if any. Their derivative comes from its body."""
        flags = [active and index < self.skipped for index, active in enumerate(self.site.active)]
        if any(flags) and self.site.op.has_effects:
            raise self.check.error(
                "gives no derivative for a value that the function closes over, and the function has effects, so "
                "its body cannot be run again for one. Pass the value as an argument"
            )
        return flags if any(flags) else []

    def _closure_usable(self) -> Any:
        return _compat.as_constants([reference() for reference in self.call.closed_over])

    def _current(self, const: Any, operands: Sequence[Any]) -> Any:
        """A rule runs late, so what it closes over may be tracers of a finished trace: find what they stand for."""
        for reference, operand in zip(self.call.closed_over, operands):
            if reference() is const:
                return operand
        if (value := revive(const)) is None:
            raise self.check.error("closes over a value that comes from an effect. Pass that value as an argument")
        return value

    def _in_scope(self, program: Program, operands: Sequence[Any]) -> Function:
        traced = [const for const in program.consts() if const.is_traced]
        return functools.partial(program.hoisted(traced).run, *(self._current(c.value, operands) for c in traced))

    def _example_site(self) -> Site:
        op = self.site.op.rewired([*map(Var, self.call.in_avals)], [*map(Var, self.call.out_avals)])
        return dataclasses.replace(self.site, op=op)

    def _reverse_in_scope(self, flat: Function) -> Function:
        def rule(*operands: Any) -> tuple[list[Any], Function]:
            site = self._example_site()
            site.cotangents = [dense_form(aval) if flag else None for aval, flag in zip(site.out_avals, site.wanted)]
            with self._closure_usable():
                adjoint = contract.trace_reverse_rule(flat, self.rule, site)
            outputs, residuals = adjoint.run_forward(*operands, run=self._in_scope(adjoint.forward, operands))
            reverse = self._in_scope(adjoint.reverse, operands)
            return outputs, lambda given: adjoint.run_reverse(residuals, given, reverse)

        return rule

    def _forward_in_scope(self, flat: Function) -> Function:
        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            with self._closure_usable():
                pushforward = contract.trace_forward_rule(flat, self.rule, self._example_site())
            run = self._in_scope(pushforward.program, primals)
            return pushforward.split(run(*primals, *jax.tree.leaves(list(tangents))))

        return rule


def _as_call(site: Site) -> Call:
    """A JAX primitive takes its operands one by one, and gives a list if it has multiple results."""
    params: Mapping[str, Any] = site.params
    in_tree = jax.tree.structure((0,) * len(site.avals))
    out_tree = jax.tree.structure([0] * len(site.out_avals) if site.op.multiple_results else 0)
    return Call(site.op.name, in_tree, out_tree, tuple(site.avals), tuple(site.out_avals), params, frozen(params))
