"""How the XLA of each JAX version behaves, and how its compiled code is called."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import mlir

# How much longer XLA's CPU convolution takes than its matrix product with as many multiplications.
CPU_CONVOLUTION_SLOWDOWN = 1.5 if jax.__version_info__ < (0, 11) else 1.0
# Whether a large sum on a CPU takes in an op whose result has several readers.
CPU_SUMS_TAKE_IN_SHARED_OPS = jax.__version_info__ >= (0, 11)
# Before jax 0.12, XLA's CPU back end removes optimisation barriers before it fuses and places copies.
BARRIERS_REACH_CPU_FUSION = jax.__version_info__ >= (0, 12)
# The XLA of jax 0.10 compiles a loop to one CPU kernel only if a step touches under 1 KiB. Later ones allow far more.
CPU_LOOPS_NEED_HELP = jax.__version_info__ < (0, 11)


def direct_call(compiled: Any) -> Callable[..., Any]:
    """A compiled function's entry point in C++, which spares a call one Python frame."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def can_be_compiled(primitive: Any) -> bool:
    """Another library's primitive may have an implementation in Python, and no lowering."""
    return any(primitive in table for table in (mlir._lowerings, *mlir._platform_specific_lowerings.values()))
