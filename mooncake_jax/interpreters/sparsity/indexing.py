"""How nodes pass through reads and writes. Along an axis whose index is data, any element may be touched."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.lax import GatherScatterMode as Mode

from ...ir.program import Op
from ...ir.traits import WRITES
from . import moves
from .facts import Fact, versions
from .moves import Array, spread
from .walk import Walk, follows, nodes_of


def _for_each_version(walk: Walk, op: Op, indices: Sequence[Fact], follow: Callable[..., Array]) -> Array:
    """The union of ``follow(*indices)``. An index that is not known is given as zero."""
    if not all(x.is_known for x in indices):
        walk.guesses[op] = "its index depends on data"
    known = [x if x.is_known else Fact.given(x.aval, [np.zeros(x.aval.shape, x.aval.dtype)]) for x in indices]
    return walk.graph.union([np.asarray(follow(*each)) for each in versions(known)], op.outputs[0].aval.shape)


def _blurred(walk: Walk, nodes: Array, axes: Sequence[int]) -> Array:
    return spread(walk.graph.reduced(nodes, axes), nodes.shape) if axes else nodes


def _loose_axes(whole: Fact, part: Sequence[int], starts: Sequence[Fact]) -> list[int]:
    return [axis for axis, x in enumerate(starts) if not x.is_known and part[axis] < whole.aval.shape[axis]]


@follows("dynamic_slice")
def _dynamic_slice(walk: Walk, op: Op, x: Fact, *starts: Fact) -> Array:
    shape = op.outputs[0].aval.shape
    nodes = _blurred(walk, nodes_of(x), _loose_axes(x, shape, starts))
    return _for_each_version(walk, op, starts, lambda *at: nodes[moves.window(nodes.shape, shape, at)])


@follows("dynamic_update_slice")
def _dynamic_update_slice(walk: Walk, op: Op, x: Fact, new: Fact, *starts: Fact) -> Array:
    loose, old = _loose_axes(x, new.aval.shape, starts), nodes_of(x)

    def written(*at: Array) -> Array:
        found = np.zeros(old.shape, old.dtype) if loose else old.copy()
        found[moves.window(old.shape, new.aval.shape, at)] = nodes_of(new)
        return walk.graph.union([old, _blurred(walk, found, loose)], old.shape) if loose else found

    return _for_each_version(walk, op, starts, written)


def _vectors(indices: Fact, axes: Sequence[int]) -> tuple[list[Fact], list[int]]:
    """The parts of a gather's or a scatter's indices, and those of the ``axes`` that they index by data."""
    parts = indices.components()
    is_known = [x.is_known for x in parts for _ in range(x.aval.shape[-1])]
    return parts, [axis for axis, flag in zip(axes, is_known) if not flag]


@follows("gather")
def _gather(walk: Walk, op: Op, x: Fact, indices: Fact) -> Array | None:
    if op.params["mode"] == Mode.ONE_HOT:
        return None
    parts, loose = _vectors(indices, op.params["dimension_numbers"].start_index_map)
    nodes = _blurred(walk, nodes_of(x), loose)
    return _for_each_version(walk, op, parts, lambda *at: moves.taken(nodes, moves.targets(op, np.concatenate(at, -1))))


@follows(*WRITES - {"dynamic_update_slice"})
def _scatter(walk: Walk, op: Op, x: Fact, indices: Fact, new: Fact) -> Array:
    graph, old = walk.graph, nodes_of(x)
    parts, loose = _vectors(indices, op.params["dimension_numbers"].scatter_dims_to_operand_dims)
    replaces = op.name == "scatter" and op.params["update_jaxpr"] is None

    def written(*at: Array) -> Array:
        places = moves.targets(op, np.concatenate(at, -1))
        touched, which = np.unique(places[places >= 0], return_inverse=True)
        found, totals = np.zeros(old.shape, old.dtype) if loose else old.copy(), graph.fresh(touched.shape)
        graph.link(nodes_of(new)[places >= 0], totals[which])
        if not replaces:
            graph.link(found.flat[touched], totals)
        found.flat[touched] = totals
        return graph.union([old, _blurred(walk, found, loose)], old.shape) if loose else found

    return _for_each_version(walk, op, parts, written)
