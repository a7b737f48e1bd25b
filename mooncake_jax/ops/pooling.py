"""Max, min and sum pooling as one kernel op."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backends.xla_cpu.pooling import by_slices
from ..numerics.windows import Window
from .kernel import KernelOp, kernel_op

_STARTS = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0}


def pool(x: Array, window: Window, reducer: Callable[..., Array]) -> Array:
    """Each window reduced by ``lax.max``, ``lax.min`` or ``lax.add``."""
    return pooling(x, window=window, reducer=reducer, start=_STARTS[reducer])


def _reference(x: Array, *, window: Window, reducer: Callable[..., Array], start: float) -> Array:
    geometry = (window.size, window.stride, window.padding, window.base_dilation, window.dilation)
    return lax.reduce_window(x, np.array(start, x.dtype), reducer, *geometry)


def plain_pool(x: Array, window: Window, reducer: Callable[..., Array]) -> Array:
    return _reference(x, window=window, reducer=reducer, start=_STARTS[reducer])


def _batch(op: KernelOp, arrays: Sequence[Array], axes: Sequence[int], *, window: Window, **params: Any) -> Any:
    x = jnp.moveaxis(arrays[0], axes[0], 0)
    fields: Any = ((new, *old) for new, old in zip((len(x), 1, 1, (0, 0), 1, 1), vars(window).values()))
    return op(x, window=Window(*fields), **params), 0


pooling = kernel_op("pool", _reference, _batch, {"cpu": [by_slices], "native": [by_slices]})
