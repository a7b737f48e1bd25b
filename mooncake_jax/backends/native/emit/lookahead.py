"""Fetching ahead. A product's tiles leave memory idle, so each fetches a few lines of what will be needed next."""

import contextlib
import math
from collections.abc import Callable

from ..arrays.nodes import Elementwise, Flattened, Formula, Node
from ..arrays.plans import Shape
from ..code.buffers import ALIGNMENT, Buffer
from ..code.builder import Code
from ..code.indices import Place, Position, is_below, position, unravelled, value_of
from ..code.instructions import BOOL, Value, walk
from .memory import Array
from .nests import Reader

_TERMS_FOR_LINE = 8  # a tile that fetched more often would wait for memory itself


class Fetcher(Reader):
    """It fetches what a ``Reader`` would load. Only signed integers, which may be indices, have their true values."""

    def __call__(self, node: Node, place: Place) -> Value:
        """What is not in memory is a product under way, or lies only at places outside the array."""
        held = node.sources[0] if isinstance(node, Flattened) else node
        is_there = node in self._arrays or held in self._arrays or isinstance(node, Formula)
        return super().__call__(node, place) if is_there else self.code.constant(0, node.dtype)

    def _load(self, array: Array, place: Place) -> Value:
        if isinstance(array, Buffer) and array.is_far:
            array.prefetch(place)
        return array.load(place)

    def _element(self, node: Node, place: Place) -> Value:
        if not isinstance(node, Elementwise) or node.dtype.kind == "i":
            return super()._element(node, place)
        for source in node.sources:
            self(source, place)
        return self.code.constant(0, node.dtype)


class Lookahead:
    """A ``box`` of places at ``corner``, whose lines lie along ``lane``. ``fetch`` gets a place in each line."""

    def __init__(
        self, code: Code, corner: Place, box: Shape, lane: int, itemsize: int, fetch: Callable[[Place], object]
    ) -> None:
        self._code, self._corner, self._fetch = code, corner, fetch
        self._order = [*(axis for axis in range(len(box)) if axis != lane), lane]
        self._steps = [ALIGNMENT // itemsize if axis == lane else 1 for axis in self._order]
        self._lines = [-(-box[axis] // step) for axis, step in zip(self._order, self._steps)]

    def share(self, tile: Position, tiles: int, terms: int) -> None:
        """Fetch the part that falls to one of so many ``tiles``, each of which sums so many ``terms``."""
        code, wanted = self._code, min(-(-math.prod(self._lines) // tiles), terms // _TERMS_FOR_LINE)
        if not wanted:
            return
        piece = [1] * len(self._lines)
        for axis in reversed(range(len(piece))):
            piece[axis] = -(-self._lines[axis] // max(1, self._lines[axis] // wanted))
            wanted = -(-wanted // piece[axis])
        grid = [-(-lines // side) for lines, side in zip(self._lines, piece)]
        with code.nested() as fetching:
            start = unravelled(code, position(code.pinned(value_of(code, tile), (0, math.prod(grid) - 1))), grid)
            place = list(self._corner)
            with contextlib.ExitStack() as loops:
                for axis, step, side, at in zip(self._order, self._steps, piece, start):
                    place[axis] += (at * side + position(loops.enter_context(code.loop(0, side)))) * step
                self._fetch(tuple(place))
        if any(value.op == "prefetch" for value in walk(fetching)):
            with code.only_if(is_below(code, tile, math.prod(grid))):
                code.switch(code.constant(0, BOOL), [fetching])
