"""What is lowered for CUDA: JAX's own ops, and nothing that is meant for a CPU. None of this needs a GPU."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback

import mooncake_jax as mj
from benchmarks.networks import NETWORKS, JaxLayers
from mooncake_jax.target import Target, compiling_for

shaped = jax.ShapeDtypeStruct
GIBIBYTE = shaped((64, 2048, 2048), "float32")
COUNTED = ("dot_general", "convolution", "while", "sort", "custom_call", "optimization_barrier", "reduce_precision")


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def op_counts(module):
    """How often each op is written, counting a function's for each call of it."""
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=func\.func|\Z)", module, re.DOTALL))

    @functools.cache
    def within(name):
        own = collections.Counter(re.findall(rf"stablehlo\.({'|'.join(COUNTED)})\b", bodies[name]))
        return sum(map(within, re.findall(r"[ .]call @(\w+)", bodies[name])), own)

    return within("main")


def product_types(module):
    return collections.Counter(re.findall(r"dot_general.*: \((.*)\) ->", module))


def saved_bytes(engine, loss, params, *batch):
    pullback = jax.eval_shape(lambda params, *batch: engine.vjp(lambda p: loss(p, *batch), params)[1], params, *batch)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


def assert_no_more_than_jax(loss, *args):
    ours, theirs = (op_counts(lowered(engine.value_and_grad(loss), *args)) for engine in (mj, jax))
    assert ours <= theirs


@pytest.mark.parametrize("name", NETWORKS)
def test_a_benchmark_model_costs_no_more_than_under_jax(name):
    loss, params, batch = NETWORKS[name]()
    loss = functools.partial(loss, JaxLayers())
    assert_no_more_than_jax(loss, params, *batch)
    with compiling_for(Target("cuda")):
        assert saved_bytes(mj, loss, params, *batch) <= saved_bytes(jax, loss, params, *batch)


def test_a_product_in_a_loop_keeps_its_operands_in_order():
    loss = lambda w, h: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=3)[0].sum()
    args = shaped((512, 512), "float32"), shaped((16, 512), "float32")
    ours, theirs = (product_types(lowered(engine.grad(loss, (0, 1)), *args)) for engine in (mj, jax))
    assert ours == theirs != product_types(lowered(mj.grad(loss, (0, 1)), *args, platform="cpu"))


def in_place(x):
    return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(jnp.sin(y[i - 1]) * y[i]), x)


HINTED_ON_A_CPU = {
    "scatter": lambda x: jnp.zeros(10**6).at[x[:, 0].astype(int)].set(x[:, 1]),
    "scatter-max": lambda x: jnp.zeros(10**6).at[x[:, 0].astype(int)].max(x[:, 1]),
    "writes in a loop": in_place,
    "softmax": mj.nn.softmax,
    "layernorm": mj.nn.layernorm,
    "sigmoid": jax.nn.sigmoid,
}


@pytest.mark.parametrize("name", HINTED_ON_A_CPU)
def test_no_hint_or_sort_for_the_cpu_is_lowered_for_cuda(name):
    gradient = mj.value_and_grad(lambda x: jnp.sin(HINTED_ON_A_CPU[name](x)).sum())
    on_cuda, on_cpu = (op_counts(lowered(gradient, shaped((512, 64), "float32"), platform=p)) for p in ("cuda", "cpu"))
    assert set(on_cuda) <= {"while"} and not set(on_cpu) <= {"while"}


def layers(ws, x):
    return lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, ws)[0].sum()


def loops_in(loss, *args, platform="cuda", **options):
    return op_counts(lowered(mj.grad(loss, config=mj.Config(**options)), *args, platform=platform))["while"]


@pytest.mark.usefixtures("without_native")
def test_only_a_cpu_or_a_budget_of_the_users_recomputes_a_scan():
    args = shaped((96, 1024, 1024), "bfloat16"), shaped((16, 1024, 1024), "bfloat16")
    assert loops_in(layers, *args) == 2
    assert loops_in(layers, *args, platform="cpu") > 2
    assert loops_in(layers, *args, loop_memory=2**30) > 2
    assert mj.Config() != mj.Config(loop_memory=2**30) == mj.Config(loop_memory=int(mj.Config().loop_memory))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.usefixtures("without_native")
def test_the_default_budget_refuses_no_loop(platform):
    until_small = lambda x: lax.while_loop(lambda h: h.max() > 0.1, jnp.sin, x).sum()
    for loss, *args in [(layers, shaped((24, 2048, 2048), "float32"), GIBIBYTE), (until_small, GIBIBYTE)]:
        assert loops_in(loss, *args, platform=platform) >= 2
        with pytest.raises(mj.LoopMemoryError):
            loops_in(loss, *args, platform=platform, loop_memory=2**30)


@pytest.mark.usefixtures("without_native")
def test_the_default_budget_tapes_a_scan_that_cannot_run_again():
    draw = lambda: io_callback(lambda: 1.0, shaped((), "float32"))
    loss = lambda x: lax.scan(lambda h, _: (jnp.sin(h * draw()), None), x, length=50)[0].sum()
    assert loops_in(loss, GIBIBYTE, platform="cpu") == 2


def test_a_budget_counts_the_bytes_on_one_device():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    loss = lambda x: lax.scan(lambda h, _: (jnp.sin(h), None), x, length=100)[0].sum()
    with jax.set_mesh(mesh):
        for spec, strategy in ((jax.P("batch"), "tapes all"), (jax.P(), "checkpoints")):
            x = jax.device_put(jnp.ones(512), jax.NamedSharding(mesh, spec))
            assert strategy in str(mj.explain(loss, x, config=mj.Config(loop_memory=100 * 1024)))


def test_each_order_of_derivative_has_one_program_for_each_platform():
    function = lambda x: jax.nn.softmax(x * x)[0, 0]
    for _ in range(3):
        function = (lambda inner: lambda x: jnp.sin(mj.grad(inner)(x)).sum())(function)
    assert str(jax.make_jaxpr(function)(jnp.ones((64, 64)))).count("branches_platforms") == 2
