"""Convolution on the CPU by the formulations in ``kernels/conv``, in the forward pass as well as the derivative."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ...ad.cotangents import Cotangent
from ...ad.define import cast, total
from ...ad.registry import built_in
from ...ad.site import Site
from ...numerics.geometry import Role
from ...ops.convolution import Contraction, suits
from ...rules.convolution import OPERANDS, Gradients, convolution_at, pull_back


@built_in("reverse", "conv_general_dilated", fast=True, masks=True)
def fast_convolution(site: Site) -> Callable[..., Any] | None:
    roles = tuple(role for role, active in zip(OPERANDS, site.active) if active)
    find = _kernels(site, ("output",), roles)
    if find is None:
        return None

    def rule(x: Any, w: Any) -> Any:
        operands = dict(zip(OPERANDS, (x, w)))

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            found = pull_back(convolution_at(site), find, roles, operands, cotangent)
            return [found.get(role) for role in OPERANDS]

        return find(("output",), operands)["output"], pullback

    return rule


@built_in("forward", "conv_general_dilated", fast=True)
def fast_convolution_pushforward(site: Site) -> Callable[..., Any] | None:
    find = _kernels(site, ("output",))
    if find is None:
        return None

    def convolve(*operands: Any) -> Any:
        return find(("output",), dict(zip(OPERANDS, operands)))["output"]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, w), (dx, dw) = primals, tangents
        return convolve(x, w), total([convolve(a, b) for a, b in ((dx, w), (x, dw)) if a is not None and b is not None])

    return rule


def _kernels(site: Site, *uses: tuple[Role, ...]) -> Gradients | None:
    """The kernels, on arrays with the op's layout and types, or ``None`` where the stock operations are needed."""
    convolution = convolution_at(site)
    avals = dict(zip((*OPERANDS, "output"), (*site.avals, *site.out_avals)))
    if not suits(convolution.geometry, *avals.values()):
        return site.note("the kernels take no integer, empty or explicitly sharded array")
    if site.platform != "cpu":
        return site.note("not a CPU")
    dtype = avals["output"].dtype
    # Whoever asks for a wider result does not want Winograd's rounding.
    precision = convolution.precision if dtype == avals["input"].dtype else (jax.lax.Precision.HIGHEST,) * 2
    contraction = functools.partial(Contraction, convolution.geometry, precision=precision)
    site.note("; ".join(contraction(roles).describe(dtype) for roles in uses))

    def find(roles: tuple[Role, ...], arrays: Mapping[Role, Any]) -> dict[Role, Any]:
        canonical = {role: convolution.to_canonical(role, cast(array, dtype)) for role, array in arrays.items()}
        found = contraction(roles)(canonical)
        return {role: cast(convolution.from_canonical(role, found[role]), avals[role].dtype) for role in roles}

    return find
