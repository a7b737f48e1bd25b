"""Reading and making jaxprs. JAX 0.10 has open and closed ones, and later versions have one class."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import (
    core,
)
from jax._src.interpreters import partial_eval as pe

from .types import Eqn, Jaxpr, Tracer

dead_code_rules = pe.dce_rules
eval_jaxpr = core.eval_jaxpr
_ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (core.Jaxpr, _ClosedJaxpr))


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def binders(jaxpr: Jaxpr) -> list[Any]:
    """The variables for a jaxpr's constants, then those for its arguments."""
    jaxpr = open_jaxpr(jaxpr)
    return [*jaxpr.constvars, *jaxpr.invars]


def attached_consts(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def close_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """A freshly traced jaxpr as one whose constants are its leading arguments."""
    return _ClosedJaxpr(pe.convert_constvars_jaxpr(jaxpr), ())


def close_over_constants(jaxpr: Jaxpr, consts: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """A freshly traced jaxpr that keeps its concrete constants and takes the traced ones first; and those."""
    variables = binders(jaxpr)
    fixed = [(var, const) for var, const in zip(variables, consts) if not isinstance(const, Tracer)]
    traced = [(var, const) for var, const in zip(variables, consts) if isinstance(const, Tracer)]
    inputs = [*(var for var, _ in traced), *variables[len(consts) :]]
    reordered = open_jaxpr(jaxpr).replace(constvars=[var for var, _ in fixed], invars=inputs)
    return _ClosedJaxpr(reordered, [const for _, const in fixed]), [const for _, const in traced]


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Eqn], effects: Any) -> Jaxpr:
    """A jaxpr of the same kind and signature, made of other equations."""
    inner = open_jaxpr(jaxpr)
    replaced = inner.replace(eqns=list(eqns), effects=effects)
    return replaced if inner is jaxpr else core.ClosedJaxpr(replaced, jaxpr.consts)


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    groups = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [value for group in groups for value in group if is_jaxpr(value)]


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carried, _ = params["ft_in"].unpack()
    return len(consts), len(carried)


def switch(index: Any, branches: Sequence[Callable[[], Any]], platforms: Any) -> Any:
    """``lax.switch`` for an index that is in range. ``platforms`` is a ``cond``'s ``branches_platforms``."""
    from jax._src.lax.control_flow import conditionals

    return conditionals._switch_internal(index, branches, (), branches_platforms=platforms)


def prune_call(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], Eqn | None]:
    """JAX's dead-code rule for a primitive that calls its closed ``jaxpr`` parameter."""
    eqn = rest[-1]  # later versions first say which operands are live
    if not any(used_outputs) and all(isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects):
        return [False] * len(eqn.invars), None
    jaxpr, used_inputs = pe.dce_jaxpr(open_jaxpr(eqn.params["jaxpr"]), used_outputs)
    inputs = [var for var, used in zip(eqn.invars, used_inputs) if used]
    outputs = [var for var, used in zip(eqn.outvars, used_outputs) if used]
    params = {**eqn.params, "jaxpr": _ClosedJaxpr(jaxpr, ())}
    return used_inputs, eqn.replace(invars=inputs, outvars=outputs, params=params, effects=jaxpr.effects)


def cached_weakly(cls: Any) -> Any:
    """Keep JAX's caches from holding on to a primitive's parameters of this class."""
    core.weakref_cache_key_types.add(cls)
    return cls
