"""Replaying a program on concrete values into one straight line, with its branches taken and its loops unrolled.

A long loop is cut into stretches, each of which stays one op until it is found to hold the fault and is opened.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .. import _compat
from ..ad import registry
from ..config import Config
from ..ir.effects import needed_for
from ..ir.program import Atom, Const, Op, Program, Var, splice
from ..ir.read import CALLS, callee, program_of
from ..ir.stage import stage
from ..ir.traits import CHECKPOINTS

_FAN = 32  # a stretch of this many iterations is unrolled, and a longer one is cut into this many
_CROWDED = 10_000  # once the tape has this many ops, a loop is opened only if it holds the fault

Iterations = tuple[tuple[Op, int], ...]  # the loops around an op, outermost first, and the iteration of each


class CannotReplayError(Exception):
    """The message completes the sentence "Where it began cannot be found, because"."""


@dataclasses.dataclass(frozen=True)
class Place:
    op: Op
    iterations: Iterations
    stretch: Hashable | None = None  # if it stands for several iterations of a loop, what to give ``Tape.open``


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A scan, or a ``while`` whose number of iterations has been found."""

    op: Op
    body: Program
    consts: Sequence[Atom]
    reverse: bool


class Tape:
    """Each op on the tape has a name scope of its own. The ops of its rule inherit that, and are placed by it."""

    def __init__(self, program: Program, args: Sequence[Any], config: Config) -> None:
        self._original, self._args, self._config = program, args, config
        self._opened: set[Hashable] = set()
        self._helpers: dict[Hashable, Program] = {}
        self._iterations: Iterations = ()
        self._call_source: Any = None  # inside one of JAX's own functions, the line that called it
        self._replay()

    def open(self, stretch: Hashable) -> None:
        self._opened.add(stretch)
        self._replay()

    def _replay(self) -> None:
        self.values: dict[Atom, Any] = dict(zip(self._original.inputs, self._args, strict=True))
        self._ops: list[Op] = []
        self._places: dict[str | None, Place] = {}
        outputs = self._unroll(self._original, self._original.inputs)
        self.program = Program(self._original.inputs, self._ops, outputs)

    def value(self, atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else self.values[atom]

    def place(self, op: Op) -> Place | None:
        return self._places.get(_compat.outermost_scope(op.source))

    def evaluate(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if not _compat.may_repeat_effects(op.eqn.effects):
                raise CannotReplayError(f"running it again would repeat the effect of {op.name}")
            self.values.update(zip(op.outputs, op.run(*map(self.value, op.inputs))))

    def _placed(self, op: Op, args: Sequence[Atom], results: Sequence[Var], stretch: Hashable = None) -> Op:
        scope = f"place {len(self._places)}"
        copy = op.rewired(args, results, _compat.in_only_scope(self._call_source or op.source, scope))
        self._places[scope] = Place(copy, self._iterations, stretch)
        return copy

    def _record(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        copy = self._placed(op, args, [Var(var.aval) for var in op.outputs])
        self._ops.append(copy)
        self.evaluate([copy])
        return copy.outputs

    def _unroll(self, program: Program, args: Sequence[Atom]) -> list[Atom]:
        names: dict[Atom, Atom] = dict(zip(program.inputs, args, strict=True))
        for op in _without_effects(program).ops:
            names.update(zip(op.outputs, self._apply(op, [names.get(atom, atom) for atom in op.inputs])))
        return [names.get(atom, atom) for atom in program.outputs]

    def _apply(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        if registry.has_user_rule(op, self._config):
            return self._record(op, args)
        if op.name == "pvary":  # it changes a type that means something only inside shard_map
            return args
        if op.name == "scan":
            return self._scan(op, args)
        if op.name == "while":
            return self._while(op, args)
        if op.name == "cond":
            return self._unroll(program_of(op.params["branches"][int(self.value(args[0]))]), args[1:])
        if op.name in CALLS:
            return self._call(op, callee(op.name, op.params), args)
        if op.name in CHECKPOINTS or (op.name == "mooncake_call" and not _has_rules(op)):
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

    def _scan(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        if op.params["length"] == 0:
            return self._record(op, args)
        fixed, carried = _compat.scan_counts(op.params)
        loop = _Loop(op, program_of(op.params["jaxpr"]), args[:fixed], op.params["reverse"])
        return self._stretch(loop, range(op.params["length"]), args[fixed : fixed + carried], args[fixed + carried :])

    def _while(self, op: Op, args: Sequence[Atom]) -> Sequence[Atom]:
        first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        test, body = (_without_effects(program_of(op.params[name])) for name in ("cond_jaxpr", "body_jaxpr"))
        if test.out_avals[0].shape:  # under vmap, each example stops in its own time
            return self._record(op, args)

        def count(*values: Any) -> Any:
            step = lambda state: (state[0] + 1, body.run(*values[first:second], *state[1]))
            goes_on = lambda state: test.run(*values[:first], *state[1])[0]
            return lax.while_loop(goes_on, step, (0, [*values[second:]]))[0]

        length = int(self.value(self._helper(op, "count", count, args)[0]))
        loop = _Loop(op, body, args[first:second], False)
        return self._stretch(loop, range(length), args[second:], ()) if length else args[second:]

    def _stretch(
        self, loop: _Loop, numbers: range, state: Sequence[Atom], xs: Sequence[Atom], whole: bool = True
    ) -> Sequence[Atom]:
        """The state after these iterations, and then what they emit, stacked."""
        name = (self._iterations, loop.op, numbers)
        if name not in self._opened and not (whole and len(self._ops) < _CROWDED):
            return self._closed(loop, len(numbers), state, xs, name)
        size = next(_FAN**power for power in itertools.count() if _FAN ** (power + 1) >= len(numbers))
        parts = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        cut = jnp.unstack if size == 1 else lambda x: lax.split(x, [*map(len, parts)])
        pieces = [self._helper(loop.op, "cut", cut, [x]) for x in xs]
        emitted = {}
        for index in range(len(parts))[:: -1 if loop.reverse else 1]:
            given = [piece[index] for piece in pieces]
            if size == 1:
                results = self._iterate(loop, numbers[index], [*state, *given])
            else:
                results = self._stretch(loop, parts[index], state, given, whole=False)
            state, emitted[index] = results[: len(state)], results[len(state) :]
        join = lambda *ys: jnp.stack(ys) if size == 1 else lax.concatenate(ys, 0)
        columns = zip(*(emitted[index] for index in range(len(parts))))
        return [*state, *(self._helper(loop.op, ("join", size), join, ys)[0] for ys in columns)]

    def _iterate(self, loop: _Loop, number: int, args: Sequence[Atom]) -> Sequence[Atom]:
        outer = self._iterations
        self._iterations = (*outer, (loop.op, number))
        results = self._unroll(loop.body, [*loop.consts, *args])
        self._iterations = outer
        return results

    def _closed(
        self, loop: _Loop, length: int, state: Sequence[Atom], xs: Sequence[Atom], name: Hashable
    ) -> Sequence[Atom]:
        fixed, carried, body = len(loop.consts), len(state), _without_effects(loop.body)

        def run(*values: Any) -> Any:
            def step(carry: Sequence[Any], rows: Sequence[Any]) -> Any:
                results = body.run(*values[:fixed], *carry, *rows)
                return results[:carried], results[carried:]

            return lax.scan(step, [*values[fixed : fixed + carried]], values[fixed + carried :], length, loop.reverse)

        return self._helper(loop.op, length, run, [*loop.consts, *state, *xs], name)

    def _helper(
        self, op: Op, purpose: Hashable, function: Callable[..., Any], args: Sequence[Atom], stretch: Hashable = None
    ) -> Sequence[Atom]:
        """Record ``function(*args)`` as a part of ``op``. It is traced once for each purpose and types."""
        avals = tuple(atom.aval for atom in args)
        if (op, purpose, avals) not in self._helpers:
            self._helpers[op, purpose, avals] = stage(function, *avals)[0]
        start, source = len(self._ops), self._placed(op, (), (), stretch).source
        results = splice(self._ops, self._helpers[op, purpose, avals], args, source)
        self.evaluate(self._ops[start:])
        return results


def _without_effects(program: Program) -> Program:
    """Only those effects stay whose results are needed."""
    if _without_effects not in program.memo:
        program.memo[_without_effects] = needed_for(program, program.outputs)
    return program.memo[_without_effects]


def _has_rules(op: Op) -> bool:
    target = op.params.get(registry.OWNER_PARAM)
    return op.params["call"].config is not None if target is None else bool(target.rules)
