"""The power series of a formula on one side of a point."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from .formulas import Formula, Node
from .operations import SMOOTH, SWITCHES
from .series import SLOPES, Algebra, NoSeriesError, Series, Term

_PRODUCTS = {"neg", "mul", "div", "square", "integer_pow", "convert_element_type", *SLOPES}
_SUMS = {"add", "add_any", "sub", "not"}
_HEADROOM = 2**20  # for the cotangent that multiplies a coefficient


class Expansion:
    """The series of each node when ``pivot`` is ``start`` plus a step, and all that is not made from it stands still.

    ``side`` is the sign of the step. With 0, switches do as they do in JAX at the point itself, so the coefficients
    are JAX's derivatives. Without ``opens_sums``, a sum that stands still is one symbol, which cannot lose digits.
    """

    def __init__(self, formula: Formula, pivot: Node, start: Series, side: int, opens_sums: bool) -> None:
        self.algebra, self.side = start.algebra, side
        self.moving = formula.following([pivot])
        self.known = {pivot: start + self.algebra.number(1, power=1)}
        self.choices: dict[Node, list[Series]] = {}  # for a switch with a gap of zero, whether each gap is positive
        self._opened = _PRODUCTS | _SUMS if opens_sums else _PRODUCTS
        self.at_point: Expansion = Expansion(formula, pivot, start, 0, opens_sums) if side else self

    def __getitem__(self, node: Node) -> Series:
        if node not in self.known:
            self.known[node] = self._moving(node) if node in self.moving else self._still(node)
        return self.known[node]

    def _still(self, node: Node) -> Series:
        if node.name == "number":
            return self.algebra.number(node.detail)
        is_arithmetic = node.args and node.name != "reduce_sum" and all(self[x].number is not None for x in node.args)
        if node.name in self._opened or is_arithmetic:
            try:
                return self._moving(node)
            except NoSeriesError:
                pass
        return self.algebra.symbol(node)

    def _moving(self, node: Node) -> Series:
        if node.name == "select_n":
            which, otherwise, chosen = node.args
            if self[which].number is not None:  # the other case need not have a series
                return self[chosen if self[which].number else otherwise]
            return _mix(self[which], self[chosen], self[otherwise])
        args = [self[arg] for arg in node.args]
        if node.name == "reduce_sum":  # of which one term moves
            before = math.prod(self.at_point[factor][0] for factor in node.args)
            return self.algebra.symbol(node) + math.prod(args) - before
        if node.name == "integer_pow":
            return args[0] ** node.detail
        return self._switched(node, args) if node.name in SWITCHES else SMOOTH[node.name](*args)

    def _switched(self, node: Node, args: list[Series]) -> Series:
        switch, shares = SWITCHES[node.name], []
        for gap, tie in zip(switch.gaps(*args), switch.ties):
            if gap.lowest > 0 and (not self.side or not gap.terms):
                if self.side and switch.jumps and gap.order < math.inf:
                    raise NoSeriesError
                if node.name in ("eq", "ne"):
                    return self.algebra.number(node.name == "eq")
                shares.append(self.algebra.number(tie))
                continue
            shares.append(gap.is_positive(self.side or 1))
            if gap.lowest > 0:
                self.choices[node] = shares
        return switch.pieces(lambda index, above, below: _mix(shares[index], above, below), *args)


def _mix(share: Series, above: Any, below: Any) -> Series:
    if share.number in (0, 1):
        chosen = above if share.number else below
        return chosen if isinstance(chosen, Series) else share.algebra.number(chosen)
    return share * above + (1 - share) * below


class Values:
    """Coefficients as arrays, inside the rewrite of a formula."""

    def __init__(self, algebra: Algebra, value_of: Callable[[Node], Any], dtype: Any) -> None:
        self.algebra, self.value_of, self.one = algebra, value_of, jnp.ones((), dtype)

    def total(self, terms: Iterable[Term], times: Any = None) -> Any:
        values = self.algebra.evaluate(terms, self.value_of, self.one if times is None else times)
        return sum(values[1:], values[0]) if values else 0 * self.one

    def hold(self, zeros: Iterable[Series] = (), finite: Iterable[Series] = ()) -> Any:
        """Where the algebra's assumptions hold, some coefficients are zero to rounding, and others do not overflow."""
        holds = jnp.bool(True)
        for terms in self.algebra.nonzero:
            holds &= abs(self.total(terms)) > 0
        for zero in zeros:
            parts = self.algebra.evaluate(zero.items, self.value_of, self.one)
            holds &= abs(sum(parts)) - 2 * self.algebra.tolerance * sum(map(abs, parts)) <= 0
        for coefficient in finite:
            if coefficient.number is None:
                holds &= abs(self.total(coefficient.items)) < jnp.finfo(self.one.dtype).max / _HEADROOM
        return holds

    def polynomial(self, coefficients: Iterable[Series], step: Any) -> Any:
        step = step.astype(self.one.dtype)
        terms = [
            self.total(c.items, lax.integer_pow(step, k) if k else None) for k, c in enumerate(coefficients) if c.terms
        ]
        return sum(terms, 0 * self.one)
