"""The transforms as drop-in replacements: whatever JAX's return or raise, ours do."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import mooncake_jax as mj
from tests.helpers import assert_same

X = jnp.array([0.3, -0.7, 1.1])
TREE = {"a": X, "b": (2.0, jnp.ones((2, 1)))}
Z = jnp.array([0.3 + 1j, -0.7 + 0.2j])
INT = jnp.arange(3)
NO_TANGENT = np.zeros(3, jax.dtypes.float0)


def scalar(tree, x, scale=1.0):
    return scale * jnp.sum(jnp.sin(tree["a"] * x) * tree["b"][0] * tree["b"][1])


def structured(tree, x):
    return {"y": jnp.outer(tree["a"], jnp.cos(x))[:2], "z": (tree["b"][0] * x[0], jnp.ones(2))}


CALLS = {
    "pytree": lambda ad: ad.grad(scalar)(TREE, X),
    "argnums": lambda ad: ad.value_and_grad(scalar, (1, 0))(TREE, X, scale=3.0),
    "argnums list": lambda ad: ad.grad(scalar, [1])(TREE, X),
    "negative argnums": lambda ad: ad.grad(scalar, -1)(TREE, X),
    "aux": lambda ad: ad.value_and_grad(lambda x: (x @ x, {"n": x > 0, "x": x}), has_aux=True)(X),
    "python scalar": lambda ad: ad.value_and_grad(jnp.sin)(1.0),
    "numpy": lambda ad: ad.grad(lambda x: (x * x).sum())(np.arange(3.0)),
    "identity": lambda ad: ad.value_and_grad(lambda x: x)(X[0]),
    "constant": lambda ad: ad.value_and_grad(lambda x: jnp.float32(3))(X),
    "empty": lambda ad: ad.grad(lambda x: jnp.sin(x).sum())(jnp.zeros((0, 2))),
    "no leaves": lambda ad: ad.grad(lambda nothing: X.sum())({}),
    "half": lambda ad: ad.grad(lambda x: jnp.sum(x.astype("float32") ** 2))(X.astype("bfloat16")),
    "allow_int": lambda ad: ad.grad(lambda n, x: (n * x).sum(), (0, 1), allow_int=True)(INT, X),
    "complex to real": lambda ad: ad.grad(lambda z: jnp.abs(z * z + z.conj()).sum())(Z),
    "holomorphic": lambda ad: ad.grad(lambda z: jnp.sin(z).sum(), holomorphic=True)(Z),
    "kinks": lambda ad: ad.grad(lambda x: (jnp.maximum(x, 0) + 3 * abs(x) + 9 * x.clip(0, 1) + x.max()).sum())(0 * X),
    "vjp": lambda ad: ad.vjp(structured, TREE, X)[1](structured(TREE, X)),
    "vjp of ints": lambda ad: ad.vjp(lambda x, n: (x * n, n + 1), X, INT)[1]((X, NO_TANGENT)),
    "vjp aux": lambda ad: ad.vjp(lambda x: (x, 2 * x), X, has_aux=True)[::2],
    "jvp": lambda ad: ad.jvp(structured, (TREE, X), (TREE, X)),
    "jvp of ints": lambda ad: ad.jvp(lambda x, n: (x * n, n + 1), [X, INT], [X, NO_TANGENT]),
    "jvp aux": lambda ad: ad.jvp(lambda x: (x * x, x > 0), (X,), (X,), has_aux=True),
    "linearize": lambda ad: ad.linearize(structured, TREE, X)[1](TREE, X),
    "jacrev": lambda ad: ad.jacrev(structured, (0, 1))(TREE, X),
    "jacfwd": lambda ad: ad.jacfwd(structured, (0, 1))(TREE, X),
    "jacfwd real to complex": lambda ad: ad.jacfwd(lambda x: jnp.exp(1j * x))(X),
    "jacrev complex to real": lambda ad: ad.jacrev(jnp.abs)(Z),
    "jacobian aux": lambda ad: [j(lambda x: (x * x, x), has_aux=True)(X) for j in (ad.jacrev, ad.jacfwd)],
    "jacobian of nothing": lambda ad: [j(jnp.sin)(jnp.zeros(0)) for j in (ad.jacrev, ad.jacfwd)],
    "hessian": lambda ad: ad.hessian(scalar, (0, 1))(TREE, X),
    "holomorphic hessian": lambda ad: ad.hessian(lambda z: (z**3).sum(), holomorphic=True)(Z),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_of_jax(name):
    assert_same(CALLS[name](mj), CALLS[name](jax))


@pytest.mark.parametrize("x", [1.0, jnp.float32(1), np.float32(1)])
def test_weak_types_are_those_of_jax(x):
    ours, theirs = (jax.tree.leaves([ad.value_and_grad(jnp.sin)(x), ad.jvp(jnp.sin, (x,), (x,))]) for ad in (mj, jax))
    assert [jax.typeof(y) for y in ours] == [jax.typeof(y) for y in theirs]
    assert all(isinstance(y, jax.Array) for y in ours)


MISTAKES = {
    "not callable": lambda ad: ad.grad(3),
    "not scalar": lambda ad: ad.grad(jnp.sin)(X),
    "tuple result": lambda ad: ad.grad(lambda x: (x, x))(1.0),
    "none result": lambda ad: ad.grad(lambda x: None)(1.0),
    "integer input": lambda ad: ad.grad(lambda n: n * 1.0)(1),
    "integer output": lambda ad: ad.grad(lambda x: x.astype(int))(jnp.float32(1)),
    "complex output": lambda ad: ad.grad(lambda x: x * 1j)(1.0),
    "holomorphic of reals": lambda ad: ad.grad(jnp.sin, holomorphic=True)(1.0),
    "string input": lambda ad: ad.grad(lambda s: 1.0)("text"),
    "argnums too large": lambda ad: ad.grad(jnp.sin, 1)(1.0),
    "missing aux": lambda ad: ad.grad(jnp.sin, has_aux=True)(1.0),
    "jvp of bare arrays": lambda ad: ad.jvp(jnp.sin, X, X),
    "tangent structure": lambda ad: ad.jvp(jnp.sin, (X,), ([X],)),
    "tangent shape": lambda ad: ad.jvp(jnp.sin, (X,), (X[:2],)),
    "tangent dtype": lambda ad: ad.jvp(jnp.sin, (X,), (X.astype("float16"),)),
    "cotangent structure": lambda ad: ad.vjp(jnp.sin, X)[1]([X]),
    "cotangent shape": lambda ad: ad.vjp(jnp.sin, X)[1](X[:2]),
    "cotangent dtype": lambda ad: ad.vjp(jnp.sin, X)[1](X.astype("float16")),
    "two cotangents": lambda ad: ad.vjp(lambda x: (x, x), X)[1](X, X),
    "linearized shape": lambda ad: ad.linearize(jnp.sin, X)[1](X[:2]),
    "jacfwd of ints": lambda ad: ad.jacfwd(jnp.sin)(INT),
    "jacfwd of complex": lambda ad: ad.jacfwd(jnp.sin)(Z),
    "jacrev to complex": lambda ad: ad.jacrev(jnp.sin)(Z),
    "value leaves JAX": lambda ad: ad.grad(lambda x: np.sin(np.asarray(x)))(1.0),
    "value becomes a float": lambda ad: ad.grad(lambda x: x * float(x))(1.0),
    "branch under jit": lambda ad: jax.jit(ad.grad(lambda x: x if x > 0 else -x))(1.0),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_raise_what_jax_raises(name):
    with pytest.raises((TypeError, ValueError)) as theirs:
        MISTAKES[name](jax)
    with pytest.raises(theirs.type):
        MISTAKES[name](mj)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"debug": 1}, TypeError),
        ({"loop_memory": 0}, ValueError),
        ({"chunk_size": 1.5}, TypeError),
        ({"rules": []}, TypeError),
    ],
)
def test_bad_config_names_the_field(options, error):
    with pytest.raises(error, match=next(iter(options))):
        mj.Config(**options)


def forward(ad):
    return lambda f: lambda x: ad.jvp(f, (x,), (1.0,))[1]


def linearized(ad):
    return lambda f: lambda x: ad.linearize(f, x)[1](1.0)


def test_third_derivatives_in_any_order_with_jax():
    f = lambda x: jnp.sin(x) * jax.nn.relu(x)
    ways = itertools.product([mj.grad, forward(mj), linearized(mj), jax.grad, forward(jax)], repeat=3)
    found = jax.jit(lambda x: [a(b(c(f)))(x) for a, b, c in ways])(0.4)
    np.testing.assert_allclose(found, -3 * np.sin(0.4) - 0.4 * np.cos(0.4), rtol=1e-5)


def test_nested_derivatives_are_not_confused():
    assert mj.grad(lambda x: x * mj.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert mj.grad(lambda x: mj.grad(lambda y: x * x * y)(x))(3.0) == 6


@pytest.mark.parametrize(
    "wrap",
    [jax.jit, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None])[0], lambda f: lambda x: lax.map(f, x[None])[0]],
    ids=["jit", "checkpoint", "vmap", "scan"],
)
def test_composes_inside_and_outside(wrap):
    f = lambda x: jnp.sum(jnp.tanh(x) * x[::-1])
    assert_same([wrap(mj.grad(f))(X), mj.grad(wrap(f))(X)], [jax.grad(f)(X)] * 2)


def test_jit_finds_static_arguments_by_name():
    f = lambda x, power: jnp.sum(x**power)
    assert_same(jax.jit(mj.grad(f), static_argnames="power")(X, 2), 2 * X)


@pytest.mark.parametrize("transform", [mj.vjp, mj.linearize])
def test_linear_maps_are_pytrees_of_residuals(transform):
    weights = jnp.array([1.0, 2.0, 3.0])
    linear_map = jax.jit(lambda x, w: transform(lambda x: jnp.exp(x) * w, x)[1])(X, weights)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(linear_map))
    for seed in (X, 2 * X):
        assert_same(jax.tree.leaves(jax.jit(lambda m, s: m(s))(linear_map, seed)), [seed * weights * jnp.exp(X)])


def test_aux_may_hold_anything():
    marker = object()
    assert mj.grad(lambda x: (x, ["text", marker, None, 3]), has_aux=True)(1.0)[1] == ["text", marker, None, 3]


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda f: mj.grad(f)(X),
        lambda f: jax.jit(mj.grad(jax.checkpoint(f)))(X),
        lambda f: mj.jvp(f, (X,), (X,))[1],
        lambda f: mj.hessian(f)(X),
        lambda f: mj.jacfwd(f, config=mj.Config(chunk_size=2))(X),
        lambda f: [mj.vjp(f, X)[1](1.0)],
    ],
)
def test_an_effect_happens_once(call, in_loop):
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(x).sum()

    f = (lambda x: lax.map(noisy, x[None])[0]) if in_loop else noisy
    found = call(f)
    jax.effects_barrier()
    assert len(seen) == 1
    assert_same(found, call(lambda x: jnp.sin(x).sum()))


@pytest.mark.parametrize("chunk_size", [1, 2, 5, 100])
def test_chunks_do_not_change_a_jacobian(chunk_size):
    config = mj.Config(chunk_size=chunk_size)
    found = [jacobian(structured, (0, 1), config=config)(TREE, X) for jacobian in (mj.jacrev, mj.jacfwd)]
    assert_same(found, [jax.jacrev(structured, (0, 1))(TREE, X)] * 2)


def branchy(x):
    while x @ x < 20:
        x = x * 2
    positive = x[x > 0]
    count = int(jnp.argmax(x)) + len(np.flatnonzero(np.asarray(x < 0)))
    return jnp.sum(positive**count) * float(lax.stop_gradient(x[0])) * float(jnp.ones(2).sum()) * (x[0] > 0).item()


@pytest.mark.parametrize("name", ["grad", "jacfwd", "hessian"])
def test_python_may_look_at_values_outside_jit(name):
    assert_same(getattr(mj, name)(branchy)(X), getattr(jax, name)(branchy)(X))


def test_python_branches_under_nesting_with_jax():
    f = lambda x: x**3 if x > 0 else -x
    assert [a(b(f))(2.0) for a, b in itertools.product([mj.grad, jax.grad], repeat=2)] == [12] * 4


def test_the_function_runs_once_and_is_never_stale():
    state = {"scale": 2.0, "calls": 0}

    def f(x):
        state["calls"] += 1
        return state["scale"] * x if x > 0 else x

    gradient = mj.grad(f)
    assert gradient(1.0) == 2
    state["scale"] = 5.0
    assert (gradient(1.0), gradient(-1.0), state["calls"]) == (5, 1, 3)


def test_values_outside_the_derivative_may_be_kept():
    """As libraries do with random keys and counters."""

    @jax.jit
    def step(x, count):
        kept = []
        gradient = mj.grad(lambda x: (kept.append(count + 1), x * x)[1])(x)
        return gradient, kept[0]

    assert step(3.0, 1) == (6, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_buffer_counts_as_it_was_when_read(dtype):
    def f(x):
        buffer, total = np.zeros(3, dtype), 0
        for index in range(3):
            buffer[index] = 1
            total += jnp.sum(x * buffer)
        return total

    assert mj.grad(f)(X).tolist() == [3, 2, 1]


def test_a_pullback_outlives_a_write_to_its_numpy_argument():
    x = np.zeros(3, np.float32)
    _, pullback = mj.vjp(jnp.sin, x)
    x += 2
    assert_same(pullback(X), (X,))


def test_python_may_take_numbers_that_carry_no_derivative():
    def f(x):
        held = lax.stop_gradient(x)
        assert f"{held:.2f}" == "-2.50"
        return x * float(jnp.sign(x)) * np.asarray(jnp.floor(x)) * complex(held).real

    assert mj.grad(f)(-2.5) == -7.5
    with pytest.raises(jax.errors.ConcretizationTypeError):
        mj.grad(lambda x: x * complex(jnp.sign(x + 1j)).real)(1.0)


def test_a_table_made_on_first_use_outlives_the_derivative():
    table = functools.cache(lambda: jax.nn.relu(X))
    gradient = mj.grad(lambda x: x @ table())
    assert_same([gradient(X), gradient(X), table()], [jnp.maximum(X, 0)] * 3)


def test_looking_at_a_value_donates_nothing():
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    f = lambda x: y.sum() if (y := double(x))[0] > 0 else 0.0
    assert mj.grad(f)(X + 0).tolist() == [2, 2, 2]


def test_jax_debug_nans_ignores_a_nan_that_is_never_chosen():
    f = lambda x: jnp.max(x) + jnp.var(x)
    with jax.debug_nans(True):
        assert_same(mj.grad(f)(X), jax.grad(f)(X))
        with pytest.raises(FloatingPointError, match="sqrt"):
            mj.grad(lambda x: jnp.sqrt(x).sum())(X)


def test_integers_in_a_jacobian_are_typed_as_in_jax():
    both = lambda ad: (ad.jacrev(jnp.multiply, (0, 1), allow_int=True)(X, INT), ad.jacfwd(lambda x: (x, x.argmax()))(X))
    assert_same(both(mj), both(jax))


def test_a_missing_rule_names_the_op_the_line_and_the_way_out():
    opaque = functools.partial(jax.pure_callback, np.sin, jax.ShapeDtypeStruct((), "float32"))

    def loss(x):
        return opaque(x)

    line = loss.__code__.co_firstlineno + 1
    for call in (mj.grad(loss), jax.jit(mj.grad(jax.checkpoint(loss))), lambda x: mj.jvp(loss, (x,), (x,))):
        with pytest.raises(mj.MissingRuleError, match=rf"pure_callback.*test_transforms.py:{line} .*mj.rrule"):
            call(1.0)
    assert issubclass(mj.MissingRuleError, NotImplementedError)

    # No derivative reaches it in any of these.
    assert mj.grad(lambda x: (x * x, opaque(x)), has_aux=True)(3.0)[0] == 6
    assert mj.jvp(lambda x: (x * x, opaque(x)), (3.0,), (1.0,), has_aux=True)[1] == 6
    assert mj.grad(lambda x: x * (opaque(x) > 0) + opaque(lax.stop_gradient(x)))(1.0) == 1


def test_argnums_may_be_any_iterable():
    for argnums in (np.arange(2), iter([0, 1]), range(2)):
        assert mj.grad(jnp.multiply, argnums)(2.0, 3.0) == (3, 2)
    assert mj.grad(jnp.multiply, np.array(1))(2.0, 3.0) == 2


def test_a_result_of_a_call_that_has_no_derivative_is_a_plain_number():
    call = jax.jit(lambda x, y: (x, 2 * y, jnp.round(x)))
    assert mj.grad(lambda x: x * float(call(x, 3.0)[1]) * float(call(x, 3.0)[2]))(2.2) == 12
    with pytest.raises(jax.errors.ConcretizationTypeError):
        mj.grad(lambda x: float(call(x, 3.0)[0]))(2.2)


def test_outside_jit_a_sparse_matrix_may_sum_its_duplicates():
    matrix = lambda data: sparse.BCOO((data, np.int32([[0, 1], [0, 1], [1, 1]])), shape=(2, 2))
    assert (
        mj.grad(lambda data: jnp.sum(matrix(data).sum_duplicates().data ** 2))(jnp.arange(1.0, 4)).tolist() == [6] * 3
    )
