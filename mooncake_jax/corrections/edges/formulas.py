"""The elementwise formula behind a value: read from a program without its broadcasts, and written back."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _compat
from ...ad.registry import has_user_rule
from ...ir.axes import before_view, labelled
from ...ir.graph import Graph
from ...ir.program import Atom, Const, Op
from ...ir.read import program_of
from ...ir.rewriter import Rewrite
from ...ir.structure import axes_in_result, placed
from ...ir.types import vary_like
from ..norms import scaled_hypot
from .operations import function_of
from .survey import UNCHANGED, is_repeat, name_in_formula, survey_of

_MOST_OPS = 64

# Where each axis of an atom lies among the result's, counted from the end; `None` for one of size 1.
# The axes that a sum removes come before all of the result's.
Places = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a formula. Values that are computed alike are one node."""

    name: str  # one of `EXPANDABLE`, "number", "leaf", or "reduce_sum" of the product of its arguments
    args: tuple[Node, ...]
    atom: Atom
    places: Places
    is_active: bool
    op: Op | None = None
    detail: Any = None  # a number's value, an `integer_pow`'s exponent, or the sizes of a sum's axes


class Formula:
    """The elementwise ops nearest to ``op``, and at most one sum on each path from it."""

    def __init__(self, op: Op, graph: Graph, enters_sums: bool = True) -> None:
        self.op, self._graph = op, graph
        self.nodes: list[Node] = []  # operands first
        self._names = self._nearest_ops(enters_sums)
        self._read: dict[Any, Node] = {}
        self._alike: dict[Any, list[Node]] = collections.defaultdict(list)
        (result,) = op.outputs
        self.result = self._node(result, labelled(result, range(-result.aval.ndim, 0)), None)

    @property
    def tolerance(self) -> float:
        """How far terms may fail to cancel because their constants were rounded."""
        return 2 * float(jnp.finfo(self.dtype).eps)

    @property
    def dtype(self) -> Any:
        """The one in which coefficients are computed."""
        return np.dtype(np.float64 if self.result.atom.aval.dtype == np.float64 else np.float32)

    @property
    def structure(self) -> tuple[Any, ...]:
        """Equal for formulas whose series are equal."""
        index = {node: i for i, node in enumerate(self.nodes)}
        return self.dtype, *((n.name, n.is_active, n.detail, *map(index.get, n.args)) for n in self.nodes)

    def following(self, starts: Collection[Node]) -> set[Node]:
        """These nodes, and all that are computed from them."""
        found = set(starts)
        for node in self.nodes:
            if not found.isdisjoint(node.args):
                found.add(node)
        return found

    def _nearest_ops(self, enters_sums: bool) -> dict[Op, str]:
        names: dict[Op, str] = {}
        queue = collections.deque([self.op])
        while queue and len(names) < _MOST_OPS:
            op = queue.popleft()
            name = name_in_formula(op)
            if name == "reduce_sum" and not enters_sums:
                continue
            if op in names or name is None or has_user_rule(op, self._graph.context.config):
                continue
            # A `hypot` has a rule, if it is left whole.
            if name != "select_n" or scaled_hypot.match(op, self._graph) is None:
                names[op] = name
                queue.extend(filter(None, map(self._graph.producer, op.inputs)))
        return names

    def _node(self, atom: Atom, places: Places, summed: Any) -> Node:
        key = (atom, places, summed)
        if key not in self._read:
            self._read[key] = self._new_node(atom, places, summed)
        return self._read[key]

    def _new_node(self, atom: Atom, places: Places, summed: Any) -> Node:
        """``summed`` holds the sizes of the sum that ``atom`` is inside, whose terms are apart from all outside it."""
        op, is_active = self._graph.producer(atom), atom in self._graph.active
        name = None if op is None else self._names.get(op)
        node = Node("leaf", (), atom, places, is_active)
        if op is None or name is None:
            if (number := _finite_number(atom)) is not None:
                node.name, node.detail = "number", number
        elif name in UNCHANGED:
            if (moved := before_view(op, places)) is not None:
                return self._node(op.inputs[0], moved, summed)
        elif name == "reduce_sum":
            if summed is None and is_active and jnp.issubdtype(atom.aval.dtype, jnp.floating):
                sizes, spread = _summed_places(op, places, self.op.outputs[0].aval.ndim)
                factors = tuple(self._node(factor, its, sizes) for factor, its in zip(op.inputs, spread))
                node = Node(name, factors, atom, places, is_active, op, sizes)
        elif (each := _operand_places(op, places)) is not None:
            operands = tuple(self._node(operand, its, summed) for operand, its in zip(op.inputs, each))
            node = Node(name, operands, atom, places, is_active, op, op.params.get("y"))
        return self._shared(node, summed)

    def _shared(self, node: Node, summed: Any) -> Node:
        is_leaf = node.name == "leaf"
        origin = (survey_of(self._graph).number(node.atom), node.places, summed) if is_leaf else node.args
        alike = self._alike[node.name, node.detail, node.atom.aval.dtype, origin]
        for other in alike:
            if not is_leaf or is_repeat(node.atom, other.atom, self._graph):
                return other
        alike.append(node)
        self.nodes.append(node)
        return node

    def rewrite(self, function: Callable[..., Any], extra: Sequence[Atom] = ()) -> Rewrite:
        """``function(value_of, *extra)``, where ``value_of(node)`` is an array that broadcasts against the result."""
        atoms = [node.atom for node in self.nodes if node is not self.result]
        aval = self.op.outputs[0].aval

        def rewritten(*arrays: Any) -> Any:
            given = dict(zip(atoms, arrays))

            def value_of(node: Node) -> Any:
                if node is self.result:
                    return self.apply(node, [value_of(arg) for arg in node.args])
                return arrange(given[node.atom], node.places)

            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                y = jnp.broadcast_to(function(value_of, *arrays[len(atoms) :]), aval.shape)
            if aval.sharding.mesh.explicit_axes:
                y = jax.sharding.reshard(y, aval.sharding)
            return vary_like(_compat.convert(y, aval.dtype, aval.weak_type), aval)

        return Rewrite([*atoms, *extra], rewritten)

    def apply(self, node: Node, args: Sequence[Any]) -> Any:
        """The op of ``node``, on other operands."""
        assert node.op is not None
        if node.name == "reduce_sum":
            terms = math.prod(args[1:], start=args[0])
            shape = jnp.broadcast_shapes(terms.shape, (*node.detail, *[1] * self.op.outputs[0].aval.ndim))
            return jnp.broadcast_to(terms, shape).sum(tuple(range(len(node.detail))))
        if node.name == "select_n":
            return jnp.where(args[0], args[2], args[1])
        if node.name == "convert_element_type":
            return _compat.convert(args[0], node.atom.aval.dtype, node.atom.aval.weak_type)
        if node.op.name == "custom_jvp_call" or node.name == "clamp" or len({x.ndim for x in args} - {0}) > 1:
            args = jnp.broadcast_arrays(*args)
        return function_of(node.name, node.op)(*_compat.match_varying_axes(*args))


