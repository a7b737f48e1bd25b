"""Infinite masks and bounds that are scaled by a parameter.

``-inf / t`` stays ``-inf`` however ``t`` moves, so its slope is 0. The chain rule makes it infinite, and NaN once it
meets the zero slope of an ``exp`` or an ``erf``. Only an infinity that does not depend on what is being differentiated
is constant in this way: ``log(p)`` at 0 is not.
"""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _compat
from ...ir.graph import Graph
from ...ir.program import Atom, Const, Op, Program, dependents
from ...ir.read import CALLS, callee, inner_programs, program_of
from ...ir.rewriter import Pattern, Rewrite, pattern, rewrite
from ...ir.structure import behind, jax_function, scalar_constant
from ...ir.traits import CLIPS, POWERS
from ..vanishing import CARRY, Test, either, mask_variable, replayed
from .survey import UNCHANGED

# These bound the searches, so that building stays linear in the size of the program.
_DEPTH = 12
_MOST_USERS = 24
_LONGEST_CALL = 400

_KEEP_INFINITY = {"add", "add_any", "sub", "neg", "abs", "mul", "div", "sqrt", "log", "convert_element_type", "name"}
_BOUNDED = ("sin", "cos", "tanh", "logistic", "iota")
# Ops that move, add or choose elements, and which of their operands hold those.
_MOVES = {
    **{name: CARRY[name] for name in CARRY.keys() - {"reduce_max", "reduce_min", "min"}},
    **dict.fromkeys(["copy", "stage"], slice(1)),
    "scatter": slice(0, None, 2),
    "dynamic_update_slice": slice(2),
}
_BETWEEN = {*_KEEP_INFINITY, *POWERS, *_MOVES, *CLIPS}
# Flat at an infinity, but with a second derivative that multiplies by the argument.
_BELL_SLOPES = {"erf", "erfc", "atan", "atanpi", "atan2", "atan2pi", "igamma", "igammac"}
_FLAT = frozenset({*_BELL_SLOPES, "exp", "exp2", "expm1", "logistic", "tanh", "regularized_incomplete_beta"})
_SOFTMAX = frozenset({"reduce_max"})


class _Odds(enum.IntEnum):
    """How likely a value is to hold an infinity. Any data might, but to test all of it would slow every program."""

    DATA = 0
    MASK = 1  # data that is used as masks and bounds are: added to a parameter, or given by hand
    TESTED = 2  # such data once a parameter has scaled it, or a known infinity


@dataclasses.dataclass(frozen=True)
class _Infinity:
    """``test`` is true where a constant infinity went into a value, which is then infinite or NaN."""

    test: Test
    odds: _Odds


