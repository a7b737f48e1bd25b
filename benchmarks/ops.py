"""Value and pullback of each operation of ``mj.nn``, against stock JAX and PyTorch.

python -m benchmarks.ops [WORD ...]   runs the cases whose names hold one of the words
"""

import dataclasses
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import mooncake_jax as mj
from mooncake_jax import nn

from .harness import import_torch, race, report

torch = import_torch()
F = torch and torch.nn.functional
KEY = jax.random.key(0)


@dataclasses.dataclass
class Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable
    stock: Callable
    pytorch: Callable | None
    data: tuple = ()  # further arguments, which are not differentiated


def image(function):
    """A PyTorch function, on a view of channels-last memory."""
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def activations():
    def shrink(x):
        return jnp.sign(x) * jax.nn.relu(jnp.abs(x) - 0.5)

    table = {
        "sigmoid": (jax.nn.sigmoid, lambda x: x.sigmoid()),
        "tanh_fast": (jnp.tanh, lambda x: x.tanh()),
        "logsigmoid": (jax.nn.log_sigmoid, None),
        "softplus": (jax.nn.softplus, None),
        "softsign": (jax.nn.soft_sign, None),
        "logcosh": (optax.log_cosh, lambda x: x + F.softplus(-2 * x) - np.log(2)),
        "lisht": (lambda x: x * jnp.tanh(x), lambda x: x * x.tanh()),
        "tanhshrink": (lambda x: x - jnp.tanh(x), None),
        "relu": (jax.nn.relu, None),
        "relu6": (jax.nn.relu6, None),
        "leakyrelu": (jax.nn.leaky_relu, lambda x: F.leaky_relu(x)),
        "trelu": (lambda x: jnp.where(x > 1, x, 0), lambda x: F.threshold(x, 1, 0)),
        "softshrink": (shrink, None),
        "hardtanh": (jax.nn.hard_tanh, None),
        "hardsigmoid": (jax.nn.hard_sigmoid, None),
        "hardswish": (jax.nn.hard_swish, None),
        "elu": (jax.nn.elu, None),
        "celu": (jax.nn.celu, None),
        "selu": (jax.nn.selu, None),
        "swish": (jax.nn.silu, lambda x: F.silu(x)),
        "gelu": (jax.nn.gelu, lambda x: F.gelu(x, approximate="tanh")),
        "gelu_erf": (lambda x: jax.nn.gelu(x, approximate=False), lambda x: F.gelu(x)),
        "mish": (jax.nn.mish, None),
        "glu": (jax.nn.glu, None),
    }
    for name, (stock, pytorch) in table.items():
        yield Case(name, [(1024, 1024)], getattr(nn, name), stock, pytorch or getattr(F, name, None))


