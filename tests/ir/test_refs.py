"""Mutation through ``jax.Ref``, against the same functions written without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records.devices import P, mesh

X = np.float32([0.3, -0.7, 1.1, 0.5])
STRICT = mj.Config(strict=True)


@jax.custom_jvp
def steep(x):
    """The identity with a slope of 3, which shows whether its rule was kept."""
    return x


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[0]))


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, g: (5 * g,))


def update(x, value):
    return jnp.sin(steep(value)) * steeper(x)


def indexed(x):
    ref = jax.new_ref(x)
    ref[0] = ref[1] * ref[2]
    ref[np.array([3, 1])] *= x[:2]
    jax.ref.addupdate(ref, slice(1, 3), x[2:] ** 2)
    return jax.ref.swap(ref, 3, 2.0) * jax.ref.freeze(ref)


def indexed_purely(x):
    y = x.at[0].set(x[1] * x[2])
    y = y.at[np.array([3, 1])].set(y[np.array([3, 1])] * x[:2]).at[1:3].add(x[2:] ** 2)
    return y[3] * y.at[3].set(2.0)


def twice(control):
    """``update`` applied twice to a local reference by ``control(step, ref, x)``, where ``step(ref)`` does it once."""

    def function(x):
        def step(ref):
            ref[...] = update(x, ref[...])

        ref = jax.new_ref(x)
        control(step, ref, x)
        return ref[...]

    return function


def writing_test(step, ref, x):
    count = jax.new_ref(0)

    def test(_):
        step(ref)
        count[...] += 1
        return count[...] < 2

    lax.while_loop(test, lambda _: None, None)


def placed(function):
    return lambda ref: jax.jit(function, in_shardings=jax.NamedSharding(mesh(), P()))(ref)


CONTROLS = {
    "scan": lambda step, ref, x: lax.scan(lambda c, _: (step(ref), None), None, length=2),
    "while": lambda step, ref, x: lax.while_loop(lambda i: i < 2, lambda i: step(ref) or i + 1, 0),
    "while whose test writes": writing_test,
    "cond": lambda step, ref, x: [lax.cond(x[0] > limit, lambda: step(ref), lambda: None) for limit in (0, 9, -1)],
    "jit": lambda step, ref, x: [jax.jit(step)(ref), placed(step)(ref)],
    "checkpoint": lambda step, ref, x: [jax.checkpoint(step)(ref) for _ in range(2)],
    "nested": lambda step, ref, x: lax.fori_loop(
        0, 3, lambda i, _: lax.cond(i != 1, jax.jit(lambda: step(ref)), lambda: None), None
    ),
}


def rows(x):
    ref = jax.new_ref(x)
    lax.scan(lambda _, pair: (jax.ref.set(pair[0], ..., update(pair[1], pair[0][...])), None), None, (ref, x))
    return update(x, ref[...])


def shards(x):
    ref = jax.new_ref(x)
    write = lambda ref, x: jax.ref.set(ref, ..., update(x, ref[...]))
    jax.shard_map(write, mesh=mesh(), in_specs=P("d"), out_specs=None)(ref, x)
    return update(x, ref[...])


def scratch(x):
    """A reference that lives for one iteration."""
    once = lambda y, _: (jax.ref.freeze(jax.new_ref(update(x, y))), None)
    return lax.scan(once, x, length=2)[0]


def updated_twice(x):
    return update(x, update(x, x))


CASES = {
    "indexing": (indexed, indexed_purely),
    **{name: (twice(control), updated_twice) for name, control in CONTROLS.items()},
    **{function.__name__: (function, updated_twice) for function in (rows, shards, scratch)},
}


@pytest.mark.parametrize("name", CASES)
def test_local_refs_in_both_modes_keep_custom_rules(name):
    function, pure = CASES[name]

    @jax.jit
    def derivatives(x):
        value, pullback = mj.vjp(function, x, config=STRICT)
        want, reference = jax.vjp(pure, x)
        slope = mj.jvp(function, (x,), (x,), config=STRICT)[1] @ x
        return (value, pullback(x), slope), (want, reference(x), reference(x)[0] @ x)

    assert_same(*derivatives(X))


def test_a_ref_multiplied_in_a_while_loop_to_second_order():
    def fifth_power(x):
        product = jax.new_ref(x)
        lax.while_loop(lambda i: i < 4, lambda i: jax.ref.set(product, ..., product[...] * x) or i + 1, 0)
        return product[...]

    assert_same(jax.jit(mj.value_and_grad(mj.grad(fifth_power)))(2.0), (np.float32(80), np.float32(160)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_outside_ref_is_updated_once_and_carries_derivatives(wrap):
    total, scale = jax.new_ref(np.float32(1)), jax.new_ref(np.float32(2))

    @jax.checkpoint
    def f(x):
        total[...] += x * scale[...]
        return total[...] ** 2

    assert_same(wrap(mj.grad(f))(3.0), np.float32(2 * 7 * 2))
    assert (total[...], scale[...]) == (7, 2)


def test_refs_inside_custom_rules():
    def doubled(x):
        ref = jax.new_ref(x)
        ref[...] += x
        return ref[...]

    by_jvp, by_vjp = jax.custom_jvp(doubled), jax.custom_vjp(doubled)
    by_jvp.defjvp(lambda primals, tangents: (by_jvp(*primals), doubled(3 * tangents[0])))
    by_vjp.defvjp(lambda x: (doubled(x), doubled(x)), lambda saved, g: (doubled(g) * saved,))
    f = lambda x: by_jvp(x) + by_vjp(x)
    assert_same(jax.jit(lambda x: [mj.grad(f)(x), mj.jvp(f, (x,), (1.0,))[1]])(2.0), [np.float32(6 + 8)] * 2)


@jax.custom_vjp
def stash(ref, x):
    return x


stash.defvjp(lambda ref, x: (x, ref), lambda ref, g: (jax.ref.addupdate(ref, ..., g), g))


@pytest.mark.parametrize("beside_a_local_ref", [False, True])
@pytest.mark.parametrize("where", ["plain", "scan", "rows"])
def test_a_custom_rule_stashes_its_cotangent(where, beside_a_local_ref):
    ref = jax.new_ref(np.zeros(2, np.float32) if where == "rows" else np.float32(0))

    def f(x, ref):
        x = jax.ref.freeze(jax.new_ref(x)) if beside_a_local_ref else x
        if where == "plain":
            return 3 * stash(ref, 3 * stash(ref, x))
        step = lambda y, row: (3 * stash(ref if row is None else row, y), None)
        return lax.scan(step, x, ref if where == "rows" else None, length=2)[0]

    assert jax.jit(mj.grad(f))(1.0, ref) == 9
    np.testing.assert_array_equal(ref[...], [9, 3] if where == "rows" else 12)


def test_a_stash_is_not_silently_lost_inside_a_differentiable_function():
    ref = jax.new_ref(np.float32(0))
    with pytest.raises(mj.MissingRuleError, match=r"mj\.grad"):
        jax.grad(mj.differentiable(lambda x: 3 * stash(ref, x)))(1.0)


def test_no_derivative_passes_silently_through_a_ref_given_to_a_custom_rule():
    @jax.custom_vjp
    def scaled(ref, x):
        return ref[...] * x

    scaled.defvjp(lambda ref, x: (ref[...] * x, ref[...]), lambda scale, g: (None, scale * g))
    f = lambda scale, x: scaled(jax.new_ref(scale), x)
    assert mj.grad(f, 1)(2.0, 3.0) == 2
    for differentiate in (mj.grad(f), lambda *args: mj.jvp(f, args, args)):
        with pytest.raises(mj.MissingRuleError, match=r"through a Ref .*test_refs\.py"):
            differentiate(2.0, 3.0)


def test_a_choice_of_platform_stays_one():
    def f(x):
        ref = jax.new_ref(x)
        lax.platform_dependent(cpu=lambda: jax.ref.set(ref, ..., x * x), default=lambda: jax.ref.set(ref, ..., x**2))
        return ref[...]

    gradient = jax.jit(mj.grad(f))
    assert gradient(3.0) == 6
    conds = [eqn for eqn in equations(jax.make_jaxpr(gradient)(3.0)) if eqn.primitive.name == "cond"]
    assert {eqn.params.get("branches_platforms") for eqn in conds} == {(("cpu",), None)}


@pytest.mark.parametrize("outer", [jax.grad, mj.grad])
def test_an_outer_derivative_passes_through_what_an_inner_function_writes(outer):
    def f(x):
        ref = jax.new_ref(x)
        mj.grad(lambda y: (jax.ref.set(ref, ..., x * x), y)[1])(1.0)
        return ref[...]

    assert outer(f)(3.0) == jax.jit(outer(f))(3.0) == 6


def test_outside_jit_python_may_branch_on_a_ref_and_the_aux_may_be_one():
    steps = jax.new_ref(0)

    def f(x):
        steps[...] += 1
        return x * x if steps[...] > 1 else x, jax.new_ref(2 * x)

    found = [mj.grad(f, has_aux=True)(3.0) for _ in range(2)]
    assert [(slope, ref[...]) for slope, ref in found] == [(1, 6), (6, 6)] and steps[...] == 2
