"""Seeded random convolutions, and the textbook formula for them in NumPy."""

import itertools

import numpy as np
from jax import lax

from mooncake_jax.numerics.convolution import Convolution
from mooncake_jax.numerics.geometry import ROLES, Axis, Geometry


def random_geometry(rng, rank, *, dense=False):
    """Odd sizes and uneven or negative padding; unless ``dense``, also strides and both dilations."""

    def step(*choices):
        return 1 if dense else int(rng.choice(choices))

    def between(low, high):
        return int(rng.integers(low, high + 1))

    def axis():
        sizes = between(1, 12 - 2 * rank), between(1, 4 if rank < 3 else 2)
        return Axis(*sizes, step(1, 1, 2, 3), between(-1, 3), between(-1, 3), step(1, 1, 2), step(1, 1, 1, 2, 3))

    while True:
        geometry = Geometry(between(1, 2), tuple(axis() for _ in range(rank)), *(between(1, n) for n in (3, 2, 3)))
        if not geometry.is_empty:
            return geometry


def random_convolution(rng, geometry):
    """The geometry with every array's axes in a random order, and groups of channels or of the batch."""
    orders = (tuple(rng.permutation(geometry.rank + 2).tolist()) for _ in range(3))
    return Convolution(geometry, lax.ConvDimensionNumbers(*orders), geometry.groups > 1 and rng.random() < 0.3)


def random_arrays(rng, geometry, dtype=np.float64):
    def draw(shape):
        real = rng.standard_normal(shape)
        return (real + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else real).astype(dtype)

    return {role: draw(geometry.shape(role)) for role in ROLES}


def textbook(geometry, arrays):
    """Each canonical array's counterpart, from the other two, in double precision: one tap at a time."""
    wide = np.complex128 if np.iscomplexobj(arrays["input"]) else np.float64
    x, w, dy = (np.asarray(arrays[role]).astype(wide) for role in ROLES)
    dx, dw, y = map(np.zeros_like, (x, w, dy))
    for tap in itertools.product(*map(range, geometry.windows)):
        met = [_meetings(axis, k) for axis, k in zip(geometry.axes, tap)]
        outputs, inputs = ((slice(None), *np.ix_(*(pair[side] for pair in met))) for side in (0, 1))
        y[outputs] += np.einsum("...gc,cgo->...go", x[inputs], w[tap], optimize=True)
        dx[inputs] += np.einsum("...go,cgo->...gc", dy[outputs], w[tap], optimize=True)
        pixels = (array.reshape(-1, *array.shape[-2:]) for array in (x[inputs], dy[outputs]))
        dw[tap] = np.einsum("pgc,pgo->cgo", *pixels, optimize=True)
    return dict(zip(ROLES, (dx, dw, y)))


def _meetings(axis, tap):
    """The outputs at which the tap meets a real input, and those inputs."""
    outputs = np.arange(axis.length)
    inputs, between = np.divmod(outputs * axis.stride + tap * axis.dilation - axis.low, axis.input_dilation)
    real = (between == 0) & (inputs >= 0) & (inputs < axis.size)
    return outputs[real], inputs[real]


def assert_close(got, want, tolerance, label=""):
    """Relative to the norm."""
    assert np.shape(got) == np.shape(want), label
    error = np.linalg.norm(np.asarray(got).astype(want.dtype) - want)
    assert error <= tolerance * max(np.linalg.norm(want), 1), label
