"""One small network under each of JAX's stricter or stranger modes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal

PARAMS = jax.tree.map(np.float32, {"filter": normal(3, 1, 4), "recurrent": normal(4, 4) / 2, "head": normal(4, 3)})
X = np.float32(normal(2, 8, 4))


def loss(params, x):
    x = lax.conv_general_dilated(x, params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)
    x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-2)
    step = lambda h, x: (jax.nn.softplus(h @ params["recurrent"] + x), None)
    h, _ = lax.scan(step, x[:, 0], x.swapaxes(0, 1))
    return -jax.nn.log_softmax(h @ params["head"])[:, 1].max()


@pytest.fixture(scope="module")
def want():
    return jax.jit(jax.grad(loss))(PARAMS, X)


@pytest.mark.parametrize(
    "modes",
    [
        lambda: [jax.checking_leaks(), jax.enable_checks(True)],
        lambda: [jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")],
        lambda: [jax.enable_x64(), jax.default_matmul_precision("highest")],
        lambda: [jax.disable_jit()],
    ],
    ids=["checks", "strict promotion", "wide", "no jit"],
)
def test_modes(modes, want):
    with contextlib.ExitStack() as stack:
        for mode in modes():
            stack.enter_context(mode)
        assert_same(jax.jit(mj.grad(loss))(PARAMS, X), want, atol=2e-5)


def test_export_with_a_symbolic_batch(want):
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("b, 8, 4"), X.dtype)
    assert_same(export.export(jax.jit(mj.grad(loss)))(PARAMS, batch).call(PARAMS, X), want, atol=2e-5)


def test_per_example_gradients():
    ours, theirs = (jax.vmap(ad.grad(loss), (None, 0)) for ad in (mj, jax))
    assert_same(*jax.jit(lambda *args: (ours(*args), theirs(*args)))(PARAMS, X[:, None]), atol=2e-5)


SYMBOLIC = {
    "counted loop": lambda x: jax.lax.fori_loop(0, x.shape[0], lambda i, s: s + jnp.sin(x[i]).sum(), 0.0),
    "overwritten row": lambda x: jnp.sin(x).at[0].set(1.0).sum() + jnp.sin(x[0]).sum(),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_export_of_indexing_with_a_symbolic_size(name):
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.float32)
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.testing.assert_allclose(export.export(jax.jit(mj.grad(SYMBOLIC[name])))(rows).call(x), np.cos(x), rtol=1e-5)


def test_a_saved_key_where_the_platforms_differ():
    @jax.checkpoint
    def noisy(x, key):
        return jax.nn.softmax(x * jax.random.uniform(key, x.shape))[0]

    f = lambda x, key: noisy(x, jax.random.split(key)[0])
    args = jnp.linspace(0, 1, 4096), jax.random.key(0)
    np.testing.assert_allclose(jax.jit(mj.grad(f))(*args), jax.grad(f)(*args), rtol=1e-4, atol=1e-12)
