"""Feed-forward blocks: products that widen, an activation, and a product that narrows again.

The wide values are most of such a block's memory. Rows are independent, so on a CPU the block runs on a few rows
at a time, and the pullback computes their wide values again. That pays while the widening products are cheap.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from ...ad.cotangents import Cotangent, Masked, dense, dense_form, keep_live, masked, unmask
from ...ad.registry import OWNER_PARAM, built_in
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.stage import stage
from ...ir.structure import jax_function
from ...ir.traits import is_cheap_elementwise
from ...ir.types import nbytes

_MOST_NODES = 64

# Fused ops that take any shape. A body has just one, so these are called afresh on a chunk.
_ANY_SHAPE = ("relu", "logaddexp", "select_along")


@dataclasses.dataclass(frozen=True)
class _Node:
    """One wide value: ``function`` of earlier ones, or else of ``x`` and an operand, or an operand broadcast."""

    kind: str  # "apply", "product" or "operand"
    sources: tuple[int, ...]
    function: Any = None
    params: tuple[tuple[str, Any], ...] = ()


def _rows_through(x: Any, narrowing: Any, operands: Sequence[Any], nodes: Sequence[_Node]) -> Any:
    shape = (x.shape[0], narrowing.shape[0])
    wide: list[Any] = []
    for node in nodes:
        if node.kind == "apply":
            wide.append(node.function(*(wide[index] for index in node.sources), **dict(node.params)))
        elif node.kind == "product":
            wide.append(x @ operands[node.sources[0]])
        else:
            wide.append(jnp.broadcast_to(operands[node.sources[0]], shape))
    return wide[-1] @ narrowing


@fused("feed_forward")
def _feed_forward(x: Any, narrowing: Any, *operands: Any, nodes: tuple[_Node, ...]) -> Any:
    return _rows_through(x, narrowing, operands, nodes)


def _as_layer(op: Op | None) -> tuple[Atom, Atom, bool] | None:
    """``(x, weights, transposed)`` if ``op`` is a plain ``x @ weights`` or ``x @ weights.T``."""
    if op is None or op.name != "dot_general" or op.params["precision"] is not None:
        return None
    (x, weights), ((left, right), (batch, _)) = op.inputs, op.params["dimension_numbers"]
    same_type = x.aval.dtype == weights.aval.dtype == op.outputs[0].aval.dtype and x.aval.dtype in (np.float32, float)
    if batch or weights.aval.ndim != 2 or tuple(left) != (x.aval.ndim - 1,) or not same_type:
        return None
    return x, weights, right[0] == 1


def _activation(op: Op) -> Callable[..., Any] | None:
    """The ``mj.primitive`` that ``op`` calls, if it is an elementwise function of arrays, as ``mj.nn``'s are."""
    target = op.params.get(OWNER_PARAM)
    if target is None or not target.elementwise:
        return None
    call, flat = op.params["call"], [jax.tree.structure((0,) * len(op.inputs)), jax.tree.structure(0)]
    return target if [call.in_tree, call.out_tree] == flat and not call.statics else None


class _Block:
    """The wide values behind one, walked back to the products that begin them."""

    def __init__(self, graph: Graph, shape: tuple[int, ...]) -> None:
        self.graph, self.shape = graph, shape
        self.x: Atom | None = None
        self.nodes: list[_Node] = []
        self.operands: list[tuple[Atom, Callable[[Any], Any]]] = []
        self.ops: set[Op] = set()
        self._indices: dict[Atom, int | None] = {}

    def index(self, atom: Atom) -> int | None:
        if atom not in self._indices:
            node = self._node(atom) if len(self.ops) < _MOST_NODES else None
            self._indices[atom] = None if node is None else len(self.nodes)
            self.nodes += [] if node is None else [node]
        return self._indices[atom]

    def _operand(self, kind: str, atom: Atom, prepare: Callable[[Any], Any]) -> _Node:
        self.operands.append((atom, prepare))
        return _Node(kind, (len(self.operands) - 1,))

    def _node(self, atom: Atom) -> _Node | None:
        shape, op = atom.aval.shape, self.graph.producer(atom)
        if math.prod(shape[:-1]) == 1:  # a bias or a scalar
            return self._operand("operand", atom, jnp.ravel)
        if op is None or shape != self.shape:
            return None
        if op.name == "broadcast_in_dim":
            sizes = zip(op.inputs[0].aval.shape, op.params["broadcast_dimensions"])
            is_row = all(size == 1 or axis == len(shape) - 1 for size, axis in sizes)
            return self._operand("operand", op.inputs[0], jnp.ravel) if is_row else None
        self.ops.add(op)
        if (layer := _as_layer(op)) is not None and self.x in (None, layer[0]):
            self.x = layer[0]
            return self._operand("product", layer[1], jnp.transpose if layer[2] else jnp.asarray)
        # Under vmap a call's body transposes its operands, or spreads one of lower rank along any axis.
        if not is_cheap_elementwise(op) or any(operand.aval.ndim not in (0, len(shape)) for operand in op.inputs):
            return None
        function, params = _activation(op), {}
        if op.name in _ANY_SHAPE:
            function, params = op.eqn.params["function"], {**op.params}
        elif op.body is None and not op.has_jaxprs and op.name != "name":
            function, params = op.eqn.primitive.bind, {**op.params}
        elif jax_function(op) == "nn/functions.py:relu6":
            function = jax.nn.relu6
        sources: Any = tuple(map(self.index, op.inputs)) if function else (None,)
        return None if None in sources else _Node("apply", sources, function, tuple(params.items()))