class _Search:
    def __init__(self, graph: Graph, given: Mapping[Atom, _Infinity | None]) -> None:
        self.graph, self.found = graph, dict(given)

    def find(self, atom: Atom, depth: int = _DEPTH) -> _Infinity | None:
        if atom not in self.found:
            is_real = jnp.issubdtype(atom.aval.dtype, jnp.floating)
            self.found[atom] = None if not is_real or not depth else self._new(atom, depth - 1)
        return self.found[atom]

    def _new(self, atom: Atom, depth: int) -> _Infinity | None:
        if atom not in self.graph.active:
            return self._constant(atom)
        op = self.graph.producer(atom)
        if op is None:
            return None
        if op.name in _MOVES:
            each = {i: self.find(op.inputs[i], depth) for i in range(len(op.inputs))[_MOVES[op.name]]}
            found = {i: its for i, its in each.items() if its}
            if not found:
                return None
            moved = _moved(op, atom, {i: its.test for i, its in found.items()})
            test = Test(atom, lambda value, mask: mask & jnp.isinf(value), [moved])  # and not a gather's fill value
            return _Infinity(test, max(its.odds for its in found.values()))
        if op.name == "log" and (masked := self._log_of_masked(op)) is not None:
            return masked
        if op.name in CLIPS:
            x = next(x for x in op.inputs if x in self.graph.active)
            if (its := self.find(x, depth)) is None:
                return None
            return _Infinity(Test(atom, lambda value, x, mask: mask & (value == x), [x, its.test]), its.odds)
        return self.through(op, depth) if op.name in _KEEP_INFINITY or op.name in POWERS else None

    def through(self, op: Op, depth: int = _DEPTH) -> _Infinity | None:
        """For the result of an elementwise op that an infinite operand settles."""
        settling = op.inputs[:1] if op.name in ("div", "pow") else op.inputs
        found = {atom: its for atom in settling if (its := self.find(atom, depth))}
        if not found:
            return None
        odds = max(its.odds for its in found.values())
        # In a product of two parts of one value, as in `x * x`, neither is a parameter that scales the other.
        has_data = any(x not in self.graph.active for x in found)
        if any(x in self.graph.active and (x not in found or has_data) for x in op.inputs):
            if op.name == "mul" and odds == _Odds.DATA:
                return None
            odds = _Odds.TESTED if op.name in ("mul", "div", "pow") else max(odds, _Odds.MASK)
        test = Test(op.outputs[0], either, [its.test for its in found.values()])
        if op.name in POWERS:  # whose exponent need not be positive
            test = Test(op.outputs[0], lambda value, mask: mask & jnp.isinf(value), [test])
        return _Infinity(test, odds)

    def _log_of_masked(self, op: Op) -> _Infinity | None:
        mask = self.graph.producer(op.inputs[0], "select_n", "mul")
        if mask is None:
            return None
        operands = list(enumerate(mask.inputs))[_MOVES.get(mask.name, slice(None))]
        zeros = {i: Test(x, lambda value: value == 0) for i, x in operands if x not in self.graph.active}
        if all(scalar_constant(test.atom, self.graph) for test in zeros.values()):
            return None
        parts = [_moved(mask, op.inputs[0], zeros)] if mask.name == "select_n" else list(zeros.values())
        return _Infinity(Test(op.outputs[0], either, parts), _Odds.MASK)

    def _constant(self, atom: Atom) -> _Infinity | None:
        origin = behind(atom, self.graph, *UNCHANGED, "convert_element_type")
        is_real = jnp.issubdtype(origin.aval.dtype, jnp.floating)
        if not is_real or self.graph.producer(origin, "stop_gradient", *_BOUNDED):
            return None
        steps = list(itertools.islice(self.graph.between((), [origin]), _DEPTH))
        odds = [_Odds.MASK if step.name == "log" else _Odds.DATA for step in steps]
        for x in dict.fromkeys([origin, *(x for step in steps for x in step.inputs)]):
            if not isinstance(x, Const) or x.is_traced or not jnp.issubdtype(x.aval.dtype, jnp.floating):
                odds.append(_Odds.DATA)
            elif x.aval.shape and self.graph.context.eager:  # unread, so that the derivative serves the next batch too
                odds.append(_Odds.MASK)
            elif np.any(abs(np.asarray(x.value)).astype(float) > float(jnp.finfo(atom.aval.dtype).max)):
                odds.append(_Odds.TESTED)
        return _Infinity(Test(atom, jnp.isinf), max(odds)) if odds else None


def _moved(op: Op, atom: Atom, tests: Mapping[int, Test]) -> Test:
    """The test of a result of one of the ``_MOVES``, from those of the operands in these positions."""
    places = range(len(op.inputs))[_MOVES[op.name]]
    parts = [tests.get(i, Test(x, lambda value: False)) if i in places else x for i, x in enumerate(op.inputs)]
    return replayed(op, atom, parts)


def _holds(op: Op, names: frozenset[str]) -> bool:
    """Whether ``op``, or an op inside it, has one of these names."""
    for body in inner_programs(op):
        if names not in body.memo:
            body.memo[names] = any(_holds(inner, names) for inner in body.ops)
        if body.memo[names]:
            return True
    return op.name in names


def _leads_to(atom: Atom, names: frozenset[str], graph: Graph, between: Collection[str] = _BETWEEN) -> bool:
    users = list(graph.users(atom))
    for count, op in enumerate(users):
        if count == _MOST_USERS:
            break
        if op.name in between:
            users += [user for var in op.outputs for user in graph.users(var) if user not in users]
        elif _holds(op, names):
            return True
    return False


def _held_constant(op: Op, test: Test) -> Rewrite:
    def function(*values: Any) -> Any:
        y = op.run(*values[: len(op.inputs)])[0]
        is_fixed = test.mask([y, *values[len(op.inputs) :]]) & ~jnp.isnan(y)
        return jnp.where(is_fixed, lax.stop_gradient(y), y)

    return Rewrite([*op.inputs, *test.atoms()[1:]], function)


