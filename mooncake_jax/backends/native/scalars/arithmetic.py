"""The elementwise primitives. Each gives XLA's result even where C's or LLVM's would be undefined."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..code.instructions import BOOL, F32, U16, U32, U64, Value
from . import circular, elementary, special
from .elementary import library, with_sign_of


def _apply(op: str) -> Callable[..., Value]:
    return lambda *args: args[0].block.code.apply(op, *args)


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


def _integer(kind: str, like: Value) -> np.dtype:
    return np.dtype(f"{kind}{like.dtype.itemsize}")


def add(x: Value, y: Value) -> Value:
    return x | y if x.dtype == BOOL else x + y


def multiply(x: Value, y: Value) -> Value:
    return x & y if x.dtype == BOOL else x * y


def maximum(x: Value, y: Value) -> Value:
    return x | y if x.dtype == BOOL else x.block.code.apply("max", x, y)


def minimum(x: Value, y: Value) -> Value:
    return x & y if x.dtype == BOOL else x.block.code.apply("min", x, y)


def _divisor(x: Value, y: Value) -> Value:
    """1 where the processor would trap."""
    traps = y.eq(0) | (x.eq(np.iinfo(x.dtype).min) & y.eq(-1)) if x.dtype.kind == "i" else y.eq(0)
    return traps.where(1, y)


def _divide(x: Value, y: Value) -> Value:
    return x / y if _is_float(x) else y.eq(0).where(-1, x / _divisor(x, y))


def _remainder(x: Value, y: Value) -> Value:
    return elementary.remainder(x, y) if _is_float(x) else y.eq(0).where(x, _apply("rem")(x, _divisor(x, y)))


def _shift(op: str, kind: str, x: Value, y: Value) -> Value:
    bits, by = 8 * x.dtype.itemsize, y.to(_integer("u", y))
    shifted = _apply(op)(x.to(_integer(kind, x)), _apply("min")(by, bits - 1).to(_integer(kind, x))).to(x.dtype)
    return shifted if kind == "i" else (by < bits).where(shifted, 0)


def _sign(x: Value) -> Value:
    one = x.block.code.constant(1, x.dtype)
    if _is_float(x):
        return (abs(x) > 0).where(with_sign_of(one, x), x)
    return (x > 0).where(one, (x < 0).where(-one, 0))


def _integer_power(x: Value, y: int) -> Value:
    result, count = x.block.code.constant(1, x.dtype), abs(y)
    while count:
        result, x, count = result * x if count & 1 else result, x * x, count >> 1
    return _divide(x.block.code.constant(1, x.dtype), result) if y < 0 else result


def _power(x: Value, y: Value) -> Value:
    y = convert(y, x.dtype)
    if y.op == "const" and y.detail in (-2, -1, 0, 1, 2, 3, 4):
        return _integer_power(x, int(y.detail))
    return elementary.power(x, y)


def convert(x: Value, new_dtype: np.dtype) -> Value:
    """From a float to an integer, it saturates, and NaN gives 0."""
    new = np.dtype(new_dtype)
    if not _is_float(x) or new.kind not in "iu":
        return x.to(new)
    low, high = np.iinfo(new).min, np.iinfo(new).max
    is_high, is_low = x >= float(high + 1), x <= float(low)
    inside = (is_high | is_low | x.ne(x)).where(0, x).to(new)
    return is_high.where(high, is_low.where(low, inside))


def widened(bits: Value) -> Value:
    """From the bits of a bfloat16."""
    return (bits.to(U32) << 16).bits_as(F32)


def narrowed(x: Value) -> Value:
    """The bits of the nearest bfloat16, or of the even one at a tie."""
    bits = x.bits_as(U32)
    return (x.ne(x).where(0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(U16)


def _select(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return which.where(cases[-1], cases[0])
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = (which <= number).where(cases[number], result)
    return result


def _in_total_order(x: Value) -> Value:
    if not _is_float(x):
        return x
    bits = x.bits_as(_integer("i", x))
    return (bits < 0).where(bits ^ np.iinfo(bits.dtype).max, bits)


def _next_after(x: Value, y: Value) -> Value:
    bits, target = x.bits_as(_integer("i", x)), y.bits_as(_integer("i", x))
    largest = np.iinfo(bits.dtype).max
    size, target_size = bits & largest, target & largest
    is_inward = (size > target_size) | ((bits ^ target) < 0)
    from_zero = target_size.eq(0).where(target, (target & ~largest) | 1)
    stepped = size.eq(0).where(from_zero, is_inward.where(bits - 1, bits + 1)).bits_as(x.dtype)
    return (x.ne(x) | y.ne(y)).where(math.nan, x.eq(y).where(y, stepped))


def threefry(first_key: Value, second_key: Value, x: Value, y: Value) -> Value:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011). The second word is the result's upper half."""
    keys = first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA
    x, y = x + keys[0], y + keys[1]
    for number in range(1, 6):
        for turn in (13, 15, 26, 6) if number % 2 else (17, 29, 16, 24):
            x = x + y
            y = ((y << turn) | (y >> (32 - turn))) ^ x
        x, y = x + keys[number % 3], y + keys[(number + 1) % 3] + number
    return joined(x, y)


