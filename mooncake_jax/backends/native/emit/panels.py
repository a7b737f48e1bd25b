"""Weights that a loop multiplies by at every step, packed once before it."""

import dataclasses
from typing import Any

from ..arrays.nodes import Packed
from ..arrays.plans import Plan
from ..code.buffers import Buffer
from ..code.indices import Place, divided
from ..code.instructions import Value
from .memory import Memory, Span
from .nests import write_all


@dataclasses.dataclass(frozen=True, eq=False)
class Panels:
    """A matrix whose axis ``lane`` is cut into vectors. ``buffer`` is ``(vectors, the other axis, lanes)``."""

    buffer: Buffer
    lane: int

    def load(self, place: Place) -> Value:
        panel, within = divided(self.buffer.code, place[self.lane], self.buffer.shape[2])
        return self.buffer.load((panel, place[1 - self.lane], within))


def packed(memory: Memory, array: Any, node: Packed) -> tuple[Any, Span]:
    lane, lanes = node.lane or 0, memory.code.register_lanes(node.dtype, memory.code.lanes)
    buffer, span = memory.allocate(Plan((-(-node.shape[lane] // lanes), node.shape[1 - lane], lanes), ()), node.dtype)
    write_all(memory, buffer, lambda at: array.load((at[1], at[0] * lanes + at[2])[:: 1 if lane else -1]))
    return Panels(buffer.written(), lane), span
