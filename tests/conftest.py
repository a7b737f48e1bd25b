import contextlib
import os

# Tests compile thousands of tiny programs, so LLVM's optimiser is most of their cost. Two devices allow sharding.
os.environ["XLA_FLAGS"] = " ".join(
    ["--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=2", os.environ.get("XLA_FLAGS", "")]
)

import jax
import pytest

from mooncake_jax import tuning

# On a GPU, float32 products would otherwise be rounded to fewer bits than the tolerances allow.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def x64():
    """For the whole process. ``jax.enable_x64()`` holds for one thread, and XLA may run a callback on another."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled program holds memory maps, of which a process gets only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def without_native(monkeypatch):
    """For a test of what XLA is given."""
    monkeypatch.setenv("MOONCAKE_NATIVE", "0")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def tuned():
    """``tuned(NAME=value)`` overrides thresholds until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **values: stack.enter_context(tuning.overridden(**values))
