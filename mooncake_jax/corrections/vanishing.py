"""Telling, from how a value is computed, where it is zero to a higher order than the first.

A sum of squares is zero to second order where every squared value is zero, and a multiple of a constant zero is so to
every order. Testing the value itself would not do: ``x`` is zero at 0 too, and a sum of tiny squares underflows.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.graph import Graph
from ..ir.program import Atom, Op, Program, Var, dependents
from ..ir.read import CALLS, callee, program_of
from ..ir.structure import as_power, scalar_constant

# Bounds the search, so that building stays linear in the size of the program.
_DEPTH = 24
# An order is the reciprocal of an exponent, which was rounded.
_ROUNDING = 1.01

_KEEP_SIZE = {"neg", "abs", "real", "imag", "conj", "convert_element_type", "reduce_precision", "copy", "name", "div"}
_COMBINE = {"add", "add_any", "sub", "complex", "max"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Ops that move, add or choose elements, and which of their operands hold those.
CARRY = {
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "tile", "pad"], slice(None)),
    **dict.fromkeys(["slice", "split", "unstack", "concatenate", "stack", "psum", "psum_invariant"], slice(None)),
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min", "min", "cumsum", "reduce_window_sum"], slice(None)),
    **dict.fromkeys(["gather", "dynamic_slice", "pvary"], slice(1)),
    "scatter-add": slice(0, None, 2),
    "select_n": slice(1, None),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Test:
    """Computes a mask for ``atom`` from its value and the results of other tests.

    In this file, the mask is true where ``atom`` does *not* vanish to some order.
    """

    atom: Atom
    function: Callable[..., Any]
    parts: Sequence["Test | Atom"] = ()  # an atom stands for its value

    def atoms(self) -> list[Atom]:
        """Those whose values the test needs, its own first."""
        found: dict[Any, None] = {self.atom: None}
        stack: list[Test | Atom] = [self]
        while stack:
            item = stack.pop()
            if item not in found and isinstance(item, Test):
                stack += [item.atom, *item.parts]
            found[item] = None
        return [item for item in found if not isinstance(item, Test)]

    def vanishes(self, values: Sequence[Any]) -> Any:
        """Where the atom vanishes, given the values of ``atoms()``."""
        return (values[0] == 0) & ~self.mask(values)

    def mask(self, values: Sequence[Any]) -> Any:
        known: dict[Any, Any] = dict(zip(self.atoms(), values, strict=True))

        def evaluate(test: Any) -> Any:
            if test not in known:
                value = known[test.atom]
                found = test.function(value, *map(evaluate, test.parts))
                whole = jax.typeof(value).update(dtype=np.dtype(bool), weak_type=False)
                is_whole = isinstance(found, jax.Array) and jax.typeof(found) == whole
                known[test] = found if is_whole else jnp.zeros_like(value, bool) | found
            return known[test]

        return evaluate(self)


def vanishing_test(atom: Atom, order: float, graph: Graph) -> Test | None:
    """A test for where ``atom`` is zero to this order in what is being differentiated, unless it is nowhere."""
    # A plain zero passes for any order within rounding of 1, but `x**0.995` has an infinite slope there.
    return _Search(graph).test(atom, max(order, _ROUNDING**2), _DEPTH)


def mask_variable(atom: Atom) -> Var:
    """A variable for the result of a test of ``atom``."""
    return Var(atom.aval.update(dtype=np.dtype(bool), weak_type=False))


def either(value: Any, *results: Any) -> Any:
    return functools.reduce(operator.or_, results)


def _both(value: Any, *results: Any) -> Any:
    return functools.reduce(operator.and_, results)


def _nowhere(atom: Atom) -> Test:
    return Test(atom, lambda value: True)


def replayed(op: Op, atom: Atom, parts: Sequence[Test | Atom]) -> Test:
    """The op itself, applied to ones and zeros for the operands that were tested."""

    def function(value: Any, *args: Any) -> Any:
        operands = [x.astype(part.atom.aval.dtype) if isinstance(part, Test) else x for x, part in zip(args, parts)]
        return op.run(*operands)[op.outputs.index(atom)] != 0  # type: ignore[arg-type]

    return Test(atom, function, parts)


class _Search:
    def __init__(self, graph: Graph, test_input: Callable[..., Test | None] | None = None) -> None:
        self.graph, self.test_input = graph, test_input
        self.found: dict[tuple[Atom, float], Test | None] = {}

    def test(self, atom: Atom, order: float, depth: int) -> Test | None:
        if (atom, order) not in self.found:
            self.found[atom, order] = self._new_test(atom, order, depth - 1)
        return self.found[atom, order]

    def _new_test(self, atom: Atom, order: float, depth: int) -> Test | None:
        if atom not in self.graph.active and scalar_constant(atom, self.graph):
            return None
        if atom not in self.graph.active or order <= _ROUNDING:
            return Test(atom, lambda value: value != 0)
        op = self.graph.producer(atom)
        if depth <= 0:
            return None
        if op is None:
            return None if self.test_input is None else self.test_input(atom, order, depth)
        if (exponent := as_power(op, self.graph)) is not None:
            return self._power(op, exponent, order, depth)
        if op.name == "exp":
            return Test(atom, lambda value, x: x != -np.inf, op.inputs) if order == np.inf else None
        if op.name in _KEEP_SIZE:
            return self._all_of(atom, op.inputs[:1], order, depth)
        if op.name in _COMBINE:
            return self._all_of(atom, list(self._terms(op)), order, depth)
        if op.name in _PRODUCTS:
            return self._product(op, order, depth)
        if op.name in CALLS or op.name in ("remat2", "cond"):
            return self._called(op, atom, order, depth)
        return self._carried(op, atom, order, depth) if op.name in CARRY else None

    def _terms(self, op: Op) -> Iterator[Atom]:
        """The terms of a sum, which may be as long as a model has arrays."""
        stack = list(op.inputs)
        while stack:
            atom = stack.pop()
            inner = self.graph.producer(atom, "add")
            if inner is not None and len(self.graph.users(atom)) == 1:
                stack += inner.inputs
            else:
                yield atom

    def _all_of(self, atom: Atom, operands: Sequence[Atom], order: float, depth: int) -> Test | None:
        tests = []
        # Constants first, since an epsilon settles the matter.
        for operand in sorted(operands, key=lambda operand: operand in self.graph.active):
            if (test := self.test(operand, order, depth)) is None:
                return None
            tests.append(test)
        return Test(atom, either, tests)

    def _power(self, op: Op, exponent: float, order: float, depth: int) -> Test | None:
        if not exponent > 0:
            return None
        # The cube root of x**3 is x, with a slope and no kink. So an odd power must vanish with something to spare.
        is_even = exponent % 2 == 0 or self.graph.producer(op.inputs[0], "abs") is not None
        return self._all_of(op.outputs[0], op.inputs[:1], order / exponent * (1 if is_even else _ROUNDING**2), depth)

    def _product(self, op: Op, order: float, depth: int) -> Test | None:
        """A term vanishes if either factor does, or if both do to half the order."""
        atom, (left, right) = op.outputs[0], op.inputs
        ways = []
        a, b = (self.test(factor, order, depth) for factor in op.inputs)
        if a or b:
            ways.append(replayed(op, atom, [a or _nowhere(left), b or _nowhere(right)]))
        if order < np.inf and left in self.graph.active and right in self.graph.active:
            a, b = (self.test(factor, order / 2, depth) for factor in op.inputs)
            if a and b:
                sides = [replayed(op, atom, pair) for pair in ([a, _nowhere(right)], [_nowhere(left), b])]
                ways.append(Test(atom, either, sides))
        return Test(atom, _both, ways) if ways else None

    def _called(self, op: Op, atom: Atom, order: float, depth: int) -> Test | None:
        """The test from inside a call or a branch, on values that are computed again."""
        if op.name == "cond":  # as `jnp.diagonal` is, on the platform
            jaxprs, operands = op.params["branches"], op.inputs[1:]
        else:
            jaxprs, operands = [callee(op.name, op.params) if op.name in CALLS else op.params["jaxpr"]], op.inputs
        bodies, index = list(map(program_of, jaxprs)), op.outputs.index(atom)  # type: ignore[arg-type]
        if any(body.has_effects for body in bodies):
            return None
        flags: dict[Var, Test] = {}
        tests = []
        for body in bodies:
            given = {var: operand for var, operand in zip(body.inputs, operands) if operand in self.graph.active}
            inner = _Search(Graph(body, dependents(body.ops, given)), functools.partial(self._passed, given, flags))
            tests.append(inner.test(body.outputs[index], order, depth))

        def function(value: Any, *args: Any) -> Any:
            def inside(body: Program, test: Test | None) -> Any:
                if test is None:
                    return jnp.ones_like(value, bool)
                needed = Program([*body.inputs, *flags], body.ops, test.atoms()).pruned()
                return jnp.zeros_like(value, bool) | ~test.vanishes(needed.run(*args[-len(needed.inputs) :]))

            cases = [functools.partial(inside, *pair) for pair in zip(bodies, tests)]
            return lax.switch(args[0], cases) if op.name == "cond" else cases[0]()

        return Test(atom, function, [*op.inputs, *flags.values()]) if any(tests) else None

    def _passed(
        self, given: dict[Var, Atom], flags: dict[Var, Test], var: Var, order: float, depth: int
    ) -> Test | None:
        """An input of an inner program is tested here, where it was computed, and the mask goes in beside it."""
        outer = self.test(given[var], order, depth)
        if outer is None:
            return None
        flag = mask_variable(var)
        flags[flag] = outer
        return Test(var, either, [flag])

    def _carried(self, op: Op, atom: Atom, order: float, depth: int) -> Test | None:
        places = range(len(op.inputs))[CARRY[op.name]]
        tests = {place: self.test(op.inputs[place], order, depth) for place in places}
        # Constant zeros alone count only where they are chosen instead of a value, not put beside one.
        if not any(test and (op.name == "select_n" or test.atom in self.graph.active) for test in tests.values()):
            return None
        parts = [(tests[i] or _nowhere(operand)) if i in tests else operand for i, operand in enumerate(op.inputs)]
        return replayed(op, atom, parts)
