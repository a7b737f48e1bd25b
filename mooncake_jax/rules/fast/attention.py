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

from ...engine.cotangents import Cotangent, masked, unmask, vary_like
from ...engine.registry import built_in, pattern
from ...engine.site import Site
from ...kernels import attention as kernels
from ...kernels.attention import Inputs, Scoring
from ...program.ir import Op
from ...program.patterns import Graph, Rewrite, fused
from .attention_structure import Roles, Weights, find_roles, find_weights, is_sealed
from .views import Formula, View, arrange, is_large_real


@fused("attention")
def _attention(*arrays: Any, tree: Any, scoring: Scoring, precisions: tuple[Any, Any], dtypes: tuple[Any, ...]) -> Any:
    """Away from the CPU: two stock products, in the precisions and dtypes that the user's code had."""
    inputs, (product_dtype, softmax_dtype, weights_dtype, out_dtype) = tree.unflatten(arrays), dtypes
    products = jnp.matmul(inputs.query, inputs.key.mT, precision=precisions[0], preferred_element_type=product_dtype)
    weights = kernels.all_weights(products.astype(softmax_dtype), inputs, scoring).astype(weights_dtype)
    return jnp.matmul(weights, inputs.value, precision=precisions[1], preferred_element_type=out_dtype)


@built_in("reverse", "attention", fast=True, masks=True)
def tiled_attention(site: Site) -> Callable[..., Any] | None:
    if site.platform != "cpu":
        return None
    tree, scoring, out_dtype = site.params["tree"], site.params["scoring"], site.out_avals[0].dtype
    by_bias = bool(tree.unflatten(site.active).bias)
    site.note({True: "causal", False: "every tile", None: "causal if the mask is, at run time"}[scoring.causal])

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
            return (found + [None] * len(arrays))[: len(arrays)]

        return out.astype(out_dtype), pullback

    return rule


def _live_bias(inputs: Inputs, scoring: Scoring, rows: Any) -> Any:
    conditions = [live for live in (rows, scoring.mask and scoring.mask(*inputs.mask_operands)) if live is not None]
    if not conditions or inputs.bias is None:
        return None
    shared = [axis for axis, n in enumerate(inputs.bias.shape) if n == 1]
    return functools.reduce(operator.and_, conditions).any(shared, keepdims=True)


@pattern("dot_general")
def attention(op: Op, graph: Graph) -> Rewrite | None:
    """``softmax(query @ key.T) @ value`` in any layout, with a scale, a bias, a mask and dropout."""
    for side, contracted in enumerate(op.params["dimension_numbers"][0]):
        if len(contracted) != 1 or not is_large_real(op.inputs[side], kernels.LEAST_SCORES):
            continue
        weights = find_weights(graph, View.of(op.inputs[side]), contracted[0])
        roles = weights and find_roles(weights.scores, op, side)
        if weights is not None and roles is not None:
            match = _Match(graph, op, side, weights, roles)
            inputs = [view.atom for view in match.views]
            if match.suits_tiles() and is_sealed(graph, weights.scores.product, op, inputs):
                return Rewrite(inputs, functools.partial(match.rewritten, match.scoring()))
    return None


