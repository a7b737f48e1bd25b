"""``dot_general``: in register tiles where its shape suits them, and otherwise as a sum like any other."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .... import tuning
from ....ir.program import Op
from ..code.indices import Place
from ..code.instructions import Value
from ..scalars import arithmetic
from .moves import rearranged, reshaped, transposed
from .nodes import Input, Node, Read
from .pairs import tiled
from .plans import Plan, is_tiny, plan_for
from .reductions import reduced, summed
from .translation import translates, type_of

_MOST_WRITTEN_OUT = 8  # terms


@translates("dot_general")
def _dot_general(op: Op, left: Node, right: Node) -> Node:
    contracted, batch = op.params["dimension_numbers"]
    pairs = sorted(zip(*contracted), key=lambda pair: (pair[1] == right.plan.lane, pair[0] == left.plan.lane))
    terms = [[pair[side] for pair in pairs] for side in (0, 1)]
    own = [[a for a in range(len(x.shape)) if a not in (*terms[s], *batch[s])] for s, x in enumerate((left, right))]
    left, right = transposed(left, [*batch[0], *own[0], *terms[0]]), transposed(right, [*batch[1], *terms[1], *own[1]])
    return product(left, right, len(batch[0]), len(pairs), type_of(op.outputs[0])[1])


def product(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Node:
    """From ``(*batch, *rows, *terms)`` and ``(*batch, *terms, *columns)``, ``(*batch, *rows, *columns)``."""
    found = _in_tiles(left, right, batch, terms, dtype)
    other = functools.partial(_swapped, left, right, batch, terms, dtype)
    if found is None:
        return other() or _as_sum(left, right, batch, terms, dtype)
    found.turned = other
    return found


def _swapped(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Node | None:
    """The same product, with its vectors along the rows."""

    def exchanged(x: Node, count: int) -> Node:
        """With the first ``count`` axes after the batch last."""
        return transposed(x, [*range(batch), *range(batch + count, len(x.shape)), *range(batch, batch + count)])

    rows, columns = (len(x.shape) - batch - terms for x in (left, right))
    found = _in_tiles(exchanged(right, terms), exchanged(left, rows), batch, terms, dtype)
    return None if found is None else exchanged(found, columns)


def _in_tiles(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Node | None:
    rows, depth = left.shape[batch : len(left.shape) - terms], math.prod(right.shape[batch : batch + terms])
    if dtype.kind != "f" or depth <= 4 or len(right.shape) == batch + terms or right.shape[-1] <= 4 or not left.size:
        return None
    if right.size == 0 or any(x.plan.lane is not None and x.plan.lane < batch for x in (left, right)):
        return None
    if depth <= _MOST_WRITTEN_OUT and right.shape[-1] <= _MOST_WRITTEN_OUT:
        return None
    is_turned = right.plan.lane != len(right.shape) - 1
    if math.prod(rows) <= 64:  # with more, staging the matrix at each step costs next to nothing
        _note_use(right)
    if is_turned and math.prod(rows) <= 2:  # turning the matrix would take longer than the sums across lanes
        return None
    if not rows:
        axes = [axis + (axis >= batch) for axis in range(len(left.shape))]
        found = tiled(rearranged(left, (*left.shape[:batch], 1, *left.shape[batch:]), axes), right, batch, terms, dtype)
        shape = (*found.shape[:batch], *found.shape[batch + 1 :])
        return rearranged(found, shape, [*range(batch), None, *range(batch, len(shape))])
    return _in_parts(left, right, batch, terms, dtype) or tiled(left, right, batch, terms, dtype)


def _in_parts(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Node | None:
    """A small result of many terms would leave threads idle. So parts of the sum become a batch, and are added."""
    first, depth = len(left.shape) - terms, math.prod(left.shape[-terms:])
    size = math.prod(left.shape[:first]) * math.prod(right.shape[batch + terms :])
    most = min(16, depth // 256, 2**18 // size, size * depth // (16 * tuning.NATIVE_CHUNK_WORK))
    count = max((n for n in range(2, most + 1) if left.shape[first] % n == 0), key=lambda n: (n % 2 == 0, n), default=1)
    is_wide = math.prod(left.shape[batch:first]) <= 32 and right.shape[-1] >= 256  # threads share its columns
    if count == 1 or is_wide or math.prod(left.shape[:batch]) >= 8:
        return None

    def parts(x: Node, axis: int) -> Node:
        x = reshaped(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
        return transposed(x, [axis, *(other for other in range(len(x.shape)) if other != axis)])

    return summed(tiled(parts(left, first), parts(right, batch), batch + 1, terms, dtype))


def _note_use(right: Node) -> None:
    """Tell a loop along which axis it would best lay out a matrix that it multiplies by at every step."""
    axis = len(right.shape) - 1
    while (axes := right.axes) is not None and axis in axes:
        right, axis = right.sources[0], axes.index(axis)
    if isinstance(right, Input):
        right.wanted_lanes.add(axis)


def _as_sum(left: Node, right: Node, batch: int, terms: int, dtype: np.dtype) -> Node:
    first, domain = len(left.shape) - terms, (*left.shape, *right.shape[batch + terms :])
    axes: list[Sequence[int]] = [range(len(left.shape)), [*range(batch), *range(first, len(domain))]]
    kept, extents = [*range(first), *range(first + terms, len(domain))], domain[first : first + terms]
    shape = tuple(domain[axis] for axis in kept)

    def term(read: Read, place: Place) -> Value:
        factors = (read(x, tuple([place[axis] for axis in where])) for x, where in zip((left, right), axes))
        return arithmetic.multiply(*(arithmetic.convert(factor, dtype) for factor in factors))

    # The vectors run as they do in the largest of the three arrays.
    arrays = [(right.plan, axes[1]), (left.plan, axes[0]), (plan_for(shape), kept)]
    plan, where = max(arrays, key=lambda array: (array[0].lane is not None, math.prod(array[0].shape)))
    if is_tiny(shape) and is_tiny(extents) and math.prod(extents) <= 16:
        whole = Plan(domain, ())
    elif plan.lane is None:
        whole = plan_for(domain)
    elif where[plan.lane] in kept and math.prod(extents) <= _MOST_WRITTEN_OUT:
        outer = plan_for(shape, kept.index(where[plan.lane]))
        loops = tuple(kept[axis] for axis in outer.loops)
        whole = Plan(domain, loops, loops[-1] if loops else None)
    else:
        whole = plan_for(domain, where[plan.lane])
    return reduced("reduce_sum", whole, kept, dtype, [left, right], term)
