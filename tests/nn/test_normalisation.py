import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same
from ..passes.layers import assert_no_more_collectives, rules, saved_on_cpu
from .oracle import agrees_with_torch, channels_first, import_torch, normal, passes_every_check

OURS = {
    "batch": lambda x, scale, bias: nn.batchnorm(x, scale, bias, epsilon=0.1, activation=jnp.tanh)[0],
    "layer": lambda x, scale, bias: nn.layernorm(x, scale, bias),
    "layer over two axes": lambda x, scale, bias: nn.layernorm(x, axis=(-2, -1)) * scale + bias,
    "rms": lambda x, scale, bias: nn.rmsnorm(x, scale, bias),
    "group": lambda x, scale, bias: nn.groupnorm(x, scale, bias, 2),
    "instance": lambda x, scale, bias: nn.instancenorm(x, scale, bias),
}


def every_kind(*args):
    return jnp.stack([f(*args) for f in OURS.values()])


def arguments(*shape):
    rng = np.random.default_rng(shape)
    return normal(rng, *shape) + 1, normal(rng, shape[-1]), normal(rng, shape[-1])


@pytest.mark.parametrize("shape", [(1, 5, 4), (2, 6, 7, 9, 6)])
def test_agrees_with_pytorch(shape):
    torch = import_torch()
    F = torch.nn.functional

    def theirs(x, scale, bias):
        found = [
            channels_first(F.batch_norm)(x, None, None, scale, bias, True, 0.1, 0.1).tanh(),
            F.layer_norm(x, shape[-1:], scale, bias),
            F.layer_norm(x, shape[-2:]) * scale + bias,
            F.rms_norm(x, shape[-1:], scale, 1e-5) + bias,
            channels_first(lambda x: F.group_norm(x.contiguous(), 2, scale, bias))(x),
            channels_first(lambda x: F.instance_norm(x.contiguous(), None, None, scale, bias))(x),
        ]
        return torch.stack(found)

    agrees_with_torch(every_kind, theirs, *arguments(*shape), tolerance=1e-9)


def test_passes_every_check(tuned):
    tuned(SUM_LEAST_SIZE=2)
    both = lambda *args: jnp.stack([OURS[name](*args) for name in ("batch", "group")])
    passes_every_check(both, *arguments(2, 8, 4))


@pytest.mark.parametrize("name", OURS)
def test_has_the_closed_form_rule_and_keeps_little(name):
    args = [a.astype(np.float32) for a in arguments(4, 32, 64)]
    assert "normalisation" in rules(OURS[name], *args)
    extra = name in ("batch", "layer over two axes")  # what follows the normalisation keeps an array too
    assert saved_on_cpu(OURS[name], *args) < (1.3 + extra) * args[0].nbytes


def test_a_sharded_batch_needs_no_more_collectives():
    block = lambda *args: nn.maxpool(nn.leakyrelu(nn.batchnorm(*args)[0]), 2)
    assert_no_more_collectives(block, *(a.astype(np.float32) for a in arguments(4, 32, 32)))


def test_running_statistics(x64):
    x, mean, root = arguments(5, 3, 4)
    var = root**2

    def step(x, mean, var, training):
        return nn.batchnorm(x, None, None, mean, var, training=training, momentum=0.25, epsilon=0.5)

    want = 0.75 * mean + 0.25 * x.mean((0, 1)), 0.75 * var + 0.25 * x.var((0, 1), ddof=1)
    assert_same(tuple(step(x, mean, var, True)[1]), want)
    y, unchanged = step(x, mean, var, False)
    assert_same((y, *unchanged), ((x - mean) / np.sqrt(var + 0.5), mean, var))
    assert nn.batchnorm(x)[1] == (None, None)

    into = mj.grad(lambda *args: sum(map(jnp.sum, step(*args, True)[1])), (0, 1, 2))(x, mean, var)
    out_of = mj.grad(lambda *args: step(x, *args, False)[0].sum(), (0, 1))(mean, var)
    assert not any(leaf.any() for leaf in jax.tree.leaves((into, out_of)))


X, ONES = np.ones((2, 3, 4), np.float32), np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.groupnorm(X, None, None, 3), ValueError, r"x: \(2, 3, 4\).*4 channels do not divide into groups=3"),
        (lambda: nn.batchnorm(X, ONES[:3]), ValueError, r"scale must have shape \(4,\)"),
        (lambda: nn.batchnorm(X, running_mean=ONES), ValueError, "both running_mean and running_var"),
        (lambda: nn.batchnorm(X, momentum=1.5), ValueError, "momentum must be"),
        (lambda: nn.batchnorm(X[:1, 0], None, None, ONES, ONES), ValueError, "more than one value"),
        (lambda: nn.layernorm(X, bias=ONES[:3]), ValueError, "does not broadcast"),
        (lambda: nn.layernorm(X, epsilon=-1), ValueError, "epsilon"),
        (lambda: nn.rmsnorm(X, axis=3), ValueError, "out of range"),
        (lambda: nn.instancenorm(X[0]), ValueError, "at least 3 axes"),
        (lambda: nn.instancenorm(X, activation="relu"), TypeError, "activation must be a function"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
