"""``conv_general_dilated`` with every option, and our own kernel op for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..ad.cotangents import Cotangent
from ..ad.define import bilinear
from ..ad.masks import OPERANDS, pull_back_convolution
from ..ad.site import Site
from ..ir.types import cast, sharding_of
from ..numerics.convolution import Convolution
from ..numerics.geometry import Role
from ..ops.convolution import Contraction
from ..ops.convolution import convolution as kernel
from .builders import direct


def _transpose(role: Role, other_role: Role) -> Callable[..., Cotangent]:
    def transpose(site: Site, cotangent: Cotangent, other: Any) -> Cotangent:
        convolution = Convolution.from_params(*(x.shape for x in site.avals), **site.params)
        aval = site.avals[OPERANDS.index(role)]
        if convolution.geometry.is_empty:
            return None

        def gradients(_: tuple[Role, ...], arrays: Mapping[Role, Any]) -> dict[Role, Any]:
            # The result has the wider type, if `preferred_element_type` asked for one.
            widened = {name: cast(array, site.out_avals[0].dtype) for name, array in arrays.items()}
            return {role: cast(convolution.find(role, widened, out_sharding=sharding_of(aval)), aval.dtype)}

        return pull_back_convolution(convolution, gradients, (role,), {other_role: other}, cotangent)[role]

    return transpose


bilinear("conv_general_dilated", _transpose("input", "filter"), _transpose("filter", "input"), masks=True)


@direct("reverse", kernel.name)
def contraction_pullback(site: Site, *operands: Any) -> Any:
    contraction: Contraction = site.params["contraction"]
    arrays = dict(zip(contraction.operands, operands))
    roles = tuple(role for role, active in zip(contraction.operands, site.active) if active)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        found = contraction.pull_back(roles, arrays, _present(contraction.results, cotangents))
        return [found.get(role) for role in contraction.operands]

    return list(contraction(arrays).values()), pullback


@direct("forward", kernel.name)
def contraction_pushforward(site: Site, operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
    contraction: Contraction = site.params["contraction"]
    arrays, changes = dict(zip(contraction.operands, operands)), _present(contraction.operands, tangents)
    results = contraction(arrays)
    return list(results.values()), [contraction.vary(role, arrays, changes) for role in results]


def _present(roles: Sequence[Role], values: Sequence[Any]) -> dict[Role, Any]:
    return {role: value for role, value in zip(roles, values) if value is not None}
