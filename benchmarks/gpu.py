"""Check the gradients of the benchmark networks and loops against JAX's on a GPU, and compare time and memory.

It needs only JAX and this checkout. The exit status is non-zero if a gradient is wrong or a problem fails.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import shlex
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj

from .harness import RESULTS, device_name, distance, markdown, race, temporary_megabytes
from .library_networks import LIBRARY_NETWORKS
from .networks import NETWORKS, JaxLayers
from .programs import LOOPS

LOOP_BUILDERS = {build.__name__: build for build in LOOPS}
PROBLEMS = [*NETWORKS, *LOOP_BUILDERS, *LIBRARY_NETWORKS]
# By the first word of a network's name.
LIBRARIES = {"flax": "flax.linen", "nnx": "flax.nnx", "equinox": "equinox", "haiku": "haiku", "keras": "keras"}
# Below the usual sizes even on a GPU, where each step of a loop launches kernels.
LOOP_SIZE = {"gpu": 2500, "cpu": 100}
TIMING_SECONDS = {"gpu": 1.0, "cpu": 0.1}
# A relu that rounds to the other side of zero moves a deep float32 gradient by up to 1%.
TOLERANCE = {"float32": 2e-2, "float64": 1e-7}
# Eight minutes and a minute and a half, less the time to start and to stop.
DEADLINE_SECONDS = {"gpu": 450, "cpu": 85}
PROBLEM_SECONDS = 120  # so that one that hangs leaves time for the rest

COLUMNS = ("problem", "result", "checked against", "error", "ours (ms)", "JAX (ms)", "over JAX")
COLUMNS += ("our memory (MB)", "JAX's (MB)")
LEGEND = """Times are of value and gradient, at JAX's default matmul precision. Memory is XLA's temporary memory.
The error is relative, at full matmul precision. Networks are in float32, and loops in float64 at size {size}.
Where JAX cannot reverse a loop, the check is against its forward mode along a random direction.
To run problems that were not reached, name them as arguments or raise `--seconds`."""


def compile_both(f, args, argnums):
    """Our value and gradient, and JAX's unless it refuses."""
    compiled = {"ours": mj.prepare_gradient_cache(f, *args, argnums=argnums)}
    try:
        compiled["jax"] = jax.jit(jax.value_and_grad(f, argnums)).lower(*args).compile()
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
    return compiled


def check(f, args, argnums, compiled):
    value, gradient = compiled["ours"](*args)
    if "jax" in compiled:
        reference, got, (expected, want) = "jax.grad", gradient, compiled["jax"](*args)
    else:  # only loops come here, and they are differentiated in every argument
        rng = np.random.default_rng(0)
        direction = tuple(rng.standard_normal(args[i].shape).astype(args[i].dtype) for i in argnums)
        reference, got = "jax.jvp", sum(map(np.vdot, gradient, direction))
        expected, want = jax.jit(functools.partial(jax.jvp, f))(args, direction)
    error = float(np.maximum(distance(value, expected), distance(got, want)))  # unlike max, keeps a NaN
    result = "ok" if error < TOLERANCE[value.dtype.name] else "WRONG"
    return {"result": result, "checked against": reference, "error": error}


def compare(f, args, argnums, seconds, rounds_products=False):
    """The row for ``f``. Where the device ``rounds_products`` by default, the check has programs of its own."""
    compiled = compile_both(f, args, argnums)
    if rounds_products:
        with jax.default_matmul_precision("highest"):
            row = check(f, args, argnums, compile_both(f, args, argnums))
    else:
        row = check(f, args, argnums, compiled)
    times = race({name: functools.partial(call, *args) for name, call in compiled.items()}, seconds)
    row |= {"ours (ms)": times["ours"] * 1e3, "our memory (MB)": temporary_megabytes(compiled["ours"])}
    if "jax" not in compiled:
        return row | {"JAX (ms)": "refuses"}
    row |= {"JAX (ms)": times["jax"] * 1e3, "over JAX": times["jax"] / times["ours"]}
    return row | {"JAX's (MB)": temporary_megabytes(compiled["jax"])}


