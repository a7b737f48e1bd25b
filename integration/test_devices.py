"""One gradient function on one device, on several, and on a GPU."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.sharding import AxisType

import mooncake_jax as mj

P = jax.P
PLAIN = mj.Config(fast_rules=False)
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


class Network(linen.Module):
    """Large enough for the fast rules to take its convolutions, normalisations, pooling and attention."""

    axis: str | None = None

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(32, (3, 3), use_bias=False)(linen.relu(linen.Conv(32, (3, 3))(x)))
        x = linen.relu(linen.BatchNorm(False, axis_name=self.axis)(x))
        x = linen.Conv(16, (1, 1))(linen.Conv(32, (3, 3), feature_group_count=32)(x))
        x = linen.LayerNorm()(linen.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1, 16).reshape(len(x), -1, 2, 8))
        return linen.Dense(3)(jax.nn.dot_product_attention(x, x, x, is_causal=True).mean((1, 2)))


def loss(params, x, axis=None):
    logits, _ = Network(axis).apply({"params": params, "batch_stats": STATISTICS}, x, mutable="batch_stats")
    value = -linen.log_softmax(logits)[:, 0].mean()
    return lax.pmean(value, axis) if axis else value


RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((16, 32, 32, 3), np.float32)
_SHAPES = jax.eval_shape(Network().init, jax.random.key(0), IMAGES)
STATISTICS, PARAMS = jax.tree.map(
    lambda x: 0.2 * RNG.standard_normal(x.shape, np.float32), (_SHAPES["batch_stats"], _SHAPES["params"])
)


@functools.cache
def on_one_device():
    return jax.jit(jax.grad(loss))(PARAMS, IMAGES)


def assert_right(gradient):
    got, want = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (gradient, on_one_device()))
    assert np.linalg.norm(got - want) < 2e-3 * np.linalg.norm(want)


def spread(kind=AxisType.Auto):
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    return mesh, [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in ((PARAMS, P()), (IMAGES, P("batch")))]


def traffic(compiled):
    """How many collectives of each kind XLA runs, and how many numbers they deliver."""
    counts, sizes = collections.Counter(), collections.Counter()
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        counts[kind] += 1
        shapes = re.findall(r"\[([\d,]*)\]", results)
        sizes[kind] += sum(np.prod([int(size) for size in shape.split(",") if size]) for shape in shapes)
    return counts, sizes


def outside(engine, mesh):
    local = functools.partial(loss, axis="batch")
    return engine.grad(jax.shard_map(local, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P()))


def inside(engine, mesh):
    local = engine.grad(functools.partial(loss, axis="batch"))
    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())


STYLES = {
    "automatic": (AxisType.Auto, lambda engine, mesh: engine.grad(loss)),
    "explicit": (AxisType.Explicit, lambda engine, mesh: engine.grad(loss)),
    "grad of shard_map": (AxisType.Auto, outside),
    "shard_map of grad": (AxisType.Auto, inside),
}


def test_the_network_exercises_the_fast_rules():
    rules = lambda config: set(re.findall(r"\w+", str(mj.explain(loss, PARAMS, IMAGES, config=config))))
    assert len({word for word in rules(None) - rules(PLAIN) if not word[0].isdigit()}) >= 4


@two_devices
@pytest.mark.parametrize("style", STYLES)
def test_data_parallelism_gives_one_devices_gradient_with_no_more_traffic_than_jax(style):
    kind, gradient = STYLES[style]
    mesh, args = spread(kind)
    with jax.set_mesh(mesh):
        ours, theirs = (jax.jit(gradient(engine, mesh)).lower(*args).compile() for engine in (mj, jax))
        result = jax.device_get(ours(*args))
    assert_right(result)
    (our_counts, our_sizes), (their_counts, their_sizes) = traffic(ours), traffic(theirs)
    assert their_counts
    assert our_counts <= their_counts
    assert our_sizes <= their_sizes


@two_devices
def test_a_prepared_cache_keeps_its_arguments_shardings():
    _, args = spread()
    _, gradients = mj.prepare_gradient_cache(loss, *args, argnums=(0, 1))(*args)
    assert_right(gradients[0])
    for gradient, arg in zip(jax.tree.leaves(gradients), jax.tree.leaves(args)):
        assert gradient.sharding.is_equivalent_to(arg.sharding, arg.ndim)


def heavy_ops(gradient, platform):
    module = jax.export.export(jax.jit(gradient), platforms=[platform])(PARAMS, IMAGES).mlir_module()
    kinds = "convolution|reduce_window|select_and_scatter|dot_general|gather|while|custom_call"
    return collections.Counter(re.findall(rf"stablehlo\.({kinds})\b", module))


@pytest.mark.parametrize("route", ["grad", "differentiable"])
def test_a_gpu_gets_the_stock_convolution_window_and_dot_ops(route):
    gradient = mj.grad(loss) if route == "grad" else jax.grad(mj.differentiable(loss))
    stock = heavy_ops(jax.grad(loss), "cuda")
    assert stock["convolution"] and stock["select_and_scatter"] and stock["dot_general"]
    assert heavy_ops(gradient, "cuda") == stock
    assert heavy_ops(gradient, "cpu") != stock


def test_one_export_serves_both_platforms():
    exported = jax.export.export(jax.jit(mj.grad(loss)), platforms=["cpu", "cuda"])(PARAMS, IMAGES)
    assert_right(exported.call(jax.tree.map(jnp.asarray, PARAMS), IMAGES))
