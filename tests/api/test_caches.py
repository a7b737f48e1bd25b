import concurrent.futures
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from tests.helpers import assert_same, compilations

PARAMS = {"w": jnp.arange(6.0).reshape(2, 3) / 7, "b": jnp.array([0.5, -0.5])}
X = jnp.array([0.3, -0.2, 0.9])
DIRECTION = jax.tree.map(jnp.cos, PARAMS)
REUSE = mj.Config(reuse_buffers=True)


def layer(params, x):
    return jnp.tanh(params["w"] @ x + params["b"])


def loss(params, x):
    return jnp.sum(layer(params, x) ** 2)


def with_aux(f):
    return lambda *args: (f(*args), {"twice": 2 * args[1], "label": "text"})


@pytest.mark.parametrize("argnums", [0, (0,), (1, 0)])
@pytest.mark.parametrize("config", [None, REUSE, mj.Config(chunk_size=4)], ids=["default", "reuse", "chunks"])
def test_every_cache_agrees_with_jax(argnums, config):
    args, options = (PARAMS, X), {"argnums": argnums, "config": config}
    directions = (DIRECTION, X + 1)
    tangents = directions[argnums] if isinstance(argnums, int) else tuple(directions[i] for i in argnums)
    chosen = {argnums} if isinstance(argnums, int) else set(argnums)
    full = tuple(d if i in chosen else jax.tree.map(jnp.zeros_like, d) for i, d in enumerate(directions))
    value, gradient = jax.value_and_grad(loss, argnums)(*args)
    y = layer(*args)

    assert_same(mj.prepare_gradient_cache(loss, *args, **options)(*args), (value, gradient))
    assert_same(mj.prepare_pullback_cache(layer, *args, **options)(2 * y, *args), (y, gradient))
    assert_same(mj.prepare_derivative_cache(layer, *args, **options)(tangents, *args), jax.jvp(layer, args, full))
    assert_same(mj.prepare_jacobian_cache(layer, *args, **options)(*args), (y, jax.jacrev(layer, argnums)(*args)))
    product = jax.jvp(jax.grad(loss, argnums), args, full)[1]
    assert_same(mj.prepare_hvp_cache(loss, *args, **options)(tangents, *args), (value, gradient, product))
    hessian = jax.hessian(loss, argnums)(*args)
    assert_same(mj.prepare_hessian_cache(loss, *args, **options)(*args), (value, gradient, hessian))


@pytest.mark.parametrize(
    ("prepare", "f", "leading"),
    [
        (mj.prepare_gradient_cache, loss, ()),
        (mj.prepare_pullback_cache, layer, (jnp.ones(2),)),
        (mj.prepare_derivative_cache, layer, (DIRECTION,)),
        (mj.prepare_jacobian_cache, layer, ()),
        (mj.prepare_hvp_cache, loss, (DIRECTION,)),
        (mj.prepare_hessian_cache, loss, ()),
    ],
)
def test_aux_comes_with_the_value(prepare, f, leading):
    (value, aux), *_ = prepare(with_aux(f), PARAMS, X, has_aux=True)(*leading, PARAMS, X)
    assert_same((value, aux["twice"]), (f(PARAMS, X), 2 * X))
    assert aux["label"] == "text"


def test_jacobian_mode_follows_the_shape():
    tall = mj.prepare_jacobian_cache(lambda x: jnp.outer(x, x), X)
    assert "forward-mode" in repr(tall)
    assert "reverse-mode" in repr(mj.prepare_jacobian_cache(layer, PARAMS, X))
    assert_same(tall(X)[1], jax.jacfwd(lambda x: jnp.outer(x, x))(X))


@pytest.mark.parametrize("config", [None, REUSE])
def test_prepared_from_shapes_and_never_compiled_again(config):
    traces = []

    def counted(params, x, scale):
        traces.append(None)
        return scale * loss(params, x)

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), PARAMS)
    cache = mj.prepare_gradient_cache(counted, shapes, X, 2.0, config=config)
    want = jax.value_and_grad(lambda p: 3 * loss(p, X))(PARAMS)
    on_host, strong = jax.tree.map(lambda a: np.asarray(a, np.float64), PARAMS), jnp.float32(3)
    jax.clear_caches()
    with compilations() as seen:
        results = [jax.device_get(cache(p, X, s)) for p in (PARAMS, on_host) for s in (3.0, np.float32(3), strong)]
    assert (seen, len(traces)) == ([], 1)
    for result in results:
        assert_same(result, want)


def test_a_static_argument_changed_in_place_is_a_mismatch():
    options = {"scale": 2.0, "weights": np.ones(3)}
    f = lambda x, options: options["scale"] * x @ options["weights"]
    cache = mj.prepare_gradient_cache(f, X, options, static_argnums=1)
    options["scale"] = 3.0
    with pytest.raises(mj.CacheMismatchError, match=r"'scale': 2\.0.*'scale': 3\.0"):
        cache(X, options)
    options["scale"] = 2.0
    assert_same(cache(X, options)[1], jnp.full(3, 2.0, X.dtype))
    options["weights"][0] = 5
    with pytest.raises(mj.CacheMismatchError):
        cache(X, options)


