"""Running a step again without repeating its effects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import _compat
from .._compat import Eqn, Jaxpr
from .program import Atom, Op, Program, prune


class NotRepeatableError(Exception):
    """A value that is needed comes from an effect, such as an ``io_callback``."""


def needed_for(program: Program, outputs: Sequence[Atom]) -> Program:
    """The part of ``program`` that computes ``outputs``. Only those effects stay whose results are needed."""
    return Program(program.inputs, prune(program.ops, outputs, keep_effects=False), outputs)


def without_effects(program: Program, outputs: Sequence[Atom]) -> Program:
    """The part of ``program`` that computes ``outputs``, with no effects left in its calls, loops and branches."""
    return Program(program.inputs, [_pure_op(op) for op in needed_for(program, outputs).ops], outputs)


def _pure_op(op: Op) -> Op:
    if not op.has_effects:
        return op
    if op.body is not None:
        eqn = op.eqn.replace(effects=_harmless(op.eqn.effects))
        return dataclasses.replace(op, eqn=eqn, body=without_effects(op.body, op.body.outputs))
    eqn = _pure_equation(op.eqn)
    return dataclasses.replace(op, eqn=eqn, params=eqn.params)


def _pure_equation(eqn: Eqn) -> Eqn:
    def pure(value: Any) -> Any:
        if type(value) is tuple and any(map(_compat.is_jaxpr, value)):
            return tuple(map(pure, value))
        return _pure_jaxpr(value) if _compat.is_jaxpr(value) else value

    params = {name: pure(value) for name, value in eqn.params.items()}
    if all(params[name] is value for name, value in eqn.params.items()):
        raise NotRepeatableError(eqn.primitive.name)
    return eqn.replace(params=params, effects=_harmless(eqn.effects))


def _pure_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    inner = _compat.open_jaxpr(jaxpr)
    needed, eqns = set(map(id, inner.outvars)), []
    for eqn in reversed(inner.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            eqns.append(_pure_equation(eqn) if _compat.has_effects(eqn.effects) else eqn)
    return _compat.with_equations(jaxpr, eqns[::-1], _harmless(inner.effects))


def _harmless(effects: Any) -> frozenset[Any]:
    return frozenset(effect for effect in effects if not _compat.has_effects([effect]))
