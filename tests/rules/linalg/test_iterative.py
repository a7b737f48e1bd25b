"""``cg``, ``gmres`` and ``bicgstab``, against dense solves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

import mooncake_jax as mj
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("x64")

N = 24
RNG = np.random.default_rng(0)
B, C = RNG.standard_normal((2, N))
POSITIVE = np.diag(np.linspace(2.5, 40, N)) - np.eye(N, k=1) - np.eye(N, k=-1)
UPWIND = 2.05 * np.eye(N) - 1.9 * np.eye(N, k=-1) - 0.1 * np.eye(N, k=1)
SOLVERS = {
    "cg": (cg, POSITIVE),
    "bicgstab": (bicgstab, UPWIND),
    "gmres": (functools.partial(gmres, restart=6), UPWIND),
    "incremental gmres": (functools.partial(gmres, restart=6, solve_method="incremental"), UPWIND),
}


def each_solver(*names):
    return pytest.mark.parametrize(("solver", "a"), [SOLVERS[name] for name in names], ids=names)


def assert_close(got, want, tolerance=1e-8):
    jax.tree.map(lambda x, y: assert_same(x, y, 0, tolerance * np.abs(y).max()), got, want)


def near_inverse(a):
    """Exact enough for a few steps to do, and one-sided unless ``a`` is Hermitian."""
    return np.linalg.inv(a + 0.1 * np.eye(N) if np.allclose(a, a.conj().T) else np.tril(a))


@each_solver("cg", "bicgstab", "gmres")
def test_derivatives_take_no_start_or_absolute_tolerance_from_the_solve(solver, a):
    solve = lambda b: solver(a, b, x0=1e4 * np.linalg.solve(a, B), tol=1e-12, atol=1e-7)[0]

    @jax.jit
    def both_modes(b, seed):
        return mj.jvp(solve, (b,), (seed,))[1], mj.vjp(solve, b)[1](seed)[0]

    for b in (1e4 * B, 0 * B):
        for scale in (1e-200, 1e-9, 1, 1e200):
            assert_close(both_modes(b, scale * C), (np.linalg.solve(a, scale * C), np.linalg.solve(a.T, scale * C)))
    assert not np.any(both_modes(B, 0 * C))
    assert np.isnan(both_modes(B, np.where(C > 1, np.nan, C))).all()


@each_solver("cg", "bicgstab", "incremental gmres")
def test_complex_pytrees_with_a_transposed_preconditioner(solver, a):
    phases = np.exp(1j * np.arange(N) ** 2)
    a = phases[:, None] * a * phases.conj()
    pack, unpack = (lambda x: {"u": x[:20].reshape(4, 5), "v": x[20:]}), lambda x: jnp.append(x["u"], x["v"])

    def solve(a, m, b):
        apply, precondition = (lambda x, matrix=matrix: pack(matrix @ unpack(x)) for matrix in (a, m))
        return unpack(solver(apply, pack(b), M=precondition, tol=1e-11, maxiter=3 if "gmres" in str(solver) else 9)[0])

    pull = lambda ad, f: jax.jit(lambda *args: ad.vjp(f, *args)[1](C * phases))(a, near_inverse(a), B + 1j * C)
    assert_close(pull(mj, solve), pull(jax, lambda a, m, b: jnp.linalg.solve(a, b)))


@each_solver("cg", "bicgstab", "gmres")
def test_mapped_systems_have_their_own_scales_and_preconditioners(solver, a):
    matrices = np.stack([a, a.T])
    inverses, rhs = np.stack([near_inverse(a), near_inverse(a).T]), np.stack([B, C, B + C], 1)
    scales = np.array([[1e-30, 1.0], [1e30, 0.0], [1e-9, 1e9]])[..., None]
    one = lambda a, m, b: solver(a, b, M=m, tol=1e-11, atol=1e-11, maxiter=3 if "gmres" in str(solver) else 9)[0]
    solve = lambda b: jax.vmap(jax.vmap(one), (None, None, 1))(matrices, inverses, b)
    (found,) = jax.jit(lambda b: mj.vjp(solve, b)[1](scales * C))(np.stack([rhs.T, rhs.T]))
    expected = scales * np.linalg.solve(matrices.mT, C)
    assert_same(found.swapaxes(0, 1), expected, 1e-6, 0)


@each_solver("cg", "bicgstab")
def test_second_order_by_a_parameter_of_the_operator(solver, a):
    def loss(solve, p):
        return 1e-12 * jnp.sin(solve(p, B * p)) @ C

    options = {"M": near_inverse(a), "tol": 1e-12, "atol": 1e-12}
    iterative = functools.partial(loss, lambda p, b: solver(lambda x: a @ x + p * x, b, C, **options)[0])
    library_call = functools.partial(loss, lambda p, b: jnp.linalg.solve(a + p * np.eye(N), b))
    expected = jax.jit(jax.hessian(library_call))(0.3)
    second = mj.hessian(iterative) if solver is cg else mj.grad(mj.grad(iterative))
    assert_close(jax.jit(second)(0.3), expected)


@each_solver("cg", "gmres")
def test_on_a_tangent(solver, a):
    def root(p):
        solve = lambda residual, x: lax.fori_loop(0, 9, lambda _, x: x - jnp.linalg.solve(a, residual(x)), x)
        tangent_solve = lambda apply, t: solver(apply, t, x0=t, tol=1e-12, atol=1e-9)[0]
        return 1e-12 * lax.custom_root(lambda x: a @ x - p, 0 * B, solve, tangent_solve) @ C

    @mj.primitive
    def inverse(b):
        return jnp.linalg.solve(a, b)

    mj.frule(inverse)(lambda bs, ts: (inverse(*bs), solver(a, *ts, tol=1e-12, M=near_inverse(a))[0]))
    expected = np.linalg.solve(a.T, C)
    assert_close(jax.jit(mj.grad(root))(B), 1e-12 * expected)
    assert_close(jax.jit(mj.grad(lambda b: inverse(b) @ C))(B), expected)


def test_a_transposed_preconditioner_outside_jit():
    loss = lambda b: gmres(UPWIND, b, M=near_inverse(UPWIND), tol=1e-10, restart=5, maxiter=4)[0] @ C
    assert_close(mj.grad(loss)(B), np.linalg.solve(UPWIND.T, C))


def test_an_operator_that_depends_on_the_tangent_is_refused():
    f = jax.custom_jvp(lambda b: b)
    f.defjvp(lambda bs, ts: (bs[0], gmres(lambda x: ts[0] * x, ts[0])[0]))
    with pytest.raises(mj.RuleError, match="linear"):
        mj.grad(lambda b: f(b).sum())(B)


def test_bicgstab_goes_on_after_a_breakdown():
    a = 2 * np.eye(N) - np.eye(N, k=-1)
    assert_close(mj.grad(lambda b: bicgstab(a, b, tol=1e-12)[0][-1])(B), np.linalg.inv(a)[-1])


def test_a_preconditioner_that_cannot_be_transposed_is_used_as_it_is():
    jacobi = lambda x: jax.pure_callback(lambda x: x / 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    assert_close(mj.grad(lambda b: gmres(UPWIND, b, tol=1e-12, M=jacobi)[0] @ C)(B), np.linalg.solve(UPWIND.T, C))


@each_solver("bicgstab", "gmres")
def test_a_cut_off_iteration_agrees_with_jax(solver, a):
    loss = lambda b: solver(a.astype(np.float32), b, maxiter=2)[0] @ C.astype(np.float32)
    b = B.astype(np.float32)
    assert_close(jax.jit(mj.grad(loss))(b), jax.jit(jax.grad(loss))(b), 1e-3)


def test_systems_that_are_spread_over_devices_stay_there():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    rhs = jax.device_put(np.stack([B, C]), jax.NamedSharding(mesh, jax.P("d")))
    loss = lambda b: (jax.vmap(lambda b: cg(POSITIVE, b)[0])(b) ** 2).sum()
    assert "all-gather" not in jax.jit(mj.grad(loss)).lower(rhs).compile().as_text()


@each_solver("cg", "bicgstab", "gmres")
def test_a_tolerance_of_zero_in_float32(solver, a):
    loss = lambda b: solver(a.astype(np.float32), b, tol=0, atol=1e-3)[0] @ np.float32(1e-6 * C)
    assert_close(jax.jit(mj.grad(loss))(np.float32(B)), np.float32(np.linalg.solve(a.T, 1e-6 * C)), 1e-4)


@each_solver("cg", "gmres")
def test_a_singular_operator_with_consistent_systems(solver, a):
    laplacian = lambda x: 2 * x - jnp.roll(x, 1) - jnp.roll(x, -1)
    loss = lambda b: jnp.diff(solver(laplacian, b - b.mean(), tol=0, atol=1e-4)[0]) @ np.float32(C[1:])
    expected = np.linalg.pinv(jax.vmap(laplacian)(np.eye(N))) @ np.diff(np.eye(N), axis=0).T @ C[1:]
    assert_close(jax.jit(mj.grad(loss))(np.float32(B)), np.float32(expected), 1e-4)


def test_a_symbolic_number_of_systems():
    loss = lambda b: (jax.vmap(lambda b: cg(POSITIVE, b)[0])(b) ** 2).sum()
    rhs = jnp.stack([B, C])
    shaped = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {len(B)}"), rhs.dtype)
    assert_close(jax.export.export(jax.jit(mj.grad(loss)))(shaped).call(rhs), jax.grad(loss)(rhs), 1e-3)
