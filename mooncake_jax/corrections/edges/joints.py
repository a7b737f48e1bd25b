"""Smooth functions that are spelled in pieces, at the *joint* where the pieces meet.

``max(z, 0) + log1p(exp(-abs(z)))`` is smooth, but at 0 ``max`` takes the mean of its two slopes and ``abs`` the right
one, so the chain rule is wrong there. A formula is expanded in series on both sides of each joint. If the two agree
and JAX's conventions do not, every switch takes the same side at the joint. If they differ the kink is real, and the
conventions stay.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ...ir.caches import RecentCache
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from .expansions import Expansion, Values
from .formulas import Formula, Node
from .operations import SWITCHES
from .series import Algebra, Applied, NoSeriesError, Series
from .survey import survey_of

_MOST_JOINTS = 8
_LENGTH = 3  # powers enough to compare second derivatives
_AFFINE = {"add", "add_any", "sub", "neg", "mul", "div", "convert_element_type"}

_left_alone = RecentCache(1024)  # layers and time steps repeat their formulas


@dataclasses.dataclass(frozen=True)
class _Joint:
    """The point where one gap of ``switch`` is zero, with the series on each side of it."""

    switch: Node
    gap: int
    pivot: Node
    right: Expansion
    left: Expansion

    def mismatches(self, node: Node) -> list[Series] | None:
        """What must be zero at run time for ``node`` to have one value and one slope, unless it cannot be."""
        right, left, point = self.right[node], self.left[node], self.right.at_point[node]
        if min(right.lowest, left.lowest, point.lowest) < 0:
            return None
        differences = right[0] - point[0], left[0] - point[0], right[1] - left[1]
        found = [factor for difference in differences for factor in _factors_of_parameters(difference)]
        return found if all(map(_may_be_zero, found)) and _signs_allow(found) else None

    def is_wrong(self, node: Node) -> bool:
        """Whether ``node`` may be smooth, with other first or second derivatives than JAX gives it."""
        if (mismatches := self.mismatches(node)) is None:
            return False
        right, left, point = self.right[node], self.left[node], self.right.at_point[node]
        if all((point[1] - slope).terms for slope in (right[1], left[1], 0.5 * (right[1] + left[1]))):
            return True
        return not mismatches and not (right[2] - left[2]).terms and bool((point[2] - right[2]).terms)

    def is_faulty(self, formula: Formula) -> bool:
        for node in formula.nodes:
            if node.name in SWITCHES and node in self.right.moving:
                self.right[node], self.left[node]
        # `where(w == 0, 0, w)` is there to discard `w`, and 0 / 0 has no piece to take.
        if any(node.name in ("eq", "ne") for node in self.right.choices):
            return False
        if not _departures(self.right) or not _departures(self.left):
            return False
        if self.mismatches(formula.result) is None or self.right.algebra.divided_by_zero:
            return False
        # JAX's errors may cancel in the result, and would cease to if only an inner part were put right.
        parts = [node for node in self.right.known if node in self.left.known and node in self.right.at_point.known]
        return any(self.is_wrong(node) for node in reversed(parts) if node.is_active)

    def is_reached(self, formula: Formula, values: Values) -> Any:
        gap = SWITCHES[self.switch.name].gaps(*map(values.value_of, self.switch.args))[self.gap]
        return (gap == 0) & values.hold(self.mismatches(formula.result) or ())


def _departures(side: Expansion) -> list[Node]:
    """The switches whose conventions do not already take this side."""
    return [node for node, shares in side.choices.items() if [s.number for s in shares] != SWITCHES[node.name].ties]


def _factors_of_parameters(coefficient: Series) -> list[Series]:
    """What multiplies each product of active symbols in it. It is zero for every parameter only if all these are."""
    algebra = coefficient.algebra

    def is_active(meaning: Any) -> bool:
        if not isinstance(meaning, Applied):
            return meaning.is_active
        return meaning.function != "positive" and any(map(is_active, algebra.meanings(meaning.argument)))

    groups = collections.defaultdict(list)
    for (_, monomial), factor in coefficient.items:
        active = tuple(item for item in monomial if is_active(algebra.symbols[item[0]]))
        groups[active].append(((0, tuple(item for item in monomial if item not in active)), factor))
    return [algebra.series(terms) for terms in groups.values()]


def _may_be_zero(mismatch: Series) -> bool:
    """Whether it compares data, such as two copies of a count. A leaky slope of exactly 1 is not worth a test."""
    meanings = mismatch.algebra.meanings(mismatch.items)
    return len(mismatch.terms) > 1 and (len(meanings) > 1 or isinstance(meanings[0], Applied))


def _signs_allow(mismatches: Sequence[Series]) -> bool:
    """Whether those that depend only on the signs of a few values are all zero for some choice of these signs."""

    def is_sign(meaning: Any) -> bool:
        return isinstance(meaning, Applied) and meaning.function == "positive"

    by_signs = [c for c in mismatches if all(map(is_sign, c.algebra.meanings(c.items)))]
    signs = {index for c in by_signs for _, monomial in c.terms for index, _ in monomial}

    def is_zero(c: Series, positive: set[int]) -> bool:
        return not c.algebra.series(((0, ()), f) for (_, m), f in c.items if positive >= dict(m).keys()).terms

    choices = (set(chosen) for count in range(len(signs) + 1) for chosen in itertools.combinations(signs, count))
    return len(signs) > 6 or any(all(is_zero(c, positive) for c in by_signs) for positive in choices)


def _pivot(formula: Formula, switch: Node, switches: set[Node]) -> Node:
    """Of the values that can move ``switch`` across its joint, the nearest that moves the most of ``switches``."""
    found = [arg for arg in switch.args if arg.is_active]
    for node in found:
        if node.name in _AFFINE and len(found) < 8:
            found += [arg for arg in node.args if arg.is_active and arg not in found]
    return max(found, key=lambda node: len(switches & formula.following([node]) - {node}))


def _joint(formula: Formula, switch: Node, index: int, pivot: Node) -> _Joint:
    algebra = Algebra(_LENGTH, formula.tolerance)
    from_zero = Expansion(formula, pivot, algebra.number(0), 1, opens_sums=True)
    gap = SWITCHES[switch.name].gaps(*(from_zero[arg] for arg in switch.args))[index]
    if from_zero.choices or gap.order < math.inf or any(power not in (0, 1) for power, _ in gap.terms):
        raise NoSeriesError
    start = -gap[0] / gap[1]
    return _Joint(switch, index, pivot, *(Expansion(formula, pivot, start, side, opens_sums=True) for side in (1, -1)))


def _gaps(formula: Formula) -> Iterator[tuple[Node, int]]:
    for node in reversed(formula.nodes):
        if node.name in SWITCHES and node.name not in ("eq", "ne") and any(arg.is_active for arg in node.args):
            yield from ((node, index) for index in range(2 if node.name == "clamp" else 1))


def _faulty_joints(formula: Formula, gaps: Sequence[tuple[Node, int]], done: set[Node]) -> list[_Joint]:
    """The joints of these gaps at which the formula is smooth and JAX's conventions are wrong. Adds to ``done``."""
    found: list[_Joint] = []
    for switch, index in itertools.islice((gap for gap in gaps if gap[0] not in done), _MOST_JOINTS):
        with contextlib.suppress(NoSeriesError):
            joint = _joint(formula, switch, index, _pivot(formula, switch, {node for node, _ in gaps}))
            found += [joint] if joint.is_faulty(formula) else []
            done.update(node for node in joint.right.choices if node.name != "clamp")
    return found


