import os
import sys

# As in the unit tests: little optimisation, because compiling is most of the cost, and two devices for sharding.
os.environ["XLA_FLAGS"] = " ".join(
    ["--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=2", os.environ.get("XLA_FLAGS", "")]
)
os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import pytest

import mooncake_jax as mj

if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


class PytreeTypes:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


# flax.nnx 0.12.12 imports a private table that jax 0.12.2 has removed, and only asks whether a type is in it.
vars(sys.modules["jax._src.tree_util"]).setdefault("_registry", PytreeTypes())


@pytest.fixture
def witnessed():
    """A config whose rule for ``tanh`` reports back. The test fails unless that pullback really ran."""
    rules, runs = mj.RuleSet(), []

    @mj.rrule("tanh", rules=rules)
    def tanh_rrule(x, **_):
        y = jnp.tanh(x)

        def pullback(dy):
            jax.debug.callback(lambda: runs.append(True))
            return (dy * (1 - y * y),)

        return y, pullback

    yield mj.Config(rules=rules)
    jax.effects_barrier()
    assert runs, "the gradient did not come from this engine"


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    jax.clear_caches()
