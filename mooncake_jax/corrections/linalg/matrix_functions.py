"""Functions of a matrix made from its ``eigh`` or ``svd``: logarithms, roots, projectors, polar factors, ``lstsq``.

``V f(Λ) Vᴴ`` is smooth at a repeated eigenvalue, although ``V`` is not. Its tangent is ``V (D ∘ Vᴴ dA V) Vᴴ``, where
``D`` holds the divided differences of ``f`` (Daleckii and Krein), and those tend to ``f'`` as a gap closes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...ad.cotangents import dense, dense_form
from ...ad.define import total
from ...ad.registry import built_in, has_user_rule
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program
from ...ir.rewriter import Rewrite, pattern
from ...ir.stage import stage
from ...ir.types import cast
from ...numerics.matrices import as_column, as_row, dagger, hermitian_from, on_diagonal, pad_to, product
from ...rules.linalg.define import in_one_call
from ...rules.linalg.spectral import are_tied, first_order_at_ties
from .spectral_sums import FACTORISATIONS, SPECTRAL, Chain, Weight, WeightsProgram, find_chains, without_operands


def _kind(op: Op) -> Hashable:
    return op.name, tuple(op.params.items()), op.eqn.ctx, tuple(atom.aval for atom in op.inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sum:
    """A recognised sum. Its arguments are the matrix, its factors, the weights' leaves and the chains' operands."""

    contraction: Op
    chains: Sequence[Chain]
    weights: Program

    @functools.cached_property
    def _structure(self) -> Hashable:
        """Equal for sums that are spelled alike, so that a rule built for one serves the next call too."""
        chains = [
            (chain.result, chain.order, tuple((_kind(s.op), s.position, s.weight) for s in chain.steps))
            for chain in self.chains
        ]
        variables = [*self.weights.inputs, *(op.outputs[0] for op in self.weights.ops)]
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(variables)}
        ops = [(_kind(op), *(numbers[atom] for atom in op.inputs)) for op in self.weights.ops]
        outputs = [numbers[atom] for atom in self.weights.outputs]
        return _kind(self.contraction), _kind(self.factorisation), tuple(chains), tuple(ops), tuple(outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Sum) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    @property
    def factorisation(self) -> Op:
        return self.chains[0].factorisation

    def split(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        """``factors, leaves, held``, from the arguments after the matrix."""
        ends = [0, *itertools.accumulate([len(self.factorisation.outputs), len(self.weights.inputs) - 1]), len(args)]
        return [args[start:end] for start, end in itertools.pairwise(ends)]

    def values(self, factors: Sequence[Any]) -> Any:
        return factors[FACTORISATIONS[self.factorisation.name][0]]

    def contract(self, starts: Sequence[Any], weights: Sequence[Any], held: Sequence[Any]) -> Any:
        first, second = self.chains
        weight_count, held_count = len(first.weights), len(first.held)
        return self.contraction.bind(
            first.run(starts[0], weights[:weight_count], held[:held_count]),
            second.run(starts[1], weights[weight_count:], held[held_count:]),
        )

    def spectrum(self, values: Any, *leaves: Any) -> Any:
        """``f(values)``: for each value, the product of its weights, and zero if its vectors were left out."""
        order = np.array(self.chains[0].order)
        found = iter(self.weights.run(values, *leaves))
        kept = jnp.ones_like(values[..., : len(order)])
        for chain in self.chains:
            for weight in chain.weights:
                factor = _as_vector(next(found), weight, values.ndim)
                if weight.order != chain.order:  # the vectors were sliced or reversed after it had scaled them
                    factor = factor[..., np.array([weight.order.index(value) for value in chain.order])]
                factor = jnp.conj(factor) if weight.is_conjugated != chain.conjugates else factor
                dtype = np.promote_types(kept.dtype, factor.dtype)
                kept = (jnp.divide if weight.is_divisor else jnp.multiply)(kept.astype(dtype), factor.astype(dtype))
        return jnp.zeros_like(values, kept.dtype).at[..., order].set(kept, unique_indices=True)


def _as_vector(array: Any, weight: Weight, ndim: int) -> Any:
    """A weight with the axes of the values, and size 1 along those where it does not vary."""
    labels = [label for label in weight.labels if label is not None]
    array = array[tuple(0 if label is None else slice(None) for label in weight.labels)]
    places: list[Any] = [ndim - 1 if label == SPECTRAL else label for label in labels]
    return jnp.expand_dims(array.transpose(np.argsort(places)), [axis for axis in range(ndim) if axis not in places])


@fused("spectral_sum")
def _spectral_sum(a: Any, *args: Any, form: _Sum) -> Any:
    factors, leaves, held = form.split(args)
    starts = [factors[chain.result] for chain in form.chains]
    return form.contract(starts, form.weights.run(form.values(factors), *leaves), held)


@pattern("dot_general")
def matrix_function(op: Op, graph: Graph) -> Rewrite | None:
    chains = find_chains(op, graph)
    if chains is None:
        return None
    factorisation = chains[0].factorisation
    builder = WeightsProgram(factorisation, graph)
    weights = builder.build([weight for chain in chains for weight in chain.weights])
    if weights is None:
        return None
    inputs = [*factorisation.inputs, *factorisation.outputs, *builder.leaves, *chains[0].held, *chains[1].held]
    form = _Sum(without_operands(op), [chain.detached() for chain in chains], weights)
    return Rewrite(inputs, functools.partial(_spectral_sum, form=form))


def divided_differences(rows: Sequence[Any], columns: Sequence[Any]) -> Any:
    """``(f(y) - f(x)) / (y - x)`` for each pair, from ``(x, f(x), f'(x))`` and ``(y, f(y), f'(y))``.

    The mean of the two slopes stands in where it differs from that by no more than rounding could explain.
    """
    (x, fx, x_slope), (y, fy, y_slope) = map(as_column, rows), map(as_row, columns)
    eps = float(jnp.finfo(x.dtype).eps)
    gap, rise, mean = (y - x).astype(fx.dtype), fy - fx, (x_slope + y_slope) / 2
    scale = jnp.abs(x).max(-2, keepdims=True)
    is_consistent = jnp.abs(rise - mean * gap) <= 8 * eps * (jnp.abs(fx) + jnp.abs(fy) + jnp.abs(mean) * scale)
    is_near = (jnp.abs(gap) <= eps**0.25 * scale) & (jnp.abs(y_slope - x_slope) <= eps**0.25 * jnp.abs(mean))
    # Where `f` is stationary the slopes are not near each other in ratio, but the rise is all rounding error.
    is_flat = jnp.abs(gap) * (jnp.abs(x_slope) + jnp.abs(y_slope)) < eps * (jnp.abs(fx) + jnp.abs(fy))
    use_mean = (is_consistent & (is_near | is_flat)) | ((gap == 0) & (rise == 0) & (x_slope == y_slope))
    has_jump = are_tied(x, y) & ~is_consistent
    return jnp.where(use_mean, mean, jnp.where(has_jump, jnp.nan, rise / jnp.where(use_mean, 1, gap)))


def _ratio(x: Any, divisor: Any, limit: Any) -> Any:
    """``x / divisor``, and ``limit`` for ``0 / 0``."""
    is_indeterminate = (x == 0) & (divisor == 0)
    return jnp.where(is_indeterminate, limit, x / jnp.where(is_indeterminate, 1, divisor).astype(x.dtype))


# The tangent is a sum of terms `left rightᴴ`.
Term = tuple[Any, Any]


def _mixing_terms(form: _Sum, left: Any, core: Any, right: Any) -> list[Term]:
    """``left core rightᴴ``, as terms that need only the columns which the chains keep."""
    is_dropped = np.isin(np.arange(core.shape[-1]), form.chains[0].order, invert=True)
    terms = [(product(left, core), right)]
    if is_dropped.any():
        dropped = jnp.where(np.expand_dims(is_dropped, tuple(range(core.ndim - 1))), core, 0)
        terms.append((left, product(right, dagger(dropped))))
    return terms


def _eigh_terms(form: _Sum, factors: Sequence[Any], da: Any, f: Any, slope: Any) -> list[Term]:
    vectors, values = factors
    inside = product(dagger(vectors), hermitian_from(da, form.factorisation.params["lower"]), vectors)
    differences = divided_differences((values, f, slope), (values, f, slope))
    return _mixing_terms(form, vectors, differences * inside, vectors)


def _svd_terms(form: _Sum, sides: Sequence[int], factors: Sequence[Any], da: Any, f: Any, slope: Any) -> list[Term]:
    """``sides`` says for the left and the right vectors of the sum whether they are U (1) or V (2)."""
    values, size = factors[0], factors[0].shape[-1]
    bases = {1: factors[1][..., :size], 2: dagger(factors[2][..., :size, :])}
    moved = {1: product(da, bases[2]), 2: product(dagger(da), bases[1])}
    left, right = (bases[side] for side in sides)
    inside = product(dagger(left), moved[sides[0]])
    stretch, twist = (inside + dagger(inside)) / 2, (inside - dagger(inside)) / 2
    if sides[0] != sides[1]:  # f acts as an odd function of the singular values
        at_zero, twisting = slope, divided_differences((-values, -f, slope), (values, f, slope))
        if not jnp.iscomplexobj(da):  # no phase can turn, so a zero value does no harm
            twisting = jnp.where(on_diagonal(twisting), 0, twisting)
    else:  # as an even one, which has a kink at zero unless it is flat there
        at_zero = jnp.where(slope == 0, slope, jnp.nan)
        twisting = _ratio(as_row(f) - as_column(f), as_row(values) + as_column(values), as_row(at_zero))
        twisting = jnp.where(on_diagonal(twisting), 0, twisting)
    stretching = divided_differences((values, f, slope), (values, f, slope))
    terms = _mixing_terms(form, left, stretching * stretch + twisting * twist, right)
    outside = {side: moved[side] - product(bases[side], product(dagger(bases[side]), moved[side])) for side in sides}
    per_value = as_row(_ratio(f, values, at_zero))
    if left.shape[-2] > size:
        terms.append((outside[sides[0]] * per_value, right))
    if right.shape[-2] > size:
        terms.append((left * per_value, outside[sides[1]]))
    return terms


def _spectrum_and_slope(site: Site, form: _Sum, values: Any, leaves: Sequence[Any]) -> tuple[Any, Any]:
    """The slope comes from reverse mode, where a discarded branch cannot spoil it."""
    program, _ = stage(form.spectrum, *map(jax.typeof, (values, *leaves)))
    adjoint = site.adjoint(program, [True, *[False] * len(leaves)], [dense_form(program.out_avals[0])])
    (f,), residuals = adjoint.run_forward(values, *leaves)

    def pull(seed: complex) -> Any:
        return dense(adjoint.run_reverse(residuals, [jnp.full_like(f, seed)])[0], jax.typeof(values)).astype(f.dtype)

    return f, pull(1) + 1j * pull(-1j) if jnp.iscomplexobj(f) else pull(1)


def _tangent(site: Site, form: _Sum, args: Sequence[Any], da: Any) -> Any:
    """The part of the tangent that comes from the matrix."""
    factors, leaves, held = form.split(args)
    da = first_order_at_ties(da, form.values(factors))
    ones = [jnp.ones_like(weight) for weight in form.weights.run(form.values(factors), *leaves)]
    # The chain that ends at the vectors themselves is the left one; the other conjugates them.
    step = -1 if form.chains[0].conjugates and jnp.iscomplexobj(da) else 1

    def unweighted(term: Term) -> Any:
        each = zip(form.chains, term[::step])
        starts = [(dagger(x) if chain.starts_with_rows else x, factors[chain.result]) for chain, x in each]
        return form.contract([pad_to(x, *like.shape[-2:]) for x, like in starts], ones, held)

    def for_function(f: Any, slope: Any) -> Any:
        f, slope = cast(f, da.dtype), cast(slope, da.dtype)
        if form.factorisation.name == "eigh":
            terms = _eigh_terms(form, factors, da, f, slope)
        else:
            terms = _svd_terms(form, [chain.result for chain in form.chains[::step]], factors, da, f, slope)
        return total([unweighted(term) for term in terms])

    f, slope = _spectrum_and_slope(site, form, form.values(factors), leaves)
    if jnp.iscomplexobj(f) and not jnp.iscomplexobj(da):  # real vectors cannot carry the imaginary part
        return for_function(f.real, slope.real) + 1j * for_function(f.imag, slope.imag)
    return for_function(f, slope)


@built_in("forward", "spectral_sum")
def matrix_function_tangent(site: Site) -> Callable[..., Any] | None:
    form: _Sum = site.params["form"]
    if site.op.body is None or has_user_rule(form.factorisation, site.config):
        return site.note("the factorisation has a rule of the user's")
    fixed = 1 + len(form.factorisation.outputs)
    others = site.pushforward(site.op.body, [False] * fixed + list(site.active[fixed:]), [True])

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (result,), parts = others.run(primals, [*[None] * fixed, *tangents[fixed:]])
        if tangents[0] is not None:
            parts.append(in_one_call(site, functools.partial(_tangent, site, form))(primals[1:], tangents[0]))
        terms = jax.tree.leaves(parts)
        return result, total(terms) if terms else None

    return rule
