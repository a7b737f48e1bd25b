"""From a program of basic ops to nodes. The other files of this folder say what each op becomes."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ....ir.program import Atom, Const, Op, Program
from ..code.instructions import F32, U16, U64, Value
from ..scalars import arithmetic
from .nodes import Constant, Elementwise, Formula, Node

Translation = Callable[..., Any]  # (op, *operands) -> a node, or one for each result
BFLOAT16 = np.dtype(jax.dtypes.bfloat16)
TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    return lambda translation: TRANSLATIONS.update(dict.fromkeys(names, translation)) or translation


def element_type(dtype: Any) -> np.dtype | None:
    """How an element is held, if it can be. The two words of a Threefry key lie in memory as one 64-bit number does.

    A bfloat16 is held as its bits, so it can be moved and converted. ``passes/native`` does its arithmetic in float32.
    """
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return U64 if dtype.name == "key<fry>" else None
    if dtype == BFLOAT16:
        return U16
    return dtype if dtype.kind in "biu" or dtype in (np.float32, np.float64) else None


def type_of(atom: Atom) -> tuple[tuple[int, ...], np.dtype]:
    dtype = element_type(atom.aval.dtype)
    assert dtype is not None
    return atom.aval.shape, dtype


def translate(program: Program, inputs: Sequence[Node]) -> list[Node]:
    nodes: dict[Atom, Node] = dict(zip(program.inputs, inputs, strict=True))
    nodes.update((const, Constant(_held(const), *type_of(const))) for const in program.consts())
    uses = collections.Counter([*(atom for op in program.ops for atom in op.inputs), *program.outputs])
    # A product that only one sum reads becomes part of it, so that whatever computes either again rounds alike.
    products = {op.outputs[0]: op for op in program.ops if op.name == "mul" and uses[op.outputs[0]] == 1}
    for op in program.ops:
        found = _contracted(op, products, nodes) or TRANSLATIONS[op.name](op, *map(nodes.__getitem__, op.inputs))
        nodes.update(zip(op.outputs, [found] if isinstance(found, Node) else found, strict=True))
        for var in op.outputs:
            is_new = all(nodes[var] is not nodes[atom] for atom in op.inputs)
            nodes[var].is_read_once = uses[var] == 1 and (is_new or nodes[var].is_read_once)
    return [nodes[atom] for atom in program.outputs]


def _held(const: Const) -> Any:
    return np.asarray(const.value, BFLOAT16).view(U16) if const.aval.dtype == BFLOAT16 else const.value


def _contracted(op: Op, products: dict[Any, Op], nodes: dict[Atom, Node]) -> Node | None:
    if op.name not in ("add", "add_any", "sub") or op.outputs[0].aval.dtype.kind != "f":
        return None
    for side in (1, 0):
        product, other = products.get(op.inputs[side]), nodes[op.inputs[1 - side]]
        if product is not None and all(type_of(atom)[1] == other.dtype for atom in product.inputs):
            factors = [nodes[atom] for atom in product.inputs]
            if nodes[op.inputs[side]].core.size >= other.core.size:
                function = functools.partial(_multiply_add, side if op.name == "sub" else None)
                return elementwise(function, [*factors, other], *type_of(op.outputs[0]))
    return None


def _multiply_add(subtracted: int | None, a: Value, b: Value, c: Value) -> Value:
    """``subtracted`` is 1 for ``c - a * b``, and 0 for ``a * b - c``."""
    return a.block.code.fma(-a if subtracted == 1 else a, b, -c if subtracted == 0 else c)


def broadcast(core: Node, shape: Sequence[int]) -> Node:
    """``core`` has the same rank."""
    if core.shape == tuple(shape):
        return core
    node = Formula(shape, core.dtype, [core], lambda read, place: read(core, place), 0, is_view=True)
    node.core, node.moved = core, lambda _, place: place
    return node


def scalar(number: Any, dtype: np.dtype) -> Node:
    return Constant(np.asarray(number, dtype), (), dtype)


def filled(value: Node, shape: Sequence[int]) -> Node:
    """Every element is the scalar ``value``."""
    core = Formula((1,) * len(shape), value.dtype, [value], lambda read, _: read(value, ()), 0, is_view=True)
    return broadcast(core if shape else value, shape)


def elementwise(
    function: Callable[..., Value], operands: Sequence[Node], shape: Sequence[int], dtype: np.dtype, cost: int = 1
) -> Node:
    """It is computed before any broadcast that all its operands share. A scalar operand may lack the axes."""
    if 0 in shape:
        return filled(scalar(0, dtype), shape)
    cores = [operand.core for operand in operands]
    compact = [max((core.shape[axis] for core in cores if core.shape), default=1) for axis in range(len(shape))]
    node, arrays = Elementwise(compact, dtype, cores, function, cost), [core for core in cores if core.size > 1]
    if len(arrays) == 1 and (turned := arrays[0].turned) is not None and arrays[0].is_read_once:

        def of_turned() -> Node | None:
            """A product that is cast or scaled can still be computed the other way round."""
            other = turned()
            return other and elementwise(function, [other if x.size > 1 else x for x in cores], compact, dtype, cost)

        node.turned = of_turned
    return broadcast(node, shape)


@translates(*arithmetic.FUNCTIONS)
def _function(op: Op, *operands: Node) -> Node:
    function, (shape, dtype) = arithmetic.FUNCTIONS[op.name], type_of(op.outputs[0])
    compute = function.compute
    if op.name == "convert_element_type" and BFLOAT16 in (op.inputs[0].aval.dtype, op.outputs[0].aval.dtype):
        return _converted(operands[0], op.inputs[0].aval.dtype, op.outputs[0].aval.dtype)
    if function.params:
        compute = functools.partial(compute, **{name: op.params[name] for name in function.params})
    elif op.name == "mul" and operands[0].dtype != dtype:  # it was given an `out_dtype`
        compute = lambda *factors: arithmetic.multiply(*(arithmetic.convert(x, dtype) for x in factors))
    is_small_power = op.name == "pow" and operands[1].size == 1 and getattr(op.inputs[1], "value", None) in range(-2, 5)
    cost = 4 if is_small_power else function.cost
    return elementwise(compute, operands, shape, dtype, cost)


def _converted(x: Node, old: np.dtype, new: np.dtype) -> Node:
    if old == new:
        return x
    if new == BFLOAT16:
        return elementwise(lambda value: arithmetic.narrowed(arithmetic.convert(value, F32)), [x], x.shape, U16, 6)
    found = elementwise(lambda bits: arithmetic.convert(arithmetic.widened(bits), new), [x], x.shape, new, 2)
    found.core.is_view = True  # never worth storing at twice the size
    found.core.is_widened = new == F32
    return found


@translates("threefry2x32")
def _threefry(op: Op, *operands: Node) -> list[Node]:
    shape, dtype = type_of(op.outputs[0])
    words = elementwise(arithmetic.threefry, operands, shape, U64, 100)
    return [elementwise(functools.partial(arithmetic.half_of, number=half), [words], shape, dtype) for half in (0, 1)]


_UNCHANGED = "copy stop_gradient name random_clone pvary mooncake_cpu_hint"
_UNCHANGED += " optimization_barrier mooncake_in_order reduce_precision"  # the last only as a barrier
translates(*_UNCHANGED.split())(lambda op, *operands: operands)
