"""Kernel ops for loops: two that let a loop see ``vmap``, and a call that takes another form on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from .. import _compat
from ..ir.program import Op
from ..ir.read import program_of
from ..target import Target
from .kernel import kernel_op

# Under `vmap`, a loop whose test differs between examples copies all that it carries at every step, tape included.
# batch_max(count): `count`, or under `vmap` the greatest of them.
batch_max = kernel_op("batch_max", lambda n: n, lambda op, ns, _: (op(ns[0].max(initial=ns[0].dtype.type(0))), None))
_is_batched = kernel_op(
    "is_batched", jnp.zeros_like, lambda _, xs, __: (jnp.full_like(xs[0], np.True_, shape=()), None)
)
ad.defjvp(batch_max, None)
ad.defjvp(_is_batched, None)


def unless_finished(finished: Any, new: Any, old: Any) -> Any:
    """In a loop that runs to a ``batch_max``: ``old`` for the examples that have finished. Free outside ``vmap``."""
    finished = finished & _is_batched(finished)
    return jax.tree.map(lambda a, b: lax.select(finished, b, a), new, old)


def _call(*operands: Any, jaxpr: _compat.Jaxpr, form: Any) -> Any:
    return _compat.eval_jaxpr(_compat.open_jaxpr(jaxpr), (), *operands)


def _in_form(target: Target, *operands: Any, jaxpr: _compat.Jaxpr, form: Any) -> Any:
    return None if target.partitioned else form(target, program_of(jaxpr), *operands)


# It has no batching rule, as what `vmap` makes of the jaxpr may not suit the form.
_cpu_form = kernel_op("cpu_form", _call, implementations={"cpu": [_in_form]}, multiple_results=True)
_compat.dead_code_rules[_cpu_form] = _compat.prune_call


def in_cpu_form(op: Op, form: Callable[..., Any], *operands: Any) -> Any:
    """``op.run(*operands)``, which is lowered for a CPU as ``form(target, its program, *operands)``."""
    jaxpr, consts = _compat.trace_to_jaxpr(op.run, [atom.aval for atom in op.inputs])
    return _cpu_form(*consts, *operands, jaxpr=_compat.close_jaxpr(jaxpr), form=form)
