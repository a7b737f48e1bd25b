"""Attention in tiles, without ever holding all its scores."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...ad.cotangents import Cotangent, masked, unmask, vary_like
from ...ad.registry import built_in, pattern
from ...ad.site import Site
from ...backends.xla_cpu.tiles import Window, has_staircase, overflows_tile
from ...ir.program import Op
from ...ir.read import program_of
from ...ir.rewriter import Graph, Rewrite, fused, jax_function
from ...ir.views import Formula, View, arrange, is_large_real
from ...ops import attention as kernels
from ...ops.attention import Inputs, Scoring
from .attention_structure import Roles, Weights, find_roles, find_weights, is_sealed
from .softmax import JAX_SOFTMAX


@fused("attention")
def _attention(*arrays: Any, tree: Any, scoring: Scoring, precisions: tuple[Any, Any], dtypes: tuple[Any, ...]) -> Any:
    """For forward mode: two stock products, in the precisions and dtypes that the user's code had."""
    inputs, (product_dtype, softmax_dtype, weights_dtype, out_dtype) = tree.unflatten(arrays), dtypes
    products = jnp.matmul(inputs.query, inputs.key.mT, precision=precisions[0], preferred_element_type=product_dtype)
    weights = kernels.all_weights(products.astype(softmax_dtype), inputs, scoring).astype(weights_dtype)
    return jnp.matmul(weights, inputs.value, precision=precisions[1], preferred_element_type=out_dtype)


@built_in("reverse", "attention", fast=True, masks=True)
def tiled_attention(site: Site) -> Callable[..., Any] | None:
    tree, scoring, out_dtype = site.params["tree"], site.params["scoring"], site.out_avals[0].dtype
    by_bias = bool(tree.unflatten(site.active).bias)
    strategies: dict[Any, str] = {True: "causal", False: "every tile", None: "causal if the mask is, at run time"}
    site.note(strategies.get(scoring.causal, "a sliding window"))

    def rule(*arrays: Any) -> Any:
        inputs = tree.unflatten(arrays)
        out, saved = kernels.attention(inputs, scoring)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dout, live = unmask(cotangent)
            rows = None if live is None else live.any(-1, keepdims=True)
            dq, dk, dv, dbias = kernels.attention_pullback(
                inputs, scoring, out, saved, dout, by_bias=by_bias, live=rows
            )
            found = [masked(dq, rows), dk, dv, masked(dbias, _live_bias(inputs, scoring, rows)) if by_bias else None]
            return (found + [None] * len(arrays))[: len(arrays)]  # dropout and the mask have no cotangent

        return out.astype(out_dtype), pullback

    return rule


def _live_bias(inputs: Inputs, scoring: Scoring, rows: Any) -> Any:
    conditions = [live for live in (rows, scoring.mask and scoring.mask(*inputs.mask_operands)) if live is not None]
    if not conditions or inputs.bias is None:
        return None
    shared = [axis for axis, n in enumerate(inputs.bias.shape) if n == 1]
    return functools.reduce(operator.and_, conditions).any(shared, keepdims=True)


@pattern("custom_jvp_call", cpu=True, early=True)
def softmax_with_mask(op: Op, graph: Graph) -> Rewrite | None:
    """Open the newer JAX's ``softmax(x, where=mask)``, so that the next pattern sees its steps."""
    if len(op.inputs) != 2 or jax_function(op) not in JAX_SOFTMAX or op.inputs[1].aval.dtype != bool:
        return None
    is_large = is_large_real(op.outputs[0], kernels.LEAST_SCORES)
    return Rewrite(op.inputs, program_of(op.params["call_jaxpr"]).run) if is_large else None


@pattern("dot_general", cpu=True)
def attention(op: Op, graph: Graph) -> Rewrite | None:
    """``softmax(query @ key.T) @ value`` in any layout, with a scale, a bias, a mask and dropout."""
    for side, contracted in enumerate(op.params["dimension_numbers"][0]):
        if len(contracted) != 1 or not is_large_real(op.inputs[side], kernels.LEAST_SCORES):
            continue
        weights = find_weights(graph, View.of(op.inputs[side]), contracted[0])
        roles = None if weights is None else find_roles(weights.scores, op, side)
        if weights is not None and roles is not None:
            match = _Match(graph, op, side, weights, roles)
            inputs = [view.atom for view in match.views]
            if match.suits_tiles() and is_sealed(graph, weights.scores.product, op, inputs):
                return Rewrite(inputs, match.rewritten)
    return None


