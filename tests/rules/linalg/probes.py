"""Both modes of a derivative beside finite differences, in one compilation."""

import jax
import numpy as np

import mooncake_jax as mj
from tests.records import complex_normal, normal

STRICT = mj.Config(strict=True)
ROTATION = np.linalg.qr(normal(3, 3))[0]
UNITARY = np.linalg.qr(complex_normal(3, 3))[0]


def with_spectrum(values, basis=ROTATION):
    """A matrix whose repeated eigenvalues differ by rounding."""
    return (basis * values) @ basis.conj().T


def _noise(like, seed):
    return (complex_normal if np.iscomplexobj(like) else normal)(*np.shape(like), seed=seed)


def _flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_matches_differences(f, *args, step=1e-5):
    tangents = tuple(_noise(x, 10 + i) for i, x in enumerate(args))
    cotangents = jax.tree.map(lambda y: _noise(np.zeros(y.shape, y.dtype), 20), jax.eval_shape(f, *args))

    @jax.jit
    def everything(*xs):
        return f(*xs), mj.jvp(f, xs, tangents, config=STRICT)[1], mj.vjp(f, *xs, config=STRICT)[1](cotangents)

    _, pushed, pulled = everything(*args)
    up, down = (_flat(everything(*(x + h * t for x, t in zip(args, tangents)))[0]) for h in (step, -step))
    slope = (up - down) / (2 * step)
    np.testing.assert_allclose(_flat(pushed), slope, rtol=1e-6, atol=1e-7, equal_nan=False)
    got, want = _flat(pulled) @ _flat(tangents), slope @ _flat(cotangents)
    np.testing.assert_allclose(got.real, want.real, rtol=1e-6, atol=1e-7, equal_nan=False)


def gradient(f, *args):
    return jax.jit(mj.grad(f, config=STRICT))(*args)
