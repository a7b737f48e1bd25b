"""The convolution kernel op, on the canonical arrays of ``numerics/geometry.py``.

In general it is a product whose left operand is a view of the input's windows. With one channel in each group it is a
stencil, and with many it may go by ``winograd``. The gradient of the input is another convolution.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence

from jax import lax

from ....ir.program import Op
from ....numerics.geometry import Axis, Geometry, ceil_div
from ..arrays.moves import padded, reshaped, sliced, transposed, view
from ..arrays.nodes import Copy, Flattened, Formula, Node, Read
from ..arrays.plans import Plan, plan_for, plan_with, shaping
from ..arrays.products import product
from ..arrays.reductions import reduced
from ..arrays.translation import filled, scalar, translates
from ..code.indices import Place
from ..code.instructions import Value
from . import winograd

_MOST_TERMS = 81  # of a stencil
_RUN = 4  # neighbouring outputs of a wide stencil, which share what they load


@translates("mooncake_convolution")
def _convolution(op: Op, *operands: Node) -> list[Node]:
    contraction = op.params["contraction"]
    g, given = contraction.geometry, dict(zip(contraction.operands, operands))
    is_exact = contraction.precision not in (None, (lax.Precision.DEFAULT,) * 2)
    find = {
        "output": lambda: _output(g, given["input"], given["filter"], is_exact, keeps_zeros=True),
        "input": lambda: _output(g.transposed(), given["output"], _turned_round(given["filter"]), is_exact),
        "filter": lambda: _filter_gradient(g, given["input"], given["output"], is_exact),
    }
    return [find[role]() for role in contraction.results]


def _turned_round(w: Node) -> Node:
    """The filter of the transposed convolution."""
    rank = len(w.shape) - 3
    flipped = sliced(w, [*(size - 1 for size in w.shape[:rank]), 0, 0, 0], w.shape, [*[-1] * rank, 1, 1, 1])
    return transposed(flipped, [*range(rank), rank + 2, rank + 1, rank])


def _spread(g: Geometry, x: Node) -> tuple[Geometry, Node]:
    """With the zeros of a dilated input written out."""
    x = padded(x, scalar(0, x.dtype), [(0, 0, 0), *((0, 0, a.input_dilation - 1) for a in g.axes), *[(0, 0, 0)] * 2])
    return g.with_axes(dataclasses.replace(a, size=a.spread, input_dilation=1) for a in g.axes), Copy(x)


def _with_margins(g: Geometry, x: Node) -> Node:
    """Just the part of the padded input that the windows cover."""
    ends = [(a.low, a.reach - a.size - a.low, 0) for a in g.axes]
    return padded(x, scalar(0, x.dtype), [(0, 0, 0), *ends, *[(0, 0, 0)] * (len(x.shape) - g.rank - 1)])


def _windows(g: Geometry, x: Node) -> Node:
    """``(batch, *lengths, *windows, ...)``, from an input with its margins."""

    def moved(place: Place) -> Place:
        each = zip(g.axes, place[1:], place[1 + g.rank :])
        return (place[0], *(at * a.stride + tap * a.dilation for a, at, tap in each), *place[1 + 2 * g.rank :])

    lane = x.plan.lane
    lane = lane + g.rank if lane is not None and lane > g.rank else lane
    return view(x, (g.batch, *g.lengths, *g.windows, *x.shape[1 + g.rank :]), moved, lane)


def _patches(g: Geometry, x: Node) -> tuple[Node, tuple[int, ...]]:
    """``(groups, batch, *lengths, *terms)``, and the shape of the terms."""
    x, last = _with_margins(g, x), g.axes[-1]
    if g.groups == 1 and last.dilation == 1 and 1 < g.inputs < 16 and last.window > 1:
        # Few channels would leave a vector half empty, but a row of the window lies in one piece.
        merged = Axis(last.reach * g.inputs, last.window * g.inputs, last.stride * g.inputs)
        g = dataclasses.replace(g, axes=(*g.axes[:-1], merged), inputs=1)
        x = reshaped(Flattened(x), (*x.shape[: g.rank], merged.size, 1, 1))
    found, rank = _windows(g, x), g.rank
    found = transposed(found, [2 * rank + 1, *range(2 * rank + 1), 2 * rank + 2])
    terms = tuple(size for size in (*g.windows, g.inputs) if size > 1) or (1,)
    return reshaped(found, (*found.shape[: rank + 2], *terms)), terms


def _is_stencil(g: Geometry) -> bool:
    return g.taps * g.inputs <= _MOST_TERMS and g.outputs <= 4


def _output(g: Geometry, x: Node, w: Node, is_exact: bool, keeps_zeros: bool = False) -> Node:
    if any(a.input_dilation > 1 for a in g.axes):
        if all(a.stride == 1 for a in g.axes):
            return _in_phases(g, x, w)
        g, x = _spread(g, x)
    if _is_stencil(g):
        return _stencil(g, x, w)
    if not is_exact and winograd.suits(g):
        return winograd.output(g, x, w, keeps_zeros)
    (left, terms), rank = _patches(g, x), g.rank
    right = reshaped(transposed(w, [rank + 1, *range(rank + 1), rank + 2]), (g.groups, *terms, g.outputs))
    return transposed(product(left, right, 1, len(terms), x.dtype), [*range(1, rank + 2), 0, rank + 2])


def _stencil(g: Geometry, x: Node, w: Node) -> Node:
    shape, rank = g.shape("output"), g.rank
    taps = list(itertools.product(*map(range, (*g.windows, g.inputs))))
    is_wide = g.taps > 9 and g.groups >= 8 and g.outputs == 1 and g.lengths[-1] % _RUN == 0
    windows = _windows(g, Copy(_with_margins(g, x)) if is_wide else _with_margins(g, x))

    def sums(read: Read, places: Sequence[Place]) -> list[Value]:
        """Tap by tap, so that few values are live at once. Two chains of additions hide each other's latency."""
        totals = [[read.code.constant(0, x.dtype)] * (1 + (len(places) == 1)) for _ in places]
        for number, (*tap, channel) in enumerate(taps):
            for total, (*at, group, output) in zip(totals, places):
                factors = read(windows, (*at, *tap, group, channel)), read(w, (*tap, channel, group, output))
                total[number % len(total)] = read.code.fma(*factors, total[number % len(total)])
        return [functools.reduce(operator.add, total) for total in totals]

    if not is_wide:
        lane = None if x.plan.lane in (None, rank + 2) else x.plan.lane
        return Formula(shape, x.dtype, [windows, w], lambda read, place: sums(read, [place])[0], 2 * len(taps), lane)

    def element(read: Read, place: Place) -> Value:
        run = [(*place[:rank], place[rank] * _RUN + k, *place[rank + 2 :]) for k in range(_RUN)]
        return sums(read, run)[place[rank + 1]]

    runs = Formula((*shape[:rank], shape[rank] // _RUN, _RUN, *shape[-2:]), x.dtype, [windows, w], element, len(taps))
    runs.fixed_plan = plan_with(runs.shape, rank + 2, [rank + 1])
    return reshaped(Flattened(runs), shape)


def _in_phases(g: Geometry, x: Node, w: Node) -> Node:
    """Outputs that lie a dilation apart meet real inputs at the same taps, and so are an ordinary convolution."""
    periods = [a.input_dilation for a in g.axes]
    counts = [ceil_div(a.length, a.input_dilation) for a in g.axes]
    phases = {}
    for phase in itertools.product(*map(range, periods)):
        axes, starts, steps = [], [], []
        for a, offset, count in zip(g.axes, phase, counts):
            taps = [k for k in range(a.window) if (offset + k * a.dilation - a.low) % a.input_dilation == 0] or [0]
            step = a.input_dilation // math.gcd(a.input_dilation, a.dilation)
            first, apart = (
                (offset + taps[0] * a.dilation - a.low) // a.input_dilation,
                step * a.dilation // a.input_dilation,
            )
            high = first + (len(taps) - 1) * apart + count - a.size
            is_met = (offset + taps[0] * a.dilation - a.low) % a.input_dilation == 0
            axes.append(Axis(a.size, len(taps), 1, -first, high, apart) if is_met else None)
            starts.append(taps[0])
            steps.append(step)
        shape = (g.batch, *counts, g.groups, g.outputs)
        if None in axes:
            phases[phase] = filled(scalar(0, x.dtype), shape)
        else:
            part = g.with_axes(axis for axis in axes if axis is not None)
            phases[phase] = _output(
                part, x, sliced(w, [*starts, 0, 0, 0], part.shape("filter"), [*steps, 1, 1, 1]), True
            )

    def element(read: Read, place: Place) -> Value:
        return read(phases[place[2 : 2 * g.rank + 1 : 2]], (place[0], *place[1 : 2 * g.rank + 1 : 2], *place[-2:]))

    shape = (g.batch, *itertools.chain(*zip(counts, periods)), g.groups, g.outputs)
    woven = Formula(shape, x.dtype, list(phases.values()), element)
    lane = max(
        (axis for axis in (*range(1, 2 * g.rank, 2), len(shape) - 2, len(shape) - 1) if shape[axis] > 4), default=0
    )
    woven.fixed_plan = plan_with(shape, lane, range(2, 2 * g.rank + 1, 2))
    whole = reshaped(Flattened(woven), (g.batch, *map(operator.mul, counts, periods), g.groups, g.outputs))
    return sliced(whole, [0] * len(whole.shape), g.shape("output"))


def _filter_gradient(g: Geometry, x: Node, dy: Node, is_exact: bool) -> Node:
    if any(a.input_dilation > 1 for a in g.axes):
        if all(a.stride == 1 and min(a.low, a.high) >= 0 for a in g.axes):
            return _turned_round(_filter_gradient(g.transposed(), dy, x, is_exact))
        g, x = _spread(g, x)
    if _is_stencil(g):
        return _stencil_gradient(g, x, dy)
    if not is_exact and winograd.suits(g):
        return winograd.filter_gradient(g, x, dy)
    (left, terms), rank = _patches(g, x), g.rank
    left = transposed(left, [0, *range(rank + 2, len(left.shape)), *range(1, rank + 2)])
    found = product(left, transposed(dy, [rank + 1, *range(rank + 1), rank + 2]), 1, rank + 1, x.dtype)
    return reshaped(transposed(found, [*range(1, len(terms) + 1), 0, len(terms) + 1]), g.shape("filter"))


def _stencil_gradient(g: Geometry, x: Node, dy: Node) -> Node:
    """The totals of many taps stay in registers along the last axis, for one register of groups at a time."""
    rank, lanes = g.rank, shaping().vector_bits // 8 // x.dtype.itemsize
    windows = _windows(g, _with_margins(g, x))
    if g.groups < lanes or g.inputs * g.outputs > 1:
        domain = (g.batch, *g.lengths, *g.shape("filter"))
        term = lambda read, at: read(windows, (*at[:-3], at[-2], at[-3])) * read(dy, (*at[: rank + 1], *at[-2:]))
        kept = list(range(rank + 1, len(domain)))
        is_few = g.elements("filter") <= 32 and g.lengths[-1] > 4
        plan = plan_with(domain, rank, kept) if is_few else plan_for(domain)
        return reduced("reduce_sum", plan, kept, x.dtype, [windows, dy], term)

    def product_at(read: Read, at: Place) -> Value:
        *outer, block, last = at[: rank + 2]
        taps, group = at[rank + 2 : -1], block * lanes + at[-1]
        return read(windows, (*outer, last, *taps, group, 0)) * read(dy, (*outer, last, group, 0))

    blocks = ceil_div(g.groups, lanes)
    domain = (g.batch, *g.lengths[:-1], blocks, g.lengths[-1], *g.windows, lanes)
    taps = range(rank + 2, len(domain) - 1)
    looped = [] if g.taps <= 12 else [*taps[:-1]]
    loops = [axis for axis in (*range(rank + 1), *looped, rank + 1) if domain[axis] > 1]
    plan = Plan(domain, (*loops, len(domain) - 1), len(domain) - 1)
    found = reduced("reduce_sum", plan, [*taps, rank, len(domain) - 1], x.dtype, [windows, dy], product_at)
    whole = reshaped(found, (*g.windows, 1, blocks * lanes, 1))
    return sliced(whole, [0] * len(whole.shape), g.shape("filter"))