def convolutions():
    def case(name, shape, window, out, groups=1, stride=1):
        def stock(x, w):
            options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
            return lax.conv_general_dilated(x, w, (stride,) * 2, [(window // 2,) * 2] * 2, **options)

        options = {"stride": stride, "padding": window // 2, "groups": groups}
        pytorch = image(lambda x, w: F.conv2d(x, w.permute(3, 2, 0, 1), **options))
        shapes = [shape, (window, window, shape[-1] // groups, out)]
        return Case(f"conv {name}", shapes, lambda x, w: nn.conv(x, w, **options), stock, pytorch)

    yield case("depthwise 3x3", (16, 32, 32, 96), 3, 96, groups=96)
    yield case("depthwise 7x7", (8, 28, 28, 96), 7, 96, groups=96)
    yield case("3x3 in 8 groups", (16, 16, 16, 128), 3, 128, groups=8)
    yield case("3x3", (32, 32, 32, 64), 3, 64)
    yield case("3x3", (32, 8, 8, 256), 3, 256)
    yield case("3x3, stride 2", (32, 32, 32, 32), 3, 64, stride=2)
    yield case("1x1", (16, 32, 32, 96), 1, 32)
    yield Case(
        "conv_transpose 4x4, stride 2",
        [(16, 16, 16, 64), (4, 4, 64, 32)],
        lambda x, w: nn.conv_transpose(x, w, stride=2, padding=1),
        lambda x, w: lax.conv_transpose(x, w[::-1, ::-1], (2, 2), "SAME"),
        image(lambda x, w: F.conv_transpose2d(x, w.permute(2, 3, 0, 1), stride=2, padding=1)),
    )

    def windows(x):
        rows = [x[:, i : i + 30, j : j + 30] for i in range(3) for j in range(3)]
        return jnp.concatenate(rows, -1).reshape(16, 900, -1)

    yield Case("unfold 3x3", [(16, 32, 32, 16)], lambda x: nn.unfold(x, 3), windows, image(lambda x: F.unfold(x, 3)))


def pools():
    def window(x, start, op, size=2, padding=0):
        return lax.reduce_window(
            x, start, op, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), *[(padding,) * 2] * 2, (0, 0)]
        )

    shapes = [(32, 32, 32, 64)]
    yield Case(
        "maxpool 2x2",
        shapes,
        lambda x: nn.maxpool(x, 2),
        lambda x: window(x, -np.inf, lax.max),
        image(lambda x: F.max_pool2d(x, 2)),
    )
    yield Case(
        "maxpool 3x3, stride 2",
        shapes,
        lambda x: nn.maxpool(x, 3, stride=2, padding=1),
        lambda x: window(x, -np.inf, lax.max, 3, 1),
        image(lambda x: F.max_pool2d(x, 3, 2, 1)),
    )
    yield Case(
        "meanpool 2x2",
        shapes,
        lambda x: nn.meanpool(x, 2),
        lambda x: window(x, 0.0, lax.add) / 4,
        image(lambda x: F.avg_pool2d(x, 2)),
    )
    yield Case(
        "lpnormpool 2x2",
        shapes,
        lambda x: nn.lpnormpool(x, 2, 2),
        lambda x: jnp.sqrt(window(x * x, 0.0, lax.add)),
        image(lambda x: F.lp_pool2d(x, 2, 2)),
    )


def normalisations():
    def standardised(x, axes):
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)

    rows, images = [(4096, 512), (512,), (512,)], [(32, 32, 32, 64), (64,), (64,)]
    yield Case(
        "layernorm",
        rows,
        nn.layernorm,
        lambda x, s, b: standardised(x, -1) * s + b,
        lambda x, s, b: F.layer_norm(x, (512,), s, b),
    )
    yield Case(
        "rmsnorm",
        rows[:2],
        nn.rmsnorm,
        lambda x, s: x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * s,
        lambda x, s: F.rms_norm(x, (512,), s, 1e-5),
    )
    yield Case(
        "batchnorm",
        images,
        lambda x, s, b: nn.batchnorm(x, s, b)[0],
        lambda x, s, b: standardised(x, (0, 1, 2)) * s + b,
        image(lambda x, s, b: F.batch_norm(x, None, None, s, b, training=True)),
    )
    yield Case(
        "groupnorm, 8 groups",
        images,
        lambda x, s, b: nn.groupnorm(x, s, b, 8),
        lambda x, s, b: standardised(x.reshape(32, -1, 8, 8), (1, 3)).reshape(x.shape) * s + b,
        image(lambda x, s, b: F.group_norm(x, 8, s, b)),
    )
    yield Case(
        "instancenorm",
        images,
        nn.instancenorm,
        lambda x, s, b: standardised(x, (1, 2)) * s + b,
        image(lambda x, s, b: F.instance_norm(x, weight=s, bias=b)),
    )


def attention_and_dense():
    logits = [(1024, 1000)]
    yield Case("softmax", logits, nn.softmax, jax.nn.softmax, lambda x: x.softmax(-1))
    yield Case("logsoftmax", logits, nn.logsoftmax, jax.nn.log_softmax, lambda x: x.log_softmax(-1))
    yield Case(
        "logsumexp",
        logits,
        lambda x: nn.logsumexp(x, axis=1),
        lambda x: jax.nn.logsumexp(x, 1),
        lambda x: x.logsumexp(1),
    )
    yield Case(
        "dot_product_attention, causal",
        [(4, 512, 8, 64)] * 3,
        lambda *qkv: nn.dot_product_attention(*qkv, is_causal=True),
        lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True),
        lambda *qkv: F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2),
    )
    yield Case("batched_mul", [(32, 128, 128)] * 2, nn.batched_mul, jnp.matmul, lambda a, b: a @ b)
    yield Case(
        "dense_bias_act, gelu",
        [(1024, 256), (256, 1024), (1024,)],
        lambda x, w, b: nn.dense_bias_act(nn.gelu, x, w, b),
        lambda x, w, b: jax.nn.gelu(x @ w + b),
        lambda x, w, b: F.gelu(F.linear(x, w.T, b), approximate="tanh"),
    )
    yield Case(
        "dropout",
        [(1024, 1024)],
        lambda x, key: nn.dropout(key, x, 0.1),
        lambda x, key: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
        lambda x, key: F.dropout(x, 0.1),
        (jax.random.key_data(KEY),),
    )


def indexing():
    idx = (np.random.default_rng(0).integers(0, 4096, 32768),)
    yield Case("gather", [(4096, 64)], nn.gather, lambda x, i: jnp.take(x, i, 0), lambda x, i: F.embedding(i, x), idx)

    def mean(x, i):
        return jax.ops.segment_sum(x, i, 4096) / jnp.maximum(jnp.bincount(i, length=4096), 1)[:, None]

    def case(op, stock, reduction):
        def pytorch(x, i):
            return x.new_zeros(4096, 64).scatter_reduce(0, i[:, None].expand(-1, 64), x, reduction, include_self=False)

        return Case(f"scatter {op}", [(32768, 64)], lambda x, i: nn.scatter(op, x, i, 4096), stock, pytorch, idx)

    yield case("add", lambda x, i: jax.ops.segment_sum(x, i, 4096), "sum")
    yield case("mean", mean, "mean")
    yield case("max", lambda x, i: jax.ops.segment_max(x, i, 4096), "amax")


def images():
    def padding(name, numpy_mode, torch_mode):
        stock = lambda x: jnp.pad(x, [(0, 0), (3, 3), (3, 3), (0, 0)], numpy_mode)
        pytorch = image(lambda x: F.pad(x, [3] * 4, torch_mode))
        return Case(name, [(16, 64, 64, 32)], lambda x: getattr(nn, name)(x, 3, axis=(1, 2)), stock, pytorch)

    yield padding("pad_zeros", "constant", "constant")
    yield padding("pad_reflect", "reflect", "reflect")
    yield padding("pad_repeat", "edge", "replicate")
    yield padding("pad_circular", "wrap", "circular")

    def linear(name, shape, scale):
        size = (shape[0], *(scale * n for n in shape[1:-1]), shape[-1])
        ours = lambda x: nn.upsample_linear(x, scale, align_corners=False)
        pytorch = image(lambda x: F.interpolate(x, scale_factor=scale, mode=name))
        return Case(f"upsample_{name}, {scale}x", [shape], ours, lambda x: jax.image.resize(x, size, "linear"), pytorch)

    yield Case(
        "upsample_nearest, 2x",
        [(16, 32, 32, 32)],
        lambda x: nn.upsample_nearest(x, 2),
        lambda x: x.repeat(2, 1).repeat(2, 2),
        image(lambda x: F.interpolate(x, scale_factor=2)),
    )
    yield linear("bilinear", (16, 32, 32, 32), 2)
    yield linear("bilinear", (4, 16, 16, 21), 8)
    yield linear("bilinear", (8, 128, 128, 3), 2)
    yield linear("trilinear", (2, 16, 16, 16, 16), 2)
    yield Case(
        "pixel_shuffle",
        [(16, 32, 32, 128)],
        lambda x: nn.pixel_shuffle(x, 2),
        lambda x: x.reshape(16, 32, 32, 32, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(16, 64, 64, 32),
        image(lambda x: F.pixel_shuffle(x, 2)),
    )

    def read(x, points):
        """One image, at ``(rows, columns)`` in pixels."""
        return jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, points, 1), -1, -1)(x)

    def rotated(x):
        down, right = jnp.mgrid[-32:32, -32:32]
        points = [32 + np.cos(0.3) * down + np.sin(0.3) * right, 32 + np.cos(0.3) * right - np.sin(0.3) * down]
        return jax.vmap(lambda x: read(x, points))(x)

    yield Case(
        "grid_sample",
        [(8, 64, 64, 16), (8, 64, 64, 2)],
        lambda x, grid: nn.grid_sample(x, grid / 2),
        jax.vmap(lambda x, grid: read(x, [(grid[..., axis] / 2 + 1) * 31.5 for axis in (1, 0)])),
        image(lambda x, grid: F.grid_sample(x, grid / 2, align_corners=True)),
    )
    yield Case("imrotate", [(8, 64, 64, 16)], lambda x: nn.imrotate(x, 0.3), rotated, None)


