"""Hi-primitives: ops that are Python objects, and bring their own rules."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import (
    ad_checkpoint,
    api,
)
from jax._src.interpreters import ad, partial_eval

from .jaxprs import _ClosedJaxpr, open_jaxpr
from .traces import trace_to_jaxpr
from .types import Eqn, Jaxpr

# Where a hi-primitive's backward rules add the cotangent of an argument, or drop one that is not wanted.
Accumulator = ad.ValAccum
NullAccumulator = ad.NullAccum


def jax_hi_primitive(prim: Any) -> str | None:
    """The class name of a ``call_hi_primitive``'s object, if that is one of JAX's own."""
    kind = type(prim)
    return kind.__name__ if kind.__module__.startswith("jax._src.") else None


def expand_hi_primitive(prim: Any, *args: Any) -> list[Any]:
    return prim.out_tree.flatten_up_to(prim.expand(*prim.in_tree.unflatten(args)))


def without_hi_primitives(jaxpr: Jaxpr) -> Jaxpr:
    return partial_eval.lower_jaxpr2(jaxpr)


def classic_form(eqn: Eqn) -> Jaxpr | None:
    """A jaxpr of ordinary primitives for a hi-primitive that is only a new spelling of them, otherwise ``None``."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    prim = eqn.params["_prim"]
    kind = jax_hi_primitive(prim)
    if kind == "RematTraced":
        prevent_cse = getattr(prim, "prevent_cse", True)
        options = {"policy": prim.policy, "prevent_cse": prevent_cse, "differentiated": False}
        function = lambda *args: ad_checkpoint.remat_p.bind(*args, jaxpr=open_jaxpr(prim.jaxpr), **options)
    elif kind in ("CheckpointName", "CheckpointNameFwd"):
        function = lambda *args: [ad_checkpoint.name_p.bind(*args, name=prim.name)]
    elif kind in ("Einsum", "Nonzero", "OptRemat", "Scan3", "SearchSorted"):
        function = lambda *args: expand_hi_primitive(prim, *args)
    else:
        return None
    with eqn.ctx.manager:
        jaxpr, consts = trace_to_jaxpr(function, [variable.aval for variable in eqn.invars])
    return jaxpr.with_consts(consts) if hasattr(jaxpr, "with_consts") else _ClosedJaxpr(jaxpr, consts)


def hi_flags(prim: Any, flags: Sequence[bool]) -> Any:
    """A flag for each flat argument of a hi-primitive, in the structure that its rules expect."""
    mirror = getattr(api, "mirror_tree_map", None)
    return mirror(lambda flag: flag, prim.in_tree, flags) if mirror else prim.in_tree.unflatten(flags)


def hi_result_flags(prim: Any, flags: Any) -> list[bool]:
    """A flag for each flat result of a hi-primitive, from the prefix of its results that a rule returned."""
    if hasattr(api, "tuptree_flags"):
        return api.tuptree_flags(flags, prim.out_tree, "nzs_out", "the nzs_out that a rule returned")
    return jax.tree.leaves(jax.tree.broadcast(flags, prim.out_tree.unflatten([True] * prim.out_tree.num_leaves)))
