"""Short chains of arithmetic on one large array. To repeat one costs less than to store its result and load that."""

from collections.abc import Sequence
from typing import NamedTuple

from .... import tuning
from ..arrays.nodes import Elementwise, Node


class _Chain(NamedTuple):
    root: Node
    links: frozenset[Node]

    @property
    def cost(self) -> int:
        return sum(link.cost for link in self.links)


def chain_costs(nodes: Sequence[Node]) -> dict[Node, int]:
    """For the end of each chain, the instructions from its root. ``nodes`` come after their sources."""
    chains: dict[Node, _Chain] = {}
    for node in nodes:
        if isinstance(node, Elementwise) and node.size * node.dtype.itemsize >= tuning.NATIVE_LEAST_CHAINED:
            before = [chains.get(x) or _Chain(x, frozenset()) for x in node.sources if 4 * x.size > node.size]
            if len({each.root for each in before}) == 1:
                chain = _Chain(before[0].root, frozenset([node]).union(*(each.links for each in before)))
                # A mask, or a value in half precision, is kept so that a wider array need not be.
                if chain.cost <= tuning.NATIVE_MOST_REPEATED and chain.root.dtype.itemsize <= node.dtype.itemsize:
                    chains[node] = chain
    return {node: chain.cost for node, chain in chains.items()}


def argument_of(node: Node) -> Node | None:
    """That of a costly function, before any scaling. Two of one argument share work, as ``tanh`` and its slope do."""
    if not isinstance(node, Elementwise) or node.cost <= tuning.NATIVE_MOST_REPEATED:
        return None
    while len(arrays := [x for x in node.sources if x.size > 1]) == 1:
        if not isinstance(node := arrays[0], Elementwise) or node.cost > 1:
            break
    return node
