"""``lobpcg_standard``. Its steps factorise matrices that become singular as it converges, so have no derivative.

Each value moves as the Rayleigh quotient of its vector. The derivatives of the vectors, and second ones, are NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ...ir.graph import Graph
from ...ir.program import Op, Program, Var, free_variables, prune
from ...ir.read import program_of
from ...ir.rewriter import Rewrite, pattern
from ...rules.slopes import zero_with_no_slope
from .searches import loop_origin, without_derivative


@jax.custom_jvp
def _to_first_order(value: Any, other: Any) -> Any:
    return value


@_to_first_order.defjvp
def _to_first_order_jvp(primals: Any, tangents: Any) -> Any:
    return _to_first_order(*primals), tangents[1] * (1 + _undefined(primals[1]))


def _undefined(like: Any) -> Any:
    return zero_with_no_slope(like, jnp.ones_like(like, bool))


def _operator(op: Op) -> Program | None:
    """From the loop's constants and ``X`` to ``A X``. A step ends with ``i, X, P, A X - X θ, converged, θ``."""
    body = program_of(op.params["body_jaxpr"])
    vectors, residual = body.outputs[1], Graph(body).producer(body.outputs[3], "sub")
    if residual is None or not isinstance(vectors, Var) or residual.inputs[0].aval.shape != vectors.aval.shape:
        return None
    inputs, image = [*body.inputs[: op.params["body_nconsts"]], vectors], residual.inputs[:1]
    ops = prune([step for step in body.ops if vectors not in step.outputs], image, keep_effects=False)
    return Program(inputs, ops, image) if set(inputs).issuperset(free_variables(ops, image)) else None


@pattern("while")
def rayleigh_quotients(op: Op, graph: Graph) -> Rewrite | None:
    is_lobpcg = loop_origin(op) == "experimental/sparse/linalg.py:body" and len(op.outputs) == 6
    operator = _operator(op) if is_lobpcg else None
    if operator is None:
        return None

    def search(*args: Any) -> list[Any]:
        count, vectors, *others, values = without_derivative(op, args)
        (image,) = operator.run(*args[op.params["cond_nconsts"] : -6], vectors)
        quotients = (vectors * image).sum(-2, keepdims=True)
        return [count, vectors + _undefined(quotients), *others, _to_first_order(values, quotients)]

    return Rewrite(op.inputs, search)
