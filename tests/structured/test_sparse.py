import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.ode import odeint
from jax.experimental.sparse import BCOO
from jax.flatten_util import ravel_pytree

import mooncake_jax as mj
from mooncake_jax.interpreters.sparsity.colouring import coloured, coloured_by_symmetry
from tests.helpers import assert_same
from tests.records import normal

pytestmark = pytest.mark.usefixtures("x64")
X = normal(12)


def chain(x):
    return jnp.sin(x[1:] * x[:-1]) + x[1:] ** 2


def bordered(x):
    return jnp.append(chain(x) * x[0], (x**3).sum())


def energy(x):
    return bordered(x).sum()


@pytest.mark.parametrize("seed", range(12))
def test_each_entry_can_be_read_from_the_passes(seed):
    rng = np.random.default_rng(seed)
    square = rng.normal(size=(30, 30)) * (rng.random((30, 30)) < 0.02 * seed)
    square[: seed % 3], square[:, : seed % 2] = 1.5, 2.5
    for matrix, colour in [(square[: 20 + seed], coloured), (square + square.T, coloured_by_symmetry)]:
        found = colour(scipy.sparse.csr_array(matrix != 0))
        seeds = [np.arange(count)[:, None] == each for count, each in zip(found.passes, (found.columns, found.rows))]
        results = np.append(seeds[0] @ matrix.T, seeds[1] @ matrix)
        np.testing.assert_array_equal(results[found.sources], matrix[matrix != 0])


@pytest.mark.parametrize(
    ("f", "passes"),
    [(chain, (2, 0)), (bordered, (3, 1)), (lambda x: x.reshape(2, -1).sum(1), (0, 1)), (energy, (4, 0))],
)
def test_few_passes_and_the_dense_matrix(f, passes):
    ours, theirs = (mj.sparse_hessian, jax.hessian) if f is energy else (mj.sparse_jacobian, jax.jacfwd)
    found = mj.explain(f, np.zeros(300), sparse=True).sparsity.passes
    assert found == passes
    for matrix in (ours(f)(X), jax.jit(ours(f))(X), jax.jit(ours(f, config=mj.Config(chunk_size=1)))(X)):
        assert isinstance(matrix, BCOO) and matrix.indices_sorted and matrix.unique_indices
        assert (np.diff(np.ravel_multi_index(np.asarray(matrix.indices).T, matrix.shape)) > 0).all()
        assert_same(matrix.todense(), theirs(f)(X), 1e-12, 1e-12)


def test_pytrees_other_arguments_and_aux():
    def f(p, name, q, *, scale):
        return {"b": chain(p["x"]) * q, "a": (jnp.arange(2), p["y"].astype(float) * scale)}, name

    p = {"x": X, "y": np.float32([[1, 2], [3, 4]])}
    matrix, aux = mj.sparse_jacobian(f, (0, 2), has_aux=True)(p, "kept", 1.5, scale=np.zeros(()) + 2)
    flat, unravel = ravel_pytree((p, 1.5))
    expected = jax.jacfwd(lambda v: ravel_pytree(f(unravel(v)[0], "", unravel(v)[1], scale=2)[0])[0])(flat)
    assert aux == "kept"
    assert_same(matrix.todense(), expected, 1e-12, 1e-12)


def test_complex_results_constants_and_nothing():
    f = lambda x: jnp.exp(1j * chain(x))
    assert_same(mj.sparse_jacobian(f)(X).todense(), jax.jacfwd(f)(X), 1e-12, 1e-12)
    assert mj.sparse_hessian(jnp.sum)(X).nse == 0
    assert mj.sparse_jacobian(jnp.sin)(np.zeros(0)).shape == (0, 0)


def test_under_vmap_and_further_derivatives():
    batch = np.stack([X, -2 * X])
    assert_same(jax.vmap(mj.sparse_jacobian(bordered))(batch).todense(), jax.vmap(jax.jacfwd(bordered))(batch))
    expected = jax.grad(lambda x: (jax.hessian(energy)(x) ** 2).sum())(X)
    for ad in (mj, jax):
        assert_same(jax.jit(ad.grad(lambda x: (mj.sparse_hessian(energy)(x).data ** 2).sum()))(X), expected)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csc_matrix, BCOO.fromdense])
