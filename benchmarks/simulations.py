"""Value and gradient of simulations, filters and solvers in float64: ours, ours without native code, JAX's and C's.

Arguments, if any, name the problems to run.
"""

import statistics
import sys

import jax

import mooncake_jax as mj

from .harness import distance, race, report, temporary_megabytes, timed
from .in_c import GRADIENTS
from .science import ARRAYS, SMALL_STEPS


def row_for(name, build):
    f, args = build()
    argnums = tuple(range(len(args)))
    ours, our_seconds = timed(lambda: mj.prepare_gradient_cache(f, *args, argnums=argnums))
    theirs, their_seconds = timed(lambda: jax.jit(jax.value_and_grad(f, argnums)).lower(*args).compile())
    by_xla = mj.prepare_gradient_cache(f, *args, argnums=argnums, config=mj.Config(native=False))
    calls = {"ours": lambda: ours(*args), "jax": lambda: theirs(*args), "xla": lambda: by_xla(*args)}
    assert distance(ours(*args), theirs(*args)) < 1e-9, f"{name}: the gradients differ"
    if name in GRADIENTS:
        calls["c"] = GRADIENTS[name](*args)
        assert distance(calls["c"](), theirs(*args)[1]) < 1e-9, f"{name}: the gradient in C differs"
    times = race(calls, seconds=1.5)
    return {
        "problem": name,
        "ours (ms)": times["ours"] * 1e3,
        "JAX (ms)": times["jax"] * 1e3,
        "over JAX": times["jax"] / times["ours"],
        "the same without native code": times["jax"] / times["xla"],
        "C (ms)": times["c"] * 1e3 if "c" in times else None,
        "our memory (MB)": temporary_megabytes(ours),
        "JAX's (MB)": temporary_megabytes(theirs),
        "our preparation (s)": our_seconds,
        "JAX's (s)": their_seconds,
    }


def main():
    jax.config.update("jax_enable_x64", True)
    for name, title, table in [
        ("small_steps", "Many small steps", SMALL_STEPS),
        ("arrays", "Stencils and pairs", ARRAYS),
    ]:
        if rows := [row_for(*item) for item in table.items() if item[0] in (sys.argv[1:] or table)]:
            mean = statistics.geometric_mean(row["over JAX"] for row in rows)
            report(name, title, [*rows, {"problem": "geometric mean", "over JAX": mean}])


if __name__ == "__main__":
    main()
