"""Value and pullback of many convolutions: by the fast rule, with and without native code, and by the plain one.

    python -m benchmarks.conv_sweep [WORD ...]

Only the cases whose name holds one of the words are run. Exits 1 if the fast rule is ever over 10% slower.
"""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mooncake_jax as mj
from mooncake_jax.backends.xla_cpu.conv.plan import algorithms_for
from mooncake_jax.numerics.convolution import Convolution
from mooncake_jax.target import Target

from .harness import race, report

ALLOWED_SLOWDOWN = 1.1


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: int
    size: tuple[int, ...]
    inputs: int
    outputs: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    upsampling: int = 1
    channels_first: bool = False
    steps: int = 1  # if more, the convolution is applied that many times in a scan
    dtype: str = "float32"

    def __str__(self):
        window = "x".join([str(self.window)] * len(self.size))
        return f"{window}, {'x'.join(map(str, (self.batch, *self.size, self.inputs)))} to {self.outputs}"

    def convolve(self, x, w):
        rank, spatial = len(self.size), "DHW"[-len(self.size) :]
        image, weights = (f"NC{spatial}", f"OI{spatial}") if self.channels_first else (f"N{spatial}C", f"{spatial}IO")
        half = 0 if self.window == self.stride else self.dilation * (self.window // 2)
        steps = ((step,) * rank for step in (self.upsampling, self.dilation))
        layout = (image, weights, image)
        return lax.conv_general_dilated(x, w, (self.stride,) * rank, [(half, half)] * rank, *steps, layout, self.groups)

    def function(self, x, w):
        if self.steps == 1:
            return self.convolve(x, w)
        return lax.scan(lambda x, _: (jnp.tanh(self.convolve(x, w)), None), x, length=self.steps)[0]

    def arguments(self):
        window, rng = (self.window,) * len(self.size), np.random.default_rng(0)
        x = rng.standard_normal((self.batch, *self.size, self.inputs))
        w = rng.standard_normal((*window, self.inputs // self.groups, self.outputs))
        w /= np.sqrt(w[..., 0].size)
        if self.channels_first:
            x, w = np.moveaxis(x, -1, 1), np.moveaxis(w, (-1, -2), (0, 1))
        dy = rng.standard_normal(jax.eval_shape(self.function, x, w).shape)
        return [jnp.asarray(array, self.dtype) for array in (x, w, dy)]


CASES = [
    Case("dense", 32, (32, 32), 64, 64, 3),
    Case("dense", 32, (8, 8), 256, 256, 3),
    Case("dense", 64, (14, 14), 32, 64, 3),
    Case("dense", 8, (4, 4), 512, 512, 3),
    Case("dense", 8, (32, 32), 32, 32, 5),
    Case("dense, odd", 5, (37, 23), 48, 80, 3),
    Case("dense, batch 1", 1, (56, 56), 64, 64, 3),
    Case("dense, batch 1", 1, (200, 200), 32, 32, 3),
    Case("dense, narrow", 16, (32, 32), 16, 16, 3),
    Case("dense, narrow", 32, (14, 14), 6, 16, 5),
    Case("dense, narrow", 8, (32, 32), 64, 3, 3),
    Case("dense, tiny", 2, (8, 8), 4, 8, 3),
    Case("dense, tiny", 4, (8, 8), 32, 32, 3),
    Case("dense, channels first", 16, (16, 16), 128, 128, 3, channels_first=True),
    Case("dense, bfloat16", 16, (16, 16), 64, 64, 3, dtype="bfloat16"),
    Case("dense, in a loop", 4, (16, 16), 16, 16, 3, steps=4),
    Case("dense, 1-D", 8, (1024,), 64, 64, 3),
    Case("dense, 1-D", 4, (512,), 32, 32, 9),
    Case("dense, 3-D", 2, (16, 16, 16), 16, 16, 3),
    Case("pointwise", 16, (32, 32), 16, 96, 1),
    Case("pointwise, channels first", 8, (14, 14), 256, 64, 1, channels_first=True),
    Case("pointwise, stride 2", 16, (32, 32), 64, 128, 1, stride=2),
    Case("stride 2", 16, (32, 32), 64, 128, 3, stride=2),
    Case("dilation 2", 8, (33, 33), 32, 32, 3, dilation=2),
    Case("transposed", 8, (16, 16), 64, 32, 4, upsampling=2),
    Case("stem", 64, (28, 28), 1, 32, 3),
    Case("stem, stride 2", 8, (128, 128), 3, 64, 7, stride=2),
    Case("stem, patches", 4, (128, 128), 3, 192, 16, stride=16),
    Case("stem, 1-D", 8, (2048,), 1, 32, 15, stride=2),
    Case("stencil", 1, (256, 256), 1, 1, 3),
    Case("8 groups", 16, (16, 16), 128, 128, 3, groups=8),
    Case("32 groups", 4, (28, 28), 128, 128, 3, groups=32),
    Case("4 groups, pointwise", 16, (16, 16), 96, 96, 1, groups=4),
    Case("depthwise", 16, (32, 32), 96, 96, 3, groups=96),
    Case("depthwise", 8, (28, 28), 96, 96, 7, groups=96),
    Case("depthwise", 2, (28, 28), 32, 32, 17, groups=32),
    Case("depthwise, stride 2", 8, (32, 32), 96, 96, 3, stride=2, groups=96),
    Case("depthwise, multiplier", 8, (28, 28), 32, 64, 3, groups=32),
    Case("depthwise, channels first", 8, (32, 32), 64, 64, 3, groups=64, channels_first=True),
    Case("depthwise, colours", 8, (64, 64), 3, 3, 5, groups=3),
    Case("depthwise, 1-D", 8, (512,), 128, 128, 4, groups=128),
]


def value_and_pullback(case, config, x, w, dy):
    y, pullback = mj.vjp(case.function, x, w, config=config)
    return y, pullback(dy)


def choices(case, x, w):
    """The formulations for the value, and for the pullback."""
    (equation,) = jax.make_jaxpr(case.convolve)(x, w).eqns
    geometry = Convolution.from_params(x.shape, w.shape, **equation.params).geometry
    plans = (
        algorithms_for(Target("cpu"), geometry, roles, None, x.dtype) for roles in (("output",), ("input", "filter"))
    )
    return ["+".join(dict.fromkeys(each.name for each in plan)) for plan in plans]


def measure(case):
    args = case.arguments()
    configs = {"fast": mj.Config(), "xla": mj.Config(native=False), "plain": mj.Config(fast_rules=False)}
    compiled = {
        name: jax.jit(functools.partial(value_and_pullback, case, config)).lower(*args).compile()
        for name, config in configs.items()
    }
    calls = {name: functools.partial(function, *args) for name, function in compiled.items()}
    times = race(calls, seconds=0.5)
    pairs = zip(*(jax.tree.leaves(call()) for call in (calls["fast"], calls["plain"])))
    error = max(
        np.linalg.norm(np.float64(got) - np.float64(want)) / np.linalg.norm(np.float64(want)) for got, want in pairs
    )
    value, pullback = choices(case, *args[:2])
    return {
        "kind": case.name,
        "shape": str(case),
        "ms": times["fast"] * 1e3,
        "speed-up": times["plain"] / times["fast"],
        "without native code": times["plain"] / times["xla"],
        "then by": f"{value} / {pullback}",
        "difference": f"{error:.0e}",
    }


def main(words):
    rows = [measure(case) for case in CASES if not words or any(word in case.name for word in words)]
    report("conv_sweep", "Convolution: value and pullback by the fast and the plain rule", rows)
    return any(min(row["speed-up"], row["without native code"]) * ALLOWED_SLOWDOWN < 1 for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
