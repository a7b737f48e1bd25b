import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from mooncake_jax import nn
from tests.helpers import assert_same
from tests.records import complex_normal, normal


def draw(seed):
    """``x``, ``w`` and keywords for a random convolution that PyTorch can express."""
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, int(rng.integers(1, 4))
    window, stride, dilation = (tuple(rng.integers(1, high + 1, rank).tolist()) for high in (3, 3, 2))
    padding = tuple(rng.integers(0, 2, rank).tolist())
    inputs, outputs = rng.integers(1, 3, 2).tolist()
    sample = complex_normal if seed % 4 == 3 else normal
    x, w = sample(2, *rng.integers(5, 8, rank).tolist(), groups * inputs), sample(*window, inputs, groups * outputs)
    return x, w, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def with_pullback(function, *args):
    """The value, and the cotangents for a cotangent equal to the value."""

    def both(*args):
        y, pullback = mj.vjp(function, *args)
        return y, pullback(y)

    return jax.jit(both)(*args)


def torch_with_pullback(function, *args):
    """As ``with_pullback``, for ``function(F, image, *rest)`` on channels-first images. PyTorch conjugates."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(array, requires_grad=True) for array in args]
    y = function(torch.nn.functional, tensors[0].movedim(-1, 1), *tensors[1:]).movedim(1, -1)
    cotangents = torch.autograd.grad(y, tensors, y.conj())
    return y.detach().numpy(), tuple(cotangent.numpy().conj() for cotangent in cotangents)


def torch_filter(w):
    return w.movedim((-1, -2), (0, 1))


@pytest.mark.parametrize("seed", range(4))
def test_conv_and_its_gradients_match_pytorch(seed, x64):
    x, w, options = draw(seed)
    y, (dx, dw) = want = torch_with_pullback(
        lambda F, x, w: getattr(F, f"conv{x.ndim - 2}d")(x, torch_filter(w), **options), x, w
    )
    assert_same(with_pullback(functools.partial(nn.conv, **options), x, w), want, 1e-11, 1e-11)

    def gradients(x, w, y):
        return nn.conv_grad_data(y, w, x.shape[1:-1], **options), nn.conv_grad_filter(x, y, w.shape[:-2], **options)

    assert_same(jax.jit(gradients)(x, w, y), (dx, dw), 1e-11, 1e-11)


@pytest.mark.parametrize("seed", range(6, 10))
def test_conv_transpose_matches_pytorch(seed, x64):
    x, w, options = draw(seed)
    options["output_padding"] = tuple(step - 1 for step in options["stride"])

    def reference(F, x, w):
        w = w.unflatten(-1, (options["groups"], -1)).movedim((-2, -3, -1), (0, 1, 2)).flatten(0, 1)
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, **options)

    got = with_pullback(functools.partial(nn.conv_transpose, **options), x, w)
    assert_same(got, torch_with_pullback(reference, x, w), 1e-11, 1e-11)


def test_depthwiseconv_matches_pytorch(x64):
    x, w = normal(2, 7, 6, 3), normal(3, 2, 3, 2)
    y, cotangents = torch_with_pullback(
        lambda F, x, w: F.conv2d(x, torch_filter(w.reshape(3, 2, 1, 6)), stride=2, groups=3), x, w
    )
    assert_same(with_pullback(functools.partial(nn.depthwiseconv, stride=2), x, w), (y, cotangents), 1e-11, 1e-11)
    assert_same(nn.depthwiseconv(x, w.reshape(3, 2, 1, 6), stride=2), y, 1e-11, 1e-11)


def test_fold_and_unfold_match_pytorch(x64):
    x, options = normal(2, 7, 6, 3), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}

    def unfold(F, x):
        return F.unfold(x, (3, 2), **options).unflatten(1, (3, 6)).transpose(1, 2).flatten(1, 2)

    columns, (folded,) = want = torch_with_pullback(unfold, x)
    assert_same(with_pullback(lambda x: nn.unfold(x, (3, 2), **options), x), want, 1e-12, 1e-12)
    assert_same(jax.jit(lambda columns: nn.fold(columns, (7, 6), (3, 2), **options))(columns), folded, 1e-12, 1e-12)


@pytest.mark.parametrize("seed", [0, 2])
def test_unfold_makes_conv_a_matrix_product_and_fold_is_its_transpose(seed, x64):
    x, w, options = draw(seed)
    w, size, window = normal(*w.shape[:-2], x.shape[-1], 2), x.shape[1:-1], w.shape[:-2]
    del options["groups"]

    def both_ways(x, w):
        y = nn.conv(x, w, **options)
        rows, matrix = y.reshape(2, -1, 2), w.reshape(-1, 2)
        by_matrices = nn.unfold(x, window, **options) @ matrix, nn.fold(rows @ matrix.T, size, window, **options)
        return by_matrices, (rows, nn.conv_grad_data(y, w, size, **options))

    assert_same(*jax.jit(both_ways)(x, w), 1e-11, 1e-11)


def test_flip_kernel_is_true_convolution():
    x, w = np.float32([1, 2, 3, 5]), np.float32([1, 10, 100])
    image, kernel, full = x[None, :, None], w[:, None, None], np.convolve(x, w)
    assert_same(nn.conv(image, kernel, padding=2, flip_kernel=True).ravel(), full)
    assert_same(nn.conv_transpose(image, kernel).ravel(), full)
    assert_same(nn.conv_transpose(image, kernel, flip_kernel=True).ravel(), np.convolve(x, w[::-1]))
    dy = full[None, :, None]
    assert_same(nn.conv_grad_data(dy, kernel, 4, padding=2, flip_kernel=True).ravel(), np.correlate(full, w))
    assert_same(nn.conv_grad_filter(image, dy, 3, padding=2, flip_kernel=True).ravel(), np.correlate(full, x))


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(0, 2), (1, 0)]], ids=str)
def test_padding_forms_match_lax(padding):
    x, w = np.float32(normal(1, 6, 5, 2)), np.float32(normal(3, 2, 2, 2))
    want = lax.conv_general_dilated(x, w, (2, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert_same(nn.conv(x, w, stride=(2, 1), padding=padding), want)


def test_same_transpose_is_the_gradient_of_same_conv():
    x, w = np.float32(normal(1, 3, 2, 2)), np.float32(normal(3, 2, 2, 2))
    options = {"stride": (2, 3), "padding": "SAME"}
    assert_same(nn.conv_transpose(x, w, **options), nn.conv_grad_data(x, w.swapaxes(2, 3), (6, 6), **options))


X, W, DY = normal(2, 5, 2), normal(2, 1, 4), normal(2, 3, 4)
OPTIONS = {"stride": 2, "padding": [(1, 0)], "groups": 2}
FUNCTIONS = {
    "conv_bias_act": (lambda x, w, b: nn.conv_bias_act(jnp.tanh, x, w, b, **OPTIONS), X, W, normal(4)),
    "conv_transpose": (functools.partial(nn.conv_transpose, **OPTIONS), X, W),
    "conv_grad_data": (functools.partial(nn.conv_grad_data, size=5, **OPTIONS), DY, W),
    "conv_grad_filter": (functools.partial(nn.conv_grad_filter, window=2, **OPTIONS), X, DY),
    "fold": (lambda x: nn.fold(nn.unfold(x, 3, stride=2, padding=1) ** 2, (5,), 3, stride=2, padding=1), X),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_check_rule(name):
    mj.testing.check_rule(*FUNCTIONS[name], config=mj.Config(strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jax_grad_and_plain_rules_agree(name, x64):
    function, *args = FUNCTIONS[name]
    loss = lambda args: jnp.sin(function(*args)).sum()
    gradients = jax.grad(loss), mj.grad(loss, config=mj.Config(fast_rules=False))
    assert_same(*jax.jit(lambda args: [gradient(args) for gradient in gradients])(args), 1e-11, 1e-11)


def test_types_are_promoted_and_half_precision_accumulates_in_float32():
    ones = np.ones((1, 1000, 1), jnp.bfloat16)
    assert_same(nn.conv(ones, ones[0, :, :, None]), np.full((1, 1, 1), 1000, jnp.bfloat16))
    assert_same(nn.conv(np.ones((1, 2, 1), int), np.ones((2, 1, 1), int)), np.full((1, 1, 1), 2, np.float32))


def test_empty_batch():
    assert nn.conv(np.ones((0, 4, 2)), np.ones((3, 2, 5))).shape == (0, 2, 5)
    assert_same(nn.conv_grad_filter(np.ones((0, 4, 2)), np.ones((0, 2, 5)), 3), np.zeros((3, 2, 5), np.float32))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_explicitly_sharded_batch():
    x, w = np.float32(X), np.float32(W)

    def results(x):
        y = nn.conv(x, w, **OPTIONS)
        return y, nn.conv_grad_filter(x, y, 2, **OPTIONS), jax.vmap(lambda x: nn.conv(x[None], w, **OPTIONS))(x)

    want = jax.jit(results)(x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        assert_same(jax.jit(results)(jax.device_put(x, jax.P("data"))), want)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_unfold_and_fold_an_explicitly_sharded_batch():
    x = np.arange(64, dtype=np.float32).reshape(2, 4, 4, 2)
    overlaps = np.outer([1, 2, 2, 1], [1, 2, 2, 1])[..., None].astype(np.float32)
    round_trip = lambda x: nn.fold(nn.unfold(x, 2), (4, 4), 2)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(x, jax.P("data"))
        assert_same(jax.jit(round_trip)(sharded), x * overlaps)
        assert_same(jax.jit(mj.grad(lambda x: (x * round_trip(x)).sum()))(sharded), 2 * x * overlaps)


IMAGE, FILTER = np.ones((1, 4, 4, 6)), np.ones((3, 3, 6, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: nn.conv(IMAGE, FILTER, groups=4),
            r"conv\(x: \(1, 4, 4, 6\), w: \(3, 3, 6, 4\)\): groups=4 must divide",
        ),
        (lambda: nn.conv(IMAGE, FILTER, groups=2), r"w must be \(\*window, 3, out\)"),
        (lambda: nn.conv(IMAGE, FILTER, dilation=2), "larger than the padded input"),
        (lambda: nn.conv(IMAGE, FILTER, stride=-1), "stride must be at least 1"),
        (lambda: nn.conv(IMAGE, FILTER, padding="FULL"), "padding must be one of"),
        (lambda: nn.conv(IMAGE, FILTER[0]), "as many axes as x"),
        (lambda: nn.conv(IMAGE[0, 0], FILTER[0, 0]), "x must be"),
        (lambda: nn.depthwiseconv(IMAGE, np.ones((3, 3, 1, 4))), "x has 6 channels"),
        (lambda: nn.conv_bias_act(None, IMAGE, FILTER, np.ones(3)), "bias has shape"),
        (lambda: nn.conv_transpose(IMAGE, FILTER, output_padding=1), "output_padding must be less"),
        (lambda: nn.conv_transpose(IMAGE, FILTER, padding=3), "leaves nothing"),
        (lambda: nn.conv_grad_data(IMAGE, FILTER, 4), r"dy must have .* \(1, 2, 2, 4\)"),
        (lambda: nn.conv_grad_filter(IMAGE, IMAGE, 3), r"dy must have .* \(1, 2, 2, 6\)"),
        (lambda: nn.unfold(IMAGE, 5), "larger than the padded input"),
        (lambda: nn.fold(np.ones((1, 5, 9)), (4, 4), 3), r"columns must be \(batch, 4, 9 \* channels\)"),
        (lambda: nn.fold(np.ones((1, 4, 9)), 4, 3), "size must have an entry for each"),
    ],
)
def test_bad_geometry_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
