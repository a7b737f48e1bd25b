"""The models that Mooncake.jl differentiates in its test of Lux, built from Flax's layers and again from ``mj.nn``.

Both read the same parameters, so each is also a reference for the other.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import mooncake_jax as mj
from mooncake_jax import nn

KEY = jax.random.key(0)
ACTIVATIONS = {
    None: (lambda x: x, None),
    "relu": (linen.relu, nn.relu),
    "gelu": (linen.gelu, nn.gelu),
    "tanh": (linen.tanh, nn.tanh_fast),
    "square": (jnp.square, jnp.square),
}


@dataclasses.dataclass
class Layer:
    flax: Callable  # (module, x), inside a compact method
    ours: Callable  # (the module's parameters, x)


class Module(linen.Module):
    function: Callable

    @linen.compact
    def __call__(self, x):
        return self.function(self, x)


def named(make, ours, activation=None):
    """A layer of one Flax module, ``make()``. ``ours(parameters, x, activation)`` is given that module's own."""
    stock, act = ACTIVATIONS[activation]
    return Layer(lambda _, x: stock(make()(x)), lambda params, x: ours(next(iter(params.values()), {}), x, act))


def affine(p, x, act=None):
    return nn.dense_bias_act(act, x, p["kernel"], p.get("bias"))


def dense(size, activation=None, bias=True):
    return named(lambda: linen.Dense(size, bias), affine, activation)


def scale(activation=None):
    def flax(module, x):
        weight, bias = (module.param(name, linen.initializers.ones, x.shape[-1:]) for name in ("weight", "bias"))
        return ACTIVATIONS[activation][0](x * weight + bias)

    return Layer(flax, lambda p, x: nn.bias_act(ACTIVATIONS[activation][1], x * p["weight"], p["bias"]))


def maxout(size, count):
    return Layer(
        lambda _, x: jnp.stack([linen.Dense(size)(x) for _ in range(count)]).max(0),
        lambda params, x: nn.global_maxpool(jnp.stack([affine(p, x) for p in params.values()], 1))[:, 0],
    )


def bilinear(size):
    def ours(p, x, _):
        return nn.bias_act(None, nn.batched_vec(nn.batched_vec(p["kernel"], x[:, None]), x), p["bias"])

    def flax(_, x):
        return linen.Einsum((size, x.shape[1], x.shape[1]), "bij,oij->bo")(x[:, :, None] * x[:, None])

    return Layer(flax, named(None, ours).ours)


def skip(layer):
    return Layer(*(lambda p, x, f=f: jnp.concatenate([f(p, x), x], -1) for f in (layer.flax, layer.ours)))


def conv(size, window=3, activation=None, padding="VALID", bias=True):
    return named(
        lambda: linen.Conv(size, (window, window), padding=padding, use_bias=bias),
        lambda p, x, act: nn.conv_bias_act(act, x, p["kernel"], p.get("bias"), padding=padding),
        activation,
    )


def conv_transpose(size):
    return named(
        lambda: linen.ConvTranspose(size, (3, 3), (2, 2), padding="VALID"),
        lambda p, x, _: nn.bias_act(None, nn.conv_transpose(x, p["kernel"], stride=2, flip_kernel=True), p["bias"]),
    )


def pool(stock, ours, window, padding):
    windows = (window, window)
    return Layer(lambda _, x: stock(x, windows, windows, padding), lambda _, x: ours(x, window, padding=padding))


