"""Softmax, its logarithm and cross-entropy.

The cross-entropy of integer labels keeps only the logits, and its pullback is one
pass that turns them into their cotangent. A softmax keeps only its result.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import unbroadcast, with_axes_kept
from ...ad.places import Indexed
from ...ad.registry import built_in
from ...ad.site import Site
from ...backends.xla_cpu import softmax as kernels
from ...ir.exactness import Fusion
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.read import program_of
from ...ir.rewriter import Match, NearMiss, Rewrite, pattern
from ...ir.structure import behind, jax_function
from ...ir.traits import SELECTS
from ...ir.views import View, arrange, broadcast_operand, deviation, is_large_real, is_private
from ...ops.hints import in_order

JAX_SOFTMAX = ("nn/functions.py:_softmax", "ops/special.py:_softmax")


@fused("sum_of_exponentials")
def _sum_of_exponentials(x: Any, peak: Any, *, axes: tuple[int, ...], is_argument: bool) -> Any:
    return lax.reduce_sum(lax.exp(x - peak), axes)


@pattern("reduce_sum", cpu=True)
def partition_function(op: Op, graph: Graph) -> Match:
    """``exp(x - peak).sum(axes)``, where the terms serve only the sum and the peak is constant along it."""
    (terms,), axes = op.inputs, tuple(map(int, op.params["axes"]))
    exp = graph.producer(terms, "exp")
    if exp is None or not is_large_real(terms, tuning.SUM_LEAST_SIZE) or not is_private(graph, terms):
        return None
    found = deviation(graph, exp.inputs[0])
    if found is None or not found[1].span.isdisjoint(axes) or exp.params.get("accuracy") is not None:
        return None
    x, peak = found
    if _may_be_contracted(x, graph):
        return NearMiss("the logits are scaled, so their exponentials could round differently if computed again")
    params = {"axes": axes, "is_argument": graph.producer(View.of(x).source(graph).atom) is None}
    return Rewrite(
        [x, peak.atom], lambda x, value: _sum_of_exponentials(x, broadcast_operand(value, peak, x), **params)
    )


def _may_be_contracted(logits: Atom, graph: Graph) -> bool:
    """For logits ``c * x``, XLA rounds the product in some copies of ``logits - peak`` and not in others."""
    return logits in Fusion.of(graph.program).rewritable


@built_in("reverse", "sum_of_exponentials", fast=True, masks=True)
def recomputed_exponentials(site: Site) -> Callable[..., Any] | None:
    axes = site.params["axes"]

    def rule(x: Any, peak: Any) -> Any:
        if site.params["is_argument"]:  # the caller's arithmetic could be contracted too, unless it is stored first
            (x,) = in_order(x)
        total = kernels.sum_of_exponentials(x, peak, axes)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = with_axes_kept(cotangent, axes)
            dpeak = unbroadcast(masked(keep_live(-dy * total, live), live), site.avals[1])
            return [masked(keep_live(dy * lax.exp(x - peak), live), live), dpeak]

        return lax.squeeze(total, axes), pullback

    return rule


@pattern("gather")
def picked_log_probabilities(op: Op, graph: Graph) -> Rewrite | None:
    """``(x - peak - log_total)[labels]`` as ``x[labels] - peak - log_total``: only ``x`` has a large cotangent."""
    x, labels = op.inputs
    params, frame = op.params, View.of(x)
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if not is_large_real(x, tuning.SUM_LEAST_SIZE) or (fills and not math.isnan(params["fill_value"] or 0)):
        return None
    shifts: list[View] = []
    while (found := deviation(graph, x)) is not None and _has_one_per_row(found[1], frame, op):
        x, shifts = found[0], [found[1], *shifts]
    if not shifts or not is_private(graph, frame.atom) or op.outputs[0].aval.size * 2 > x.aval.size:
        return None
    if _may_be_contracted(x, graph):
        return None

    def rewritten(x: Any, labels: Any, *values: Any) -> Any:
        picked, numbers = op.bind(x, labels), params["dimension_numbers"]
        # A label that is out of range gives NaN, and that has no slope by the shifts either.
        in_bounds = Indexed.of_gather(labels, params).in_bounds(x.shape)
        for value, shift in zip(values, shifts):
            row = broadcast_operand(value, shift, x)
            entries = lax.gather(row, labels, numbers, params["slice_sizes"], mode="clip")  # one for each row
            picked -= entries if in_bounds is None else jnp.where(in_bounds, entries, lax.stop_gradient(entries))
        return picked

    return Rewrite([x, labels, *(shift.atom for shift in shifts)], rewritten)


def _has_one_per_row(shift: View, frame: View, gather: Op) -> bool:
    """Whether the shift is broadcast along just one axis, from which single elements are picked."""
    missing, indexed = frame.span - shift.span, gather.params["dimension_numbers"].start_index_map
    return len(missing) == 1 and all(axis in indexed and gather.params["slice_sizes"][axis] == 1 for axis in missing)


@fused("softmax")
def _softmax(x: Any, *, axes: tuple[int, ...]) -> Any:
    return kernels.softmax(x, axes)


@pattern("div", "custom_jvp_call", cpu=True)
def whole_softmax(op: Op, graph: Graph) -> Rewrite | None:
    out = op.outputs[0]
    found = softmax_logits(graph, View.of(out)) if is_large_real(out, tuning.SUM_LEAST_SIZE) else None
    if found is None or found[0].atom.aval.dtype != out.aval.dtype:
        return None
    logits, axes = found[0], tuple(sorted(found[1]))
    return Rewrite([logits.atom], lambda x: _softmax(arrange(x, logits.axes, range(out.aval.ndim)), axes=axes))


@built_in("reverse", "softmax", fast=True, masks=True)
def saved_probabilities(site: Site) -> Callable[..., Any] | None:
    axes = site.params["axes"]

    def rule(x: Any) -> Any:
        y = kernels.softmax(x, axes)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = unmask(cotangent)
            rows = None if live is None else live.any(axes, keepdims=True)
            return [masked(keep_live(kernels.softmax_pullback(y, dy, axes), rows), rows)]

        return y, pullback

    return rule


def softmax_logits(graph: Graph, weights: View) -> tuple[View, frozenset[int]] | None:
    """The logits, and the axes of the frame that are normalised, if ``weights`` is a softmax."""
    op = graph.producer(weights.atom, "div", "custom_jvp_call")
    if op is None or op.name == "custom_jvp_call":
        return _logits_of_call(op, weights) if op is not None and jax_function(op) in JAX_SOFTMAX else None
    terms, total = (view.source(graph) for view in weights.operands(op))
    total = _unconverted(graph, total)
    exp, summation = graph.producer(terms.atom, "exp"), graph.producer(total.atom, "reduce_sum")
    if exp is None or summation is None or terms.span != weights.span:
        return None
    if summation.inputs[0].aval.shape != terms.atom.aval.shape:
        return None
    if total.axes != tuple(axis for i, axis in enumerate(terms.axes) if i not in summation.params["axes"]):
        return None
    axes = terms.span - total.span
    logits = _unshifted(graph, terms.operands(exp)[0], axes)
    summand = _unconverted(graph, View(summation.inputs[0], terms.axes))
    # With ``where=``, the sum leaves out the terms that a logit of minus infinity has made zero already.
    if (kept := _selection(graph, summand, 0)) and (hidden := _selection(graph, logits, -math.inf)):
        summand = _unconverted(graph, kept[1]) if kept[0] == hidden[0] else summand
    return (logits, axes) if summand == terms else None


def _selection(graph: Graph, view: View, otherwise: float) -> tuple[View, View] | None:
    """``(mask, x)`` if this is ``where(mask, x, otherwise)``."""
    view = view.source(graph)
    op = graph.producer(view.atom, *SELECTS)
    if op is None or len(op.inputs) != 3:
        return None
    mask, fill, x = view.operands(op)
    return (mask.source(graph), x) if fill.scalar(graph) == otherwise else None


def _unshifted(graph: Graph, logits: View, axes: frozenset[int]) -> View:
    """Subtracting anything that is constant along a softmax's axes, as their maximum is, changes nothing."""
    if (shift := graph.producer(logits.atom, "sub")) is not None:
        unshifted, peak = logits.operands(shift)
        if unshifted.span == logits.span and peak.source(graph).span.isdisjoint(axes):
            return unshifted
    return logits


