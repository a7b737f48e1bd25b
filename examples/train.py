"""Train a network on a CPU, a GPU, all the devices of a machine, or a cluster. Run it again to resume.

The data is the UCI optical recognition set by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from sklearn.datasets import load_digits
from tqdm import trange

import mooncake_jax as mj


class Network(nn.Module):
    dtype: jnp.dtype  # of the computation; the parameters stay in float32

    @nn.compact
    def __call__(self, x, training):
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        x = conv(32, (3, 3))(x)
        for width in (64, 128):
            x = conv(width, (1, 1))(conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x))
            x = nn.relu(nn.BatchNorm(not training, momentum=0.9, dtype=self.dtype)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="to have taken in all, earlier runs included")
    parser.add_argument("--batch", type=int, default=64, help="over all devices")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), help="a folder all processes share")
    parser.add_argument("--coordinator", help="host:port of process 0, to run as several processes")
    parser.add_argument("--processes", type=int, help="found without being given under Slurm, MPI or Kubernetes")
    parser.add_argument("--process", type=int, help="the index of this one")
    return parser.parse_args()


def main():
    options = parse()
    if options.coordinator:
        jax.distributed.initialize(options.coordinator, options.processes, options.process)
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    replicated, by_example = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("batch")))

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = np.float32(digits.images[order, ..., None] / 16), np.int32(digits.target[order])
    held_out = 360
    network, optimiser = Network(jnp.dtype(options.dtype)), optax.adamw(2e-3)

    @jax.jit(out_shardings=replicated)
    def initialise():
        variables = network.init(jax.random.key(0), images[:1], training=False)
        return {**variables, "optimiser": optimiser.init(variables["params"])}

    def loss(params, statistics, x, y):
        logits, changed = network.apply({"params": params, "batch_stats": statistics}, x, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed

    @jax.jit(donate_argnums=0, out_shardings=replicated)
    def step(state, x, y):
        gradient = mj.value_and_grad(loss, has_aux=True)  # the one line that differs from a script for jax.grad
        (value, changed), grads = gradient(state["params"], state["batch_stats"], x, y)
        updates, moments = optimiser.update(grads, state["optimiser"], state["params"])
        return {**changed, "params": optax.apply_updates(state["params"], updates), "optimiser": moments}, value

    def batch(number):
        """It depends on the step's number alone, so all processes agree on it, and so does a resumed run."""
        chosen = held_out + np.random.default_rng(number).choice(len(labels) - held_out, options.batch, replace=False)
        parts = images[chosen], labels[chosen]
        return [jax.make_array_from_callback(part.shape, by_example, part.__getitem__) for part in parts]

    state = initialise()
    schedule = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=2)
    with ocp.CheckpointManager(options.checkpoints.absolute(), options=schedule) as manager:
        done = manager.latest_step() or 0
        if done:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
        for number in (progress := trange(done + 1, options.steps + 1, disable=jax.process_index() > 0)):
            state, value = step(state, *batch(number))
            progress.set_postfix(loss=f"{value:.4f}", refresh=False)
            manager.save(number, args=ocp.args.StandardSave(state), force=number == options.steps)

    variables = {name: jax.device_get(state[name]) for name in ("params", "batch_stats")}
    logits = jax.jit(network.apply, static_argnums=2)(variables, images[:held_out], False)
    held_out_loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels[:held_out]).mean()
    print(f"Resumed after step {done}, on {jax.device_count()} {jax.default_backend()} device(s).")
    print(f"Held-out loss {held_out_loss:.5f}, accuracy {np.mean(logits.argmax(-1) == labels[:held_out]):.1%}")


if __name__ == "__main__":
    main()
