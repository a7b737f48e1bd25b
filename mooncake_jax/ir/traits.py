"""What kind of op each name is. Passes and corrections ask here, so a new op is classified once."""

from .program import Op
from .read import CALLS, callee, program_of


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# ---- ops that hold programs. The plain calls are `read.CALLS`.

LOOPS = _ops("scan while")
CHECKPOINTS = _ops("checkpoint remat2")

# ---- elementwise ops

SUMS = _ops("add add_any sub")
COMPARISONS = _ops("eq ne lt le gt ge")
ROUNDINGS = _ops("floor ceil round sign")
CLIPS = _ops("max min clamp")
POWERS = _ops("square integer_pow pow")
SELECTS = _ops("select_n select_along")
# On a few elements, a call to one of these costs more than storing its result.
FUNCTIONS = _ops("exp expm1 log log1p sin cos tanh logistic erf erfc")
# These change how a value is stored, and no more.
RECODINGS = _ops("convert_element_type copy name reduce_precision")
# About as fast as a pass over memory, and fused by XLA with whatever reads them.
CHEAP_ELEMENTWISE = SUMS | COMPARISONS | CLIPS | RECODINGS | FUNCTIONS - {"sin", "cos"}
CHEAP_ELEMENTWISE |= _ops("abs neg sign mul div square integer_pow sqrt rsqrt exp2 one_minus_square is_finite")
CHEAP_ELEMENTWISE |= _ops("and or not xor select_n stop_gradient mooncake_elementary")
ELEMENTWISE = CHEAP_ELEMENTWISE | FUNCTIONS | ROUNDINGS | POWERS | _ops("complex conj real imag fma fmuladd polynomial")
ELEMENTWISE |= _ops("tan asin acos atan atan2 sinh cosh asinh acosh atanh cbrt log2 erf_inv lgamma digamma igamma")

# ---- ops that move elements

VIEWS = _ops("broadcast_in_dim reshape squeeze transpose")  # every element of the operand, and no other
REARRANGEMENTS = VIEWS | _ops("iota pad slice split")
READS = _ops("slice dynamic_slice gather")
WRITES = _ops("dynamic_update_slice scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
JOINS = _ops("concatenate stack unstack rev")
BARRIERS = _ops("optimization_barrier mooncake_in_order")  # each result is the operand in its position
MOVES = REARRANGEMENTS | READS | JOINS | _ops("real imag complex conj")
MOVES |= _ops("convert_element_type copy pvary stop_gradient reduce_precision mooncake_in_order")

# ---- products, which sum over an axis

PRODUCTS = _ops("dot_general conv_general_dilated mooncake_convolution")
WORTH_A_KERNEL = PRODUCTS | _ops("reduce_window_max reduce_window_min reduce_window_sum")

# ---- what an op does to rounding and to NaN

# The same operands give the same bits, however XLA fuses the op.
EXACT = MOVES | CLIPS | ROUNDINGS | _ops("abs neg select_n name")
# A change in the last bit of an operand can make the result jump.
DISCONTINUOUS = ROUNDINGS | _ops("rem sort top_k approx_top_k select_and_gather_add select_and_scatter_add")
# The result shows any NaN in an operand. Even `max`, which discards elements, never discards a NaN.
KEEP_NAN = SUMS | CLIPS | _ops("mul div neg abs square integer_pow exp expm1 log1p sin tanh logistic erf erfc")
KEEP_NAN |= _ops("convert_element_type reshape transpose squeeze concatenate pad")
KEEP_NAN |= _ops("reduce_sum reduce_max reduce_window_sum reduce_window_max")

# They have no effect that JAX knows of, but a second run may be seen, or give another value.
UNREPEATABLE = _ops("pure_callback ffi_call rng_uniform")

_INDEX_ARITHMETIC = ROUNDINGS | _ops("rem reduce_and reduce_or mooncake_is_batched")


def is_cheap(op: Op) -> bool:
    """Whether ``op`` takes about one pass over its result, and gives the same result however it is batched."""
    return op.name in MOVES or op.name in _INDEX_ARITHMETIC or op.name in FUNCTIONS or is_cheap_elementwise(op)


def is_cheap_elementwise(op: Op) -> bool:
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
        return op.name in CHEAP_ELEMENTWISE
    return all(inner.name == "broadcast_in_dim" or is_cheap_elementwise(inner) for inner in body.ops)
