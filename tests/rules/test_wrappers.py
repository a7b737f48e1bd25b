"""Ops that wrap a program, and hi-primitives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import linear_call
from jax.experimental import hijax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import run_state
from jax.experimental.scheduling_groups import scheduling_group

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records.wrappers import scaled_shift

X = np.float32([[0.3, -0.7], [1.1, 0.5]])
STRICT = mj.Config(strict=True)


def slopes(f, x):
    """Of an elementwise function, in both modes."""
    ones = jnp.ones_like(x)
    return [mj.vjp(f, x, config=STRICT)[1](ones)[0], mj.jvp(f, (x,), (ones,), config=STRICT)[1]]


def partitioned(f):
    g = custom_partitioning(lambda x: f(x))
    g.def_partition(
        lambda mesh, args, result: (mesh, f, result.sharding, (args[0].sharding,)), sharding_rule="i j->i j"
    )
    return g


WRAPPERS = {
    "composite": lambda f: lax.composite(lambda x: f(x), "test.sine"),
    "custom_partitioning": partitioned,
    "run_state": lambda f: run_state(lambda ref: jax.ref.set(ref, ..., f(ref[...]))),
    "xla_metadata_call": scheduling_group("first"),
}
with contextlib.suppress(ImportError):  # JAX 0.10 lacks it
    from jax.experimental.overlap import program_order

    WRAPPERS["program_order"] = program_order(enforce=True)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_body_is_differentiated(name):
    assert_same(jax.jit(lambda x: slopes(WRAPPERS[name](jnp.sin), x))(X), [np.cos(X)] * 2)


def test_under_vmap_the_batching_rule_is_differentiated():
    f = jax.custom_batching.custom_vmap(lambda w, x: w * jnp.sin(x))
    f.def_vmap(lambda size, batched, w, x: (2 * w * jnp.sin(x), True))  # marked by its factor
    x = X[0]

    @jax.jit
    def derivatives(w, x):
        per_example = jax.vmap(mj.value_and_grad(f, (0, 1)), (None, 0))(w, x)
        pushed = jax.vmap(lambda x: mj.jvp(f, (w, x), (0.0, 1.0))[1])(x)
        return per_example, pushed, mj.jacfwd(f, 1)(w, x[0]), mj.grad(f, 1)(w, x[0])

    want = (6 * np.sin(x), (2 * np.sin(x), 6 * np.cos(x))), 6 * np.cos(x), 3 * np.cos(x[0]), 3 * np.cos(x[0])
    assert_same(derivatives(3.0, x), want)


def test_linear_call_uses_its_transpose():
    on_host = lambda factor: lambda _, x: jax.pure_callback(lambda x: factor * x, x, x)
    f = lambda x: linear_call(on_host(2), on_host(3), (), x)
    second = mj.grad(lambda x: mj.grad(lambda x: (f(x) ** 2).sum())(x).sum())
    assert_same(jax.jit(lambda x: [*slopes(f, x), second(x)])(X), [np.full_like(X, n) for n in (3, 2, 12)])


def test_linear_call_by_what_it_is_not_linear_in():
    f = lambda shift: lambda x: (shift(jnp.sin(x), x) * X).sum()
    ours, want = f(scaled_shift), jax.grad(f(lambda s, x: s * x[:, ::-1]))
    assert_same(
        *jax.jit(lambda x: ([mj.grad(ours)(x), mj.jvp(ours, (x,), (x,))[1]], [want(x), (want(x) * x).sum()]))(X)
    )


@contextlib.contextmanager
def coming_defaults(on):
    flags = [flag for flag in ("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3") if flag in jax.config.values]
    before = {flag: jax.config.values[flag] for flag in flags}
    try:
        for flag in flags:
            jax.config.update(flag, on)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


@pytest.mark.parametrize("on", [False, True], ids=["present", "coming"])
def test_a_custom_rule_may_call_jax_jvp_on_a_custom_vjp(on):
    with coming_defaults(on):
        inner = jax.custom_vjp(lambda x: jnp.sin(x))
        inner.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (5 * x * g,))
        outer = jax.custom_jvp(lambda x: jnp.sin(x))
        outer.defjvp(lambda primals, tangents: jax.jvp(inner, primals, tangents))
        assert_same(jax.jit(mj.grad(lambda x: outer(x).sum(), config=STRICT))(X), 5 * X)


@pytest.mark.parametrize("on", [False, True], ids=["present", "coming"])
def test_a_backward_rule_may_branch_on_a_constant_residual(on):
    with coming_defaults(on):
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, True), lambda doubles, g: (2 * g if doubles else g,))
        assert jax.jit(mj.grad(f))(1.0) == 2


def test_coming_custom_rules_and_checkpoints():
    with coming_defaults(True):
        by_vjp = jax.custom_vjp(lambda x: jnp.sin(x))
        by_vjp.defvjp(lambda x: (by_vjp(x), x), lambda x, g: (5 * x * g,))
        by_jvp = jax.custom_jvp(lambda x: 2 * x)
        by_jvp.defjvp(lambda primals, tangents: (by_jvp(*primals), 3 * by_jvp(*tangents)))
        f = jax.checkpoint(lambda x: jax.vmap(by_vjp)(x) + by_jvp(x))
        assert_same(jax.jit(lambda x: slopes(f, x))(X), [5 * X + 6] * 2)
        named = lambda x: jnp.sin(jnp.sin(checkpoint_name(jnp.sin(x), "first")))
        policy = jax.checkpoint_policies.save_only_these_names("first")
        assert_same(jax.tree.leaves(mj.vjp(jax.checkpoint(named, policy=policy), X)[1]), [X, np.sin(X)])


def hi_primitive(out_aval=None, **methods):
    """A function that applies a user's hi-primitive with these methods."""
    base = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive

    def start(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), out_aval or aval, {}
        base.__init__(self)

    kind = type("Rounding", (base,), {"__init__": start, "expand": lambda self, x: jnp.round(x), **methods})
    return lambda x: kind(jax.typeof(x))(x)


