"""Recording a call that has a custom rule, and tracing the rule when JAX would run it: at the call.

Only then do its closure and its context stand as the user meant: a loop's variable, a mapped value, a named axis.
A rule that cannot be traced then is left for later, so that its fault is reported only if a derivative needs it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat
from .._compat import Aval, Jaxpr
from . import mapped_rules

# How JAX says that Python asked a tracer for its value.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)

Tracing = Callable[[Callable[..., Sequence[Any]], Sequence[Aval]], tuple[Jaxpr, Sequence[Any]]]


@dataclasses.dataclass(eq=False)
class _Rule:
    """The rule of a ``custom_jvp``, or the forward rule of a ``custom_vjp``, traced once for each pattern of zeros."""

    function: Any
    is_jvp: bool
    avals: Sequence[Aval]
    sees_zeros: bool
    traced: dict[tuple[bool, ...], Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *flags: bool) -> Any:
        """As JAX's thunks, which take for each argument whether it has no tangent, or whether it is perturbed."""
        result, fill_stores = self.trace([flag != self.is_jvp for flag in flags])
        fill_stores()
        return result

    def trace(self, perturbed: Sequence[bool], values: Any = None, tracing: Tracing = _compat.trace_to_jaxpr) -> Any:
        """The traced rule, and what fills its stores. Given the arguments' ``values``, it holds for those alone."""
        key = tuple(perturbed) if self.sees_zeros else (True,) * len(perturbed)
        if key not in self.traced:
            thunk = lambda: (self._jvp if self.is_jvp else self._forward)(key, values, tracing)
            self.traced[key] = _compat.with_stores_set_aside(thunk, self.function.stores)
            if not self.sees_zeros:  # so that the tracers in its closure do not count as leaked
                self.function = None
        return self.traced[key]

    def _forward(self, perturbed: Sequence[bool], values: Any, tracing: Tracing) -> Any:
        def forward(*args: Any) -> Sequence[Any]:
            return self.function.call_wrapped(*(x for pair in zip(values or args, perturbed) for x in pair))

        return tracing(forward, self.avals)

    def _jvp(self, perturbed: Sequence[bool], values: Any, tracing: Tracing) -> Any:
        types, count = [aval.to_tangent_aval() for aval in self.avals], len(self.avals)
        is_zero: list[bool] = []

        def jvp(*args: Any) -> list[Any]:
            given = iter(args[count:])
            tangents = [next(given) if flag else _compat.SymbolicZero(aval) for flag, aval in zip(perturbed, types)]
            results = self.function.call_wrapped(*(values or args[:count]), *tangents)
            is_zero.extend(isinstance(x, _compat.SymbolicZero) for x in results[len(results) // 2 :])
            return [x for x in results if not isinstance(x, _compat.SymbolicZero)]

        return *tracing(jvp, [*self.avals, *(aval for aval, flag in zip(types, perturbed) if flag)]), is_zero


class CustomCallTrace(_compat.JaxprTrace):
    """A trace that records a call with a custom rule so that the rule does later what it would have done now."""

    __slots__ = ()

    def is_perturbed(self, value: Any) -> bool:
        """Whether ``value`` may turn out to have a derivative."""
        return False

    def values_of(self, args: Sequence[Any]) -> list[Any] | None:
        """What ``args`` stand for in the enclosing trace, if Python could look at that."""
        return None

    def trace_outside(self, function: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> tuple[Jaxpr, Any]:
        """Trace a function that may look at what ``values_of`` gave."""
        raise NotImplementedError

    def process_custom_jvp_call(self, primitive: Any, function: Any, rule: Any, args: Any, /, **params: Any) -> Any:
        return self._record("process_custom_jvp_call", primitive, function, [rule], args, params)

    def process_custom_vjp_call(self, primitive: Any, function: Any, /, *rest: Any, **params: Any) -> Any:
        return self._record("process_custom_vjp_call", primitive, function, rest[:2], rest[2], params)

    def _record(self, method: str, primitive: Any, function: Any, rules: Any, args: Any, params: Any) -> Any:
        """``rules`` is the rule of a ``custom_jvp``, or the forward and backward rules of a ``custom_vjp``."""
        is_jvp, given = len(rules) == 1, rules[0]
        aligned, record = mapped_rules.aligned(given, function), getattr(super(), method)
        is_staged = _compat.is_staged_rule(given)
        if _compat.is_jax_rule(given) or (is_staged and is_jvp):
            return record(primitive, function, aligned, *rules[1:], args, **params)

        rule = _Rule(aligned, is_jvp, [jax.typeof(arg) for arg in args], params["symbolic_zeros"] or is_staged)
        perturbed = [not is_staged and self.is_perturbed(arg) for arg in args]

        def emit(body: Any) -> Any:
            results = record(primitive, body, aligned, *rules[1:], args, **params)
            if results and (eqn := getattr(results[0], "parent", None)) is not None and eqn.primitive is primitive:
                _compat.set_rule_thunk(eqn.params, rule.__call__)
            return results

        try:
            results = emit(function)
        except Exception as error:
            if any(perturbed):  # JAX would have called the rule instead
                rule.function = given
                if (body := self._body_from(rule, perturbed, args, params, function)) is not None:
                    return emit(body)
            elif isinstance(error, NEEDS_VALUES) and (values := self.values_of(args)) is not None:
                with _compat.set_current_trace(self.parent_trace):
                    return primitive.bind(*values, subfuns=(function, *rules), **params)
            raise
        traced = self._early(rule, perturbed, args) if results and any(perturbed) else None
        if traced is None or not mapped_rules.is_mapped(function):
            return results

        def rule_axes() -> Any:
            traced[1]()
            return mapped_rules.axes(given)

        body = mapped_rules.widened(function, _compat.with_stores_set_aside(rule_axes, given.stores)[0])
        if body is None:
            return results
        self.frame.tracing_eqns = [eqn for eqn in self.frame.tracing_eqns if eqn is not results[0].parent]
        return emit(body)

    def _early(self, rule: _Rule, perturbed: Sequence[bool], args: Sequence[Any]) -> Any:
        with contextlib.suppress(Exception):
            try:
                return rule.trace(perturbed)
            except NEEDS_VALUES:
                if (values := self.values_of(args)) is not None:
                    return rule.trace(perturbed, values, self.trace_outside)
        return None

    def _body_from(self, rule: _Rule, perturbed: Sequence[bool], args: Any, params: Any, function: Any) -> Any:
        """For a function that cannot be traced, one that takes its results from the rule."""
        if (traced := self._early(rule, perturbed, args)) is None:
            return None
        (jaxpr, consts, *zeros), fill_stores = traced
        fill_stores()  # where JAX finds the results' structure, if the function has left none
        count = len(zeros[0]) if rule.is_jvp else params["out_trees"]()[0].num_leaves

        def body(*primals: Any) -> Sequence[Any]:
            tangents = [_compat.zeros_like_aval(var.aval) for var in _compat.binders(jaxpr)[len(consts) + len(args) :]]
            results = _compat.eval_jaxpr(jaxpr, consts, *primals, *tangents)
            return results[:count] if rule.is_jvp else results[len(results) - count :]

        return _compat.wrapped_like(body, function)