def test_static_leaves_and_arguments():
    def f(model, x, power):
        return jnp.sum(model["activation"](model["w"] * x) ** power)

    model = {"w": X, "activation": jnp.sin, "name": "net"}
    cache = mj.prepare_gradient_cache(f, model, X, 2, static_argnums=2)
    assert_same(cache(model, X, 2)[1], {"w": X * jnp.sin(2 * X * X), "activation": None, "name": None})
    with pytest.raises(mj.CacheMismatchError, match=r"value 2 at power, but got the static value 3"):
        cache(model, X, 3)
    with pytest.raises(mj.CacheMismatchError, match=r"value 2\.0"):
        cache(model, X, 2.0)
    with pytest.raises(mj.CacheMismatchError, match=r"model\['activation'\]"):
        cache({**model, "activation": jnp.cos}, X, 2)
    with pytest.raises(ValueError, match="both argnums and static_argnums"):
        mj.prepare_gradient_cache(f, model, X, 2, static_argnums=0)


@pytest.mark.parametrize("config", [None, REUSE])
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({**PARAMS, "w": jnp.ones((2, 4))}, X), r"float32\[2, 3\].* at params\['w'\], but got float32\[2, 4\]"),
        ((PARAMS, X.astype(jnp.float16)), r"float32\[3\].* at x, but got float16\[3\]"),
        (({"w": PARAMS["w"]}, X), r"missing params\['b'\]"),
        (({**PARAMS, "b": [X]}, X), r"unexpected params\['b'\]\[0\]"),
        (({**PARAMS, "b": None}, X), r"at params\['b'\], but got .*None"),
        ((PARAMS, "text"), r"at x, but got 'text'"),
        ((PARAMS,), r"takes 2 argument"),
        ((PARAMS, jax.device_put(X, jax.devices("cpu")[1])), r"at x, but got SingleDeviceSharding"),
    ],
)
def test_a_mismatch_names_the_leaf_and_leaves_the_cache_usable(args, message, config):
    cache = mj.prepare_gradient_cache(loss, PARAMS, X, config=config)
    before = cache(PARAMS, X)
    with pytest.raises(mj.CacheMismatchError, match=message):
        cache(*args)
    assert_same(before, jax.value_and_grad(loss)(PARAMS, X))
    assert_same(cache(PARAMS, X), jax.value_and_grad(loss)(PARAMS, X))


@pytest.mark.parametrize("config", [None, REUSE])
def test_inlined_under_jit_and_vmap(config):
    cache, reference = mj.prepare_gradient_cache(loss, PARAMS, X, config=config), jax.value_and_grad(loss)
    batch = jnp.stack([X, 2 * X])
    earlier = cache(PARAMS, X)
    assert_same(jax.jit(cache)(PARAMS, X), earlier)
    assert_same(jax.vmap(cache, (None, 0))(PARAMS, batch), jax.vmap(reference, (None, 0))(PARAMS, batch))
    with pytest.raises(mj.CacheMismatchError, match="at x"):
        jax.jit(cache)(PARAMS, batch)


def test_reuse_takes_back_results_and_spares_inputs_and_views():
    cache = mj.prepare_gradient_cache(lambda x: jnp.sum(x**3), X, config=REUSE)
    value, first = cache(X)
    address = first.unsafe_buffer_pointer()
    _, second = cache(2 * X)
    assert second.unsafe_buffer_pointer() == address
    for taken in (value, first):
        with pytest.raises(RuntimeError, match="deleted"):
            taken + 1

    view = np.asarray(second)
    _, third = cache(X)
    np.testing.assert_allclose(view, 12 * X**2, rtol=1e-6)
    assert second.is_deleted()

    _, fourth = cache(third)
    assert_same((third, fourth), (3 * X**2, 27 * X**4))
    alias = jax.device_put(fourth)
    assert_same((cache(alias)[1], alias), (3 * (27 * X**4) ** 2, 27 * X**4))


@pytest.mark.parametrize("config", [None, REUSE])
def test_threads_get_their_own_results(config):
    cache = mj.prepare_gradient_cache(lambda x: jnp.sum(x**2), X, config=config)

    def work(scale):
        return all(np.array_equal(cache(np.full(3, scale + i, "f"))[1], [2 * (scale + i)] * 3) for i in range(200))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(0, 4000, 1000)))


@pytest.mark.parametrize("config", [None, REUSE])
def test_nothing_accumulates_over_many_calls(config):
    cache = mj.prepare_gradient_cache(loss, PARAMS, X, config=config)

    def census(calls):
        for _ in range(calls):
            jax.block_until_ready(cache(PARAMS, X))
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    (arrays, objects), (later_arrays, later_objects) = census(10), census(10_000)
    assert later_arrays <= arrays
    assert later_objects < objects + 100


@pytest.mark.parametrize("config", [None, REUSE])
def test_gradients_are_sharded_as_their_arguments(config):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    w = jax.device_put(jnp.arange(8.0).reshape(4, 2), jax.NamedSharding(mesh, jax.P("d")))
    cache = mj.prepare_gradient_cache(lambda w: jnp.sum(w.sum(0) ** 2), w, config=config)
    for _ in range(2):
        _, gradient = cache(w)
        assert gradient.sharding.is_equivalent_to(w.sharding, 2)
        np.testing.assert_allclose(gradient, [[24, 32]] * 4)


def test_repr_shows_signature_time_and_memory():
    text = repr(mj.prepare_gradient_cache(loss, PARAMS, X))
    for part in ("gradient cache of loss", "2 leaves, 8 numbers", "float32[3]", "built in", "temporary"):
        assert part in text


def test_a_second_process_loads_from_the_persistent_cache(tmp_path):
    script = """
import jax, jax.numpy as jnp, numpy as np, mooncake_jax as mj
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
mj.prepare_gradient_cache(lambda w: jnp.sum(jax.nn.relu(w @ w).max(0)), np.ones((3, 3), "f"))
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", script]
    printed = [subprocess.check_output(command, env=os.environ | settings, text=True).split() for _ in range(2)]
    assert printed == [["0", "1"], ["1", "0"]]