HI_RULES = {
    "jvp": {"jvp": lambda self, xs, ts: (self(*xs), 7 * xs[0] * ts[0])},
    "lin": {"lin": lambda self, _, x: (self(x), x), "linearized": lambda self, x, t: 7 * x * t},
    "vjp": {"vjp_fwd": lambda self, _, x: (self(x), x), "vjp_bwd_retval": lambda self, x, g: (7 * x * g,)},
}


@pytest.mark.parametrize("rule", HI_RULES)
def test_one_rule_of_a_hi_primitive_gives_both_modes(rule):
    f = lambda x: jnp.where(x > 0, hi_primitive(**HI_RULES[rule])(x), 0)
    assert_same(jax.jit(lambda x: slopes(f, x))(X), [7 * np.maximum(X, 0)] * 2)


def test_a_hi_primitive_may_declare_that_a_result_has_no_slope():
    f = hi_primitive(vjp_fwd=lambda self, _, x: (self(x), x, False), vjp_bwd_retval=lambda self, x, g: (7 * g,))
    assert mj.grad(lambda x: f(x) + x)(2.0) == 1


def test_a_linear_hi_primitive_is_transposed_by_its_own_rule():
    f = hi_primitive(
        jvp=lambda self, xs, ts: (self(*xs), self(*ts)), transpose=lambda self, g, total: total.accum(7 * g)
    )
    assert_same(mj.grad(lambda x: f(x).sum(), config=STRICT)(X), np.full_like(X, 7))


@pytest.mark.parametrize("differentiate", [mj.grad, mj.jacfwd])
def test_a_hi_primitive_without_rules_is_not_expanded(differentiate):
    with pytest.raises(mj.MissingRuleError, match=r"test_wrappers\.py.*Rounding"):
        differentiate(lambda x: hi_primitive()(x).sum())(X)


def test_a_derivative_is_not_lost_in_a_type_that_is_no_float():
    packed = jax.experimental.primal_tangent_dtype(np.float16, np.float32)
    f = lambda x: lax.convert_element_type(lax.convert_element_type(x, packed), np.float16).sum()
    with pytest.raises(mj.MissingRuleError, match="only through floating-point arrays"):
        mj.grad(f)(X.astype(np.float16))
