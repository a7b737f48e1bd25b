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
from ...ir.traits import CLIPS, COMPARISONS, EXACT, READS, ROUNDINGS, SUMS, UNREPEATABLE
from ...ir.types import is_differentiable
from . import moves
from .moves import Array

_NEVER_KNOWN = UNREPEATABLE | {"platform_index", "axis_index", "empty", "mooncake_is_batched", "mooncake_batch_max"}
_JUMPS = COMPARISONS | ROUNDINGS | {"rem", "convert_element_type"}
_ORDERS = {"sort", "top_k", "approx_top_k", "argmax", "argmin"}
_ZERO_AT_ZERO = {"neg", "abs", "square", "sqrt", "sin", "tanh", "convert_element_type", "real", "imag", "conj"}
# Where the result may be nonzero, so is that of the same op on ones in the place of whatever may be.
_MULTILINEAR = READS | {"dynamic_update_slice", "scatter", "scatter-add", "dot_general", "reduce_sum", "cumsum"}
_DEEPEST = 64  # ops through which the zeros of a value are followed
_ULPS = 16  # by which a compiled program may differ from the same ops run one by one
# For the index arithmetic of a loop, which is done at every step.
_IN_NUMPY: dict[str, Callable[..., Any]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_IN_NUMPY |= {name: getattr(operator, name) for name in COMPARISONS} | {"max": np.maximum, "min": np.minimum}
_IN_NUMPY |= {"and": operator.and_, "or": operator.or_, "not": operator.invert, "convert_element_type": np.asarray}


class Varies(Exception):
    """A value was asked for that is known, but differs between the steps of this loop."""


class Fact:
    """``nodes`` says what each element depends on, if any may. Otherwise the value may be known, or its zeros."""

    __slots__ = ("_source", "_support", "_values", "aval", "depth", "is_known", "is_rounded", "nodes", "size")

    def __init__(self, aval: Any, nodes: Array | None = None) -> None:
        self.aval, self.nodes, self.is_known, self.is_rounded, self.depth = aval, nodes, False, False, 0
        self.size = 0.0  # of a rounded value once it is computed, or of the terms that cancelled in it
        self._source: Any = None  # `(op, operands, results)`, or a loop
        self._values: list[Array] | None = None
        self._support: Array | None = None

    @staticmethod
    def constant(const: Const) -> Fact:
        if const.is_traced or not _is_plain(const.aval):
            return Fact(const.aval)
        return Fact.given(
            const.aval, [const.value if _is_key(const.aval) else np.asarray(const.value, const.aval.dtype)]
        )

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
                    terms = [x.size for x in operands if op.name in SUMS or op.name in EXACT]
                    result.size = max([_size(values[0]), *terms]) if result.is_rounded else 0.0
                    if not result.is_rounded or result.depth >= _DEEPEST:
                        result._source, result.depth = None, 0
        return self._values  # type: ignore[return-value]

    def rounding(self) -> float:
        """By how much a known value may differ when it is compiled."""
        x = self.values()[0]
        return _ULPS * float(jnp.finfo(x.dtype).eps) * max(self.size, _size(x)) if self.is_rounded else 0.0

    def components(self) -> list[Fact]:
        """For indices, what is known of each place along the last axis, if they were joined from such."""
        op, operands, _ = self._source if isinstance(self._source, tuple) else (None, (), ())
        is_joined = op is not None and op.name == "concatenate" and op.params["dimension"] == self.aval.ndim - 1
        return list(operands) if is_joined and not self.is_known else [self]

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


def _size(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _support_of(fact: Fact, op: Op, operands: Sequence[Fact], results: list[Fact]) -> Array | None:
    if op.name in moves.STATIC:
        if all(x.support() is np.True_ for x in operands):
            return np.True_
        return moves.moved(op, [moves.spread(x.support(), x.aval.shape) for x in operands])[results.index(fact)]
    if op.name in _ZERO_AT_ZERO or op.name == "div":
        return operands[0].support()
    if op.name == "mul" or op.name in SUMS:
        return (operator.and_ if op.name == "mul" else operator.or_)(*(x.support() for x in operands))
    if op.name == "integer_pow" and op.params["y"] > 0:
        return operands[0].support()
    if op.name in CLIPS and fact.is_known:
        unsure = (x.support() & (abs(x.values()[0]) <= x.rounding()) for x in operands)
        return functools.reduce(operator.or_, [*(x != 0 for x in fact.values()), *unsure])
    if op.name in _MULTILINEAR and op.params.get("update_jaxpr" if op.name == "scatter" else "") is None:
        return _multilinear_support(op, operands)
    if op.name == "select_n":
        each = zip(chosen(operands[0], len(operands) - 1), operands[1:])
        return functools.reduce(operator.or_, (mask & case.support() for mask, case in each))
    return None


def _multilinear_support(op: Op, operands: Sequence[Fact]) -> Array:
    floats, indices = ([x for x in operands if is_differentiable(x.aval) == flag] for flag in (True, False))
    if all(x.support() is np.True_ for x in floats) or not all(x.is_known for x in indices):
        return np.True_
    if op.name == "dot_general" and indices:
        return np.True_
    ones = {x: moves.spread(x.support(), x.aval.shape).astype(x.aval.dtype) for x in floats}
    given = [ones | dict(zip(indices, each)) for each in versions(indices)]
    if op.name == "scatter":  # which of two writes to one element is the last is not fixed
        return functools.reduce(operator.or_, (_written_support(op, *map(each.get, operands)) for each in given))
    return functools.reduce(operator.or_, (_run(op, [each[x] for x in operands])[0] != 0 for each in given))


def _written_support(op: Op, old: Array, indices: Array, new: Array) -> Array:
    places, found = moves.targets(op, indices), np.ascontiguousarray(old != 0)
    found.flat[places[places >= 0]] = False
    found.flat[places[(places >= 0) & (new != 0)]] = True
    return found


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


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_plain(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def is_fixed(op: Op) -> bool:
    """Whether its results can be computed here, given its operands."""
    is_pure = not op.eqn.effects and op.name not in _NEVER_KNOWN and _NEVER_KNOWN.isdisjoint(names_inside(op))
    return is_pure and all(_is_plain(var.aval) for var in op.outputs)


def _evaluated(op: Op, operands: Sequence[Fact]) -> list[list[Array]]:
    """For each result, its versions."""
    given = versions(operands)
    is_jump = op.name in _JUMPS and not (op.name == "convert_element_type" and is_differentiable(op.outputs[0].aval))
    if (rounded := [n for n, x in enumerate(operands) if x.is_rounded]) and (is_jump or op.has_jaxprs):
        step = sum(x.rounding() for x in operands)
        given = [_nudged(op, each, rounded[0], sign, step) for each, sign in zip(given * 3, (0, 1, -1))]
    found = map(list, zip(*(_run(op, each) for each in given)))
    return [
        each[:1] if all(not _is_key(x) and np.array_equal(x, each[0]) for x in each[1:]) else each for each in found
    ]


def _nudged(op: Op, values: list[Array], number: int, sign: int, step: float) -> list[Array]:
    x = values[number]
    other = values[1 - number] if op.name in ("eq", "ne") else np.nan
    with np.errstate(all="ignore"):
        new = np.where(abs(x - other) <= step, other, x) if op.name in ("eq", "ne") and sign < 0 else x + sign * step
    return [*values[:number], np.asarray(new, x.dtype), *values[number + 1 :]]


def _run(op: Op, values: Sequence[Array]) -> list[Array]:
    aval = op.outputs[0].aval
    if not all(isinstance(x, np.ndarray) for x in values):  # random keys
        return _by_xla(op, values)
    if op.name in moves.STATIC:
        return moves.moved(op, values)
    if op.name == "dynamic_slice":
        return [np.asarray(values[0][moves.window(values[0].shape, aval.shape, values[1:])])]
    if op.name == "select_n" and values[0].dtype == bool:
        return [np.where(values[0], values[-1], values[1])]
    if op.name in _IN_NUMPY and all(x.dtype.kind in "biu" for x in values):
        with np.errstate(all="ignore"):
            return [np.asarray(_IN_NUMPY[op.name](*values)).astype(aval.dtype)]
    return _by_xla(op, values)


def _by_xla(op: Op, values: Sequence[Array]) -> list[Array]:
    with _compat.outside_any_trace(), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        return [x if _is_key(x) else np.asarray(x) for x in op.run(*values)]
