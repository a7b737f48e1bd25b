"""Layers put together into a loss: in loops, branches, calls and ``vmap``, at a random size and precision."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .layers import LAYERS, blend

# The middle ones reach the thresholds of the fast rules, and the last those at which activations are computed again.
SHAPES = ((3, 6, 8), (2, 300, 5), (4, 128, 32), (4, 128, 32), (16, 32, 128), (8, 512, 96))


class Draft:
    """The choices that a program's layers share, and the parameters that they have asked for."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick("float32", "float32", "float32", "bfloat16", "float16")
        # Mixed precision: float32 parameters, each cast where it is used.
        self.stored_dtype = self.pick(self.dtype, "float32")
        shape = list(self.pick(*SHAPES))
        self.is_large = math.prod(shape) > 2**18
        if self.rng.random() < 0.08:
            shape[self.rng.integers(3)] = 0
        self.batch, self.length, self.width = shape
        self.params = [(tuple(shape), 1.0)]  # the shape and the spread of each; the first is the input
        self.names = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def magnitude(self):
        """A scale that the precision can just about bear."""
        exponents = {"float32": (0, 0, 3, 6, -6), "bfloat16": (0, 0, 1, -6), "float16": (0, 0, 1, 1.5, -1.5)}
        return 1.2345 * 10.0 ** self.pick(*exponents[self.dtype])

    def param(self, *shape, spread=1.0):
        self.params.append((shape, spread))
        index = len(self.params) - 1
        return lambda p: p.arrays[index].astype(p.dtype)

    def weights(self, *shape):
        return self.param(*shape, spread=max(math.prod(shape[:-1]), 1) ** -0.5)


@dataclasses.dataclass(frozen=True)
class Parameters:
    arrays: list
    dtype: str  # to compute in
    for_jax: bool  # JAX cannot reverse a while loop, so it gets a scan instead


def _scanned(block, d):
    steps = d.pick(1, 2, 3)

    def apply(p, h):
        def step(carry, _):
            y = block(p, carry)
            return jnp.tanh(y), y.mean(1, keepdims=True)

        last, means = lax.scan(step, h, length=steps)
        return last + means.sum(0)

    return apply


def _looped(block, d):
    def apply(p, h):
        step = lambda _, h: jnp.tanh(block(p, h))
        return lax.fori_loop(0, 2 if p.for_jax else 2 + (h.sum() == np.inf), step, h)

    return apply


def _mapped(block, d):
    return lambda p, h: lax.map(lambda x: block(p, x[None])[0], h)


def _vmapped(block, d):
    return lambda p, h: jax.vmap(lambda x: block(p, x[None])[0])(h)


def _branched(block, d):
    return lambda p, h: lax.cond(h.sum() == np.inf, jnp.sin, lambda h: block(p, h), h)


def _checkpointed(block, d):
    policy = d.pick(None, jax.checkpoint_policies.dots_saveable)
    return lambda p, h: jax.checkpoint(lambda h: block(p, h), policy=policy)(h)


def _called_twice(block, d):
    def apply(p, h):
        call = jax.jit(lambda h: jnp.tanh(block(p, h)))
        return call(call(h))

    return apply


WRAPPERS = (_scanned, _scanned, _looped, _mapped, _vmapped, _branched, _checkpointed, _called_twice)


def _block(d, depth):
    if depth and d.rng.random() < 0.4:
        wrapper = d.pick(*WRAPPERS)
        d.names.append(f"{wrapper.__name__[1:]}(")
        block = wrapper(_chain(d, d.pick(1, 1, 2), depth - 1), d)
        d.names.append(")")
        return block
    layer = d.pick(*LAYERS)
    d.names.append(layer.__name__)
    return layer(d)


def _chain(d, count, depth):
    blocks = [_block(d, depth) for _ in range(count)]

    def apply(p, h):
        for block in blocks:
            h = block(p, h).astype(h.dtype)
        return h

    return apply


def _loss(d):
    head, mix, scale = d.weights(d.width, 16), blend(d), d.magnitude()
    labels = d.rng.integers(16, size=(d.batch, d.length, 1), dtype=np.int32)
    weights = d.rng.standard_normal((d.length, d.width)).astype("float32")
    wide = lambda x: x.astype(jnp.promote_types(x.dtype, "float32"))
    picked = lambda logits: -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, -1)
    return d.pick(
        lambda p, h: (wide(h) * weights).sum(),
        lambda p, h: (wide(mix(p, h)) ** 2).sum() / 64,
        lambda p, h: picked(wide(h @ head(p))).sum(),
        lambda p, h: wide(picked(h @ head(p) * scale)).sum() / scale,
    )


@dataclasses.dataclass(frozen=True)
class Program:
    description: str
    loss: Callable  # of ``Parameters``
    draft: Draft
    transform: str

    def arrays(self, rng):
        drawn = (spread * rng.standard_normal(shape) for shape, spread in self.draft.params)
        # Rounded to the precision of the arithmetic, so that the reference starts from the same numbers.
        return [np.asarray(x).astype(self.draft.dtype).astype(self.draft.stored_dtype) for x in drawn]


def random_program(seed):
    d = Draft(seed)
    layers, loss = _chain(d, d.pick(1, 2, 2, 3), depth=2), _loss(d)
    transform = d.pick("grad", "grad", "grad", "grad", "vjp", "jvp", "vmap of grad")
    description = (
        f"{transform} of {' '.join(d.names)}, on {d.dtype}{list(d.params[0][0])} with {d.stored_dtype} parameters"
    )
    return Program(description, lambda p: loss(p, layers(p, p.arrays[0].astype(p.dtype))), d, transform)
