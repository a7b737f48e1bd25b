"""Finding the sums of half-precision cotangents in a reverse program, and which of them are long.

Cotangents that are added to, scaled or moved into each other form an *accumulator*, also across calls, branches and
the carries of loops.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.nests import Nest
from ..ir.program import Atom, Op, Program, Var
from ..ir.traits import BARRIERS, JOINS, PRODUCTS, READS, REARRANGEMENTS, SUMS
from ..ir.types import is_half

_SCALINGS_AND_MOVES = (
    (REARRANGEMENTS - {"iota"})
    | READS
    | JOINS
    | {"mul", "div", "neg", "select_n", "copy", "pvary", "dynamic_update_slice"}
)
# One op that sums no more terms than this loses about as little as rounding its result does.
_FEW_TERMS = 4
# A partial sum that a product reads, as a residual stream's is at every layer, is in memory, where float32 would cost
# traffic. It is widened only if it is added to more often than this.
_MOST_STREAM_ADDITIONS = 256


def _terms(op: Op) -> Any:
    """How many elements of its last summed operand ``op`` may add into one, or ``None`` if it is no such op."""
    params = op.params
    if op.name == "reduce_sum":
        return math.prod(op.inputs[0].aval.shape[axis] for axis in params["axes"])
    if op.name == "cumsum":
        return op.inputs[0].aval.shape[params["axis"]]
    if op.name == "reduce_window_sum":
        return math.prod(params["window_dimensions"])
    if op.name == "select_and_scatter_add":
        return math.prod(-(-size // step) for size, step in zip(params["window_dimensions"], params["window_strides"]))
    if op.name == "scatter-add":
        batch = params["dimension_numbers"].scatter_indices_batching_dims
        windows = (size for axis, size in enumerate(op.inputs[1].aval.shape[:-1]) if axis not in batch)
        return 1 if params["unique_indices"] else math.prod(windows)
    return None


def _only_scales_or_moves(op: Op) -> bool:
    if op.body is not None or len({atom.aval.dtype for atom in (*op.inputs, *op.outputs) if is_half(atom.aval)}) != 1:
        return False
    if op.name == "broadcast_in_dim":
        return op.inputs[0].aval.size == op.outputs[0].aval.size
    if op.name == "convert_element_type":
        return is_half(op.inputs[0].aval)
    if op.name == "scatter":
        return op.params["update_jaxpr"] is None
    return op.name in _SCALINGS_AND_MOVES and op.params.get("out_dtype") is None


@dataclasses.dataclass(frozen=True)
class Crossing:
    """An op that holds programs. By position, a variable of its own stands for each value that crosses in or out."""

    nest: Nest
    bodies: Sequence[Accumulators]
    inputs: Mapping[int, Atom]
    outputs: Mapping[int, Atom]


def _read_by_products(program: Program) -> set[Atom]:
    if _read_by_products not in program.memo:
        found = program.memo[_read_by_products] = set[Atom]()
        for op in reversed(program.ops):
            if op.name in PRODUCTS or (op.name in ("reshape", "transpose") and op.outputs[0] in found):
                found.update(op.inputs)
            elif (nest := Nest.of(op)) is not None:
                for body in nest.bodies:
                    pairs = zip(op.inputs[nest.first :], body.inputs)
                    found.update(atom for atom, var in pairs if var in _read_by_products(body))
    return program.memo[_read_by_products]


class Accumulators:
    """The accumulators of a program, as disjoint sets of its variables."""

    @staticmethod
    def of(program: Program, linear: Sequence[bool], streams: bool) -> Accumulators:
        """``linear`` marks the inputs that are cotangents. Only with ``streams`` do those count that products read."""
        key = (Accumulators, streams, *linear)
        if key not in program.memo:
            program.memo[key] = Accumulators(program, linear, streams)
        return program.memo[key]

    def __init__(self, program: Program, linear: Sequence[bool], streams: bool) -> None:
        self.program, self._streams = program, streams
        self.members: set[Op] = set()  # the ops that add, scale or move an accumulator's values
        self.nests: dict[Op, Crossing] = {}
        self._linear: set[Atom] = {var for var, flag in zip(program.inputs, linear, strict=True) if flag}
        self._left_out = set() if streams else {*_read_by_products(program)}
        self._parents: dict[Atom, Atom] = {}
        self._additions: dict[Atom, float] = {}
        for op in program.ops:
            if not self._linear.isdisjoint(op.inputs):
                self._include(op)

    def containing(self, atom: Atom) -> Atom | None:
        """The variable that stands for the accumulator of ``atom``, if it is in one."""
        if atom not in self._linear or not is_half(atom.aval) or atom in self._left_out:
            return None
        while (parent := self._parents.get(atom)) is not None:
            self._parents[atom] = self._parents.get(parent, parent)
            atom = parent
        return atom

    def is_long(self, accumulator: Atom) -> bool:
        return self._additions.get(accumulator, 0) > (_MOST_STREAM_ADDITIONS if self._streams else 1)

    def _join(self, atoms: Sequence[Atom], additions: float = 0) -> None:
        roots = [root for root in dict.fromkeys(map(self.containing, atoms)) if root is not None]
        if roots:
            self._additions[roots[0]] = additions + sum(self._additions.pop(root, 0) for root in roots)
            self._parents.update(dict.fromkeys(roots[1:], roots[0]))

    def _include(self, op: Op) -> None:
        if (nest := Nest.of(op)) is not None:
            self._include_nest(op, nest)
        elif op.name in BARRIERS:
            for operand, result in zip(op.inputs, op.outputs):
                self._linear.update([result] if operand in self._linear else ())
                self._join([operand, result])
        else:
            self._linear.update(op.outputs)
            if op.outputs and is_half(op.outputs[0].aval):
                self._include_half(op)

    def _include_half(self, op: Op) -> None:
        if (terms := _terms(op)) is not None:
            buffers = op.inputs[:1] if op.name == "scatter-add" else ()
            is_few = isinstance(terms, int) and terms <= _FEW_TERMS
            self._join([*buffers, *op.outputs], len(buffers) if is_few else math.inf)
            self.members.add(op)
        elif op.name in SUMS or _only_scales_or_moves(op):
            self._join([*op.inputs, *op.outputs], op.name in SUMS)
            self.members.add(op)

    def _include_nest(self, op: Op, nest: Nest) -> None:
        bodies = _within(nest, [atom in self._linear for atom in op.inputs[nest.first :]], self._streams)
        for body in bodies:
            self._linear.update(var for var, atom in zip(op.outputs, body.program.outputs) if atom in body._linear)

        def crossing(outside: Sequence[Atom], entry: int | None, exit: int | None) -> Var:
            """Apart from those outside, so that a product which reads only the total leaves the sum inside alone."""
            var = Var(outside[0].aval)
            self._linear.update([var] if not self._linear.isdisjoint(outside) else ())
            for body in bodies:
                ends = ((body.program.inputs, entry), (body.program.outputs, exit))
                self._left_out.update(var for atoms, i in ends if i is not None and atoms[i] in body._left_out)
            self._join([var, *outside])
            return var

        operands = op.inputs[nest.first :]
        if nest.carried is None:
            inputs = {i: crossing([atom], i, None) for i, atom in enumerate(operands)}
            outputs = {i: crossing([var], None, i) for i, var in enumerate(op.outputs)}
        else:
            inputs, outputs = {}, {}
            for result, index in enumerate(nest.carried):
                self._linear.update([op.outputs[result]] if operands[index] in self._linear else ())  # after no step
                inputs[index] = outputs[result] = crossing([op.outputs[result], operands[index]], index, result)
        self.nests[op] = Crossing(nest, bodies, inputs, outputs)
        steps = max(nest.steps, 1) if isinstance(nest.steps, int) else 2**31
        for body in bodies:
            entering, leaving = body._meeting(body.program.inputs, inputs), body._meeting(body.program.outputs, outputs)
            for root in entering | leaving:
                additions = body._additions.get(root, 0) * (steps if root in entering and root in leaving else 1)
                self._join([*entering.get(root, ()), *leaving.get(root, ())], additions)

    def _meeting(self, atoms: Sequence[Atom], outside: Mapping[int, Atom]) -> dict[Atom, list[Atom]]:
        """For each accumulator among ``atoms``, the values outside the program that belong to it."""
        found: dict[Atom, list[Atom]] = {}
        for index, atom in outside.items():
            if (root := self.containing(atoms[index])) is not None:
                found.setdefault(root, []).append(atom)
        return found


def _within(nest: Nest, linear: list[bool], streams: bool) -> list[Accumulators]:
    """Those of each body. A loop's carry is a cotangent if it becomes one at any step."""
    while True:
        found = [Accumulators.of(body, linear, streams) for body in nest.bodies]
        results = zip(nest.carried or (), nest.bodies[0].outputs)
        more = [index for index, atom in results if atom in found[0]._linear and not linear[index]]
        if not more:
            return found
        linear = [flag or index in more for index, flag in enumerate(linear)]