def recurrent(make_cell, step, states=1):
    """``step(parameters, carry, x)`` gives the next carry, which ends in the output."""

    def flax(_, x):
        return linen.RNN(make_cell(x.dtype))(x)

    def ours(params, x):
        def body(carry, x):
            carry = step(next(iter(params.values())), carry, x)
            return carry, carry[-1]

        return lax.scan(body, [jnp.zeros((len(x), 3), x.dtype)] * states, x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return Layer(flax, ours)


class CellWithoutBias(linen.SimpleCell):
    @linen.compact
    def __call__(self, carry, x):
        carry = self.activation_fn(linen.Dense(3, False, name="i")(x) + linen.Dense(3, False, name="h")(carry))
        return carry, carry


def rnn(activation="tanh", cell=linen.SimpleCell):
    stock, act = ACTIVATIONS[activation]
    return recurrent(
        lambda dtype: cell(3, stock, param_dtype=dtype),
        lambda p, carry, x: [act(affine(p["i"], x) + affine(p["h"], carry[0]))],
    )


def lstm():
    def step(p, carry, x):
        i, f, g, o = (affine(p[f"i{gate}"], x) + affine(p[f"h{gate}"], carry[1]) for gate in "ifgo")
        memory = nn.sigmoid(f) * carry[0] + nn.sigmoid(i) * nn.tanh_fast(g)
        return [memory, nn.sigmoid(o) * nn.tanh_fast(memory)]

    return recurrent(lambda dtype: linen.LSTMCell(3, param_dtype=dtype), step, states=2)


def gru():
    def step(p, carry, x):
        reset, keep = (nn.sigmoid(affine(p[f"i{gate}"], x) + affine(p[f"h{gate}"], carry[0])) for gate in "rz")
        new = nn.tanh_fast(affine(p["in"], x) + reset * affine(p["hn"], carry[0]))
        return [(1 - keep) * new + keep * carry[0]]

    return recurrent(lambda dtype: linen.GRUCell(3, param_dtype=dtype), step)


def norm(stock, ours, activation=None):
    return named(
        lambda: stock(epsilon=1e-5), lambda p, x, act: ours(x, p["scale"], p["bias"], activation=act), activation
    )


def batchnorm(activation=None):
    def ours(x, scale, bias, **options):
        return nn.batchnorm(x, scale, bias, jnp.zeros_like(bias), jnp.ones_like(bias), **options)[0]

    return norm(lambda **options: linen.BatchNorm(False, **options), ours, activation)


def untracked_batchnorm():
    return norm(
        lambda **options: linen.LayerNorm(reduction_axes=0, **options), lambda *a, **k: nn.batchnorm(*a, **k)[0]
    )


def groupnorm(activation=None):
    return norm(lambda **options: linen.GroupNorm(2, **options), lambda *a, **k: nn.groupnorm(*a, 2, **k), activation)


def attention():
    def flax(_, x):
        layer = linen.MultiHeadDotProductAttention(2, dropout_rate=0.3, broadcast_dropout=False, deterministic=False)
        return layer(x, dropout_rng=KEY)

    def ours(p, x, _):
        def project(name, x):
            return nn.dense_bias_act(None, x, p[name]["kernel"].reshape(x.shape[-1], -1), p[name]["bias"].ravel())

        q, k, v = (project(name, x) for name in ("query", "key", "value"))
        return project("out", nn.dot_product_attention(q, k, v, nheads=2, dropout=0.3, key=KEY))

    return Layer(flax, named(None, ours).ours)


ROWS, IMAGES, SEQUENCES = (3, 4), (2, 6, 6, 2), (2, 3, 4)
MODELS = {
    "dense": (ROWS, [dense(3)]),
    "dense with gelu": (ROWS, [dense(3, "gelu")]),
    "dense without bias": (ROWS, [dense(3, "gelu", bias=False)]),
    "dense chain": (ROWS, [dense(4, "relu"), dense(3)]),
    "dense chain without bias": (ROWS, [dense(4, "relu", bias=False), dense(3, "relu", bias=False)]),
    "scale": (ROWS, [scale()]),
    "scale squared": (ROWS, [scale("square")]),
    "maxout": (ROWS, [maxout(2, 3)]),
    "bilinear": (ROWS, [bilinear(2)]),
    "skip connection": (ROWS, [skip(dense(2, "tanh"))]),
    "conv": (IMAGES, [conv(3)]),
    "conv with gelu, same": (IMAGES, [conv(3, 3, "gelu", "SAME")]),
    "conv with relu, no bias": (IMAGES, [conv(3, 3, "relu", bias=False)]),
    "conv chain": (IMAGES, [conv(3, 3, "gelu"), conv(1, 3, "gelu")]),
    "conv, mean pool": (IMAGES, [conv(2, 4, padding="SAME"), pool(linen.avg_pool, nn.meanpool, 5, "SAME")]),
    "conv, max pool": (IMAGES, [conv(3, 3, "relu", "SAME"), pool(linen.max_pool, nn.maxpool, 2, "VALID")]),
    "conv transpose": (IMAGES, [conv_transpose(2)]),
    "batchnorm": (ROWS, [batchnorm()]),
    "dense, batchnorm": (ROWS, [dense(4), batchnorm()]),
    "dense, batchnorm with gelu": (ROWS, [dense(4), batchnorm("gelu")]),
    "dense, batchnorm without statistics": (ROWS, [dense(4), untracked_batchnorm()]),
    "conv, batchnorm": (IMAGES, [conv(4), batchnorm()]),
    "conv, batchnorm with tanh": (IMAGES, [conv(4, 3, "tanh"), batchnorm("tanh")]),
    "dense, groupnorm": (ROWS, [dense(6), groupnorm("gelu")]),
    "conv, groupnorm": (IMAGES, [conv(4), groupnorm()]),
    "layernorm": (ROWS, [norm(linen.LayerNorm, nn.layernorm)]),
    "conv, layernorm": (IMAGES, [conv(3, 3, "gelu"), norm(linen.LayerNorm, nn.layernorm)]),
    "instancenorm": (IMAGES, [norm(linen.InstanceNorm, nn.instancenorm)]),
    "conv, instancenorm": (IMAGES, [conv(3, 3, "tanh"), norm(linen.InstanceNorm, nn.instancenorm, "tanh")]),
    "attention with dropout": (SEQUENCES, [attention()]),
}
CELLS = {
    "rnn": rnn(),
    "gelu rnn": rnn("gelu"),
    "rnn without bias": rnn(cell=CellWithoutBias),
    "lstm": lstm(),
    "gru": gru(),
}
MODELS |= {name: (SEQUENCES, [cell]) for name, cell in CELLS.items()}
MODELS |= {f"{name}, stacked": (SEQUENCES, [cell, cell]) for name, cell in CELLS.items()}


def build(shape, layers, rng):
    """Random parameters and input, and the same loss of them from Flax and from ``mj.nn``."""
    params, x = [], jax.ShapeDtypeStruct(shape, np.float32)
    inputs = x
    for layer in layers:
        x, variables = jax.eval_shape(Module(layer.flax).init_with_output, KEY, x)
        params.append(variables.get("params", {}))
    args, weights = jax.tree.map(lambda a: 0.6 * rng.standard_normal(a.shape, np.float32), ((params, inputs), x))

    def loss(apply):
        def f(args):
            params, x = args
            for layer, p in zip(layers, params):
                x = apply(layer, p, x)
            return (weights * x * (1 + x)).sum()

        return f

    def with_flax(layer, p, x):
        return Module(layer.flax).apply({"params": p}, x, mutable="batch_stats")[0]

    return args, [loss(with_flax), loss(lambda layer, p, x: layer.ours(p, x))]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("name", MODELS)
def test_float64_against_finite_differences(name):
    """One random direction for the input and for each parameter."""
    rng, strict = np.random.default_rng(0), mj.Config(strict=True)
    args, losses = build(*MODELS[name], rng)
    leaves, tree = jax.tree.flatten(jax.tree.map(np.float64, args))
    with jax.enable_x64():
        compiled = jax.jit(lambda xs: [mj.value_and_grad(f, config=strict)(tree.unflatten(xs)) for f in losses])
        values, gradients = zip(*jax.device_get(compiled(leaves)))
        np.testing.assert_allclose(*values, rtol=1e-10, equal_nan=False)
        for index, leaf in enumerate(leaves):
            step = 1e-6 * rng.standard_normal(leaf.shape)
            up, down = (compiled([*leaves[:index], leaf + s, *leaves[index + 1 :]]) for s in (step, -step))
            for gradient, (above, _), (below, _) in zip(gradients, up, down):
                change = np.vdot(jax.tree.leaves(gradient)[index], step)
                assert change == pytest.approx((float(above) - float(below)) / 2, rel=1e-6, abs=1e-13)


@pytest.mark.parametrize("name", MODELS)
def test_float32_against_jax(name):
    args, losses = build(*MODELS[name], np.random.default_rng(1))
    want, *found = map(flat, jax.jit(lambda a: [jax.grad(losses[0])(a), *(mj.grad(f)(a) for f in losses)])(args))
    for got in found:
        assert got.dtype == np.float32
        assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
