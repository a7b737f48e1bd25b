"""What a program is compiled for. Every choice between formulations asks a ``Target``, and never the machine."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from . import _compat


def _host_vector_bits() -> int:
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    names = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    return 512 if any(name == "X86_V4" or name.startswith("AVX512") for name in names) else 256


@dataclasses.dataclass(frozen=True)
class Target:
    """By default this machine's processor and XLA, for a platform that is not known yet."""

    # "cpu", "gpu" or "tpu"; "default" for any but the CPU; None under a trace, which may be lowered for any.
    platform: str | None = None
    vector_bits: int = _host_vector_bits()
    bfloat16_dot: str | None = None  # the instruction for it, or ""; by default, that which LLVM finds here
    threads: int = os.cpu_count() or 1
    xla: _compat.CpuAbilities = dataclasses.field(default_factory=_compat.CpuAbilities)
    # These two are known only at lowering.
    partitioned: bool = False  # XLA will go on to split the arrays among devices
    exported: bool = False  # it may be partitioned later, and may not ask for layouts
    asynchronous: bool = False  # a call should return before it is done, however short its kernels

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    def on(self, platform: str | None) -> Target:
        return dataclasses.replace(self, platform=platform)

    def __str__(self) -> str:
        return f"cpu ({self.threads} threads, {self.vector_bits}-bit vectors)" if self.is_cpu else str(self.platform)


_current = contextvars.ContextVar("target", default=Target())  # noqa: B039  (it is frozen)
current_target = _current.get


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """Promise that what is derived in this context will be lowered for this target only."""
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)


def has_native() -> bool:
    """Whether the native back end is installed, and the environment leaves it on."""
    return os.environ.get("MOONCAKE_NATIVE") != "0" and _has_llvmlite()


@functools.cache
def _has_llvmlite() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def target_of(values: Sequence[Any]) -> Target:
    """Where JAX would run an operation on these values."""
    for value in values:
        if isinstance(value, jax.Array) and not isinstance(value, _compat.Tracer) and not value.committed:
            continue
        sharding = None if isinstance(value, _compat.Tracer) else getattr(value, "sharding", None)
        if sharding is not None and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return current_target().on(next(iter(sharding.device_set)).platform)
    device = jax.config.jax_default_device
    return current_target().on(jax.default_backend() if device is None else getattr(device, "platform", device))


def lowering_target(context: Any, platform: str) -> Target:
    """The target of a lowering rule for ``platform``, from the ``context`` that JAX gives it."""
    module, axes = context.module_context, context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    exported = module.lowering_parameters.for_export
    return dataclasses.replace(current_target(), platform=platform, partitioned=partitioned, exported=exported)
