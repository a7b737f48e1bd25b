"""Reading an element straight from the array it is in: ``a[i][j]``, ``a.T[i, j]``, ``a.ravel()[i]``, ``(2 * a)[i]``.

XLA never builds the array in between, but its cotangent would be built whole, at every step of a loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ad.places import Shape, Window, as_signed
from ...ad.registry import has_user_rule
from ...config import Config
from ...ir.exactness import Fusion
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program
from ...ir.rewriter import Rewrite, pattern, rewrite
from ...ir.traits import READS, is_cheap_elementwise
from ...ir.types import is_differentiable
from ...ir.writes import is_small_part

# From the values of the rewrite's inputs and the corner of a window, which is in bounds, to that window.
Reader = Callable[[dict[Atom, Any], Sequence[Any]], Any]

_MOST_OPS = 8


@pattern("dynamic_slice")
def narrow_read(op: Op, graph: Graph) -> Rewrite | None:
    whole, part = op.inputs[0].aval, op.outputs[0].aval
    if not is_small_part(16 * part.size, whole.size) or not whole.sharding.mesh.empty or not part.size:
        return None
    search = _Search(graph)
    read = search.window(op.inputs[0], part.shape)
    if op.inputs[0] in search.inputs:
        return None
    inputs = list(dict.fromkeys([*search.inputs, *op.inputs[1:]]))

    def from_source(*args: Any) -> Any:
        values = dict(zip(inputs, args))
        return read(values, _corner(op, values))

    return Rewrite(inputs, from_source)


def _corner(read: Op, values: dict[Atom, Any]) -> list[Any]:
    """Where a slice starts, once it has been moved inside its operand."""
    if read.name == "slice":
        return list(read.params["start_indices"])
    each = zip(read.inputs[1:], read.inputs[0].aval.shape, read.outputs[0].aval.shape)
    return [jnp.clip(as_signed(values[start]).astype(int), 0, size - taken) for start, size, taken in each]


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.passed = graph, 0
        self.inputs: list[Atom] = []

    def window(self, atom: Atom, shape: Shape) -> Reader:
        op = self.graph.producer(atom)
        if op is not None and atom.aval.shape and self.passed < _MOST_OPS and atom in self.graph.active:
            self.passed += 1
            if (reader := self._through(op, shape)) is not None:
                return reader
        self.inputs.append(atom)
        if not atom.aval.shape:
            return lambda values, _: values[atom]
        return lambda values, starts: Window([jnp.asarray(s, int) for s in starts], shape).read(values[atom])

    def _through(self, op: Op, shape: Shape) -> Reader | None:
        result = op.outputs[0].aval
        if op.name == "dynamic_slice" or (op.name == "slice" and set(op.params["strides"] or ()) <= {1}):
            inner = self.window(op.inputs[0], shape)
            self.inputs += op.inputs[1:]
            return lambda values, starts: inner(values, [a + b for a, b in zip(_corner(op, values), starts)])
        if op.name == "transpose":
            back = np.argsort(op.params["permutation"])
            inner = self.window(op.inputs[0], tuple(shape[axis] for axis in back))
            return lambda values, starts: op.bind(inner(values, [starts[axis] for axis in back]))
        if op.name == "squeeze":
            kept = [axis for axis in range(op.inputs[0].aval.ndim) if axis not in op.params["dimensions"]]

            def widened(items: Sequence[Any], filler: int) -> tuple[Any, ...]:
                return tuple(dict(zip(kept, items)).get(axis, filler) for axis in range(op.inputs[0].aval.ndim))

            inner = self.window(op.inputs[0], widened(shape, 1))
            return lambda values, starts: op.bind(inner(values, widened(starts, 0)))
        if op.name == "reshape" and math.prod(shape) == 1 and op.params["dimensions"] is None and result.size < 2**31:
            before = op.inputs[0].aval.shape
            inner = self.window(op.inputs[0], (1,) * len(before))
            return lambda values, starts: lax.reshape(inner(values, _moved(starts, result.shape, before)), shape)
        is_plain = op.body is None and not op.has_jaxprs and is_cheap_elementwise(op)
        # Computed apart, the element might round otherwise than in the whole array, which it may be compared with.
        is_compared = op.outputs[0] in Fusion.of(self.graph.program).contracted and self._is_read_whole(op.outputs[0])
        if is_plain and not is_compared and all(atom.aval.shape in ((), result.shape) for atom in op.inputs):
            readers = [self.window(atom, shape) for atom in op.inputs]
            return lambda values, starts: op.bind(*(reader(values, starts) for reader in readers))
        return None

    def _is_read_whole(self, atom: Atom) -> bool:
        users = self.graph.users(atom)
        return len(users) > 1 and any(user.name not in READS for user in users)


def _moved(position: Sequence[Any], shape: Shape, other: Shape) -> list[Any]:
    """The position of the same element in an array of another shape."""
    flat = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))
    return [flat // math.prod(other[axis + 1 :]) % size for axis, size in enumerate(other)]


def narrowed(body: Program, config: Config) -> Program:
    """``body``, reading elements straight from its arrays rather than through views of them."""
    if any(has_user_rule(op, config) for op in body.ops):
        return body
    if "narrowed" not in body.memo:
        floats = {var for op in body.ops for var in op.outputs if is_differentiable(var.aval)}
        found, _ = rewrite(Graph(body, floats), [narrow_read])
        body.memo["narrowed"] = None if found is body else found
    return body.memo["narrowed"] or body
