"""Batch, layer, group, instance and RMS normalisation, however they are spelt.

A normalisation is not matched whole. Two small patterns take its sum of squares and its final scale and shift,
and the plain rules differentiate the arithmetic on statistics in between, running averages included.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import unbroadcast, with_axes_kept
from ...ad.registry import OWNER_PARAM, built_in
from ...ad.site import Site
from ...backends.xla_cpu import normalisation as kernels
from ...backends.xla_cpu import sums
from ...backends.xla_cpu.barriers import fusion_barrier
from ...backends.xla_cpu.normalisation import Affine
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Match, NearMiss, Rewrite, pattern
from ...ir.structure import jax_function
from ...ir.traits import KEEP_NAN, SELECTS
from ...ir.views import Formula, View, broadcast_operand, deviation, is_large_real, is_private


def _may_reassociate(atom: Atom) -> bool:
    """Not in float16, where a product of scales, or a sum before its scale, overflows at ordinary sizes."""
    return is_large_real(atom, tuning.SUM_LEAST_SIZE) and atom.aval.dtype != jnp.float16


@fused("sum_of_squares")
def _sum_of_squares(x: Any, centre: Any, *, axes: tuple[int, ...], about_mean: bool) -> Any:
    return lax.reduce_sum(lax.square(x - centre), axes)


@pattern("reduce_sum", cpu=True)
def variance(op: Op, graph: Graph) -> Rewrite | None:
    """``((x - centre) ** 2).sum(axes)``, with a centre that is constant along those axes."""
    square = graph.producer(op.inputs[0], "square", "integer_pow", "mul")
    if square is None or not _may_reassociate(op.inputs[0]) or not is_private(graph, op.inputs[0]):
        return None
    deviations = {deviation(graph, atom) for atom in square.inputs}
    found, axes = deviations.pop(), tuple(map(int, op.params["axes"]))
    if found is None or deviations or square.params.get("y", 2) != 2 or not found[1].span.isdisjoint(axes):
        return None
    x, centre = found
    if x.aval.dtype != op.outputs[0].aval.dtype:
        return None
    params = {"axes": axes, "about_mean": _comes_from_sum(graph, centre.atom, x, axes)}
    return Rewrite([x, centre.atom], lambda x, value: _sum_of_squares(x, broadcast_operand(value, centre, x), **params))


def _comes_from_sum(graph: Graph, atom: Atom, x: Atom, axes: tuple[int, ...]) -> bool:
    """Whether ``atom`` is a multiple of ``x.sum(axes)``, as the mean is."""
    op = graph.producer(View.of(atom).source(graph).atom, "div", "mul", "reduce_sum")
    if op is not None and op.name != "reduce_sum":
        op = graph.producer(View.of(op.inputs[0]).source(graph).atom, "reduce_sum")
    if op is None or tuple(op.params["axes"]) != axes:
        return False
    return View.of(op.inputs[0]).source(graph) == View.of(x).source(graph)


@built_in("reverse", "sum_of_squares", fast=True, masks=True)
def centred_sum_of_squares(site: Site) -> Callable[..., Any] | None:
    axes = site.params["axes"]

    def rule(x: Any, centre: Any) -> Any:
        if site.params["about_mean"]:  # XLA finds this sum already computed
            sum_of_deviations = sums.total(x, axes) - (x.size // site.out_avals[0].size) * centre
        else:  # a learnt centre needs the digits that the difference of two sums would lose
            sum_of_deviations = sums.sum_of(lax.sub, (x, centre), axes)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = with_axes_kept(cotangent, axes)
            dcentre = unbroadcast(masked(keep_live(-2 * dy * sum_of_deviations, live), live), site.avals[1])
            return [masked(keep_live(2 * dy * (x - centre), live), live), dcentre]

        return lax.squeeze(kernels.sum_of_squares(x, centre, axes), axes), pullback

    return rule


def _any_like(live: Any, small: Any) -> Any:
    return None if live is None else live.any([axis for axis, n in enumerate(small.shape) if n == 1], keepdims=True)


_short_rows_sum = fused("sum_of_short_rows")(lambda x, axes: lax.reduce_sum(x, axes))


@pattern("reduce_sum", cpu=True)
def group_mean(op: Op, graph: Graph) -> Rewrite | None:
    """That of a group normalisation with channels last, whose innermost axis is too short to vectorise."""
    (x,), axes = op.inputs, tuple(map(int, op.params["axes"]))
    if not is_large_real(x, tuning.SUM_LEAST_SIZE) or sums.short_rows(x.aval.shape, axes) is None:
        return None
    return Rewrite([x], functools.partial(_short_rows_sum, axes=axes))


@built_in("reverse", "sum_of_short_rows", fast=True, masks=True)
def sum_of_short_rows(site: Site) -> Callable[..., Any] | None:
    axes = site.params["axes"]

    def rule(x: Any) -> Any:
        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = with_axes_kept(cotangent, axes)
            return [masked(jnp.zeros_like(x) + dy, live)]

        return lax.squeeze(sums.total(x, axes), axes), pullback

    return rule


def _operands(x: Any, smalls: Sequence[Any], centred: bool, biased: bool) -> Affine:
    scales = smalls[centred : len(smalls) - biased]
    return Affine(x, smalls[0] if centred else None, scales, smalls[-1] if biased else None)


@fused("scale_and_shift")
def _scale_and_shift(x: Any, *smalls: Any, centred: bool, biased: bool, nan_may_be_discarded: bool) -> Any:
    return kernels.scale_and_shift(_operands(x, smalls, centred, biased))


@dataclasses.dataclass
class _Product:
    """A product taken apart into its factors of full size, and broadcast factors and divisors."""

    graph: Graph
    frame: View
    large: list[Atom] = dataclasses.field(default_factory=list)
    small: list[tuple[Formula, bool]] = dataclasses.field(default_factory=list)  # with whether it divides
    operands: list[View] = dataclasses.field(default_factory=list)

    def include(self, op: Op, depth: int = 3) -> bool:
        """Add the factors of a ``mul`` or ``div``, unless it divides by something of full size."""
        for position, view in enumerate(self.frame.operands(op)):
            divides = op.name == "div" and position == 1
            inner = self.graph.producer(view.atom, "mul", "div")
            if self._is_broadcast(view, divides):
                self.small.append((self._read(view, divides, self.operands), divides))
            elif divides:
                return False
            elif inner is None or depth == 0 or not is_private(self.graph, view.atom):
                self.large.append(view.atom)
            elif not self.include(inner, depth - 1):
                return False
        return True

    def _read(self, view: View, divides: bool, operands: list[View]) -> Formula:
        """Some libraries broadcast the variance first, and take the root of the whole array.

        A root that multiplies is left as it is: it may be a norm, whose slope at zero has a rule of its own.
        """
        divides_by_root = self.graph.producer(view.atom, "sqrt" if divides else "rsqrt") is not None

        def opens(part: View) -> bool:
            is_step = self.graph.producer(part.atom, "rsqrt", "sqrt", "add") is not None
            return divides_by_root and is_step and part.span == self.frame.span

        return Formula.read(self.graph, view, operands, opens)

    def _is_broadcast(self, view: View, divides: bool) -> bool:
        leaves: list[View] = []
        self._read(view, divides, leaves)
        return frozenset().union(*(leaf.span for leaf in leaves)) < self.frame.span

    @property
    def has_root(self) -> bool:
        """Whether a factor comes from a square root, which tells a normalisation from other arithmetic."""
        opened = any(formula.name != "operand" for formula, _ in self.small)
        return opened or any(view.span and _comes_from_root(self.graph, view.atom) for view in self.operands)

    def scales(self, operands: Sequence[Any]) -> list[Any]:
        """The small factors, multiplied together wherever that gives nothing larger."""
        values = [1 / formula(*operands) if divides else formula(*operands) for formula, divides in self.small]
        scales: list[Any] = []
        for value in sorted(values, key=lambda value: -value.size):
            within = (
                i for i, scale in enumerate(scales) if jnp.broadcast_shapes(scale.shape, value.shape) == scale.shape
            )
            if (index := next(within, None)) is None:
                scales.append(value)
            else:
                scales[index] *= value
        return scales


def _comes_from_root(graph: Graph, atom: Atom, depth: int = 4) -> bool:
    op = graph.producer(View.of(atom).source(graph).atom)
    if op is None or op.name in ("rsqrt", "sqrt", "pow", "root_of_squares", "power_of_squares"):
        return op is not None
    passes = op.name in ("mul", "div", "add", "integer_pow", "convert_element_type", "reshape")
    return passes and depth > 0 and any(_comes_from_root(graph, earlier, depth - 1) for earlier in op.inputs)


@pattern("add", "mul", "div", cpu=True)
def normalised(op: Op, graph: Graph) -> Match:
    """``(x - centre) * scale * gain + bias`` in any order, with any number of broadcast factors and divisors."""
    (out,) = op.outputs
    if not is_large_real(out, tuning.SUM_LEAST_SIZE):
        return None
    frame, bias, last = View.of(out), None, op
    if op.name == "add":
        bias, term = sorted(frame.operands(op), key=lambda view: len(view.source(graph).span))
        bias, multiplication = bias.source(graph), graph.producer(term.atom, "mul", "div")
        if multiplication is None or bias.span == frame.span or not is_private(graph, term.atom):
            return None
        last = multiplication
    product = _Product(graph, frame)
    if not product.include(last) or len(product.large) != 1 or not product.has_root:
        return None
    if not _may_reassociate(out):
        return NearMiss("in float16, the product of the scales could overflow")
    x, centre = deviation(graph, product.large[0]) or (product.large[0], None)
    views = [view for view in (centre, *product.operands, bias) if view is not None]
    if x.aval.mat != out.aval.mat or any(atom.aval.dtype != out.aval.dtype for atom in (x, *(v.atom for v in views))):
        return None
    params = {"centred": centre is not None, "biased": bias is not None}
    nan_may_be_discarded = not _keeps_every_nan(graph, out)

    def rewritten(x: Any, *values: Any) -> Any:
        found = _operands(x, [broadcast_operand(value, view, x) for value, view in zip(values, views)], **params)
        smalls = jax.tree.leaves((found.centre, product.scales(found.scales), found.bias))
        return _scale_and_shift(x, *smalls, **params, nan_may_be_discarded=nan_may_be_discarded)

    return Rewrite([x, *(view.atom for view in views)], rewritten)


def _is_known_layer(op: Op) -> bool:
    """One of JAX's activations, or an activation or pooling of ``mj.nn``. Dropout is told apart by its mask."""
    is_ours = getattr(op.params.get(OWNER_PARAM, op.name), "__module__", "").startswith("mooncake_jax.")
    return (
        op.name in ("relu", "logaddexp")
        or jax_function(op) is not None
        or (is_ours and sum(atom.aval.size > 1 for atom in op.inputs) == 1)
    )


