"""Choosing what a step saves: the fewest bytes from which cheap ops give back all that its pullback reads.

That is a minimum cut between the values that cannot be computed again and the values that are needed.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from .... import _compat
from ....engine.cotangents import is_differentiable
from ....engine.derivatives import Adjoint
from ....engine.recompute import recompute
from ....program.ir import Atom, Op, Var, nbytes
from ....program.read import program_of

READS = frozenset({"slice", "dynamic_slice", "gather"})
_MOVES = READS | set(
    "broadcast_in_dim reshape squeeze transpose rev split unstack stack concatenate pad iota copy pvary "
    "convert_element_type stop_gradient real imag complex conj reduce_precision mooncake_in_order".split()
)
_ARITHMETIC = frozenset(
    "add add_any sub mul div rem neg abs sign max min clamp square integer_pow one_minus_square floor ceil round "
    "select_n eq ne lt le gt ge and or not xor is_finite reduce_and reduce_or mooncake_is_batched".split()
)
_FUNCTIONS = frozenset("exp exp2 expm1 log log1p log2 sin cos tan tanh sinh cosh logistic sqrt rsqrt erf erfc".split())
# A call to a function such as `sin` on so few elements costs more than storing them.
_FEW_ELEMENTS = 4


def is_cheap(op: Op) -> bool:
    """Whether ``op`` takes about one pass over its result, and gives the same result however it is batched."""
    if op.name in ("jit", "custom_jvp_call") or op.body is not None:
        body = op.body or program_of(op.params.get("jaxpr") or op.params["call_jaxpr"])
        if "cheap" not in body.memo:
            body.memo["cheap"] = all(map(is_cheap, body.ops))
        return body.memo["cheap"]
    return op.name in _MOVES or op.name in _ARITHMETIC or op.name in _FUNCTIONS


def save_little(
    adjoint: Adjoint,
    cost: Callable[[Var], float] = lambda var: nbytes(var.aval),
    always: Collection[Op] = (),
    never: Callable[[Op], bool] = lambda op: False,
) -> Adjoint:
    """Move ops to the reverse pass so as to minimise the ``cost`` of what is saved. Those in ``always`` all move."""
    producers: dict[Atom, Op] = {var: op for op in adjoint.forward.ops for var in op.outputs}
    exact = _compared(adjoint)

    def sources(var: Atom) -> list[Var] | None:
        op = producers.get(var)
        if op is None or op.has_effects or not is_cheap(op) or never(op):
            return None
        if op.name not in _MOVES and var in exact:
            return None
        if op.name in _FUNCTIONS and isinstance(var.aval.size, int) and var.aval.size <= _FEW_ELEMENTS:
            return None
        return costly(op.inputs)

    def costly(atoms: Iterable[Atom]) -> list[Var]:
        variables = (atom for atom in atoms if isinstance(atom, Var) and not _compat.is_ref(atom.aval))
        return [var for var in variables if producers.get(var) not in always and cost(var)]

    repeated = {producers[var] for var in _beyond_cut(costly(adjoint.residuals), sources, cost)}
    return recompute(adjoint, lambda op: op in repeated or op in always, barrier=False)


def _compared(adjoint: Adjoint) -> set[Atom]:
    """The floats that are tested for equality, as a maximum's pullback does. Computed again, they may round otherwise."""
    found: set[Atom] = set()
    for op in reversed([*adjoint.forward.ops, *adjoint.reverse.ops]):
        is_comparison = op.name in ("eq", "ne") and len({atom for atom in op.inputs if isinstance(atom, Var)}) == 2
        if is_comparison or (op.name in _MOVES and not found.isdisjoint(op.outputs)):
            found.update(atom for atom in op.inputs if is_differentiable(atom.aval))
    return found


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
            capacity[var, False][var, True] = cost(var)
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
