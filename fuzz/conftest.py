import jax
import pytest


@pytest.fixture(autouse=True)
def release_compiled_code():
    """Each compiled program holds memory maps, of which a process gets only so many."""
    yield
    jax.clear_caches()
