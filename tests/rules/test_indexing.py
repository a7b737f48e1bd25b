import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records import normal
from tests.rules.control.loops.oracle import agrees_with_jax

pytestmark = pytest.mark.usefixtures("x64")


def weighed(*arrays):
    return sum(jnp.vdot(jnp.sin(x), normal(*x.shape, seed=i)) for i, x in enumerate(arrays))


def test_static_slices_of_every_size():
    def f(x, y, z):
        tiny = [x[i % 5 : 5, 3 * i : 3 * i + 5 : 2] for i in range(18)]
        return weighed(*tiny, x[:, 1::2], x[2:2], y[:, 2:], y[:, :2], z[1:3], z[10:90:20], z[5:12:3])

    agrees_with_jax(f, normal(5, 70), normal(3, 5), normal(100))


@pytest.mark.usefixtures("without_native")
def test_many_small_slices_make_one_array():
    jaxpr = jax.make_jaxpr(mj.grad(lambda x: sum(jnp.sin(x[i : i + 3]).sum() for i in range(40))))(normal(999))
    assert sum(var.aval.shape == (999,) for eqn in equations(jaxpr) for var in eqn.outvars) <= 2


@pytest.mark.parametrize("size", [4, 20_000], ids=["dense", "sparse"])
def test_repeated_indices(size):
    few, many = np.array([[1, 3], [1, size], [-1, 3]]), np.arange(140) % 4

    def f(x, u, v):
        written = (getattr(x.at[i], op)(w) for op in ("set", "min", "max") for i, w in ((few, u), (many, v)))
        return weighed(*(y[np.array([0, 1, 3, -1])] for y in written))

    agrees_with_jax(f, normal(size, 2), normal(3, 2, 2), normal(140, 2))


@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_overlapping_windows_and_batching_axes(mode):
    numbers = lax.ScatterDimensionNumbers((0,), (), (1,), (0,), (1,))
    starts = np.array([[0, 4], [1, 9], [2, 3]])[..., None]

    def f(x, u):
        return weighed(
            *(op(x, starts, u, numbers, mode=mode) for op in (lax.scatter, lax.scatter_add, lax.scatter_mul))
        )

    x, u, dx, du = normal(2, 7), normal(3, 3, 2), normal(2, 7, seed=1), normal(3, 3, 2, seed=1)
    value_and_grad = jax.jit(mj.value_and_grad(f, (0, 1)))
    up, down = (value_and_grad(x + step * dx, u + step * du)[0] for step in (1e-6, -1e-6))
    value, gradient = value_and_grad(x, u)
    assert_same(value, jax.jit(f)(x, u), rtol=1e-12)
    assert_same(np.vdot(gradient[0], dx) + np.vdot(gradient[1], du), (up - down) / 2e-6, rtol=1e-7)


def test_ties_share_equally():
    f = lambda x, u: x.at[np.array([0, 0, 1, 1])].max(u).sum()
    dx, du = jax.jit(mj.grad(f, (0, 1)))(np.array([1.0, 0.0, 5.0]), np.array([1.0, 1.0, 2.0, 2.0]))
    assert_same((dx, du), (np.array([1 / 3, 0, 1]), np.array([1 / 3, 1 / 3, 0.5, 0.5])))


def test_hessian_of_a_product_with_two_zeros():
    f = lambda u: jax.ops.segment_prod(u, np.array([0, 1, 0, 0]), 2).sum()
    expected = np.zeros((4, 4))
    expected[0, 2] = expected[2, 0] = 5
    assert_same(jax.jit(mj.hessian(f))(np.array([0.0, 3.0, 0.0, 5.0])), expected)


def test_apply_runs_once_for_each_mention():
    x = np.array([0.3, 0.5, 0.7])
    f = lambda x: x.at[np.array([0, 2, 0])].apply(jnp.sin).sum() + x.at[1].apply(jnp.exp)[1]
    expected = np.array([np.cos(np.sin(0.3)) * np.cos(0.3), 1 + np.exp(0.5), np.cos(0.7)])
    assert_same(jax.jit(lambda x: [mj.grad(f)(x), mj.jacfwd(f)(x)])(x), [expected, expected])


def test_an_index_out_of_bounds_has_the_gradient_of_what_was_read():
    f = lambda x, i: x[i].sum() + 10 * x.at[i].get(mode="fill", fill_value=3.0).sum()
    assert_same(jax.jit(mj.grad(f))(np.ones(3), np.array([0, 8])), np.array([11.0, 0.0, 1.0]))


DISCARDS = {
    "slice": lambda y, i: y[1:],
    "dynamic slice": lambda y, i: lax.dynamic_slice(y, [i + 1], [2]),
    "gather": lambda y, i: y[i + np.array([2, 1])],
    "overwritten": lambda y, i: y.at[i].set(1.0),
    "overwritten window": lambda y, i: lax.dynamic_update_slice(y, np.ones(1), [i]),
    "dropped": lambda y, i: jnp.zeros(2).at[i + np.array([5, 0, 1])].add(y),
    "written first": lambda y, i: jnp.zeros(2).at[i + np.array([0, 0, 1])].set(y),
    "not the greatest": lambda y, i: jnp.zeros(2).at[i + np.array([0, 0, 1])].max(y),
}


def test_discarded_elements_do_not_touch_the_gradient():
    def gradients(x, i):
        return {name: mj.grad(lambda x, f=f: f(jnp.sqrt(x), i).sum())(x) for name, f in DISCARDS.items()}

    assert_same(jax.jit(gradients)(np.array([0.0, 1.0, 4.0]), 0), dict.fromkeys(DISCARDS, np.array([0, 0.5, 0.25])))


def test_reads_through_views_are_clamped_like_the_views():
    def f(a, i, j):
        return weighed(a[i][j], a.T[j, i], a.reshape(40, -1)[j, i], (a * jnp.exp(a))[i, j], a[3:][i, 2:][j])

    agrees_with_jax(f, np.stack([normal(20, 90)] * 3), np.array([2, -1, 99]), np.array([5, 400, -3]), batched=True)


def test_empty_arrays():
    none = np.zeros(0, int)
    f = lambda x, u: x[none].sum() + x.at[none].set(u).at[none].multiply(u).at[none].max(u).sum() + u[:0].sum()
    assert_same(jax.jit(mj.grad(f, (0, 1)))(np.ones(2), np.ones(0)), (np.ones(2), np.ones(0)))


def test_explicit_sharding():
    def f(table, ids):
        rows = table.at[ids].get(out_sharding=jax.P("x", None))
        step = lambda h, row: (jnp.sin(h) * rows + row[0], h[:, 1])
        h, ys = lax.scan(step, rows, table[:3])
        return lax.cond(ids.sum() > 0, lambda: h[:, 1:].sum(), lambda: ys.sum())

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        table, ids = jax.device_put((normal(5, 3), np.array([0, 4, 4, 1])), (jax.P(), jax.P("x")))
        assert_same(*jax.jit(lambda *args: (mj.grad(f)(*args), jax.grad(f)(*args)))(table, ids))