def _scaled_logits(op: Op, graph: Graph) -> Rewrite | None:
    """Logits from out of sight may be masked too. Whatever made one infinite, it has no slope by their scale."""
    place = int(op.name == "mul" and op.inputs[0].aval.shape != op.outputs[0].aval.shape)
    logits, scale = op.inputs[place], op.inputs[1 - place]
    if scale not in graph.active or scale.aval.shape == logits.aval.shape:
        return None
    origin = graph.producer(behind(logits, graph, *UNCHANGED, "convert_element_type", "sub"))
    if origin is not None and origin.name != "log" and not origin.has_jaxprs:
        return None
    if not _leads_to(op.outputs[0], _SOFTMAX, graph, {*UNCHANGED, "convert_element_type", "select_n"}):
        return None

    def function(*xs: Any) -> Any:
        still = [x if index == place else lax.stop_gradient(x) for index, x in enumerate(xs)]
        return jnp.where(jnp.isinf(xs[place]), op.bind(*still), op.bind(*xs))

    return Rewrite(op.inputs, function)


def _match(given: Mapping[Atom, _Infinity | None], op: Op, graph: Graph) -> Rewrite | None:
    if op.name in CALLS:
        return _inside_call(op, _Search(graph, given))
    if {"stop_gradient", "select_n"} <= {user.name for user in graph.users(op.outputs[0])}:
        return None  # done already, in a derivative that is being differentiated again
    if op.name in POWERS or op.name in ("mul", "div"):
        if not _leads_to(op.outputs[0], _FLAT, graph):
            return None
        if op.name == "div" and op.inputs[1] not in graph.active:
            return None
        if op.name == "mul" and any(scalar_constant(x, graph) not in (None, np.inf, -np.inf) for x in op.inputs):
            return None
    elif op.name not in _BELL_SLOPES and jax_function(op) != "scipy/special.py:log_ndtr":
        return None
    if not jnp.issubdtype(op.outputs[0].aval.dtype, jnp.floating):
        return None
    if op.name == "custom_jvp_call" and [x.aval.shape for x in op.inputs] != [op.outputs[0].aval.shape]:
        return None
    found = _Search(graph, given).through(op)
    if found is not None and found.odds == _Odds.TESTED:
        return _held_constant(op, found.test)
    return _scaled_logits(op, graph) if op.name in ("mul", "div") else None


def _inside_call(op: Op, search: _Search) -> Rewrite | None:
    """A call that was not inlined, such as ``truncnorm.logpdf`` outside ``jit``, is told which operands are fixed."""
    body, graph = program_of(callee(op.name, op.params)), search.graph
    if len(body.ops) > _LONGEST_CALL or body.has_effects or not _holds(op, frozenset(_BELL_SLOPES)):
        return None
    if op.name == "jit" and _compat.has_placement(op.params):
        return None
    active = {var: atom for var, atom in zip(body.inputs, op.inputs) if atom in graph.active}
    tests = {var: its.test for var, atom in active.items() if (its := search.find(atom)) and its.odds == _Odds.TESTED}
    if not tests:
        return None
    flags = {var: mask_variable(var) for var in tests}
    given: Any = {var: _Infinity(Test(var, either, [flag]), _Odds.TESTED) for var, flag in flags.items()}
    told = Program([*body.inputs, *flags.values()], body.ops, body.outputs)
    inner = Graph(told, dependents(body.ops, active), graph.context)
    match = lambda op, _: None if inner.active.isdisjoint(op.outputs) else _match(given, op, inner)
    corrected, _ = rewrite(inner, [Pattern("flat_at_infinity", told.names, match)])
    atoms = list(dict.fromkeys(atom for test in tests.values() for atom in test.atoms()))

    def function(*values: Any) -> Any:
        known = dict(zip(atoms, values[len(op.inputs) :]))
        masks = [test.mask([known[atom] for atom in test.atoms()]) for test in tests.values()]
        return corrected.run(*values[: len(op.inputs)], *masks)

    return None if corrected is told else Rewrite([*op.inputs, *atoms], function)


@pattern(*_BELL_SLOPES, "custom_jvp_call", *CALLS)
def flat_at_infinity(op: Op, graph: Graph) -> Rewrite | None:
    return _match({}, op, graph)


@pattern("mul", "div", *POWERS)
def scaled_infinity(op: Op, graph: Graph) -> Rewrite | None:
    return _match({}, op, graph)
