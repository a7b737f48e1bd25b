"""Finding attention in a program: a product, a scale, a bias, a mask, a softmax, dropout and another product."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ad.registry import label
from ...ir.graph import Graph
from ...ir.products import sides
from ...ir.program import Atom, Op
from ...ir.traits import PRODUCTS, SELECTS, VIEWS
from ...ir.views import View
from .softmax import before_subtracting_peak, is_real, softmax_logits

_LONGEST_CHAIN = 10


@dataclasses.dataclass(frozen=True)
class Scores:
    """``where(masks, product * factors + biases, fill)``. The frame is the shape of the attention's weights."""

    product: Op
    view: View  # of the product's result
    factors: tuple[tuple[View, bool], ...] = ()  # with whether it divides
    biases: tuple[tuple[View, float], ...] = ()  # with the number that multiplies it
    masks: tuple[tuple[View, bool], ...] = ()  # with the value that keeps a score
    fill: float | None = None
    cap: float | None = None  # if it is set, ``cap * tanh(product * factors)`` stands for that product


@dataclasses.dataclass(frozen=True)
class Weights:
    """``where(kept, softmax(scores) * factors, 0)``."""

    scores: Scores
    factors: tuple[tuple[View, bool], ...] = ()
    kept: tuple[tuple[View, bool], ...] = ()


