"""JAX's own classes, and what it knows of the types of values."""

from typing import Any

import jax
from jax._src import (
    ad_util,
    core,
    dtypes,
)
from jax._src import linear_util as lu
from jax._src.lax import lax as lax_internal
from jax._src.state.types import AbstractRef

# Any, because these differ between versions in ways that a type checker would trip on.
Aval = Any
Jaxpr = Any
Eqn = Any
SourceInfo = Any
Tracer = core.Tracer
Literal = core.Literal
Primitive = core.Primitive
WrappedFun = lu.WrappedFun
Zero = ad_util.Zero
SymbolicZero = ad_util.SymbolicZero
canonicalize_value = dtypes.canonicalize_value
zeros_like_aval = ad_util.zeros_like_aval


def convert(x: Any, dtype: Any, weak_type: bool) -> jax.Array:
    return lax_internal._convert_element_type(x, dtype, weak_type)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def has_foreign_tangent(aval: Aval) -> bool:
    """Whether values of this type have derivatives although they are not floating-point arrays."""
    if aval.is_high:
        return True
    is_extended = hasattr(aval, "dtype") and dtypes.issubdtype(aval.dtype, dtypes.extended)
    return is_extended and aval.to_tangent_aval().dtype != dtypes.float0


def stacked_aval(aval: Aval, length: Any) -> Aval:
    """The type of ``length`` values of type ``aval``, along a new leading axis."""
    return core.unmapped_leading_aval(length, aval)


def layer_aval(aval: Aval) -> Aval:
    """The type of one entry along the leading axis."""
    return core.mapped_leading_aval(aval.shape[0], aval)


def key_impl(dtype: Any) -> Any:
    return dtype._impl