def measure(name, platform):
    seconds = TIMING_SECONDS[platform]
    if name in LOOP_BUILDERS:
        with jax.enable_x64():
            f, args = LOOP_BUILDERS[name](LOOP_SIZE[platform])
            return compare(f, tuple(map(jnp.asarray, args)), tuple(range(len(args))), seconds)
    if name in NETWORKS:
        loss, params, batch = NETWORKS[name]()
        loss = functools.partial(loss, JaxLayers())
    else:
        library = LIBRARIES[name.split("_")[0]]
        try:
            importlib.import_module(library)
        except Exception:  # one that is too old for this JAX can raise anything
            return {"result": f"skipped: cannot import {library}"}
        loss, params, batch = LIBRARY_NETWORKS[name]()
    if platform == "cpu":
        *state, inputs, labels = batch
        batch = *state, inputs[:2], labels[:2]
    return compare(loss, (params, *batch), (0,), seconds, rounds_products=platform == "gpu")


def attempt(name, platform):
    """Failures are caught in the worker, because not every exception can be sent back from it."""
    try:
        return measure(name, platform)
    except Exception as error:
        traceback.print_exc()
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"result": f"FAILED: {summary[:100].replace('|', '/')}"}


def find_device(platform):
    try:
        return device_name() if jax.default_backend() == platform else None
    except Exception:  # JAX_PLATFORMS names a backend that does not start
        return None


class Worker:
    """The one process that uses the device. Only by killing it can a compilation or a kernel be interrupted."""

    pool = None

    def call(self, function, *args, seconds):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self.pool.submit(function, *args).result(seconds)

    def stop(self):
        for process in multiprocessing.active_children():
            process.kill()
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def run_problem(worker, name, platform, seconds_left):
    try:
        row = worker.call(attempt, name, platform, seconds=min(seconds_left, PROBLEM_SECONDS))
    except TimeoutError:
        hung = seconds_left > PROBLEM_SECONDS
        row = {"result": f"FAILED: took over {PROBLEM_SECONDS} s" if hung else "cut off by the deadline"}
    except BrokenProcessPool:
        row = {"result": "FAILED: its process died"}
    if row["result"].startswith("FAILED"):
        worker.stop()  # it may still be running, or have left the device unusable
    return row


def run(worker, names, platform, seconds, command):
    """Write the table, and return what went wrong, if anything did."""
    deadline = time.monotonic() + seconds
    try:
        device = worker.call(find_device, platform, seconds=seconds)
    except (TimeoutError, BrokenProcessPool):
        return f"JAX crashed, or did not start within {seconds:g} s."
    if device is None:
        return "JAX finds no GPU. To run anyway, at small sizes: python -m benchmarks gpu --platform cpu"

    rows = {name: dict.fromkeys(COLUMNS) | {"problem": name, "result": "not reached"} for name in names}
    path = RESULTS / ("gpu.md" if platform == "gpu" else "gpu_on_cpu.md")
    heading = f"### Gradients on a {platform.upper()}" + (", at small sizes" if platform == "cpu" else "")
    origin = f"Measured on: {device}; jax {jax.__version__}. Command: `{command}`."

    def write_table():
        text = "\n\n".join([heading, origin, markdown(rows.values()), LEGEND.format(size=LOOP_SIZE[platform])])
        path.write_text(f"{text}\n", encoding="utf-8")
        return text

    RESULTS.mkdir(exist_ok=True)
    write_table()
    for name, row in rows.items():
        if (seconds_left := deadline - time.monotonic()) <= 0:
            break
        row |= run_problem(worker, name, platform, seconds_left)
        write_table()
        print(f"{name}: {row['result']}", file=sys.stderr, flush=True)
    print(f"\n{write_table()}\n\nWritten to {path}.", flush=True)
    return complaint(rows.values())


def complaint(rows):
    if bad := [row["problem"] for row in rows if row["result"].startswith(("WRONG", "FAILED"))]:
        return f"Wrong or failed: {', '.join(bad)}."
    return None if any(row["result"] == "ok" for row in rows) else "No gradient was checked."


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"default: all of {', '.join(PROBLEMS)}")
    parser.add_argument("--platform", choices=("gpu", "cpu"), default="gpu", help="cpu runs at small sizes")
    parser.add_argument("--seconds", type=float, help=f"the deadline, by default {DEADLINE_SECONDS}")
    options = parser.parse_args(argv)
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"no such problem: {', '.join(sorted(unknown))}. Choose from: {', '.join(PROBLEMS)}.")
    seconds = DEADLINE_SECONDS[options.platform] if options.seconds is None else options.seconds
    if not seconds > 0:
        parser.error("--seconds must be positive.")

    # The worker inherits these.
    os.environ["KERAS_BACKEND"] = "jax"
    if options.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    worker, command = Worker(), f"{parser.prog} {shlex.join(argv)}".strip()
    try:
        return run(worker, options.problems or PROBLEMS, options.platform, seconds, command)
    finally:
        worker.stop()
