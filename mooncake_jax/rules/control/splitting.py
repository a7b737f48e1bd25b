"""Splitting a program in two by a checkpoint policy: a first pass that saves some values, and a replay from those.

The split reaches into calls, scans, branches and ``shard_map``. Effects happen in the first pass only.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import Offloadable

from ... import _compat
from ..._compat import Aval
from ...ad.activity import active_variables, bits
from ...ad.context import Context
from ...ir.loops import Loop
from ...ir.nests import inside_mesh, numbered
from ...ir.program import Atom, Op, Program, Var, free_variables, rename, splice
from ...ir.read import CALLS, callee, program_of
from ...ir.scans import scan_like
from ...ir.stage import stage
from ...ir.types import is_differentiable, placeholder
from .divergence import divergent_axes
from .loops.activity import loop_sources
from .policies import CHECKPOINT, Policy, Verdict, holds_checkpoint, memory_space, verdict
from .shard_map import stacked_spec

Flags = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    first: Program  # from the inputs to `(*outputs, *saved)`
    replay: Program  # from `(*inputs that it reads, *saved)` to the outputs that were wanted
    reads: Sequence[int]

    @property
    def saved(self) -> list[Aval]:
        return self.replay.in_avals[len(self.reads) :]

    def run_first(self, *args: Any) -> tuple[list[Any], list[Any]]:
        results = self.first.run(*args)
        count = len(results) - len(self.saved)
        return results[:count], results[count:]

    def run_replay(self, inputs: Any, saved: Sequence[Any]) -> list[Any]:
        """``inputs`` is indexed by position, and needs to hold only those that are read."""
        return self.replay.run(*(inputs[index] for index in self.reads), *saved)


@dataclasses.dataclass(eq=False)
class Splitter:
    """``late`` marks inputs that only the replay has, such as tangents. Nothing that depends on them is saved."""

    policy: Policy | None
    context: Context
    takes_policies: bool = False  # outside any checkpoint: nothing is saved, until one is met that has a policy
    _calls: dict[Any, Split | None] = dataclasses.field(default_factory=dict)  # a shared function is split once

    def program(
        self, program: Program, wanted: Sequence[bool], late: Flags = (), chosen: Mapping[Atom, Verdict] | None = None
    ) -> Split:
        """``chosen`` are values to save whichever op computes them."""
        is_late = active_variables(program, late, self.context.replace(linear=True)) if any(late) else set()
        targets, verdicts = list(compress(program.outputs, wanted)), dict(chosen or {})
        needed = set(targets)
        parts: dict[Op, tuple[Flags, Split]] = {}
        for op in reversed(program.ops):
            used = tuple(var in needed and var not in verdicts for var in op.outputs)
            if not any(used):
                continue
            flags = tuple(atom in is_late for atom in op.inputs)
            if not any(flags) and not _can_open(op) and (found := op.has_effects or verdict(self.policy, op)):
                verdicts.update(dict.fromkeys(compress(op.outputs, used), found))
                continue
            part = self.op(op, used, flags)
            parts[op] = used, part or _repeated(op, used)
            needed.update(op.inputs[index] for index in parts[op][1].reads)
            # An index that rounded otherwise the second time would lead to a branch that has saved nothing.
            if part and op.name == "cond" and not op.params.get("branches_platforms") and not flags[0]:
                verdicts.setdefault(op.inputs[0], True)
        return _assembled(program, targets, parts, {var: verdicts[var] for var in needed.intersection(verdicts)})

    def op(self, op: Op, used: Flags, late: Flags) -> Split | None:
        """The split of an op that holds programs, or ``None`` if it is simply to be repeated."""
        may_save = self.policy is not None or (self.takes_policies and holds_checkpoint(op, with_policy=True))
        if not _can_open(op) or not (may_save or op.has_effects):
            return None
        with op.eqn.ctx.manager:
            return _SPLITS[op.name](self, op, used, late)

    def _call(self, op: Op, used: Flags, late: Flags) -> Split | None:
        body = program_of(callee(op.name, op.params))
        is_placed = op.name == "jit" and _compat.has_placement(op.params)
        key = (op if is_placed else body, used, late)
        if key not in self._calls:
            inner = self.program(body, used, late)

            def call(program: Program, inputs: Sequence[int], outputs: Sequence[bool], *args: Any) -> Sequence[Any]:
                if not is_placed:
                    return jax.jit(lambda *values: program.run(*values))(*args)
                given = [op.params["in_shardings"][index] for index in inputs]
                results = list(compress(op.params["out_shardings"], outputs))
                return _compat.call_placed(op.eqn, program.run, args, given, results)

            first = functools.partial(call, inner.first, range(len(op.inputs)), [True] * len(used))
            replay = functools.partial(call, inner.replay, inner.reads, used)
            self._calls[key] = _staged(op, first, replay, inner.reads) if _divides(op, inner) else None
        return self._calls[key]

    def _checkpoint(self, op: Op, used: Flags, late: Flags) -> Split | None:
        policy = op.params["policy"]
        splitter = Splitter(policy, self.context) if self.takes_policies else self
        inner = splitter.program(program_of(op.params["jaxpr"]), used, late)
        replay = jax.checkpoint(lambda *args: inner.replay.run(*args), policy=policy)
        return _staged(op, inner.first.run, replay, inner.reads) if _divides(op, inner) else None

    def _scan(self, op: Op, used: Flags, late: Flags) -> Split | None:
        loop = Loop.of(op)
        if any(late):
            late = tuple(bool(found & bits(late)) for found in loop_sources(loop, self.context.replace(linear=True))[0])
        wanted, ys = loop.split_outputs(used)
        while True:  # a carried value that a step reads has to be replayed too
            inner = self.program(loop.body, [*wanted, *ys], late)
            widened = [flag or index in inner.reads for flag, index in zip(wanted, loop.carried)]
            if widened == wanted:
                break
            wanted = widened
        if not _divides(op, inner):
            return None
        carried = list(compress(loop.carried, wanted))
        reads = sorted({*inner.reads, *carried})

        def first(*args: Any) -> list[Any]:
            consts, start, xs = loop.split(args)

            def step(carry: Any, row: Any) -> Any:
                results = inner.first.run(*consts, *carry, *row)
                return results[: loop.carry_count], results[loop.carry_count :]

            return jax.tree.leaves(scan_like(op.params, step, start, xs))

        def replay(*args: Any) -> list[Any]:
            inputs = dict(zip(reads, args))

            def step(carry: Any, given: Any) -> Any:
                results = inner.run_replay({**inputs, **dict(zip(carried, carry)), **given[0]}, given[1])
                return results[: len(carried)], results[len(carried) :]

            xs = {index: x for index, x in inputs.items() if index >= loop.carried.stop}
            end, stacks = scan_like(op.params, step, [inputs[index] for index in carried], (xs, args[len(reads) :]))
            return [*compress(end, compress(used, wanted)), *stacks]

        return _staged(op, first, replay, reads)

    def _cond(self, op: Op, used: Flags, late: Flags) -> Split | None:
        branches = [self.program(program_of(jaxpr), used, late[1:]) for jaxpr in op.params["branches"]]
        if not _divides(op, *branches):
            return None
        # The branches share the slots for what they save, as far as the types allow.
        own = [numbered(branch.saved) for branch in branches]
        slots = list(dict.fromkeys(slot for each in own for slot in each))
        reads = sorted({index for branch in branches for index in branch.reads})

        def switch(function: Callable[..., Any], index: Any, *args: Any) -> Any:
            calls = [functools.partial(function, branch, keys, args) for branch, keys in zip(branches, own)]
            return _compat.switch(index, calls, op.params.get("branches_platforms"))

        def first(branch: Split, keys: Sequence[Any], args: Sequence[Any]) -> list[Any]:
            outputs, saved = branch.run_first(*args)
            filled = dict(zip(keys, saved))
            return [*outputs, *(filled[slot] if slot in filled else _filler(slot[0]) for slot in slots)]

        def replay(branch: Split, keys: Sequence[Any], args: Sequence[Any]) -> list[Any]:
            filled = dict(zip(slots, args[len(reads) :]))
            return branch.run_replay(dict(zip(reads, args)), [filled[key] for key in keys])

        halves = functools.partial(switch, first), functools.partial(switch, replay)
        return _staged(op, *halves, [0, *(index + 1 for index in reads)])

    def _shard_map(self, op: Op, used: Flags, late: Flags) -> Split | None:
        params = op.params
        inner = inside_mesh(op, lambda: self.program(program_of(params["jaxpr"]), used, late))
        if not _divides(op, inner):
            return None
        count, saved_specs = len(inner.reads), [stacked_spec(params, aval) for aval in inner.saved]

        def first(*args: Any) -> list[Any]:
            outputs, saved = inner.run_first(*args)
            return [*outputs, *(lax.expand_dims(value, [0]) for value in saved)]

        def replay(*args: Any) -> list[Any]:
            return inner.replay.run(*args[:count], *(lax.squeeze(value, [0]) for value in args[count:]))

        given = (*(params["in_specs"][index] for index in inner.reads), *saved_specs)
        return _staged(
            op,
            _compat.shard_map_like(params, first, params["in_specs"], [*params["out_specs"], *saved_specs]),
            _compat.shard_map_like(params, replay, given, list(compress(params["out_specs"], used))),
            inner.reads,
        )


_SPLITS: dict[str, Callable[..., Split | None]] = {
    **dict.fromkeys(CALLS, Splitter._call),
    CHECKPOINT: Splitter._checkpoint,
    "scan": Splitter._scan,
    "cond": Splitter._cond,
    "shard_map": Splitter._shard_map,
}


def _can_open(op: Op) -> bool:
    # Where devices take different branches, a saved value would be typed as shared although they disagree on it.
    return op.name in _SPLITS and not divergent_axes(op) and not any(_compat.is_ref(atom.aval) for atom in op.inputs)


def _divides(op: Op, *inner: Split) -> bool:
    return op.has_effects or any(split.saved for split in inner)


def _staged(op: Op, first: Callable[..., Any], replay: Callable[..., Any], reads: Sequence[int]) -> Split:
    program, _ = stage(first, *(atom.aval for atom in op.inputs), inline=False)
    given = [*(op.inputs[index].aval for index in reads), *program.out_avals[len(op.outputs) :]]
    return Split(program, stage(replay, *given, inline=False)[0], reads)


def _repeated(op: Op, used: Flags) -> Split:
    inputs = [Var(atom.aval) for atom in op.inputs]
    ops = [op.rewired(inputs, op.outputs)]
    replay = Program(inputs, ops, list(compress(op.outputs, used)))
    return Split(Program(inputs, ops, op.outputs), replay, range(len(inputs)))


def _filler(aval: Aval) -> Any:
    value = placeholder(aval)
    return value if jax.typeof(value).memory_space == aval.memory_space else jax.device_put(value, aval.memory_space)


def _assembled(
    program: Program, targets: Sequence[Atom], parts: Mapping[Op, tuple[Flags, Split]], saved: Mapping[Atom, Verdict]
) -> Split:
    first: list[Op] = []
    replay: list[Op] = []
    names: dict[Atom, Atom] = {}  # what stands for a value in the first pass
    copies: dict[Atom, Atom] = {}  # and in the replay, if that is something else

    def replayed(atom: Atom) -> Atom:
        return copies.get(atom) or names.get(atom, atom)

    for op in program.ops:
        if op in parts:
            used, part = parts[op]
            results = splice(first, part.first, [names.get(atom, atom) for atom in op.inputs])
            given = [*(replayed(op.inputs[index]) for index in part.reads), *results[len(op.outputs) :]]
            names.update(zip(op.outputs, results))
            copies.update(zip(compress(op.outputs, used), splice(replay, part.replay, given)))
        else:
            first.extend(rename([op], names))
        for var in filter(saved.__contains__, op.outputs):
            if is_differentiable(var.aval) and var.aval.dtype.itemsize == 2:
                names[var] = _applied(first, op, _rounded, names.get(var, var))
            if isinstance(move := saved[var], Offloadable):
                away = _applied(first, op, jax.device_put, names.get(var, var), memory_space(move.dst))
                copies[var] = _applied(replay, op, jax.device_put, away, memory_space(move.src))

    results = list(map(replayed, targets))
    read, positions = free_variables(replay, results), {var: index for index, var in enumerate(program.inputs)}
    reads = sorted(positions[var] for var in read if var in positions)
    inputs, kept = [program.inputs[index] for index in reads], [var for var in read if var not in positions]
    outputs = [*(names.get(atom, atom) for atom in program.outputs), *kept]
    return Split(Program(program.inputs, first, outputs), Program([*inputs, *kept], replay, results), reads)


def _applied(ops: list[Op], near: Op, function: Callable[..., Any], atom: Atom, *static: Any) -> Atom:
    with near.eqn.ctx.manager:
        program, _ = stage(lambda x: function(x, *static), atom.aval)
    return splice(ops, program, [atom], near.source)[0]


def _rounded(x: Any) -> Any:
    """XLA may keep extra bits of a half-precision value for the first pass, which the replay would not have."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
