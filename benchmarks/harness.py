"""Timing and reporting, shared by every benchmark."""

import json
import os
import platform
import time
from pathlib import Path

import jax
import numpy as np

RESULTS = Path(__file__).parent / "results"


def import_torch():
    """PyTorch, or None where it is not installed, in which case its columns stay empty."""
    try:
        import torch
    except ImportError:
        return None
    return torch


def race(calls, seconds=2.0, rounds=5):
    """The best seconds per call of each of ``{name: callable}``, interleaved so that noise hits all alike."""

    def mean_time(call, count):
        jax.block_until_ready(call())  # absorbs the previous contestant's spinning threads and cold caches
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    best = {name: mean_time(call, 1) for name, call in calls.items()}
    share = seconds / rounds / len(calls)
    for round_ in range(rounds):
        # In alternate orders, or the same contestant would always follow PyTorch's threads, which spin on.
        for name, call in list(calls.items())[:: -1 if round_ % 2 else 1]:
            if round_ < 2 or best[name] < seconds / 4:  # a very slow contestant varies little
                best[name] = min(best[name], mean_time(call, max(1, int(share / best[name]))))
    return best


def timed(build):
    start = time.perf_counter()
    return build(), time.perf_counter() - start


def temporary_megabytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def distance(got, want):
    got, want = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (got, want))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def device_name():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
        name = f"{next(models, platform.processor())}, {os.cpu_count()} cores"
    return name


def hardware():
    torch = import_torch()
    return f"{device_name()}; jax {jax.__version__}" + (f", PyTorch {torch.__version__}" if torch else "")


def markdown(rows):
    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column)) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(name, title, rows):
    """Print ``rows``, a dict of columns for each, and write them to ``results/NAME.json`` and ``.md``."""
    RESULTS.mkdir(exist_ok=True)
    text = f"### {title}\n\n{markdown(rows)}\n\nMeasured on: {hardware()}.\n"
    (RESULTS / f"{name}.md").write_text(text)
    (RESULTS / f"{name}.json").write_text(json.dumps({"title": title, "hardware": hardware(), "rows": rows}, indent=1))
    print(f"\n{text}", flush=True)
