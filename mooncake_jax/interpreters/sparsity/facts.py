"""What is known of a value without the function's arguments. Nothing is computed until something asks for it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _compat
from ...ir.nests import names_inside
from ...ir.program import Const, Op
from ...ir.traits import COMPARISONS, EXACT, ROUNDINGS, SUMS, UNREPEATABLE
from ...ir.types import is_differentiable
from . import moves
from .moves import Array

_NEVER_KNOWN = UNREPEATABLE | {"platform_index", "axis_index", "empty", "mooncake_is_batched", "mooncake_batch_max"}
_JUMPS = COMPARISONS | ROUNDINGS | {"rem", "convert_element_type"}
_ORDERS = {"sort", "top_k", "approx_top_k", "argmax", "argmin"}
_ZERO_AT_ZERO = {"neg", "abs", "square", "sqrt", "sin", "tanh", "convert_element_type", "real", "imag", "conj"}
_DEEPEST = 24  # ops through which the zeros of a value are followed
_ULPS = 16  # by which a compiled program may differ from the same ops run one by one
# For the index arithmetic of a loop, which is done at every step.
_IN_NUMPY: dict[str, Callable[..., Any]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_IN_NUMPY |= {name: getattr(operator, name) for name in COMPARISONS} | {"max": np.maximum, "min": np.minimum}
_IN_NUMPY |= {"and": operator.and_, "or": operator.or_, "not": operator.invert, "convert_element_type": np.asarray}


class Varies(Exception):
    """A value was asked for that is known, but differs between the steps of this loop."""


class Fact:
    """``nodes`` says what each element depends on, if any may. Otherwise the value may be known, or its zeros."""

    __slots__ = ("_source", "_support", "_values", "aval", "depth", "is_known", "is_rounded", "nodes")

    def __init__(self, aval: Any, nodes: Array | None = None) -> None:
        self.aval, self.nodes, self.is_known, self.is_rounded, self.depth = aval, nodes, False, False, 0
        self._source: Any = None  # `(op, operands, results)`, or a loop
        self._values: list[Array] | None = None
        self._support: Array | None = None

    @staticmethod
    def constant(const: Const) -> Fact:
        is_plain = not const.is_traced and _is_plain(const.aval)
        return Fact.given(const.aval, [np.asarray(const.value, const.aval.dtype)]) if is_plain else Fact(const.aval)

    @staticmethod
    def given(aval: Any, values: list[Array], is_rounded: bool = False) -> Fact:
        fact = Fact(aval)
        fact.is_known, fact.is_rounded, fact._values = True, is_rounded, values
        return fact

    @staticmethod
    def varying(aval: Any, loop: object, support: Array | None) -> Fact:
        fact = Fact(aval)
        fact.is_known, fact._source, fact._support = True, loop, support
        return fact

    @staticmethod
    def results(op: Op, operands: Sequence[Fact]) -> list[Fact]:
        """Those of an op whose operands have no nodes."""
        results, depth = [Fact(var.aval) for var in op.outputs], 1 + max((x.depth for x in operands), default=0)
        is_rounded = any(x.is_rounded for x in operands)
        is_known = all(x.is_known for x in operands) and is_fixed(op) and not (is_rounded and op.name in _ORDERS)
        if is_known or (depth < _DEEPEST and any(x.is_known or x._source for x in operands)):
            for fact in results:
                fact.is_known, fact.depth, fact._source = is_known, depth, (op, operands, results)
                fact.is_rounded = is_differentiable(fact.aval) and (is_rounded or op.name not in EXACT | {"iota"})
        return results

    def values(self) -> list[Array]:
        """What a known value may be: one array, or three if a comparison on the way was too near to call."""
        pending = [self]
        while pending:
            if (fact := pending[-1])._values is not None:
                pending.pop()
            elif not isinstance(fact._source, tuple):
                raise Varies(fact._source)
            elif missing := [x for x in fact._source[1] if x._values is None]:
                pending += missing
            else:
                op, operands, results = fact._source
                for result, values in zip(results, _evaluated(op, operands)):
                    result._values = values
                    if not result.is_rounded or result.depth >= _DEEPEST:
                        result._source, result.depth = None, 0
        return self._values  # type: ignore[return-value]

    def support(self) -> Array:
        """False where it is certainly zero. It may need broadcasting."""
        if self._support is None:
            self._support = np.True_ if (found := self._found_support()).all() else found
        return self._support

    def _found_support(self) -> Array:
        is_followed = isinstance(self._source, tuple) and self.depth < _DEEPEST and is_differentiable(self.aval)
        if is_followed and (found := _support_of(self, *self._source)) is not None:
            return found
        if not self.is_known or self.is_rounded:  # a difference that is zero here may not be so when it is compiled
            return np.True_
        return functools.reduce(operator.or_, (np.asarray(moves.compact(x) != 0) for x in self.values()))


def _support_of(fact: Fact, op: Op, operands: Sequence[Fact], results: list[Fact]) -> Array | None:
    if op.name in moves.STATIC:
        if all(x.support() is np.True_ for x in operands):
            return np.True_
        return moves.moved(op, [moves.spread(x.support(), x.aval.shape) for x in operands])[results.index(fact)]
    if op.name in _ZERO_AT_ZERO or op.name == "div":
        return operands[0].support()
    if op.name == "mul" or op.name in SUMS:
        return (operator.and_ if op.name == "mul" else operator.or_)(*(x.support() for x in operands))
    if op.name == "select_n" and not fact.is_known:
        each = zip(chosen(operands[0], len(operands) - 1), operands[1:])
        return functools.reduce(operator.or_, (mask & case.support() for mask, case in each))
    return None


def chosen(which: Fact, count: int) -> list[Array]:
    """For each case of a selection, where it may be taken."""
    if not which.is_known:
        return [np.True_] * count
    values = [np.clip(moves.compact(x).astype(int), 0, count - 1) for x in which.values()]
    return [functools.reduce(operator.or_, (x == number for x in values)) for number in range(count)]


def versions(facts: Sequence[Fact]) -> list[list[Array]]:
    """The lists of values that these known facts may have together."""
    values = [fact.values() for fact in facts]
    return [[each[number % len(each)] for each in values] for number in range(max(map(len, values), default=1))]


def _is_plain(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, np.number) | (aval.dtype == bool)


def is_fixed(op: Op) -> bool:
    """Whether its results can be computed here, given its operands."""
    is_pure = not op.eqn.effects and op.name not in _NEVER_KNOWN and _NEVER_KNOWN.isdisjoint(names_inside(op))
    return is_pure and all(_is_plain(var.aval) for var in op.outputs)


def _evaluated(op: Op, operands: Sequence[Fact]) -> list[list[Array]]:
    """For each result, its versions."""
    given = versions(operands)
    is_jump = op.name in _JUMPS and not (op.name == "convert_element_type" and is_differentiable(op.outputs[0].aval))
    if (rounded := [n for n, x in enumerate(operands) if x.is_rounded]) and (is_jump or op.has_jaxprs):
        given = [_nudged(op, each, rounded[0], sign) for each, sign in zip(given * 3, (0, 1, -1))]
    found = map(list, zip(*(_run(op, each) for each in given)))
    return [each[:1] if all(np.array_equal(x, each[0]) for x in each[1:]) else each for each in found]


def _nudged(op: Op, values: list[Array], number: int, sign: int) -> list[Array]:
    x = values[number]
    step = _ULPS * jnp.finfo(x.dtype).eps * np.abs(x[np.isfinite(x)]).max(initial=0)
    other = values[1 - number] if op.name in ("eq", "ne") else np.nan
    with np.errstate(all="ignore"):
        new = np.where(abs(x - other) <= step, other, x) if op.name in ("eq", "ne") and sign < 0 else x + sign * step
    return [*values[:number], np.asarray(new, x.dtype), *values[number + 1 :]]


def _run(op: Op, values: Sequence[Array]) -> list[Array]:
    aval = op.outputs[0].aval
    if op.name in moves.STATIC:
        return moves.moved(op, values)
    if op.name == "dynamic_slice":
        return [np.asarray(values[0][moves.window(values[0].shape, aval.shape, values[1:])])]
    if op.name == "select_n" and values[0].dtype == bool:
        return [np.where(values[0], values[-1], values[1])]
    if op.name in _IN_NUMPY and all(x.dtype.kind in "biu" for x in values):
        with np.errstate(all="ignore"):
            return [np.asarray(_IN_NUMPY[op.name](*values)).astype(aval.dtype)]
    with _compat.outside_any_trace(), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        return [np.asarray(x) for x in op.run(*values)]
