"""From the graph to the pattern: for each result, the inputs that reach it."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ... import tuning
from .graph import Graph, too_dense
from .moves import Array

_CHUNK = 2**24  # members of sets that are sorted at a time


def incidence(rows: Array, columns: Array, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def distinct(numbers: Array) -> Array:
    numbers = np.sort(numbers, None)
    return numbers[np.append(True, numbers[1:] != numbers[:-1])[: len(numbers)]]


def _ranges(starts: Array, sizes: Array) -> Array:
    """All of ``range(start, start + size)``, one after another."""
    ends = sizes.cumsum()
    return np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1] if len(ends) else 0)


def pattern_of(graph: Graph, inputs: Array, outputs: Array) -> sparse.csr_array:
    """``inputs`` and ``outputs`` are vectors of nodes."""
    wanted, rows = np.unique(outputs, return_inverse=True)
    # Nodes of their own at the end, so that no edge leaves one and none is on a cycle.
    ends, count = graph.count + np.arange(len(wanted)), graph.count + len(wanted)
    sources, targets = map(np.concatenate, zip(graph.edges(), (wanted, ends)))
    if not (sources < targets).all():  # a loop: all the nodes on a cycle have the same set
        _, labels = csgraph.connected_components(incidence(sources, targets, (count, count)), connection="strong")
        names = np.empty(count, np.int64)
        names[labels] = np.arange(count)
        sources, targets = names[labels[sources]], names[labels[targets]]
        sources, targets = sources[sources != targets], targets[sources != targets]
    is_backwards = 4 * len(ends) < len(inputs)  # then the sets of results that each node reaches are the smaller

    def refuse(node: int, entries: int) -> Exception:
        op = graph.origin(wanted[node - graph.count] if node >= graph.count else node)
        return too_dense(op, f"This pattern, or that of a value on the way to it, has at least {entries:,} entries")

    if is_backwards:
        found = _Sets(targets, sources, ends, inputs, count, refuse).matrix().T.tocsr()
    else:
        found = _Sets(sources, targets, inputs, ends, count, refuse).matrix()
    sizes = np.diff(found.indptr)[rows].astype(np.int64)
    if (entries := int(sizes.sum())) > tuning.SPARSE_MOST_ENTRIES:
        raise too_dense(graph.origin(outputs[sizes.argmax()]), f"This pattern has {entries:,} entries")
    return found[rows]


class _Sets:
    """For each of the ``lasts``, the numbers of the ``firsts`` from which edges lead to it. There is no cycle."""

    def __init__(
        self, sources: Array, targets: Array, firsts: Array, lasts: Array, count: int, refuse: Callable[..., Exception]
    ) -> None:
        self._firsts, self._lasts, self._refuse = firsts, lasts, refuse
        self._after = _contracted(sources, targets, firsts, lasts, count)
        self._before = self._after.T.tocsr()
        self._readers = np.diff(self._after.indptr).astype(np.int64)  # that have yet to read each set
        self._readers[lasts] += 1
        # All the sets lie in one pool.
        self._pool, self._used = np.arange(len(firsts), dtype=np.int32), len(firsts)
        self._starts, self._sizes = np.zeros((2, count), np.int64)
        self._starts[firsts], self._sizes[firsts] = self._pool, 1

    def matrix(self) -> sparse.csr_array:
        waiting, level = np.diff(self._before.indptr), self._firsts
        while len(level):
            readers, _ = _neighbours(self._after, level)
            np.subtract.at(waiting, readers, 1)
            if len(level := distinct(readers[waiting[readers] == 0])):
                self._unite(level)
        sizes = self._sizes[self._lasts]
        parts = np.ones(sizes.sum(), bool), self._members(self._lasts), np.append(0, sizes.cumsum())
        return sparse.csr_array(parts, (len(sizes), len(self._firsts)))

    def _members(self, nodes: Array) -> Array:
        return self._pool[_ranges(self._starts[nodes], self._sizes[nodes])]

    def _unite(self, level: Array) -> None:
        sources, counts = _neighbours(self._before, level)
        sizes, edges = self._sizes[sources], np.append(0, counts.cumsum())
        if (least := int(np.maximum.reduceat(sizes, edges[:-1]).sum())) > tuning.SPARSE_MOST_ENTRIES:
            raise self._refuse(self._culprit(sources[sizes.argmax()]), least)
        totals, width = np.add.reduceat(sizes, edges[:-1]), len(self._firsts)
        cuts = np.flatnonzero(np.diff(totals.cumsum() // _CHUNK)) + 1 if totals.sum() > _CHUNK else ()
        for start, stop in itertools.pairwise([0, *cuts, len(level)]):
            read, owners = sources[edges[start] : edges[stop]], np.repeat(np.arange(stop - start), totals[start:stop])
            owners, members = np.divmod(distinct(owners * width + self._members(read)), width)
            np.subtract.at(self._readers, read, 1)
            self._keep(level[start:stop], np.bincount(owners, minlength=stop - start), members)

    def _keep(self, nodes: Array, sizes: Array, members: Array) -> None:
        if self._used + len(members) > len(self._pool):
            live = np.flatnonzero((self._readers > 0) & (self._sizes > 0))
            kept, held = self._members(live), self._sizes[live]
            entries = len(kept) + len(members)
            least = max(entries - len(self._sizes), self._sampled if 32 * entries > tuning.SPARSE_MOST_ENTRIES else 0)
            if least > tuning.SPARSE_MOST_ENTRIES:
                raise self._refuse(self._culprit(int(live[held.argmax()])), least)
            self._pool, self._used = np.empty(2 * entries + len(self._sizes), np.int32), len(kept)
            self._pool[: len(kept)], self._starts[live] = kept, held.cumsum() - held
        self._pool[self._used : self._used + len(members)] = members
        self._starts[nodes], self._sizes[nodes] = self._used + sizes.cumsum() - sizes, sizes
        self._used += len(members)

    @functools.cached_property
    def _sampled(self) -> int:
        """A number of entries that the matrix is all but certain to exceed, so that a vast one is refused soon."""
        is_first = np.zeros(len(self._sizes), bool)
        is_first[self._firsts] = True
        before = self._before.astype(float)  # which each search would otherwise convert
        search = functools.partial(csgraph.breadth_first_order, before, return_predecessors=False)
        sizes = sorted(is_first[search(node)].sum() for node in np.random.default_rng(0).choice(self._lasts, 16))
        return int(sizes[4]) * len(self._lasts) // 16  # were fewer rows so long, 12 of 16 would be a 1e-11 chance

    def _culprit(self, node: int) -> int:
        """The earliest node on the way to this one that has most of its members."""
        size = self._sizes[node]
        while len(sources := _neighbours(self._before, np.array([node]))[0]):
            if 2 * self._sizes[largest := sources[self._sizes[sources].argmax()]] <= size:
                break
            node = largest
        return node


def _neighbours(matrix: sparse.csr_array, nodes: Array) -> tuple[Array, Array]:
    """Those of each node in turn, and how many each has."""
    starts = matrix.indptr[nodes]
    counts = matrix.indptr[nodes + 1] - starts
    return matrix.indices[_ranges(starts, counts)], counts


def _reached(sources: Array, targets: Array, starts: Array, count: int) -> Array:
    edges = incidence(np.append(sources, np.full(len(starts), count)), np.append(targets, starts), (count + 1,) * 2)
    found = np.zeros(count + 1, bool)
    found[csgraph.breadth_first_order(edges, count, return_predecessors=False)] = True
    return found


def _contracted(sources: Array, targets: Array, firsts: Array, lasts: Array, count: int) -> sparse.csr_array:
    """The edges that matter. A node with one reader becomes part of it, so a running total keeps just one set."""
    is_useful = _reached(sources, targets, firsts, count)[sources] & _reached(targets, sources, lasts, count)[targets]
    edges = incidence(sources[is_useful], targets[is_useful], (count, count))
    is_merged, owners = np.diff(edges.indptr) == 1, np.arange(count)
    is_merged[firsts] = False
    pending = np.flatnonzero(is_merged)
    owners[pending] = edges.indices[edges.indptr[pending]]
    while len(pending := pending[is_merged[owners[pending]]]):
        owners[pending] = owners[owners[pending]]
    sources, targets = edges.tocoo().coords
    return incidence(sources[~is_merged[sources]], owners[targets[~is_merged[sources]]], (count, count))