class _Match:
    """Attention as the program spells it, and the way from there to the kernel's arguments."""

    def __init__(self, graph: Graph, second: Op, side: int, weights: Weights, roles: Roles) -> None:
        self.graph, self.second, self.weights, self.scores, self.roles = graph, second, weights, weights.scores, roles
        self.frame = second.inputs[side].aval
        self.outer = [roles.batch_axis, *roles.head_axes]

        self.mask_operands: list[View] = []
        masks = [self._condition(mask, self.mask_operands) for mask in self.scores.masks]
        self.mask = functools.reduce(lambda a, b: Formula("and", np.dtype(bool), (a, b)), masks) if masks else None
        self.dropout_operands: list[View] = []
        self.fill = -math.inf if self.scores.fill is None else self.scores.fill
        # Selecting the weights by the mask as well is how a query that sees no key is made zero.
        hidden, kept = (
            [(view.source(graph), keeps) for view, keeps in each] for each in (self.scores.masks, weights.kept)
        )
        self.masks_again = bool(hidden) and set(hidden) <= set(kept) and self.fill < -kernels.HOPELESS_GAP
        if self.masks_again:
            self.fill, kept = -math.inf, [condition for condition in kept if condition not in hidden]
        self.kept = [self._condition(condition, self.dropout_operands) for condition in kept]
        self.factors = [(view.source(graph), divides) for view, divides in weights.factors]
        self.scale, self.query_factors = 1.0, []
        for view, divides in self.scores.factors:
            if number := view.scalar(graph):
                self.scale *= 1 / number if divides else number
            else:
                self.query_factors.append((view, divides))
        factors = [view for view, _ in (*self.query_factors, *self.factors)]
        operands = [*self.scores.biases, *self.mask_operands, *self.dropout_operands, *factors]
        self.views = list(dict.fromkeys([roles.query, roles.key, roles.value, *operands]))

    def _condition(self, condition: tuple[View, bool], operands: list[View]) -> Formula:
        """A mask, taken apart until its operands no longer have an entry for each pair of query and key."""
        view, keeps = condition
        pair = {self.roles.query_axis, self.roles.key_axis}
        formula = Formula.read(self.graph, view, operands, lambda v: pair <= v.span and v.atom not in self.graph.active)
        return formula if keeps else Formula("not", np.dtype(bool), (formula,))

    @property
    def lengths(self) -> tuple[int, int]:
        return self.frame.shape[self.roles.query_axis], self.frame.shape[self.roles.key_axis]

    def suits_tiles(self) -> bool:
        roles, graph = self.roles, self.graph
        depths = [view.atom.aval.shape[view.axes.index(roles.depth)] for view in (roles.query, roles.value)]
        if not kernels.is_worth_tiling(self.frame.size, *self.lengths, max(depths)):
            return False
        if not all(is_large_real(view.atom, 1) for view in (roles.query, roles.key, roles.value)):
            return False
        if any(roles.key_axis in view.span for view, _ in self.query_factors):
            return False
        # The kernel multiplies where the program selects, and so would keep a NaN row that the program discards.
        fixed_bias = any(view.atom not in graph.active for view in self.scores.biases)
        if (
            self.kept
            and not self.masks_again
            and (fixed_bias or self.scores.fill == -math.inf)
            and not self._is_causal()
        ):
            return False
        return all(not axis_is_sharded for view in self.views for axis_is_sharded in self._sharded_axes(view))

    def _sharded_axes(self, view: View) -> list[bool]:
        spec = view.atom.aval.sharding.spec
        return [part is not None and axis != self.roles.batch_axis for part, axis in zip(spec, view.axes)]

    def scoring(self) -> Scoring:
        return dataclasses.replace(
            self._bare_scoring(), causal=kernels.has_staircase(*self.lengths) and self._is_causal()
        )

    def _bare_scoring(self) -> Scoring:
        return Scoring(self.scale, self.mask, self.fill, zero_if_all_masked=self.masks_again)

    def _is_causal(self) -> bool | None:
        """``None`` if that is plausible, but only the data can tell."""
        roles, views = self.roles, [*self.scores.biases, *self.mask_operands]
        fixed = frozenset().union(*(view.span for view in views if view.atom not in self.graph.active))
        if not {roles.query_axis, roles.key_axis} <= fixed:
            return False
        known = [view.constant(self.graph, [*self.outer, roles.query_axis, roles.key_axis]) for view in views]
        if all(value is not None for value in known):
            biases, operands = known[: len(self.scores.biases)], known[len(self.scores.biases) :]
            bias = sum(np.asarray(bias, np.float64) for bias in biases) if biases else None
            return kernels.is_causal(bias, operands, self._bare_scoring(), *self.lengths)
        # Looking through a sharded batch would take a collective.
        return None if jax.device_count() == 1 or all(roles.batch_axis not in view.span for view in views) else False

    def rewritten(self, scoring: Scoring, *arrays: Any) -> Any:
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
        for view, divides in self.query_factors:
            (factor,) = per_score([view])
            query = query / factor if divides else query * factor
        dropout = [kept(*per_score(self.dropout_operands)) for kept in self.kept]
        dropout += [1 / per_score([view])[0] if divides else per_score([view])[0] for view, divides in self.factors]
        bias = functools.reduce(operator.add, per_score(self.scores.biases)) if self.scores.biases else None

        leaves, tree = jax.tree.flatten(Inputs(query, key, value, bias, dropout, per_score(self.mask_operands)))
        first = self.scores.product
        precisions = (first.params["precision"], self.second.params["precision"])
        dtypes = (first.outputs[0].aval.dtype, self.weights.logits.aval.dtype, self.frame.dtype, out.aval.dtype)
        result = _attention(*leaves, tree=tree, scoring=scoring, precisions=precisions, dtypes=dtypes)
        order = [*self.outer, roles.query_axis, roles.depth]
        return arrange(result.reshape(*outer_shape, *result.shape[-2:]), order, roles.result)
