"""Registering rules, and what is said when one breaks its contract."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same

X = np.float32([0.5, -0.8, 1.3])


def identity():
    return mj.primitive(lambda x: x)


def with_slope(target, slope, **options):
    mj.rrule(target, **options)(lambda x: (x, lambda dy: (slope * dy,)))


def slopes(f, **options):
    """The slope at 1 in each mode."""
    config = mj.Config(**options)
    return float(mj.grad(f, config=config)(1.0)), float(mj.jvp(f, (1.0,), (1.0,), config=config)[1])


def test_the_newest_rule_wins_even_inside_a_function_that_was_already_jitted():
    f = identity()
    inner = jax.jit(lambda x: 2 * f(x))
    ours, theirs = jax.jit(mj.grad(inner)), jax.grad(inner)
    assert (ours(1.0), theirs(1.0)) == (2, 2)
    for slope in (3, 5):
        with_slope(f, slope)
        assert (ours(1.0), theirs(1.0)) == (2 * slope, 2 * slope)


def test_a_rule_set_comes_first_and_only_where_it_is_asked_for():
    f, rules = identity(), mj.RuleSet()
    with_slope(f, 3, rules=rules)
    with_slope(f, 5)
    assert (slopes(f, rules=rules), slopes(f)) == ((3, 3), (5, 5))


def test_a_rule_sees_the_present_value_of_a_global():
    f, settings = identity(), {"slope": 3}
    mj.rrule(f)(lambda x: (x, lambda dy: (settings["slope"] * dy,)))
    assert slopes(f) == (3, 3)
    settings["slope"] = 4
    assert slopes(f) == (4, 4)


def test_a_fast_rule_is_for_its_own_mode_and_can_be_turned_off():
    f = identity()
    with_slope(f, 3, fast=True)
    assert (slopes(f), slopes(f, fast_rules=False)) == ((3, 1), (1, 1))


@pytest.mark.parametrize("target", [lax.sin_p, "sin"])
def test_a_jax_primitive_can_be_given_a_rule(target):
    rules = mj.RuleSet()
    mj.rrule(target, rules=rules)(lambda x: (jnp.sin(x), lambda dy: (7 * dy,)))
    assert slopes(jnp.sin, rules=rules) == (7, 7)
    assert slopes(jnp.sin) == pytest.approx((np.cos(1), np.cos(1)))


def test_a_jax_primitive_with_several_results_and_parameters():
    rules = mj.RuleSet()

    @mj.rrule("split", rules=rules)
    def doubled(x, *, sizes, axis):
        return tuple(lax.split(x, sizes, axis)), lambda parts: (2 * jnp.concatenate(parts, axis),)

    gradient = mj.grad(lambda x: lax.split(x, (1, 2))[1].sum(), config=mj.Config(rules=rules))
    assert_same(jax.jit(gradient)(X), np.float32([0, 2, 2]))
    mj.rrule("split", rules=rules)(lambda x: None)
    with pytest.raises(mj.RuleError, match=r"must take the static argument.*sizes"):
        gradient(X)


def test_a_builder_runs_once_for_each_signature_and_may_compute_constants():
    seen = []
    f = mj.primitive(lambda pair, y, *, power: pair["a"] * y)

    @mj.staged_rrule(f)
    def build(sig):
        seen.append(sig)
        table = jnp.arange(sig.args[1].shape[0]) ** sig.params["power"]
        assert not isinstance(table, jax.core.Tracer)
        return lambda pair, y, *, power: (f(pair, y, power=power), lambda dy: (None, dy * table))

    loss = lambda y: f({"a": X[: len(y)]}, f({"a": X[: len(y)]}, y, power=2), power=2).sum()
    for gradient in (jax.jit(mj.grad(loss)), mj.grad(loss), jax.grad(loss), lambda y: mj.jacfwd(loss)(y)):
        assert_same(gradient(X), np.float32([0, 1, 16]))
    (sig,) = seen
    spec = jax.ShapeDtypeStruct((3,), np.float32)
    assert (sig.args, sig.params, sig.active, sig.config) == (
        ({"a": spec}, spec),
        {"power": 2},
        (False, True),
        mj.Config(),
    )
    jax.eval_shape(mj.grad(loss), X[:2])
    assert len(seen) == 2


def test_a_builder_that_declines_leaves_it_to_the_next_rule():
    f = identity()
    with_slope(f, 3)
    mj.staged_rrule(f)(lambda sig: None)
    mj.staged_frule(f)(lambda sig: sig.note("not today"))
    assert slopes(f) == (3, 3)


def test_a_builder_that_asks_for_the_platform_is_built_for_each():
    f, seen = identity(), []

    @mj.staged_rrule(f)
    def build(sig):
        seen.append(sig.platform)
        return lambda x: (x, lambda dy: (jnp.sin(dy) if sig.platform == "cpu" else jnp.tan(dy),))

    for platform, expected, other in [("cpu", "sine", "tan"), ("cuda", "tan", "sine")]:
        text = jax.export.export(jax.jit(mj.grad(f)), platforms=[platform])(1.0).mlir_module()
        assert f"stablehlo.{expected}" in text and f"stablehlo.{other}" not in text
    assert seen == ["cpu", "default"]


def test_zero_derivative_stops_activity():
    count = mj.zero_derivative(mj.primitive(lambda x: jax.pure_callback(np.exp, jax.typeof(x), x)))
    f = lambda x: x * jax.pure_callback(np.log, jax.typeof(x), count(x))
    assert (*slopes(f), float(jax.grad(f)(1.0))) == pytest.approx((1, 1, 1))


def test_an_overlay_is_seen_only_by_differentiation_and_may_call_its_target():
    f = mj.primitive(lambda x, *, k=1.0: k * x * x)
    mj.overlay(f)(lambda x, *, k: f(3 * x, k=k))
    g = lambda x: jax.vmap(lambda x: f(x, k=2.0))(x[None])[0]
    assert (g(jnp.ones(())), *slopes(g), jax.grad(g)(1.0), mj.value_and_grad(g)(1.0)[0]) == (2, 36, 36, 36, 18)


def test_an_overlay_of_a_jax_primitive_applies_at_every_use():
    rules = mj.RuleSet()
    mj.overlay("sin", rules=rules)(lambda x: jnp.sin(jnp.stack([x, x])).sum(0))
    f = lambda x: jnp.sin(jnp.stack([x, x])).sum() + jnp.sin(x)
    assert slopes(f, rules=rules) == pytest.approx((6 * np.cos(1), 6 * np.cos(1)))


def test_from_jax_borrows_unless_strict():
    rules = mj.RuleSet()
    guarded = lambda x: jnp.where(x > 2, jnp.sqrt(x - 2), x)  # JAX's slope is NaN
    f = mj.from_jax(mj.primitive(guarded), rules=rules)
    assert np.isnan(slopes(f, rules=rules)[0])
    assert slopes(f, rules=rules, strict=True) == slopes(f) == (1, 1)


PAIR = {"a": X, "b": X[:2]}
BROKEN_RRULES = [
    (lambda p: p["a"], r"must return \(result, pullback\), but returned float32\[3\]"),
    (lambda p: (p["a"], p["a"]), "is no function"),
    (lambda p: ([p["a"]], lambda d: (p,)), "must give the result the structure"),
    (lambda p: (None, lambda d: (p,)), "must give the result the structure"),
    (lambda p: (p["b"], lambda d: (p,)), r"must give float32\[3\] for the result, but gave float32\[2\]"),
    (lambda p: (p["a"], lambda d: p), r"returns a tuple of 1.*return \(cotangent,\)"),
    (lambda p: (p["a"], lambda d: (p, p)), "returns a tuple of 1.*a tuple of 2"),
    (lambda p: (p["a"], lambda d: (d,)), "must give the cotangent of argument 0 the structure"),
    (lambda p: (p["a"], lambda d: ({"a": d},)), "must give the cotangent of argument 0 the structure"),
    (lambda p: (p["a"], lambda d: ({"a": d, "b": d},)), r"float32\[2\] for the cotangent of argument 0\['b'\]"),
    (lambda p: (p["a"], lambda d: ({"a": d.astype("float16"), "b": None},)), r"but gave float16\[3\]"),
    (lambda p: (p["a"], lambda d: ({"a": "zero", "b": None},)), "but gave 'zero'"),
]
BROKEN_FRULES = [
    (lambda p, t: t[0]["a"], r"must return \(result, tangent\)"),
    (lambda p, t: (p[0]["a"], t[0]), "must give the tangent the structure"),
    (lambda p, t: (p[0]["a"], t[0]["b"]), r"must give float32\[3\] for the tangent, but gave float32\[2\]"),
    (lambda p, t: (p[0]["a"], t[0]["a"] ** 2), "must be linear"),
]


@pytest.mark.parametrize("engine", [mj, jax], ids=["mj", "jax"])
@pytest.mark.parametrize(
    ("register", "rule", "message"),
    [*((mj.rrule, *case) for case in BROKEN_RRULES), *((mj.frule, *case) for case in BROKEN_FRULES)],
)
def test_a_broken_rule_is_named_with_its_line(engine, register, rule, message):
    first = mj.primitive(lambda pair: pair["a"])
    register(first)(rule)
    with pytest.raises(mj.RuleError, match=message) as caught:
        jax.eval_shape(engine.grad(lambda pair: first(pair).sum()), PAIR)
    assert re.search(rf"<lambda>, defined at \S*test_rules.py:{rule.__code__.co_firstlineno}\b", str(caught.value))


def test_mistaken_registrations():
    with pytest.raises(TypeError, match=r"decorate it with @mj\.primitive"):
        mj.rrule(jnp.sin)
    with pytest.raises(TypeError, match=r"must be an mj\.RuleSet"):
        mj.frule("sin", rules=[])
    with pytest.raises(TypeError, match="Expected a function"):
        mj.rrule(identity())(3)
    f = identity()
    mj.staged_rrule(f)(lambda sig: 3)
    with pytest.raises(mj.RuleError, match="must return a rule or None"):
        slopes(f)
