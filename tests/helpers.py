"""Assertions and probes that many test modules share."""

import contextlib

import jax
import numpy as np


def assert_same(got, want, rtol=2e-5, atol=2e-6):
    """The same tree of the same shapes and dtypes, with values equal to rounding. NaN equals nothing."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(a.astype(complex), b.astype(complex), rtol, atol, equal_nan=False)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever JAX traces or compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith(("jaxpr_trace_duration", "backend_compile_duration")):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def equations(jaxpr):
    """Every equation of a jaxpr, those of inner jaxprs included."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for value in eqn.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from equations(inner)
