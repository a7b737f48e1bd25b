"""The square root of a matrix, which is smooth at a repeated eigenvalue although its Schur form is not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import _compat
from ...ir.axes import body_of
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import behind
from ...numerics.linalg import solve_anticommutator
from ...numerics.matrices import product
from ...rules.linalg.define import Point, tangent_map


@fused("sqrtm")
def _sqrtm(a: Any) -> Any:
    return jnp.vectorize(jax.scipy.linalg.sqrtm, signature="(n,n)->(n,n)")(a)


@pattern("dot_general")
def jax_sqrtm(op: Op, graph: Graph) -> Rewrite | None:
    """``Z √T Zᴴ``, where ``√T`` comes from JAX's private loop. Unlike the Schur form, it is smooth at a tie."""
    first = graph.producer(op.inputs[0], "dot_general")
    decomposition = first and graph.producer(first.inputs[0], "schur")
    root = first and decomposition and graph.producer(first.inputs[1])
    if decomposition is None or root is None or not _is_triangular_root(root):
        return None
    if behind(op.inputs[1], graph, "conj", "transpose") is not decomposition.outputs[-1]:
        return None
    return Rewrite(decomposition.inputs, _sqrtm)


def _is_triangular_root(op: Op) -> bool:
    if (body := body_of(op)) is not None:
        return any(map(_is_triangular_root, body.ops))
    origin = op.name == "scan" and _compat.defined_in_jax(_compat.open_jaxpr(op.params["jaxpr"]).debug_info)
    return origin == "scipy/linalg.py:j_loop"


@tangent_map("sqrtm")
def sqrtm(point: Point, da: Any) -> list[Any]:
    """``S dS + dS S = dA``. As a ``custom_linear_solve``, that can be differentiated again."""
    (root,) = point.factors
    triangle, basis = lax.linalg.schur(lax.stop_gradient(root))
    return [
        lax.custom_linear_solve(
            lambda x: product(root, x) + product(x, root),
            da,
            solve=lambda _, rhs: solve_anticommutator(triangle, basis, rhs),
            transpose_solve=lambda _, rhs: solve_anticommutator(triangle, basis, rhs.mT).mT,
        )
    ]
