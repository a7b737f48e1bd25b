"""Reading elementwise ops as a formula in scalars, whatever broadcasting, ``vmap`` or ``jit`` has put between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _compat
from ...ir import traits
from ...ir.axes import before_view
from ...ir.graph import Graph
from ...ir.program import Atom, Const, Op, Program
from ...ir.read import CALLS, callee, program_of
from ...ir.stage import stage
from ...ir.structure import placed

Axes = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Scope:
    """A program, and for one that is called, what its inputs stand for in the caller."""

    graph: Graph
    arguments: Mapping[Any, tuple[Scope, Atom]] = dataclasses.field(default_factory=dict)
    _inner: dict[tuple[Op, Program], Scope] = dataclasses.field(default_factory=dict)

    def entered(self, op: Op, program: Program, operands: Sequence[Atom]) -> Scope:
        if (op, program) not in self._inner:
            arguments = {var: (self, atom) for var, atom in zip(program.inputs, operands, strict=True)}
            self._inner[op, program] = Scope(Graph(program), arguments)
        return self._inner[op, program]


@dataclasses.dataclass(frozen=True)
class Node:
    """A value in a formula. ``axes`` has, for each of its axes, the result's that it becomes, or ``None`` for size 1.

    ``axes`` is itself ``None`` behind an op that is not elementwise.
    """

    scope: Scope
    atom: Atom
    axes: Axes | None

    @staticmethod
    def result(atom: Atom, graph: Graph) -> Node:
        return Node(Scope(graph), atom, ()).at(atom, range(atom.aval.ndim))

    @property
    def op(self) -> Op | None:
        return self.scope.graph.producer(self.atom)

    @property
    def name(self) -> str | None:
        return op.name if (op := self.op) else None

    @property
    def is_active(self) -> bool:
        return self.atom in self.scope.graph.active

    @property
    def number(self) -> Any:
        """Its value, if that is one number and known while tracing."""
        atom = self.atom
        is_known = isinstance(atom, Const) and not atom.is_traced and not atom.aval.shape
        return np.asarray(atom.value).item() if is_known else None  # type: ignore[union-attr]

    def at(self, atom: Atom, axes: Any, scope: Scope | None = None) -> Node:
        if not atom.aval.shape:
            axes = ()
        elif axes is not None:
            axes = tuple(None if size == 1 else axis for size, axis in zip(atom.aval.shape, axes, strict=True))
        return Node(scope or self.scope, atom, axes)

    def operands(self) -> list[Node]:
        op = self.op
        if op is None:
            return []
        return [self.at(atom, self.axes if op.name in traits.ELEMENTWISE else None).source() for atom in op.inputs]

    def source(self) -> Node:
        """The same numbers, from before they were rearranged or passed to a call."""
        node = self
        while (earlier := node._rearranged_from()) is not None:
            node = earlier
        return node

    def _rearranged_from(self) -> Node | None:
        op, axes = self.op, self.axes
        if op is None:
            scope, atom = self.scope.arguments.get(self.atom, (None, None))
            return self.at(atom, axes, scope) if atom else None
        if not op.inputs:
            return None
        x = op.inputs[0]
        if op.name in traits.VIEWS:
            moved = before_view(op, range(self.atom.aval.ndim) if axes is None else axes)
            return None if moved is None else self.at(x, None if axes is None else moved)
        if op.name == "convert_element_type" and (dtype := self.atom.aval.dtype) != x.aval.dtype:
            earlier = self.at(x, axes).source()
            keeps_value = jnp.issubdtype(dtype, jnp.inexact) or not jnp.issubdtype(x.aval.dtype, jnp.inexact)
            return earlier if keeps_value and isinstance(earlier.atom, Const) else None
        return self.at(x, axes) if op.name in ("convert_element_type", "pvary") else None

    def inside(self, program: Program, operands: Sequence[Atom]) -> Node:
        """What ``program``, applied to ``operands`` by this node's op, returns for it."""
        op: Any = self.op
        output = program.outputs[op.outputs.index(self.atom)]
        return self.at(output, self.axes, self.scope.entered(op, program, operands)).source()

    def aligned(self, value: Any, rank: int) -> Any:
        """This node's ``value``, ready to broadcast against the result, which has this rank."""
        axes: Any = self.axes
        return placed(value, axes, rank if any(axis is not None for axis in axes) else 0)


