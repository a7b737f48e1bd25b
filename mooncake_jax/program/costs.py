"""Which ops cost about one pass over their elements, for deciding what to compute again rather than save."""

from .ir import Op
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
