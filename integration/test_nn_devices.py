"""Operations on a batch that is split over devices give the results of one device."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mooncake_jax as mj
from mooncake_jax import nn
from tests.helpers import assert_same

OPERATIONS = {
    "activations": lambda x: nn.glu(nn.elu(nn.bias_act(nn.gelu, x, np.float32([1, 2])), 0.5)),
    "padding": lambda x: nn.pad_zeros(nn.pad_reflect(x, 1), 1, axis=1),
    "resampling": lambda x: nn.upsample_nearest(nn.upsample_bilinear(x, 2), 2),
    "sampling": lambda x: nn.grid_sample(nn.imrotate(x, 0.5, method="nearest"), x / 2),
    "indexing": lambda x: nn.scatter("max", nn.gather(x, np.array([2, 0, 1]), axis=1), np.array([1, 1, 0]), 2, axis=1),
    "ctc": lambda x: nn.ctc_loss(x[:, 0], np.zeros((len(x), 1), int)),
    "audio": lambda x: nn.spectrogram(x[..., 0], 4, hop_length=2, window=nn.hann_window(4)),
}


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_sharded_batch(name):
    def both(f):
        return jax.jit(lambda x: (f(x), mj.grad(lambda x: (f(x) ** 2).sum())(x)))

    f, spec = OPERATIONS[name], PartitionSpec("batch")
    x = np.random.default_rng(0).standard_normal((4, 3, 5, 2), np.float32)
    want = both(f)(x)
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, spec))
        assert_same(both(jax.shard_map(f, in_specs=spec, out_specs=spec))(x), want, 1e-4, 1e-4)
        assert_same(both(f)(x), want, 1e-4, 1e-4)
