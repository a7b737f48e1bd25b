"""Fine-tune every weight of DistilGPT2 on the Python language reference, side by side with the same step in plain JAX.

The weights are Hugging Face's distillation of OpenAI's GPT-2. The text is the Python Software Foundation's, as the
standard library ships it.
"""

import argparse
import functools
import statistics
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import mooncake_jax as mj

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


def load():
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    is_weight = lambda name: not name.endswith(".attn.bias")  # that is the causal mask
    return {name.removeprefix("transformer."): value for name, value in tensors.items() if is_weight(name)}


def loss(weights, ids):
    linear = lambda x, name: x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
    norm = lambda x, name: jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids] + weights["wpe.weight"][: ids.shape[1]]
    for block in (f"h.{index}" for index in range(LAYERS)):
        joined = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = jnp.split(joined.reshape(*ids.shape, 3 * HEADS, -1), 3, axis=2)
        x += linear(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), f"{block}.attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")), f"{block}.mlp.c_proj")
    logits = norm(x, "ln_f") @ weights["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()


class Trainer:
    """``engine`` is ``mj`` or ``jax``, and is all that differs between the two runs."""

    def __init__(self, engine, weights):
        optimiser = optax.adamw(5e-5)

        @functools.partial(engine.jit, donate_argnums=(0, 1))
        def step(weights, moments, ids):
            value, gradient = engine.value_and_grad(loss)(weights, ids)
            updates, moments = optimiser.update(gradient, moments, weights)
            return optax.apply_updates(weights, updates), moments, value

        self.step, self.weights = step, jax.tree.map(jnp.array, weights)
        self.moments, self.losses, self.seconds = jax.jit(optimiser.init)(self.weights), [], []

    def train_on(self, ids):
        began = time.perf_counter()
        self.weights, self.moments, value = jax.block_until_ready(self.step(self.weights, self.moments, ids))
        self.seconds.append(time.perf_counter() - began)
        self.losses.append(float(value))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="of each passage, in tokens")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.int32(tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids)
    passages, rng = np.lib.stride_tricks.sliding_window_view(tokens, options.length), np.random.default_rng(0)
    weights = load()
    ours, theirs = Trainer(mj, weights), Trainer(jax, weights)
    for _ in (progress := trange(options.steps, desc="fine-tuning")):
        ids = passages[rng.integers(len(passages), size=options.batch)]
        ours.train_on(ids)
        theirs.train_on(ids)
        progress.set_postfix(loss=f"{ours.losses[-1]:.4f}", jax=f"{theirs.losses[-1]:.4f}", refresh=False)

    print("Our losses:  ", *(f"{value:.3f}" for value in ours.losses))
    print("JAX's losses:", *(f"{value:.3f}" for value in theirs.losses))
    mine, other = (statistics.median_low(trainer.seconds) * 1e3 for trainer in (ours, theirs))
    print(f"One step: {mine:.0f} ms, against {other:.0f} ms in plain JAX ({other / mine:.2f}x)")


if __name__ == "__main__":
    main()