def _keeps_every_nan(graph: Graph, start: Atom, most_values: int = 64) -> bool:
    """Whether a NaN in ``start`` must reach the next product or convolution, where masks of single elements end."""
    pending, reached = [start], {start}
    cases: set[Atom] = set()
    while pending:
        atom = pending.pop()
        if (graph.is_output(atom) and atom.aval.shape) or len(reached) > most_values:
            return False
        for op in graph.users(atom):
            outputs = [var for var in op.outputs if var in graph.active and var not in reached]
            if not outputs or op.name in ("dot_general", "conv_general_dilated"):
                continue
            if op.name in SELECTS:  # harmless if every case has the NaN, as in a leaky relu
                cases.update(op.inputs[1:])
            elif op.name not in KEEP_NAN and not _is_known_layer(op):
                return False
            reached.update(outputs)
            pending.extend(outputs)
    return cases <= reached


@built_in("reverse", "scale_and_shift", fast=True, masks=True)
def normalisation(site: Site) -> Callable[..., Any] | None:
    layout = site.params["centred"], site.params["biased"]

    def rule(x: Any, *smalls: Any) -> Any:
        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = unmask(cotangent)
            # Where a `relu` discards an element all is finite, so its mask need not cost a pass over memory.
            matters = live is not None and (site.params["nan_may_be_discarded"] or live.size < dy.size)
            lives = [_any_like(live if matters else None, operand) for operand in (x, *smalls)]
            finite_x, *finite_smalls = map(keep_live, (x, *smalls), lives)
            operands = _operands(finite_x, finite_smalls, *layout)
            dx = keep_live(functools.reduce(operator.mul, operands.scales, dy), lives[0])
            return [masked(dx, live), *map(masked, jax.tree.leaves(kernels.small_cotangents(operands, dy)), lives[1:])]

        # A sum that came next would take this arithmetic in, and put each broadcast operand in memory at full size.
        return fusion_barrier(kernels.scale_and_shift(_operands(x, smalls, *layout))), pullback

    return rule
