"""Hi-primitives (``jax.experimental.hijax``): ops that are Python objects and bring their own rules.

With ``jax_custom_vjp3`` on, a ``custom_vjp`` is one. Their rules are honoured like any custom rule. What they expand to
is never differentiated in their place: ``ldexp``, for one, expands to operations on bits, whose slope is zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ... import _compat
from ...ad import contract
from ...ad.cotangents import Cotangent
from ...ad.registry import Rule, built_in
from ...ad.site import Site
from ...ir.logs import logged
from ...ir.program import Program
from ...ir.stage import stage
from ...ir.types import is_differentiable
from ..builders import derived_from
from .custom import as_dtype, closure_pushforward, plus_body, require_constant_closure, traced_apart


def _body(site: Site) -> Program:
    return stage(functools.partial(_compat.expand_hi_primitive, site.params["_prim"]), *site.avals)[0]


def _is_custom_jvp(site: Site) -> bool:
    return _compat.jax_hi_primitive(site.params["_prim"]) == "CustomJVPTraced"


def _is_custom_vjp(prim: Any) -> bool:
    kind = _compat.jax_hi_primitive(prim)
    return _is_custom_vjp(prim.prim) if kind == "VmapOf" else kind == "CustomVJPTraced"


def _closure_size(prim: Any) -> int:
    """How many leading operands of a custom function are values that it closes over."""
    may_close = _compat.jax_hi_primitive(prim) == "CustomJVPTraced" or hasattr(prim, "drop_fwd_consts")
    return len(jax.tree.leaves(prim.in_avals[0])) if may_close else 0


def _defines(prim: Any, name: str) -> bool:
    """Whether its class has a rule of its own, and not the base class's refusal or one that JAX derives."""
    method = getattr(type(prim), name)
    owner = method.__qualname__.rpartition(".")[0]
    return not (method.__module__.startswith("jax.") and owner in ("", "HiPrim", "VJPHiPrimitive"))


def _if_implemented(trace: Callable[..., Any], function: Callable[..., Any], site: Site) -> Any:
    """Most hi-primitives lack some rules, and the only sure way to find out is to call them."""
    prim = site.params["_prim"]
    name = type(prim).__name__
    site.ran_user_code |= _compat.jax_hi_primitive(prim) is None or _is_custom_jvp(site) or _is_custom_vjp(prim)
    try:
        return trace(function, Rule(name), site)
    except NotImplementedError as error:
        return site.note(f'{name} says: "{error}"') if str(error) else None


def _plain(value: Any) -> Any:
    return None if isinstance(value, (_compat.Zero, _compat.SymbolicZero)) else value


@built_in("forward", "call_hi_primitive")
def hi_primitive_jvp(site: Site) -> Callable[..., Any] | None:
    prim = site.params["_prim"]
    if _is_custom_vjp(prim):  # its `jvp` gives an op that can only be transposed
        return None
    # A custom_jvp's rule says nothing about values that the function closes over, so the body gives their derivative.
    count = _closure_size(prim)
    in_closure = [active and index < count for index, active in enumerate(site.active)]
    body = closure_pushforward(site, _body(site), in_closure) if any(in_closure) else None

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = [_compat.Zero(aval.to_tangent_aval()) if t is None else t for t, aval in zip(tangents, site.avals)]
        args, along = prim.in_tree.unflatten(primals), prim.in_tree.unflatten(given)
        if _defines(prim, "lin") and not _defines(prim, "jvp"):
            outputs, saved, *more = prim.lin(_compat.hi_flags(prim, site.active), *args)
            pushed = prim.linearized(saved, *(extra for extra in more[1:] if extra is not None), *along)
        else:
            outputs, pushed = prim.jvp(args, along)
        return prim.out_tree.flatten_up_to(outputs), [*map(_plain, prim.out_tree.flatten_up_to(pushed))]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        outputs, pushed = traced_apart(site, jvp, primals, primals, tangents)
        return outputs, plus_body(pushed, body, in_closure, primals, tangents)

    pushforward = _if_implemented(contract.trace_forward_rule, rule, site)
    return None if pushforward is None else pushforward.as_rule()


