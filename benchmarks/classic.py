"""The time of value and gradient over the time of the function, on scientific programs and on loops.

Arguments, if any, name the problems to run.
"""

import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj

from .harness import import_torch, race, report
from .programs import CLASSIC, LOOPS


def prepare(f, args, with_jax):
    """The calls to time, and our compiled gradient. It is checked along one direction by JAX's forward mode."""
    args, argnums = tuple(map(jnp.asarray, args)), tuple(range(len(args)))
    function, ours = jax.jit(f), mj.prepare_gradient_cache(f, *args, argnums=argnums)
    rng = np.random.default_rng(0)
    direction = tuple(rng.standard_normal(arg.shape) for arg in args)
    slope = jax.jit(lambda *pair: jax.jvp(f, *pair)[1])(args, direction)
    np.testing.assert_allclose(sum(map(np.vdot, ours(*args)[1], direction)), slope, rtol=1e-7)

    calls = {"function": lambda: function(*args), "ours": lambda: ours(*args)}
    if with_jax:
        theirs = jax.jit(jax.value_and_grad(f, argnums))
        try:
            theirs.trace(*args)
            calls["jax"] = lambda: theirs(*args)
        except ValueError:  # it has no reverse mode for a while loop
            pass
    return calls, ours


def torch_calls(torch, f, args):
    """PyTorch runs the problems that are written with array operations, and is set against its own function."""
    if torch is None or "xp" not in inspect.signature(f).parameters:
        return {}
    plain, tracked = ([torch.tensor(np.asarray(arg), requires_grad=flag) for arg in args] for flag in (False, True))
    return {
        "torch function": lambda: f(*plain, xp=torch),
        "torch": lambda: torch.autograd.grad(f(*tracked, xp=torch), tracked),
    }


def ratios(times):
    row = {"function (µs)": times["function"] * 1e6, "ours": times["ours"] / times["function"]}
    return row | {"JAX": times["jax"] / times["function"] if "jax" in times else "refuses"}


def classic_row(name, torch):
    f, args = CLASSIC[name]()
    times = race(prepare(f, args, with_jax=True)[0] | torch_calls(torch, f, args), seconds=0.6)
    row = {"problem": name, **ratios(times)}
    if "torch" in times:
        row["PyTorch"] = times["torch"] / times["torch function"]
        row["PyTorch's function (µs)"] = times["torch function"] * 1e6
    return row


def loop_row(build):
    """JAX is left out at ten times the size, where its gradients take a hundred times as long."""
    size = LOOPS[build]
    (calls, small), (large_calls, large) = prepare(*build(size), True), prepare(*build(10 * size), False)
    times, large_times = race(calls, seconds=0.6), race(large_calls, seconds=0.6)
    megabytes = [cache.memory_analysis().temp_size_in_bytes / 1e6 for cache in (small, large)]
    return {"problem": build.__name__, "size": size, **ratios(times)} | {
        "ours at 10x": large_times["ours"] / large_times["function"],
        "growth of our time": large_times["ours"] / times["ours"],
        "our memory (MB)": megabytes[0],
        "at 10x (MB)": megabytes[1],
    }


def main(names=()):
    torch = import_torch() if jax.default_backend() == "cpu" else None
    with jax.enable_x64():
        classic = [classic_row(name, torch) for name in CLASSIC if not names or name in names]
        loops = [loop_row(build) for build in LOOPS if not names or build.__name__ in names]
    if classic:
        report("classic", "Classic problems: time of value and gradient over time of the function", classic)
    if loops:
        report("loops", "Loops and indexing: time of value and gradient over time of the function", loops)


if __name__ == "__main__":
    main(sys.argv[1:])