@pattern("dot_general", cpu=True)
def feed_forward_block(op: Op, graph: Graph) -> Rewrite | None:
    # Native code applies the activation as the product's epilogue, which is cheaper than a product done twice.
    if graph.context.native or (layer := _as_layer(op)) is None:
        return None
    wide, narrowing, transposed = layer
    if nbytes(wide.aval) < tuning.FEED_FORWARD_LEAST_BYTES or not wide.aval.sharding.mesh.empty:
        return None
    block = _Block(graph, wide.aval.shape)
    if block.index(wide) is None or block.x is None:
        return None
    width, products = block.x.aval.shape[-1], sum(node.kind == "product" for node in block.nodes)
    inner = [var for member in block.ops for var in member.outputs]
    is_private = all(not graph.is_output(var) and {*graph.users(var)} <= {op, *block.ops} for var in inner)
    if not width or not op.outputs[0].aval.size:
        return None
    if not is_private or width * products > tuning.FEED_FORWARD_MOST_TERMS or 2 * width > wide.aval.shape[-1]:
        return None

    def rewritten(x: Any, weights: Any, *operands: Any) -> Any:
        prepared = [prepare(operand) for operand, (_, prepare) in zip(operands, block.operands)]
        y = _feed_forward(x.reshape(-1, width), weights.T if transposed else weights, *prepared, nodes=(*block.nodes,))
        return y.reshape(op.outputs[0].aval.shape)

    return Rewrite([block.x, narrowing, *(atom for atom, _ in block.operands)], rewritten)


def _chunk_count(rows: int, wide_bytes: int) -> int | None:
    """A divisor of ``rows`` that gives chunks of about the right size."""
    ideal = wide_bytes / tuning.FEED_FORWARD_CHUNK_BYTES
    counts = [count for count in range(math.ceil(ideal / 1.5), math.ceil(ideal * 4)) if rows % count == 0]
    return min(counts, key=lambda count: abs(math.log(count / ideal)), default=None)


@built_in("reverse", "feed_forward", fast=True, masks=True)
def feed_forward_in_chunks(site: Site) -> Callable[..., Any] | None:
    (x_aval, *others), nodes, (form,) = site.avals, site.params["nodes"], site.cotangents or ()
    rows = x_aval.shape[0]
    count = _chunk_count(rows, rows * others[0].shape[0] * x_aval.dtype.itemsize)
    if count is None:
        return site.note(f"{rows} rows do not divide into chunks of a useful size")
    site.note(f"{count} chunks of {rows // count} rows")
    has_dead_rows = isinstance(form, Masked) and form.live.shape == (rows, 1)

    def block(x: Any, narrowing: Any, *operands: Any) -> Any:
        return _rows_through(x, narrowing, operands, nodes)

    # A chunk is every `count`-th row, so a batch that turns out to be sharded stays where it is.
    def chunk(array: Any, index: Any) -> Any:
        return lax.dynamic_index_in_dim(array.reshape(-1, count, array.shape[1]), index, 1, keepdims=False)

    def put(chunks: Any, part: Any, index: Any) -> Any:
        return lax.dynamic_update_index_in_dim(chunks, part, index, 1)

    def empty(aval: Any) -> Any:
        return jnp.zeros((rows // count, count, aval.shape[1]), aval.dtype)

    program, _ = stage(block, x_aval.update(shape=(rows // count, x_aval.shape[1])), *others)
    seed_form = dense_form(program.out_avals[0])
    if has_dead_rows:
        seed_form = Masked(seed_form, form.live.update(shape=(rows // count, 1)))
    adjoint = site.adjoint(program, site.active, [seed_form])

    def rule(x: Any, *weights: Any) -> Any:
        def forward(index: Any, y: Any) -> Any:
            return put(y, adjoint.run_forward(chunk(x, index), *weights)[0][0], index)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = unmask(cotangent)
            live = live if has_dead_rows else None

            def reverse(index: Any, totals: Any) -> Any:
                seed = masked(chunk(dy, index), None if live is None else chunk(live, index))
                dx, *parts = adjoint.run_reverse(adjoint.run_forward(chunk(x, index), *weights)[1], seed)
                sums = [None if t is None else t + dense(part, aval) for t, part, aval in zip(totals[1], parts, others)]
                return put(totals[0], dense(dx, program.in_avals[0]), index), sums

            sums = [jnp.zeros_like(weight) if active else None for weight, active in zip(weights, site.active[1:])]
            dx, sums = lax.fori_loop(0, count, reverse, (empty(x_aval), sums))
            return [masked(keep_live(dx.reshape(x.shape), live), live), *sums]

        return lax.fori_loop(0, count, forward, empty(site.out_avals[0])).reshape(rows, -1), pullback

    return rule
