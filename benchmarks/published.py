"""Layers of published models at their real widths, with random weights, in the form of `networks.py`.

They have what the networks there leave out: dropout, padding masks, rotary embeddings, grouped queries,
a large vocabulary, frozen weights, mixed precision, lengths that are no power of two, and message passing.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from . import networks
from .networks import Source

LAYERS_OF_MODELS = {}


def model(build):
    LAYERS_OF_MODELS[build.__name__] = build
    return build


class JaxLayers(networks.JaxLayers):
    silu = staticmethod(jax.nn.silu)

    def layer_norm(self, x, gain, bias):
        return self.normalise(x, -1, gain, bias)

    def exact_gelu(self, x):
        return jax.nn.gelu(x, approximate=False)

    def cast(self, x, dtype):
        return x.astype(dtype)

    def join(self, parts):
        return jnp.concatenate(parts, -1)

    def dropper(self, seed, rate):
        keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())
        return lambda x: jnp.where(jax.random.bernoulli(next(keys), 1 - rate, x.shape), x / (1 - rate), 0)

    def rms_norm(self, x, gain):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * gain).astype(x.dtype)

    def causal_attention(self, q, k, v, present):
        return jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None] > 0, is_causal=True)

    def encoder_attention(self, q, k, v, present=None, drop=None):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q / q.shape[-1] ** 0.5, k)
        if present is not None:
            scores += jnp.where(present[:, None, None] > 0, 0, jnp.finfo(scores.dtype).min)
        weights = jax.nn.softmax(scores)
        return jnp.einsum("bhqk,bkhd->bqhd", drop(weights) if drop else weights, v)

    def token_losses(self, logits, labels):
        return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]

    def segment_sum(self, x, ids, count):
        return jax.ops.segment_sum(x, ids, count)


class TorchLayers(networks.TorchLayers):
    layer_norm = JaxLayers.layer_norm

    def silu(self, x):
        return self.f.silu(x)

    def exact_gelu(self, x):
        return self.f.gelu(x)

    def cast(self, x, dtype):
        return x.to(getattr(self.torch, dtype))

    def join(self, parts):
        return self.torch.cat(parts, -1)

    def dropper(self, seed, rate):
        return self.torch.nn.Dropout(rate)

    def rms_norm(self, x, gain):
        return self.f.rms_norm(x.float(), gain.shape, gain, 1e-5).to(x.dtype)

    def _attend(self, q, k, v, **options):
        heads_first = (a.transpose(1, 2) for a in (q, k, v))
        return self.f.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

    def causal_attention(self, q, k, v, present):
        mask = (present[:, None, None] > 0) & self.torch.ones(q.shape[1], q.shape[1]).tril().bool()
        return self._attend(q, k, v, attn_mask=mask, enable_gqa=True)

    def encoder_attention(self, q, k, v, present=None, drop=None):
        mask = None if present is None else present[:, None, None] > 0
        return self._attend(q, k, v, attn_mask=mask, dropout_p=drop.p if drop else 0.0)

    def token_losses(self, logits, labels):
        return self.f.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").reshape(labels.shape)

    def segment_sum(self, x, ids, count):
        return x.new_zeros(count, x.shape[1]).index_add(0, ids, x)


def padding(batch, length):
    return jnp.asarray(np.arange(length) < np.linspace(length, length // 2, batch)[:, None], jnp.int32)


def dense(d, fan_in, fan_out):
    return d.weight(fan_in, fan_out), 0.1 * d.normal(fan_out)


def apply(x, layer):
    return x @ layer[0] + layer[1]


def encoder_block(d, width):
    square = [dense(d, width, width) for _ in range(4)]
    return (
        square[:3],
        square[3],
        d.affine(width),
        dense(d, width, 4 * width),
        dense(d, 4 * width, width),
        d.affine(width),
    )


@model
def bert():
    """Three layers of MiniLM."""
    d = Source()

    def loss(nn, p, ids, present, labels, seed):
        drop = nn.dropper(seed, 0.1)
        x = drop(nn.look_up(p["words"], ids) + p["places"])
        for qkv, out, norm1, up, down, norm2 in p["blocks"]:
            heads = nn.encoder_attention(*(apply(x, w).reshape(*ids.shape, 12, 32) for w in qkv), present, drop)
            x = nn.layer_norm(x + drop(apply(heads.reshape(x.shape), out)), *norm1)
            x = nn.layer_norm(x + drop(apply(nn.exact_gelu(apply(x, up)), down)), *norm2)
        return nn.cross_entropy(x[:, 0] @ p["head"], labels)

    blocks = [encoder_block(d, 384) for _ in range(3)]
    params = {"words": d.normal(30522, 384), "places": d.normal(128, 384), "blocks": blocks, "head": d.weight(384, 4)}
    return loss, params, (d.labels(30522, 16, 128), padding(16, 128), d.labels(4, 16), jnp.int32(0))


@model
def vit():
    """Three layers of ViT-S on 197 tokens."""
    d = Source()

    def loss(nn, p, patches, labels):
        x = apply(patches, p["embed"])
        for qkv, out, norm1, up, down, norm2 in p["blocks"]:
            h = nn.layer_norm(x, *norm1)
            heads = nn.encoder_attention(*(apply(h, w).reshape(len(x), -1, 6, 64) for w in qkv))
            x = x + apply(heads.reshape(x.shape), out)
            x = x + apply(nn.exact_gelu(apply(nn.layer_norm(x, *norm2), up)), down)
        return nn.cross_entropy(x.mean(1) @ p["head"], labels)

    params = {
        "embed": dense(d, 768, 384),
        "blocks": [encoder_block(d, 384) for _ in range(3)],
        "head": d.weight(384, 10),
    }
    return loss, params, (d.normal(8, 197, 768), d.labels(10, 8))


def decoder(d, layers, words):
    """Layers of SmolLM2-135M, with its output tied to its embedding: ``loss, weights, batch``."""
    angles = np.tile(np.arange(256)[:, None, None] * 1e5 ** -np.linspace(0, 1, 32, endpoint=False), 2)

    def loss(nn, p, adapters, dtype, ids, present, cos, sin):
        def linear(h, i, name):
            y = h @ nn.cast(p["blocks"][i][name], dtype)
            return y + h @ adapters[i][name][0] @ adapters[i][name][1] if adapters and name in "qv" else y

        rotate = lambda a: a * nn.cast(cos, dtype) + nn.join([-a[..., 32:], a[..., :32]]) * nn.cast(sin, dtype)
        x = nn.cast(nn.look_up(p["words"], ids), dtype)
        for i, block in enumerate(p["blocks"]):
            h = nn.rms_norm(x, block["norm1"])
            q, k, v = (linear(h, i, name).reshape(*ids.shape, -1, 64) for name in "qkv")
            x = x + linear(nn.causal_attention(rotate(q), rotate(k), v, present).reshape(x.shape), i, "o")
            h = nn.rms_norm(x, block["norm2"])
            x = x + linear(nn.silu(linear(h, i, "gate")) * linear(h, i, "up"), i, "down")
        logits = nn.cast(nn.rms_norm(x, p["norm"]) @ nn.cast(p["words"], dtype).T, "float32")
        return (nn.token_losses(logits[:, :-1], ids[:, 1:]) * present[:, 1:]).sum() / present[:, 1:].sum()

    sizes = dict(
        q=(576, 576), k=(576, 192), v=(576, 192), o=(576, 576), gate=(576, 1536), up=(576, 1536), down=(1536, 576)
    )
    block = lambda: {
        "norm1": d.affine(576)[0],
        "norm2": d.affine(576)[0],
        **{k: d.weight(*s) for k, s in sizes.items()},
    }
    weights = {
        "words": 0.02 * d.normal(words, 576),
        "norm": d.affine(576)[0],
        "blocks": [block() for _ in range(layers)],
    }
    return (
        loss,
        weights,
        (d.labels(words, 2, 256), padding(2, 256), jnp.float32(np.cos(angles)), jnp.float32(np.sin(angles))),
    )


@model
def llama():
    loss, weights, batch = decoder(Source(), 3, 49152)
    return lambda nn, p, *batch: loss(nn, p, None, "float32", *batch), weights, batch


@model
def llama_lora():
    d = Source()
    loss, frozen, batch = decoder(d, 6, 8192)
    adapters = [{k: (d.weight(576, 8), 0.01 * d.normal(8, n)) for k, n in [("q", 576), ("v", 192)]} for _ in range(6)]
    return lambda nn, p, frozen, *batch: loss(nn, frozen, p, "float32", *batch), adapters, (frozen, *batch)


@model
def llama_bf16():
    loss, weights, batch = decoder(Source(), 4, 8192)
    return lambda nn, p, *batch: loss(nn, p, None, "bfloat16", *batch), weights, batch


@model
def graph():
    d = Source()

    def loss(nn, p, x, senders, receivers, labels):
        for first, second, update, norm in p["blocks"]:
            messages = nn.relu(nn.join([nn.look_up(x, senders), nn.look_up(x, receivers)]) @ first) @ second
            x = nn.layer_norm(x + nn.relu(nn.join([x, nn.segment_sum(messages, receivers, len(x))]) @ update), *norm)
        return nn.cross_entropy(x @ p["head"], labels)

    blocks = [(d.weight(128, 64), d.weight(64, 64), d.weight(128, 64), d.affine(64)) for _ in range(3)]
    edges = d.labels(10_000, 80_000), d.labels(10_000, 80_000)
    return loss, {"blocks": blocks, "head": d.weight(64, 10)}, (d.normal(10_000, 64), *edges, d.labels(10, 10_000))
