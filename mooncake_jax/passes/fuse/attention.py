"""Attention in tiles, without ever holding all its scores."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import tuning
from ...ad.cotangents import Cotangent, masked, unmask
from ...ad.registry import built_in
from ...ad.site import Site
from ...backends.xla_cpu.tiles import Window, has_staircase
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Match, NearMiss, Rewrite, pattern
from ...ir.stage import stage
from ...ir.types import vary_like
from ...ir.views import Formula, View, arrange, is_large_real
from ...ops import attention as kernels
from ...ops.attention import Inputs, Scoring
from ...ops.kernel import KERNEL_OPS, REFERENCE_ONLY
from .attention_structure import Roles, Search, Weights, find_roles, is_sealed


@built_in("reverse", kernels.attention_op.name, fast=True, masks=True)
def tiled_attention(site: Site) -> Callable[..., Any] | None:
    if any(site.wanted[1:]) or not site.is_tuned_for_cpu:
        return None
    tree, scoring = site.params["tree"], site.params["scoring"]
    by_bias = bool(tree.unflatten(site.active).bias)
    strategies: dict[Any, str] = {True: "causal", False: "every tile", None: "causal if the mask is, at run time"}
    site.note(strategies.get(scoring.causal, "a sliding window"))

    def rule(*arrays: Any) -> Any:
        inputs = tree.unflatten(arrays)
        results = site.bind(*arrays)

        def pullback(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
            dout, live = unmask(cotangents[0])
            rows = None if live is None else live.any(-1, keepdims=True)
            dq, dk, dv, *dbias = kernels.attention_pullback(results, dout, inputs, scoring, by_bias=by_bias, live=rows)
            found = [masked(dq, rows), dk, dv, *(masked(d, _live_bias(inputs, scoring, rows)) for d in dbias)]
            return found + [None] * (len(arrays) - len(found))  # dropout and the mask have no cotangent

        return results, pullback

    return rule


@built_in("forward", kernels.attention_op.name, kernels.pullback_op.name, fast=True)
def tangents_in_tiles(site: Site) -> Callable[..., Any] | None:
    """The derivative of the loops over tiles keeps memory linear, which that of the reference body would not."""
    if not site.is_tuned_for_cpu or REFERENCE_ONLY in site.params:
        return None
    (in_tiles,) = KERNEL_OPS[site.op.name].implementations["cpu"]
    target = dataclasses.replace(site.target, partitioned=True)  # for all that is known yet
    program, _ = stage(functools.partial(in_tiles, target, **site.params), *site.avals)
    return site.pushforward(program, site.active, site.wanted).as_rule() if program.outputs else None


def _live_bias(inputs: Inputs, scoring: Scoring, rows: Any) -> Any:
    conditions = [live for live in (rows, scoring.mask and scoring.mask(*inputs.mask_operands)) if live is not None]
    if not conditions or inputs.bias is None:
        return None
    shared = [axis for axis, n in enumerate(inputs.bias.shape) if n == 1]
    return functools.reduce(operator.and_, conditions).any(shared, keepdims=True)


@pattern("dot_general", cpu=True, frozen=True)
def attention(op: Op, graph: Graph) -> Match:
    """``softmax(query @ key.T) @ value`` in any layout, with a scale, a bias, a mask and dropout."""
    for side, contracted in enumerate(op.params["dimension_numbers"][0]):
        least = tuning.ATTENTION_LEAST_QUERIES * tuning.ATTENTION_LEAST_KEYS
        if len(contracted) != 1 or not is_large_real(op.inputs[side], least):
            continue
        search = Search(graph)
        if (weights := search.weights(View.of(op.inputs[side]), contracted[0])) is None:
            if (reason := search.obstacle(op.inputs[side])) is None:
                continue
            return NearMiss(reason)
        if (roles := find_roles(weights.scores, op, side)) is None:
            return NearMiss("the two products do not have the axes of queries, keys and values")
        match = _Match(graph, op, side, weights, roles)
        inputs = [view.atom for view in match.views]
        if not is_sealed(graph, weights.scores.product, op, inputs):
            return NearMiss("the scores or the weights are used elsewhere too, so they must all be kept")
        return NearMiss(reason) if (reason := match.obstacle()) else Rewrite(inputs, match.rewritten)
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
        self.outer = [self.roles.batch_axis, *self.roles.head_axes]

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

    def obstacle(self) -> str | None:
        roles, (queries, keys) = self.roles, self.lengths
        if not all(is_large_real(view.atom, 1) for view in (roles.query, roles.key, roles.value)):
            return "the queries, keys or values are empty, or are not real floats of 16 bits or more"
        depth = max(view.atom.aval.shape[view.axes.index(roles.depth)] for view in (roles.query, roles.value))
        if not kernels.suits_tiles(queries, keys, depth):
            return f"with {queries} queries, {keys} keys and a depth of {depth}, keeping the scores is faster"
        if self.query_factors and roles.query.atom.aval.dtype == np.float16:
            return "the scale is not a constant, and could overflow float16 if it were applied to the queries"
        if any(roles.key_axis in view.span for view, _ in self.query_factors):
            return "the scores are multiplied by a factor that differs between keys"
        partitions = (pair for view in self.views for pair in zip(view.atom.aval.sharding.spec, view.axes))
        is_sharded = any(mesh_axes is not None and axis != roles.batch_axis for mesh_axes, axis in partitions)
        return "an axis other than the batch is sharded" if is_sharded else None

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
        return None

    def rewritten(self, *arrays: Any) -> Any:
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

        inputs = Inputs(query, key, value, bias, dropout, per_score(self.mask_operands))
        is_useful = has_staircase(*self.lengths) or isinstance(self.causal, Window)
        scoring = dataclasses.replace(self.scoring, causal=is_useful and self.causal)
        result = kernels.attention(inputs, scoring)[0].astype(out.aval.dtype)
        if self.kept is not None and self._may_discard_nan():
            result = jnp.where(dropout[0].any(-1, keepdims=True), result, 0)
        order = [*self.outer, roles.query_axis, roles.depth]
        return arrange(result.reshape(*outer_shape, *result.shape[-2:]), order, roles.result)
