"""Determinants. JAX's own rule gives zeros for most singular matrices, so its calls are recognised and replaced."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ir.axes import Labels, body_of, forwards, labelled
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import jax_function
from ...numerics.linalg import cofactors, products_without_each
from ...numerics.matrices import (
    as_column,
    as_row,
    dagger,
    diagonal,
    inverse_of,
    largest,
    on_diagonal,
    product,
    real_part,
)
from ...rules.linalg.define import Point, tangent_map
from ...rules.linalg.spectral import first_order_at_ties

_det = fused("det")(jnp.linalg.det)
_slogdet = fused("slogdet")(lambda a, **method: tuple(jnp.linalg.slogdet(a, **method)))

_REPLACEMENTS = {
    **dict.fromkeys(["_det", "_det_2x2", "_det_3x3"], _det),
    **dict.fromkeys(["_slogdet_lu", "_slogdet_small"], _slogdet),
    "_slogdet_qr": lambda a: _slogdet(a, method="qr"),
}


@pattern("custom_jvp_call")
def jax_determinant(op: Op, graph: Graph) -> Rewrite | None:
    file, _, name = (jax_function(op) or "").partition(":")
    if file != "numpy/linalg.py" or name not in _REPLACEMENTS or len(op.inputs) != 1:
        return None
    # Under vmap, the batch axes of the argument may be anywhere.
    (a,), body = op.inputs, body_of(op)
    batch = [axis for axis in _batch_labels(body, labelled(a, range(a.aval.ndim))) if axis is not None]  # type: ignore[arg-type]
    units = [axis for axis, size in enumerate(a.aval.shape) if size == 1]
    square = [axis for axis in range(a.aval.ndim) if axis not in (*batch, *units)]
    if len(square) != 2 or not isinstance(a.aval.shape[square[0]], int):
        return None
    shape = (*op.outputs[0].aval.shape, *(a.aval.shape[axis] for axis in square))
    return Rewrite([a], lambda x: _REPLACEMENTS[name](lax.transpose(x, [*batch, *units, *square]).reshape(shape)))


def _batch_labels(program: Program, given: Labels) -> Any:
    """The labels of the batch axes of a determinant's argument, in the order of its result."""
    labels: dict[Atom, Labels] = {program.inputs[0]: given}
    for op in program.ops:
        reached = [(position, labels[atom]) for position, atom in enumerate(op.inputs) if atom in labels]
        each = [found for position, known in reached if (found := forwards(op, position, known)) is not None]
        if each:
            labels[op.outputs[0]] = tuple(next((x for x in axis if x is not None), None) for axis in zip(*each))
        elif reached and op.name in ("lu", "geqrf"):
            return reached[0][1][:-2]
        elif reached and (body := body_of(op)) is not None:
            return _batch_labels(body, reached[0][1])
    return labels.get(program.outputs[0], ())


def _small_cofactors(a: Any) -> Any:
    if a.shape[-1] == 2:
        flipped = a[..., ::-1, ::-1]
        return jnp.where(on_diagonal(a), flipped, -flipped)
    return jnp.cross(jnp.roll(a, -1, -2), jnp.roll(a, -2, -2))


_cofactors = jax.custom_jvp(cofactors)


@_cofactors.defjvp
def _cofactors_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The formula with an inverse is smooth to every order, but cancels in proportion to the condition number."""
    (a,), (da,) = primals, tangents
    fixed = lax.stop_gradient(a)
    condition = largest(product(jnp.abs(inverse_of(fixed)), jnp.abs(fixed)))
    is_regular = jnp.all(condition < a.shape[-1] * float(jnp.finfo(a.dtype).eps) ** -0.25)
    value = _cofactors(a)
    return value, lax.cond(is_regular, _tangent_by_inverse, lambda a, _, da: _tangent_by_svd(a, da), a, value, da)


def _tangent_by_inverse(a: Any, value: Any, da: Any) -> Any:
    inverse = inverse_of(a).mT
    return (inverse * da).sum((-2, -1), keepdims=True) * value - product(value, da.mT, inverse)


def _tangent_by_svd(a: Any, da: Any) -> Any:
    """At a diagonal matrix, each term of the tangent has the product of all but two singular values."""
    u, values, vh = jnp.linalg.svd(a, full_matrices=False)
    inside = product(dagger(u), first_order_at_ties(da, values), dagger(vh))
    pairs = products_without_each(jnp.where(on_diagonal(a), 1, as_row(values))).astype(a.dtype)
    pairs = jnp.where(on_diagonal(a), 0, pairs)
    moved = jnp.where(on_diagonal(a), product(pairs, as_column(diagonal(inside))), -pairs * inside)
    return as_column(as_column(jnp.linalg.det(product(u, vh)))) * product(dagger(vh), moved, dagger(u)).mT


@tangent_map("det")
def det(point: Point, da: Any) -> list[Any]:
    (a,) = point.args
    return [((_small_cofactors(a) if a.shape[-1] <= 3 else _cofactors(a)) * da).sum((-2, -1))]


def _small_inverse_transposed(a: Any) -> Any:
    """For two rows. They are scaled first, since a determinant whose logarithm is wanted may well be out of range."""
    roots = jnp.sqrt(jnp.abs(lax.stop_gradient(a)))
    scale = largest(roots * roots[..., ::-1, ::-1]).astype(a.dtype)
    minors = _small_cofactors(a / scale)
    return minors / ((minors * a)[..., :1, :].sum(-1, keepdims=True))


@tangent_map("slogdet")
def slogdet(point: Point, da: Any) -> list[Any]:
    """``tr(A⁻¹ dA)`` is the tangent of the complex logarithm of the determinant."""
    (a,), (sign, _) = point.args, point.factors
    inverse = _small_inverse_transposed(a) if a.shape[-1] == 2 else inverse_of(a).mT
    d_log = (inverse * da).sum((-2, -1))
    return [(d_log - real_part(d_log)) * sign if jnp.iscomplexobj(a) else None, d_log.real]
