"""Whether native code can run here. It is tried once, on the first region that is worth it."""

import concurrent.futures
import functools
import warnings

import jax
import numpy as np

from ...ir.stage import stage
from ...target import Target
from .kernel import generate

_SIZE = 2**20  # large enough for threads


@functools.cache
def works() -> bool:
    try:
        # JAX's contexts, such as the user's mesh and the trace that is being lowered, hold for one thread.
        with concurrent.futures.ThreadPoolExecutor(1) as apart:
            apart.submit(_self_test).result()
    except Exception as error:
        warnings.warn(
            f"mooncake_jax cannot run its native code with jax {jax.__version__} on this machine, and leaves "
            f"everything to XLA, which may be slower. Set MOONCAKE_NATIVE=0 to silence this. The cause: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _self_test() -> None:
    x = np.arange(_SIZE, dtype=np.int32)
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        program, _ = stage(lambda x: jax.lax.reduce_max(x * x, [0]), jax.typeof(x))
        kernel = generate(program, Target("cpu", vector_bits=256))
        (found,) = jax.jit(kernel)(jax.device_put(x, jax.local_devices(backend="cpu")[0]))
        if int(found) != (x * x).max():
            raise RuntimeError("a test kernel gave a wrong result")
