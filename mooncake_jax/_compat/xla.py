"""How the XLA of each JAX version behaves, and how its compiled code is called."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class CpuAbilities:
    """What XLA's CPU back end does by itself. The defaults are those of the installed version."""

    # How much longer its convolution takes than its matrix product with as many multiplications.
    convolution_slowdown: float = 1.5 if jax.__version_info__ < (0, 11) else 1.0
    # Whether a large sum takes in an op whose result has several readers.
    sums_take_in_shared_ops: bool = jax.__version_info__ >= (0, 11)
    # Whether optimisation barriers are still there when it fuses and places copies.
    keeps_barriers: bool = jax.__version_info__ >= (0, 12)
    # Whether it makes one kernel of a loop whose step touches over 1 KiB, and lets a branch write in place.
    compiles_small_loops: bool = jax.__version_info__ >= (0, 11)


def direct_call(compiled: Any) -> Callable[..., Any]:
    """A compiled function's entry point in C++, which spares a call one Python frame."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def can_be_compiled(primitive: Any) -> bool:
    """Another library's primitive may have an implementation in Python, and no lowering."""
    return any(primitive in table for table in (mlir._lowerings, *mlir._platform_specific_lowerings.values()))
