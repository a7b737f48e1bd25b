"""What the tests of the fast pooling, normalisation, softmax and attention rules share."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj
from mooncake_jax.ad import reverse
from mooncake_jax.target import Target, compiling_for
from tests.nn.oracle import saved_bytes

PLAIN = mj.Config(fast_rules=False)


def weighted(function):
    """A scalar loss in which every element of the result has a weight of its own."""

    def loss(*args):
        leaves = jax.tree.leaves(function(*args))
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)).sum() for y in leaves)

    return loss


def gradient(loss, args, engine=mj, **options):
    return engine.value_and_grad(loss, tuple(range(len(args))), **options)(*args)


def fast_and_plain(function, *args):
    loss = weighted(function)
    with compiling_for(Target("cpu")):
        return jax.jit(lambda *args: (gradient(loss, args), gradient(loss, args, config=PLAIN)))(*args)


def choices(function, *args):
    """How each op of ``function`` is differentiated on a CPU, last first."""
    found, build = [], reverse.build_adjoint

    def record(*arguments):
        built = build(*arguments)
        found.append(built.choice)
        return built

    reverse.build_adjoint = record
    try:
        with compiling_for(Target("cpu")):
            jax.eval_shape(lambda *args: gradient(weighted(function), args), *args)
    finally:
        reverse.build_adjoint = build
    return found


def rules(function, *args):
    return {choice.rule for choice in choices(function, *args)}


def assert_no_more_collectives(function, x, *weights, kind="Auto"):
    """With the first axis of ``x`` sharded, the gradient is JAX's, and moves no more between devices."""
    mesh = jax.make_mesh((2,), ("batch",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2])
    args = [jax.device_put(a, jax.NamedSharding(mesh, jax.P("batch") if a is x else jax.P())) for a in (x, *weights)]
    loss = lambda *args: jnp.sin(function(*args)).sum()
    with jax.set_mesh(mesh):
        compiled = [jax.jit(lambda *args, e=e: gradient(loss, args, e)).lower(*args).compile() for e in (mj, jax)]
        for got, want in zip(*(jax.tree.leaves(each(*args)) for each in compiled)):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(np.asarray(want)).max())
    ours, theirs = (re.findall(r" (all-\w+|collective-permute|reduce-scatter)\(", each.as_text()) for each in compiled)
    assert set(ours) <= set(theirs), (ours, theirs)
    assert len(ours) <= len(theirs), (ours, theirs)


def cuda_module(function, *args):
    """The text of the gradient as it is lowered for a GPU."""
    jitted = jax.jit(lambda *args: gradient(weighted(function), args))
    return jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def saved_on_cpu(function, *args):
    """The bytes that the pullback keeps. Under a trace it would also have room for another platform's."""
    with compiling_for(Target("cpu")):
        return saved_bytes(function, *args)
