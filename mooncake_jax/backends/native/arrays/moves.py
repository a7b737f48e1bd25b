"""Ops that move elements by a rule that is known beforehand. Each is a change of place, and copies nothing."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from ....ir.program import Op
from ..code.buffers import strides_for
from ..code.indices import Place, bounds, divided, is_below, is_within, value_of
from ..code.instructions import BOOL, I32, I64, U32, U64, Value
from ..scalars import arithmetic
from .nodes import Flattened, Formula, Node, Read, Update, along
from .plans import plan_for, row_major_lane
from .translation import broadcast, filled, scalar, translates, type_of

# More pieces than this are written one by one, where fewer are chosen between at each element.
_MOST_CHOSEN = 8


def view(
    source: Node,
    shape: Sequence[int],
    moved: Callable[[Place], Place],
    lane: int | None = None,
    is_forward: bool = True,
) -> Node:
    """``moved`` is linear, and ``is_forward`` if it has no negative step."""
    node = Formula(shape, source.dtype, [source], lambda read, place: read(source, moved(place)), 0, lane, True)
    node.moved = (lambda _, place: moved(place)) if is_forward else None
    return node


def rearranged(source: Node, shape: Sequence[int], axes: Sequence[int | None]) -> Node:
    """``axes`` has, for each axis of the source, that of the result; or ``None`` for one of size 1."""
    core, compact = source.core, [1] * len(shape)
    for axis, size in zip(axes, core.shape):
        if axis is not None:
            compact[axis] = size
    if list(axes) != list(range(len(shape))):
        moved = lambda place: tuple([0 if axis is None else place[axis] for axis in axes])
        core = view(core, compact, moved, None if core.plan.lane is None else axes[core.plan.lane])
        core.is_whole_view, core.axes = True, axes
    return broadcast(core, shape)


def sliced(source: Node, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None) -> Node:
    core, steps = source.core, steps or [1] * len(shape)
    compact = [size if whole != 1 else min(size, 1) for size, whole in zip(shape, core.shape)]
    moved = lambda place: tuple([at * step + start for at, start, step in zip(place, starts, steps)])
    return broadcast(view(core, compact, moved, core.lane, min(steps, default=1) > 0), shape)


def reshaped(source: Node, shape: Sequence[int]) -> Node:
    source = source.unshaped or source  # there and back again needs no memory
    found = _reshaped(source, shape)
    if found is not source and found.is_view:
        found.unshaped = source
    return found


def _reshaped(source: Node, shape: Sequence[int]) -> Node:
    old, new = ([axis for axis, size in enumerate(each) if size != 1] for each in (source.shape, shape))
    if [source.shape[axis] for axis in old] == [shape[axis] for axis in new]:
        return rearranged(source, shape, [*map(dict(zip(old, new)).get, range(len(source.shape)))])
    if source.size == 0:
        return filled(scalar(0, source.dtype), shape)
    if source.core.size == 1:
        return filled(rearranged(source.core, (), [None] * len(source.shape)), shape)
    runs = _runs(source.shape, shape)
    # Where axes are merged, a place is found by division. That is free only along an axis that is written out.
    loops = plan_for(tuple(shape)).loops
    if any(len(olds) > 1 and not set(news).isdisjoint(loops) for olds, news in runs):
        return _reshaped(Flattened(along(source.as_given, row_major_lane(source.shape))), shape)

    def moved(read: Read, place: Place) -> Place:
        found = [0] * len(source.shape)
        for olds, news in runs:
            strides = strides_for([shape[axis] for axis in news], range(len(news)))
            rest = sum(place[axis] * stride for axis, stride in zip(news, strides))
            for axis in olds[:0:-1]:
                rest, found[axis] = divided(read.code, rest, source.shape[axis])
            found[olds[0]] = rest
        return tuple(found)

    element = lambda read, place: read(source, moved(read, place))
    lanes = (news[-1] for olds, news in runs if source.plan.lane == olds[-1] and shape[news[-1]] >= 8)
    node = Formula(shape, source.dtype, [source], element, 0, next(lanes, None), is_view=True)
    node.is_whole_view, node.moved = True, moved if all(len(olds) == 1 for olds, _ in runs) else None
    return node


def _runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, without the axes of size 1."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while olds:
        run = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[axis] for axis in run[0]) - math.prod(new[axis] for axis in run[1]):
            run[excess > 0].append((news if excess > 0 else olds).pop(0))
        runs.append(run)
    return runs


def transposed(source: Node, order: Sequence[int]) -> Node:
    return rearranged(source, [source.shape[axis] for axis in order], [order.index(axis) for axis in range(len(order))])


def joined(pieces: Sequence[Node], axis: int, shape: Sequence[int]) -> Node:
    dtype, pieces = pieces[0].dtype, [piece for piece in pieces if piece.size]
    starts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    if len(pieces) <= 1:
        return pieces[0] if pieces else filled(scalar(0, dtype), shape)
    if len(pieces) > _MOST_CHOSEN and axis in plan_for(tuple(shape)).loops:
        result = filled(scalar(0, dtype), shape)
        for piece, start in zip(pieces, starts):
            result = Update(result, piece.plan, [piece], functools.partial(_placed, piece, axis, start))
        return result

    def element(read: Read, place: Place) -> Value:
        low, high = (min(max(end, 0), starts[-1] - 1) for end in bounds(place[axis]))
        *others, last = [each for each in zip(pieces, starts, starts[1:]) if each[1] <= high and low < each[2]]
        value = read(last[0], _shifted(place, axis, -last[1]))
        for piece, start, stop in reversed(others):
            value = is_below(read.code, place[axis], stop).where(read(piece, _shifted(place, axis, -start)), value)
        return value

    return Formula(shape, dtype, pieces, element, len(pieces), pieces[0].lane)


def _shifted(place: Place, axis: int, by: int) -> Place:
    return (*place[:axis], place[axis] + by, *place[axis + 1 :])


def _placed(piece: Node, axis: int, start: int, read: Read, place: Place) -> tuple[Place, Value, Value]:
    return _shifted(place, axis, start), read(piece, place), read.code.constant(True, BOOL)


@translates("broadcast_in_dim")
def _broadcast_in_dim(op: Op, x: Node) -> Node:
    return rearranged(x, op.params["shape"], [*map(int, op.params["broadcast_dimensions"])])


@translates("reshape", "squeeze")
def _reshape(op: Op, x: Node) -> Node:
    order = op.params["dimensions"] if op.name == "reshape" else None
    return reshaped(x if order is None else transposed(x, order), op.outputs[0].aval.shape)


@translates("transpose")
def _transpose(op: Op, x: Node) -> Node:
    order = op.params["permutation"]
    if x.turned is not None and x.is_read_once and order[-1] != x.lane:
        other = x.turned()
        x = other if other is not None and other.lane == order[-1] else x
    return transposed(x, order)


translates("concatenate")(lambda op, *pieces: joined(pieces, op.params["dimension"], op.outputs[0].aval.shape))
translates("empty")(lambda op: filled(scalar(0, type_of(op.outputs[0])[1]), op.outputs[0].aval.shape))


@translates("slice")
def _slice(op: Op, x: Node) -> Node:
    steps = [*map(int, op.params["strides"] or ())]
    return sliced(x, [*map(int, op.params["start_indices"])], op.outputs[0].aval.shape, steps)


@translates("rev")
def _reverse(op: Op, x: Node) -> Node:
    steps = [-1 if axis in op.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return sliced(x, [size - 1 if step < 0 else 0 for size, step in zip(x.shape, steps)], x.shape, steps)


@translates("split", "unstack")
def _split(op: Op, x: Node) -> list[Node]:
    axis, pieces, start = op.params["axis"], [], 0
    for var in op.outputs:
        size = var.aval.shape[axis] if op.name == "split" else 1
        piece = sliced(x, _shifted((0,) * len(x.shape), axis, start), (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        pieces.append(reshaped(piece, var.aval.shape))
        start += size
    return pieces


@translates("stack")
def _stack(op: Op, *pieces: Node) -> Node:
    axis, shape = op.params["axis"], op.outputs[0].aval.shape
    return joined([reshaped(piece, (*shape[:axis], 1, *shape[axis + 1 :])) for piece in pieces], axis, shape)


@translates("tile")
def _tile(op: Op, x: Node) -> Node:
    spread = [size for pair in zip(op.params["reps"], x.shape, strict=True) for size in pair]
    return reshaped(rearranged(x, spread, range(1, len(spread), 2)), op.outputs[0].aval.shape)


translates("pad")(lambda op, x, fill: padded(x, fill, [tuple(map(int, each)) for each in op.params["padding_config"]]))


def padded(x: Node, fill: Node, config: Sequence[Sequence[int]]) -> Node:
    """``config`` has for each axis the padding before, after and between its elements."""
    shape = [
        before + after + size + max(size - 1, 0) * between for size, (before, after, between) in zip(x.shape, config)
    ]
    if all(max(before, after) <= 0 and not between for before, after, between in config):
        return x if x.shape == tuple(shape) else sliced(x, [-before for before, _, _ in config], shape)
    if x.size == 0:
        return filled(fill, shape)

    def element(read: Read, place: Place) -> Value:
        code, found = read.code, []
        is_inside = code.constant(True, BOOL)
        for at, size, (before, after, between) in zip(place, x.shape, config):
            at = at - before
            if before > 0 or after > 0:
                is_inside &= is_within(code, at, 0, (size - 1) * (between + 1) + 1)
            if between:
                at, rest = divided(code, at, between + 1)
                is_inside &= is_below(code, rest, 1)
            found.append(at)
        return (
            read(fill, ()) if is_inside.is_constant(False) else is_inside.where(read(x, tuple(found)), read(fill, ()))
        )

    is_dense = not any(between for _, _, between in config)
    return Formula(shape, x.dtype, [x, fill], element, 1 if is_dense else 16, x.lane, is_view=is_dense)


@translates("iota")
def _iota(op: Op) -> Node:
    (shape, dtype), axis = type_of(op.outputs[0]), op.params["dimension"]
    counted = I32 if shape[axis] < 2**31 and dtype.itemsize < 8 + (dtype.kind == "f") else I64
    compact = [size if other == axis else 1 for other, size in enumerate(shape)]
    core = Formula(compact, dtype, [], lambda read, place: value_of(read.code, place[axis], counted).to(dtype))
    return broadcast(core, shape)


@translates("iota_2x32_shape")
def _wide_iota(op: Op) -> list[Node]:
    shape = op.outputs[0].aval.shape
    strides = strides_for(shape, range(len(shape)))

    def element(half: int, read: Read, place: Place) -> Value:
        count = value_of(read.code, sum(at * stride for at, stride in zip(place, strides)))
        return arithmetic.half_of(count.to(U64), half)

    return [Formula(shape, U32, [], functools.partial(element, half), 2) for half in (1, 0)]


@translates("random_wrap")
def _wrap_key(op: Op, words: Node) -> Node:
    element = lambda read, place: arithmetic.joined(read(words, (*place, 0)), read(words, (*place, 1)))
    return Formula(words.shape[:-1], U64, [words], element, 3)


@translates("random_unwrap")
def _unwrap_key(op: Op, keys: Node) -> Node:
    def element(read: Read, place: Place) -> Value:
        key = read(keys, place[:-1])
        return is_below(read.code, place[-1], 1).where(arithmetic.half_of(key, 0), arithmetic.half_of(key, 1))

    return Formula((*keys.shape, 2), U32, [keys], element, 2)
