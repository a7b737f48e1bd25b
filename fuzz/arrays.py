"""Random programs for the native back end: odd and empty shapes, wild indices, NaN, and loops within branches.

Every value is a small whole number or NaN, so that each sum is exact in any order, and the results must be equal.
"""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mooncake_jax import tuning

from .guarded import WIDTHS, run_guarded

SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 64, 70, 130]
_MOST_ELEMENTS = 60_000
_MOVES = []
move = lambda function: _MOVES.append(function) or function


class Builder:
    """Its random choices are made while the program is traced, and are the same for the same seed."""

    def __init__(self, seed, pool, depth=0):
        self.rng, self.pool, self.depth = np.random.default_rng(seed), list(pool), depth

    def pick(self, items):
        return items[int(self.rng.integers(len(items)))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def array(self):
        return self.pick(self.pool[-3:] if self.rng.random() < 0.6 else self.pool)

    def like(self, shape, dtype=None):
        """Some array of the pool, made to have this shape."""
        same = [x for x in self.pool if x.shape == tuple(shape)]
        x = self.pick(same) if same and self.rng.random() < 0.7 else self.array()
        x = x if x.size else jnp.ones((), x.dtype)
        if x.ndim > len(shape):
            x = x[(0,) * (x.ndim - len(shape))]
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        x = x[tuple(slice(0, size if have >= size else 1) for have, size in zip(x.shape, shape))]
        return jnp.broadcast_to(x, shape).astype(dtype or x.dtype)

    def indices(self, shape, size):
        """Mostly within ``size``, but also just outside, and far."""
        offsets = self.rng.choice([0, 1, size // 2, size - 1, size, -size, 2**31 - 9, -(2**31) + 9], shape)
        return self.like(shape, "int32") + offsets.astype("int32")

    def grown(self, steps):
        for _ in range(steps):
            x = self.array()
            made = self.pick(_MOVES)(self, x if x.ndim else x[None])
            self.pool += [y for y in jax.tree.leaves(made) if y.size <= _MOST_ELEMENTS and y.ndim <= 4]
        return self

    def body(self, types):
        """A random function from arrays to arrays of these types, which may also read the pool."""
        seed, pool, steps = self.between(0, 2**31), self.pool[-3:], self.between(0, 4)

        def function(*args):
            inner = Builder(seed, [*pool, *args], self.depth + 1).grown(steps)
            own = [x for x in args if x.ndim and x.size]
            inner.pool += [inner.pick([update, scatter])(inner, x) for x in own if inner.rng.random() < 0.5]
            return [inner.like(x.shape, x.dtype) for x in types]

        return function


def small(x):
    return lax.rem(x, np.array(7, x.dtype))


@move
@move
@move
def arithmetic(b, x):
    y, z = (b.like([size if b.rng.random() < 0.8 else 1 for size in x.shape], x.dtype) for _ in range(2))
    choices = [
        lambda: small(x * y + z),
        lambda: small(x - y),
        lambda: jnp.maximum(x, y),
        lambda: jnp.where(y > z, x, -z),
    ]
    return b.pick(choices)()


@move
def cut(b, x):
    key = tuple(
        slice(b.between(0, min(n, 2)), n - b.between(0, min(n, 2)), b.pick([1, 1, 1, 2, 3, 5])) for n in x.shape
    )
    return jnp.flip(x[key], b.between(0, x.ndim - 1)) if b.rng.random() < 0.3 else x[key]


@move
def pad(b, x):
    ends = [(b.between(-min(n, 1), 3), b.between(0, 2), b.pick([0, 0, 0, 1, 2])) for n in x.shape]
    return lax.pad(x, b.like((), x.dtype), ends)


@move
def rearrange(b, x):
    axis = b.between(0, x.ndim - 1)
    factor = b.pick([n for n in range(1, x.size + 1) if x.size % n == 0] or [1])
    choices = [
        lambda: x.transpose(b.rng.permutation(x.ndim)),
        lambda: x.reshape(factor, x.size // factor),
        lambda: x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])),
        lambda: jnp.roll(x, b.between(-3, 3), axis),
        lambda: jnp.repeat(jnp.expand_dims(x, axis), b.pick(SIZES), axis),
        lambda: jnp.tile(x, 2),
        lambda: x.astype(b.pick(["float32", "float64", "int32", "int8"])),
        lambda: small(x + lax.broadcasted_iota("int32", x.shape, axis).astype(x.dtype)),
    ]
    return b.pick(choices)()


@move
def join(b, x):
    axis, count = b.between(0, x.ndim - 1), b.pick([1, 1, 2, 10])
    if b.rng.random() < 0.4:
        return jnp.stack([x, *(b.like(x.shape, x.dtype) for _ in range(count))], axis)
    shapes = [(*x.shape[:axis], b.between(0, 9), *x.shape[axis + 1 :]) for _ in range(count)]
    return jnp.concatenate([x, *(b.like(shape, x.dtype) for shape in shapes)], axis)


@move
@move
def reduce(b, x):
    axes = tuple(axis for axis in range(x.ndim) if b.rng.random() < 0.5)
    choices = [
        lambda: small(x.sum(axes, x.dtype, keepdims=b.rng.random() < 0.5)),
        lambda: jnp.where(x == x, x, 0).max(axes, initial=-3),  # the oldest XLA may lose a NaN in a large array
        lambda: (x > 4).any(axes).astype(x.dtype),
        lambda: small(jnp.cumsum(x, x.ndim - 1 - len(axes) % x.ndim, x.dtype)),
        lambda: small(x.argmin(-1)) if x.size else x,
        lambda: jnp.sort(x, 0) if 0 < len(x) <= 24 else x,
    ]
    return b.pick(choices)()


@move
@move
def multiply(b, x):
    letters = "abcd"[: x.ndim]
    shared = [name for name in letters if b.rng.random() < 0.6]
    sizes = {**dict(zip(letters, x.shape)), **{name: b.pick(SIZES) for name in "yz"[: b.pick([0, 1, 1, 1, 2])]}}
    other = "".join(b.rng.permutation([*shared, *sorted(set(sizes) - set(letters))]))
    result = [name for name in sizes if name not in shared or b.rng.random() < 0.3]
    if max(math.prod(map(sizes.get, names)) for names in (other, result)) > _MOST_ELEMENTS:
        return x
    result = "".join(b.rng.permutation(result) if result and b.rng.random() < 0.3 else result)
    y = small(jnp.einsum(f"{letters},{other}->{result}", x, b.like([*map(sizes.get, other)], x.dtype)))
    return (
        (small(y + b.like(y.shape, y.dtype)), small(y.sum(range(y.ndim - 1), y.dtype))) if b.rng.random() < 0.5 else y
    )


def _window(b, x):
    shape = [b.pick([n, n, min(n, 1), b.between(0, n)]) for n in x.shape]
    return shape, [b.indices((), n) for n in x.shape]


@move
def window(b, x):
    shape, starts = _window(b, x)
    return lax.dynamic_slice(x, starts, shape)


@move
def update(b, x):
    shape, starts = _window(b, x)
    return lax.dynamic_update_slice(x, b.like(shape, x.dtype), starts)


def _key(b, x):
    shape = b.pick([(), (1,), (3,), (b.pick(SIZES),), (2, 5)])
    key = [b.pick([slice(None), slice(None), slice(1, None), b.indices(shape, n)]) for n in x.shape]
    key[b.between(0, x.ndim - 1)] = b.indices(shape, x.shape[0])
    return tuple(key)


@move
def gather(b, x):
    if not x.size:
        return x
    if b.rng.random() < 0.3:
        return jnp.take_along_axis(x, b.indices((*x.shape[:-1], 2), x.shape[-1]), -1, mode="clip")
    return x.at[_key(b, x)].get(**b.pick([{"mode": "clip"}, {"mode": "fill", "fill_value": 5}]))


@move
def scatter(b, x):
    if not x.size:
        return x
    key, kind = _key(b, x), b.pick(["set", "add", "add", "max"])
    y = getattr(x.at[key], kind)(b.like(x[key].shape, x.dtype), mode=b.pick(["clip", "drop"]))
    return y if b.depth else small(y)


@move
def scan(b, x):
    if b.depth >= 2 or len(x) > 20:
        return x
    carry = [b.array() for _ in range(b.between(0, 3))]
    body, count = b.body([*carry, *(b.array() for _ in range(b.between(0, 2)))]), len(carry)
    step = lambda carry, row: (lambda results: (results[:count], results[count:]))(body(row, *carry))
    return jax.tree.map(small, lax.scan(step, carry, x, reverse=b.rng.random() < 0.3))


@move
def repeat(b, x):
    if b.depth >= 2:
        return x
    carry, limit = [x, *(b.array() for _ in range(b.between(0, 2)))], b.like((), "int32")
    body = b.body(carry)
    step = lambda state: (state[0] + 1, body(*state[1]))
    return jax.tree.map(small, lax.while_loop(lambda state: state[0] < limit % 5, step, (0, carry))[1])


@move
def branch(b, x):
    if b.depth >= 2:
        return x
    operands = [x, b.array()]
    types = [*operands[: b.between(1, 2)], b.array()]
    return lax.switch(b.like((), "int32"), [b.body(types) for _ in range(b.between(2, 3))], *operands)


def random_arrays(seed):
    """A function, and its arguments."""
    rng, args = np.random.default_rng(seed), []
    for _ in range(3):
        shape = rng.choice(SIZES, rng.integers(1, 5))
        while math.prod(shape) > _MOST_ELEMENTS // 2:
            shape = shape[1:]
        x = rng.integers(-6, 7, shape).astype(rng.choice(["float32", "float64", "float64", "int32"]))
        args.append(
            np.where(rng.random(shape) < 0.5 / x.size, np.nan, x) if x.dtype.kind == "f" and seed % 4 == 0 else x
        )

    def function(*args):
        builder = Builder(seed, args).grown(4 + seed % 12)
        return [*builder.pool[-2:], *(builder.pick(builder.pool) for _ in range(3))]

    return function, args


# For every other program, so that small arrays take the paths of large ones.
_AS_IF_LARGE = {
    "NATIVE_CHUNK_WORK": 200,
    "NATIVE_BOX_TERMS": 8,
    "NATIVE_BAND_ROWS": 6,
    "NATIVE_TASK_BYTES": 4000,
    "NATIVE_LEAST_FETCHED": 64,
    "NATIVE_LEAST_CHAINED": 64,
    "NATIVE_LEAST_RECOMPUTED": 256,
}


def compare_with_xla(seed):
    with jax.enable_x64(), tuning.overridden(**_AS_IF_LARGE) if seed % 2 else contextlib.nullcontext():
        function, args = random_arrays(seed)
        found = run_guarded(function, *args, vector_bits=WIDTHS[seed // 2 % len(WIDTHS)])
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True),
            found,
            jax.device_get(jax.jit(function)(*args)),
        )
    jax.clear_caches()
