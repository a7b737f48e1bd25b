"""Recognising ``Σₖ f(λₖ) uₖ vₖᴴ`` over the vectors of one ``eigh`` or ``svd``, however it is spelled.

Such a sum is a product that contracts the *spectral axis* of two chains. A chain starts at the vectors and treats
every vector alike, linearly, except that it may scale each by a weight, and keep or reorder some.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...ir.axes import REARRANGING, Labels, backwards, forwards, is_elementwise, labelled
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program, Var
from ...ir.stage import stage
from ...numerics.matrices import on_diagonal

# Batch axes are labelled by their positions in the factorisation.
SPECTRAL = "spectral"
# For each factorisation: which result holds the values, and the spectral axis of those that hold vectors.
FACTORISATIONS = {"eigh": (1, {0: -1}), "svd": (0, {1: -1, 2: -2})}
# Ops that change some elements of their first operand, and leave each in its place.
_OVERWRITES = frozenset({"scatter", "scatter-add", "scatter-mul", "dynamic_update_slice"})
_LONGEST_CHAIN = 16
_DEEPEST_WEIGHT = 64

Places = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Weight:
    atom: Atom = dataclasses.field(compare=False)
    labels: Labels
    order: tuple[int, ...]  # which value each position along its spectral axis belongs to
    is_divisor: bool
    is_diagonal: bool  # it is used as the diagonal of a matrix
    is_conjugated: bool  # `Chain.conjugates`, at the step where it comes in


@dataclasses.dataclass(frozen=True)
class ChainLink:
    """One op that a chain passes through."""

    op: Op
    position: int  # of the chain among the op's operands
    weight: Weight | None = None  # the other operand, if it varies along the spectral axis


@dataclasses.dataclass(frozen=True)
class Chain:
    factorisation: Op
    result: int  # the one that it starts at
    labels: Labels
    order: tuple[int, ...]
    steps: tuple[ChainLink, ...] = ()

    @property
    def starts_with_rows(self) -> bool:
        return FACTORISATIONS[self.factorisation.name][1][self.result] == -2

    @property
    def conjugates(self) -> bool:
        """Whether it ends at the conjugates of the vectors. A result with vectors for rows holds those already."""
        return (self.starts_with_rows + sum(step.op.name == "conj" for step in self.steps)) % 2 == 1

    @property
    def weights(self) -> list[Weight]:
        return [step.weight for step in self.steps if step.weight]

    @property
    def held(self) -> list[Atom]:
        """Its other operands."""
        steps = (step for step in self.steps if not step.weight)
        return [atom for step in steps for i, atom in enumerate(step.op.inputs) if i != step.position]

    def detached(self) -> Chain:
        """A copy that keeps none of the program's constants alive."""

        def detach(step: ChainLink) -> ChainLink:
            weight = step.weight and dataclasses.replace(step.weight, atom=Var(step.weight.atom.aval))
            return ChainLink(without_operands(step.op), step.position, weight)

        steps = tuple(map(detach, self.steps))
        return dataclasses.replace(self, factorisation=without_operands(self.factorisation), steps=steps)

    def run(self, vectors: Any, weights: Sequence[Any], held: Sequence[Any]) -> Any:
        remaining_weights, remaining_held = iter(weights), iter(held)
        for step in self.steps:
            others = [next(remaining_weights if step.weight else remaining_held) for _ in step.op.inputs[1:]]
            if step.weight and step.weight.is_diagonal:
                others = [jnp.where(on_diagonal(others[0]), others[0], 0)]
            vectors = step.op.bind(*others[: step.position], vectors, *others[step.position :])
        return vectors


def without_operands(op: Op) -> Op:
    return op.rewired([Var(atom.aval) for atom in op.inputs], op.outputs)


def find_chains(op: Op, graph: Graph) -> list[Chain] | None:
    """The two chains whose spectral axes a ``dot_general`` contracts."""
    if graph.program.names.isdisjoint(FACTORISATIONS):
        return None
    found: dict[Atom, Chain | None] = {}
    first, second = (_chain(atom, graph, found, _LONGEST_CHAIN) for atom in op.inputs)
    if first is None or second is None or (first.factorisation, first.order) != (second.factorisation, second.order):
        return None
    contracted, batch = (
        {(first.labels[i], second.labels[j]) for i, j in zip(*pairs)} for pairs in op.params["dimension_numbers"]
    )
    a = first.factorisation.inputs[0]
    is_batched = all((axis, axis) in batch | contracted for axis in _batch_labels(a) if axis is not None)
    is_sesquilinear = a.aval.dtype.kind != "c" or first.conjugates != second.conjugates
    is_thin = max(first.order) < min(a.aval.shape[-2:])
    is_sum = (SPECTRAL, SPECTRAL) in contracted
    return [first, second] if is_sum and is_batched and is_sesquilinear and is_thin else None