def _unguarded(node: Node) -> list[Node]:
    """``node``, and what it was before each of the guards that ``vmap`` puts on the operands of a branch."""
    if node.name == "select_n" and len(operands := node.operands()) == 3 and operands[1].name == "stop_gradient":
        (stopped,), passed = operands[1].operands(), operands[2]
        if stopped == passed or _is_same_constant(stopped.atom, passed.atom):
            return [node, *_unguarded(passed)]
    return [node]


def _without_calls(node: Node) -> Node:
    while (op := (node := _unguarded(node)[-1]).op) is not None and op.name in CALLS:
        node = node.inside(program_of(callee(op.name, op.params)), op.inputs)
    return node


def _parts(node: Node) -> tuple[Any, list[Node]]:
    """What is applied, and to what. A branch reads as the selection that ``vmap`` would make of it."""
    op: Any = node.op
    if op.name == "cond":
        branches = [node.inside(program_of(branch), op.inputs[1:]) for branch in op.params["branches"]]
        return ("select_n", None), [node.at(op.inputs[0], None).source(), *branches]
    return (op.name, op.params.get("y", op.params.get("length"))), node.operands()


def search(start: Node, is_wanted: Callable[[Node], bool]) -> Node | None:
    """The first node that ``is_wanted`` among those that reach ``start`` by elementwise ops, first operands first."""
    stack, seen = [start.source()], set()
    while stack:
        node = _without_calls(stack.pop())
        if node.axes is not None and node not in seen:
            if is_wanted(node):
                return node
            seen.add(node)
            stack += _parts(node)[1][::-1] if node.op else []
    return None


def call_arguments(call: Node) -> list[Node] | None:
    """The arguments of an elementwise ``custom_jvp`` function. Under ``vmap``, only its body says how they line up."""
    op: Any = call.op
    body = program_of(op.params["call_jaxpr"])
    result = call.at(body.outputs[op.outputs.index(call.atom)], call.axes, Scope(Graph(body)))
    arguments = []
    for var, atom in list(zip(body.inputs, op.inputs))[op.params["num_consts"] :]:
        found = search(result, lambda node, var=var: node.atom is var)  # type: ignore[misc]
        if found is None and any(size != 1 for size in var.aval.shape):
            return None
        arguments.append(call.at(atom, found.axes if found else [None] * var.aval.ndim))
    return arguments


@functools.lru_cache(maxsize=32)
def _template(function: Callable[..., Any], count: int, dtype: Any, _: Any) -> Program:
    return stage(function, *[jax.core.ShapedArray((), dtype)] * count)[0]


def match(function: Callable[..., Any], count: int, root: Node) -> list[Node] | None:
    """The ``count`` arguments, if ``root`` is computed by just the ops of the elementwise ``function``."""
    dtype = root.atom.aval.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return None
    template = _template(function, count, dtype, _compat.trace_context())
    uses: dict[Atom, set[Node]] = {var: set() for var in template.inputs}
    stack, seen = [(Node.result(template.outputs[0], Graph(template)).source(), root)], set()
    while stack:
        expected, found = pair = stack.pop()
        if pair in seen:
            continue
        seen.add(pair)
        expected = _without_calls(expected)
        if expected.atom in uses:
            uses[expected.atom].add(found)
            continue
        found = _without_calls(found)
        if expected.op is None or found.op is None:
            if not _is_same_constant(expected.atom, found.atom):
                return None
            continue
        (kind, operands), (found_kind, found_operands) = _parts(expected), _parts(found)
        if kind != found_kind or len(operands) != len(found_operands):
            return None
        stack += zip(operands, found_operands)
    arguments = [_common_argument(nodes) for nodes in uses.values()]
    return arguments if all(node and node.scope is root.scope for node in arguments) else None  # type: ignore[return-value]


def _common_argument(uses: set[Node]) -> Node | None:
    """The one value that all these are. A guard that they all share is the user's, and stays."""
    numbers = {node.number for node in uses}  # each use of a literal is a constant of its own
    if len(numbers) == 1 and None not in numbers:
        return next(iter(uses))
    chains = [{earlier.atom: earlier for earlier in _unguarded(node)} for node in uses]
    atom = next((atom for atom in chains[0] if all(atom in chain for chain in chains)), None)
    lined_up = {chain[atom] for chain in chains if chain[atom].axes is not None} if atom else set()
    return lined_up.pop() if len(lined_up) == 1 else None


def _is_same_constant(first: Atom, second: Atom) -> bool:
    if not isinstance(first, Const) or not isinstance(second, Const) or first.is_traced or second.is_traced:
        return False
    a, b = (np.asarray(atom.value, float) for atom in (first, second))
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-7, atol=0, equal_nan=True)  # one may be in float32
