"""``custom_jvp``, ``custom_vjp`` and ``checkpoint``. Rules differ from bodies here, to show which one ran."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import mooncake_jax as mj
from tests.helpers import assert_same, equations

X = jnp.array([0.3, -0.7, 1.1])


def with_jvp(tangent_rule):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda p, t: (f(p[0]), tangent_rule(p[0], t[0])))
    return f


def with_vjp(cotangent_rule):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (cotangent_rule(x, g),))
    return f


def slopes(f, x):
    """In both modes, in and out of jit."""
    both = lambda x: [mj.grad(f)(x), mj.jvp(f, (x,), (1.0,))[1]]
    return [*both(x), *jax.jit(both)(x)]


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
@pytest.mark.parametrize(
    "rule",
    [
        lambda x, t: 5 * x * t,
        lambda x, t: lax.stop_gradient(t) * 5 * x,
        lambda x, t: jax.jit(lambda t: jnp.where(x > 0, t * 5, 0.0) * x)(t),
        lambda x, t: jax.checkpoint(lambda t: t * 5 * x)(t),
        lambda x, t: with_vjp(lambda _, g: g)(0.0) + t / (1 / (5 * x)),
    ],
)
def test_each_rule_gives_both_modes(make, rule):
    np.testing.assert_allclose(slopes(make(rule), 2.0), 10, rtol=1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, t: t * t,
        lambda x, t: jnp.clip(t, -1, 1),
        lambda x, t: x / t,
        lambda x, t: jnp.sign(t),
        lambda x, t: jnp.where(t > 0, t, 0.0),
        lambda x, t: x * (t > 0),
        lambda x, t: t.astype(int) * x,
        lambda x, t: jax.nn.relu(t),
        lambda x, t: with_vjp(lambda x, g: jnp.cos(x) * g)(t),
        lambda x, t: lax.cond(t > 0, lambda: t, lambda: 2 * t),
        lambda x, t: lax.while_loop(lambda s: abs(s) > 1e-3, lambda s: s / 2, t),
    ],
)
def test_a_nonlinear_rule_is_refused_in_the_other_mode(rule):
    with pytest.raises(mj.RuleError, match=r"linear.*test_custom\.py"):
        mj.grad(with_jvp(rule))(2.0)
    with pytest.raises(mj.RuleError, match=r"linear.*test_custom\.py"):
        mj.jvp(with_vjp(rule), (2.0,), (1.0,))
    # In its own mode it is simply run.
    want = rule(jnp.float32(2), jnp.float32(1))
    assert mj.grad(with_vjp(rule))(2.0) == mj.jvp(with_jvp(rule), (2.0,), (1.0,))[1] == want


def test_a_linear_function_may_be_its_own_rule():
    f = jax.custom_jvp(lambda x: 3 * x)
    f.defjvp(lambda p, t: (f(p[0]), f(t[0])))
    assert slopes(f, 1.0) == [3] * 4


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_rules_hold_at_second_order(make):
    f = make(lambda x, t: 5 * x * t)
    squared = lambda x: f(x) ** 2
    want = 2 * (10 * 10 + np.sin(2.0) * 5)
    np.testing.assert_allclose(slopes(mj.grad(squared), 2.0), want, rtol=1e-6)


def test_stock_rules_at_their_edges():
    assert [mj.grad(f)(0.0) for f in (jax.nn.relu, jax.nn.softplus)] == [0, 0.5]


def test_a_rule_that_no_derivative_reaches_is_not_traced():
    def refuse(*_):
        raise AssertionError("traced")

    f = with_jvp(refuse)
    assert mj.grad(lambda x: (x * f(lax.stop_gradient(x) * 0 + np.pi / 2), f(x)), has_aux=True)(1.0)[0] == 1


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_rule_may_close_over_intermediates(make, wrap):
    def f(x, data):
        gate = jnp.ones(()) * data * (x > 0)
        return make(lambda _, t: gate * t)(x)

    assert wrap(mj.grad(f))(2.0, 7.0) == 7
    assert wrap(jax.grad(lambda data: mj.grad(f)(2.0, data)))(7.0) == 1


def test_closing_over_what_is_differentiated():
    def scaled(w, x):
        f = jax.custom_jvp(lambda v: w * v)
        f.defjvp(lambda p, t: (w * p[0], 10 * w * t[0]))
        return f(x)

    assert mj.grad(scaled, (0, 1))(2.0, 5.0) == mj.grad(jax.jit(scaled), (0, 1))(2.0, 5.0) == (5, 20)

    def reverse_only(w):
        f = jax.custom_vjp(lambda v: w * v)
        f.defvjp(lambda v: (w * v, None), lambda _, g: (w * g,))
        return f(w)

    # With jax_custom_vjp3, JAX 0.10 itself refuses any closure.
    with pytest.raises((mj.RuleError, jax.errors.UnexpectedTracerError), match=r"close[sd] over"):
        mj.grad(reverse_only)(2.0)


def test_an_effect_happens_once_when_the_closure_is_differentiated():
    calls = []

    def f(a):
        @jax.custom_jvp
        def scale(x):
            jax.debug.callback(lambda: calls.append(1))
            return a * x

        scale.defjvp(lambda primals, tangents: (scale(*primals), a * tangents[0]))
        return scale(a)

    assert mj.grad(f)(3.0) == 6
    jax.effects_barrier()
    assert calls == [1]


def moves_the_batch(x):
    """The identity, after which vmap has its batch on the first axis."""
    return x * jnp.ones(x.shape)


@pytest.mark.parametrize("kind", ["jvp", "symbolic zeros", "vjp"])
@pytest.mark.parametrize("in_rule", [True, False])
@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 3, 4)])
def test_a_mapped_rule_may_leave_the_batch_on_another_axis_than_its_function(kind, in_rule, shape):
    body, again = (jnp.copy, moves_the_batch) if in_rule else (moves_the_batch, jnp.copy)
    f = (jax.custom_vjp if kind == "vjp" else jax.custom_jvp)(lambda x: (body(x), body(x)))
    if kind == "vjp":
        f.defvjp(lambda x: ((again(x), again(x)), jnp.sin(x)), lambda sine, cts: (cts[0] * sine,))
    else:
        zero = jax.custom_derivatives.zero_from_primal
        rule = lambda p, t: ((again(*p), again(*p)), (t[0] * jnp.sin(*p), zero(p[0], kind != "jvp")))
        f.defjvp(rule, symbolic_zeros=kind != "jvp")
    x, weights = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    loss = lambda x: jnp.sum(sum(jax.vmap(jax.vmap(f, 1, 1), 2, 2)(x)) * weights)
    for function in (loss, mj.primitive(loss)):
        assert_same(jax.jit(mj.value_and_grad(function))(x), (2 * np.sum(x * weights), weights * np.sin(x)))


def test_a_replaced_stock_rule_mapped_along_a_later_axis():
    f = lambda x: jnp.sum(jax.vmap(jax.scipy.special.log_ndtr, 2)(x) * jnp.arange(8.0).reshape(2, 2, 2))
    x = jnp.linspace(-2, 2, 8).reshape(2, 2, 2)
    assert_same(*jax.jit(lambda x: [ad.value_and_grad(f)(x) for ad in (mj, jax)])(x))


def test_a_backward_rule_inside_a_loop_is_never_stale():
    state = {"scale": 2.0}
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, ct: (ct * state["scale"],))
    step = lambda x, _: (scaled(x), None)
    gradient = mj.grad(lambda x: lax.scan(step, x, length=2)[0])
    assert gradient(1.0) == 4
    state["scale"] = 3.0
    assert gradient(1.0) == 9


def test_symbolic_zeros_and_changing_residuals():
    @jax.custom_vjp
    def f(x, y):
        return x * y, x + y

    def forward(x, y):
        saved = {name: other.value for name, own, other in (("x", x, y), ("y", y, x)) if own.perturbed}
        return f(x.value, y.value), saved

    def backward(saved, cotangents):
        assert isinstance(cotangents[1], jax.custom_derivatives.SymbolicZero)
        return tuple(10 * cotangents[0] * saved[name] if name in saved else None for name in "xy")

    f.defvjp(forward, backward, symbolic_zeros=True)
    first = jax.jit(lambda x, y: f(x, y)[0])
    found = [mj.grad(first, argnums)(2.0, 3.0) for argnums in (0, 1, (0, 1), (0,))]
    assert found == [30, 20, (30, 20), (30,)]

    g = jax.custom_jvp(lambda x, y: x * y)
    zero = jax.custom_derivatives.SymbolicZero
    g.defjvp(lambda p, t: (g(*p), 7 * t[0] if isinstance(t[1], zero) else t[1]), symbolic_zeros=True)
    assert (mj.grad(g)(2.0, 3.0), mj.grad(g, 1)(2.0, 3.0)) == (7, 1)


def test_static_and_integer_arguments_and_effects_in_the_pullback():
    seen = []

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def f(scale, x, index):
        return x[index]

    def backward(scale, index, g):
        jax.debug.callback(seen.append, g)
        return scale * g * (jnp.arange(3) == index), None

    f.defvjp(lambda scale, x, index: (x[index], index), backward)
    _, pullback = mj.vjp(lambda x: f(4.0, x, 1), X)
    assert not seen
    assert_same(pullback(2.0), (jnp.array([0.0, 8, 0]),))
    jax.effects_barrier()
    assert seen == [2]


def block(x):
    return jnp.exp(checkpoint_name(jnp.exp(jnp.outer(x, x) @ jnp.ones((3, 5))), "middle") / 9).sum()


@pytest.mark.parametrize(
    ("policy", "saves_a_matrix"),
    [
        (None, False),
        (jax.checkpoint_policies.save_only_these_names("other"), False),
        (jax.checkpoint_policies.save_only_these_names("middle"), True),
        (jax.checkpoint_policies.dots_saveable, True),
    ],
)
def test_checkpoint_saves_what_its_policy_says(policy, saves_a_matrix):
    _, pullback = mj.vjp(jax.checkpoint(block, policy=policy), X)
    assert [leaf.shape for leaf in jax.tree.leaves(pullback)].count((3, 5)) == saves_a_matrix
    assert_same(pullback(1.0), (jax.grad(block)(X),))


def test_recomputation_sits_behind_a_barrier():
    names = [eqn.primitive.name for eqn in equations(jax.make_jaxpr(mj.grad(jax.checkpoint(block)))(X))]
    assert names[names.index("optimization_barrier") :].count("exp") == 2


def test_a_policy_sees_a_convolution_through_its_fast_rule():
    def layer(x, w):
        y = lax.conv_general_dilated(x, w, (1,), "VALID", None, None, ("NWC", "WIO", "NWC"), feature_group_count=4)
        return jnp.sin(jnp.sin(y)).sum()

    saving = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)
    _, pullback = mj.vjp(saving, jnp.ones((2, 9, 4)), jnp.ones((3, 1, 4)))
    assert [leaf.size for leaf in jax.tree.leaves(pullback)].count(2 * 7 * 4) == 1


def test_checkpoint_computes_a_maximum_again_with_its_operand():
    """Saved alone, it might equal no element of the operand, whose second computation can round differently."""
    f = jax.checkpoint(lambda x: (3 * x + 1).max(), policy=lambda primitive, *_, **__: primitive.name == "reduce_max")
    _, pullback = mj.vjp(f, np.array([1.0, 3.0, 2.0], np.float32))
    assert [leaf.shape for leaf in jax.tree.leaves(pullback)] == [(3,)]
    np.testing.assert_array_equal(pullback(np.float32(1))[0], [0, 3, 0])
