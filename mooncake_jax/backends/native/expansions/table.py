"""Which ops have an expansion, and up to what size."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat, tuning
from ....ir.program import Op
from .. import costs
from . import linalg, ordering, windows

_MOST_TAPS = 27

_MATRICES: dict[str, Callable[..., Any]] = {
    "lu": linalg.lu,
    "cholesky": linalg.cholesky,
    "triangular_solve": linalg.triangular_solve,
    "geqrf": linalg.householder_factors,
    "householder_product": linalg.householder_product,
}
_RUNNING = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min, "cumlogsumexp": jnp.logaddexp}
_POOLS = {"sum": (lax.add, 0.0), "max": (lax.max, -math.inf), "min": (lax.min, math.inf)}
_ANY_SIZE: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(ordering.running, combine) for name, combine in _RUNNING.items()},
    "argmax": functools.partial(ordering.extreme_index, jnp.max),
    "argmin": functools.partial(ordering.extreme_index, jnp.min),
    "lu_pivots_to_permutation": linalg.pivots_to_permutation,
    "platform_index": lambda platforms: np.int32(cpu_branch(platforms)),
    "exp2": lambda x, **_: lax.pow(jnp.full_like(x, 2), x),
    "log2": lambda x, **_: lax.log(x) / math.log(2),
    "fmuladd": lambda a, b, c: a * b + c,
}


def cpu_branch(platforms: Any) -> int:
    return next((number for number, names in enumerate(platforms) if names and "cpu" in names), len(platforms) - 1)


def expansion(op: Op) -> Callable[..., Any] | str:
    """A function of the op's operands and parameters, or else why there is none."""
    name, shape = op.name, op.inputs[0].aval.shape if op.inputs else ()
    if name in _ANY_SIZE:
        return _ANY_SIZE[name]
    if name in _MATRICES:
        is_small = min(shape[-2:]) > 0 and costs.suits_matrices(shape)
        return functools.partial(linalg.in_vectors, _MATRICES[name]) if is_small else "LAPACK is faster at this size"
    if name in ("sort", "top_k"):
        length = shape[op.params["dimension" if name == "sort" else "axis"]]
        return getattr(ordering, name) if 0 < length <= tuning.NATIVE_LONGEST_SORT else "XLA is faster at this size"
    if name.removeprefix("reduce_window_") in _POOLS:
        return _stencil(op)
    return _compat.lowered_as(op.eqn.primitive) or "there is no native code for it"


def _stencil(op: Op) -> Callable[..., Any] | str:
    dtypes = {atom.aval.dtype for atom in (*op.inputs, *op.outputs)}
    if len(dtypes) > 1 or dtypes.pop().kind != "f" or not all(atom.aval.size for atom in (*op.inputs, *op.outputs)):
        return "there is no native code for these types"
    pool = functools.partial(windows.pooled, *_POOLS[op.name.removeprefix("reduce_window_")])
    return pool if math.prod(op.params["window_dimensions"]) <= _MOST_TAPS else "its window is too large"
