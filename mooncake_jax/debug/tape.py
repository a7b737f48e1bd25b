"""Replaying a program on concrete values into one straight line, with its loops unrolled and its branches taken."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat
from ..config import Config
from ..engine import registry
from ..program.ir import Atom, Const, Op, Program, Var, prune, splice
from ..program.read import CALLS, callee, program_of
from ..program.stage import stage

# A loop that would take the tape beyond this many ops stays one op.
MAX_OPS = 150_000
# Compiling an op takes long if it has thousands of operands, so a scan's rows are split and stacked as a tree.
_FAN = 32

Iterations = tuple[tuple[Op, int], ...]  # the loops around an op, outermost first, and the iteration of each


class CannotReplayError(Exception):
    """The message completes the sentence "Where it began cannot be found, because"."""


class _TooLongError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Place:
    op: Op
    iterations: Iterations


class Tape:
    """Every op on the tape has a source of its own, which the ops of its rule inherit: that is how they are placed."""

    def __init__(self, program: Program, args: Sequence[Any], config: Config) -> None:
        self.values: dict[Atom, Any] = dict(zip(program.inputs, args, strict=True))
        self._config = config
        self._ops: list[Op] = []
        self._places: dict[int, Place] = {}
        self._helpers: dict[Any, Program] = {}
        self._iterations: Iterations = ()
        self._call_source: Any = None  # inside one of JAX's own functions, the line that called it
        outputs = self._unroll(program, program.inputs)
        self.program = Program(program.inputs, self._ops, outputs)

    def value(self, atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else self.values[atom]

    def place(self, op: Op) -> Place | None:
        return self._places.get(id(op.source))

    def evaluate(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if not _compat.may_repeat_effects(op.eqn.effects):
                raise CannotReplayError(f"running it again would repeat the effect of {op.name}")
            self.values.update(zip(op.outputs, op.run(*map(self.value, op.inputs))))

    def _record(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        copy = op.rewired(args, [Var(var.aval) for var in op.outputs], (self._call_source or op.source).replace())
        self._places[id(copy.source)] = Place(copy, self._iterations)
        self._ops.append(copy)
        self.evaluate([copy])
        return copy.outputs

    def _unroll(self, program: Program, args: Sequence[Atom]) -> list[Atom]:
        if "without effects" not in program.memo:
            program.memo["without effects"] = prune(program.ops, program.outputs, keep_effects=False)
        names: dict[Atom, Atom] = dict(zip(program.inputs, args, strict=True))
        for op in program.memo["without effects"]:
            names.update(zip(op.outputs, self._apply(op, [names.get(atom, atom) for atom in op.inputs])))
        return [names.get(atom, atom) for atom in program.outputs]

    def _apply(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        if registry.has_user_rule(op, self._config):
            return self._record(op, args)
        if op.name in ("scan", "while"):
            return self._loop(op, args)
        if op.name == "cond":
            return self._unroll(program_of(op.params["branches"][int(self.value(args[0]))]), args[1:])
        if op.name in CALLS:
            return self._call(op, callee(op.name, op.params), args)
        if op.name in ("checkpoint", "remat2") or (op.name == "mooncake_call" and not _has_rules(op)):
            return self._call(op, op.params["jaxpr"], args)
        return self._record(op, args)

    def _call(self, op: Op, jaxpr: _compat.Jaxpr, args: Sequence[Atom]) -> Sequence[Atom]:
        outer = self._call_source
        if op.name == "jit" and _compat.defined_in_jax(_compat.open_jaxpr(jaxpr).debug_info):
            self._call_source = outer or op.source
        try:
            return self._unroll(program_of(jaxpr), args)
        finally:
            self._call_source = outer

    # ---- loops

    def _loop(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        start, outer = len(self._ops), self._iterations
        try:
            return self._scan(op, args) if op.name == "scan" else self._while(op, args)
        except _TooLongError:
            if outer:
                raise
            del self._ops[start:]
        finally:
            self._iterations = outer
        return self._record(op, args)

    def _iterate(self, op: Op, number: int, body: Program, args: Sequence[Atom]) -> list[Atom]:
        if len(self._ops) > MAX_OPS:
            raise _TooLongError
        outer = self._iterations
        self._iterations = (*outer, (op, number))
        results = self._unroll(body, args)
        self._iterations = outer
        return results

    def _while(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        test, body = program_of(op.params["cond_jaxpr"]), program_of(op.params["body_jaxpr"])
        if test.out_avals[0].shape:  # under vmap, each example stops in its own time
            return self._record(op, args)
        state = list(args[second:])
        for number in itertools.count():
            start = len(self._ops)
            (go_on,) = self._unroll(test, [*args[:first], *state])
            del self._ops[start:]
            if not self.value(go_on):
                break
            state = self._iterate(op, number, body, [*args[first:second], *state])
        return state

    def _scan(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        body, length, (fixed, carried) = (
            program_of(op.params["jaxpr"]),
            op.params["length"],
            _compat.scan_counts(op.params),
        )
        if length == 0:
            return self._record(op, args)
        if len(self._ops) + length * len(body.ops) > MAX_OPS:
            raise _TooLongError
        state, rows = list(args[fixed : fixed + carried]), [self._unstack(op, xs) for xs in args[fixed + carried :]]
        emitted: dict[int, Sequence[Atom]] = {}
        for number in range(length)[:: -1 if op.params["reverse"] else 1]:
            results = self._iterate(op, number, body, [*args[:fixed], *state, *(xs[number] for xs in rows)])
            state, emitted[number] = results[:carried], results[carried:]
        return [*state, *(self._stack(op, ys) for ys in zip(*(emitted[number] for number in range(length))))]

    def _unstack(self, op: Op, whole: Atom) -> Sequence[Atom]:
        if whole.aval.shape[0] <= _FAN:
            return self._helper(op, jnp.unstack, [whole])
        return [row for part in self._helper(op, _split, [whole]) for row in self._unstack(op, part)]

    def _stack(self, op: Op, rows: Sequence[Atom]) -> Atom:
        join: Callable[..., Any] = _stack
        while join is _stack or len(rows) > 1:
            rows = [self._helper(op, join, rows[start : start + _FAN])[0] for start in range(0, len(rows), _FAN)]
            join = _concatenate
        return rows[0]

    def _helper(self, op: Op, function: Callable[..., Any], args: Sequence[Atom]) -> Sequence[Atom]:
        """Record ``function(*args)`` as a part of ``op``."""
        key = (function, *(atom.aval for atom in args))
        if key not in self._helpers:
            self._helpers[key] = stage(function, *key[1:])[0]
        start, source = len(self._ops), op.source.replace()
        self._places[id(source)] = Place(op.rewired((), (), source), self._iterations)
        results = splice(self._ops, self._helpers[key], args, source)
        self.evaluate(self._ops[start:])
        return results


def _has_rules(op: Op) -> bool:
    target = op.params.get(registry.TARGET_PARAM)
    return op.params["call"].config is not None if target is None else bool(target.rules)


def _split(whole: Any) -> Sequence[Any]:
    size = _FAN
    while size * _FAN < len(whole):
        size *= _FAN
    return lax.split(whole, np.diff([*range(0, len(whole), size), len(whole)]).tolist())


def _stack(*rows: Any) -> Any:
    return jnp.stack(rows)


def _concatenate(*parts: Any) -> Any:
    return lax.concatenate(parts, 0)
