"""Finding attention in a program: a product, a scale, a bias, a mask, a softmax, dropout and another product."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ...ir.program import Atom, Op
from ...ir.rewriter import Graph
from ...ir.views import View
from ...rules.products import sides
from .softmax import before_subtracting_peak, is_float, softmax_logits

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
    logits: Atom
    factors: tuple[tuple[View, bool], ...] = ()
    kept: tuple[tuple[View, bool], ...] = ()


def find_weights(graph: Graph, view: View, key_axis: int, steps: int = _LONGEST_CHAIN) -> Weights | None:
    """Read back from an operand of the second product to the first."""
    if (found := _step(graph, view, steps)) is None:
        return None
    view, op = found
    if (softmax := softmax_logits(graph, view)) is not None:
        logits, axes = before_subtracting_peak(graph, *softmax), softmax[1]
        scores = _find_scores(graph, logits, _LONGEST_CHAIN) if axes == {key_axis} else None
        return None if scores is None else Weights(scores, logits.atom)
    for main, others in _main_operands(view, op, ("mul", "div", "select_n", "convert_element_type")):
        if any(other.atom in graph.active for other in others):
            continue
        if (inner := find_weights(graph, main, key_axis, steps - 1)) is None:
            continue
        if op.name == "select_n":
            kept = (others[0].source(graph), main.atom is op.inputs[2])
            return dataclasses.replace(inner, kept=(*inner.kept, kept)) if others[1].scalar(graph) == 0 else None
        return dataclasses.replace(
            inner, factors=(*inner.factors, *((other.source(graph), op.name == "div") for other in others))
        )
    return None


def _find_scores(graph: Graph, view: View, steps: int) -> Scores | None:
    if (found := _step(graph, view, steps)) is None:
        return None
    view, op = found
    if op.name == "dot_general":
        return Scores(op, view)
    for main, others in _main_operands(
        view, op, ("mul", "div", "add", "sub", "tanh", "select_n", "convert_element_type")
    ):
        if (inner := _find_scores(graph, main, steps - 1)) is None:
            continue
        if op.name == "convert_element_type":
            return inner
        if op.name == "tanh":
            return None if inner.biases or inner.masks or inner.cap else dataclasses.replace(inner, cap=1.0)
        if op.name == "select_n":
            fill, mask = others[1].scalar(graph), (others[0].source(graph), main.atom is op.inputs[2])
            same_fill = fill is not None and inner.fill in (None, fill)
            return dataclasses.replace(inner, masks=(*inner.masks, mask), fill=fill) if same_fill else None
        other = others[0].source(graph)
        if op.name in ("add", "sub") and inner.fill in (None, -math.inf):  # any other fill would get the bias too
            return dataclasses.replace(inner, biases=(*inner.biases, (other, 1 if op.name == "add" else -1)))
        if op.name in ("mul", "div") and (scaled := _scaled(graph, inner, other, op.name == "div")) is not None:
            return scaled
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
    return (source, op) if op is not None and steps > 0 and source.span == view.span and is_float(source.atom) else None


def _main_operands(view: View, op: Op, names: Sequence[str]) -> list[tuple[View, list[View]]]:
    """For an elementwise op, each operand that might lead back to the first product, with the others."""
    if op.name not in names or (op.name == "select_n" and (len(op.inputs) != 3 or op.inputs[0].aval.dtype != bool)):
        return []
    operands = view.operands(op)
    positions = {"select_n": (2, 1), "mul": (0, 1), "add": (0, 1)}.get(op.name, (0,))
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