def _is_discarded(op: Op, joint: _Joint, graph: Graph) -> bool:
    """Whether a selection never takes the result of ``op`` at this joint, as in a flux limiter."""
    (result,), (user, *others) = op.outputs, graph.users(op.outputs[0]) or [op]
    if others or graph.is_output(result) or user is op or user.name != "select_n":
        return False
    outer = Formula(user, graph)
    nodes = {node.atom: node for node in outer.nodes}
    switch, pivot = nodes.get(joint.switch.atom), nodes.get(joint.pivot.atom)
    if switch is None or pivot is None or switch.name != joint.switch.name or outer.result.name != "select_n":
        return False
    try:
        which = _joint(outer, switch, joint.gap, pivot).right.at_point[outer.result.args[0]].number
    except NoSeriesError:
        return False
    return which in (0, 1) and user.inputs[1 + int(which)] is not result


def _on_one_side(formula: Formula, joints: Sequence[_Joint], value_of: Callable[[Node], Any]) -> Any:
    """The formula, with each switch on its right-hand piece at these joints."""
    values = [Values(joint.right.algebra, value_of, formula.dtype) for joint in joints]
    reached = [joint.is_reached(formula, its) for joint, its in zip(joints, values)]
    changed = formula.following([node for joint in joints for node in _departures(joint.right)])

    @functools.cache
    def compute(node: Node) -> Any:
        if node not in changed:
            return value_of(node)
        args = [compute(arg) for arg in node.args]
        y = formula.apply(node, args)
        for joint, its, here in zip(joints, values, reached):
            if node in _departures(joint.right):
                pick = functools.partial(_pick, joint.right.choices[node], its)
                y = jnp.where(here, jnp.asarray(SWITCHES[node.name].pieces(pick, *args), y.dtype), y)
        return y

    return compute(formula.result)


def _pick(shares: Sequence[Series], values: Values, index: int, above: Any, below: Any) -> Any:
    if shares[index].number is not None:
        return above if shares[index].number else below
    return jnp.where(values.total(shares[index].items) > 0, above, below)


@pattern("add", "add_any", "sub", "mul", "div", "pow", "max", "min", "select_n")
def smooth_joint(op: Op, graph: Graph) -> Rewrite | None:
    survey = survey_of(graph)
    if op not in survey.joins:
        return None
    formula = Formula(op, graph)
    meeting = [gap for gap in _gaps(formula) if survey.number(gap[0].atom) in survey.joins[op]]
    key = (formula.structure, *(formula.nodes.index(node) for node, _ in meeting))
    done: set[Node] = set()
    if _left_alone.get(key) or not (joints := _faulty_joints(formula, meeting, done)):
        _left_alone.put(key, True)
        return None
    if all(_is_discarded(op, joint, graph) for joint in joints):
        return None
    # The ops that are written anew are out of sight of this pattern, so their own joints are corrected now too.
    others = [gap for gap in _gaps(formula) if gap not in meeting]
    return formula.rewrite(functools.partial(_on_one_side, formula, joints + _faulty_joints(formula, others, done)))
