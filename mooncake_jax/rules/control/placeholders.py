"""Values that only fill a place: the rows of a tape not yet written, or what a branch that does not run would save."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._compat import Aval
from ...engine.cotangents import vary_like, zeros


def placeholder(aval: Aval) -> Any:
    """Zeros of exactly this type. JAX's own zero for a PRNG key is a tangent, and not a key."""
    if not jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return zeros(aval)
    return vary_like(lax.broadcast(lax.full((), 0, aval.dtype), aval.shape, out_sharding=aval.sharding), aval)
