"""Summing half-precision cotangents in float32.

A bfloat16 sum of ones stops at 256, and transposes sum all the time: for a broadcast, a gather, a weight that is used
often, a loop. This pass rewrites a finished reverse program, so it serves every rule, those of users included. Each
long accumulator becomes *wide*, which is float32, throughout.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .. import _compat
from ..ir.caches import RecentCache
from ..ir.nests import in_dtype_of
from ..ir.program import Atom, Op, Program, Var, splice
from ..ir.read import inner_programs
from ..ir.stage import stage
from ..ir.traits import BARRIERS, SUMS
from ..ir.types import is_half, on_mesh_of
from .accumulators import Accumulators, Crossing
from .derivatives import Adjoint

_recent_ops = RecentCache(1024)


def with_float32_sums(adjoint: Adjoint) -> Adjoint:
    reverse = adjoint.reverse
    if not _has_halves(reverse):
        return adjoint
    linear = [False] * len(adjoint.residuals) + [True] * len(adjoint.seeds)
    for streams in (True, False):
        reverse = _widened(Accumulators.of(reverse, linear, streams), {}, {})
    return adjoint if reverse is adjoint.reverse else dataclasses.replace(adjoint, reverse=reverse)


def _has_halves(program: Program) -> bool:
    if _has_halves not in program.memo:
        program.memo[_has_halves] = any(
            any(is_half(var.aval) for var in op.outputs) or any(map(_has_halves, inner_programs(op)))
            for op in program.ops
        )
    return program.memo[_has_halves]


def _widened(found: Accumulators, wide_inputs: Mapping[int, bool], wide_outputs: Mapping[int, bool]) -> Program:
    """The program with float32 sums. For the positions given, the op around it has decided which are wide."""
    program, key = found.program, (found, *wide_inputs.items(), None, *wide_outputs.items())
    if key in program.memo:
        return program.memo[key]
    decided = {found.containing(program.inputs[index]): flag for index, flag in wide_inputs.items()}
    decided |= {found.containing(program.outputs[index]): flag for index, flag in wide_outputs.items()}

    def is_wide(atom: Atom) -> bool:
        accumulator = found.containing(atom)
        return accumulator is not None and decided.get(accumulator, found.is_long(accumulator))

    copy = _Copy()
    inputs = [copy.input(var, wide_inputs.get(index, False)) for index, var in enumerate(program.inputs)]
    for op in program.ops:
        if op in found.nests:
            _add_nest(copy, op, found.nests[op], is_wide)
        elif op.name in BARRIERS and any(map(is_wide, op.outputs)):
            copy.add(op, list(map(is_wide, op.outputs)), op.bind)
        elif op in found.members and any(map(is_wide, [*op.outputs, *(op.inputs if op.name in SUMS else ())])):
            copy.add(op, [is_half(atom.aval) for atom in op.inputs], functools.partial(_in_float32, op))
            copy.round([var for var in op.outputs if not is_wide(var)], op.source)
        elif op.name == "convert_element_type" and is_wide(op.inputs[0]):  # a float32 weight's gradient is not rounded
            copy.add(op, [True], op.bind)
        else:
            copy.keep(op)
    outputs = [copy.read(atom, wide_outputs.get(index, False)) for index, atom in enumerate(program.outputs)]
    program.memo[key] = Program(inputs, copy.ops, outputs) if copy.has_changed else program
    return program.memo[key]


def _add_nest(copy: "_Copy", op: Op, crossing: Crossing, is_wide: Callable[[Atom], bool]) -> None:
    nest = crossing.nest
    entering, leaving = ({i: is_wide(var) for i, var in each.items()} for each in (crossing.inputs, crossing.outputs))
    bodies = tuple(_widened(body, entering, leaving) for body in crossing.bodies)
    changed = [new for new, old in zip(bodies, nest.bodies) if new is not old]
    if not changed:
        copy.keep(op)
        return
    widths = [entering.get(index - nest.first, False) for index in range(len(op.inputs))]
    copy.add(op, widths, functools.partial(nest.rebuilt, bodies), owner=changed[0])
    copy.round(
        [op.outputs[index] for index, flag in leaving.items() if flag and not is_wide(op.outputs[index])], op.source
    )


def _in_float32(op: Op, *args: Any) -> Any:
    if op.name == "convert_element_type":
        return _compat.convert(args[0], jnp.float32, op.params["weak_type"])
    if op.name != "scatter-add":
        return op.bind(*args)
    options = {name: value for name, value in op.params.items() if not name.startswith("update_")}
    return lax.scatter_add(*args, **options)  # the op's own addition is typed


class _Copy:
    """A copy of a program, in which a half-precision value may be at hand as it was, wide, or both."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._names: dict[tuple[Atom, bool], Atom] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self._names)

    def input(self, var: Var, is_wide: bool) -> Var:
        if not is_wide:
            return var
        self._names[var, True] = new = Var(var.aval.update(dtype=jnp.dtype(jnp.float32)))
        return new

    def read(self, atom: Atom, is_wide: bool, source: Any = None) -> Atom:
        if (atom, is_wide) not in self._names:
            other = self._names.get((atom, not is_wide), atom)
            if other is atom and not is_wide:
                return atom
            aval = atom.aval.update(dtype=jnp.dtype(jnp.float32)) if is_wide else atom.aval
            with on_mesh_of(aval):
                conversion = _staged(functools.partial(in_dtype_of, aval=aval), [other], aval)
            (self._names[atom, is_wide],) = splice(self.ops, conversion, [other], source)
        return self._names[atom, is_wide]

    def round(self, variables: Sequence[Var], source: Any) -> None:
        """Let go of the wide form of these, so that only the narrow one need be in memory."""
        for var in variables:
            self.read(var, False, source)
            del self._names[var, True]

    def keep(self, op: Op) -> None:
        self.ops.append(op.rewired([self.read(atom, False, op.source) for atom in op.inputs], op.outputs))

    def add(self, op: Op, widths: Sequence[bool], function: Callable[..., Any], owner: Program | None = None) -> None:
        """Append ``function`` in place of ``op``, on its operands, of which ``widths`` marks the wide ones."""
        inputs = [self.read(atom, is_wide, op.source) for atom, is_wide in zip(op.inputs, widths)]
        with op.eqn.ctx.manager:
            replacement = _staged(function, inputs, (op.eqn.primitive, op.eqn.ctx, *op.params.items()), owner)
        for old, new in zip(op.outputs, splice(self.ops, replacement, inputs, op.source), strict=True):
            self._names[old, is_half(old.aval) and not is_half(new.aval)] = new


def _staged(
    function: Callable[..., Any], inputs: Sequence[Atom], name: Hashable, owner: Program | None = None
) -> Program:
    """Remembered, so that outside ``jit`` nothing compiles twice. A loop or a call lives as long as its body."""
    avals = tuple(atom.aval for atom in inputs)
    key = (name, avals, _compat.trace_context())
    program = _recent_ops.get(key) if owner is None else owner.memo.get(key)
    if program is None:
        program, _ = stage(function, *avals, inline=False)
        if owner is None:
            _recent_ops.put(key, program)
        else:
            owner.memo[key] = program
    return program
