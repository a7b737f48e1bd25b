import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from ..helpers import assert_same
from ..passes.layers import saved_on_cpu
from .oracle import agrees_with_torch, channels_first, import_torch, normal, passes_every_check


def torch_pool(name, rank, *args, **options):
    return channels_first(lambda x: getattr(import_torch().nn.functional, f"{name}{rank}d")(x, *args, **options))


@pytest.mark.parametrize("seed", range(3))
def test_random_geometry_agrees_with_pytorch(seed):
    torch, rng, rank = import_torch(), np.random.default_rng(seed), 1 + seed % 3
    draw = lambda low, high: tuple(rng.integers(low, high, rank).tolist())
    window, stride, dilation, size = draw(2, 5), draw(1, 4) if seed else None, draw(1, 3), draw(1, 5)
    padding, include = draw(0, 2), bool(seed % 2)
    x = rng.integers(1, 6, (2, *draw(7, 10), 2)).astype(float)  # many ties
    sides, whole = (each if rank > 1 else each[0] for each in (window, x.shape[1:-1]))  # as lp_pool takes them
    pairs = [
        (
            lambda x: nn.maxpool(x, window, stride=stride, padding=padding, dilation=dilation),
            torch_pool("max_pool", rank, window, stride, padding, dilation),
        ),
        (
            lambda x: nn.meanpool(x, window, stride=stride, padding=padding, count_include_pad=include),
            torch_pool("avg_pool", rank, window, stride, padding, count_include_pad=include),
        ),
        (lambda x: nn.lpnormpool(x, 2.5, window, stride=stride), torch_pool("lp_pool", rank, 2.5, sides, stride)),
        (lambda x: nn.adaptive_maxpool(x, size), torch_pool("adaptive_max_pool", rank, size)),
        (lambda x: nn.adaptive_meanpool(x, size), torch_pool("adaptive_avg_pool", rank, size)),
        (nn.global_maxpool, torch_pool("adaptive_max_pool", rank, 1)),
        (nn.global_meanpool, torch_pool("adaptive_avg_pool", rank, 1)),
        (
            lambda x: nn.global_lpnormpool(x, 2),
            torch_pool("lp_pool", rank, 2, whole),
        ),
    ]
    ours = lambda x: jnp.concatenate([f(x).ravel() for f, _ in pairs])
    agrees_with_torch(ours, lambda x: torch.cat([f(x).reshape(-1) for _, f in pairs]), x)
    with jax.enable_x64():  # with no derivative in sight, other kernels run
        assert_same(*jax.jit(lambda x: (ours(x), mj.vjp(ours, x)[0]))(x), rtol=1e-12)


def test_passes_every_check():
    def pools(x):
        means = nn.meanpool(x, 3, stride=2, padding="SAME", count_include_pad=False)
        found = [nn.maxpool(x, 3, stride=2, padding=[(0, 1)]), means, nn.lpnormpool(x, 2, 2), nn.adaptive_maxpool(x, 2)]
        return jnp.concatenate(found, 1)

    passes_every_check(pools, normal(np.random.default_rng(0), 2, 5, 2))


@pytest.mark.parametrize("pool", [functools.partial(nn.maxpool, window=4), nn.global_maxpool])
def test_the_first_tie_wins_in_both_modes_and_nan_propagates(pool):
    x = np.array([[1, 3, 3, 2], [1, 9, np.nan, 2]], np.float32)[..., None]
    tangent = np.arange(8, dtype=np.float32).reshape(x.shape)
    np.testing.assert_array_equal(pool(x).ravel(), [3, np.nan])
    np.testing.assert_array_equal(mj.jvp(pool, (x,), (tangent,))[1].ravel()[0], 1)
    np.testing.assert_array_equal(jax.grad(lambda x: pool(x).sum())(x)[0].ravel(), [0, 1, 0, 0])


def test_padding_never_wins():
    x = np.array([-3.0, -2.0, -5.0], np.float32)[None, :, None]
    np.testing.assert_array_equal(nn.maxpool(x, 2, padding=1, stride=1).ravel(), [-3, -2, -2, -5])


def test_lpnormpool_takes_no_absolute_value_and_is_flat_at_zero():
    x = np.array([0, 0, -1, 2, 1, -1], np.float32)[None, :, None]
    np.testing.assert_allclose(nn.lpnormpool(x, 3, 2).ravel(), [0, 7 ** (1 / 3), 0], rtol=1e-6)
    slopes = lambda p: jax.jit(mj.grad(lambda x: nn.lpnormpool(x, p, 2).sum()))(x).ravel()
    np.testing.assert_array_equal(slopes(2)[:2], [0, 0])
    np.testing.assert_array_equal(slopes(1), np.ones(6))


def test_maxpool_keeps_a_byte_for_each_output():
    assert saved_on_cpu(lambda x: nn.maxpool(x, 2), np.zeros((2, 8, 8, 4), np.float32)) <= 2 * (2 * 4 * 4 * 4)


X = np.zeros((1, 4, 4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.maxpool(X, 5), ValueError, r"maxpool\(x: \(1, 4, 4, 2\)\).*larger than the padded input"),
        (lambda: nn.maxpool(X, 2, stride=-1), ValueError, "stride must be at least 1"),
        (lambda: nn.maxpool(X, (2, 2, 2)), ValueError, "window must be one number or one for each of 2"),
        (lambda: nn.maxpool(X, 2, padding=2), ValueError, "nothing but padding"),
        (lambda: nn.maxpool(X + 0j, 2), TypeError, "must be real"),
        (lambda: nn.meanpool(X[0, 0], 2), ValueError, "spatial axes"),
        (lambda: nn.meanpool(X, 2, dilation=0), ValueError, "dilation must be at least 1"),
        (lambda: nn.lpnormpool(X, 0, 2), ValueError, "p must be positive"),
        (lambda: nn.adaptive_meanpool(X, 0), ValueError, "size must be at least 1"),
        (lambda: nn.global_maxpool(X[:, :0]), ValueError, "empty spatial axis"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
