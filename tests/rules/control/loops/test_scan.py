import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import mooncake_jax as mj
from mooncake_jax.target import Target, compiling_for
from tests.helpers import assert_same, equations
from tests.records import normal

from .oracle import agrees_with_jax, strategies

pytestmark = pytest.mark.usefixtures("x64")


def stacked_shapes(f, *args, **options):
    """Of the residuals of ``f``, the shapes of those that are not its arguments."""
    pullback = jax.eval_shape(lambda *args: mj.vjp(f, *args, **options)[1], *args)
    return sorted(leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.shape not in [x.shape for x in args])


def products_in_loops(f, *args):
    with compiling_for(Target("cpu")):
        jaxpr = jax.make_jaxpr(mj.grad(f, tuple(range(len(args)))))(*args)
    bodies = [eqn.params["jaxpr"] for eqn in equations(jaxpr) if eqn.primitive.name == "scan"]
    return [sum(eqn.primitive.name == "dot_general" for eqn in equations(body)) for body in bodies]


def test_cheap_ops_are_computed_again():
    f = lambda h, w: lax.scan(lambda h, _: (jnp.tanh(h @ w) * jnp.sin(h) + jnp.cos(h), None), h, length=200)[0]
    assert stacked_shapes(f, normal(4, 16), normal(16, 16)) == [(200, 4, 16)] * 2


@pytest.mark.parametrize("fast_rules", [True, False])
def test_nothing_invariant_is_stacked(fast_rules):
    def f(h, w):
        def step(i, state):
            h, same = state
            return lax.cond(i % 2, lambda: h * jnp.exp(w)[i % 2], lambda: h * jnp.linalg.norm(same)), same

        return lax.fori_loop(0, 200, step, (h, 2 * w))[0]

    shapes = stacked_shapes(f, normal(8), normal(9, 8), config=mj.Config(fast_rules=fast_rules))
    assert (200, 8) in shapes
    assert max(map(np.prod, shapes)) == 200 * 8


def separate(w, u, out, xs):
    def step(h, x):
        gate, candidate = jnp.split(x @ w + h @ u, 2, -1)
        h = jax.nn.sigmoid(gate) * h + jnp.tanh(candidate)
        return h, jnp.tanh(h @ out)

    return (lax.scan(step, jnp.zeros((4, 32)), xs, reverse=True)[1] ** 2).sum()


def joined(w, u, out, xs):
    """As Haiku and Flax spell a cell: one product, of arrays joined inside the loop."""

    def step(h, x):
        gates = jnp.concatenate([x, h], -1) @ jnp.concatenate([w, u])
        return jnp.where(x[:, :1] > -1, jnp.tanh(gates[:, :32]) * gates[:, 32:], h) / 2, None

    return (lax.scan(step, jnp.ones((4, 32)), xs, unroll=3)[0] @ out).sum()


def per_example(w, u, out, xs):
    """As Equinox does: weights on the left, and the batch by ``vmap``."""

    def run(xs):
        return lax.scan(lambda h, x: (jnp.tanh((w.T @ x + u.T @ h).reshape(2, 32).prod(0)), out.T @ h), out[:, 0], xs)

    return jnp.sin(jax.vmap(run, 1)(xs)[1]).sum()


@pytest.mark.parametrize("f", [separate, joined, per_example])
def test_only_the_recurrent_product_stays_in_the_loops(f):
    args = normal(8, 64) / 3, normal(32, 64) / 9, normal(32, 8) / 3, normal(70, 4, 8)
    assert products_in_loops(f, *args) == [1, 1]
    agrees_with_jax(f, *args)


def long_scan(h, w, xs, reverse=False):
    def step(state, x):
        count, h = state
        h = jnp.sin(h @ w + x * jnp.cos(count))
        return (count - 3, h), h[0]

    (_, h), ys = lax.scan(step, (5, h), xs, reverse=reverse)
    return h.sum() + (ys[2:] ** 2).sum()


@pytest.mark.parametrize(
    ("length", "reverse", "budget", "strategy"),
    [(60, False, 3000, "in blocks"), (61, True, 3000, "in blocks"), (61, True, 500, "as a while loop")],
)
def test_checkpoints_past_loop_memory(length, reverse, budget, strategy):
    f, config = lambda *args: long_scan(*args, reverse), mj.Config(loop_memory=budget)
    args = normal(8), normal(8, 8) / 4, normal(length, 8)
    assert strategy in strategies(f, *args, argnums=(0, 1, 2), config=config)
    assert 8 * sum(np.prod(shape) for shape in stacked_shapes(f, *args, config=config)) <= budget + 8 * 8 * length
    agrees_with_jax(f, *args, config=config)


def test_memory_grows_as_the_root_of_the_length():
    def temporary_bytes(length):
        f = lambda h: lax.scan(lambda h, _: (jnp.sin(h) * h, None), h, length=length)[0].sum()
        gradient = jax.jit(mj.grad(f, config=mj.Config(loop_memory=2**22)))
        return gradient.lower(normal(256)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10**6) < 1.1 * 2**22


def test_a_loop_that_cannot_fit_says_so():
    f = lambda h: lax.scan(lambda h, _: (jnp.sin(h), None), h, length=50)[0].sum()
    with pytest.raises(mj.LoopMemoryError, match=r"test_scan.py.*needs at least 3.125 KiB.*loop_memory is 1 KiB"):
        jax.eval_shape(mj.grad(f, config=mj.Config(loop_memory=1024)), normal(100))


