"""A ``while`` that counts from one known integer to another is a ``scan``, which is cheaper to reverse."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ir.graph import Graph
from ...ir.loops import PASSES, Loop, strides
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern

# For `counter <comparison> bound`: the sign of the strides that reach the bound, and whether a step is taken at it.
_COMPARISONS = {"lt": (1, False), "le": (1, True), "gt": (-1, False), "ge": (-1, True)}


@pattern("while")
def counted_loop(op: Op, graph: Graph) -> Rewrite | None:
    loop = Loop.of(op)
    length = _length(loop, lambda index: graph.constant(op.inputs[index]))
    if length is None or PASSES in op.params:
        return None
    # The same function each time, so that calls outside jit find its trace and its compiled code.
    key = ("as scan", length)
    if key not in loop.body.memo:
        loop.body.memo[key] = jax.jit(functools.partial(_as_scan, loop, length))
    return Rewrite(op.inputs, loop.body.memo[key])


def _as_scan(loop: Loop, length: int, *operands: Any) -> list[Any]:
    consts, carry, _ = loop.split(operands)
    return lax.scan(lambda carry, _: (loop.body.run(*consts, *carry), None), carry, length=length)[0]


def _length(loop: Loop, operand: Callable[[int], Any]) -> int | None:
    assert loop.test is not None
    test, steps = Graph(loop.test), strides(loop.body, loop)
    comparison = test.producer(loop.test.outputs[0], *_COMPARISONS)
    if comparison is None or loop.test.has_effects:
        return None

    def progression(atom: Atom) -> tuple[int, int] | None:
        """The first value of an integer, and its stride."""
        while (cast := test.producer(atom, "convert_element_type")) and cast.inputs[0].aval.dtype == atom.aval.dtype:
            atom = cast.inputs[0]
        index = test.program.inputs.index(atom) if atom in test.program.inputs else None  # type: ignore[arg-type]
        start = test.constant(atom) if index is None else operand(index)
        if start is None or not jnp.issubdtype(atom.aval.dtype, jnp.signedinteger):
            return None
        if index in loop.carried and index not in steps:
            return None
        return int(start), steps.get(index, 0)  # type: ignore[arg-type]

    left, right = map(progression, comparison.inputs)
    if left is None or right is None:
        return None
    sign, is_inclusive = _COMPARISONS[comparison.name]
    gap, closing = sign * (right[0] - left[0]) + is_inclusive, sign * (left[1] - right[1])
    if closing <= 0:
        return None
    length, limits = max(-(-gap // closing), 0), jnp.iinfo(comparison.inputs[0].aval.dtype)
    wraps = any(not limits.min <= start + length * stride <= limits.max for start, stride in (left, right))
    return None if wraps else length