class Search:
    """Reads back from an operand of the second product to the first, and notes why it cannot get past an op."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._reasons: dict[Op, str] = {}

    def weights(self, view: View, key_axis: int, steps: int = _LONGEST_CHAIN) -> Weights | None:
        graph = self.graph
        if (found := _step(graph, view, steps)) is None:
            return None
        view, op = found
        if (softmax := softmax_logits(graph, view)) is not None:
            if softmax[1] != {key_axis}:
                return self._stop(op, "the softmax is not over the keys alone")
            logits = before_subtracting_peak(graph, *softmax)
            scores = self._scores(logits, _LONGEST_CHAIN)
            return None if scores is None else Weights(scores)
        for main, others in _main_operands(view, op, ("mul", "div", "convert_element_type", *SELECTS)):
            if (inner := self.weights(main, key_axis, steps - 1)) is None:
                continue
            if any(other.atom in graph.active for other in others):
                return self._stop(op, "the weights are scaled by a value that is being differentiated")
            if op.name not in SELECTS:
                factors = ((other.source(graph), op.name == "div") for other in others)
                return dataclasses.replace(inner, factors=(*inner.factors, *factors))
            if others[1].scalar(graph) != 0:
                return self._stop(op, "the weights that are dropped are not replaced by the constant 0")
            return dataclasses.replace(inner, kept=(*inner.kept, (others[0].source(graph), main.atom is op.inputs[2])))
        return None

    def _scores(self, view: View, steps: int) -> Scores | None:
        graph = self.graph
        if (found := _step(graph, view, steps)) is None:
            return None
        view, op = found
        if op.name == "dot_general":
            return Scores(op, view)
        names = ("mul", "div", "add", "sub", "tanh", "convert_element_type", *SELECTS)
        for main, others in _main_operands(view, op, names):
            if (inner := self._scores(main, steps - 1)) is None:
                continue
            if op.name == "convert_element_type":
                return inner
            if op.name == "tanh":
                if inner.biases or inner.masks or inner.cap:
                    return self._stop(op, "the scores are capped after a mask, a bias or another cap")
                return dataclasses.replace(inner, cap=1.0)
            if op.name in SELECTS:
                fill, mask = others[1].scalar(graph), (others[0].source(graph), main.atom is op.inputs[2])
                if fill is None or inner.fill not in (None, fill):
                    return self._stop(op, "the mask is not filled with one constant")
                return dataclasses.replace(inner, masks=(*inner.masks, mask), fill=fill)
            other = others[0].source(graph)
            if op.name in ("mul", "div"):
                if (scaled := _scaled(graph, inner, other, op.name == "div")) is not None:
                    return scaled
                self._stop(op, "after a mask, a bias or a cap, the scores are scaled by other than a constant up to 1")
            elif inner.fill in (None, -math.inf):
                return dataclasses.replace(inner, biases=(*inner.biases, (other, 1 if op.name == "add" else -1)))
            else:
                self._stop(op, "a bias is added after a mask whose fill is finite")
        return None

    def _stop(self, op: Op, reason: str) -> Any:
        self._reasons[op] = reason

    def obstacle(self, weights: Atom) -> str | None:
        """Why the search failed, if ``weights`` does come from a softmax, and that from a product."""
        after = self._path(weights, lambda atom: softmax_logits(self.graph, View.of(atom)) is not None)
        if after is None:
            return None
        softmax = softmax_logits(self.graph, View.of(after[-1].outputs[0]))
        assert softmax is not None
        logits = before_subtracting_peak(self.graph, *softmax).atom
        before = self._path(logits, lambda atom: self.graph.producer(atom, "dot_general") is not None)
        if before is None:
            return None
        for op in reversed([*after, *before]):
            if op in self._reasons:
                return self._reasons[op]
        known = {"mul", "div", "add", "sub", "tanh", "convert_element_type", *SELECTS, *VIEWS} - {"reshape"}
        others = dict.fromkeys(label(op) for op in (*after[:-1], *before[:-1]) if op.name not in known)
        return f"between the products, the kernel cannot take {' or '.join(others) or 'this order of steps'}"

    def _path(self, atom: Atom, is_end: Callable[[Atom], bool], steps: int = _LONGEST_CHAIN) -> list[Op] | None:
        """The ops of any kind back to a value for which ``is_end``, through real operands of the same size."""
        op = self.graph.producer(atom)
        if op is None or not is_real(atom) or is_end(atom):
            return [op] if op is not None and is_real(atom) else None
        operands = dict.fromkeys(x for x in op.inputs if getattr(x.aval, "size", None) == atom.aval.size)
        for operand in operands if steps and op.name not in PRODUCTS else ():
            if (rest := self._path(operand, is_end, steps - 1)) is not None:
                return [op, *rest]
        return None


def _scaled(graph: Graph, scores: Scores, factor: View, divides: bool) -> Scores | None:
    """The scores times a factor. After a bias or a mask it must be a constant that cannot make those overflow."""
    number = factor.scalar(graph)
    scale = number and (1 / number if divides else number)
    if scores.cap is None:
        scores = dataclasses.replace(scores, factors=(*scores.factors, (factor, divides)))
    elif scale and math.isfinite(scale):
        scores = dataclasses.replace(scores, cap=scores.cap * scale)
    else:
        return None
    if not scores.biases and not scores.masks:
        return scores
    if not scale or not 0 < scale <= 1:
        return None
    biases = tuple((bias, multiple * scale) for bias, multiple in scores.biases)
    return dataclasses.replace(scores, biases=biases, fill=None if scores.fill is None else scores.fill * scale)


def _step(graph: Graph, view: View, steps: int) -> tuple[View, Op] | None:
    """The op behind a value that has an element for every score."""
    source = view.source(graph)
    op = graph.producer(source.atom)
    return (source, op) if op is not None and steps > 0 and source.span == view.span and is_real(source.atom) else None


def _main_operands(view: View, op: Op, names: Sequence[str]) -> list[tuple[View, list[View]]]:
    """For an elementwise op, each operand that might lead back to the first product, with the others."""
    if op.name not in names or (op.name in SELECTS and (len(op.inputs) != 3 or op.inputs[0].aval.dtype != bool)):
        return []
    operands = view.operands(op)
    positions = (2, 1) if op.name in SELECTS else (0, 1) if op.name in ("mul", "add") else (0,)
    return [(operands[i], operands[:i] + operands[i + 1 :]) for i in positions if operands[i].span == view.span]


def is_sealed(graph: Graph, first: Op, last: Op, inputs: Sequence[Atom]) -> bool:
    """Whether all that is computed from the first product ends in the last, and nothing else sees it."""
    inside, pending, seen = set(graph.between(set(inputs), last.outputs)), [first], {first, last}
    while pending:
        for atom in pending.pop().outputs:
            users = graph.users(atom)
            if graph.is_output(atom) or atom in inputs or not inside.issuperset(users):
                return False
            pending.extend(user for user in users if user not in seen)
            seen.update(users)
    return True


@dataclasses.dataclass(frozen=True)
class Roles:
    """What each axis of the frame is for. One more axis, ``depth``, stands for the features."""

    query: View
    key: View
    value: View
    result: tuple[int | None, ...]  # the axes of the second product
    batch_axis: int | None
    head_axes: tuple[int, ...]
    query_axis: int
    key_axis: int
    depth: int


def find_roles(scores: Scores, second: Op, weights_side: int) -> Roles | None:
    """Name the axes, provided that both products contract one axis and are batched as attention is."""
    weights, first = View.of(second.inputs[weights_side]), scores.product
    depth = len(weights.axes)
    late = sides(second.params["dimension_numbers"], [atom.aval.ndim for atom in second.inputs])
    mine, theirs = late[weights_side], late[1 - weights_side]
    (key_axis,) = mine.contracted

    def laid_out(atom: Atom, groups: Sequence[Sequence[int]], axes: Sequence[Sequence[int | None]]) -> View:
        by_position = dict(pair for group, its_axes in zip(groups, axes) for pair in zip(group, its_axes))
        return View.of(atom, [by_position[i] for i in range(atom.aval.ndim)])

    value = laid_out(
        second.inputs[1 - weights_side],
        (theirs.batch, theirs.contracted, theirs.free),
        (mine.batch, [key_axis], [depth] * len(theirs.free)),
    )
    free = [mine.free, [depth] * len(theirs.free)][:: -1 if weights_side else 1]
    result = View.of(second.outputs[0], [*mine.batch, *free[0], *free[1]])

    early = sides(first.params["dimension_numbers"], [atom.aval.ndim for atom in first.inputs])
    batch = scores.view.axes[: len(early[0].batch)]
    key, query = (
        laid_out(
            atom,
            (side.batch, side.contracted, side.free),
            (batch, [depth] * len(side.contracted), [scores.view.axes[i] for i in side.in_result]),
        )
        for atom, side in zip(first.inputs, early)
    )
    if key_axis not in key.span:
        key, query = query, key
    candidates = query.span - key.span - value.span
    if key_axis in query.span or not candidates or any(view.axes.count(depth) != 1 for view in (query, key, value)):
        return None
    query_axis = max(sorted(candidates), key=weights.atom.aval.shape.__getitem__)
    batch_axis = batch[0] if batch else None
    head_axes = tuple(sorted(weights.span - {batch_axis, query_axis, key_axis}))
    return Roles(query, key, value, result.axes, batch_axis, head_axes, query_axis, key_axis, depth)