class _Match:
    """Attention as the program spells it, and the way from there to the kernel's arguments."""

    def __init__(self, graph: Graph, second: Op, side: int, weights: Weights, roles: Roles) -> None:
        self.graph, self.second, self.weights, self.scores, self.roles = graph, second, weights, weights.scores, roles
        self.frame = second.inputs[side].aval
        self.biases = [view for view, _ in self.scores.biases]
        self.lengths = self.frame.shape[roles.query_axis], self.frame.shape[roles.key_axis]

        # Selecting the weights by the mask as well is how a query that sees no key is made zero. That equals a fill
        # of minus infinity, unless a bias can bring the keys that it does see down to the level of the fill.
        masks, fill = self.scores.masks, -math.inf if self.scores.fill is None else self.scores.fill
        is_hopeless = fill == -math.inf or (fill < -kernels.HOPELESS_GAP and not self.biases)
        masks_again = bool(masks) and set(masks) <= set(weights.kept) and is_hopeless
        self.mask_operands: list[View] = []
        self.dropout_operands: list[View] = []
        mask = self._formula(masks, self.mask_operands)
        self.kept = self._formula([c for c in weights.kept if not (masks_again and c in masks)], self.dropout_operands)

        numbers = [(view.scalar(graph), divides) for view, divides in self.scores.factors]
        scale = math.prod(1 / number if divides else number for number, divides in numbers if number)
        self.query_factors = [factor for factor, (number, _) in zip(self.scores.factors, numbers) if not number]
        fill = -math.inf if masks_again else fill
        self.scoring = Scoring(scale, mask, fill, self.scores.cap, zero_if_all_masked=masks_again)

        factors = [view for view, _ in (*self.query_factors, *weights.factors)]
        operands = [*self.biases, *self.mask_operands, *self.dropout_operands, *factors]
        self.views = list(dict.fromkeys([roles.query, roles.key, roles.value, *operands]))
        if roles.batch_axis is not None and self._should_split_batch(operands):
            self.roles = dataclasses.replace(roles, batch_axis=None, head_axes=(roles.batch_axis, *roles.head_axes))
        self.outer = [self.roles.batch_axis, *self.roles.head_axes]

    def _should_split_batch(self, operands: Sequence[View]) -> bool:
        """A large batch that cannot be sharded is taken as more heads, unless that would repeat a large operand."""
        roles, pair = self.roles, {self.roles.query_axis, self.roles.key_axis}
        repeated = [view for view in operands if pair < view.span < pair | {roles.batch_axis, *roles.head_axes}]
        batch = self.frame.shape[roles.batch_axis]
        return jax.device_count() == 1 and not repeated and overflows_tile(batch, *self.lengths)

    def _formula(self, conditions: Sequence[tuple[View, bool]], operands: list[View]) -> Formula | None:
        """That they all hold, taken apart until no operand has an entry for each pair of query and key."""
        pair, boolean = {self.roles.query_axis, self.roles.key_axis}, np.dtype(bool)
        opens = lambda view: pair <= view.span and view.atom not in self.graph.active
        each = [(Formula.read(self.graph, view, operands, opens), keeps) for view, keeps in conditions]
        terms = [formula if keeps else Formula("not", boolean, (formula,)) for formula, keeps in each]
        return functools.reduce(lambda a, b: Formula("and", boolean, (a, b)), terms) if terms else None

    def _total_bias(self, values: Sequence[Any]) -> Any:
        terms = [value if times == 1 else value * times for value, (_, times) in zip(values, self.scores.biases)]
        return functools.reduce(operator.add, terms) if terms else None

    def suits_tiles(self) -> bool:
        roles = self.roles
        depth = max(view.atom.aval.shape[view.axes.index(roles.depth)] for view in (roles.query, roles.value))
        is_masked = bool(self.scores.masks or self.biases)
        partitions = [pair for view in self.views for pair in zip(view.atom.aval.sharding.spec, view.axes)]
        return (
            all(is_large_real(view.atom, 1) for view in (roles.query, roles.key, roles.value))
            and kernels.is_worth_tiling(self.frame.size, *self.lengths, depth, is_masked=is_masked)
            # Moved in front of the product, a factor could overflow float16.
            and not (self.query_factors and roles.query.atom.aval.dtype == np.float16)
            and all(roles.key_axis not in view.span for view, _ in self.query_factors)
            and all(mesh_axes is None or axis == roles.batch_axis for mesh_axes, axis in partitions)
        )

    def _may_discard_nan(self) -> bool:
        """Whether selecting the weights may be how the program gets rid of a query whose softmax is NaN."""
        if any(self.roles.key_axis not in view.span for view in self.dropout_operands):
            return True
        may_hide_every_key = bool(self.biases) or self.scores.fill == -math.inf
        return may_hide_every_key and not self.scoring.zero_if_all_masked and self.causal is not True

    @functools.cached_property
    def causal(self) -> bool | Window | None:
        """Whether the mask is causal, or its window if that is narrower. ``None`` if only the data can tell."""
        roles, views = self.roles, [*self.biases, *self.mask_operands]
        fixed = frozenset().union(*(view.span for view in views if view.atom not in self.graph.active))
        if not {roles.query_axis, roles.key_axis} <= fixed:
            return False
        known = [view.constant(self.graph, [*self.outer, roles.query_axis, roles.key_axis]) for view in views]
        if all(value is not None for value in known):
            biases, operands = known[: len(self.biases)], known[len(self.biases) :]
            bias = self._total_bias([np.asarray(bias, np.float64) for bias in biases])
            query, key = (np.empty((1, 1, length, 0)) for length in self.lengths)
            return kernels.known_skipping(Inputs(query, key, None, bias, (), operands), self.scoring)
        # Looking through a sharded batch would take a collective.
        return None if jax.device_count() == 1 or all(roles.batch_axis not in view.span for view in views) else False

    def rewritten(self, *arrays: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):  # the conversions between the steps are left out
            return self._call_kernel(arrays)

    def _call_kernel(self, arrays: Sequence[Any]) -> Any:
        roles, values, (out,) = self.roles, dict(zip(self.views, map(jnp.asarray, arrays))), self.second.outputs
        outer_shape = tuple(1 if axis is None else self.frame.shape[axis] for axis in self.outer)

        def four_axes(view: View, rows: int, columns: int | None, whole: bool = False) -> Any:
            """``(batch, heads, rows, columns)``. Unless ``whole``, it keeps size 1 where it does not vary."""
            array = vary_like(arrange(values[view], view.axes, [*self.outer, rows, columns]), out.aval)
            if whole or not view.span.isdisjoint(roles.head_axes):
                leading = outer_shape if whole else (len(array), *outer_shape[1:])
                array = jnp.broadcast_to(array, (*leading, *array.shape[-2:]))
            return array.reshape(len(array), -1, *array.shape[-2:])

        def per_score(views: Sequence[View]) -> list[Any]:
            return [four_axes(view, roles.query_axis, roles.key_axis) for view in views]

        query = four_axes(roles.query, roles.query_axis, roles.depth, whole=True)
        key, value = (four_axes(view, roles.key_axis, roles.depth, whole=True) for view in (roles.key, roles.value))
        # A query or a key that a mask hides altogether may be NaN, and a product with zero would keep that.
        for view, keeps in self.scores.masks:
            if not {roles.query_axis, roles.key_axis} <= view.span:
                seen = per_score([view])[0] == keeps
                query = query if roles.key_axis in view.span else jnp.where(seen, query, 0)
                key = key if roles.query_axis in view.span else jnp.where(seen.mT, key, 0)
        for view, divides in self.query_factors:
            (factor,) = per_score([view])
            query = query / factor if divides else query * factor
        dropout = [] if self.kept is None else [self.kept(*per_score(self.dropout_operands))]
        for view, divides in self.weights.factors:
            (factor,) = per_score([view])
            dropout.append(1 / factor if divides else factor)
        bias = self._total_bias(per_score(self.biases))

        leaves, tree = jax.tree.flatten(Inputs(query, key, value, bias, dropout, per_score(self.mask_operands)))
        first = self.scores.product
        precisions = (first.params["precision"], self.second.params["precision"])
        dtypes = (first.outputs[0].aval.dtype, self.weights.logits.aval.dtype, self.frame.dtype, out.aval.dtype)
        is_useful = has_staircase(*self.lengths) or isinstance(self.causal, Window)
        scoring = dataclasses.replace(self.scoring, causal=is_useful and self.causal)
        result = _attention(*leaves, tree=tree, scoring=scoring, precisions=precisions, dtypes=dtypes)
        if self.kept is not None and self._may_discard_nan():
            result = jnp.where(dropout[0].any(-1, keepdims=True), result, 0)
        order = [*self.outer, roles.query_axis, roles.depth]
        return arrange(result.reshape(*outer_shape, *result.shape[-2:]), order, roles.result)