def joined(low: Value, high: Value) -> Value:
    return low.to(U64) | (high.to(U64) << 32)


def half_of(word: Value, number: Any) -> Value:
    return (word >> number * 32).to(U32)


def _elementary(x: Value, function: str) -> Value:
    return special.erfc(x) if function == "erfc" else getattr(elementary, function.removeprefix("shared_"))(x)


class Function(NamedTuple):
    """``compute`` takes the operands' elements, and then the primitive's ``params`` by name."""

    compute: Callable[..., Value]
    cost: int = 1  # about how many instructions it takes for a vector
    params: tuple[str, ...] = ()


_OPERATORS: dict[str, Any] = {
    "sub": operator.sub,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_OPERATORS |= {"not": operator.invert, **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}}

FUNCTIONS = {
    **{name: Function(function) for name, function in _OPERATORS.items()},
    **{name: Function(_apply(name)) for name in ("eq", "ne", "floor", "ceil")},
    **{name: Function(getattr(elementary, name), 30) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: Function(getattr(elementary, name), 40) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: Function(getattr(circular, name), 40) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: Function(getattr(special, name), 90) for name in ("erf", "erfc", "erf_inv", "digamma", "lgamma")},
    "add": Function(add),
    "add_any": Function(add),
    "mul": Function(multiply),
    "div": Function(_divide, 8),
    "rem": Function(_remainder, 16),
    "max": Function(maximum, 3),
    "min": Function(minimum, 3),
    "clamp": Function(lambda low, x, high: minimum(maximum(low, x), high), 6),
    "abs": Function(lambda x: abs(x) if x.dtype.kind in "fi" else x),
    "sign": Function(_sign, 4),
    "square": Function(lambda x: multiply(x, x)),
    "cbrt": Function(functools.partial(library, "cbrt"), 200),
    "sqrt": Function(_apply("sqrt"), 12),
    "rsqrt": Function(lambda x: 1 / _apply("sqrt")(x), 20),
    "logistic": Function(elementary.logistic, 40),
    "mooncake_elementary": Function(_elementary, 30, ("function",)),
    "integer_pow": Function(_integer_power, 4, ("y",)),
    "pow": Function(_power, 100),
    "round": Function(
        lambda x, rounding_method: _apply("roundeven" if rounding_method else "round")(x), 1, ("rounding_method",)
    ),
    "is_finite": Function(lambda x: abs(x) < math.inf),
    "nextafter": Function(_next_after, 12),
    "shift_left": Function(functools.partial(_shift, "shl", "u")),
    "shift_right_logical": Function(functools.partial(_shift, "shr", "u")),
    "shift_right_arithmetic": Function(functools.partial(_shift, "shr", "i")),
    "population_count": Function(_apply("ctpop")),
    "clz": Function(_apply("ctlz")),
    "eq_to": Function(lambda x, y: _in_total_order(x).eq(_in_total_order(y)), 5),
    "lt_to": Function(lambda x, y: _in_total_order(x) < _in_total_order(y), 5),
    "le_to": Function(lambda x, y: _in_total_order(x) <= _in_total_order(y), 5),
    "select_n": Function(_select),
    "convert_element_type": Function(convert, 1, ("new_dtype",)),
    "bitcast_convert_type": Function(lambda x, new_dtype: x.bits_as(np.dtype(new_dtype)), 1, ("new_dtype",)),
}
