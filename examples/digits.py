"""Train a small convolutional network on handwritten digits, then time its step against ``jax.grad``'s.

The data is the UCI optical recognition set by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import argparse
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.datasets import load_digits
from tqdm import trange

import mooncake_jax as mj

BATCH = 64
WIDTHS = (1, 32, 64, 128)


def load():
    """The 8x8 images at twice their size, split into training and held-out sets."""
    digits = load_digits()
    images = jax.image.resize(digits.images[..., None] / 16, (len(digits.images), 16, 16, 1), "bilinear")
    order = np.random.default_rng(0).permutation(len(images))
    return [(np.asarray(images)[part], digits.target[part]) for part in (order[360:], order[:360])]


def initialise(key):
    keys = iter(jax.random.split(key, 8))
    weight = lambda *shape: jax.nn.initializers.he_normal()(next(keys), shape)
    blocks = [
        {"spatial": weight(3, 3, 1, n), "mix": weight(1, 1, n, m), "gain": jnp.ones(m), "bias": jnp.zeros(m)}
        for n, m in itertools.pairwise(WIDTHS[1:])
    ]
    return {"stem": weight(3, 3, *WIDTHS[:2]), "blocks": blocks, "head": weight(16 * WIDTHS[-1], 10) / 10}


def network(params, x):
    """Depthwise-separable blocks in plain ``lax``: nothing here knows about mooncake_jax."""

    def conv(x, w, groups=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups)

    x = jax.nn.relu(conv(x, params["stem"]))
    for block in params["blocks"]:
        x = conv(conv(x, block["spatial"], groups=x.shape[-1]), block["mix"])
        x = (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * block["gain"] + block["bias"]
        x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.reshape(len(x), -1) @ params["head"]


def loss(params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(network(params, images), labels).mean()


def make_step(value_and_grad, optimiser):
    @jax.jit
    def step(params, state, images, labels):
        value, gradient = value_and_grad(loss)(params, images, labels)
        updates, state = optimiser.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def step_times(steps, *args):
    """The best time of each, in turns."""
    best = dict.fromkeys(steps, np.inf)
    for _ in range(12):
        for name, step in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*args))
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    count = parser.parse_args().steps

    (images, labels), (held_out_images, held_out_labels) = load()
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, count))
    params = initialise(jax.random.key(0))
    state = optimiser.init(params)
    steps = {
        "mooncake_jax": make_step(mj.value_and_grad, optimiser),
        "jax.grad": make_step(jax.value_and_grad, optimiser),
    }

    rng = np.random.default_rng(1)
    for _ in (progress := trange(count, desc="training")):
        batch = rng.choice(len(images), BATCH, replace=False)
        params, state, value = steps["mooncake_jax"](params, state, images[batch], labels[batch])
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    accuracy = np.mean(jax.jit(network)(params, held_out_images).argmax(-1) == held_out_labels)
    print(f"Accuracy on {len(held_out_labels)} held-out digits: {accuracy:.1%}")
    ours, theirs = step_times(steps, params, state, images[:BATCH], labels[:BATCH]).values()
    print(f"One training step: {ours * 1e3:.1f} ms, against {theirs * 1e3:.1f} ms with jax.grad ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
