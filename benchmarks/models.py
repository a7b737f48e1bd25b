"""Value and gradient of whole networks: time, memory and preparation, for us, JAX and PyTorch."""

import functools
import statistics
import sys

import jax
import optax

import mooncake_jax as mj

from . import networks as stock
from . import published
from .harness import distance, import_torch, race, report, temporary_megabytes, timed
from .hub_networks import HUB_NETWORKS
from .library_networks import LIBRARY_NETWORKS
from .networks import NETWORKS, JaxLayers, transformer
from .peak import multiply_adds, multiply_adds_per_second
from .published import LAYERS_OF_MODELS


def torch_gradient(torch, layers, loss, params, batch):
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch.set_default_device(device)
    weights = jax.tree.map(lambda array: layers.tensor(array).requires_grad_(), params)
    data = jax.tree.map(layers.tensor, batch)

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


def against_torch(family, table, names):
    """The rows of a module's networks. The share of peak counts the textbook's multiply-adds, which Winograd beats."""
    torch, rows, peak = import_torch(), [], multiply_adds_per_second()
    for name in names:
        loss, params, batch = table[name]()
        torch_call = torch and torch_gradient(torch, family.TorchLayers(torch), loss, params, batch)
        loss = functools.partial(loss, family.JaxLayers())
        rows.append(row := compare(name, loss, params, batch, torch_call))
        row["share of peak"] = (
            multiply_adds(jax.make_jaxpr(jax.value_and_grad(loss))(params, *batch)) / peak / row["ours (ms)"] * 1e3
        )
    print(f"Peak: {2e-9 * peak:.0f} GFLOP/s in float32")
    return with_means(rows)


def networks(names=NETWORKS):
    report("models", "Networks in stock lax", against_torch(stock, NETWORKS, names))


def fine_tuning(names=LAYERS_OF_MODELS):
    report("fine_tuning", "Layers of published models", against_torch(published, LAYERS_OF_MODELS, names))


def libraries(names=LIBRARY_NETWORKS):
    rows = [compare(name, *LIBRARY_NETWORKS[name]()) for name in names]
    report("libraries", "Networks in Flax, Equinox, Haiku and Keras", with_means(rows))


def hub(names=HUB_NETWORKS):
    report(
        "hub", "The Flax models of transformers", with_means([compare(name, *HUB_NETWORKS[name]()) for name in names])
    )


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
    fine_tuning()
    libraries()
    hub()
    ways_of_calling()
    attention_memory()


if __name__ == "__main__":
    chosen = sys.argv[1:]
    if not chosen:
        main()
    tables = NETWORKS, LAYERS_OF_MODELS, LIBRARY_NETWORKS, HUB_NETWORKS
    for table, run in zip(tables, (networks, fine_tuning, libraries, hub)):
        if names := [name for name in chosen if name in table]:
            run(names)
