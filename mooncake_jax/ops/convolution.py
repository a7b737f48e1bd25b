"""The kernels as one JAX primitive: given the other arrays of a convolution, find those with these roles.

The formulation is chosen when the primitive is lowered. Only then are the platform and the number of devices
known, and by then ``vmap`` has become part of the geometry. The primitive's derivatives are more of itself, so no
transformation ever sees the loops and gathers inside a formulation.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir, xla

from .. import _compat
from ..backends.xla_cpu.conv.formulation import total
from ..backends.xla_cpu.conv.plan import Options, Step, plan
from ..backends.xla_cpu.waiting import will_be_partitioned
from ..numerics.convolution import Convolution
from ..numerics.geometry import ROLES, Geometry, Role

Arrays = Mapping[Role, Array]

contraction_p = _compat.Primitive("mooncake_convolution")
contraction_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The primitive's one parameter. Calling it binds the primitive, on canonical arrays of one inexact type."""

    geometry: Geometry
    results: tuple[Role, ...]
    precision: Any = None
    plain: bool = False  # stock convolutions on the CPU too

    @property
    def operands(self) -> tuple[Role, ...]:
        return tuple(role for role in ROLES if self.results != (role,))

    def __call__(self, arrays: Arrays) -> dict[Role, Array]:
        operands = _compat.match_varying_axes(*(arrays[role] for role in self.operands))
        return dict(zip(self.results, contraction_p.bind(*operands, contraction=self)))

    def find(self, role: Role, arrays: Arrays) -> Array:
        """One array of the same convolution, from the other two."""
        return dataclasses.replace(self, results=(role,))(arrays)[role]

    def vary(self, role: Role, arrays: Arrays, changes: Arrays) -> Array | None:
        """The change in ``find(role, arrays)`` by the product rule, or ``None`` if it has no terms."""
        terms = [self.find(role, {**arrays, other: change}) for other, change in changes.items() if other != role]
        return total(terms) if terms else None

    def pull_back(self, roles: tuple[Role, ...], arrays: Arrays, cotangents: Arrays) -> Mapping[Role, Array | None]:
        """The cotangents of some operands. The results are a gradient, so their Jacobian is its own transpose."""
        if self.results == ("output",) and cotangents and roles:  # together, the two gradients share work
            return dataclasses.replace(self, results=roles)({**arrays, **cotangents})
        return {role: self.vary(role, arrays, cotangents) for role in roles}

    def stock(self, *operands: Array) -> list[Array]:
        """The results by stock convolutions."""
        convolution = Convolution.channels_last(self.geometry, self.precision)
        arrays = {role: convolution.from_canonical(role, array) for role, array in zip(self.operands, operands)}
        return [convolution.to_canonical(role, convolution.find(role, arrays)) for role in self.results]

    def fast(self, *operands: Array, partitioned: bool) -> list[Array]:
        """The results by the cheapest formulations."""
        dtype = operands[0].dtype
        arrays = {role: array.astype(_working_type(dtype)) for role, array in zip(self.operands, operands)}
        with jax.numpy_rank_promotion("allow"):  # lowering runs under the user's setting
            results = dict(pair for step in self.steps(dtype, partitioned) for pair in step.run(arrays).items())
        return [results[role].astype(dtype) for role in self.results]

    def steps(self, dtype: np.dtype, partitioned: bool = False) -> tuple[Step, ...]:
        exact = _working_type(dtype) != dtype or self.precision not in (None, (lax.Precision.DEFAULT,) * 2)
        return plan(self.geometry, self.results, Options(_working_type(dtype), exact, partitioned))

    def describe(self, dtype: np.dtype) -> str:
        """What one CPU will do."""
        return "; ".join(map(str, self.steps(dtype))) if self.geometry.is_static else "stock convolutions"


