"""Running scripts as a user would, in processes of their own."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*args, folder, devices=1, python=sys.executable, path=ROOT):
    """Start Python in ``folder``, with this many CPU devices. ``path`` is where it finds the package."""
    flags = f"--xla_backend_optimization_level=0 --xla_force_host_platform_device_count={devices}"
    # With a warm persistent cache, two CPU processes wait for each other in their first all-reduce (jax 0.12.1).
    environment = {**os.environ, "XLA_FLAGS": flags, "PYTHONPATH": str(path), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([python, *map(str, args)], cwd=folder, env=environment, **options)


def finish(*processes, seconds=900):
    """What each printed. All must succeed, and none is left running."""
    try:
        # All at once: one that filled its pipe would stop, and its peers would wait for it.
        with concurrent.futures.ThreadPoolExecutor(len(processes)) as pool:
            outputs = list(pool.map(lambda process: process.communicate(timeout=seconds), processes))
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs):
        assert process.returncode == 0, errors[-4000:]
    return [printed for printed, _ in outputs]


def run(*args, **options):
    return finish(start(*args, **options))[0]
