"""The JAX primitive behind ``mj.primitive``, ``mj.differentiable`` and ``mj.jit``: a call that is ours to derive."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from .. import _compat, pipeline
from .._compat import Jaxpr
from ..ad.activity import dependencies
from ..ad.context import Context
from ..ad.registry import BUILT_IN, OWNER_PARAM, Rule, register
from ..ad.site import Site
from ..config import Config, resolve
from ..ir.program import Op, Program
from ..ir.read import program_of
from ..target import lowering_target
from .batching import Batching, ignores_axis

call_p = _compat.Primitive("mooncake_call")
call_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Call:
    """How the flat operands and results of one call map to what its function, and its rules, see.

    The operands are the traced values that the function closes over, and then the leaves of its arguments.
    """

    name: str
    in_tree: PyTreeDef | None = None
    out_tree: PyTreeDef | None = None
    in_avals: tuple[Any, ...] = ()  # of one example's operands
    out_avals: tuple[Any, ...] = ()
    statics: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    statics_key: Any = ()  # `statics` in a hashable form
    closed_over: tuple[weakref.ref[Any], ...] = dataclasses.field(default=(), compare=False)
    batchings: tuple[Batching, ...] = ()  # the vmaps around it, innermost first
    config: Config | None = None
    is_optimised: bool = False  # by the pipeline, when it is lowered
    donated: tuple[tuple[int, int], ...] = ()  # each result that will get the memory of an operand, with that operand
    transient: bool = True  # traced anew for every call, so that nothing built for it is worth keeping

    def __repr__(self) -> str:
        return self.name


def bind_program(name: str, program: Program, args: Sequence[Any], config: Config | None) -> Sequence[Any]:
    """``program.run(*args)``, as a call that this engine differentiates if anything does."""
    if _compat.is_top_level():
        return program.run(*args)
    jaxpr, closed_over = _compat.close_over_constants(*_compat.trace_to_jaxpr(program.run, program.in_avals))
    return call_p.bind(*closed_over, *args, jaxpr=jaxpr, call=Call(name, config=config))


def body_of(op: Op) -> Program:
    return program_of(op.params["jaxpr"])


def _evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return _compat.eval_jaxpr(_compat.open_jaxpr(jaxpr), jaxpr.consts, *args)


_compiled = jax.jit(_evaluate, static_argnums=0)


@call_p.def_impl
def _run(*args: Any, jaxpr: Jaxpr, call: Call, **_: Any) -> list[Any]:
    return _evaluate(jaxpr, *args) if call.transient else _compiled(jaxpr, *args)


def _without_hi_primitives(*args: Any, jaxpr: Jaxpr, **params: Any) -> Sequence[Any]:
    """JAX expands them once nothing is left to transform. A value of a high-level type may become several."""
    if any(aval.is_high for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return _evaluate(jaxpr, *args)
    return call_p.bind(*args, jaxpr=_compat.without_hi_primitives(jaxpr), **params)


call_p.is_high = lambda *_, jaxpr, **__: jaxpr.is_high
call_p.to_lojax = _without_hi_primitives
call_p.def_effectful_abstract_eval(lambda *avals, jaxpr, **_: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(call_p, mlir.lower_fun(lambda *args, jaxpr, **_: _evaluate(jaxpr, *args)))


def _lower_for_cpu(context: Any, *operands: Any, jaxpr: Jaxpr, call: Call, **_: Any) -> Any:
    """Only now is the target known, and by now any derivative has seen the function as it was written."""

    under = Context(resolve(call.config), lowering_target(context, "cpu"), pipeline.SWEEPS)

    def compute(*args: Any) -> Sequence[Any]:
        program = program_of(jaxpr)
        if call.is_optimised:
            found = pipeline.optimised(program, under, {} if call.batchings else dict(call.donated))
        else:
            found = pipeline.with_kernels(program, under)
        return _evaluate(jaxpr, *args) if found is program else found.run(*args)

    return mlir.lower_fun(compute)(context, *operands)


mlir.register_lowering(call_p, _lower_for_cpu, platform="cpu")


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, jaxpr: Jaxpr, call: Call, **target: Any) -> Any:
    if ignores_axis(axis, dims, jaxpr.effects):
        return call_p.bind(*args, jaxpr=jaxpr, call=call, **target), [None] * len(jaxpr.out_avals)
    if target and (results := target[OWNER_PARAM].call_on_batch(call, axis, args, dims)) is not None:
        return results, [0] * len(results)
    batched, out_dims = _compat.batch_jaxpr(jaxpr, axis, dims)
    call = dataclasses.replace(call, batchings=(*call.batchings, Batching(axis, tuple(dims), tuple(out_dims))))
    return call_p.bind(*args, jaxpr=batched, call=call, **target), out_dims


batching.fancy_primitive_batchers[call_p] = _batch


# ---- with no rule of its own, a call is differentiated through its body


def _under_own_config(op: Op, context: Context) -> Context:
    config = op.params["call"].config
    return context if config is None else context.replace(config=config)


def _through_body(mode: str, site: Site) -> Callable[..., Any]:
    site.context = _under_own_config(site.op, site.context)
    compiled = site.context.eager and not site.params["call"].transient
    if mode == "forward":
        return site.pushforward(body_of(site.op), site.active, site.wanted).as_rule(compiled=compiled)
    return site.adjoint(body_of(site.op), site.active, site.cotangents or ()).as_rule(compiled=compiled)


register(
    call_p,
    Rule(
        "body",
        functools.partial(_through_body, "reverse"),
        functools.partial(_through_body, "forward"),
        masks=True,
        dependencies=lambda op, context: dependencies(body_of(op), _under_own_config(op, context)),
    ),
    BUILT_IN,
)