def _batch_labels(a: Atom) -> Labels:
    return labelled(a, range(a.aval.ndim - 2))


def _chain(atom: Atom, graph: Graph, found: dict[Atom, Chain | None], depth: int) -> Chain | None:
    op = graph.producer(atom)
    op = op and (_as_one_product(op, graph) or op)
    if op is None or depth == 0 or atom not in graph.active:
        return None
    if atom not in found:
        if op.name in FACTORISATIONS:
            found[atom] = _start(op, atom)
        else:
            earlier = ((i, _chain(op.inputs[i], graph, found, depth - 1)) for i in _linear_positions(op))
            found[atom] = next(filter(None, (chain and _extended(chain, op, i, graph) for i, chain in earlier)), None)
    return found[atom]


def _as_one_product(op: Op, graph: Graph) -> Op | None:
    """Later versions of JAX scale a complex array by a real one part by part. This is the op that amounts to."""
    real, imag = (graph.producer(x, "mul", "div") for x in op.inputs) if op.name == "complex" else (None, None)
    if real is None or imag is None or real.name != imag.name:
        return None
    for position in (0, 1) if real.name == "mul" else (0,):
        first, second = graph.producer(real.inputs[position], "real"), graph.producer(imag.inputs[position], "imag")
        scale = real.inputs[1 - position]
        if first and second and first.inputs[0] is second.inputs[0] and scale is imag.inputs[1 - position]:
            apply = jnp.multiply if real.name == "mul" else jnp.divide
            body, _ = stage(apply, first.inputs[0].aval, scale.aval)
            return Op(real.name, [first.inputs[0], scale], op.outputs, {}, op.source, op.eqn, body)
    return None


def _start(op: Op, atom: Atom) -> Chain | None:
    result = list(op.outputs).index(atom)  # type: ignore[arg-type]
    axis = FACTORISATIONS[op.name][1].get(result)
    is_static = all(isinstance(size, int) and size for size in op.inputs[0].aval.shape[-2:])
    if axis is None or not is_static or op.params["subset_by_index"] is not None:
        return None
    labels = (*_batch_labels(op.inputs[0]), *([None, SPECTRAL] if axis == -1 else [SPECTRAL, None]))
    return Chain(op, result, labels, tuple(range(atom.aval.shape[axis])))


def _linear_positions(op: Op) -> Sequence[int]:
    if op.name in ("mul", "dot_general"):
        return (0, 1)
    if op.name == "convert_element_type":  # not to a real or an integer
        before, after = op.inputs[0].aval.dtype, op.outputs[0].aval.dtype
        return (0,) if after.kind == "c" or (after.kind == "f" and before.kind == "f") else ()
    return (0,) if op.name in REARRANGING - {"pad"} or op.name in ("div", "conj", "neg", "copy") else ()


def _kept(op: Op, axis: int) -> slice:
    """What a ``slice`` or ``rev`` keeps along an axis."""
    if op.name == "rev":
        return slice(None, None, -1 if axis in op.params["dimensions"] else 1)
    strides = op.params["strides"]
    return slice(op.params["start_indices"][axis], op.params["limit_indices"][axis], strides and strides[axis])


def _with_spectral(labels: Labels, axis: int) -> Labels:
    return (*labels[:axis], SPECTRAL, *labels[axis + 1 :])


def _extended(chain: Chain, op: Op, position: int, graph: Graph) -> Chain | None:
    labels, order, axis = forwards(op, position, chain.labels), chain.order, chain.labels.index(SPECTRAL)
    if labels is None:
        return None
    weight = None
    if op.name in ("slice", "rev"):
        labels, order = _with_spectral(labels, axis), order[_kept(op, axis)]
    elif len(op.inputs) == 2:
        other, is_diagonal = op.inputs[1 - position], False
        their_labels = backwards(op, 1 - position, labels) or ()
        if op.name == "dot_general" and SPECTRAL not in labels:
            found = _diagonal_operand(op, position, axis, their_labels, graph)
            if found is None:
                return None
            (other, their_labels), is_diagonal = found, True
            labels = _with_spectral(labels, op.outputs[0].aval.ndim - 1 if position == 0 else len(their_labels) - 2)
        if SPECTRAL in their_labels and (is_diagonal or _varies(other, their_labels.index(SPECTRAL), graph)):
            if op.name == "dot_general" and op.params["dimension_numbers"][0][0] and not is_diagonal:
                return None
            weight = Weight(other, their_labels, order, op.name == "div", is_diagonal, chain.conjugates)
    if SPECTRAL not in labels or len(order) < 2:
        return None
    return dataclasses.replace(chain, labels=labels, order=order, steps=(*chain.steps, ChainLink(op, position, weight)))


