"""Honouring ``jax.custom_jvp`` and ``jax.custom_vjp``. The engine derives the mode that each lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import _compat
from ...ad.cotangents import Cotangent, dense, dense_form, zero_tangent
from ...ad.define import total
from ...ad.derivatives import Pushforward
from ...ad.registry import built_in
from ...ad.site import Site
from ...errors import RuleError
from ...ir.custom_calls import NEEDS_VALUES
from ...ir.deferred import deferred
from ...ir.effects import needed_for
from ...ir.lazy import revive
from ...ir.logs import logged
from ...ir.program import Program
from ...ir.read import program_of
from ...ir.types import cast, is_differentiable
from ..builders import derived_from


def _name(site: Site) -> str:
    if "_prim" in site.params:
        prim = site.params["_prim"]
        return prim.traced.fun_name if hasattr(prim, "traced") else type(prim).__name__
    return _compat.open_jaxpr(site.params["call_jaxpr"]).debug_info.func_name


def _evaluate(site: Site, jaxpr: Any, consts: Sequence[Any], operands: Sequence[Any], *args: Any) -> list[Any]:
    """Run a traced rule. It was traced late, so what it closed over may be tracers of a finished trace."""
    closed_over = {id(var): value for var, value in zip(site.op.eqn.invars, operands)}

    def current(const: Any) -> Any:
        if isinstance(const, _compat.JaxprTracer) and id(const.val) in closed_over:
            return closed_over[id(const.val)]
        value = revive(const)
        if value is None:
            raise RuleError(
                f"The custom rule of {_name(site)}{site.where} closes over a value that comes from an effect. "
                "Pass that value to the function as an argument."
            )
        return value

    return _compat.eval_jaxpr(jaxpr, [current(const) for const in consts], *args)


def traced_apart(site: Site, function: Callable[..., Any], operands: Sequence[Any], *args: Any) -> Any:
    """``function(*args)`` for part of a custom rule, traced on its own so that what it closes over can be replaced."""
    leaves, tree = jax.tree.flatten(args)
    # A residual that is a Python constant stays one: Equinox's loops branch on theirs.
    tracers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, _compat.Tracer)}
    out_trees = []

    def flat(*values: Any) -> list[Any]:
        given = dict(zip(tracers, values))
        results, out_tree = jax.tree.flatten(function(*tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))))
        out_trees.append(out_tree)
        return results

    with _compat.callers_x64([*site.avals, *site.out_avals]):
        traced = _compat.trace_to_jaxpr(flat, [jax.typeof(leaf) for leaf in tracers.values()])
    return out_trees[0].unflatten(_evaluate(site, *traced, operands, *tracers.values()))


def plus_body(
    pushed: Sequence[Any], body: Pushforward | None, varied: Sequence[bool], primals: Any, tangents: Any
) -> Sequence[Any]:
    """A rule's ``pushed`` tangents, plus those that the ``body``, if any, gives from the ``varied`` operands."""
    if body is None:
        return pushed
    _, more = body.run(primals, [t if flag else None for t, flag in zip(tangents, varied)])
    return [total(terms) if (terms := jax.tree.leaves(pair)) else None for pair in zip(pushed, more)]


def closure_pushforward(site: Site, body: Program, in_closure: Sequence[bool]) -> Pushforward:
    """The derivative by what a function closes over. It runs beside the rule, so leaves out what effects it can."""
    return site.pushforward(needed_for(body, body.outputs), in_closure, site.wanted)


