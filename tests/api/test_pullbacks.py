"""What the functions from ``vjp`` and ``linearize`` offer beyond being called, and ``Ref`` arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax import _compat
from tests.helpers import assert_same

X, W = jnp.array([0.3, -0.7, 1.1]), jnp.arange(6.0).reshape(2, 3)
maybe_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "vjp", "jvp", "linearize", "jacrev", "jacfwd", "hessian"])
def test_every_parameter_of_jax_is_in_its_place(name):
    ours, theirs = (list(inspect.signature(getattr(ad, name)).parameters.values()) for ad in (mj, jax))
    describe = lambda parameters: [(p.name, p.kind, p.default) for p in parameters]
    assert describe(ours[: len(theirs)]) == describe(theirs)


def test_reduce_axes_is_refused_as_in_jax():
    for call in (lambda: mj.grad(jnp.sin, reduce_axes=("i",)), lambda: mj.vjp(jnp.sin, 1.0, reduce_axes=("i",))):
        with pytest.raises(NotImplementedError, match="reduce_axes"):
            call()


@maybe_jit
def test_with_refs_adds_returns_or_leaves_out_each_cotangent(wrap):
    def run(w, x):
        total = jax.new_ref(jnp.ones_like(w))
        _, pullback = mj.vjp(lambda p, x, c, n: c * (p["w"] @ x)[n], {"w": w}, x, 2.0, 1)
        bound = pullback.with_refs({"w": total}, jax.ad.GradValue(), jax.ad.DontWant(), jax.ad.DontWant())
        bound(1.0)
        return jax.jit(lambda f: f(1.0))(pullback)[1], bound(1.0), total[...]

    again, (by_w, by_x, by_c, _), total = wrap(run)(W, X)
    assert (by_w, by_c) == ({"w": jax.ad.GradRef()}, jax.ad.DidntWant())
    np.testing.assert_allclose([by_x, again, *total], [2 * W[1], 2 * W[1], np.ones(3), 1 + 4 * X], rtol=1e-6)


def test_with_refs_checks_what_it_is_given():
    _, pullback = mj.vjp(jnp.dot, W, X)
    for refs in [(jax.new_ref(W),), (jax.new_ref(W), None), (jax.new_ref(X), jax.ad.GradValue())]:
        with pytest.raises(ValueError, match="with_refs"):
            pullback.with_refs(*refs)


@maybe_jit
def test_arguments_can_be_taken_out_and_put_back(wrap):
    def run(params, x):
        _, pullback = mj.vjp(lambda p, x: p["w"] @ jnp.sin(x) + p["b"], params, x, saveable_args=(False, True))
        assert [leaf.shape for leaf in jax.tree.leaves(pullback)].count(W.shape) == 0
        assert isinstance(pullback.args_res[1], _compat.NotNeeded)
        with pytest.raises(ValueError, match=r"args\[0\]\['w'\]"):
            pullback(jnp.ones(2))
        pullback.args_res[0] = {"w": 2 * params["w"], "b": None}
        return pullback(jnp.ones(2))[1]

    np.testing.assert_allclose(wrap(run)({"w": W, "b": 1.0}, X), 2 * W.sum(0) * np.cos(X), rtol=1e-6)


@pytest.mark.parametrize("f", [jnp.sin, jnp.cos, jnp.exp, jnp.log, jnp.tanh, jnp.sum, lambda x: x**2, lambda x: x * x])
def test_an_argument_is_held_only_if_jax_holds_it(f):
    ours, theirs = (isinstance(ad.vjp(f, X)[1].args_res[0], _compat.NotNeeded) for ad in (mj, jax))
    assert ours or not theirs


@pytest.mark.parametrize("flags", [(True,), (True, 1), ((True, False), True), "yes"])
def test_flags_must_be_a_prefix_of_the_arguments(flags):
    for keyword in ("saveable_args", "in_nzs"):
        with pytest.raises(ValueError, match=keyword):
            mj.vjp(jnp.dot, W, X, **{keyword: flags})


def test_in_nzs_takes_tangents_for_zero():
    f = lambda x, y: (2 * x, jnp.sqrt(y), x * y, 7)
    mj.vjp(f, 3.0, 0.0)  # whose derivative must not be reused
    _, pullback = mj.vjp(f, 3.0, 0.0, in_nzs=(True, False))
    _, pushforward = mj.linearize(f, 3.0, 0.0, in_nzs=(True, False))
    assert pullback.out_nzs == pushforward.out_nzs == (True, False, True, False)
    assert pullback((1.0, 1.0, 1.0, 0)) == (2, 0) and pushforward(1.0, 1.0)[:3] == (2, 0, 0)


def test_a_symbolic_zero_cotangent_meets_no_infinite_slope():
    _, pullback = mj.vjp(lambda x: (3 * x, jnp.cbrt(x)), 0.0)
    assert pullback((1.0, jax.interpreters.ad.Zero(jax.typeof(0.0)))) == (3,)


@pytest.mark.parametrize(
    ("tangents", "error"),
    [((X, jnp.ones(3, int)), ValueError), ((X, np.zeros(2, jax.float0)), ValueError), ((X,), TypeError)],
)
def test_linearize_checks_its_tangents(tangents, error):
    for ad in (jax, mj):
        with pytest.raises(error):
            ad.linearize(jnp.multiply, X, jnp.arange(3))[1](*tangents)


def test_a_cotangent_of_an_integer_must_have_its_shape():
    _, pullback = mj.vjp(lambda x: (x, jnp.arange(3)), 1.0)
    assert pullback((2.0, jnp.ones(3))) == (2,)
    with pytest.raises(ValueError, match="float0"):
        pullback((2.0, jnp.ones(4)))


def reads(ref, count, x):
    count[...] += 1
    return jnp.sum(ref[...] ** 2 * x)


def overwrites(ref, count, x):
    ref[0] = ref[1] * x
    y = jnp.sum(ref[...] ** 2)
    ref[2] = 5 * x
    return y


def loops(ref, count, x):
    def step(total, _):
        ref[...] = jnp.sin(ref[...]) * x
        return total + ref[0], None

    return lax.scan(step, 0.0, length=2)[0]


@pytest.mark.parametrize(("f", "wrap"), [(reads, jax.jit), (overwrites, lambda f: f), (loops, jax.jit)])
def test_refs_as_arguments(f, wrap):
    def pure(contents, x):
        ref = jax.new_ref(contents)
        return f(ref, np.zeros(()), x), ref[...]

    def run(contents, x):
        refs = [jax.new_ref(value) for value in (contents, W[1]) * 3]
        count = jax.new_ref(0)
        g = lambda ref, x: f(ref, count, x)
        y, by_jvp = mj.jvp(g, (refs[0], x), (refs[1], 2.0))
        by_linearize = mj.linearize(g, refs[2], x)[1](refs[3], 2.0)
        by_x = mj.vjp(g, refs[4], x)[1].with_refs(refs[5], jax.ad.GradValue())(2.0)[1]
        return y, by_jvp, by_linearize, by_x, *(ref[...] for ref in refs)

    (y, final), (tangent, final_tangent) = jax.jvp(pure, (X, 1.5), (W[1], 2.0))
    by_contents, by_x = jax.vjp(pure, X, 1.5)[1]((2.0, W[1]))
    expected = (y, tangent, tangent, by_x, final, final_tangent, final, final_tangent, final, by_contents)
    for got, want in zip(wrap(run)(X, 1.5), expected):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_mistakes_with_ref_arguments():
    ref, read = jax.new_ref(X), lambda ref: ref[0]
    for transform in (mj.grad, mj.jacrev, mj.jacfwd):
        with pytest.raises(TypeError, match="Ref"):
            transform(read)(ref)
    with pytest.raises(TypeError, match="Ref"):
        mj.jvp(read, (ref,), (X,))
    with pytest.raises(ValueError, match="with_refs"):
        mj.vjp(read, ref)[1](1.0)
    with pytest.raises(ValueError, match="closed over"):
        mj.vjp(lambda own: own[0] * ref[1], ref)


@maybe_jit
def test_a_custom_vjp_gives_the_cotangent_of_a_ref(wrap):
    first = jax.custom_vjp(lambda ref: ref[0])
    first.defvjp(lambda ref: (ref[0], None), lambda _, g: (jnp.array([10.0, 0, 0]) * g,))

    def f(x):
        ref = jax.new_ref(x)
        return wrap(first)(ref) + ref[1]

    assert_same(mj.grad(f)(X), jnp.array([10.0, 1, 0]))


def spy(key):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp_with_logs(lambda x: (x, None), lambda _, g: ((g,), {key: {"seen": g, "is_large": g > 1}}))
    return f


LOGGING = {
    "plain": lambda x: 3 * spy("a")(jax.jit(spy("b"))(x) ** 2),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(spy("a")(x * x))),
    "scan": lambda x: lax.scan(lambda c, w: (w * spy("a")(c), None), x, W[1])[0],
    "one branch": lambda x: 3 * lax.cond(x > 0, spy("a"), jnp.sin, x),
    "both branches": lambda x: lax.cond(x > 0, lambda x: 2 * spy("a")(x), spy("a"), x),
    "vmap": lambda x: jax.vmap(spy("a"))(x * X) @ X,
}


@pytest.mark.parametrize("name", LOGGING if hasattr(jax.custom_vjp, "defvjp_with_logs") else [None])
def test_logs(name):
    f = LOGGING.get(name, jnp.sin)  # a JAX whose rules cannot log leaves them empty
    expected = jax.grad(f, with_logs=True)(2.0) if name else (jax.grad(f)(2.0), {})
    (by_vjp,), logs = mj.vjp(f, 2.0)[1].with_logs(1.0)
    for got in ((by_vjp, logs), jax.jit(mj.grad(f, with_logs=True))(2.0)):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), got, expected)
    assert mj.grad(lambda x: (f(x), 7), has_aux=True, with_logs=True)(2.0)[1] == 7
    np.testing.assert_allclose(mj.hessian(f)(2.0), jax.grad(jax.grad(f))(2.0), rtol=1e-5)
