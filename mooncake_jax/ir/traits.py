"""What kind an op is: arithmetic on each element, a move of elements, or a holder of programs."""

from .. import _compat
from .program import Op, Program
from .read import CALLS, callee, program_of

_ELEMENTWISE = frozenset(
    [
        "abs",
        "add",
        "add_any",
        "and",
        "clamp",
        "convert_element_type",
        "copy",
        "div",
        "eq",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "ge",
        "gt",
        "integer_pow",
        "is_finite",
        "le",
        "log",
        "log1p",
        "logistic",
        "lt",
        "max",
        "min",
        "mooncake_quick",
        "mul",
        "name",
        "ne",
        "neg",
        "not",
        "one_minus_square",
        "or",
        "reduce_precision",
        "rsqrt",
        "select_n",
        "sign",
        "sqrt",
        "square",
        "stop_gradient",
        "sub",
        "tanh",
        "xor",
    ]
)
_REARRANGEMENTS = frozenset({"broadcast_in_dim", "iota", "pad", "reshape", "slice", "split", "squeeze", "transpose"})
PRODUCTS = ("dot_general", "conv_general_dilated", "mooncake_convolution")
READS = frozenset({"slice", "dynamic_slice", "gather"})
_JOINS = {"concatenate", "stack", "unstack", "rev", "real", "imag", "complex", "conj"}
_IDENTITIES = {"convert_element_type", "copy", "pvary", "stop_gradient", "reduce_precision", "mooncake_in_order"}


def is_elementwise(op: Op) -> bool:
    """Whether ``op`` is cheap arithmetic on each element, or a call that only broadcasts and does such arithmetic."""
    if op.body is not None:
        body = op.body
    elif op.name == "custom_jvp_call":
        body = program_of(op.params["call_jaxpr"])
    elif op.name == "mooncake_call":  # an mj.primitive
        body = program_of(op.params["jaxpr"])
    elif op.name in CALLS:
        body = program_of(callee(op.name, op.params))
    else:
        return op.name in _ELEMENTWISE
    return all(inner.name == "broadcast_in_dim" or is_elementwise(inner) for inner in body.ops)


def is_rearrangement(op: Op) -> bool:
    return op.name in _REARRANGEMENTS


def only_moves(op: Op) -> bool:
    """Whether ``op`` only moves or converts elements."""
    return is_rearrangement(op) or op.name in READS or op.name in _JOINS or op.name in _IDENTITIES


def inner_programs(op: Op) -> list[Program]:
    """The programs in an op's parameters."""
    groups = (value if isinstance(value, tuple) else (value,) for value in op.params.values())
    return [program_of(value) for group in groups for value in group if _compat.is_jaxpr(value)]
