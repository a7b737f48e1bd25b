"""Choosing what a step saves: the fewest bytes from which cheap ops give back all that its pullback reads.

That is a minimum cut between the values that cannot be computed again and the values that are needed.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from ... import _compat, tuning
from ...ad.derivatives import Adjoint
from ...ad.recompute import recompute, safely_repeated
from ...ir.program import Atom, Op, Var
from ...ir.traits import FUNCTIONS, is_cheap
from ...ir.types import nbytes


def save_little(
    adjoint: Adjoint,
    cost: Callable[[Var], float] = lambda var: nbytes(var.aval),
    always: Collection[Op] = (),
    never: Callable[[Op], bool] = lambda op: False,
) -> Adjoint:
    """Move ops to the reverse pass so as to minimise the ``cost`` of what is saved. Those in ``always`` all move."""
    producers: dict[Atom, Op] = {var: op for op in adjoint.forward.ops for var in op.outputs}

    def sources(saved: set[Atom], var: Atom) -> list[Var] | None:
        op = producers.get(var)
        if op is None or op.has_effects or not is_cheap(op) or never(op):
            return None
        if op.name == "name" or not saved.isdisjoint(op.outputs):
            return None
        if op.name in FUNCTIONS and isinstance(var.aval.size, int) and var.aval.size <= tuning.REMAT_FEW_ELEMENTS:
            return None
        return costly(op.inputs)

    def costly(atoms: Iterable[Atom]) -> list[Var]:
        variables = (atom for atom in atoms if isinstance(atom, Var) and not _compat.is_ref(atom.aval))
        return [var for var in variables if producers.get(var) not in always and cost(var)]

    def plan(saved: set[Atom]) -> set[Op]:
        cut_off = _beyond_cut(costly(adjoint.residuals), functools.partial(sources, saved), cost)
        return {producers[var] for var in cut_off}

    repeated = safely_repeated(adjoint, plan)
    return recompute(adjoint, lambda op: op in repeated or op in always, barrier=False)


# A variable is two nodes, before and after paying to save it.
_Node = tuple[Var, bool]


def _beyond_cut(
    needed: list[Var], sources: Callable[[Var], list[Var] | None], cost: Callable[[Var], float]
) -> list[Var]:
    """The variables to compute again, for the minimum cut that is nearest to ``needed``.

    Flow is pushed from each needed variable towards those without ``sources``, until it can reach none.
    """
    capacity: dict[_Node, dict[_Node, float]] = collections.defaultdict(dict)
    ends, stack = set(), list(needed)
    while stack:
        var = stack.pop()
        if (var, True) not in capacity[var, False]:
            capacity[var, False][var, True] = cost(var) + 1  # of two equal cuts, that with fewer arrays
            found = sources(var)
            if found is None:
                ends.add((var, True))
            else:
                capacity[var, True].update({(source, False): math.inf for source in found})
                stack.extend(found)

    cut_off: set[_Node] = set()
    for var in needed:
        while path := _path((var, False), capacity, ends, cut_off):
            flow = min(capacity[start][end] for start, end in path)
            for start, end in path:
                capacity[start][end] -= flow
                capacity[end][start] = capacity[end].get(start, 0) + flow
    return [var for var, paid in cut_off if paid]


def _path(
    start: _Node, capacity: Mapping[_Node, Mapping[_Node, float]], ends: set[_Node], cut_off: set[_Node]
) -> list[tuple[_Node, _Node]]:
    """The edges of a shortest open path to one of ``ends``. Without one, all that was reached is ``cut_off``."""
    parents, queue = {start: start}, collections.deque([start])
    while queue:
        node = queue.popleft()
        if node in ends:
            path = []
            while node != start:
                path.append((parents[node], node))
                node = parents[node]
            return path
        for following, room in capacity[node].items():
            if room > 0 and following not in parents and following not in cut_off:
                parents[following] = node
                queue.append(following)
    cut_off.update(parents)
    return []