def _working_type(dtype: np.dtype) -> np.dtype:
    """Half precisions accumulate in float32."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def suits(geometry: Geometry, *types: Any) -> bool:
    """Whether the primitive takes arrays of these types: not integers, nor empty or explicitly sharded arrays."""
    return not geometry.is_empty and all(jnp.issubdtype(t.dtype, jnp.inexact) and not _is_sharded(t) for t in types)


def _is_sharded(array_type: Any) -> bool:
    spec = getattr(array_type.sharding, "spec", None)
    return spec is not None and bool(
        any(axis is not None for axis in spec.partitions) or spec.reduced or spec.unreduced
    )


def _result_types(first: Any, *_: Any, contraction: Contraction) -> list[Any]:
    return [first.update(shape=contraction.geometry.shape(role), weak_type=False) for role in contraction.results]


def _lower_stock(context: Any, *operands: Any, contraction: Contraction) -> Any:
    return mlir.lower_fun(contraction.stock)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, contraction: Contraction) -> Any:
    if contraction.plain or not contraction.geometry.is_static:
        return _lower_stock(context, *operands, contraction=contraction)
    # An exported module may be partitioned later, and may not ask for layouts, which those kernels never do.
    module = context.module_context
    partitioned = will_be_partitioned(module.axis_context) or module.lowering_parameters.for_export
    local = context.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in])
    return mlir.lower_fun(functools.partial(contraction.fast, partitioned=partitioned))(local, *operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, contraction: Contraction) -> tuple[Any, Any]:
    arrays = dict(zip(contraction.operands, primals))
    changes = {role: t for role, t in zip(contraction.operands, tangents) if not isinstance(t, ad.Zero)}
    results = contraction(arrays)
    slopes = [contraction.vary(role, arrays, changes) for role in results]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results.values()]
    return list(results.values()), [zero if slope is None else slope for zero, slope in zip(zeros, slopes)]


def _transpose(cotangents: Sequence[Any], *operands: Any, contraction: Contraction) -> list[Array | None]:
    arrays = dict(zip(contraction.operands, operands))
    changes = {role: c for role, c in zip(contraction.results, cotangents) if not isinstance(c, ad.Zero)}
    found = contraction.pull_back(
        tuple(role for role in arrays if ad.is_undefined_primal(arrays[role])), arrays, changes
    )
    return [found.get(role) for role in arrays]


# A mapped axis that these roles have is more of this size, which they hold on these canonical axes.
_MAPPED_SIZES: dict[str, dict[Role, int]] = {
    "batch": {"input": 0, "output": 0},
    "outputs": {"filter": -1, "output": -1},
    "inputs": {"input": -1, "filter": -3},
    "groups": {"input": -2, "filter": -2, "output": -2},
}


def _vmap(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, contraction: Contraction) -> Any:
    if all(axis is None for axis in axes):
        return contraction_p.bind(*operands, contraction=contraction), [None] * len(contraction.results)
    if any(0 in operand.shape or _is_sharded(jax.typeof(operand)) for operand in operands):
        return jax.vmap(contraction.stock, tuple(axes))(*operands), [0] * len(contraction.results)
    arrays = dict(zip(contraction.operands, operands))
    mapped = {role: axis for role, axis in zip(contraction.operands, axes) if axis is not None}
    return tuple(zip(*(_find_mapped(contraction, role, arrays, mapped) for role in contraction.results)))


def _find_mapped(
    contraction: Contraction, result: Role, arrays: Arrays, mapped: Mapping[Role, int]
) -> tuple[Array, Any]:
    """One result under ``vmap``, and its mapped axis."""
    mapped = {role: axis for role, axis in mapped.items() if role != result}
    if not mapped:
        return contraction.find(result, arrays), None
    field, places = next(item for item in _MAPPED_SIZES.items() if set(item[1]) == {result, *mapped})
    count = next(arrays[role].shape[axis] for role, axis in mapped.items())
    small = contraction.geometry
    large = dataclasses.replace(small, **{field: count * getattr(small, field)})
    places = {role: place % (small.rank + 3) for role, place in places.items()}
    merged = {
        role: jnp.moveaxis(arrays[role], mapped[role], places[role]).reshape(large.shape(role)) for role in mapped
    }
    found = dataclasses.replace(contraction, geometry=large).find(result, {**arrays, **merged})
    shape, place = small.shape(result), places[result]
    return found.reshape(*shape[:place], count, *shape[place:]), place


contraction_p.def_impl(functools.partial(xla.apply_primitive, contraction_p))
contraction_p.def_abstract_eval(_result_types)
mlir.register_lowering(contraction_p, _lower_stock)
mlir.register_lowering(contraction_p, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[contraction_p] = _jvp
ad.primitive_transposes[contraction_p] = _transpose
batching.fancy_primitive_batchers[contraction_p] = _vmap
