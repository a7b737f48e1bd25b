"""The pullback of a large Cholesky factorisation, in blocks. It is most of the gradient of a Gaussian likelihood."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from ..._compat import Aval
from ...ad.cotangents import Cotangent, Masked, unmask
from ...ad.masks import restrict, used_matrices
from ...ad.registry import built_in
from ...ad.site import Site
from ...backends.xla_cpu.cholesky import cholesky_pullback
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.traits import SELECTS
from ...numerics.matrices import below_diagonal


def _is_worth_blocking(aval: Aval) -> bool:
    size = aval.shape[-1]
    return (
        aval.dtype in (jnp.float32, jnp.float64) and isinstance(size, int) and size >= 2 * tuning.CHOLESKY_LEAST_BLOCK
    )


@fused("symmetrised_cholesky")
def _symmetrised_cholesky(a: Any) -> Any:
    return lax.linalg.cholesky(a, symmetrize_input=True)


_cholesky = fused("large_cholesky")(lambda a: lax.linalg.cholesky_p.bind(a))


@pattern("cholesky", cpu=True)
def large_cholesky(op: Op, graph: Graph) -> Rewrite | None:
    return Rewrite(op.inputs, _cholesky) if _is_worth_blocking(op.inputs[0].aval) else None


@pattern(*SELECTS, cpu=True)
def cholesky_of_mean_with_transpose(op: Op, graph: Graph) -> Rewrite | None:
    """The gradient is symmetric as it comes, so the pullback of ``(a + aᵀ) / 2``, a slow transposition, can go."""
    aval = op.outputs[0].aval
    factor = graph.producer(op.inputs[-1], "cholesky")
    halved = graph.producer(factor.inputs[0], "div") if factor and _is_worth_blocking(aval) else None
    added = halved and graph.producer(halved.inputs[0], "add")
    flipped = added and graph.producer(added.inputs[1], "transpose")
    if halved is None or added is None or flipped is None or flipped.inputs[0] is not added.inputs[0]:
        return None
    is_mirrored = tuple(flipped.params["permutation"]) == (*range(aval.ndim - 2), aval.ndim - 1, aval.ndim - 2)
    divisor = graph.constant(halved.inputs[1])
    if not is_mirrored or divisor is None or (divisor != 2).any() or not _keeps_lower_triangle(op, graph):
        return None
    return Rewrite(flipped.inputs, _symmetrised_cholesky)


def _keeps_lower_triangle(select: Op, graph: Graph) -> bool:
    def before_batching(atom: Atom) -> np.ndarray | None:
        while (spread := graph.producer(atom, "broadcast_in_dim")) is not None:
            added = atom.aval.ndim - spread.inputs[0].aval.ndim
            if tuple(spread.params["broadcast_dimensions"]) != tuple(range(added, atom.aval.ndim)):
                break
            atom = spread.inputs[0]
        return graph.constant(atom)

    which, other = map(before_batching, select.inputs[:2])
    triangle = np.tri(select.outputs[0].aval.shape[-1], dtype=bool)
    return which is not None and other is not None and bool((which == triangle).all()) and not other.any()


@built_in("reverse", "large_cholesky", "symmetrised_cholesky", fast=True, masks=True)
def blocked_cholesky(site: Site) -> Callable[..., Any] | None:
    (aval,) = site.avals
    block = max(tuning.CHOLESKY_LEAST_BLOCK, -(-aval.shape[-1] // tuning.CHOLESKY_MOST_BLOCKS))

    def rule(a: Any) -> Any:
        lower = site.bind(a)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            gradient = cholesky_pullback(lower, unmask(cotangent)[0], block)
            folded = _onto_lower_triangle(gradient) if site.op.name == "large_cholesky" else gradient
            return [restrict(folded, used_matrices([cotangent], aval.ndim - 2))]

        return lower, pullback

    return rule


def _onto_lower_triangle(symmetric: Any) -> Masked:
    depth = below_diagonal(symmetric)
    return Masked(jnp.where(depth > 0, 2 * symmetric, jnp.where(depth == 0, symmetric, 0)), depth >= 0)
