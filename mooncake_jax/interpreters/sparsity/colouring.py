"""Columns that share no row can be found by one pass, whose seed is their sum. They are given one *colour*.

The colourings are greedy, and take time about linear in the entries. A set of colours is the bits of an integer. The
terms are those of Gebremedhin, Manne and Pothen, "What color is your Jacobian?" (SIAM Review, 2005).
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from .moves import Array

_REVERSE_COST, _REVERSE_START = 1.5, 1  # of a pass, and of having any, in forward passes


@dataclasses.dataclass(frozen=True, eq=False)
class Colouring:
    """``columns`` and ``rows`` have the pass that each is seeded in, forward and reverse, or -1.

    ``sources`` has the place of each entry among the results of all the forward passes and then all the reverse ones.
    """

    columns: Array
    rows: Array
    sources: Array

    @property
    def passes(self) -> tuple[int, int]:
        return _count(self.columns), _count(self.rows)


def _count(colours: Array) -> int:
    return int(colours.max(initial=-1)) + 1


def _cost(forward: int, reverse: int) -> float:
    return forward + (_REVERSE_START + _REVERSE_COST * reverse if reverse else 0)


def _lowest_free(taken: int) -> int:
    return (~taken & (taken + 1)).bit_length() - 1


def _by_degree(matrix: sparse.csr_array) -> Iterator[tuple[int, list[int]]]:
    """Each row that has entries, with their columns. The long ones come first, and those alike keep their order."""
    sizes, starts = np.diff(matrix.indptr), matrix.indptr.tolist()
    typical = max(np.median(sizes), 1) if len(sizes) else 1
    ranks = np.where(sizes > 1.25 * typical, -sizes, 0)
    for row in np.argsort(ranks, kind="stable").tolist():
        if starts[row] < starts[row + 1]:
            yield row, matrix.indices[starts[row] : starts[row + 1]].tolist()


def _row_colours(matrix: sparse.csr_array) -> Array:
    """Rows that share a column differ."""
    seen, colours = [0] * matrix.shape[1], [-1] * matrix.shape[0]
    for row, columns in _by_degree(matrix):
        taken = 0
        for column in columns:
            taken |= seen[column]
        colours[row] = _lowest_free(taken)
        bit = 1 << colours[row]
        for column in columns:
            seen[column] |= bit
    return np.array(colours, np.int64)


def _splits(pattern: sparse.csr_array, rows: Array, columns: Array) -> Iterator[tuple[float, Array]]:
    """Ways to give the entries to the two modes: the least that each can cost, and which entries go in reverse.

    The longest rows go in reverse and the others forwards, or the longest columns forwards and the others in reverse.
    """
    longest = lambda lines: int(np.bincount(lines).max(initial=0))
    for lines, is_reverse in ((rows, True), (columns, False)):
        sizes = np.bincount(lines)
        ranks = np.frexp(sizes)[1]
        for rank in np.unique(ranks[sizes > 0]):
            reverse = (ranks > rank)[lines] == is_reverse
            yield _cost(longest(rows[~reverse]), longest(columns[reverse])), reverse


def coloured(pattern: sparse.csr_array, forward: bool = True, reverse: bool = True) -> Colouring:
    """By the modes that are allowed, or by both at once for a matrix with a border."""
    rows, columns = (x.astype(np.int64) for x in pattern.tocoo().coords)
    splits = list(_splits(pattern, rows, columns)) if forward and reverse else []
    found: list[Colouring] = []
    for least, is_reverse in sorted(splits, key=lambda split: split[0])[:3] or [(0, np.full(len(rows), not forward))]:
        if found and 1.5 * least >= min(_cost(*each.passes) for each in found):
            break
        parts = (
            sparse.csr_array((mask[mask], (rows[mask], columns[mask])), pattern.shape)
            for mask in (~is_reverse, is_reverse)
        )
        by_column, by_row = _row_colours(next(parts).T.tocsr()), _row_colours(next(parts))
        ahead = by_column[columns] * pattern.shape[0] + rows
        back = _count(by_column) * pattern.shape[0] + by_row[rows] * pattern.shape[1] + columns
        found.append(Colouring(by_column, by_row, np.where(is_reverse, back, ahead)))
    return min(found, key=lambda each: _cost(*each.passes))


def coloured_by_symmetry(pattern: sparse.csr_array) -> Colouring:
    """A restricted star colouring: two columns that share a row may have one colour, if that row's own is lower.

    So an entry can always be read in the row of whichever of its two has the higher colour. Each colour is given out in
    turn, as by Powell and Toint.
    """
    size, waiting, colour = pattern.shape[0], list(_by_degree(pattern)), 0
    colours, near = [-1] * size, [-1] * size  # the last colour that each was seen to be at or beside
    while waiting:
        left = []
        for row, columns in waiting:
            if near[row] == colour or colour in map(near.__getitem__, columns):
                left.append((row, columns))
                continue
            colours[row] = colour
            for column in columns:
                if colours[column] < 0:
                    near[column] = colour
        waiting, colour = left, colour + 1
    found, (rows, columns) = np.array(colours, np.int64), pattern.tocoo().coords
    sources = np.minimum(found[rows], found[columns]) * size + np.where(found[rows] >= found[columns], rows, columns)
    return Colouring(found, np.full(size, -1), sources)
