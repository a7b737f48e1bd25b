"""Value and gradient of whole networks: time, memory and preparation, for us, JAX and PyTorch."""

import functools
import statistics
import sys
import time

import jax
import numpy as np
import optax

import mooncake_jax as mj

from .harness import RESULTS, distance, import_torch, race, report, temporary_megabytes
from .library_networks import LIBRARY_NETWORKS
from .networks import NETWORKS, JaxLayers, TorchLayers, transformer


def timed(build):
    start = time.perf_counter()
    return build(), time.perf_counter() - start


def torch_gradient(torch, loss, params, batch):
    layers = TorchLayers(torch)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch.set_default_device(device)
    weights = jax.tree.map(lambda array: layers.tensor(array).requires_grad_(), params)
    data = [layers.tensor(array) for array in batch]

    def call():
        gradients = torch.autograd.grad(loss(layers, weights, *data), jax.tree.leaves(weights))
        return gradients[0].ravel()[0].item()  # waits for a GPU

    return call


def compare(name, loss, params, batch, torch_call=None):
    ours, our_seconds = timed(lambda: mj.prepare_gradient_cache(loss, params, *batch))
    theirs, their_seconds = timed(lambda: jax.jit(jax.value_and_grad(loss)).lower(params, *batch).compile())
    calls = {"ours": lambda: ours(params, *batch), "jax": lambda: theirs(params, *batch)}
    # A relu that rounds to the other side of zero moves a deep float32 gradient by up to 1%.
    assert distance(calls["ours"]()[1], calls["jax"]()[1]) < 2e-2, f"{name}: the gradients differ"
    times = race(calls | ({"torch": torch_call} if torch_call else {}), seconds=2.5)
    row = {"model": name, "ours (ms)": times["ours"] * 1e3, "JAX (ms)": times["jax"] * 1e3}
    row["over JAX"] = times["jax"] / times["ours"]
    if torch_call:
        row |= {"PyTorch (ms)": times["torch"] * 1e3, "over PyTorch": times["torch"] / times["ours"]}
    row |= {"our memory (MB)": temporary_megabytes(ours), "JAX's (MB)": temporary_megabytes(theirs)}
    return row | {"our preparation (s)": our_seconds, "JAX's (s)": their_seconds}


def with_means(rows):
    ratios = [column for column in rows[0] if column.startswith("over ")]
    means = {column: statistics.geometric_mean(row[column] for row in rows) for column in ratios}
    return [*rows, {"model": "geometric mean", **means}]


def chart(rows):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    engines = {"mooncake_jax": "ours (ms)", "jax.grad": "JAX (ms)", "PyTorch": "PyTorch (ms)"}
    for offset, (label, column) in enumerate(item for item in engines.items() if item[1] in rows[0]):
        bars = axes.bar(places + 0.27 * (offset - 1), [row[column] for row in rows], 0.27, label=label)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set(yscale="log", ylabel="ms for value and gradient")
    axes.set_xticks(places, [row["model"] for row in rows])
    axes.legend(loc="upper left", fontsize=8)
    figure.savefig(RESULTS / "models.png", dpi=110)


def networks(names=NETWORKS):
    torch, rows = import_torch(), []
    for name in names:
        loss, params, batch = NETWORKS[name]()
        torch_call = torch and torch_gradient(torch, loss, params, batch)
        rows.append(compare(name, functools.partial(loss, JaxLayers()), params, batch, torch_call))
    report("models", "Networks in stock lax", with_means(rows))
    chart(rows)


def libraries(names=LIBRARY_NETWORKS):
    rows = [compare(name, *LIBRARY_NETWORKS[name]()) for name in names]
    report("libraries", "Networks in Flax, Equinox, Haiku and Keras", with_means(rows))


def ways_of_calling(name="mobilenet"):
    loss, params, batch = NETWORKS[name]()
    loss, optimiser = functools.partial(loss, JaxLayers()), optax.adam(1e-3)
    state, cache = optimiser.init(params), mj.prepare_gradient_cache(loss, params, *batch)

    @jax.jit
    def step(params, state, *batch):
        updates, state = optimiser.update(mj.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    wrapped = jax.jit(jax.value_and_grad(mj.differentiable(loss)))
    times = race(
        {
            "prepared cache": lambda: cache(params, *batch),
            "`mj.grad` in a jitted optax step": lambda: step(params, state, *batch),
            "jitted `jax.grad` of `mj.differentiable`": lambda: wrapped(params, *batch),
        },
        seconds=4,
    )
    report("calling", f"Ways of calling, on {name}", [{"call": call, "ms": t * 1e3} for call, t in times.items()])


def attention_memory():
    rows = []
    for length in (512, 2048, 8192):
        loss, params, batch = transformer(length)
        row = {"tokens": length}
        for column, engine in (("our memory (MB)", mj), ("JAX's (MB)", jax)):
            gradient = jax.jit(engine.grad(functools.partial(loss, JaxLayers())))
            row[column] = temporary_megabytes(gradient.lower(params, *batch).compile())
        rows.append(row)
    report("attention", "The transformer's temporary memory by sequence length", rows)


def main():
    networks()
    libraries()
    ways_of_calling()
    attention_memory()


if __name__ == "__main__":
    chosen = sys.argv[1:]
    if not chosen:
        main()
    for table, run in ((NETWORKS, networks), (LIBRARY_NETWORKS, libraries)):
        if names := [name for name in chosen if name in table]:
            run(names)
