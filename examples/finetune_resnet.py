"""Fine-tune every layer of an ImageNet ResNet-18, from timm on Hugging Face, to read handwritten digits.

The weights are those of "ResNet strikes back" by R. Wightman, H. Touvron and H. Jegou. The data is the UCI optical
recognition set by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from tqdm import trange

import mooncake_jax as mj

MODEL = "timm/resnet18.a1_in1k"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load(file=None):
    """The weights and the batch statistics, under PyTorch's names and in its layouts."""
    tensors = load_file(file or hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: value for name, value in tensors.items() if name.endswith(("weight", "bias"))}
    return weights, {name: value for name, value in tensors.items() if "running" in name}


def resnet(weights, statistics, x):
    """Logits for images with channels last. The batch statistics stay frozen, as is usual with small batches."""

    def conv_norm(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        padding, layout = [(size // 2,) * 2 for size in w.shape[2:]], ("NHWC", "OIHW", "NHWC")
        x = lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=layout)
        scale = weights[f"{norm}.weight"] * lax.rsqrt(statistics[f"{norm}.running_var"] + 1e-5)
        return (x - statistics[f"{norm}.running_mean"]) * scale + weights[f"{norm}.bias"]

    x = jax.nn.relu(conv_norm(x, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        skip = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        x = jax.nn.relu(conv_norm(x, f"{block}.conv2", f"{block}.bn2") + skip)
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def loss(weights, statistics, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(resnet(weights, statistics, x), labels).mean()


def as_photographs(digits, size):
    """Grey 8x8 images from 0 to 16, in the size and colours that the network was trained on."""
    return (jax.image.resize(digits[..., None] / 16, (len(digits), size, size, 1), "bilinear") - MEAN) / STD


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=64, help="of the images, in pixels")
    parser.add_argument("--weights", help=f"a safetensors file, instead of downloading {MODEL}")
    options = parser.parse_args()

    weights, statistics = load(options.weights)
    weights |= {"fc.weight": np.zeros((10, 512), np.float32), "fc.bias": np.zeros(10, np.float32)}
    digits, rng = load_digits(), np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(digits.target)), [360])
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-4, options.steps))

    @jax.jit(donate_argnums=(0, 1))
    def step(weights, moments, images, labels):
        value, gradient = mj.value_and_grad(loss)(weights, statistics, as_photographs(images, options.size), labels)
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(weights, updates), moments, value

    weights = jax.device_put(weights)
    moments = jax.jit(optimiser.init)(weights)
    for _ in (progress := trange(options.steps, desc="fine-tuning")):
        chosen = rng.choice(training, options.batch, replace=False)
        weights, moments, value = step(weights, moments, digits.images[chosen], digits.target[chosen])
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    logits = jax.jit(resnet)(weights, statistics, as_photographs(digits.images[held_out], options.size))
    print(f"Accuracy on {len(held_out)} held-out digits: {np.mean(logits.argmax(-1) == digits.target[held_out]):.1%}")


if __name__ == "__main__":
    main()