@built_in("reverse", "call_hi_primitive", masks=True)
def hi_primitive_vjp(site: Site) -> Callable[..., Any] | None:
    prim = site.params["_prim"]
    if site.context.linear and _is_custom_jvp(site):  # its rule may well be `f(x), f(t)`
        return derived_from(site, _body(site))
    if _is_custom_vjp(prim):
        require_constant_closure(site, _closure_size(prim))

    has_slope: list[bool] = []  # for each result, as the rule declares

    def forward(*args: Any) -> Any:
        outputs, saved, *more = prim.vjp_fwd(_compat.hi_flags(prim, site.active), *prim.in_tree.unflatten(args))
        has_slope[:] = _compat.hi_result_flags(prim, more[0] if more else True)
        return prim.out_tree.flatten_up_to(outputs), [saved, *(extra for extra in more[1:] if extra is not None)]

    def by_vjp(*args: Any) -> Any:
        outputs, saved = traced_apart(site, forward, args, *args)

        def pullback(cotangents: Sequence[Any]) -> list[Cotangent]:
            given = [cotangent if flag else None for cotangent, flag in zip(cotangents, has_slope)]
            if not jax.tree.leaves(given):
                return [None] * len(args)
            return traced_apart(site, _backward(prim, site.active), args, saved, given)

        return outputs, pullback

    def by_transpose(*args: Any) -> Any:
        def transpose(given: Sequence[Any], *sums: Any) -> Any:
            each = zip(prim.in_tree.flatten_up_to(sums), args, site.active)
            return prim.transpose(given, *prim.in_tree.unflatten([total if on else arg for total, arg, on in each]))

        return site.bind(*args), lambda given: _accumulate(prim, transpose, given, site.active)

    if site.context.linear and _defines(prim, "transpose"):
        function = by_transpose
    elif _defines(prim, "vjp_fwd"):
        function = by_vjp
    else:
        return None
    adjoint = _if_implemented(contract.trace_reverse_rule, function, site)
    return None if adjoint is None else adjoint.as_rule()


@built_in("reverse", "call_hi_primitive_linearized")
def hi_primitive_on_tangent(site: Site) -> Callable[..., Any]:
    """What ``jax.jvp`` makes of a reverse-only rule, when a custom rule calls it."""
    prim, tree = site.params["_prim"], site.params["residuals_tree"]
    count, perturbed = tree.num_leaves, site.params["nz_in_flat"]
    if any(site.active[:count]):
        raise contract.not_linear(site)

    def rule(*args: Any) -> Any:
        def pullback(cotangents: Sequence[Any]) -> list[Cotangent]:
            saved, each = tree.unflatten(args[:count]), iter(cotangents)
            given = [next(each) if on else None for on in site.params.get("nz_out_flat", [True] * len(cotangents))]
            pulled = _backward(prim, perturbed)(saved if site.params.get("has_sres") else [saved], given)
            return [*[None] * count, *(cotangent for cotangent, on in zip(pulled, perturbed) if on)]

        return site.bind(*args), pullback

    return rule


def _backward(prim: Any, active: Sequence[bool]) -> Callable[[Sequence[Any], Sequence[Any]], list[Cotangent]]:
    return lambda saved, given: _accumulate(prim, functools.partial(prim.vjp_bwd, *saved), given, active)


def _accumulate(prim: Any, rule: Callable[..., Any], given: Sequence[Any], active: Sequence[bool]) -> list[Cotangent]:
    """Call a rule that takes the results' cotangents and adds those of the arguments into accumulators."""
    cotangents = [_compat.Zero(aval.to_ct_aval()) if c is None else c for c, aval in zip(given, prim.out_avals_flat)]
    wanted = [on and is_differentiable(aval) for on, aval in zip(active, prim.in_avals_flat)]
    sums = [
        (_compat.Accumulator if on else _compat.NullAccumulator)(aval.to_ct_aval())
        for on, aval in zip(wanted, prim.in_avals_flat)
    ]
    logs = rule(prim.out_tree.unflatten(cotangents), *prim.in_tree.unflatten(sums))
    each = zip(sums, wanted, prim.in_avals_flat)
    return logged([as_dtype(_plain(total.freeze()), aval) if on else None for total, on, aval in each], logs)