def sequences():
    labels = np.random.default_rng(0).integers(1, 32, (32, 40))
    yield Case(
        "ctc_loss, 40 labels",
        [(32, 200, 32)],
        lambda x, labels: nn.ctc_loss(x, labels, blank=0),
        lambda x, labels: optax.ctc_loss(x, jnp.zeros(x.shape[:2]), labels, jnp.zeros(labels.shape)),
        lambda x, labels: F.ctc_loss(
            x.log_softmax(-1).transpose(0, 1), labels, [200] * 32, [40] * 32, reduction="none"
        ),
        (labels,),
    )

    def power(x, window):
        frames = jnp.pad(x, [(0, 0), (256, 256)], "reflect")[:, 128 * np.arange(251)[:, None] + np.arange(512)]
        return jnp.abs(jnp.fft.rfft(frames * window)) ** 2

    yield Case(
        "spectrogram, n_fft 512",
        [(16, 32000)],
        lambda x, window: nn.spectrogram(x, 512, window=window),
        power,
        lambda x, window: torch.stft(x, 512, window=window, return_complex=True).abs().square().mT,
        (np.hanning(512).astype(np.float32),),
    )


FAMILIES = [activations, convolutions, pools, normalisations, attention_and_dense, indexing, images, sequences]


def contestants(case):
    """A call for each library that gives the value and the pullback, once ours is seen to agree with JAX's."""
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
    cotangent = rng.standard_normal(jax.eval_shape(case.stock, *args, *case.data).shape, np.float32)
    arrays = jax.device_put((cotangent, args, case.data))

    def compiled(vjp, f):
        @jax.jit
        def both(cotangent, args, data):
            y, pullback = vjp(lambda *args: f(*args, *data), *args)
            return y, *pullback(cotangent)

        return lambda: both(*arrays)

    calls = {"ours": compiled(mj.vjp, case.ours), "JAX": compiled(jax.vjp, case.stock)}
    for got, want in zip(calls["ours"](), calls["JAX"](), strict=True):
        got, want = (np.nan_to_num(x, neginf=0) for x in (got, want))  # a maximum of nothing
        if not np.linalg.norm(got - want) <= 1e-3 * np.linalg.norm(want):
            raise AssertionError(f"{case.name}: the result differs from JAX's")
    if torch and case.pytorch and jax.default_backend() == "cpu":
        tensors, seed = [torch.tensor(x, requires_grad=True) for x in args], torch.tensor(cotangent)
        data = [torch.tensor(np.asarray(x)) for x in case.data]
        calls["PyTorch"] = lambda: torch.autograd.grad(case.pytorch(*tensors, *data), tensors, seed)
    return calls


def main(words=()):
    rows = []
    for case in (case for family in FAMILIES for case in family()):
        if words and not any(word in case.name for word in words):
            continue
        calls = contestants(case)
        best = race(calls, seconds=1.0, rounds=16)
        if best["JAX"] / best["ours"] < 1.1:  # too close to call on a noisy machine, so both get more rounds
            again = race({name: calls[name] for name in ("ours", "JAX")}, seconds=1.5, rounds=50)
            best |= {name: min(best[name], seconds) for name, seconds in again.items()}
        times = {f"{name} (ms)": 1e3 * best[name] if name in best else None for name in ("ours", "JAX", "PyTorch")}
        shape = "x".join(map(str, case.shapes[0]))
        rows.append({"operation": case.name, "input": shape, **times, "JAX / ours": best["JAX"] / best["ours"]})
        print(f"{case.name}, {shape}: {rows[-1]['JAX / ours']:.2f} times JAX's speed", flush=True)
    report("ops", "Value and pullback of mj.nn's operations, float32", rows)


if __name__ == "__main__":
    main(sys.argv[1:])
