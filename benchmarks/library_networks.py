"""Networks as people write them in Flax, Equinox, Haiku and Keras, with awkward sizes and layouts.

``LIBRARY_NETWORKS[name]()`` gives ``(loss, params, batch)``, and ``loss(params, *batch)`` is a scalar.
"""

import os

import jax
import jax.numpy as jnp

from .networks import Source


def key():
    """Not a constant, or importing this module would claim a GPU's memory."""
    return jax.random.key(0)


def cross_entropy(logits, labels):
    """As optax spells it. Equinox, Haiku and Keras can be installed without optax."""
    chosen = jnp.take_along_axis(logits, labels[..., None], -1).take(0, -1)
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def from_linen(module, x, labels):
    variables = jax.jit(module.init)(key(), x)
    params = variables.pop("params")

    def loss(params, state, x, labels):
        return cross_entropy(module.apply({"params": params, **state}, x, mutable=list(state))[0], labels)

    return loss, params, (variables, x, labels)


def flax_resnet():
    """Batch normalisation with running statistics, on 45x61 images."""
    import flax.linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            def unit(x, width, size, stride=1):
                return nn.BatchNorm(use_running_average=False)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

            x = nn.max_pool(nn.relu(unit(x, 48, 5)), (3, 3), (2, 2), "SAME")
            for width, stride in ((48, 1), (96, 2), (96, 1)):
                y = unit(nn.relu(unit(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (x if stride == 1 else unit(x, width, 1, stride)))
            return nn.Dense(10)(x.mean((1, 2)))

    s = Source()
    return from_linen(Network(), s.normal(12, 45, 61, 3), s.labels(10, 12))


def flax_transformer():
    """Flax's own attention with a causal mask array, RMS normalisation and a gated feed-forward block."""
    import flax.linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x, mask = nn.Embed(700, 192)(ids), nn.make_causal_mask(ids)
            for _ in range(2):
                x = x + nn.MultiHeadDotProductAttention(6)(nn.RMSNorm()(x), mask=mask)
                h = nn.RMSNorm()(x)
                x = x + nn.Dense(192)(nn.silu(nn.Dense(512)(h)) * nn.Dense(512)(h))
            return nn.Dense(700)(x)

    s = Source()
    return from_linen(Network(), s.labels(700, 3, 450), s.labels(700, 3, 450))


def flax_gru():
    import flax.linen as nn

    s = Source()
    network = nn.Sequential([nn.RNN(nn.GRUCell(200)), nn.Dense(50)])
    return from_linen(network, s.normal(12, 120, 80), s.labels(50, 12, 120))


def nnx_volumes():
    """Three spatial axes, group normalisation, a transposed convolution, and a batch of one."""
    from flax import nnx

    r, s = nnx.Rngs(0), Source()
    network = nnx.Sequential(
        nnx.Conv(2, 16, (3, 3, 3), rngs=r),
        nnx.GroupNorm(16, 4, rngs=r),
        nnx.silu,
        lambda x: nnx.max_pool(x, (2, 2, 2), (2, 2, 2)),
        nnx.Conv(16, 32, (3, 3, 3), rngs=r),
        nnx.GroupNorm(32, 4, rngs=r),
        nnx.silu,
        nnx.ConvTranspose(32, 4, (2, 2, 2), (2, 2, 2), rngs=r),
    )
    graph, params = nnx.split(network)
    loss = lambda params, x, labels: cross_entropy(nnx.merge(graph, params)(x), labels)
    return loss, params, (s.normal(1, 24, 36, 44, 2), s.labels(4, 1, 24, 36, 44))


def from_equinox(layers, forward, x, labels):
    import equinox as eqx

    params, static = eqx.partition(layers, eqx.is_inexact_array)

    def loss(params, x, labels):
        return cross_entropy(jax.vmap(lambda one: forward(eqx.combine(params, static), one))(x), labels)

    return loss, params, (x, labels)


def equinox_separable():
    """Channels first, one example at a time under ``vmap``."""
    from equinox import nn

    def block(m, n, stride):
        depthwise = nn.Conv2d(m, m, 5, stride, 2, groups=m, key=key())
        return [depthwise, nn.GroupNorm(8, m), jax.nn.hard_swish, nn.Conv2d(m, n, 1, key=key()), jax.nn.relu]

    def forward(layers, x):
        for layer in layers:
            x = layer(x)
        return x

    stem = [nn.Conv2d(3, 40, 3, padding=1, key=key()), jax.nn.relu, nn.MaxPool2d(2, 2)]
    head = [lambda x: x.mean((1, 2)), nn.Linear(160, 10, key=key())]
    layers, s = [*stem, *block(40, 80, 1), *block(80, 160, 2), *block(160, 160, 1), *head], Source()
    return from_equinox(layers, forward, s.normal(16, 3, 50, 38), s.labels(10, 16))


def equinox_encoder():
    """Attention without a mask, with heads, tokens and examples each under their own ``vmap``."""
    from equinox import nn

    def forward(layers, x):
        for first, attention, second, mlp in layers:
            h = jax.vmap(first)(x)
            x = x + attention(h, h, h)
            x = x + jax.vmap(mlp)(jax.vmap(second)(x))
        return x.mean(0)

    def block():
        mlp = nn.MLP(128, 128, 512, 1, jax.nn.gelu, key=key())
        return nn.LayerNorm(128), nn.MultiheadAttention(4, 128, key=key()), nn.LayerNorm(128), mlp

    s = Source()
    return from_equinox([block(), block()], forward, s.normal(8, 401, 128), s.labels(128, 8))


def haiku_waveform():
    """One spatial axis, dilated and grouped convolutions, and layer normalisation."""
    import haiku as hk

    def network(x):
        x = hk.Conv1D(64, 7)(x)
        for rate in (1, 3, 9):
            h = hk.LayerNorm(-1, True, True)(hk.Conv1D(64, 5, rate=rate, feature_group_count=4)(x))
            x = x + hk.Conv1D(64, 1)(jax.nn.gelu(h))
        return hk.Linear(10)(hk.max_pool(x, (1, 4, 1), (1, 4, 1), "VALID").mean(1))

    model, s = hk.without_apply_rng(hk.transform(network)), Source()
    x = s.normal(6, 1999, 2)
    loss = lambda params, x, labels: cross_entropy(model.apply(params, x), labels)
    return loss, jax.jit(model.init)(key(), x), (x, s.labels(10, 6))


def keras_xception():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image = keras.Input((71, 55, 3))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3, 2)(image)))
    for width in (64, 128):
        y = layers.ReLU()(layers.BatchNormalization()(layers.SeparableConv2D(width, 3, padding="same")(x)))
        y = layers.BatchNormalization()(layers.SeparableConv2D(width, 3, padding="same")(y))
        x = layers.MaxPooling2D(3, 2, "same")(y) + layers.Conv2D(width, 1, 2)(x)
    model, s = keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x))), Source()

    def loss(params, state, x, labels):
        return cross_entropy(model.stateless_call(params, state, x, training=True)[0], labels)

    params, state = ([jnp.asarray(v) for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables))
    return loss, params, (state, s.normal(16, 71, 55, 3), s.labels(10, 16))


LIBRARY_NETWORKS = {
    build.__name__: build
    for build in (
        *(flax_resnet, flax_transformer, flax_gru, nnx_volumes),
        *(equinox_separable, equinox_encoder, haiku_waveform, keras_xception),
    )
}
