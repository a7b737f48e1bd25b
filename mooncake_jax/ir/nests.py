"""Calls, branches and loops, seen alike, for code that rebuilds them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from .. import _compat
from .program import Op, Program
from .read import CALLS, callee, program_of
from .scans import scan
from .traits import inner_programs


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
            return Nest(inner_programs(op), functools.partial(_scan, op, carry), 0, carry, op.params["length"])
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

    return jax.jit(derivative)(*args)


def _cond(op: Op, bodies: Sequence[Program], index: Any, *args: Any) -> Sequence[Any]:
    branches = [functools.partial(body.run, *args) for body in bodies]
    return _compat.switch(index, branches, op.params.get("branches_platforms"))


def _scan(op: Op, carry: range, bodies: Sequence[Program], *args: Any) -> Sequence[Any]:
    def step(state: Sequence[Any], xs: Sequence[Any]) -> Any:
        results = bodies[0].run(*args[: carry.start], *state, *xs)
        return results[: len(carry)], results[len(carry) :]

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    state, ys = scan(step, list(args[carry.start : carry.stop]), args[carry.stop :], **options)
    return [*state, *ys]


def _while(op: Op, bodies: Sequence[Program], *args: Any) -> Sequence[Any]:
    test, first = program_of(op.params["cond_jaxpr"]), op.params["cond_nconsts"]
    second = first + op.params["body_nconsts"]

    def goes_on(state: Sequence[Any]) -> Any:
        return test.run(*args[:first], *map(in_dtype_of, state, test.in_avals[first:]))[0]

    return lax.while_loop(goes_on, lambda state: bodies[0].run(*args[first:second], *state), list(args[second:]))


def in_dtype_of(value: Any, aval: Any) -> Any:
    return value if jax.typeof(value).dtype == aval.dtype else _compat.convert(value, aval.dtype, aval.weak_type)


def numbered(kinds: Iterable[Hashable]) -> list[tuple[Any, int]]:
    """Each kind of value, with the count of its occurrences so far: the slots that the branches of an op can share."""
    counters: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
    return [(kind, next(counters[kind])) for kind in kinds]