@built_in("forward", "custom_jvp_call")
def custom_jvp(site: Site) -> Callable[..., Any]:
    count = site.params["num_consts"]
    is_zero = [site.params["symbolic_zeros"] and not active for active in site.active[count:]]
    with _compat.callers_x64([*site.avals, *site.out_avals]):
        jaxpr, consts, out_is_zero = site.params["jvp_jaxpr_fun"].call_wrapped(*is_zero)
    # The rule says nothing about values that the function closes over, so their derivative comes from the body.
    in_closure = [active and index < count for index, active in enumerate(site.active)]
    body = closure_pushforward(site, program_of(site.params["call_jaxpr"]), in_closure) if any(in_closure) else None

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        each = zip(tangents[count:], site.avals[count:], is_zero)
        given = [zero_tangent(aval) if t is None else t for t, aval, skipped in each if not skipped]
        results = _evaluate(site, jaxpr, consts, primals, *primals[count:], *given)
        outputs, nonzero = results[: len(out_is_zero)], iter(results[len(out_is_zero) :])
        pushed = [None if zero else next(nonzero) for zero in out_is_zero]
        return outputs, plus_body(pushed, body, in_closure, primals, tangents)

    return rule


@built_in("reverse", "custom_jvp_call", masks=True)
def custom_jvp_on_tangent(site: Site) -> Callable[..., Any] | None:
    """A linear function's rule may well be ``f(x), f(t)``, so on a tangent it is the body that is transposed."""
    return derived_from(site, program_of(site.params["call_jaxpr"])) if site.context.linear else None


def require_constant_closure(site: Site, count: int) -> None:
    """The first ``count`` operands of a ``custom_vjp`` are what it closes over."""
    if any(site.active[:count]):
        raise RuleError(
            f"The custom_vjp function {_name(site)}{site.where} closes over a value that is being differentiated, "
            "and its rule gives no cotangent for that. Pass the value to the function as an argument."
        )


@built_in("reverse", "custom_vjp_call")
def custom_vjp(site: Site) -> Callable[..., Any]:
    count = site.params["num_consts"]
    require_constant_closure(site, count)
    perturbed = site.active[count:]
    site.ran_user_code = True

    def rule(*args: Any) -> Any:
        with _compat.callers_x64([*site.avals, *site.out_avals]):
            jaxpr, consts, forwarded = _compat.trace_custom_vjp_forward(site.params, perturbed)
        computed = iter(_evaluate(site, jaxpr, consts, args, *args[count:]))
        residuals = [next(computed) if index is None else args[index] for index in forwarded]

        def pullback(cotangents: Sequence[Any]) -> list[Cotangent]:
            try:
                pulled = traced_apart(site, functools.partial(call_backward, site), args, residuals, cotangents)
            except NEEDS_VALUES:
                if not site.context.eager:
                    raise
                pulled = _backward_on_values(site, residuals, cotangents)
            return [*[None] * count, *map(as_dtype, pulled, site.avals[count:])]

        return list(computed), pullback

    return rule


def call_backward(site: Site, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The backward function of a ``custom_vjp``, with ``None`` for zeros on both sides."""
    given = [
        _compat.SymbolicZero(aval.to_ct_aval()) if c is None and site.params["symbolic_zeros"] else dense(c, aval)
        for c, aval in zip(cotangents, site.out_avals)
    ]
    returned, logs = _compat.custom_vjp_cotangents(site.params["bwd"].call_wrapped(*residuals, *given))
    return logged([None if isinstance(c, (_compat.Zero, _compat.SymbolicZero)) else c for c in returned], logs)


def _backward_on_values(site: Site, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """Outside ``jit`` a backward function may branch on its arguments, or give them to NumPy. It is called later."""
    count, (leaves, tree) = site.params["num_consts"], jax.tree.flatten((residuals, cotangents))
    avals = {index: aval for index, aval in enumerate(site.avals[count:]) if site.active[count + index]}

    def backward(*values: Any) -> list[Any]:
        pulled = call_backward(site, *tree.unflatten(values))
        return [dense(as_dtype(pulled[index], aval), aval) for index, aval in avals.items()]

    found = dict(zip(avals, deferred(backward, leaves, [*map(dense_form, avals.values())])))
    return [found.get(index) for index in range(len(site.avals) - count)]


def as_dtype(cotangent: Any, aval: _compat.Aval) -> Any:
    """JAX lets a ``custom_vjp`` return a cotangent of another precision."""
    if cotangent is None or not is_differentiable(aval):
        return None
    return cast(jnp.asarray(cotangent), aval.dtype)
