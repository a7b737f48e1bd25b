"""Convolution on a CPU by our kernel op, in the forward pass as well as the derivative."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax import lax

from ...ad.cotangents import Cotangent
from ...ad.masks import OPERANDS, pull_back_convolution
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Match, NearMiss, Rewrite, pattern
from ...ir.types import cast
from ...numerics.convolution import Convolution
from ...numerics.geometry import ROLES, Role
from ...ops.convolution import Contraction, suits


def _find(plain: Convolution, avals: Mapping[Role, Any], roles: tuple[Role, ...], arrays: Mapping[Role, Any]) -> Any:
    """The kernel op, on arrays with the layout and the types that the program has."""
    canonical = {role: plain.to_canonical(role, cast(x, avals["output"].dtype)) for role, x in arrays.items()}
    found = Contraction(plain.geometry, roles, plain.precision)(canonical)
    return {role: cast(plain.from_canonical(role, found[role]), avals[role].dtype) for role in roles}


@fused("convolution")
def _convolution(x: Any, w: Any, *, plain: Convolution, result: Any) -> Any:
    return _find(plain, {"output": result}, ("output",), {"input": x, "filter": w})["output"]


@pattern("conv_general_dilated", cpu=True, frozen=True)
def convolution(op: Op, graph: Graph) -> Match:
    x, w, y = (atom.aval for atom in (*op.inputs, *op.outputs))
    plain = Convolution.from_params(x.shape, w.shape, **op.params)
    if not suits(plain.geometry, x, w, y):
        return NearMiss("the kernels take no integer, empty or explicitly sharded array")
    if y.dtype != x.dtype:  # whoever asks for a wider result does not want Winograd's rounding
        plain = dataclasses.replace(plain, precision=(lax.Precision.HIGHEST,) * 2)
    return Rewrite(op.inputs, functools.partial(_convolution, plain=plain, result=y))


@built_in("reverse", "convolution", fast=True, masks=True)
def fast_convolution(site: Site) -> Callable[..., Any]:
    plain, roles = site.params["plain"], tuple(role for role, active in zip(OPERANDS, site.active) if active)
    find = functools.partial(_find, plain, dict(zip(ROLES, (*site.avals, *site.out_avals))))
    if site.context.explains:
        uses = (Contraction(plain.geometry, each, plain.precision) for each in (("output",), roles))
        plans = "; ".join(use.describe(site.target, site.out_avals[0].dtype) for use in uses)
        site.note(f"outside native code: {plans}" if site.context.native else plans)

    def rule(x: Any, w: Any) -> Any:
        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            found = pull_back_convolution(plain, find, roles, {"input": x, "filter": w}, cotangent)
            return [found.get(role) for role in OPERANDS]

        return site.bind(x, w), pullback

    return rule
