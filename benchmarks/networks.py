"""Training losses in float32, each written once against a small set of layers that JAX or PyTorch supplies.

``NETWORKS[name]()`` gives ``(loss, params, batch)``, and ``loss(layers, params, *batch)`` is a scalar.
The JAX layers are stock ``lax`` and ``jax.nn``. The PyTorch ones are its fused kernels on channels-last memory.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class JaxLayers:
    relu, gelu = staticmethod(jax.nn.relu), staticmethod(jax.nn.gelu)

    def conv(self, x, w, stride=1):
        padding, groups = [(len(w) // 2,) * 2] * 2, x.shape[-1] // w.shape[2]
        return lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC"), groups)

    def pool(self, x, size):
        padding = ((0, 0), *[((size - 1) // 2,) * 2] * 2, (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), padding)

    def normalise(self, x, axes, gain, bias):
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * gain + bias

    def attend(self, *qkv):
        return jax.nn.dot_product_attention(*qkv, is_causal=True)

    def recur(self, xs, w, u):
        def cell(state, x):
            i, f, g, o = jnp.split(x @ w.T + state[0] @ u.T, 4, -1)
            memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(memory)
            return (hidden, memory), hidden

        return lax.scan(cell, (jnp.zeros((xs.shape[1], u.shape[1])),) * 2, xs)[1]

    def look_up(self, table, ids):
        return table[ids]

    def cross_entropy(self, logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


class TorchLayers:
    def __init__(self, torch):
        self.torch, self.f = torch, torch.nn.functional
        self.relu = self.f.relu

    def tensor(self, array):
        return self.torch.tensor(np.asarray(array, np.int64 if array.dtype.kind == "i" else None))

    def _channels_first(self, layer, x, *args):
        return layer(x.movedim(-1, 1), *args).movedim(1, -1)

    def gelu(self, x):
        return self.f.gelu(x, approximate="tanh")

    def conv(self, x, w, stride=1):
        groups = x.shape[-1] // w.shape[2]
        return self._channels_first(self.f.conv2d, x, w.permute(3, 2, 0, 1), None, stride, len(w) // 2, 1, groups)

    def pool(self, x, size):
        return self._channels_first(self.f.max_pool2d, x, size, 2, (size - 1) // 2)

    def normalise(self, x, axes, gain, bias):
        if axes == -1:
            return self.f.layer_norm(x, gain.shape, gain, bias)
        return self._channels_first(self.f.batch_norm, x, None, None, gain, bias, True)

    def attend(self, *qkv):
        return self.f.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)

    def recur(self, xs, w, u):
        start = self.torch.zeros(1, xs.shape[1], u.shape[1])
        return self.torch.lstm(xs, (start, start), [w, u], False, 1, 0.0, True, False, False)[0]

    def look_up(self, table, ids):
        return self.f.embedding(ids, table)

    def cross_entropy(self, logits, labels):
        return self.f.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Source:
    """Seeded weights and data."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return jnp.asarray(self.rng.standard_normal(shape, np.float32))

    def weight(self, *shape):
        return self.normal(*shape) * float(np.prod(shape[:-1])) ** -0.5

    def affine(self, width):
        return 1 + self.normal(width) / 10, self.normal(width) / 10

    def unit(self, size, inputs, outputs):
        return self.weight(size, size, inputs, outputs), self.affine(outputs)

    def labels(self, classes, *shape):
        return jnp.asarray(self.rng.integers(classes, size=shape, dtype=np.int32))

    def images(self, count, size, channels):
        return self.normal(count, size, size, channels), self.labels(10, count)


def unit(nn, x, params, stride=1):
    """A convolution, then batch normalisation."""
    return nn.normalise(nn.conv(x, params[0], stride), (0, 1, 2), *params[1])


def classify(nn, x, head, labels):
    return nn.cross_entropy(x.mean((1, 2)) @ head, labels)


def mlp():
    def loss(nn, params, x, labels):
        for depth, (w, b) in enumerate(params):
            x = (nn.gelu(x) if depth else x) @ w + b
        return nn.cross_entropy(x, labels)

    s = Source()
    params = [(s.weight(m, n), s.normal(n) / 10) for m, n in itertools.pairwise((784, 1024, 1024, 10))]
    return loss, params, (s.normal(256, 784), s.labels(10, 256))


