"""The pattern of a program that is linear in its last inputs."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...ir.program import Op, Program
from . import arrays, control, indexing  # noqa: F401  (they register their followers)
from .facts import Fact
from .moves import Array
from .reach import pattern_of
from .walk import Walk, nodes_of


def flat(nodes: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int32), *map(np.ravel, nodes)])


def detected(program: Program, count: int) -> tuple[sparse.csr_array, dict[Op, str]]:
    """Its outputs by its last ``count`` inputs, and why it may be denser than the truth, by op."""
    walk, first = Walk(), len(program.inputs) - count
    seeds = [Fact(aval, walk.graph.fresh(aval.shape)) for aval in program.in_avals[first:]]
    results = walk.run(program, [*map(Fact, program.in_avals[:first]), *seeds])
    return pattern_of(walk.graph, *(flat([*map(nodes_of, facts)]) for facts in (seeds, results))), walk.guesses
