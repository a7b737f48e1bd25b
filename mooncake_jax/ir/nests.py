"""Calls, branches and loops, seen alike, for code that rebuilds them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from .. import _compat
from .program import Op, Program
from .read import CALLS, callee, inner_programs, program_of
from .rewriter import staged_for
from .scans import rescanned
from .traits import LOOPS

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Nest:
    """A call, a branch or a loop. Its programs take the op's operands from ``first`` on."""

    bodies: Sequence[Program]
    rebuilt: Callable[..., Sequence[Any]]  # the op again, from other programs and its operands
    first: int = 0
    carried: range | None = None  # for a loop, the positions of its carry among the body's inputs
    steps: Any = 1

    @staticmethod
    def of(op: Op) -> Nest | None:
        if op.body is not None:
            return Nest([op.body], lambda bodies, *args: bodies[0].run(*args))
        if op.name in CALLS:
            return Nest([program_of(callee(op.name, op.params))], functools.partial(_call, op))
        if op.name == "cond":
            return Nest(inner_programs(op), functools.partial(_cond, op), first=1)
        if op.name == "scan":
            consts, carried = _compat.scan_counts(op.params)
            carry = range(consts, consts + carried)
            return Nest(inner_programs(op), functools.partial(_scan, op), 0, carry, op.params["length"])
        if op.name == "while" and not op.params["cond_jaxpr"].out_avals[0].shape:
            body = program_of(op.params["body_jaxpr"])
            carry = range(op.params["body_nconsts"], len(body.inputs))
            return Nest([body], functools.partial(_while, op), op.params["cond_nconsts"], carry, None)
        return None


def _call(op: Op, bodies: Sequence[Program], *args: Any) -> Sequence[Any]:
    if op.name == "jit" and _compat.has_placement(op.params):
        return _compat.call_placed(op.eqn, bodies[0].run, args, op.params["in_shardings"], op.params["out_shardings"])

    def derivative(*args: Any) -> list[Any]:
        return bodies[0].run(*args)

    derivative.__name__ = op.params.get("name", "derivative")
    return jax.jit(derivative)(*args)


def _cond(op: Op, bodies: Sequence[Program], index: Any, *args: Any) -> Sequence[Any]:
    branches = [functools.partial(body.run, *args) for body in bodies]
    return _compat.switch(index, branches, op.params.get("branches_platforms"))


def _scan(op: Op, bodies: Sequence[Program], *args: Any) -> Sequence[Any]:
    return rescanned(op.params, lambda *values: (bodies[0].run(*values), None), args)[0]


def _while(op: Op, bodies: Sequence[Program], *args: Any) -> Sequence[Any]:
    test, first = program_of(op.params["cond_jaxpr"]), op.params["cond_nconsts"]
    second = first + op.params["body_nconsts"]

    def goes_on(state: Sequence[Any]) -> Any:
        return test.run(*args[:first], *map(in_dtype_of, state, test.in_avals[first:]))[0]

    return lax.while_loop(goes_on, lambda state: bodies[0].run(*args[first:second], *state), list(args[second:]))


def bodies_of(op: Op) -> list[Program]:
    """The program that a fused op stands for, or else those in its parameters."""
    return inner_programs(op) if op.body is None else [op.body]


def in_dtype_of(value: Any, aval: Any) -> Any:
    return value if jax.typeof(value).dtype == aval.dtype else _compat.convert(value, aval.dtype, aval.weak_type)


def numbered(kinds: Iterable[Hashable]) -> list[tuple[Any, int]]:
    """Each kind of value, with the count of its occurrences so far: the slots that the branches of an op can share."""
    counters: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
    return [(kind, next(counters[kind])) for kind in kinds]


# ---- changing the programs inside an op, to others of the same types

# The parameter that holds the program of a call with rules or a place of its own.
WRAPPED = {"remat2": "jaxpr", "shard_map": "jaxpr", "mooncake_call": "jaxpr"}
WRAPPED |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
HOLDERS = frozenset({*CALLS, *LOOPS, "cond", *WRAPPED})

_names: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def names_inside(op: Any) -> frozenset[str]:
    """Those of the primitives in the jaxprs of an op or an equation, at any depth."""
    jaxprs = _compat.inner_jaxprs(op)
    for jaxpr in jaxprs:
        if jaxpr not in _names:
            eqns = _compat.open_jaxpr(jaxpr).eqns
            _names[jaxpr] = frozenset(eqn.primitive.name for eqn in eqns).union(*map(names_inside, eqns))
    return frozenset().union(*(_names[jaxpr] for jaxpr in jaxprs))


def may_be_rebuilt(op: Op) -> bool:
    """Not one of JAX's own algorithms, which an outer derivative must still recognise, nor a choice of platform."""
    jaxprs = () if op.name in CALLS else map(_compat.open_jaxpr, _compat.inner_jaxprs(op))
    is_jax_function = any(_compat.defined_in_jax(jaxpr.debug_info) for jaxpr in jaxprs)
    has_refs = any(_compat.is_ref(atom.aval) for atom in (*op.inputs, *op.outputs))
    return not (is_jax_function or has_refs or op.params.get("branches_platforms"))


def with_bodies(op: Op, change: Callable[[Program], Program]) -> Program | None:
    """The program of one of the ``HOLDERS``, with ``change`` applied to what it holds; ``None`` if that is the same."""
    if op.body is None and op.name in WRAPPED:
        swap = functools.partial(_with_jaxpr, op, WRAPPED[op.name], change)
        with op.eqn.ctx.manager:
            return inside_mesh(op, swap) if op.name == "shard_map" else swap()
    if (nest := Nest.of(op)) is None or (bodies := list(map(change, nest.bodies))) == list(nest.bodies):
        return None
    return staged_for(op, functools.partial(nest.rebuilt, bodies), op.inputs, inline=False)


def _with_jaxpr(op: Op, name: str, change: Callable[[Program], Program]) -> Program | None:
    body = program_of(op.params[name])
    if (changed := change(body)) is body:
        return None
    jaxpr, traced = _compat.close_over_constants(*_compat.trace_to_jaxpr(changed.run, changed.in_avals))
    if op.name not in ("remat2", "shard_map"):
        return None if traced else op.alone(**{name: jaxpr})
    return None if traced or jaxpr.consts else op.alone(**{name: _compat.open_jaxpr(jaxpr)})  # these take no constants


def inside_mesh(op: Op, function: Callable[..., T], specs: Sequence[Any] = (), *avals: Any) -> T:
    """What ``function`` returns when it is traced where the body of a ``shard_map`` was, with its axes in scope."""
    found: list[T] = []
    probe = _compat.shard_map_like(op.params, lambda *args: found.append(function(*args)), tuple(specs), None)
    leaves, tree = jax.tree.flatten(avals)
    _compat.trace_to_jaxpr(lambda *values: probe(*tree.unflatten(values)) or [], leaves)
    return found[0]
