"""Questions about the type of a value, and values of a given type."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat
from .._compat import Aval
from .program import Atom


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_differentiable(aval: Aval) -> bool:
    return hasattr(aval, "dtype") and _is_inexact(aval.dtype)


def is_half(aval: Aval) -> bool:
    """Whether this is the type of an array of floats with fewer than 32 bits."""
    return isinstance(aval, jax.core.ShapedArray) and _is_inexact(aval.dtype) and aval.dtype.itemsize < 4


def nbytes(aval: Aval) -> int:
    """The size of a value of this type; 0 if its shape is symbolic or it is not an array."""
    size = math.prod(getattr(aval, "shape", (0,)))
    return size * aval.dtype.itemsize if isinstance(size, int) and size else 0


def device_bytes(aval: Aval) -> int:
    """As ``nbytes``, for one device's share. Only explicit sharding is known before compiling."""
    if not nbytes(aval):
        return 0
    axes = jax.tree.leaves(aval.sharding.spec.partitions)
    return nbytes(aval) // math.prod(aval.sharding.mesh.shape[axis] for axis in axes)


def zeros(aval: Aval) -> Any:
    """Zeros of exactly this type, sharding included."""
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, jax.dtypes.float0)
    made = _compat.zeros_like_aval(aval)
    # Outside `jax.set_mesh`, the newer JAX leaves out the sharding.
    is_explicit = isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.explicit_axes
    if is_explicit and jax.typeof(made).sharding.mesh.empty:
        return made if _compat.is_top_level() else jax.sharding.reshard(made, aval.sharding)
    return made


def placeholder(aval: Aval) -> Any:
    """A value of exactly this type that only fills a place. JAX's own zero for a PRNG key is a tangent, not a key."""
    if not jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return zeros(aval)
    return vary_like(lax.broadcast(lax.full((), 0, aval.dtype), aval.shape, out_sharding=aval.sharding), aval)


def on_mesh_of(aval: Aval) -> contextlib.AbstractContextManager[Any]:
    """The context in which to compute with values of this type, which ``auto_axes`` and its like may have left."""
    mesh = aval.sharding.mesh
    is_elsewhere = not mesh.empty and not jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(mesh) if is_elsewhere else contextlib.nullcontext()


def vary_like(value: Any, aval: Aval) -> Any:
    """Inside ``shard_map``, ``value`` marked as varying over every mesh axis that ``aval`` varies over."""
    missing = aval.mat.varying - jax.typeof(value).mat.varying
    return _compat.pvary(value, tuple(missing)) if missing else value


def without_varying(aval: Aval) -> Aval:
    """Inside ``shard_map``, an op's implementation need not track which of its values vary between devices."""
    return aval if aval.sharding.mesh.explicit_axes else jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def sharding_of(aval: Aval) -> Any:
    """The ``out_sharding`` that gives a value the cotangent type of ``aval``, where sharding is explicit."""
    return aval.to_ct_aval().sharding if aval.sharding.mesh.explicit_axes else None


def cast(value: Any, dtype: Any) -> Any:
    """``value`` in ``dtype``; its real part, if that is real."""
    if value.dtype == dtype:
        return value
    return lax.convert_element_type(value if jnp.issubdtype(dtype, jnp.complexfloating) else value.real, dtype)


def is_float(atom: Atom) -> bool:
    return is_differentiable(atom.aval)


def describe_bytes(count: int) -> str:
    unit = min(int(math.log(max(count, 1), 1024)), 3)
    return f"{count / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"
