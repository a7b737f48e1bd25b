"""The elementwise ops that a formula may hold, and what each does to a power series."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...ir.program import Op
from ...ir.structure import jax_function
from .series import SLOPES, Series


@dataclasses.dataclass(frozen=True)
class Switch:
    """An op that changes from one expression to another where a *gap* between its operands changes sign.

    Both functions serve for series and for arrays. ``pick(i, above, below)`` chooses by the sign of gap ``i``.
    """

    gaps: Callable[..., Sequence[Any]]
    pieces: Callable[..., Any]
    ties: Sequence[float]  # for each gap, the share of `above` in JAX's value and slopes where that gap is zero
    jumps: bool = False


def _itself(x: Any) -> list[Any]:
    return [x]


def _difference(a: Any, b: Any) -> list[Any]:
    return [a - b]


def _comparison(above: int, below: int, tie: float) -> Switch:
    return Switch(_difference, lambda pick, a, b: pick(0, above, below), [tie], jumps=True)


SWITCHES = {
    "abs": Switch(_itself, lambda pick, x: pick(0, x, -x), [1]),
    "relu": Switch(_itself, lambda pick, x: pick(0, x, 0), [0]),
    "sign": Switch(_itself, lambda pick, x: pick(0, 1, -1), [0.5], jumps=True),
    "max": Switch(_difference, lambda pick, a, b: pick(0, a, b), [0.5]),
    "min": Switch(_difference, lambda pick, a, b: pick(0, b, a), [0.5]),
    "clamp": Switch(
        lambda low, x, high: [x - low, x - high, low - high],
        lambda pick, low, x, high: pick(2, high, pick(1, high, pick(0, x, low))),
        [0, 1, 1],
    ),
    "gt": _comparison(1, 0, 0),
    "ge": _comparison(1, 0, 1),
    "lt": _comparison(0, 1, 1),
    "le": _comparison(0, 1, 0),
    "eq": _comparison(0, 0, 0),
    "ne": _comparison(1, 1, 0),
}


def _power(base: Series, exponent: Series) -> Series:
    if (number := exponent.number) is not None and number % 1 == 0:
        return base ** int(number)
    return (exponent * base.apply("log")).apply("exp")


SMOOTH: dict[str, Callable[..., Series]] = {
    **{name: operator.methodcaller("apply", name) for name in SLOPES},
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": operator.truediv,
    "square": lambda x: x * x,
    "pow": _power,
    "rsqrt": lambda x: x.apply("sqrt") ** -1,
    "exp2": lambda x: (math.log(2) * x).apply("exp"),
    "log2": lambda x: x.apply("log") * (1 / math.log(2)),
    "logistic": lambda x: 0.5 + 0.5 * (0.5 * x).apply("tanh"),
    "convert_element_type": lambda x: x,
    "xlogy": lambda x, y: x * y.apply("log"),
    "xlog1py": lambda x, y: x * y.apply("log1p"),
    "logaddexp": lambda a, b: b + (a - b).apply("exp").apply("log1p"),
    # A boolean is the number 0 or 1.
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
}

_CALLED = {
    "nn/functions.py:relu": "relu",
    "lax/other.py:logaddexp": "logaddexp",
    "scipy/special.py:xlogy": "xlogy",
    "scipy/special.py:xlog1py": "xlog1py",
}
EXPANDABLE = {*SWITCHES, *SMOOTH, "integer_pow", "select_n"}
_ON_BOOLEANS = {"not", "and", "or"}
_ON_INTEGERS = {"add", "sub", "neg", "mul", "convert_element_type"}  # as in `2 * (x > 0) - 1`


def elementwise_name(op: Op) -> str | None:
    """The name of ``op`` in ``EXPANDABLE``, if it acts as it would on real numbers."""
    name = _CALLED.get(jax_function(op) or "") if op.name == "custom_jvp_call" else op.name
    if name not in EXPANDABLE or op.params.get("num_consts"):
        return None
    kinds = [_kind(atom.aval.dtype) for atom in op.inputs]
    result = _kind(op.outputs[0].aval.dtype)
    if name == "select_n":
        is_real = kinds[0] == "b" and result in "bif" and len(kinds) == 3
    elif name in _ON_BOOLEANS:
        is_real = result == "b"
    elif name in _ON_INTEGERS and result == "i":
        is_real = set(kinds) <= {"b", "i"} and op.outputs[0].aval.dtype.itemsize >= 4
    elif name == "convert_element_type":
        is_real = result == "f" and kinds[0] in "bif"
    else:
        is_real = kinds[0] == "f" and set(kinds) <= {"f", "i"}
    return name if is_real else None


def _kind(dtype: Any) -> str:
    return "f" if dtype == jnp.bfloat16 else getattr(dtype, "kind", "?")


def function_of(name: str, op: Op) -> Callable[..., Any]:
    """``op`` for operands of any one shape, which a ``custom_jvp_call`` is not."""
    if op.name != "custom_jvp_call":
        return op.bind
    from jax.scipy import special  # slow to import

    return {"relu": jax.nn.relu, "logaddexp": jnp.logaddexp}.get(name) or getattr(special, name)