def arrange(x: Any, places: Places) -> Any:
    """``x`` with its axes in these places."""
    rank = -min((place for place in places if place is not None), default=0)
    return placed(jnp.asarray(x), [None if place is None else rank + place for place in places], rank)


def _finite_number(atom: Atom) -> float | None:
    if not isinstance(atom, Const) or atom.is_traced or atom.aval.shape:
        return None
    value = np.asarray(atom.value).item()
    return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def _summed_places(op: Op, places: Places, rank: int) -> tuple[tuple[int, ...], list[Places]]:
    """The sizes of the axes that a sum or an inner product removes, and the places of its operands' axes."""
    if op.name == "dot_general":
        summed, kept = op.params["dimension_numbers"]
    else:
        summed = [sorted(op.params["axes"])]
        kept = [[axis for axis in range(op.inputs[0].aval.ndim) if axis not in summed[0]]]
    each = []
    for x, removed, others in zip(op.inputs, summed, kept):
        by_axis = dict(zip([*removed, *others], [*range(-len(removed) - rank, -rank), *places]))
        each.append(labelled(x, [by_axis[axis] for axis in range(x.aval.ndim)]))
    return tuple(op.inputs[0].aval.shape[axis] for axis in summed[0]), each


def _operand_places(op: Op, places: Places) -> list[Places] | None:
    if op.name != "custom_jvp_call":
        return [labelled(atom, places) for atom in op.inputs]
    body = program_of(op.params["call_jaxpr"])
    each = [axes for var in body.inputs if (axes := axes_in_result(body, var)) is not None]
    if len(each) < len(op.inputs):
        return None
    return [labelled(atom, [places[axis] for axis in axes]) for axes, atom in zip(each, op.inputs)]
