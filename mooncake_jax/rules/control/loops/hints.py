"""Three primitives for the loops that the rules emit: one tells XLA an order, and two let a loop see ``vmap``."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad, batching, mlir

from .... import _compat
from ....ad.define import one_to_one
from ....ad.registry import BUILT_IN, Rule, register
from ....ad.site import Site

in_order_p = _compat.Primitive("mooncake_in_order")
in_order_p.multiple_results = True
in_order_p.def_impl(lambda *values: values)
in_order_p.def_abstract_eval(lambda *avals: avals)
ad.primitive_jvps[in_order_p] = lambda primals, tangents: (in_order_p.bind(*primals), tangents)
ad.primitive_transposes[in_order_p] = lambda cotangents, *_: cotangents
batching.primitive_batchers[in_order_p] = lambda values, axes: (in_order_p.bind(*values), axes)


def in_order(*values: Any) -> Sequence[Any]:
    """The values. On a CPU, each is computed and in memory before anything uses any of them."""
    return in_order_p.bind(*values)


def _barrier(*values: Any) -> Any:
    return lax.optimization_barrier(values)


def _opaque_call(*values: Any) -> Any:
    return set_xla_metadata(jax.jit(_barrier)(*values), inlineable="false")


mlir.register_lowering(in_order_p, lambda context, *values: values)
mlir.register_lowering(
    in_order_p, mlir.lower_fun(_barrier if _compat.BARRIERS_REACH_CPU_FUSION else _opaque_call), platform="cpu"
)


def _unordered_reverse(site: Site) -> Any:
    return lambda *values: (values, lambda cotangents: cotangents)


def _unordered_forward(site: Site) -> Any:
    return lambda values, tangents: (values, tangents)


# The loop that is being differentiated puts its new body in order again.
register(
    in_order_p, Rule("in_order", _unordered_reverse, _unordered_forward, masks=True, dependencies=one_to_one), BUILT_IN
)


def _scalar_primitive(name: str, unbatched: Any, batched: Any) -> Any:
    """A function of an integer or a boolean, whose result is the same for all the examples of a ``vmap``."""
    primitive = _compat.Primitive(name)
    primitive.def_impl(unbatched)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(unbatched, multiple_results=False))
    ad.defjvp(primitive, None)
    batching.primitive_batchers[primitive] = lambda values, axes: (batched(values[0]), None)
    return primitive


_batch_max_p = _scalar_primitive("mooncake_batch_max", lambda x: x, lambda x: batch_max(x.max(initial=x.dtype.type(0))))
_is_batched_p = _scalar_primitive("mooncake_is_batched", jnp.zeros_like, lambda x: jnp.full_like(x, np.True_, shape=()))


def batch_max(count: Any) -> Any:
    """``count``, or under ``vmap`` the greatest of them.

    ``vmap`` makes a loop whose test differs between examples copy all that it carries at every step, tape included.
    """
    return _batch_max_p.bind(count)


def unless_finished(finished: Any, new: Any, old: Any) -> Any:
    """In a loop that runs to a ``batch_max``: ``old`` for the examples that have finished. Free outside ``vmap``."""
    finished = finished & _is_batched_p.bind(finished)
    return jax.tree.map(lambda a, b: lax.select(finished, b, a), new, old)
