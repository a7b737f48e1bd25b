"""Every entry point takes the same way through the pipeline, frozen code and code with no derivative included."""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax.ops.kernel import kernel_op, same_axes
from mooncake_jax.target import Target, compiling_for
from tests.helpers import assert_same, equations

PLAIN = mj.Config(fast_rules=False)
LAYOUT = ("NHWC", "HWIO", "NHWC")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]


def lowered(function, *args, platform="cpu"):
    function = function if hasattr(function, "trace") else jax.jit(function)
    return function.trace(*args).lower(lowering_platforms=(platform,)).as_text()


def primitives(function, *args):
    with compiling_for(Target("cpu")):
        return {eqn.primitive.name for eqn in equations(jax.make_jaxpr(function)(*args))}


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, LAYOUT, x.shape[-1])


IMAGE = (8, 16, 16, 32), (3, 3, 1, 32)


@pytest.fixture
def tiny_tiles(tuned):
    tuned(TILE_QUERIES=4, TILE_SCORES=64, ATTENTION_LEAST_SCORES=64, ATTENTION_LEAST_QUERIES=1, ATTENTION_LEAST_KEYS=1)


# ---- mj.jit


def test_jit_gives_kernels_to_code_with_no_derivative():
    args = normal(*IMAGE)
    assert "stablehlo.convolution" not in lowered(mj.jit(depthwise), *args)
    assert "stablehlo.convolution" in lowered(mj.jit(depthwise, PLAIN), *args)
    assert "stablehlo.convolution" in lowered(mj.jit(depthwise), *args, platform="cuda")
    assert_same(mj.jit(depthwise)(*args), depthwise(*args), atol=1e-5)


def test_jit_takes_the_options_of_jax_jit():
    @mj.jit(static_argnames="power", donate_argnums=0)
    def raised(x, *, power, shift=0.0):
        return {"y": x**power + shift if power > 1 else x}

    x = jnp.arange(3.0)
    assert raised(x, power=2, shift=1.0)["y"].tolist() == [1, 2, 5]
    assert x.is_deleted()


@pytest.mark.parametrize("outer", [jax, mj], ids=["jax", "mj"])
@pytest.mark.parametrize("inner", [jax, mj], ids=["jax", "mj"])
def test_jit_composes_with_derivatives_and_vmap(outer, inner):
    x, w = normal((2, 1, 5, 5, 4), (3, 3, 1, 4))
    loss = lambda w, x: jnp.sin(depthwise(x, w)).sum()
    step = lambda engine: lambda w, x: (engine.grad(loss)(w, x) ** 2).sum()
    got = jax.vmap(outer.grad(mj.jit(step(inner))), (None, 0))(w, x)
    assert_same(got, jax.vmap(jax.grad(step(jax)), (None, 0))(w, x), rtol=1e-3, atol=1e-3)


def test_jit_runs_an_effect_once_and_writes_to_a_ref():
    seen, total = [], jax.new_ref(jnp.zeros(2))

    @mj.jit
    def accumulate(x):
        jax.debug.callback(seen.append, x[0])
        total[...] += x
        return 2 * x

    assert [accumulate(jnp.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    jax.effects_barrier()
    assert (len(seen), total[...].tolist()) == (2, [2, 2])


def test_jit_refuses_what_is_not_a_function_or_a_config():
    with pytest.raises(TypeError, match="Expected a function"):
        mj.jit(3)
    with pytest.raises(TypeError, match="Config"):
        mj.jit(jnp.sin, "fast")


# ---- frozen code


def pooled(x, w):
    return lax.reduce_window(x * w[0, 0], -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


FROZEN = {
    "convolution": (depthwise, "mooncake_convolution"),
    "pooling": (pooled, "mooncake_pool"),
    "attention": (lambda x, w: jax.nn.dot_product_attention(x, x * w[0, 0], x), "mooncake_attention"),
    "in a loop": (lambda x, w: lax.fori_loop(0, 2, lambda _, x: depthwise(x, w), x), "mooncake_convolution"),
    "in a checkpoint": (jax.checkpoint(depthwise), "mooncake_convolution"),
}


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_code_gets_kernels(name, tiny_tiles):
    backbone, kernel = FROZEN[name]
    loss = lambda head, x, w: jnp.tanh(backbone(x, w).mean((1, 2)) @ head).sum()
    args = normal(4, (2, 8, 8, 4), (3, 3, 1, 4))
    assert kernel in primitives(mj.grad(loss), *args)
    assert_same(jax.jit(mj.grad(loss))(*args), jax.grad(loss)(*args), atol=1e-5)


def test_a_frozen_value_may_leave_the_function():
    def step(head, x, w):
        kept = []

        def loss(head):
            kept.append(depthwise(x, w))
            return (kept[0] @ head).sum()

        return mj.grad(loss)(head), kept[0]

    head, x, w = normal(4, (2, 8, 8, 4), (3, 3, 1, 4))
    assert_same(jax.jit(step)(head, x, w), (depthwise(x, w).sum((0, 1, 2)), depthwise(x, w)), atol=1e-4)


# ---- kernel ops


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_attention_of_each_example(axes, tiny_tiles):
    def loss(q, k, bias):
        return jnp.sin(jax.nn.dot_product_attention(q, k, k * 2, bias, is_causal=True)).sum()

    args = [x if axis == 0 else x[0] for x, axis in zip(normal(*[(3, 2, 8, 2, 4)] * 2, (3, 1, 2, 8, 8)), axes)]
    got, want = (jax.jit(jax.vmap(engine.grad(loss, (0, 1, 2)), axes))(*args) for engine in (mj, jax))
    assert_same(got, want, atol=2e-5)


def test_the_jacobian_of_attention(tiny_tiles):
    function = lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)[0, -1]
    (x,) = normal((1, 8, 2, 2))
    assert_same(jax.jit(mj.jacrev(function))(x), jax.jacrev(function)(x), atol=1e-5)


def test_a_kernel_op_chooses_at_lowering_and_sees_the_batch():
    seen = []

    def on_cpu(target, x):
        seen.append((target.platform, x.shape))
        return x + x if x.size > 4 else None

    double = kernel_op("test_double", lambda x: 2 * x, same_axes, {"cpu": [on_cpu]})
    x = jnp.ones((3, 2))
    assert "stablehlo.multiply" in lowered(double, x[0])
    assert "stablehlo.add" in lowered(jax.vmap(double), x)
    assert "stablehlo.multiply" in lowered(double, x, platform="cuda")
    assert seen == [("cpu", (2,)), ("cpu", (3, 2))]
    for engine in (mj, jax):
        assert engine.grad(lambda x: (double(x) ** 2).sum())(x).tolist() == [[8, 8]] * 3


# ---- the stages


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jax.nn.sigmoid(h @ w + x) * jnp.tanh(h), None), xs[0], xs)[0].sum()


