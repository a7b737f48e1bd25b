"""Convolution as one kernel op: given the other arrays of a convolution, find those with these roles.

Its derivatives are more of itself, so no transformation ever sees the loops and gathers inside an implementation.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from .. import _compat
from ..backends.xla_cpu.conv.plan import algorithms_for, by_cheapest_algorithms
from ..numerics.convolution import Convolution
from ..numerics.geometry import ROLES, Geometry, Role
from ..target import Target
from .kernel import KernelOp, kernel_op

Arrays = Mapping[Role, Array]


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The op's one parameter. Calling it applies the op, on canonical arrays of one inexact type."""

    geometry: Geometry
    results: tuple[Role, ...]
    precision: Any = None

    @property
    def operands(self) -> tuple[Role, ...]:
        return tuple(role for role in ROLES if self.results != (role,))

    def __call__(self, arrays: Arrays) -> dict[Role, Array]:
        operands = _compat.match_varying_axes(*(arrays[role] for role in self.operands))
        return dict(zip(self.results, convolution(*operands, contraction=self)))

    def find(self, role: Role, arrays: Arrays) -> Array:
        """One array of the same convolution, from the other two."""
        return dataclasses.replace(self, results=(role,))(arrays)[role]

    def vary(self, role: Role, arrays: Arrays, changes: Arrays) -> Array | None:
        """The change in ``find(role, arrays)`` by the product rule, or ``None`` if it has no terms."""
        terms = [self.find(role, {**arrays, other: change}) for other, change in changes.items() if other != role]
        return functools.reduce(operator.add, terms) if terms else None

    def pull_back(self, roles: tuple[Role, ...], arrays: Arrays, cotangents: Arrays) -> Mapping[Role, Array | None]:
        """The cotangents of some operands. The results are a gradient, so their Jacobian is its own transpose."""
        if self.results == ("output",) and cotangents and roles:  # together, the two gradients share work
            return dataclasses.replace(self, results=roles)({**arrays, **cotangents})
        return {role: self.vary(role, arrays, cotangents) for role in roles}

    def describe(self, target: Target, dtype: np.dtype) -> str:
        """What one CPU will do."""
        if not self.geometry.is_static:
            return "XLA's convolutions"
        return "; ".join(map(str, algorithms_for(target, self.geometry, self.results, self.precision, dtype)))


def _reference(*operands: Array, contraction: Contraction) -> list[Array]:
    plain = Convolution.channels_last(contraction.geometry, contraction.precision)
    arrays = {role: plain.from_canonical(role, array) for role, array in zip(contraction.operands, operands)}
    return [plain.to_canonical(role, plain.find(role, arrays)) for role in contraction.results]


def suits(geometry: Geometry, *types: Any) -> bool:
    """Whether the op takes arrays of these types: not integers, nor empty or explicitly sharded arrays."""
    return not geometry.is_empty and all(jnp.issubdtype(t.dtype, jnp.inexact) and not _is_sharded(t) for t in types)


def _is_sharded(array_type: Any) -> bool:
    spec = getattr(array_type.sharding, "spec", None)
    return spec is not None and bool(
        any(axis is not None for axis in spec.partitions) or spec.reduced or spec.unreduced
    )


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, contraction: Contraction, **_: Any) -> tuple[Any, Any]:
    arrays = dict(zip(contraction.operands, primals))
    changes = {role: t for role, t in zip(contraction.operands, tangents) if not isinstance(t, ad.Zero)}
    results = contraction(arrays)
    slopes = [contraction.vary(role, arrays, changes) for role in results]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results.values()]
    return list(results.values()), [zero if slope is None else slope for zero, slope in zip(zeros, slopes)]


def _transpose(cotangents: Sequence[Any], *operands: Any, contraction: Contraction, **_: Any) -> list[Array | None]:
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


def _batch(op: KernelOp, operands: Sequence[Array], axes: Sequence[int | None], *, contraction: Contraction) -> Any:
    if any(0 in operand.shape or _is_sharded(jax.typeof(operand)) for operand in operands):
        return None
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


convolution = kernel_op("convolution", _reference, _batch, {"cpu": [by_cheapest_algorithms]}, multiple_results=True)
ad.primitive_jvps[convolution] = _jvp
ad.primitive_transposes[convolution] = _transpose
