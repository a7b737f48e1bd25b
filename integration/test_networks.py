"""Short training runs under each neural-network library, which must follow those with JAX's gradients."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen, nnx

import mooncake_jax as mj
from mooncake_jax.ext import equinox as mj_equinox
from mooncake_jax.ext import flax as mj_flax
from mooncake_jax.ext.keras import use_mooncake
from tests.helpers import assert_same

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.standard_normal((8, 6, 6, 2), np.float32), RNG.integers(3, size=8, dtype=np.int32)
SGD = optax.sgd(0.05, momentum=0.9)
STEPS = 5


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def assert_same_run(ours, theirs):
    as_numbers = lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    assert_same(*jax.tree.map(as_numbers, [ours, theirs]), rtol=1e-3, atol=1e-5)


def train(value_and_grad, loss, params, state):
    """The losses, and the final parameters and state, for ``loss(params, state, key) -> (value, state)``."""

    def step(carry, key):
        params, state, moments = carry
        (value, state), gradient = value_and_grad(loss, has_aux=True)(params, state, key)
        updates, moments = SGD.update(gradient, moments)
        return (optax.apply_updates(params, updates), state, moments), value

    final, losses = jax.lax.scan(step, (params, state, SGD.init(params)), jax.random.split(jax.random.key(1), STEPS))
    assert losses[-1] < losses[0]
    return losses, final


def assert_trains_alike(config, *problem, ours=mj.value_and_grad, theirs=jax.value_and_grad):
    assert_same_run(train(functools.partial(ours, config=config), *problem), train(theirs, *problem))


def test_linen(witnessed):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.relu(linen.BatchNorm(False)(linen.Conv(4, (3, 3))(x)))
            x = linen.Dropout(0.2, deterministic=False)(linen.max_pool(x, (2, 2), (2, 2)))
            return linen.Dense(3)(jnp.tanh(x).reshape(len(x), -1))

    variables = jax.jit(Network().init)(jax.random.key(0), IMAGES)

    def loss(params, state, key):
        logits, state = Network().apply({"params": params, **state}, IMAGES, rngs=key, mutable="batch_stats")
        return cross_entropy(logits), state

    assert_trains_alike(witnessed, loss, variables.pop("params"), variables)


def test_haiku(witnessed):
    @hk.transform_with_state
    def network(x):
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.SeparableDepthwiseConv2D(2, 3)(x), is_training=True))
        x = hk.dropout(hk.next_rng_key(), 0.2, hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "SAME"))
        return cross_entropy(hk.Linear(3)(hk.Flatten()(jnp.tanh(x))))

    loss = lambda params, state, key: network.apply(params, state, key, IMAGES)
    assert_trains_alike(witnessed, loss, *jax.jit(network.init)(jax.random.key(0), IMAGES))


def test_equinox(witnessed):
    first, second = jax.random.split(jax.random.key(0))
    layers = [
        eqx.nn.Conv2d(2, 4, 3, key=first),
        eqx.nn.BatchNorm(4, "batch", mode="batch"),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Dropout(0.2),
        eqx.nn.Lambda(lambda x: jnp.tanh(x).ravel()),
        eqx.nn.Linear(16, 3, key=second),
    ]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, state, key):
        apply = lambda x, key: eqx.combine(params, static)(x.T, state, key=key)
        logits, state = jax.vmap(apply, out_axes=(0, None), axis_name="batch")(IMAGES, jax.random.split(key, 8))
        return cross_entropy(logits), state

    ours, theirs = mj_equinox.filter_value_and_grad, eqx.filter_value_and_grad
    assert_trains_alike(witnessed, loss, params, state, ours=ours, theirs=theirs)


def test_equinox_filters_decorates_and_binds_as_the_original():
    def results(filter_grad):
        class Scaled(eqx.Module):
            scale: jax.Array
            count: jax.Array
            activation: object

            @filter_grad(has_aux=True)
            def slopes(self, x, *, power):
                return self.activation(self.scale * x) ** power * self.count, "a label"

            def __call__(self, x):
                return self.scale * x

        model = Scaled(jnp.float32(2), jnp.int32(3), jnp.sin)
        gradient, label = eqx.filter_jit(model.slopes)(0.5, power=2)
        with pytest.raises(TypeError, match="position"):
            filter_grad(model)(x=1.0)
        return gradient.scale, gradient.count, gradient.activation, label, jax.tree.leaves(filter_grad(model))[0]

    ours, theirs = results(mj_equinox.filter_grad), results(eqx.filter_grad)
    assert ours == (pytest.approx(theirs[0]), None, None, "a label", 2)


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.dropout(self.norm(self.conv(x)))).mean((1, 2)))


@pytest.mark.parametrize("mode", [{}, {"graph": False}], ids=["graph", "tree"])
def test_nnx_state_advances_as_under_nnx_grad(witnessed, mode):
    def run(value_and_grad):
        model = NnxNetwork(nnx.Rngs(0))
        optimiser = nnx.Optimizer(model, SGD, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimiser):
            if mode:  # a tree has no filters, so what is not differentiated is a separate argument
                graph, params, rest = nnx.split(model, nnx.Param, ...)
                loss = lambda params, rest: cross_entropy(nnx.merge(graph, params, rest)(IMAGES))
                value, gradient = value_and_grad(loss, **mode)(params, rest)
            else:
                value, gradient = value_and_grad(lambda model: cross_entropy(model(IMAGES)))(model)
            optimiser.update(model, gradient)
            return value

        losses = [step(model, optimiser) for _ in range(STEPS)]
        assert model.dropout.rngs.count[...] == STEPS
        return losses, nnx.state(model)

    assert_same_run(run(functools.partial(mj_flax.value_and_grad, config=witnessed)), run(nnx.value_and_grad))


def test_nnx_filters_shared_objects_and_changes_of_structure():
    def outcome(grad):
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        layer.calls = 0

        @grad(argnums=(nnx.DiffState(0, nnx.PathContains("kernel")), 1), has_aux=True)
        def gradient(layers, x, scale):
            hidden = layers[0](x)
            layers[0].hidden = nnx.data(nnx.Intermediate(hidden))
            layers[0].calls += 1
            return scale * jnp.sin(layers[1](hidden)).sum(), layers[1]

        slopes, returned = gradient(nnx.List([layer, layer]), jnp.ones(2), scale=2.0)
        assert returned is layer
        assert layer.calls == 1
        return slopes, nnx.state(layer)

    assert_same_run(outcome(mj_flax.grad), outcome(nnx.grad))


def keras_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(4, 3, kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Dropout(0.2),
            layers.Activation("tanh"),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_keras_fit(witnessed, tmp_path):
    def run(change):
        model = keras_model()
        options = {"x": IMAGES, "y": LABELS, "batch_size": 4, "shuffle": False, "verbose": 0}
        model.fit(**options)  # so that there is a compiled step to be replaced
        history = change(model).fit(epochs=3, validation_data=(IMAGES, LABELS), **options).history
        model.save(tmp_path / "model.keras")
        return jax.tree.map(np.float32, history), keras.models.load_model(tmp_path / "model.keras").get_weights()

    assert_same_run(run(lambda model: use_mooncake(model, witnessed)), run(lambda model: model))


def test_keras_mistakes(monkeypatch):
    with pytest.raises(TypeError, match=r"keras\.Model"):
        use_mooncake(keras.layers.Dense(1))
    model = keras.Sequential()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        use_mooncake(model)
