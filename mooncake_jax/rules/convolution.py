"""``conv_general_dilated`` with every option, by stock convolutions, and the primitive of our convolution kernels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..ad.cotangents import Cotangent, keep_live, masked, unmask
from ..ad.define import bilinear, cast, sharding_of
from ..ad.registry import built_in
from ..ad.site import Site
from ..numerics.convolution import Convolution
from ..numerics.geometry import Role
from ..ops.convolution import Contraction, contraction_p

OPERANDS: tuple[Role, ...] = ("input", "filter")
# From the roles to find and all three arrays, those gradients.
Gradients = Callable[[tuple[Role, ...], Mapping[Role, Any]], Mapping[Role, Any]]


def convolution_at(site: Site) -> Convolution:
    return Convolution.from_params(*(aval.shape for aval in site.avals), **site.params)


def pull_back(
    convolution: Convolution,
    gradients: Gradients,
    roles: tuple[Role, ...],
    operands: Mapping[Role, Any],
    cotangent: Cotangent,
) -> dict[Role, Cotangent]:
    """Apply ``gradients`` such that what only discarded outputs depend on touches no result.

    Only a mask of whole pixels or of whole channels is followed. Any other would cost another convolution.
    """
    dy, live = unmask(cotangent)
    masks = {"input": _live_pixels(convolution, live), "filter": _live_filters(convolution, live)}
    arrays = {role: keep_live(operand, masks[role]) for role, operand in operands.items()}
    found = gradients(roles, {**arrays, "output": dy})
    return {role: masked(keep_live(found[role], masks[role]), masks[role]) for role in roles}


def _live_pixels(convolution: Convolution, live: Any) -> Any:
    """The mask of the inputs that a live output reads, if ``live`` is the same for all channels."""
    layout = convolution.layout
    if live is None or not live.ndim or live.shape[layout.out_spec[1]] != 1 or convolution.batch_groups:
        return None
    if all(live.shape[axis] == 1 for axis in layout.out_spec[2:]):
        return live.transpose(np.array(layout.out_spec)[np.argsort(layout.lhs_spec)].tolist())
    geometry = dataclasses.replace(
        convolution.geometry, batch=live.shape[layout.out_spec[0]], groups=1, inputs=1, outputs=1
    )
    counter = Convolution(geometry, layout)
    outputs = jnp.broadcast_to(live, counter.shape("output")).astype(np.float32)
    return counter.input_gradient(outputs, jnp.ones(counter.shape("filter"), np.float32)) > 0.5


def _live_filters(convolution: Convolution, live: Any) -> Any:
    """The mask of the filters of live channels, if ``live`` is the same for all pixels."""
    layout = convolution.layout
    if (
        live is None
        or not live.ndim
        or live.shape[layout.out_spec[1]] == 1
        or live.size != live.shape[layout.out_spec[1]]
    ):
        return None
    return live.reshape([-1 if axis == layout.rhs_spec[0] else 1 for axis in range(live.ndim)])


def _stock_transpose(role: Role, other_role: Role) -> Callable[..., Cotangent]:
    def transpose(site: Site, cotangent: Cotangent, other: Any) -> Cotangent:
        convolution, aval = convolution_at(site), site.avals[OPERANDS.index(role)]
        if convolution.geometry.is_empty:
            return None

        def gradients(_: tuple[Role, ...], arrays: Mapping[Role, Any]) -> dict[Role, Any]:
            # The result has the wider type, if `preferred_element_type` asked for one.
            widened = {name: cast(array, site.out_avals[0].dtype) for name, array in arrays.items()}
            return {role: cast(convolution.find(role, widened, out_sharding=sharding_of(aval)), aval.dtype)}

        return pull_back(convolution, gradients, (role,), {other_role: other}, cotangent)[role]

    return transpose


bilinear("conv_general_dilated", _stock_transpose("input", "filter"), _stock_transpose("filter", "input"), masks=True)


@built_in("reverse", contraction_p.name)
def contraction_pullback(site: Site) -> Callable[..., Any]:
    contraction = _contraction_at(site)

    def rule(*operands: Any) -> Any:
        arrays = dict(zip(contraction.operands, operands))
        roles = tuple(role for role, active in zip(contraction.operands, site.active) if active)

        def pullback(cotangents: Sequence[Any]) -> list[Any]:
            found = contraction.pull_back(roles, arrays, _present(contraction.results, cotangents))
            return [found.get(role) for role in contraction.operands]

        return list(contraction(arrays).values()), pullback

    return rule


@built_in("forward", contraction_p.name)
def contraction_pushforward(site: Site) -> Callable[..., Any]:
    contraction = _contraction_at(site)

    def rule(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        arrays, changes = dict(zip(contraction.operands, operands)), _present(contraction.operands, tangents)
        results = contraction(arrays)
        return list(results.values()), [contraction.vary(role, arrays, changes) for role in results]

    return rule


def _contraction_at(site: Site) -> Contraction:
    contraction: Contraction = site.params["contraction"]
    if not site.config.fast_rules:
        return dataclasses.replace(contraction, plain=True)
    return contraction


def _present(roles: Sequence[Role], values: Sequence[Any]) -> dict[Role, Any]:
    return {role: value for role, value in zip(roles, values) if value is not None}
