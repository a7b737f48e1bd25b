"""The primitives of ``jax.experimental.sparse``, each differentiated as the gathers and scatters that it stands for.

So duplicate, unsorted, broadcast and out-of-bounds indices have the slope of what was computed from them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._compat.sparse import sparse_implementation
from ..ad.registry import BUILT_IN, Rule, register
from ..ad.site import Site
from ..ir.program import Program
from ..ir.stage import stage
from ..ir.types import cast, is_differentiable
from .builders import by_formula, derived_from

_PRIMITIVES = (
    "todense",
    *(f"bcoo_{name}" for name in ("todense", "fromdense", "extract", "transpose", "sort_indices", "sum_duplicates")),
    *(f"bcoo_{name}" for name in ("dot_general", "dot_general_sampled", "spdot_general")),
    *(f"bcsr_{name}" for name in ("todense", "fromdense", "extract", "dot_general")),
    *(f"{kind}_{name}" for kind in ("coo", "csr") for name in ("todense", "fromdense", "matvec", "matmat")),
)


def _formula(site: Site) -> Program | None:
    """The op, in terms of others. Only its floating-point results are used."""
    function = sparse_implementation(site.op.name)
    if site.op.name == "bcoo_fromdense" and site.out_avals[1].shape[-1] == 0:
        function = _without_sparse_axes
    if function is None:  # another library's primitive of the same name
        return None
    if _is_plain_product(site) and not site.config.strict:
        return site.note("JAX's rule is right for a plain product, and its pullback can use cuSPARSE")

    def formula(*args: Any) -> list[Any]:
        results = jax.tree.leaves(function(*args, **site.params))
        return [cast(y, aval.dtype) if is_differentiable(aval) else y for y, aval in zip(results, site.out_avals)]

    return stage(formula, *site.avals)[0]


def _is_plain_product(site: Site) -> bool:
    """Whether it multiplies a BCOO matrix that has no batch or dense axes by a vector or a matrix of its own dtype."""
    if site.op.name != "bcoo_dot_general":
        return False
    (data, indices, other), (result,) = site.avals, site.out_avals
    is_matrix = data.ndim == 1 and indices.shape[1:] == (2,) and 1 <= other.ndim == result.ndim <= 2
    return is_matrix and data.dtype == other.dtype == result.dtype


def _without_sparse_axes(x: Any, *, nse: int, n_batch: int, **_: Any) -> list[Any]:
    """Every block is stored, so one that happens to be zero still has a slope."""
    edges = [(0, nse - 1 if axis == n_batch else 0, 0) for axis in range(x.ndim + 1)]
    return [lax.pad(jnp.expand_dims(x, n_batch), jnp.zeros((), x.dtype), edges), 0]


def _reverse(site: Site) -> Callable[..., Any] | None:
    formula = _formula(site)
    if formula is None:
        return None
    adjoint = site.adjoint(formula, site.active, site.cotangents or ())

    # The value is the op's own, which a GPU may hand to cuSPARSE. Gathering again costs less than saving what was.
    def rule(*args: Any) -> Any:
        return site.bind(*args), lambda given: adjoint.run_reverse(adjoint.run_forward(*args)[1], given)

    return rule


def _forward(site: Site) -> Callable[..., Any] | None:
    formula = _formula(site)
    if formula is None:
        return None
    push = derived_from(site, formula)
    return lambda primals, tangents: (site.bind(*primals), push(primals, tangents)[1])


for _name in _PRIMITIVES:
    register(_name, Rule("sparse", _reverse, _forward, masks=True), BUILT_IN)


def _implicit_solve(site: Site, data: Any, columns: Any, starts: Any, b: Any) -> Any:
    """``spsolve`` as a ``custom_linear_solve``. Entries past the last row are padding."""
    size = b.shape[0]
    rows = jnp.searchsorted(starts, jnp.arange(data.shape[0], dtype=starts.dtype), side="right").astype(columns.dtype)
    rows = rows - 1
    keys = jnp.where(rows < size, columns, size)
    # The primitive has no batching rule, which Jacobians need.
    solve = jax.custom_batching.sequential_vmap(lambda *args: site.bind(*args))

    def matvec(x: Any) -> Any:
        return jnp.zeros_like(x).at[rows].add(data * x.at[keys].get(mode="fill", fill_value=0), mode="drop")

    def transpose_solve(_: Any, rhs: Any) -> Any:
        sorted_keys, sorted_rows, values = lax.sort((keys, rows, data), num_keys=2)
        bounds = jnp.searchsorted(sorted_keys, jnp.arange(size + 1, dtype=keys.dtype)).astype(starts.dtype)
        return solve(values, jnp.where(sorted_rows < size, sorted_rows, 0), bounds, rhs)

    return lax.custom_linear_solve(matvec, b, lambda _, rhs: solve(data, columns, starts, rhs), transpose_solve)


by_formula("spsolve", _implicit_solve)
