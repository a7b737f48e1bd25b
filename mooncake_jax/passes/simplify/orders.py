"""Derivatives of high order by one number, as in a physics-informed loss.

Each reverse pass doubles a network's products. A forward pass computes again much of what the one before it did, so
once that is shared, order ``n`` has ``n + 1`` products for each layer.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ... import _compat
from ...ad.activity import active_variables
from ...ad.context import Context
from ...ad.registry import has_user_rule
from ...ir.program import Atom, Const, Op, Program, rename
from ...ir.traits import CLIPS, ELEMENTWISE, JOINS, REARRANGEMENTS, SUMS, UNREPEATABLE

_BOUNDED = SUMS | REARRANGEMENTS | {"mul", "neg", "dot_general", "reduce_sum", "sin", "cos", "tanh", "erf"}
_BOUNDED |= {"logistic", "square", "convert_element_type", "mooncake_elementary"}
_BOUNDED |= JOINS | CLIPS | {"select_n"}
_COMMUTATIVE = ("add", "add_any", "mul")


def suits_forward_mode(program: Program, context: Context) -> bool:
    """Whether it is a network of one number, whose derivative is the same by either mode."""
    if [aval.shape for aval in program.in_avals] != [()] or "dot_general" not in program.names or program.has_effects:
        return False
    active = active_variables(program, [True], context)
    ops = [op for op in program.ops if not active.isdisjoint(op.outputs)]
    is_plain = lambda aval: aval.dtype in (np.float32, np.float64) and aval.sharding.mesh.empty

    def is_bounded(op: Op) -> bool:
        if op.name == "custom_jvp_call":  # as in softplus
            origin = _compat.defined_in_jax(_compat.open_jaxpr(op.params["call_jaxpr"]).debug_info)
            return (origin or "").endswith(":logaddexp")
        is_scaling = op.name == "div" and op.inputs[1] not in active
        return op.name in _BOUNDED or is_scaling or (op.name == "integer_pow" and op.params["y"] > 0)

    # Reverse mode would drop an infinite slope at an element whose tangent is zero, and forward mode cannot.
    is_ours = all(is_plain(var.aval) and not has_user_rule(op, context.config) for op in ops for var in op.outputs)
    return bool(ops) and is_plain(program.in_avals[0]) and is_ours and all(map(is_bounded, ops))


def with_values_shared(program: Program) -> Program:
    """No op is repeated, and none multiplies by one."""
    names: dict[Atom, Atom] = {}
    known: dict[Hashable, Any] = {}
    for const in program.consts():
        is_number = not const.is_traced and not const.aval.shape and const.aval.dtype in (np.float32, np.float64)
        value = repr(float(const.value)) if is_number else id(const.value)
        names[const] = known.setdefault((const.aval, value), const)
    is_one = lambda atom: isinstance(atom, Const) and known.get((atom.aval, "1.0")) is atom
    ops = []
    for given in program.ops:
        (op,) = rename([given], names)
        factors = [x for x in op.inputs if not is_one(x)]
        if op.name == "mul" and len(factors) == 1 and factors[0].aval == op.outputs[0].aval:
            names[op.outputs[0]] = factors[0]
        elif op.has_jaxprs or op.name in UNREPEATABLE or op.name not in (*ELEMENTWISE, *_BOUNDED):
            ops.append(op)
        else:
            inputs = sorted(op.inputs, key=id) if op.name in _COMMUTATIVE else op.inputs
            first = known.setdefault((op.name, tuple(op.params.items()), *inputs), op)
            ops += [op] if first is op else []
            names.update(zip(op.outputs, first.outputs))
    return Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs]).pruned()