def _varies(atom: Atom, axis: int, graph: Graph) -> bool:
    while (op := graph.producer(atom, "broadcast_in_dim")) is not None:
        labels = backwards(op, 0, _with_spectral((None,) * atom.aval.ndim, axis)) or ()
        if SPECTRAL not in labels:
            return False
        atom, axis = op.inputs[0], labels.index(SPECTRAL)
    return True


def _diagonal_operand(op: Op, position: int, axis: int, labels: Labels, graph: Graph) -> tuple[Atom, Labels] | None:
    """If the chain is multiplied by what ``jnp.diag`` makes, the matrix that its diagonal was selected from."""
    (contracted, batch), other = op.params["dimension_numbers"], op.inputs[1 - position]
    select = graph.producer(other, "select_n")
    is_matrix_product = tuple(batch[1 - position]) == tuple(range(other.aval.ndim - 2))
    if select is None or len(select.inputs) != 3 or not is_matrix_product or tuple(contracted[position]) != (axis,):
        return None
    which, zeros, size = graph.constant(select.inputs[0]), graph.constant(select.inputs[1]), other.aval.shape[-1]
    if which is None or zeros is None or zeros.any() or which.shape[-2:] != (size, size):
        return None
    if not (which == np.eye(size, dtype=bool)).all():
        return None
    spread = select.inputs[2]
    return spread, _with_spectral(labels, spread.aval.ndim - (2 if _varies(spread, spread.aval.ndim - 2, graph) else 1))


class WeightsProgram:
    """Builds a program from ``(values, *leaves)`` to the weights.

    Each weight must be a function of its own value, and of leaves that are constant or the same for all values.
    """

    def __init__(self, factorisation: Op, graph: Graph) -> None:
        self._graph = graph
        self._values = factorisation.outputs[FACTORISATIONS[factorisation.name][0]]
        self._values_labels = (*_batch_labels(factorisation.inputs[0]), SPECTRAL)
        self._start = Var(self._values.aval)
        self._ops: list[Op] = []
        self._copies: dict[Any, Atom | None] = {}
        self.leaves: dict[Atom, Var] = {}

    def build(self, weights: Sequence[Weight]) -> Program | None:
        found = [self._copy(w.atom, w.labels, tuple(enumerate(w.order)), _DEEPEST_WEIGHT) for w in weights]
        outputs = [atom for atom in found if atom is not None]
        return Program([self._start, *self.leaves.values()], self._ops, outputs) if found == outputs else None

    def _copy(self, atom: Atom, labels: Labels, places: Places, depth: int) -> Atom | None:
        """``places`` pairs positions along the spectral axis of ``atom`` with the values that they must come from."""
        if atom is self._values and labels == self._values_labels:
            return self._start if all(place == value for place, value in places) else None
        # An axis with no label runs over the elements of one vector, which must all get the same weight.
        is_uniform = all(label is not None or size == 1 for label, size in zip(labels, atom.aval.shape))
        if is_uniform and (atom not in self._graph.active or SPECTRAL not in labels):
            return self.leaves.setdefault(atom, Var(atom.aval))
        op, key = self._graph.producer(atom), (atom, labels, places)
        if op is None or depth == 0 or op.has_effects:
            return None
        if key not in self._copies:
            if op.name in _OVERWRITES and is_uniform:
                self._copies[key] = self._copy_overwrite(op, labels, places, depth)
            elif op.name in REARRANGING or is_elementwise(op):
                self._copies[key] = self._copy_op(op, labels, places, depth)
        return self._copies.get(key)

    def _copy_overwrite(self, op: Op, labels: Labels, places: Places, depth: int) -> Atom | None:
        """As in ``values.at[k:].set(0)``: what is written must be constant."""
        operand, *rest = op.inputs
        is_constant = self._graph.active.isdisjoint(rest)
        if not is_constant or (copied := self._copy(operand, labels, places, depth - 1)) is None:
            return None
        return self._append(op, [copied, *(self.leaves.setdefault(atom, Var(atom.aval)) for atom in rest)])

    def _copy_op(self, op: Op, labels: Labels, places: Places, depth: int) -> Atom | None:
        inputs = []
        for position, operand in enumerate(op.inputs):
            before = backwards(op, position, labels) if operand.aval.shape else ()
            if before is not None and op.name in ("slice", "rev") and SPECTRAL in labels:
                axis = labels.index(SPECTRAL)
                kept = range(operand.aval.shape[axis])[_kept(op, axis)]
                before, places = _with_spectral(before, axis), tuple((kept[place], value) for place, value in places)
            copied = None if before is None else self._copy(operand, before, places, depth - 1)
            if copied is None:
                return None
            inputs.append(copied)
        return self._append(op, inputs)

    def _append(self, op: Op, inputs: Sequence[Atom]) -> Atom:
        self._ops.append(op.rewired(inputs, [Var(op.outputs[0].aval)]))
        return self._ops[-1].outputs[0]