@pytest.mark.parametrize("budget", [2**20, 160])
def test_effects_happen_once_and_in_order(budget):
    seen = []

    def step(h, i):
        def announced():
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
            return jnp.sin(h)

        return lax.cond(i % 2, announced, lambda: h * h), None

    f = lambda h: lax.scan(step, h, np.arange(40))[0]
    jax.block_until_ready(jax.jit(mj.grad(f, config=mj.Config(loop_memory=budget)))(0.5))
    jax.effects_barrier()
    assert seen == list(range(1, 40, 2))


def test_a_step_that_needs_an_effect_is_never_run_again():
    f = lambda h: lax.scan(
        lambda h, _: (h * io_callback(lambda: 2.0, jax.ShapeDtypeStruct((), float)), None), h, length=99
    )[0]
    with pytest.raises(mj.LoopMemoryError, match="io_callback in it cannot be run again"):
        jax.eval_shape(mj.grad(f, config=mj.Config(loop_memory=400)), 1.0)


def test_a_custom_pullback_sees_each_step():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1, 1),))
    f = lambda w: lax.fori_loop(0, 5, lambda _, total: total + 3 * clipped(2 * w).sum(), 0.0)
    assert_same(jax.jit(mj.grad(f))(np.ones(2)), np.full(2, 10.0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_gradient_is_summed_in_the_precision_of_its_parameter(dtype):
    def f(scale, bias, w):
        def step(_, x):
            x = (x * scale.astype(dtype)) @ jnp.eye(2, dtype=dtype)
            return None, (x @ w.astype(dtype) + bias.astype(dtype)).astype("float32")

        return lax.scan(step, None, jnp.full((4096, 1, 2), 32, dtype))[1].sum()

    gradient = jax.jit(mj.grad(f, (0, 1, 2)))(*(np.ones(shape, "float32") for shape in (2, (1, 2), (2, 2))))
    expected = np.full(2, 2.0**18), np.full((1, 2), 2.0**12), np.full((2, 2), 2.0**17)
    assert_same(gradient, tuple(map(np.float32, expected)))


def test_a_symbolic_length():
    def f(w, xs):
        h, ys = lax.scan(lambda h, x: (jnp.tanh(h @ jnp.sin(w) + x), h), w[0], xs, reverse=True)
        return h.sum() + lax.scan(lambda h, _: (jnp.sin(h), None), (ys**2).sum(), xs)[0]

    def with_ref(w, xs):
        total = jax.new_ref(0.0)
        lax.scan(lambda _, x: (jax.ref.addupdate(total, ..., x @ w @ x), None), None, xs)
        return total[...]

    def derivatives(engine):
        return lambda w, xs: [engine.grad(f, (0, 1))(w, xs), engine.jvp(f, (w, xs), (w, xs))]

    args = normal(3, 3), normal(5, 3)
    shapes = args[0], jax.ShapeDtypeStruct(jax.export.symbolic_shape("steps, 3"), float)
    exported = lambda f: jax.export.export(jax.jit(f))(*shapes).call(*args)
    assert_same(exported(derivatives(mj)), jax.jit(derivatives(jax))(*args))
    assert_same(exported(mj.grad(with_ref)), args[1].T @ args[1])


def test_no_steps():
    def f(h, w, xs):
        root = jnp.sqrt(w)
        h, ys = lax.scan(lambda h, x: (h * root + x, h), h, xs)
        return 3 * h + ys.sum()

    args = 2.0, 0.0, np.zeros(0)
    assert_same(jax.jit(mj.grad(f, (0, 1, 2)))(*args), (3.0, 0.0, np.zeros(0)))
    assert_same(jax.jit(mj.jacfwd(f))(*args), 3.0)


def test_masks_pass_in_round_and_out():
    def f(x, xs):
        unused_last_carry = lax.scan(lambda h, _: (jnp.sqrt(h - 2), h), x[1] + 2, length=3)[1]
        unused_element = lax.scan(lambda h, _: (jnp.sqrt(h), None), x, length=2)[0][1]
        unused_step = lax.scan(lambda _, x: (None, 2 * x), None, jnp.sqrt(xs))[1][1]
        return unused_last_carry[1] + unused_element + unused_step + unused_last_carry[0]

    dx, dxs = jax.jit(mj.grad(f, (0, 1)))(np.array([-1.0, 16.0]), np.array([0.0, 4.0]))
    assert_same((dx, dxs), (np.array([0, 1 / 8 + 1 / 32 + 1]), np.array([0, 0.5])))


def test_random_keys_and_maxima_in_the_body():
    def f(h, w):
        def step(state, _):
            key, h = state
            key, used = jax.random.split(key)
            return (key, (h[:, None] * w + jax.random.normal(used, w.shape) * h).max(0) / 3), None

        return lax.scan(step, (jax.random.key(0), h), length=4)[0][1].sum()

    agrees_with_jax(f, normal(5), normal(5, 5))


def test_jax_differentiates_the_gradient():
    args = normal(8, 64) / 3, normal(32, 64) / 9, normal(32, 8) / 3, normal(70, 4, 8)

    def second(engine):
        return jax.grad(lambda *args: (engine.grad(separate, 1)(*args) ** 2).sum())(*args)

    assert_same(*jax.jit(lambda: (second(mj), second(jax)))(), rtol=1e-9)


def test_building_is_not_exponential_in_depth():
    def nested(depth, x):
        if not depth:
            return jnp.sin(x)
        inner = lambda x: nested(depth - 1, x * x[0])
        if depth % 3 == 0:
            return lax.cond(x[0] > 0, inner, jnp.cos, x)
        return lax.fori_loop(0, 2 if depth % 3 == 1 else x[1].astype(int), lambda _, x: inner(x), x)

    def size(depth):
        return len(list(equations(jax.make_jaxpr(mj.grad(lambda x: nested(depth, x)[0]))(normal(2)))))

    assert size(6) < 4 * size(3)
