"""The Flax models of ``transformers`` 4.57, two layers deep at their published widths, with random weights.

``HUB_NETWORKS[name]()`` gives ``(loss, params, batch)``, as in ``library_networks.py``.
"""

import jax.numpy as jnp

from .library_networks import cross_entropy, key
from .networks import Source


def language_model(model, length):
    def loss(params, ids, key):
        logits = model(ids, jnp.ones_like(ids), params=params, dropout_rng=key, train=True).logits
        return cross_entropy(logits[:, :-1], ids[:, 1:])

    return loss, model.params, (Source().labels(model.config.vocab_size, 2, length), key())


def hub_gpt2():
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    return language_model(FlaxGPT2LMHeadModel(GPT2Config(n_layer=2, vocab_size=8000)), 128)


def hub_smollm():
    from transformers import FlaxLlamaForCausalLM, LlamaConfig

    config = LlamaConfig(8000, 576, 1536, 2, num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=256)
    return language_model(FlaxLlamaForCausalLM(config), 256)


def hub_minilm():
    from transformers import BertConfig, FlaxBertForSequenceClassification

    config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=2)
    model, d = FlaxBertForSequenceClassification(config), Source()

    def loss(params, ids, labels, key):
        return cross_entropy(model(ids, jnp.ones_like(ids), params=params, dropout_rng=key, train=True).logits, labels)

    return loss, model.params, (d.labels(config.vocab_size, 8, 128), d.labels(2, 8), key())


def hub_vit():
    from transformers import FlaxViTForImageClassification, ViTConfig

    config = ViTConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=2, num_attention_heads=6)
    model, d = FlaxViTForImageClassification(config), Source()
    loss = lambda params, images, labels: cross_entropy(model(images, params=params).logits, labels)
    return loss, model.params, (d.normal(4, 3, 224, 224), d.labels(2, 4))


HUB_NETWORKS = {build.__name__: build for build in (hub_gpt2, hub_smollm, hub_minilm, hub_vit)}
