"""The kinds of lazy array. None is computed until ``emit/`` has decided where."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..code.builder import Code
from ..code.indices import Place
from ..code.instructions import Value
from .plans import Plan, Shape, is_tiny, plan_for, plan_with, row_major_lane

_numbers = itertools.count()


class Read(Protocol):
    """Gives an element of a node. An axis of size 1 is broadcast, and a place outside the array gives anything."""

    code: Code

    def __call__(self, node: Node, place: Place) -> Value: ...


Element = Callable[[Read, Place], Value]


class Node:
    """``lane`` is the axis along which its data is known to lie, if any."""

    cost = 1  # about how many instructions one element, or one vector of them, takes
    base: Node | None = None  # the source whose memory it takes over
    is_view = False
    moved: Callable[[Read, Place], Place] | None = None  # for a view that has strides, the place in its first source
    fixed_plan: Plan | None = None  # for a formula that can only be computed so
    unshaped: Node | None = None  # what it is a reshape of
    is_dense = False  # it must be stored row-major, with no padding
    order: Sequence[int] | None = None  # of its axes in memory, from the outermost in, if that matters
    is_read_once = False
    axes: Sequence[int | None] | None = None  # if it only reorders its source, its own axis for each of the source's
    turned: Callable[[], Node | None] | None = None  # for a product, the same with its vectors along its rows
    is_widened = False  # from bfloat16
    is_whole_view = False  # it has each element of its one source once

    def __init__(self, shape: Sequence[int], dtype: np.dtype, sources: Sequence[Node] = (), lane: int | None = None):
        self.shape: Shape = tuple(map(int, shape))
        self.dtype, self.sources, self.lane = dtype, tuple(sources), lane
        self.size, self.is_tiny, self.number = math.prod(self.shape), is_tiny(self.shape), next(_numbers)
        self.core: Node = self  # what it is a broadcast of, in the same rank
        self.as_given: Node = self  # the argument that it is, in another layout
        self.support = self.size  # the size of the largest array in memory that it is computed from
        self._is_broadcast = 1 in self.shape or not self.shape

    @property
    def plan(self) -> Plan:
        return self.fixed_plan or plan_for(self.shape, self.lane)

    def own(self, place: Place) -> Place:
        return tuple([at if size != 1 else 0 for at, size in zip(place, self.shape)]) if self._is_broadcast else place


class Input(Node):
    """An argument of the kernel, or of the body of a loop or a branch."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, lane: int | None) -> None:
        super().__init__(shape, dtype, lane=lane)
        self.wanted_lanes: set[int] = set()  # by the products that read it


