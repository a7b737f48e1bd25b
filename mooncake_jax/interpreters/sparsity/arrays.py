"""How nodes pass through arithmetic, moves, sums, products, windows and solves."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ... import tuning
from ...ir.program import Op
from ...ir.read import program_of
from ...ir.traits import ELEMENTWISE
from ...rules.linalg.implicit import operand_groups
from . import moves
from .facts import Fact, chosen
from .graph import Graph
from .moves import Array, Shape, spread
from .walk import Walk, follows, nodes_of


def _masked(nodes: Array, mask: Array) -> Array:
    return nodes if mask.all() else np.asarray(moves.compact(nodes) * mask)


@follows(*ELEMENTWISE, "rem", "nextafter")
def _elementwise(walk: Walk, op: Op, *operands: Fact) -> Array:
    return walk.graph.union([x.nodes for x in operands if x.nodes is not None], op.outputs[0].aval.shape)


@follows("mul")
def _product(walk: Walk, op: Op, a: Fact, b: Fact) -> Array:
    terms = [_masked(x.nodes, other.support()) for x, other in ((a, b), (b, a)) if x.nodes is not None]
    return walk.graph.union(terms, op.outputs[0].aval.shape)


@follows("select_n")
def _selection(walk: Walk, op: Op, which: Fact, *cases: Fact) -> Array:
    each = zip(cases, chosen(which, len(cases)))
    return walk.graph.union([_masked(x.nodes, mask) for x, mask in each if x.nodes is not None], cases[0].aval.shape)


@follows(*moves.STATIC)
def _move(walk: Walk, op: Op, *operands: Fact) -> list[Any]:
    is_unchanged = moves.STATIC[op.name] is moves.STATIC["copy"]
    return list(operands) if is_unchanged else moves.moved(op, [*map(nodes_of, operands)])


@follows("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
def _reduction(walk: Walk, op: Op, x: Fact) -> Array:
    return walk.graph.reduced(x.nodes, op.params["axes"]).squeeze(tuple(op.params["axes"]))


@follows("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _running(walk: Walk, op: Op, x: Fact) -> Array:
    return walk.graph.running(x.nodes, op.params["axis"], op.params["reverse"])


@follows("fft")
def _fourier(walk: Walk, op: Op, x: Fact) -> Array:
    return walk.graph.reduced(x.nodes, range(x.aval.ndim - len(op.params["fft_lengths"]), x.aval.ndim))


# ---- products


def _contracted(walk: Walk, op: Op, nodes: Array, support: Array) -> Array:
    """From ``(batch, rows, terms)``, and where ``(batch, terms, columns)`` may be nonzero. It may need broadcasting."""
    graph = walk.graph
    if support.all():
        return graph.reduced(nodes, [2])
    if np.count_nonzero(support) * nodes.shape[1] > tuning.SPARSE_MOST_LINKS:
        walk.guesses[op] = "its constant operand is too large for its zeros to be followed"
        return graph.reduced(nodes, [2])
    (batch, term, column), found = np.nonzero(support), graph.fresh((*nodes.shape[:2], support.shape[2]))
    graph.link(nodes[batch, :, term], found[batch, :, column])
    return found


def _matrices(x: Array, *groups: Sequence[int]) -> Array:
    """With each group of axes as one. A single number stays as it is."""
    if not x.ndim and any(groups):
        return x
    return x.transpose([*itertools.chain(*groups)]).reshape([math.prod(x.shape[a] for a in axes) for axes in groups])


def _support(x: Fact) -> Array:
    return x.support() if x.support() is np.True_ else spread(x.support(), x.aval.shape)


@follows("dot_general")
def _dot_general(walk: Walk, op: Op, *operands: Fact) -> Array:
    (summed, batch), terms = op.params["dimension_numbers"], []
    own = [[a for a in range(x.aval.ndim) if a not in (*summed[s], *batch[s])] for s, x in enumerate(operands)]
    for side, other in ((0, 1), (1, 0)):
        if (nodes := operands[side].nodes) is not None:
            support = _matrices(_support(operands[other]), batch[other], summed[other], own[other])
            found = _contracted(walk, op, _matrices(nodes, batch[side], own[side], summed[side]), support)
            sizes = [[operands[s].aval.shape[axis] for axis in own[s]] for s in (side, other)]
            sizes[1] = sizes[1] if found.shape[2] != 1 else [1] * len(sizes[1])
            first, second = sizes[::-1] if side else sizes
            found = found.swapaxes(1, 2) if side else found
            terms.append(found.reshape((*op.outputs[0].aval.shape[: len(batch[0])], *first, *second)))
    return walk.graph.union(terms, op.outputs[0].aval.shape)


# ---- windows


def _taps(x: Array, out: Shape, window: Shape, strides: Shape, padding: Any, gaps: Any, dilation: Any) -> Iterator[Any]:
    """For each place in the window, what lies there for each result. All but ``x`` are for its last axes."""
    x = moves.padded(x, [(0, 0, 0)] * (x.ndim - len(out)) + [(*ends, gap - 1) for ends, gap in zip(padding, gaps)])
    for tap in itertools.product(*map(range, window)):
        each = zip(tap, dilation, out, strides)
        yield x[(..., *(slice(at * step, at * step + size * stride, stride) for at, step, size, stride in each))]


def _pooled(op: Op, x: Array, out: Shape) -> Iterator[Array]:
    dilations = (op.params.get(name, [1] * x.ndim) for name in ("base_dilation", "window_dilation"))
    return _taps(x, out, *(op.params[name] for name in ("window_dimensions", "window_strides", "padding")), *dilations)


@follows("reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_gather_add")
def _pooling(walk: Walk, op: Op, x: Fact, *_: Fact) -> Array:
    found = walk.graph.fresh(op.outputs[0].aval.shape)
    for tap in _pooled(op, nodes_of(x), found.shape):
        walk.graph.link(tap, found)
    return found


@follows("select_and_scatter_add")
def _unpooling(walk: Walk, op: Op, x: Fact, _: Fact) -> Array:
    found = walk.graph.fresh(op.outputs[0].aval.shape)
    for tap in _pooled(op, found, x.aval.shape):
        walk.graph.link(nodes_of(x), tap)
    return found


@follows("conv_general_dilated")
def _convolution(walk: Walk, op: Op, x: Fact, w: Fact) -> Array | None:
    """A product of the input's windows and the filter, for each group."""
    params, groups = op.params, op.params["feature_group_count"]
    (x_axes, w_axes, y_axes), shape = params["dimension_numbers"], op.outputs[0].aval.shape
    (batch, _, *out), (channels, depth, *window) = (shape[a] for a in y_axes), (w.aval.shape[a] for a in w_axes)
    rows, terms = batch * math.prod(out), depth * math.prod(window)
    if params["batch_group_count"] > 1 or groups * rows * terms > tuning.SPARSE_MOST_ENTRIES:
        return None
    filters = lambda w: w.transpose(w_axes).reshape(groups, channels // groups, terms) if w.ndim else w
    parts = [] if w.nodes is None else [walk.graph.reduced(filters(w.nodes), [2]).swapaxes(1, 2)]
    if x.nodes is not None and terms:
        geometry = (params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        windows = np.stack([*_taps(x.nodes.transpose(x_axes), tuple(out), tuple(window), *geometry)], 2)
        windows = windows.reshape(batch, groups, terms, math.prod(out)).transpose(1, 0, 3, 2)
        support = filters(_support(w))
        parts.append(
            _contracted(walk, op, windows.reshape(groups, rows, terms), support.mT if support.ndim else support)
        )
    found = walk.graph.union(parts, (groups, rows, channels // groups)).reshape(groups, batch, *out, channels // groups)
    return np.moveaxis(found, (0, -1), (1, 2)).reshape(batch, channels, *out).transpose(np.argsort(y_axes))


# ---- solves


def _of_each_matrix(graph: Graph, x: Fact, rank: int) -> Array:
    """The union of its last ``rank`` axes, in the place of two."""
    batch = x.aval.shape[: x.aval.ndim - rank]
    return graph.reduced(nodes_of(x), range(len(batch), x.aval.ndim)).reshape((*batch, 1, 1))


@follows("triangular_solve")
def _triangular_solve(walk: Walk, op: Op, a: Fact, b: Fact) -> Array:
    is_left, is_lower = op.params["left_side"], op.params["lower"] != op.params["transpose_a"]
    along = walk.graph.running(nodes_of(b), -2 if is_left else -1, is_lower != is_left)
    return walk.graph.union([along, _of_each_matrix(walk.graph, a, 2)], b.aval.shape)


@follows("tridiagonal_solve")
def _tridiagonal_solve(walk: Walk, op: Op, *operands: Fact) -> Array:
    (*diagonals, b), graph = operands, walk.graph
    columns = graph.reduced(nodes_of(b), [b.aval.ndim - 2])
    return graph.union([columns, *(_of_each_matrix(graph, x, 1) for x in diagonals)], b.aval.shape)


@follows("custom_linear_solve")
def _linear_solve(walk: Walk, op: Op, *operands: Fact) -> list[Fact]:
    _, _, consts, _, b = operand_groups(op.params, operands)
    return walk.run(program_of(op.params["jaxprs"].solve), [*consts, *b])
