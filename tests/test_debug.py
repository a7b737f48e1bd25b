"""Config(debug=True) says where a NaN or infinity began, and errors show the user's code."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import mooncake_jax as mj
from mooncake_jax import _compat
from tests.helpers import assert_same, equations

DEBUG = mj.Config(debug=True)
GOOD, ZERO, NEGATIVE = np.float32([1, 4, 9]), np.float32([1, 0, 9]), np.float32([1, 4, -1])


@pytest.fixture
def fails_under_jit():
    yield
    _compat.forget_failed_callbacks()


def roots(x):
    y = jnp.sqrt(x)
    return jnp.sin(y).sum()


def at(op, function, offset):
    """How a message names the op on this line of the function."""
    return rf"at {op} at \S*test_debug.py:{function.__code__.co_firstlineno + offset} "


def message(f, *args):
    with pytest.raises(mj.NonFiniteError) as caught:
        mj.grad(f, config=DEBUG)(*args)
    return str(caught.value)


def raises(pattern, error=mj.NonFiniteError):
    return pytest.raises(error, match=pattern)


ONE = np.float32(1)
TRANSFORMS = {
    "grad": lambda f, config: mj.grad(f, config=config),
    "vjp": lambda f, config: lambda x: mj.vjp(f, x, config=config)[1](ONE),
    "jvp": lambda f, config: lambda x: mj.jvp(f, (x,), (GOOD,), config=config),
    "linearize": lambda f, config: lambda x: mj.linearize(f, x, config=config)[1](GOOD),
    "jacrev": lambda f, config: mj.jacrev(f, config=config),
    "jacfwd in chunks": lambda f, config: mj.jacfwd(f, config=mj.Config(debug=config.debug, chunk_size=2)),
    "hessian": lambda f, config: mj.hessian(f, config=config),
    "differentiable": lambda f, config: jax.grad(mj.differentiable(f, config)),
    "gradient cache": lambda f, config: mj.prepare_gradient_cache(f, GOOD, config=config),
    "hessian cache": lambda f, config: mj.prepare_hessian_cache(f, GOOD, config=config),
    "reusing cache": lambda f, config: mj.prepare_gradient_cache(
        f, GOOD, config=mj.Config(debug=config.debug, reuse_buffers=True)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_names_the_pass_the_op_and_the_line(name):
    derivative = TRANSFORMS[name](roots, DEBUG)
    with raises(rf"began in the forward pass, {at('sqrt', roots, 1)}.*gave NaN at \[2\] .*\(-1.0\)"):
        derivative(NEGATIVE)
    which = "tangent" if name in ("jvp", "linearize", "jacfwd in chunks") else "reverse"
    with raises(rf"began in the [\w -]*{which} pass, {at('sqrt', roots, 1)}"):
        derivative(ZERO)
    jax.effects_barrier()  # the failure is not reported again
    assert_same(derivative(GOOD), TRANSFORMS[name](roots, mj.Config())(GOOD))


@jax.enable_x64()
def test_under_jit_and_vmap_the_message_is_inside_jaxs_error(fails_under_jit):
    def f(x, key):
        return roots(x * jax.random.uniform(key) + 1e-300)

    gradients = jax.jit(jax.vmap(mj.grad(f, config=DEBUG), (0, None)))
    with raises(rf"{at('sqrt', roots, 1)}.*example \[1\] of a vmap", (jax.errors.JaxRuntimeError, ValueError)):
        jax.block_until_ready(gradients(np.float64([ZERO, NEGATIVE]), jax.random.key(0)))
    assert np.isfinite(gradients(np.float64([ZERO, GOOD]), jax.random.key(0))).all()


def test_a_value_that_grad_drops_is_checked_under_jit_too(fails_under_jit):
    with raises("the value is NaN", (jax.errors.JaxRuntimeError, ValueError)):
        jax.block_until_ready(jax.jit(mj.grad(jnp.log, config=DEBUG))(-1.0))


def test_harmless_masks_and_discarded_elements_are_not_blamed():
    def f(x):
        logits = jnp.where(x > 2, x, -jnp.inf)
        first = jnp.sqrt(x - 2)
        second = jnp.log(5 - x)
        return jax.nn.softmax(logits)[1] + (first + second)[1:].sum()

    assert np.isfinite(mj.grad(f, config=DEBUG)(np.float32([1, 3, 4]))).all()
    with raises(at("log", f, 3) + r".*NaN at \[2\]"):
        mj.grad(f, config=DEBUG)(GOOD)


def test_an_infinity_that_becomes_nan_names_both_places():
    def f(x):
        logs = jnp.log(x)
        return (x * logs).sum()

    with raises(rf"began in the forward pass, {at('log', f, 1)}.*-inf.*became NaN .*{at('mul', f, 2)}"):
        mj.grad(f, config=DEBUG)(ZERO)


def test_arguments_constants_and_cotangents_can_be_the_origin():
    with raises(r"began in argument 1\['w'\], which is NaN at \[1\]"):
        mj.grad(lambda _, p: p["w"].sum(), 1, config=DEBUG)(0, {"w": np.float32([0, np.nan])})
    assert "began in a constant, which is inf" in message(lambda x: (x * np.float32([1, 1, np.inf])).sum(), GOOD)
    with raises("began in the cotangent that was given"):
        mj.vjp(jnp.sin, ONE, config=DEBUG)[1](np.float32(np.nan))


def countdown(h, step):
    return h - step, jnp.sqrt(h)


@pytest.mark.parametrize(("start", "which", "iteration"), [(40.5, "forward", 41), (40.0, "reverse", 40)])
def test_the_iteration_of_a_scan(start, which, iteration):
    f = lambda h: jax.jit(lambda h: lax.scan(countdown, h, np.ones(iteration + 1, "f"))[1].sum())(h)
    with raises(rf"{which} pass, {at('sqrt', countdown, 1)}.*in iteration {iteration} \(from 0\) of the scan"):
        mj.grad(f, config=DEBUG)(start)


def test_the_iterations_of_nested_loops_through_a_branch():
    def f(h):
        def inner(h):
            return lax.scan(lambda h, _: lax.cond(h < 1, countdown, lambda h, s: (h - s, h), h, 1.0), h, length=3)

        step = lambda s: (s[0] + 1, inner(s[1])[0], s[2] + inner(s[1])[1].sum())
        return lax.while_loop(lambda s: s[0] < 4, step, (0, h, 0.0))[2]

    with raises(r"sqrt.*iteration 1 \(from 0\) of the scan.*iteration 2 \(from 0\) of the while"):
        mj.jvp(f, (6.5,), (1.0,), config=DEBUG)


def test_the_iteration_deep_in_a_long_loop():
    def step(state):
        return state[0] - 1, state[1] + jnp.log(state[0])

    f = lambda start: lax.while_loop(lambda state: state[0] > -5e4, step, (start, 0.0))[1]
    with raises(rf"{at('log', step, 1)}.*in iteration 123456 \(from 0\) of the while"):
        mj.jvp(f, (123455.5,), (1.0,), config=DEBUG)


def test_a_reversed_scan_counts_by_position():
    f = lambda xs: lax.scan(lambda total, x: (total + jnp.log(x), total), 0.0, xs, reverse=True)[1][0]
    assert "iteration 35 " in message(f, np.float32(np.arange(40) != 35))


def test_a_rule_is_blamed_under_its_primitives_name():
    @mj.primitive
    def harmless(x):
        return x

    mj.rrule(harmless)(lambda x: (x, lambda dy: (dy / (x - x),)))
    assert "reverse pass, at harmless at" in message(harmless, 1.0)


def test_replaying_repeats_no_effect():
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x[0])
        return roots(x)

    assert "sqrt" in message(f, NEGATIVE)
    read = lambda: jax.experimental.io_callback(lambda: seen.append(2) or ONE, jax.typeof(ONE))
    assert "would repeat the effect of io_callback" in message(lambda x: roots(x * read()), NEGATIVE)
    jax.effects_barrier()
    assert seen == [1, 2]


@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "shard_map"])
def test_a_fault_on_one_device_stops_them_all(manual, fails_under_jit):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows, gradient = PartitionSpec("i"), mj.grad(lambda x: roots(2 * x), config=DEBUG)
    summed = lambda x: lax.psum(gradient(x).sum(), "i")
    total = jax.shard_map(summed, mesh=mesh, in_specs=rows, out_specs=PartitionSpec())
    total = jax.jit(total if manual else lambda x: gradient(x).sum())
    placed = lambda x: jax.device_put(np.stack([GOOD, x]), NamedSharding(mesh, rows))
    for bad, which in [(NEGATIVE, "forward"), (ZERO, "reverse")]:
        with raises(f"{which} pass, {at('sqrt', roots, 1)}", (jax.errors.JaxRuntimeError, ValueError)):
            jax.block_until_ready(total(placed(bad)))
    assert_same(total(placed(GOOD)), 2 * np.sum(np.cos(np.sqrt(2 * GOOD)) / np.sqrt(2 * GOOD)))


def test_with_debug_off_nothing_is_added():
    names = {eqn.primitive.name for eqn in equations(jax.make_jaxpr(mj.grad(roots))(GOOD))}
    assert not any(name.startswith("mooncake") or name == "is_finite" for name in names - {"mooncake_native"})
    assert len(jax.tree.leaves(mj.vjp(jnp.exp, GOOD)[1])) == 1


def failing_function(x):
    raise KeyError("mine")


def with_failing_pullback():
    f = mj.primitive(lambda x: x)
    mj.rrule(f)(lambda x: (x, failing_function))
    return f


@pytest.mark.parametrize("make", [lambda: failing_function, with_failing_pullback], ids=["function", "rule"])
@pytest.mark.parametrize(
    "run",
    [
        lambda f: mj.grad(f)(1.0),
        lambda f: mj.jacfwd(jax.jit(f))(1.0),
        lambda f: mj.prepare_pullback_cache(f, 1.0),
        lambda f: jax.grad(mj.differentiable(f))(1.0),
    ],
)
def test_an_error_shows_the_users_frames_and_leaves_the_library_usable(make, run):
    with pytest.raises(KeyError, match="mine") as caught:
        run(make())
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert frames[-1].name == "failing_function"
    assert sum("mooncake_jax" in frame.filename for frame in frames) <= 1
    assert mj.grad(lambda x: x * x)(3.0) == 6