def lenet():
    def loss(nn, params, x, labels):
        *convolutions, hidden, head = params
        for w, b in convolutions:
            x = nn.pool(nn.relu(nn.conv(x, w) + b), 2)
        return nn.cross_entropy(nn.relu(x.reshape(len(x), -1) @ hidden) @ head, labels)

    s = Source()
    convolutions = [(s.weight(3, 3, m, n), s.normal(n) / 10) for m, n in itertools.pairwise((1, 32, 64))]
    return loss, [*convolutions, s.weight(7 * 7 * 64, 256), s.weight(256, 10)], s.images(128, 28, 1)


def resnet():
    def loss(nn, params, x, labels):
        stem, *blocks, head = params
        x = nn.pool(nn.relu(unit(nn, x, stem, 2)), 3)
        for first, second, projection in blocks:
            y = unit(nn, nn.relu(unit(nn, x, first, 2 if projection else 1)), second)
            x = nn.relu(y + (unit(nn, x, projection, 2) if projection else x))
        return classify(nn, x, head, labels)

    s = Source()
    widths = itertools.pairwise((64, 64, 64, 128, 128, 256, 256))
    blocks = [(s.unit(3, m, n), s.unit(3, n, n), s.unit(1, m, n) if m != n else None) for m, n in widths]
    return loss, [s.unit(7, 3, 64), *blocks, s.weight(256, 10)], s.images(16, 128, 3)


def mobilenet():
    strides = (2, 1, 2, 1, 1)

    def loss(nn, params, x, labels):
        stem, *blocks, head = params
        x = nn.relu(unit(nn, x, stem))
        for (widen, depthwise, narrow), stride in zip(blocks, strides):
            y = unit(nn, nn.relu(unit(nn, nn.relu(unit(nn, x, widen)), depthwise, stride)), narrow)
            x = y if stride > 1 else x + y
        return classify(nn, x, head, labels)

    s = Source()
    widths = itertools.pairwise((16, 24, 24, 32, 32, 32))
    blocks = [(s.unit(1, m, 6 * m), s.unit(3, 1, 6 * m), s.unit(1, 6 * m, n)) for m, n in widths]
    return loss, [s.unit(3, 3, 16), *blocks, s.weight(32, 10)], s.images(32, 32, 3)


def convnext():
    def loss(nn, params, x, labels):
        stem, *blocks, head = params
        x = nn.conv(x, stem, 2)
        for depthwise, affine, widen, narrow in blocks:
            x = x + nn.gelu(nn.normalise(nn.conv(x, depthwise), -1, *affine) @ widen) @ narrow
        return classify(nn, x, head, labels)

    s = Source()
    blocks = [(s.weight(7, 7, 1, 96), s.affine(96), s.weight(96, 384), s.weight(384, 96)) for _ in range(3)]
    return loss, [s.weight(3, 3, 3, 96), *blocks, s.weight(96, 10)], s.images(8, 56, 3)


def transformer(length=512):
    width, heads, words = 256, 4, 1024

    def loss(nn, params, ids, labels):
        table, positions, *blocks, head = params
        x = nn.look_up(table, ids) + positions
        for before_attention, (*qkv, mix), before_mlp, widen, narrow in blocks:
            h = nn.normalise(x, -1, *before_attention)
            x = x + nn.attend(*((h @ w).reshape(len(x), length, heads, -1) for w in qkv)).reshape(x.shape) @ mix
            x = x + nn.gelu(nn.normalise(x, -1, *before_mlp) @ widen) @ narrow
        return nn.cross_entropy(x @ head, labels)

    def block():
        attention = s.affine(width), [s.weight(width, width) for _ in range(4)]
        return *attention, s.affine(width), s.weight(width, 4 * width), s.weight(4 * width, width)

    s = Source()
    params = [s.normal(words, width), s.normal(length, width), block(), block(), s.weight(width, words)]
    return loss, params, (s.labels(words, 4, length), s.labels(words, 4, length))


def lstm():
    def loss(nn, params, ids, labels):
        table, w, u, head = params
        return nn.cross_entropy(nn.recur(nn.look_up(table, ids), w, u) @ head, labels)

    s = Source()
    params = [s.normal(96, 128), s.weight(128, 1024).T, s.weight(256, 1024).T, s.weight(256, 96)]
    return loss, params, (s.labels(96, 100, 16), s.labels(96, 100, 16))


NETWORKS = {build.__name__: build for build in (mlp, lenet, resnet, mobilenet, convnext, transformer, lstm)}
