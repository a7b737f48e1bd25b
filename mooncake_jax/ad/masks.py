"""How a mask of live elements passes back through an op that mixes elements, for its plain and its fast rules."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..numerics.convolution import Convolution
from ..numerics.geometry import Role
from .cotangents import Cotangent, keep_live, masked, unmask
from .define import both

# ---- convolution

OPERANDS: tuple[Role, ...] = ("input", "filter")


# From the roles to find and all three arrays, those gradients.
Gradients = Callable[[tuple[Role, ...], Mapping[Role, Any]], Mapping[Role, Any]]


def pull_back_convolution(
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


# ---- windows


def spread_cotangent(spread: Callable[[Any], Any], cotangent: Cotangent, *, discards: bool) -> Cotangent:
    """Apply a pooling's transpose. An input is live if that hands it anything from a live output."""
    dy, live = unmask(cotangent)
    if live is None and not discards:
        return spread(dy)
    return masked(spread(dy), spread(jnp.ones_like(dy) if live is None else jnp.where(live, jnp.ones_like(dy), 0)) != 0)


# ---- stacks of matrices


def used_matrices(cotangents: Sequence[Cotangent], batch_rank: int) -> Any:
    """A mask over the batch axes of the matrices of which any result is used, or ``None`` for all."""
    masks = [unmask(cotangent)[1] for cotangent in cotangents]
    if any(live is None for live in masks):
        return None
    return functools.reduce(jnp.logical_or, [live.any(range(batch_rank, live.ndim)) for live in masks])


def restrict(cotangent: Cotangent, used: Any) -> Cotangent:
    """``cotangent`` with nothing, not even a NaN, where a mask over its leading axes is clear."""
    if cotangent is None or used is None:
        return cotangent
    value, live = unmask(cotangent)
    used = jnp.expand_dims(used, range(used.ndim, value.ndim))
    return masked(keep_live(value, used), both(live, used, value.ndim))
