"""``python -m benchmarks gpu``, run from a checkout where only JAX can be imported."""

import shutil

import jax
import jax.numpy as jnp
import pytest

import mooncake_jax as mj
from benchmarks import gpu
from integration.processes import ROOT, start

OPTIONAL = ("torch", "optax", "flax", "equinox", "haiku", "keras", "matplotlib", "sklearn", "tqdm")
TROUBLESOME_LOOPS = """
import os, time

def exhausts(size): raise MemoryError("no room")
def dies(size): os._exit(1)
def hangs(size): time.sleep(3600)

LOOPS |= {exhausts: 1, dies: 1, hangs: 1}
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # hides a GPU, if there is one
    for package in ("benchmarks", "mooncake_jax"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("results"))
    for library in OPTIONAL:
        (tmp_path / f"{library}.py").write_text(f"raise ModuleNotFoundError({library!r})")
    return tmp_path


def benchmark(checkout, *args):
    process = start("-m", "benchmarks", "gpu", *args, folder=checkout, path=checkout)
    printed, errors = process.communicate()  # the command has its own deadline
    return process.returncode, printed, errors


def rows_of(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row)) for row in rows}


def add_troublesome_loops(checkout):
    with (checkout / "benchmarks/programs.py").open("a") as file:
        file.write(TROUBLESOME_LOOPS)


def test_without_a_gpu_it_says_so(checkout):
    status, printed, errors = benchmark(checkout)
    assert status != 0 and not printed
    assert "no GPU" in errors.splitlines()[-1] and "--platform cpu" in errors.splitlines()[-1]


def test_on_a_cpu_it_checks_every_network_and_loop(checkout):
    status, printed, errors = benchmark(checkout, "--platform", "cpu", "--seconds", 900)  # however busy the machine
    assert status == 0, errors[-4000:]
    table = (checkout / "benchmarks/results/gpu_on_cpu.md").read_text()
    assert table in printed
    assert f"cores; jax {jax.__version__}. Command: `python -m benchmarks gpu --platform cpu --seconds 900`" in table
    rows = rows_of(table)
    assert list(rows) == gpu.PROBLEMS
    for name, row in rows.items():
        if name in gpu.LIBRARY_NETWORKS:
            assert row["result"].startswith("skipped: cannot import")
            continue
        assert row["result"] == "ok"
        figures = ["error", "ours (ms)", "our memory (MB)"]
        if name in ("long_while", "sparse_solve"):
            assert (row["checked against"], row["JAX (ms)"]) == ("jax.jvp", "refuses")
        else:
            assert row["checked against"] == "jax.grad"
            figures += ["JAX (ms)", "over JAX", "JAX's (MB)"]
        assert all(float(row[column].replace(",", "")) >= 0 for column in figures)


def test_a_failure_does_not_stop_the_rest(checkout):
    add_troublesome_loops(checkout)
    status, printed, _ = benchmark(checkout, "--platform", "cpu", "exhausts", "dies", "recurrence")
    assert status != 0
    results = [row["result"] for row in rows_of(printed).values()]
    assert results == ["FAILED: MemoryError: no room", "FAILED: its process died", "ok"]


def test_the_deadline_interrupts_a_problem(checkout):
    add_troublesome_loops(checkout)
    status, printed, _ = benchmark(checkout, "--platform", "cpu", "--seconds", 20, "hangs", "recurrence")
    assert status != 0  # because nothing was checked
    assert [row["result"] for row in rows_of(printed).values()] == ["cut off by the deadline", "not reached"]


def waves(x):
    return jnp.sin(x @ x).sum()


def waves_after_a_while(x):
    return waves(jax.lax.while_loop(lambda y: y.sum() < 1, lambda y: 2 * y, x))


@pytest.mark.parametrize("f", [waves, waves_after_a_while])
@pytest.mark.parametrize(("factor", "result"), [(1.0, "ok"), (1.1, "WRONG"), (jnp.nan, "WRONG")])
def test_a_wrong_gradient_is_reported(monkeypatch, f, factor, result):
    @jax.custom_vjp
    def distort(x):
        return x

    distort.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    prepare = mj.prepare_gradient_cache
    prepare_distorted = lambda f, *args, **options: prepare(lambda x: distort(f(x)), *args, **options)
    monkeypatch.setattr(mj, "prepare_gradient_cache", prepare_distorted)
    row = gpu.compare(f, (jnp.eye(2) / 5,), (0,), seconds=0.01, rounds_products=True)
    assert row["result"] == result
    assert gpu.complaint([row | {"problem": "waves"}]) == (None if result == "ok" else "Wrong or failed: waves.")
