import functools

import numpy as np
from jax import lax

from mooncake_jax.numerics.geometry import Axis, Geometry
from mooncake_jax.ops.convolution import Contraction

from . import Record, complex_normal, normal


def convolve(strides, padding, **options):
    return functools.partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **options)


def correlate_rows(x, w):
    """``(batch, in, n)`` by ``(out, in, k)``, without padding."""
    return np.einsum("bink,oik->bon", np.lib.stride_tricks.sliding_window_view(x, w.shape[-1], axis=-1), w)


GEOMETRY = Geometry(2, (Axis(5, 2, stride=2, low=1),), groups=2, inputs=1, outputs=2)
ARRAYS = tuple(normal(*GEOMETRY.shape(role)) for role in ("input", "filter", "output"))

RECORDS = [
    Record(
        "conv_general_dilated convolution",
        convolve((1,), "VALID"),
        [(normal(2, 2, 5), normal(3, 2, 2)), (complex_normal(1, 2, 4), complex_normal(2, 2, 3))],
        correlate_rows,
        bad=[((normal(2, 2, 5), normal(3, 4, 2)), ValueError)],
    ),
    Record(
        "conv_general_dilated",
        convolve(
            (2, 1),
            [(2, -1), (0, 1)],
            lhs_dilation=(1, 2),
            rhs_dilation=(2, 1),
            dimension_numbers=("HNWC", "OWIH", "CWHN"),
            feature_group_count=2,
        ),
        [(normal(5, 2, 3, 4), normal(2, 2, 2, 2))],
        label="every-option",
    ),
    Record(
        "mooncake_convolution",
        lambda x, w, dy: Contraction(GEOMETRY, ("input", "filter"))({"input": x, "filter": w, "output": dy}),
        [ARRAYS],
    ),
]