def before_subtracting_peak(graph: Graph, logits: View, axes: frozenset[int]) -> View:
    """Some programs subtract the maximum themselves, and then call a softmax that does so again."""
    shift = graph.producer(logits.atom, "sub")
    peak = shift and behind(shift.inputs[1], graph, "broadcast_in_dim", "stop_gradient")
    return _unshifted(graph, logits, axes) if peak and graph.producer(peak, "reduce_max") else logits


def _logits_of_call(call: Op, weights: View) -> tuple[View, frozenset[int]] | None:
    """Newer JAX gives softmax a rule of its own. Its body tells the axes, which ``vmap`` may have moved."""
    body = program_of(call.params["call_jaxpr"])
    inside = Graph(body, {body.inputs[0]})
    found = softmax_logits(inside, View(body.outputs[0], weights.axes).source(inside))
    if found is None:
        return None
    logits = found[0].source(inside)
    is_argument = logits.atom is body.inputs[0] and logits.span == weights.span
    return (View(call.inputs[0], logits.axes), found[1]) if is_argument else None


def _unconverted(graph: Graph, view: View) -> View:
    """Half-precision sums are taken in float32 and converted back."""
    view = view.source(graph)
    op = graph.producer(view.atom, "convert_element_type")
    between_floats = op is not None and is_real(op.inputs[0]) and is_real(view.atom)
    return _unconverted(graph, view.operands(op)[0]) if op is not None and between_floats else view


def is_real(atom: Atom) -> bool:
    return atom.aval.dtype.name in ("float16", "bfloat16", "float32", "float64")


@pattern("custom_jvp_call", cpu=True, frozen=True)
def softmax_with_mask(op: Op, graph: Graph) -> Rewrite | None:
    """Open the newer JAX's ``softmax(x, where=mask)``, so that the pattern for attention sees its steps."""
    if len(op.inputs) != 2 or jax_function(op) not in JAX_SOFTMAX or op.inputs[1].aval.dtype != bool:
        return None
    is_large = is_large_real(op.outputs[0], tuning.ATTENTION_LEAST_QUERIES * tuning.ATTENTION_LEAST_KEYS)
    return Rewrite(op.inputs, program_of(op.params["call_jaxpr"]).run) if is_large else None