class Constant(Node):
    def __init__(self, value: Any, shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(shape, dtype, lane=row_major_lane(tuple(shape)))
        self.value = value


class Formula(Node):
    """Each element can be computed alone. A view only moves elements, so it is never worth storing."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        sources: Sequence[Node],
        element: Element,
        cost: int = 1,
        lane: int | None = None,
        is_view: bool = False,
    ) -> None:
        super().__init__(shape, dtype, sources, lane)
        self.element, self.cost = element, cost
        self.support = min(self.size, max((source.support for source in sources), default=0))
        # What it costs to compute from nothing but its position and single numbers, as an identity matrix is.
        self.from_scratch: float = cost + sum(
            0 if source.size == 1 else getattr(source, "from_scratch", math.inf) for source in sources
        )
        self.is_view = is_view or self.from_scratch <= 8


class Elementwise(Formula):
    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, sources: Sequence[Node], function: Callable[..., Value], cost: int
    ) -> None:
        def element(read: Read, place: Place) -> Value:
            return function(*[read(source, place) for source in sources])

        lanes = (x.lane for x in sources if x.lane is not None and x.shape == tuple(shape))
        super().__init__(shape, dtype, sources, element, cost, next(lanes, None))
        self.function = function


class Copy(Formula):
    """Its source, in memory of its own. One that ``is_stacked`` has each of its rows in one piece."""

    def __init__(self, source: Node, is_stacked: bool = False) -> None:
        lane = stacked_lane(source.shape) if is_stacked else source.lane
        super().__init__(source.shape, source.dtype, [source], lambda read, place: read(source, place), lane=lane)
        self.is_stacked, self.is_view, self.from_scratch, self.support = is_stacked, False, math.inf, self.size


class Claim(Node):
    """Its source, in memory that may be overwritten: the source's own if nothing else needs that, or else a copy."""

    def __init__(self, source: Node, is_stacked: bool) -> None:
        super().__init__(source.shape, source.dtype, [source], source.lane)
        self.is_stacked = is_stacked


class Flattened(Node):
    """Its source in row-major order, as a vector."""

    def __init__(self, source: Node) -> None:
        super().__init__((source.size,), source.dtype, [source])


class Turned(Node):
    """Its source, stored with its vectors along another axis."""

    def __init__(self, source: Node, lane: int) -> None:
        super().__init__(source.shape, source.dtype, [source], lane)


class Packed(Node):
    """A matrix in panels of a vector's width, each in one piece, which a product reads from end to end."""

    def __init__(self, source: Node, lane: int) -> None:
        super().__init__(source.shape, source.dtype, [along(source, lane)], lane)


class Product(Node):
    """From ``(*batch, *rows, *terms)`` and ``(*batch, *terms, *columns)``. ``groups`` are the three of the result."""

    instruction = ""  # if each term is a pair of bfloat16: see `pairs.py`

    def __init__(self, left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> None:
        self.groups = left.shape[:batch], left.shape[batch:-terms], right.shape[batch + terms :]
        self.terms, shape = left.shape[-terms:], sum(self.groups, ())
        super().__init__(shape, dtype, [left, right], len(shape) - 1)

    @property
    def plan(self) -> Plan:
        return plan_with(self.shape, len(self.shape) - 1, ())


class Reduction(Node):
    """``combine`` over the axes of ``domain`` that are not ``kept``, which lists one for each axis of the result."""

    def __init__(
        self,
        domain: Plan,
        kept: Sequence[int],
        dtype: np.dtype,
        sources: Sequence[Node],
        term: Element,
        combine: Callable[[Value, Value], Value],
        identity: Any,
    ) -> None:
        lane = kept.index(domain.lane) if domain.lane in kept else None
        super().__init__([domain.shape[axis] for axis in kept], dtype, sources, lane)
        self.domain, self.kept, self.term, self.combine, self.identity = domain, kept, term, combine, identity


class Update(Node):
    """Writes into ``base``. For each place of ``domain`` in turn, ``write`` gives where, what, and whether."""

    def __init__(
        self,
        base: Node,
        domain: Plan,
        sources: Sequence[Node],
        write: Callable[[Read, Place], tuple[Place, Value, Value]],
        combine: Callable[[Value, Value], Value] | None = None,
    ) -> None:
        self.base = writable(base)
        super().__init__(base.shape, base.dtype, [self.base, *sources], self.base.lane)
        self.domain, self.write, self.combine = domain, write, combine


class Control(Node):
    """A loop, a branch or a callback, whose sources are all computed first. It is read through its ``results``."""

    def __init__(self, sources: Sequence[Node]) -> None:
        super().__init__((), np.dtype(bool), sources)
        self.results: list[Result] = []

    def emit(
        self, memory: Any, operands: Sequence[Any], destinations: Sequence[Any]
    ) -> Sequence[tuple[Any, list[Any]]]:
        """For each result its value, and the spans of scratch memory that were taken for it."""
        raise NotImplementedError


class Result(Node):
    """One that ``is_placeable`` can be written wherever it is wanted; one with a ``base`` lies where that did."""

    def __init__(self, control: Control, shape: Sequence[int], dtype: np.dtype, lane: int | None = None) -> None:
        super().__init__(shape, dtype, [control], lane)
        self.is_placeable = False
        control.results.append(self)


def stacked_lane(shape: Shape) -> int | None:
    lane = plan_for(shape[1:]).lane
    return None if lane is None else lane + 1


def along(node: Node, lane: int | None) -> Node:
    """``node`` with its vectors along ``lane``, if they are not and turning it in squares would pay."""
    old = node.plan.lane
    is_worth = lane is not None and old not in (None, lane) and min(node.shape[lane], node.shape[old or 0]) >= 8
    return Turned(node, lane) if lane is not None and is_worth and node.core is node else node


def writable(node: Node, is_stacked: bool = False) -> Node:
    is_lazy = isinstance(node, (Formula, Constant)) or (node.is_tiny and not isinstance(node, Update))
    return Copy(node, is_stacked) if is_lazy else Claim(node, is_stacked)


def origin(node: Node) -> Node:
    """The array from which ``node`` comes by updates in place."""
    while node.base is not None or isinstance(node, Claim):
        node = node.base or node.sources[0]
    return node