def test_plain_rules_leave_no_hint_and_no_approximation():
    args = normal((64, 64), (4, 32, 64))
    for engine in (mj.grad, lambda f, config: lambda w, xs: mj.jvp(f, (w, xs), (w, xs), config=config)):
        text = lowered(engine(recurrent, config=PLAIN), *args)
        assert not re.findall("optimization_barrier|bitcast_convert|custom_call|LayoutConstraint", text)
    assert "bitcast_convert" in lowered(mj.grad(lambda x: jax.nn.sigmoid(x).sum()), args[0])


def deep(ws, x):
    for w in ws:
        x = jax.nn.silu(x @ w)
    return x


def test_every_reverse_transform_recomputes_activations(tuned):
    tuned(REMAT_LEAST_BYTES=1, REMAT_LEAST_TOTAL=1)
    *ws, x = normal(*[(4, 4)] * 3, (16, 4))
    function = lambda ws: deep(ws, x)
    transforms = [
        lambda engine: engine.grad(lambda ws: function(ws).sum()),
        lambda engine: engine.jacrev(function),
        lambda engine: lambda ws: engine.vjp(function, ws)[1](x),
        lambda engine: lambda ws: jax.linear_transpose(engine.vjp(function, ws)[1], x)((ws,)),
    ]
    for transform in transforms[:3]:
        assert "mooncake_ready" in primitives(transform(mj), ws)
    for transform in transforms:
        assert_same(jax.jit(transform(mj))(ws), transform(jax)(ws), rtol=1e-4, atol=1e-4)


def test_forward_mode_through_a_loop_with_invariants():
    def function(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ jnp.sin(w) + x @ w), h @ w), xs[0], xs)

    args = tuple(normal((8, 8), (5, 3, 8)))
    assert_same(*(jax.jit(lambda args, e=e: e.jvp(function, args, args))(args) for e in (mj, jax)), atol=1e-4)


def test_the_mask_of_a_slice_is_no_larger_than_it_must_be():
    loss = lambda x: jnp.sqrt(x)[:, 1].sum() + jnp.sqrt(x)[:, 3:].sum()
    x = jnp.full((6, 5, 7), 4.0).at[:, 0].set(0)
    want = np.broadcast_to(np.float32([0, 0.25, 0, 0.25, 0.25])[:, None], x.shape)
    assert_same(jax.jit(mj.grad(loss))(x), want)
    pads = [eqn.outvars[0].aval for eqn in equations(jax.make_jaxpr(mj.grad(loss))(x)) if eqn.primitive.name == "pad"]
    assert {aval.shape for aval in pads if aval.dtype == bool} <= {(1, 5, 1), (1, 1, 1), (1, 2, 1)}


# ---- explain, and keyword arguments


def test_explain_prints_the_program_after_each_stage():
    report = mj.explain(lambda x, w: depthwise(x, w).sum(), *normal(*IMAGE))
    assert report.stages == ["trace", "blocks", "correct", "simplify", "loops", "fuse", "joint"]
    assert "conv_general_dilated" in report.after("simplify") and "conv_general_dilated" not in report.after("fuse")
    assert "the reverse pass" in report.after("joint")
    assert report.rewrites["convolution"] == 1 and report.coverage["fast rules"] > 0.8
    with pytest.raises(ValueError, match="simplify"):
        report.after("lowering")


def test_explain_says_why_attention_was_missed():
    def loss(x):
        weights = jax.nn.softmax(x @ x.T)
        return (weights @ x).sum() + (weights**2).sum()

    report = mj.explain(loss, jax.ShapeDtypeStruct((2048, 32), "float32"))
    assert [miss for miss in report.near_misses if miss.startswith("attention at test_pipeline.py")]
    assert report.near_misses[0] in str(report)


def test_keyword_arguments_cannot_clash_with_our_own():
    def loss(x, *, config, argnums):
        return (x**argnums).sum() * config

    x, keywords = jnp.ones(2), {"config": 2.0, "argnums": 3}
    assert mj.explain(loss, x, kwargs=keywords).rows
    cache = mj.prepare_gradient_cache(loss, x, kwargs=keywords, static_argnames="argnums")
    assert cache(x, config=5.0, argnums=3)[1].tolist() == [15, 15]
    with pytest.raises(mj.CacheMismatchError, match="argnums"):
        cache(x, config=5.0, argnums=4)


def test_no_import_of_our_own_is_deferred():
    trees = {path: ast.parse(path.read_text()) for path in Path(mj.__file__).parent.rglob("*.py")}
    assert len(trees) > 100
    deferred = [
        f"{path}:{node.lineno}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level and node not in tree.body
    ]
    assert deferred == []
