"""A call that is lowered for a CPU with its regions compiled natively. To everything else it is just its body.

The regions are cut at lowering, because only then are the platform, the devices and the shapes under ``vmap`` known.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from .. import _compat
from ..ir.program import Program
from ..ir.read import NATIVE_CALL, program_of
from ..target import Target, lowering_target

Form = Callable[[Program, Target], Program]


class _Call(_compat.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, arrays: Any, *rest: Any) -> Any:
        if isinstance(trace, _compat.PLAIN_TRACES):
            return super().bind_with_trace(trace, arrays, *rest)
        with _compat.set_current_trace(trace):
            return _evaluate(*arrays, **rest[-1])

    def is_high(self, *_: Any, jaxpr: _compat.Jaxpr, form: Form) -> bool:
        return jaxpr.is_high

    def to_lojax(self, *arrays: Any, jaxpr: _compat.Jaxpr, form: Form) -> Any:
        """JAX expands its hi-primitives before it lowers anything."""
        return self.bind(*arrays, jaxpr=_compat.without_hi_primitives(jaxpr), form=form)


def _evaluate(*arrays: Any, jaxpr: _compat.Jaxpr, form: Form) -> list[Any]:
    return _compat.eval_jaxpr(_compat.open_jaxpr(jaxpr), jaxpr.consts, *arrays)


def in_form(form: Form, function: Callable[[], Any]) -> Any:
    """``function()``, whose program is replaced by ``form(program, target)`` when it is lowered for a CPU."""
    if not isinstance(_compat.current_trace(), _compat.PLAIN_TRACES):  # it would see through the call at once
        return function()
    trees, scopes = [], _compat.current_scopes()

    def flat() -> list[Any]:
        with _compat.inside_scopes(scopes):  # so that a profile names each op as if there were no call
            leaves, tree = jax.tree.flatten(function())
        trees.append(tree)
        return leaves

    jaxpr, operands = _compat.trace_to_jaxpr(flat, [])
    jaxpr = _compat.close_jaxpr(jaxpr)
    run = _call_p.bind if _compat.may_be_called(jaxpr) else _evaluate
    with _compat.outside_scopes():
        return trees[0].unflatten(run(*operands, jaxpr=jaxpr, form=form))


def _lowered_for_cpu(context: Any, *operands: Any, jaxpr: _compat.Jaxpr, form: Form) -> Any:
    program = program_of(jaxpr)
    changed = form(program, lowering_target(context, "cpu"))
    # In `program` the calls within are opened. Judged again alone, one might get a kernel that spoils XLA's fusion.
    if changed is program and all(eqn.primitive is not _call_p for eqn in _compat.open_jaxpr(jaxpr).eqns):
        return _compat.lower_inline(context, *operands, jaxpr=jaxpr)
    return mlir.lower_fun(changed.run)(context, *operands)


def _batched(axis: Any, arrays: Sequence[Any], dims: Sequence[Any], *, jaxpr: _compat.Jaxpr, form: Form) -> Any:
    batched, out_dims = _compat.batch_jaxpr(jaxpr, axis, dims)
    return _call_p.bind(*arrays, jaxpr=batched, form=form), out_dims


_call_p = _Call(NATIVE_CALL)
_call_p.def_impl(_evaluate)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, form: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call_p, _compat.lower_inline)
mlir.register_lowering(_call_p, _lowered_for_cpu, platform="cpu")
batching.fancy_primitive_batchers[_call_p] = _batched
ad.primitive_transposes[_call_p] = _compat.transpose_call
_compat.dead_code_rules[_call_p] = _compat.prune_call
_compat.check_inside(_call_p)
