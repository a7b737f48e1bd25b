"""The pieces of a random program: what our rewrites look for, next to what could expose their rounding.

A layer takes a ``Draft`` and returns a function from the parameters and an array ``(batch, length, width)`` to another
such array. It makes all its random choices beforehand, so that every engine traces the same program.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LAYERS = []
ACTIVATIONS = (jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh, jax.nn.leaky_relu, jax.nn.softplus, jax.nn.elu, abs)
INDEX_TYPES = ("int32", "uint32", "uint8", "int8", "uint16")


def layer(function):
    LAYERS.append(function)
    return function


def peak(y):
    return y.max(-1, keepdims=True, initial=-np.inf)


def blend(d):
    """Arithmetic that XLA may contract in more than one way."""
    a, b = d.param(d.width), d.param(d.width)
    return d.pick(
        lambda p, h: h * a(p) + jnp.tanh(h) * b(p),
        lambda p, h: h * a(p) + b(p),
        lambda p, h: h * 1.2345 - jnp.sin(h) * b(p),
        lambda p, h: (h + b(p)) * a(p) / 1.7,
    )


@layer
def dense(d):
    w, b, activation = d.weights(d.width, d.width), d.param(d.width), d.pick(*ACTIVATIONS)
    return d.pick(
        lambda p, h: activation(h @ w(p) + b(p)),
        lambda p, h: h + activation(jnp.einsum("ed,bld->ble", w(p), h)),
        lambda p, h: jax.vmap(jax.vmap(lambda x: activation(w(p) @ x + b(p))))(h),
    )


@layer
def feed_forward(d):
    hidden, outputs = 4 * d.width or 512, d.width
    up, gate, down = d.weights(d.width, hidden), d.weights(d.width, hidden), d.weights(hidden, outputs)
    b, activation = d.param(hidden), d.pick(*ACTIVATIONS)
    return d.pick(
        lambda p, h: h + activation(h @ up(p) + b(p)) @ down(p),
        lambda p, h: (activation(h @ gate(p)) * (h @ up(p))) @ down(p),
    )


@layer
def normalisation(d):
    axes, gain, bias = d.pick((2,), (0, 1), (1,)), d.param(d.width), d.param(d.width)
    scale, offset, after = d.magnitude(), d.pick(0, 0, 5), d.pick(lambda y: y, *ACTIVATIONS)
    mean = lambda x: x.mean(axes, keepdims=True)
    root = lambda x, axis: jnp.sqrt(abs(x).mean(axis, keepdims=True))
    spelling = d.pick(
        lambda x: (x - mean(x)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-4 * scale**2),
        lambda x: (x - mean(x)) / (x.std(axes, keepdims=True) + 1e-2 * scale),
        lambda x: x / jnp.sqrt(mean(x * x) + 1e-4 * scale**2),
        lambda x: x / root(x, (0, 1)) / root(x, None),
        lambda x: jax.nn.standardize(x / scale, axes),
    )
    return lambda p, h: after(spelling((h + offset) * scale) * gain(p) + bias(p))


@layer
def soft_maximum(d):
    scale, mix, w = d.magnitude(), blend(d), d.weights(d.width, d.width)
    logits = d.pick(lambda p, h: mix(p, h) * scale, lambda p, h: (h * scale) @ w(p))
    spelling = d.pick(
        lambda z, h: h * jax.nn.softmax(z),
        lambda z, h: h + jax.nn.logsumexp(z, -1, keepdims=True) / scale,
        lambda z, h: h * jnp.exp(jax.nn.log_softmax(z)),
        lambda z, h: h * jnp.exp(z - lax.stop_gradient(peak(z))),
        lambda z, h: h + jnp.log(jnp.exp(z - peak(z)).sum(-1, keepdims=True)) + peak(z) / scale,
    )
    return lambda p, h: spelling(logits(p, h), h)


@layer
def winners(d):
    mix, k, frozen = blend(d), min(d.width, 3), d.pick(lax.stop_gradient, lambda y: y)
    level = d.pick(
        peak,
        lambda y: lax.top_k(y, k)[0][..., -1:],
        lambda y: jnp.sort(y)[..., d.width // 2 :][..., :1],
        lambda y: y[..., :1],
    )
    spelling = d.pick(
        lambda y, t: jnp.where(y >= t, y * y, 0),
        lambda y, t: jnp.where(y - t == 0, y * y, y / 4),
        lambda y, t: jnp.where(y - t > 0, jnp.sin(y), y / 2),
        lambda y, t: y * (y < t),
        lambda y, t: jax.nn.relu(y - t) + jnp.maximum(y, t),
        lambda y, t: y * jnp.sign(y - t),
        lambda y, t: y * jnp.floor(jnp.tanh(y - t)),
        lambda y, t: jnp.where(abs(y) / abs(t) >= 1, y, 0),
        lambda y, t: y * (y - t).astype(bool),
    )

    def apply(p, h):
        y = mix(p, h)
        return spelling(y, frozen(level(y)))

    return apply


@layer
def attention(d):
    heads, scale = 4 if d.width % 4 == 0 else 1, d.magnitude() ** 0.5
    projections, bias = [d.weights(d.width, d.width) for _ in range(3)], d.param(d.length, d.length)
    temperature, causal = d.param(), np.tri(d.length, dtype=bool)
    padded = np.arange(d.length) < max(d.length * 3 // 4, 1)
    scoring = d.pick(
        lambda p, s: jnp.where(causal, s / 3, -np.inf),
        lambda p, s: jnp.where(padded, s * 0.3, jnp.finfo(d.dtype).min),
        lambda p, s: s / 3 + bias(p),
        lambda p, s: jnp.where(causal, s * temperature(p), -1e4),
        lambda p, s: jnp.where(causal, 20 * jnp.tanh(s / 20), -np.inf),
    )

    def by_hand(p, q, k, v):
        weights = jax.nn.softmax(scoring(p, jnp.einsum("bqhd,bkhd->bhqk", q, k)).astype(q.dtype))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    stock = lambda p, *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True)
    spelling = d.pick(by_hand, by_hand, by_hand if d.dtype == "float16" else stock)

    def apply(p, h):
        q, k, v = ((h @ w(p)).reshape(*h.shape[:2], heads, d.width // heads) for w in projections)
        return h + spelling(p, q * scale, k * scale, v).reshape(h.shape)

    return apply


@layer
def convolution(d):
    rows, size = math.gcd(d.length, 16), d.pick(1, 3, 3, 5)
    groups = max(d.width, 1) if d.is_large else d.pick(1, max(d.width, 1))
    w, b = d.weights(size, size, d.width // groups, d.width), d.param(d.width)
    window = ((1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    after = d.pick(
        jax.nn.relu,
        lambda y: lax.reduce_window(y, -np.inf, lax.max, *window),
        lambda y: lax.reduce_window(y, 0.0, lax.add, *window) / 9,
    )

    def apply(p, h):
        x = h.reshape(len(h), rows, d.length // rows, d.width)
        y = lax.conv_general_dilated(x, w(p), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)
        return after(y + b(p)).reshape(h.shape)

    return apply


@layer
def lookup(d):
    words = d.pick(2, 7, 100)
    table, w, joined = d.param(words, 64), d.weights(64, d.width), d.weights(64 + d.width, d.width)
    ids = d.rng.integers(words, size=d.length).astype(d.pick(*INDEX_TYPES))
    rows = lambda p, h: table(p)[jnp.broadcast_to(ids, h.shape[:2])]
    return d.pick(
        lambda p, h: h + rows(p, h) @ w(p),
        lambda p, h: jnp.concatenate([rows(p, h), h], -1) @ joined(p),
    )


@layer
def indexing(d):
    mix, dtype = blend(d), d.pick(*(name for name in INDEX_TYPES if np.iinfo(name).max > d.length))
    ids = d.rng.integers(min(max(d.length, 1), 100), size=d.length).astype(dtype)
    # Computed, so that it is not known while tracing. Unsigned, it wraps round to the far end.
    corner = lambda y: (y.sum() == np.inf).astype(dtype) - 1
    spelling = d.pick(
        lambda y: y[:, ids],
        lambda y: y.at[:, ids].add(y / 4),
        lambda y: y.at[:, ids].max(jnp.sin(y)),
        lambda y: y + lax.dynamic_index_in_dim(y * y, corner(y), 1, allow_negative_indices=False),
        lambda y: y * y.at[:, corner(y)].get(mode="clip")[:, None],
        lambda y: jnp.take_along_axis(y, jnp.argmax(y, -1, keepdims=True), -1) - y,
        lambda y: jnp.cumsum(y, 1) / max(d.length, 1) ** 0.5,
        lambda y: y + jnp.tile(y[:, :1], (1, d.length, 1)),
    )
    return lambda p, h: spelling(mix(p, h))


@layer
def recurrence(d):
    w, u, b = d.weights(d.width, d.width), d.weights(d.width, d.width), d.param(d.width)
    joined = d.weights(2 * d.width, d.width)
    cell = d.pick(
        lambda p, s, x: jnp.tanh(s @ w(p) / 2 + x @ u(p) + b(p)),
        lambda p, s, x: jnp.tanh(jnp.concatenate([x, s / 2], -1) @ joined(p)),
        lambda p, s, x: s * jax.nn.sigmoid(b(p)) + x,
        lambda p, s, x: jnp.maximum(s, x * b(p) + x * x),
        lambda p, s, x: jnp.logaddexp(s - 1, x * b(p)),
    )

    def apply(p, h):
        step = lambda s, x: (cell(p, s, x),) * 2
        return lax.scan(step, jnp.zeros(h.shape[::2], h.dtype), h.swapaxes(0, 1))[1].swapaxes(0, 1)

    return apply
