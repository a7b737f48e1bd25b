"""Which elements a selection has made constant, as on the diagonal in ``sqrt(where(eye, 0, squares))``.

Reverse mode discards an infinite slope there. A forward pass would multiply it by zero, so it has to know them.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ...ad.derivatives import Pushforward
from ...ir.program import Op
from ...ir.traits import CLIPS, ELEMENTWISE, JOINS, READS, REARRANGEMENTS, SELECTS
from ..sparsity.walk import called

_JOINING = JOINS | {"pad", "dynamic_update_slice", "scatter", "scatter-add"}
# No slope of these is negative, so an element moves if they make something of ones at the elements that do.
_POSITIVE = SELECTS | CLIPS | _JOINING | READS | REARRANGEMENTS | {"reduce_sum"}


def moving_elements(
    op: Op, rule: Pushforward, args: Sequence[Any], masks: Sequence[Any], firsts: Sequence[Any], is_curved: bool
) -> list[Any]:
    """A mask for each result, or ``None`` where all may move. An operand with no ``firsts`` does not move at all."""
    given = [mask for mask, first in zip(masks, firsts) if first is not None]
    is_like_relu = op.name not in ELEMENTWISE and len(op.inputs) == 1 and _is_elementwise(op)
    has_constant = len(given) < sum(x.aval.dtype.kind in "fcV" for x in op.inputs)
    is_source = is_like_relu or (has_constant and op.name in SELECTS | CLIPS | _JOINING)
    if not is_curved and (is_source or (op.name in _POSITIVE and any(mask is not None for mask in given))):
        one = lambda mask, first: jnp.ones_like(first[0]) * (True if mask is None else mask)
        ones = [None if first is None else one(mask, first) for mask, first in zip(masks, firsts)]
        return [None if x is None else x != 0 for x in rule.run(args, ones)[1]]
    if all(mask is not None for mask in given) and _is_elementwise(op):
        return [jnp.broadcast_to(functools.reduce(operator.or_, given), op.outputs[0].aval.shape)]
    return [None] * len(op.outputs)


def _is_elementwise(op: Op) -> bool:
    def mixes_nothing(op: Op) -> bool:
        body = called(op)
        return op.name in ELEMENTWISE | {"broadcast_in_dim"} if body is None else all(map(mixes_nothing, body.ops))

    shapes = {atom.aval.shape for atom in (*op.inputs, *op.outputs)} - {()}
    return op.name in ELEMENTWISE or (len(op.outputs) == 1 and len(shapes) <= 1 and mixes_nothing(op))