def test_a_given_pattern(convert):
    lookup = lambda x, at: chain(x[at])  # its indices are data, so the pattern that is found is dense
    matrix = jax.jit(mj.sparse_jacobian(lookup, sparsity=convert(np.eye(11, 12) + np.eye(11, 12, 1))))(X, np.arange(12))
    assert matrix.nse == 22
    assert_same(matrix.todense(), jax.jacfwd(chain)(X))
    hessian = jax.hessian(energy)(X)
    assert_same(mj.sparse_hessian(energy, sparsity=convert(np.triu(hessian)))(X).todense(), hessian)


def test_caches():
    value, matrix = mj.prepare_jacobian_cache(bordered, X, sparse=True)(-X)
    assert_same((value, matrix.todense()), (bordered(-X), jax.jacfwd(bordered)(-X)))
    cache = mj.prepare_hessian_cache(lambda s, x: (s * energy(x), x[0]), 0.0, X, argnums=1, has_aux=True, sparse=True)
    value, gradient, matrix = cache(1.0, X)
    assert_same((value, gradient, matrix.todense()), ((energy(X), X[0]), jax.grad(energy)(X), jax.hessian(energy)(X)))


def test_a_rule_that_is_no_gradient_has_its_skew_hessian():
    @jax.custom_jvp
    def f(x):
        return x.sum()

    f.defjvp(lambda p, t: (f(*p), (jnp.roll(p[0], 1) ** 2 * t[0]).sum()))
    assert_same(mj.sparse_hessian(f)(X).todense(), jax.hessian(f)(X))


def test_a_pullback_by_callback_is_used_for_every_row():
    @jax.custom_vjp
    def total(x):
        return x.sum()

    spread = lambda c: jax.pure_callback(lambda c: np.full(3, c), X[:3], c, vmap_method="sequential")
    total.defvjp(lambda x: (total(x), None), lambda _, c: (spread(c),))
    matrix = mj.sparse_jacobian(lambda x: jnp.append(chain(x), total(x[:3])))(X)
    assert matrix.nse == 25
    assert_same(matrix.todense(), jax.jacfwd(lambda x: jnp.append(chain(x), x[:3].sum()))(X))


def test_an_effect_happens_once():
    seen = []
    f = lambda x: (jax.debug.callback(seen.append, x[0]), bordered(x))[1]
    jax.jit(mj.sparse_jacobian(f))(normal(40)).data.block_until_ready()
    jax.effects_barrier()
    assert len(seen) == 1


def test_a_grid_is_one_native_kernel():
    f = lambda u: jnp.exp(u) + jnp.roll(u, 1, 0) - jnp.roll(u, 1, 1) * u
    matrix, u, v = jax.jit(mj.sparse_jacobian(f)), normal(60, 70), normal(60, 70, seed=1)
    assert matrix.lower(u).as_text().count("custom_call @mooncake_") == 1
    assert_same(matrix(u) @ v.ravel(), jax.jvp(f, (u,), (v,))[1].ravel(), 1e-12, 1e-12)


def test_mistakes():
    with pytest.raises(ValueError, match=r"shape \(11, 12\)"):
        mj.sparse_jacobian(chain, sparsity=np.eye(12))(X)
    with pytest.raises(TypeError, match="known when the function is traced"):
        jax.jit(lambda s: mj.sparse_jacobian(jnp.sin, sparsity=s)(X))(np.eye(12))
    with pytest.raises(TypeError, match="real floating-point"):
        mj.sparse_jacobian(chain)(np.arange(3))
    with pytest.raises(TypeError, match="scalar-output"):
        mj.sparse_hessian(chain)(X)


def test_a_custom_gradient_may_be_skew():
    product = jax.custom_gradient(lambda a, b: (a * b, lambda g: (g * b, 0 * g)))
    assert mj.sparse_hessian(lambda x: product(*x))(np.ones(2)).todense().tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("sparsity", [None, np.eye(3)])
def test_odeint_which_has_no_forward_mode(sparsity):
    f = lambda y: odeint(lambda y, t: -y, y, jnp.arange(2.0))[1]
    assert_same(jax.jit(mj.sparse_jacobian(f, sparsity=sparsity))(X[:3]).todense(), np.eye(3) / np.e, 1e-6)


def test_python_numbers_and_masks_among_the_other_arguments():
    matrix = mj.sparse_jacobian(lambda x, mask, a: x[mask] * (a if a > 0 else 1))(X, X > 0, 0.5)
    assert_same(matrix.todense(), np.eye(12)[X > 0] / 2)
