"""Fusion: which nodes are stored, and which of those share a nest of loops.

One pass goes from the results back. By the time it reaches a node, it knows every place at which each nest will ask for
it. A formula is computed inside those nests unless that would repeat too much work. Otherwise it joins the latest nest
of its kind that comes soon enough, or starts a new one.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from .... import tuning
from ..arrays.nodes import (
    Claim,
    Control,
    Copy,
    Elementwise,
    Flattened,
    Formula,
    Input,
    Node,
    Packed,
    Product,
    Reduction,
    Result,
    Turned,
    Update,
)
from ..arrays.plans import Plan, shaping
from ..code.builder import Code
from ..code.indices import Index, Place, Position, position, terms_of
from ..code.instructions import Value
from .blocks import Blocking
from .chains import argument_of, chain_costs

_LEAST_LARGE, _MOST_PASSED = 2**16, 2
_ANYWHERE = (None,)  # a place that no nest is in step with


class Step:
    """A nest of loops and the nodes that it stores, or else one node that needs no nest. Rank 0 runs last."""

    def __init__(self, rank: int, probe: _Probe) -> None:
        self.rank, self.probe = rank, probe
        self.nodes: list[Node] = []  # latest first
        self.finished: list[Node] = []  # stored nodes that nothing later reads
        self.length = 0  # about how many instructions the innermost loop holds
        self.products: list[Product] = []  # whose epilogue it is
        self.is_aside, self.repeats = False, 1
        self.spent: dict[Node, set[Place]] = {}  # of the finished nodes that only the nest reads, where it does

    def aside(self, probe: _Probe, repeats: int) -> Step:
        """Other loops within it, which read an operand so many times."""
        step = Step(self.rank, probe)
        step.is_aside, step.finished, step.repeats = True, self.finished, repeats
        return step


def domain_of(node: Node) -> Plan:
    """The places that the nest for a stored node visits."""
    if isinstance(node, (Reduction, Update)):
        return node.domain
    return node.sources[0].plan if isinstance(node, Flattened) else node.plan


def is_in_registers(node: Node) -> bool:
    return node.is_tiny and isinstance(node, Formula) and not isinstance(node, Copy)


def is_fill(node: Node) -> bool:
    return isinstance(node, Copy) and node.sources[0].core.size == 1 and not node.is_tiny


def is_alias(node: Node) -> bool:
    """Whether it flattens an array that is in memory anyway, and may well be row-major there."""
    return isinstance(node, Flattened) and isinstance(node.sources[0], (Input, Result, Turned, Update))


def is_expanding(node: Node) -> bool:
    """Whether it is large, and much larger than what it is computed from, as an array of pairs is."""
    return node.size * node.dtype.itemsize >= tuning.NATIVE_LEAST_RECOMPUTED and node.size >= 16 * node.support


def _first(steps: Collection[Step]) -> Step | None:
    """The earliest. A product reads its operands before its epilogue runs."""
    return max(steps, key=lambda step: (step.rank, step.is_aside), default=None)


def _fits(plan: Plan, places: Collection[Place]) -> bool:
    return all(type(at) is int for place in places for axis, at in enumerate(place) if axis not in plan.loops)


def _suits_epilogue(node: Node) -> bool:
    """A sum there keeps totals for each task, which must be few."""
    return not isinstance(node, Reduction) or math.prod(node.domain.shape) >= 64 * node.size


def positions_in(code: Code, plan: Plan, counters: Sequence[Value]) -> list[Position]:
    """Where each loop of the plan stands."""
    found = [position(counter) for counter in counters]
    if plan.lane is not None:
        lanes = plan.lanes(code.lanes)
        found.append((found.pop() if len(found) == len(plan.loops) else 0) * lanes + position(code.lane(lanes)))
    return found


class _Probe:
    """The loops of one kind of nest, in code that is thrown away. As a ``Read``, it notes what is asked for."""

    def __init__(self, plan: Plan, like: Code, is_in_blocks: bool = False) -> None:
        """The last of some blocks may reach past the end, and what it would read there must be at hand too."""
        self.code, self.counts = Code(like.lanes, like.vector_bits), plan.counts(like.lanes)
        self._open = contextlib.ExitStack()
        loops = (
            self.code.loop(0, count, (0, 2 * count + like.lanes) if is_in_blocks else None) for count in self.counts
        )
        counters = [*map(self._open.enter_context, loops)]
        self.positions = positions_in(self.code, plan, counters)
        self.asked: list[tuple[Node, Place]] = []
        self._runs: dict[Place, int] = {}

    def __call__(self, node: Node, place: Place) -> Value:
        self.asked.append((node, place := node.own(place)))
        return self.code.pure("load", [value for at in place for value, _ in terms_of(at)], node.dtype, (node, place))

    def runs(self, place: Place) -> int:
        """How often an element at this place is computed, once it has been moved out of the loops that it can be."""
        if (found := self._runs.get(place)) is None:
            depth = max((value.block.depth for at in place if type(at) is Index for value, _ in at.terms), default=0)
            found = self._runs[place] = math.prod(self.counts[:depth])
        return found


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """What the outputs need. An update in place comes as late as it can, after whatever reads the old values."""
    found, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(pending.pop().sources) - found
        found |= fresh
        pending += fresh
    depths: dict[Node, int] = {}
    for node in sorted(found, key=lambda node: node.number):
        depths[node] = max((depths[x] + isinstance(x, Claim) for x in node.sources), default=0)
    ordered = sorted((node for node in depths if not isinstance(node, Claim)), key=depths.__getitem__)
    return [each for node in ordered for each in (*(x for x in node.sources if isinstance(x, Claim)), node)]


class Schedule:
    """``steps``, in the order in which they run. The ``outputs``, and whatever is ``placed``, must be stored."""

    def __init__(self, nodes: Sequence[Node], outputs: Collection[Node], placed: Collection[Node], code: Code) -> None:
        self.steps: list[Step] = []
        self._code, self._lanes, self._outputs, self._placed = code, code.lanes, outputs, placed
        self._asked: dict[Node, dict[Step, set[Place]]] = collections.defaultdict(dict)
        self._needed = {*outputs, *placed}  # whole, and not element by element
        self._claimed: dict[Node, int] = {}  # the rank of the step that would take over a node's memory
        self._nests: dict[Hashable, list[Step]] = collections.defaultdict(list)
        self._probes: dict[Hashable, _Probe] = {}
        self._large: list[int] = []  # the ranks of the steps that pass over much memory
        self._chain_costs = chain_costs(nodes)
        self._operands: set[Node] = set()  # of products, which can read them in place if they are stored
        self._functions_of: dict[Node | None, Step] = {}  # by its argument, the latest placed
        self.stored: set[Node] = set()
        for node in reversed(nodes):
            if node in self._asked or node in self._needed:
                self._place(node, self._asked.pop(node, {}))
        self.steps.reverse()

    def may_overwrite(self, node: Node, old: Node) -> bool:
        """Whether no element of ``old`` is read after the same one of ``node`` has been stored."""
        if node not in self._placed or not isinstance(node, (Formula, Product)) or node.is_tiny or is_fill(node):
            return False
        step, last = self._stored_in[node], self._finished_in.get(old)
        if last is None or old in self._aliased or last.rank < step.rank:
            return False
        places = set(node.plan.places(step.probe.positions)) if old in step.spent else set()
        return last.rank > step.rank or (old in step.spent and step.spent[old] <= places)

    @functools.cached_property
    def _stored_in(self) -> dict[Node, Step]:
        return {node: step for step in self.steps for node in step.nodes}

    @functools.cached_property
    def _finished_in(self) -> dict[Node, Step]:
        return {node: step for step in self.steps for node in step.finished}

    @functools.cached_property
    def _aliased(self) -> set[Node]:
        """The nodes whose memory may be read under another name."""
        return {node.sources[0] for node in self.stored if is_alias(node)}

    def _place(self, node: Node, asked: dict[Step, set[Place]]) -> None:
        claims = (self._claimed.get(x, -1) for x in node.sources if x.size >= node.size) if self._claimed else ()
        earliest = max(claims, default=-1) + 1
        if self._is_inlined(node, asked, earliest):
            for step, places in asked.items():
                self._ask_sources(node, step, places)
            return
        if isinstance(node, Flattened) and self._may_share(node):
            (source,) = node.sources
            source.is_dense = True
            self._needed.add(source)
            for step in asked:
                self._ask(source, step, [_ANYWHERE])
            return
        self.stored.add(node)
        if isinstance(node, Result):
            self._needed.add(node.sources[0])
            last = min(asked, key=lambda step: step.rank, default=None)
        elif isinstance(node, Input):
            last = min(asked, key=lambda step: step.rank, default=None)
        elif isinstance(node, Product):
            last = min([*asked, self._step_for_product(node, asked, earliest)], key=lambda step: step.rank)
        else:
            last = min([*asked, self._step_for(node, asked, earliest)], key=lambda step: step.rank)
        if last is not None and node not in self._outputs:
            last.finished.append(node)
            if sum(step.rank == last.rank for step in asked) == 1 and last in asked and not node.is_tiny:
                last.spent[node] = asked[last]

    def _may_share(self, node: Flattened) -> bool:
        """Whether it can be read from the memory of its source, which is then stored row-major."""
        (source,) = node.sources
        is_plain = isinstance(source, (Formula, Product)) and not (source.is_view or source.is_tiny or source.order)
        return is_plain and not isinstance(source, Copy) and node not in self._needed and source not in self._placed

    def _is_inlined(self, node: Node, asked: dict[Step, set[Place]], earliest: int) -> bool:
        if node in self._needed or not isinstance(node, Formula) or isinstance(node, Copy) or node.is_tiny:
            return False
        if earliest and any(step.rank < earliest for step in asked):
            return False
        if node.fixed_plan is not None and not all(_fits(node.fixed_plan, places) for places in asked.values()):
            return False
        if node.is_view:
            return True
        plan, is_large = node.plan, is_expanding(node)
        runs = sum(step.repeats * step.probe.runs(place) for step, places in asked.items() for place in places)
        once = math.prod(plan.counts(self._lanes)) * plan.unrolled
        if is_large:
            return max(runs / once, sum(map(len, asked.values())) / plan.unrolled) <= tuning.NATIVE_MOST_RECOMPUTED
        twin = self._functions_of.get(argument_of(node))
        if twin is not None and all(step.rank < twin.rank for step in asked):
            return False  # so that it can join that nest
        has_room = node.fixed_plan is not None or all(step.length < tuning.NATIVE_LONGEST_NEST for step in asked)
        if has_room and node in self._chain_costs and node not in self._operands:
            copies = max(runs / once - 1, max(map(len, asked.values())) / plan.unrolled / 4)
            if copies * self._chain_costs[node] <= tuning.NATIVE_MOST_REPEATED:
                return True
        return has_room and runs <= 1.5 * once and sum(map(len, asked.values())) <= 2 * plan.unrolled

    def _step_for(self, node: Node, asked: dict[Step, set[Place]], earliest: int) -> Step:
        is_nest = isinstance(node, (Formula, Reduction, Flattened, Update)) and not is_fill(node) and not is_alias(node)
        plan = domain_of(node) if is_nest else Plan((), ())
        if (probe := self._probes.get(plan.kind)) is None:
            probe = self._probes[plan.kind] = _Probe(plan, self._code)
        places = set(plan.places(probe.positions))
        is_shared = is_nest and bool(plan.loops) and not isinstance(node, Update)
        step = self._nest_to_join(node, plan, places, asked, earliest) if is_shared else None
        if step is None:
            self.steps.append(step := Step(len(self.steps), probe))
            self._nests[plan.kind] += [step] * is_shared
            self._large += [step.rank] * (math.prod(plan.shape) >= _LEAST_LARGE)
        step.nodes.append(node)
        if is_nest:
            self._ask_sources(node, step, places)
        elif is_fill(node):
            self._ask(node.sources[0].core, step, [(0,) * len(node.shape)])
        if isinstance(node, (Control, Claim, Update, Packed)) or is_alias(node):
            for source in node.sources if node.base is None else [node.base]:
                self._needed.add(source)
                self._ask(source, step, ())
        if isinstance(node, Turned):
            self._ask_whole(node.sources[0], step, self._lanes)
        if isinstance(node, Claim):
            self._claimed.setdefault(node.sources[0], step.rank)
        return step

    def _step_for_product(self, node: Product, asked: dict[Step, set[Place]], earliest: int) -> Step:
        """Its first reader becomes its epilogue, if that takes each element just as it is made."""
        step, probe = _first(asked), self._probes.get(node.plan.kind)
        is_joined = (
            step is not None
            and probe is not None
            and step.rank >= earliest
            and step in self._nests[node.plan.kind]
            and asked[step] == set(node.plan.places(probe.positions))
            and all(other.groups == node.groups and other.dtype == node.dtype for other in step.products)
            and len(step.products) < 3
            and all(map(_suits_epilogue, step.nodes))
        )
        if step is None or not is_joined:
            self.steps.append(step := Step(len(self.steps), _Probe(node.plan, self._code)))
        step.products.append(node)
        self._large += [step.rank] * (step.rank > max(self._large[-1:], default=-1))
        if node in self._needed or any(reader is not step for reader in asked):
            step.nodes.append(node)
        blocking, (left, right) = Blocking.of([node], self._code), node.sources
        self._ask_whole(left, step, blocking.grid[2])
        self._ask_whole(right, step, blocking.grid[1] * (1 if right.plan.lane == len(right.shape) - 1 else self._lanes))
        return step

    def _ask_whole(self, node: Node, step: Step, repeats: int) -> None:
        viewed = node
        while viewed.is_view and len(viewed.sources) == 1:
            viewed = viewed.sources[0]
        self._operands.add(viewed)
        plan = Plan(node.shape, tuple(range(len(node.shape))))
        if node.plan.lane is not None:
            plan = Plan(
                node.shape, (*(axis for axis in plan.loops if axis != node.plan.lane), node.plan.lane), node.plan.lane
            )
        probe = _Probe(plan, self._code, is_in_blocks=True)
        self._ask(node, step.aside(probe, repeats), map(node.own, plan.places(probe.positions)))

    def _nest_to_join(
        self, node: Node, plan: Plan, places: set[Place], asked: dict[Step, set[Place]], earliest: int
    ) -> Step | None:
        if first := _first(asked):
            # It can share the loops of a reader that takes each element just as it is made.
            is_in_step = isinstance(node, Formula) and first.probe is self._probes[plan.kind] and asked[first] <= places
            earliest = max(earliest, first.rank + (not is_in_step))
        nests = self._nests[plan.kind]
        later = bisect.bisect_left(nests, earliest, key=lambda step: step.rank)
        if shaping().is_network:
            # To put it off past other large nests would keep its sources in memory all that time.
            recent = self._large[-_MOST_PASSED] if len(self._large) >= _MOST_PASSED else 0
            if not (first and later < len(nests) and nests[later] is first):
                later = max(later, bisect.bisect_left(nests, recent, key=lambda step: step.rank))
        roomy = (step for step in nests[later : later + 4] if step.length < tuning.NATIVE_LONGEST_NEST)
        return next((step for step in roomy if not step.products or _suits_epilogue(node)), None)

    def _ask(self, node: Node, step: Step, places: Any) -> None:
        self._asked[node].setdefault(step, set()).update(places)

    def _ask_sources(self, node: Node, step: Step, places: Collection[Place]) -> None:
        step.length += node.cost * len(places)
        if shaping().is_network and not step.is_aside and (argument := argument_of(node)) is not None:
            self._functions_of[argument] = step
        if isinstance(node, (Elementwise, Copy, Flattened)):
            for source in node.sources:
                self._ask(source, step, places if source.shape == node.shape else map(source.own, places))
            return
        probe = step.probe
        compute = next(getattr(node, name) for name in ("element", "term", "write") if hasattr(node, name))
        for place in places:
            compute(probe, place)
        for source, place in probe.asked:
            self._asked[source].setdefault(step, set()).add(place)
        probe.asked.clear()
