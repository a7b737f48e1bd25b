"""Products of bfloat16, for the processors that multiply two terms at once and add both to a float32 sum.

Two neighbouring terms share the bits of one float32, which is only ever moved until the register tile takes it.
"""

import numpy as np

from ..code.indices import Place
from ..code.instructions import F32, U32, Value
from .nodes import Flattened, Formula, Node, Product, Read, Turned
from .plans import shaping

_LEAST_TERMS = 16
_UPPER_HALF = 0xFFFF0000


def tiled(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Product:
    depth, instruction = left.shape[-1], shaping().bfloat16_dot
    if not instruction or dtype != F32 or depth % 2 or depth < _LEAST_TERMS or not all(map(_is_narrow, (left, right))):
        return Product(left, right, batch, terms, dtype)
    found = Product(_paired(left, len(left.shape) - 1), _paired(right, batch + terms - 1), batch, terms, dtype)
    found.instruction = instruction
    return found


def _is_narrow(node: Node) -> bool:
    while isinstance(node, (Flattened, Turned)) or (node.moved is not None and len(node.sources) == 1):
        node = node.sources[0]
    return node.is_widened


def _paired(node: Node, axis: int) -> Node:
    def element(read: Read, place: Place) -> Value:
        even, odd = (read(node, (*place[:axis], place[axis] * 2 + k, *place[axis + 1 :])).bits_as(U32) for k in (0, 1))
        return ((odd & _UPPER_HALF) | (even >> 16)).bits_as(F32)

    shape = tuple(size // 2 if other == axis else size for other, size in enumerate(node.shape))
    return Formula(shape, F32, [node], element, 3, node.plan.lane)


def multiply_add(instruction: str, a: Value, b: Value, total: Value) -> Value:
    """``instruction`` is "x86" or "arm"; or "fma", which tests the rest of the path on any processor."""
    code = total.block.code
    if instruction != "fma":
        return code.lanewise("pairs", (total, a, b), F32, instruction)
    for half in (lambda bits: bits & _UPPER_HALF, lambda bits: bits << 16):
        total = code.fma(*(half(x.bits_as(U32)).bits_as(F32) for x in (a, b)), total)
    return total
