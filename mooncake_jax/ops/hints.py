"""A hint for XLA's CPU back end, in code that may be lowered for any platform."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir

from .. import _compat

CPU_HINT = "mooncake_cpu_hint"

_hint_p = _compat.Primitive(CPU_HINT)


def on_cpu(hint: Callable[[Array], Array], array: Array) -> Array:
    """``hint(array)`` on a CPU, and ``array`` elsewhere. The hint changes no value, and applies to derivatives too."""
    return _hint_p.bind(array, hint=hint)


def _lower_for_cpu(context: Any, array: Any, *, hint: Callable[[Array], Array]) -> Any:
    return mlir.lower_fun(hint, multiple_results=False)(context, array)


_hint_p.def_impl(lambda array, hint: array)
_hint_p.def_abstract_eval(lambda aval, hint: aval)
mlir.register_lowering(_hint_p, lambda context, array, hint: [array])
mlir.register_lowering(_hint_p, _lower_for_cpu, platform="cpu")
batching.defvectorized(_hint_p)
ad.deflinear2(_hint_p, lambda cotangent, _, hint: [on_cpu(hint, cotangent)])
