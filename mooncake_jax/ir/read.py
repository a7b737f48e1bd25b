"""Reading a jaxpr into a program, inlining the calls that are small or made once."""

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from .. import _compat, tuning
from .._compat import Eqn, Jaxpr
from .program import Atom, Const, Op, Program, Var, splice
from .refs import without_refs

CPU_FORM = "mooncake_cpu_form"  # a call that is lowered in another form for a CPU: see `ops/loops.py`
NATIVE_CALL = "mooncake_native"  # one whose regions are compiled natively: see `ops/native.py`
# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "call": "call_jaxpr", "eval_jaxpr": "jaxpr"}
CALLS |= {CPU_FORM: "jaxpr", NATIVE_CALL: "jaxpr"}
FUSED = "mooncake_fused"  # the primitive behind `fused.fused`


_programs: weakref.WeakKeyDictionary[Jaxpr, Program] = weakref.WeakKeyDictionary()


def program_of(jaxpr: Jaxpr) -> Program:
    """The pruned program for a jaxpr in an op's parameters: the same object each time."""
    program = _programs.get(jaxpr)
    if program is None:
        program = _programs[jaxpr] = read(*without_refs(jaxpr, _compat.attached_consts(jaxpr)))
    return program


def callee(name: str, params: Any) -> Jaxpr:
    """The jaxpr of one of the ``CALLS``."""
    return params[CALLS[name]] if CALLS[name] in params else params["call_jaxpr"]


def read(jaxpr: Jaxpr, consts: Sequence[Any], *, eager: bool = False, inline: bool = True) -> Program:
    """Read a jaxpr whose leading variables have the values ``consts``.

    Without ``inline``, only calls to JAX's own functions are inlined, so that a rule keeps the calls that it makes.
    """
    binders, jaxpr = _compat.binders(jaxpr), _compat.open_jaxpr(jaxpr)
    inputs = [Var(binder.aval) for binder in binders[len(consts) :]]
    atoms: dict[Any, Atom] = dict(zip(binders, [*map(Const, (b.aval for b in binders), consts), *inputs]))
    uses = collections.Counter(id(callee(e.primitive.name, e.params)) for e in jaxpr.eqns if e.primitive.name in CALLS)

    def atom_for(variable: Any) -> Atom:
        return Const(variable.aval, variable.val) if isinstance(variable, _compat.Literal) else atoms[variable]

    def is_inlined(eqn: Eqn) -> bool:
        name = eqn.primitive.name
        if name not in CALLS or (name == "jit" and _compat.has_placement(eqn.params)):
            return False
        if name == NATIVE_CALL:  # whatever is made of this program is cut into regions anew
            return True
        called = callee(name, eqn.params)
        if not inline and not _is_jax_function(called):
            return False
        limit = (
            tuning.INLINE_EAGER_OPS
            if eager
            else tuning.INLINE_SINGLE_OPS
            if uses[id(called)] == 1
            else tuning.INLINE_SHARED_OPS
        )
        return len(called.eqns) <= limit and len(program_of(called).ops) <= limit

    ops: list[Op] = []
    for eqn in jaxpr.eqns:
        args = [atom_for(variable) for variable in eqn.invars]
        results: Sequence[Atom]
        if is_inlined(eqn):
            results = _inline(ops, eqn, args)
        elif (classic := _compat.classic_form(eqn)) is not None:
            results = splice(ops, program_of(classic), args, eqn.source_info)
        else:
            ops.append(_read_op(eqn, args))
            results = ops[-1].outputs
        atoms.update(zip(eqn.outvars, results))
    return Program(inputs, ops, [atom_for(variable) for variable in jaxpr.outvars]).pruned()


def _read_op(eqn: Eqn, args: Sequence[Atom]) -> Op:
    outputs = [Var(variable.aval) for variable in eqn.outvars]
    if eqn.primitive.name == FUSED:
        params = eqn.params
        return Op(params["name"], args, outputs, dict(params["params"]), eqn.source_info, eqn, params["body"])
    return Op(eqn.primitive.name, args, outputs, eqn.params, eqn.source_info, eqn)


def _inline(ops: list[Op], eqn: Eqn, args: Sequence[Atom]) -> list[Atom]:
    called = callee(eqn.primitive.name, eqn.params)
    # Inside one of JAX's own functions, the line that means something to the user is that of the call.
    keep_line, call = not _is_jax_function(called), eqn.source_info
    if eqn.primitive.name == "jit":  # a profile names the call, as if it were still there
        call = _compat.with_scope(call, f"jit({eqn.params['name']})")
    source = functools.partial(_compat.inlined_source, call, keep_line=keep_line)
    return splice(ops, program_of(called), args, source)


def _is_jax_function(jaxpr: Jaxpr) -> bool:
    return _compat.defined_in_jax(_compat.open_jaxpr(jaxpr).debug_info) is not None


def inner_programs(op: Op) -> list[Program]:
    """The programs in an op's parameters."""
    return [program_of(jaxpr) for jaxpr in _compat.inner_jaxprs(op)]
