"""One cheap pass over a program, to find the few ops whose formulas are worth expanding in series."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...ir.graph import Graph
from ...ir.program import Atom, Const, Op
from ...ir.structure import scalar_constant
from ...ir.traits import VIEWS
from .operations import SWITCHES, elementwise_name

UNCHANGED = VIEWS | {"pvary", "copy"}
# How many ops a formula may put between a switch and the op where it meets another. This keeps the pass linear.
_REACH = 12

Distances = dict[Any, int]  # from the `Survey.numbers` of some values, in ops


def name_in_formula(op: Op) -> str | None:
    """One of ``EXPANDABLE`` or ``UNCHANGED``, or ``reduce_sum`` for a sum or an inner product."""
    if op.name == "dot_general":
        (summed, _), (batch, _) = op.params["dimension_numbers"]
        dtype = op.outputs[0].aval.dtype
        is_inner = all(x.aval.ndim == len(summed) + len(batch) and x.aval.dtype == dtype for x in op.inputs)
        return "reduce_sum" if is_inner else None
    return op.name if op.name in UNCHANGED or op.name == "reduce_sum" else elementwise_name(op)


@dataclasses.dataclass(slots=True)
class _Sources:
    """The active values that a value is made from by elementwise ops."""

    all: Distances
    switched: Distances  # by way of a switch: pairs of the value and that switch
    rooted: Distances  # the square roots themselves


class Survey:
    """The ops where switches on one value meet, and those that follow a square root."""

    def __init__(self, graph: Graph) -> None:
        self.numbers: dict[Atom, int] = {}  # equal for values that are computed alike, and seldom otherwise
        self.joins: dict[Op, set[int]] = {}  # with the numbers of those switches
        self.after_roots: dict[Op, set[int]] = {}  # with the numbers of those roots
        self._sources: dict[Atom, _Sources] = {}
        self._averaging: set[int] = set()  # `max` and `min` average their slopes, so can disagree with themselves
        if any(op.name in SWITCHES or op.name in ("sqrt", "custom_jvp_call") for op in graph.program.ops):
            for op in graph.program.ops:
                number = hash((op.name, op.params.get("start_indices"), *map(self.number, op.inputs)))
                self.numbers.update((var, number + index) for index, var in enumerate(op.outputs))
                self._visit(op, graph)

    def number(self, atom: Atom) -> int:
        # A constant is not read here, since a derivative is reused only while those that were read stay the same.
        return hash(atom.aval.shape) if isinstance(atom, Const) else self.numbers.get(atom, id(atom))

    def _visit(self, op: Op, graph: Graph) -> None:
        if not any(atom in graph.active or atom in self._sources for atom in op.inputs):
            return
        name = name_in_formula(op)
        if name is None:
            return
        operands = [self._sources_of(atom, graph) for atom in op.inputs]
        found = _Sources(
            _further(x.all for x in operands),
            _further(x.switched for x in operands),
            _further(x.rooted for x in operands) if name != "reduce_sum" else {},
        )
        if found.rooted and name not in UNCHANGED:
            self.after_roots[op] = set(found.rooted)
        if met := self._meeting(op, name, operands):
            self.joins[op] = met
        # A value counts as a source of its own, so that a long way from the leaves does not hide it.
        if op.outputs[0] in graph.active:
            found.all[self.numbers[op.outputs[0]]] = 0
        if name in SWITCHES and name not in ("eq", "ne"):
            switch = self.numbers[op.outputs[0]]
            if name in ("max", "min"):
                self._averaging.add(switch)
            found.switched.update(((number, switch), 0) for number, far in found.all.items() if far <= _REACH // 2)
        elif name == "sqrt" and not _has_epsilon(op, graph):
            found.rooted[self.numbers[op.outputs[0]]] = 0
        self._sources[op.outputs[0]] = found

    def _meeting(self, op: Op, name: str, operands: list[_Sources]) -> set[int]:
        met = set()
        for first, second in itertools.permutations(operands, 2):
            others = collections.defaultdict(set)
            for value, switch in second.switched:
                others[value].add(switch)
            for value, switch in first.switched:
                if name in ("max", "min") and value in second.all:
                    met |= {switch, self.numbers[op.outputs[0]]}
                elif any(switch != its or its in self._averaging for its in others.get(value, ())):
                    met.add(switch)
        return met

    def _sources_of(self, atom: Atom, graph: Graph) -> _Sources:
        return self._sources.get(atom) or _Sources({self.number(atom): 0} if atom in graph.active else {}, {}, {})


def _has_epsilon(root: Op, graph: Graph) -> bool:
    """Whether a constant keeps the root from zero, as in every normalisation layer."""
    total = graph.producer(root.inputs[0], "add")
    return total is not None and any(isinstance(x, Const) and scalar_constant(x, graph) for x in total.inputs)


def _further(groups: Iterable[Distances]) -> Distances:
    merged: Distances = {}
    for group in groups:
        for number, distance in group.items():
            if distance < merged.get(number, _REACH):
                merged[number] = distance + 1
    return merged


_surveys: weakref.WeakKeyDictionary[Graph, Survey] = weakref.WeakKeyDictionary()


def survey_of(graph: Graph) -> Survey:
    if graph not in _surveys:
        _surveys[graph] = Survey(graph)
    return _surveys[graph]


def is_repeat(first: Atom, second: Atom, graph: Graph) -> bool:
    """Whether two atoms are computed alike from the same values, as when ``x @ w`` is written twice."""
    survey, pairs, seen = survey_of(graph), [(first, second)], set()
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.aval != b.aval or survey.number(a) != survey.number(b):
            return False
        if isinstance(a, Const) and isinstance(b, Const):
            if not _is_same_constant(a, b):
                return False
            continue
        left, right = graph.producer(a), graph.producer(b)
        if left is None or right is None or not _is_same_op(left, right):
            return False
        pairs += zip(left.inputs, right.inputs)
    return True


def _is_same_constant(a: Const, b: Const) -> bool:
    if a.is_traced or b.is_traced or not isinstance(a.aval.dtype, np.dtype):
        return a.value is b.value
    return np.asarray(a.value).tobytes() == np.asarray(b.value).tobytes()


def _is_same_op(left: Op, right: Op) -> bool:
    if left.name != right.name or len(left.inputs) != len(right.inputs) or left.eqn.effects:
        return False
    try:
        return bool(left.params == right.params)
    except (TypeError, ValueError):  # another library's primitive may have arrays for parameters
        return False
