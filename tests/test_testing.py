"""check_rule passes what is right, and names each planted fault."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax.testing import check_rule

X, Y = np.array([0.3, -1.2, 0.7]), np.array([1.1, 0.4, -0.6])
OFF = 1 + 1e-4


def product(value=1, dx=1, dy=1, forward_dx=1, forward_dy=1, seen=lambda x: x, forward_seen=lambda x: x):
    """``sin(x) * y``, with factors by which each part of its rules is wrong."""
    f = mj.primitive(lambda x, y: jnp.sin(x) * y)
    mj.rrule(f)(lambda x, y: (value * f(x, y), lambda d: (dx * d * y * jnp.cos(seen(x)), dy * d * jnp.sin(x))))

    @mj.frule(f)
    def forward(xs, ts):
        return f(*xs), forward_dx * ts[0] * xs[1] * jnp.cos(forward_seen(xs[0])) + forward_dy * ts[1] * jnp.sin(xs[0])

    return f


def test_right_rules_pass_and_leave_the_precision_as_it_was():
    check_rule(product(), np.float32(X), np.float32(Y), reference=lambda x, y: np.sin(x) * y)
    assert jnp.zeros(()).dtype == np.float32


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"value": OFF}, "the value that reverse mode gives"),
        ({"dx": OFF}, "reverse mode by the adjoint identity, for argument 0"),
        ({"dy": np.array([1, OFF, 1])}, "reverse mode by the adjoint identity, for argument 1"),
        ({"forward_dy": OFF}, "forward mode against finite differences, for argument 1"),
        ({"dx": OFF, "forward_dx": OFF}, "forward and reverse mode against finite differences, for argument 0"),
        ({"dy": np.nan}, "the cotangent of argument 1 holds NaN"),
        ({"forward_dx": np.nan}, "forward mode .* holds NaN"),
        ({"dy": np.ones((2, 1))}, "reverse mode: it raised RuleError"),
        ({"seen": lax.stop_gradient}, "second order, forward over reverse, for argument 0"),
        ({"forward_seen": lax.stop_gradient}, "second order, reverse over forward, for argument 0"),
    ],
)
def test_a_planted_fault_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(product(**fault), X, Y)


@pytest.mark.parametrize(("scale", "size"), [(1e-12, 1), (1e12, 1), (1, 1e-7), (1, 1e6)])
def test_the_scale_of_arguments_and_results_does_not_matter(scale, size):
    def check(factor):
        f = lambda x, y: scale * product(dx=factor, forward_dx=factor)(x / size, y)
        check_rule(f, size * X, Y, order=1, vmap=False, quick=True)

    check(1)
    with pytest.raises(AssertionError, match="for argument 0"):
        check(OFF)


def test_a_weak_argument_is_not_hidden_by_a_strong_one():
    f = lambda tree: (1e4 * tree["strong"] ** 2 + product(dy=OFF)(X, tree["weak"])).sum()
    with pytest.raises(AssertionError, match=r"for argument 0\['weak'\]"):
        check_rule(f, {"strong": X, "weak": Y})


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.log(x + 1.2001),
        lambda x: jnp.abs(x - 0.30001),
        lambda x: jnp.sin(300 * x),
        lambda x: jax.nn.softmax(x).sum() - 1,
        jnp.floor,
    ],
    ids=["edge of the domain", "near a kink", "rapid", "constant by cancellation", "steps"],
)
def test_awkward_functions_pass(f):
    check_rule(f, X, quick=True)


def test_complex_pytree_and_static_arguments():
    def check(conjugate):
        square = mj.primitive(lambda z: z * z)
        mj.rrule(square)(lambda z: (square(z), lambda d: (2 * conjugate(z) * d,)))
        f = lambda tree, name, count: {name: square(tree["z"]) * tree["scale"] * count, "count": count}
        check_rule(f, {"z": X + 1j * Y, "scale": 0.5}, "key", 2, quick=True)

    check(lambda z: z)
    with pytest.raises(AssertionError, match=r"for argument 0\['z'\].*the result\['key'\]"):
        check(jnp.conj)


def test_a_rule_that_is_wrong_for_one_subset_of_arguments():
    f = product()

    @mj.staged_rrule(f)
    def build(sig):
        return (lambda x, y: (f(x, y), lambda d: (None, d * x))) if sig.active == (False, True) else None

    with pytest.raises(AssertionError, match="reverse mode with only argument 1 active"):
        check_rule(f, X, Y, order=1, vmap=False)


def on_host(forward=np.exp, times=np.multiply, method="sequential"):
    call = lambda function, *xs: jax.pure_callback(function, jax.typeof(xs[0]), *xs, vmap_method=method)
    f = mj.primitive(lambda x: call(forward, x))
    mj.rrule(f)(lambda x: (y := f(x), lambda d: (call(times, d, y),)))
    mj.frule(f)(lambda xs, ts: (y := f(*xs), call(np.multiply, ts[0], y)))
    return f


def test_callbacks_pass_at_first_order():
    check_rule(on_host(), np.resize(X, 3000), order=1)
    with pytest.raises(AssertionError, match="second order: pass order=1"):
        check_rule(on_host(), X)


def test_a_rule_that_mixes_the_examples_of_a_batch():
    f = on_host(times=lambda d, y: np.asarray(d) * np.asarray(y).reshape(-1, 3)[0], method="broadcast_all")
    with pytest.raises(AssertionError, match=r"reverse mode of vmap|vmap of reverse mode"):
        check_rule(f, X, order=1)


def test_a_function_that_differs_outside_jit():
    is_eager = lambda x: not isinstance(x, jax.core.Tracer)
    with pytest.raises(AssertionError, match="without jit"):
        check_rule(lambda x: x * (OFF if is_eager(x) else 1), X, order=1, vmap=False)


def test_a_pullback_that_spoils_what_it_saved():
    traces = itertools.count()
    f = mj.primitive(lambda x: 2 * x)

    @mj.rrule(f)
    def rule(x):
        slopes = itertools.repeat(2.0) if next(traces) == 0 else iter([2.0, 0.0])
        times = lambda d: next(slopes) * np.asarray(d)
        return f(x), lambda d: (jax.pure_callback(times, jax.typeof(d), d),)

    mj.frule(f)(lambda xs, ts: (f(*xs), f(*ts)))
    with pytest.raises(AssertionError, match="reuse of a pullback"):
        check_rule(f, X, order=1, vmap=False)


@pytest.mark.parametrize(
    ("f", "args", "options", "message"),
    [
        (jnp.log, (X,), {}, "the value: the result holds NaN"),
        (jnp.sin, (X,), {"reference": np.cos}, "against the reference"),
        (jnp.sin, (X,), {"reference": lambda x: np.sin(x)[None]}, "has shape"),
        (jnp.sin, (np.arange(3),), {}, "nothing to check"),
        (jnp.sin, (np.zeros(0),), {}, "nothing to check"),
        (jnp.argmax, (X,), {}, "nothing to check"),
        (lambda x: x + 1e12, (X,), {}, "too large beside their slopes"),
        (lambda x: x + jnp.sign(x), (np.zeros(1),), {}, "do not settle"),
        (lambda x: x if x[0] > 0 else -x, (X,), {}, "under jit"),
    ],
)
def test_it_never_passes_without_confirming_something(f, args, options, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(f, *args, **options)
