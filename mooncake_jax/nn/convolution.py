"""Convolution, its transpose and its gradients, on the kernels that the pipeline gives JAX's convolutions.

Images are ``(batch, *spatial, channels)`` with 1 to 3 spatial axes, and filters ``(*window, in // groups, out)``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .. import _compat
from ..numerics.convolution import Convolution
from ..numerics.geometry import Axis, Geometry, Role, dilated
from ..ops.convolution import Contraction, suits
from . import _checks
from ._checks import Axes, Widths

__all__ = ["conv", "conv_bias_act", "conv_grad_data", "conv_grad_filter", "conv_transpose", "depthwiseconv"]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Axes = 1,
    padding: Widths | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Slide the filter ``w``, ``(*window, in // groups, out)``, over ``x``, ``(batch, *spatial, in)``.

    This is cross-correlation, as in PyTorch. ``flip_kernel=True`` reverses the filter, which is NNlib's default.
    ``padding`` is an int, one int or ``(low, high)`` per axis, ``"SAME"`` or ``"VALID"``. Each of the ``groups`` of
    consecutive input channels feeds its own consecutive output channels. Nothing complex is conjugated.

    On a CPU a dense float32 or float64 convolution may use Winograd's algorithm, which is good to about 1e-5 in
    float32 and spreads a NaN over a tile of outputs. Any ``precision`` but the default turns that off.
    """
    x, w = _promoted(x, w)
    where = _checks.describe("conv", x=x, w=w)
    rank = _rank(where, x, w)
    axes = window_axes(where, x.shape[1:-1], w.shape[:rank], stride, padding, dilation)
    geometry = _geometry(where, x.shape[0], axes, x.shape[-1], w.shape[-1], groups, w)
    return _find("output", geometry, {"input": x, "filter": _flipped(w, flip_kernel)}, precision)


def depthwiseconv(x: ArrayLike, w: ArrayLike, **options: Any) -> Array:
    """``conv`` with one group for each channel of ``x``, and the same keywords but for ``groups``.

    ``w`` is ``(*window, 1, channels * multiplier)`` or ``(*window, channels, multiplier)``. Output channel
    ``c * multiplier + m`` comes from input channel ``c``.
    """
    x, w = _promoted(x, w)
    where = _checks.describe("depthwiseconv", x=x, w=w)
    rank, channels = _rank(where, x, w), x.shape[-1]
    if w.shape[-2] != channels and (w.shape[-2] != 1 or channels == 0 or w.shape[-1] % channels):
        raise ValueError(
            f"{where}: w must end in (1, {channels} * multiplier) or ({channels}, multiplier), "
            f"as x has {channels} channels."
        )
    return conv(x, w.reshape(*w.shape[:rank], 1, w.shape[-2] * w.shape[-1]), groups=channels, **options)


def conv_bias_act(
    activation: Callable[[Array], Array] | None, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None, **options: Any
) -> Array:
    """``activation(conv(x, w, **options) + bias)``, with one bias for each output channel. Either may be ``None``."""
    y = conv(x, w, **options)
    if bias is not None:
        _checks.broadcasts_to(_checks.describe("conv_bias_act", x=x, w=w, bias=bias), "bias", bias, y.shape[-1:])
        y = y + bias
    return y if activation is None else activation(y)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Axes = 1,
    padding: Widths | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    output_padding: Axes = 0,
    flip_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Let each pixel of ``x`` add a copy of the filter ``w``, ``(*window, in // groups, out)``, to the result.

    The copies lie ``stride`` apart. As in PyTorch, ``padding`` is then cut off the result, and ``output_padding`` is
    added back at its high end, so an axis has size ``(size - 1) * stride + (window - 1) * dilation + 1 - low - high
    + output_padding``. With ``"SAME"`` that is ``size * stride + output_padding``. See ``conv`` for the rest.
    """
    x, w = _promoted(x, w)
    where = _checks.describe("conv_transpose", x=x, w=w)
    rank = _rank(where, x, w)
    sizes, windows = x.shape[1:-1], _checks.per_axis(where, "the window", w.shape[:rank], rank)
    strides = _checks.per_axis(where, "stride", stride, rank)
    dilations = _checks.per_axis(where, "dilation", dilation, rank)
    extras = _checks.per_axis(where, "output_padding", output_padding, rank, 0)
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations)):
        raise ValueError(f"{where}: output_padding must be less than stride or dilation, but got {output_padding!r}.")
    spans = list(map(dilated, windows, dilations))
    cuts = _transposed_padding(where, padding, spans, strides)
    axes = [
        Axis(size, window, 1, span - 1 - low, span - 1 - high + extra, spacing, step)
        for size, window, span, (low, high), extra, spacing, step in zip(
            sizes, windows, spans, cuts, extras, dilations, strides
        )
    ]
    if any(axis.length == 0 or axis.size == 0 for axis in axes):
        raise ValueError(f"{where}: padding={padding!r} leaves nothing of the result.")
    geometry = _geometry(where, x.shape[0], axes, x.shape[-1], w.shape[-1], groups, w)
    return _find("output", geometry, {"input": x, "filter": _flipped(w, not flip_kernel)}, precision)


def conv_grad_data(
    dy: ArrayLike,
    w: ArrayLike,
    size: Axes,
    *,
    stride: Axes = 1,
    padding: Widths | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The cotangent of ``x`` in ``conv(x, w, ...)``, given the result's, ``dy``, and the spatial ``size`` of ``x``.

    As everywhere in JAX, a complex cotangent is multiplied by ``w`` and not by its conjugate.
    """
    dy, w = _promoted(dy, w)
    where = _checks.describe("conv_grad_data", dy=dy, w=w)
    rank, groups = _rank(where, dy, w, "dy"), _checks.integer(where, "groups", groups)
    axes = window_axes(where, _checks.per_axis(where, "size", size, rank), w.shape[:rank], stride, padding, dilation)
    geometry = _geometry(where, dy.shape[0], axes, w.shape[-2] * groups, w.shape[-1], groups, w)
    _check_result(where, geometry, dy)
    return _find("input", geometry, {"filter": _flipped(w, flip_kernel), "output": dy}, precision)


def conv_grad_filter(
    x: ArrayLike,
    dy: ArrayLike,
    window: Axes,
    *,
    stride: Axes = 1,
    padding: Widths | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The cotangent of ``w`` in ``conv(x, w, ...)``, given the result's, ``dy``, and the ``window`` of ``w``.

    As everywhere in JAX, a complex cotangent is multiplied by ``x`` and not by its conjugate.
    """
    x, dy = _promoted(x, dy)
    where = _checks.describe("conv_grad_filter", x=x, dy=dy)
    _checks.spatial_rank(where, "x", x)
    _checks.spatial_rank(where, "dy", dy)
    axes = window_axes(where, x.shape[1:-1], window, stride, padding, dilation)
    geometry = _geometry(where, x.shape[0], axes, x.shape[-1], dy.shape[-1], groups)
    _check_result(where, geometry, dy)
    return _flipped(_find("filter", geometry, {"input": x, "output": dy}, precision), flip_kernel)


def window_axes(
    where: str, sizes: Sequence[int], window: Axes, stride: Axes, padding: Widths | str, dilation: Axes
) -> list[Axis]:
    """The checked axes of a window that slides over an image of these ``sizes``."""
    windows = _checks.per_axis(where, "the window", window, len(sizes))
    strides = _checks.per_axis(where, "stride", stride, len(sizes))
    dilations = _checks.per_axis(where, "dilation", dilation, len(sizes))
    pairs = _checks.window_padding(where, padding, sizes, list(map(dilated, windows, dilations)), strides)
    each = zip(sizes, windows, strides, pairs, dilations)
    return [Axis(size, taps, step, low, high, spacing) for size, taps, step, (low, high), spacing in each]


def _transposed_padding(
    where: str, padding: Widths | str, spans: Sequence[int], strides: Sequence[int]
) -> Sequence[tuple[int, int]]:
    if not isinstance(padding, str):
        return _checks.pairs(where, "padding", padding, len(spans))
    same = _checks.choice(where, "padding", padding.upper(), ("SAME", "VALID")) == "SAME"
    totals = [span - stride if same else 0 for span, stride in zip(spans, strides)]
    return [(max(total, 0) // 2, total - max(total, 0) // 2) for total in totals]


def _promoted(first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    first, second = jnp.asarray(first), jnp.asarray(second)
    dtype = jnp.result_type(first, second)
    return _checks.inexact(first.astype(dtype)), _checks.inexact(second.astype(dtype))


def _rank(where: str, image: Array, w: Array, name: str = "x") -> int:
    rank = _checks.spatial_rank(where, name, image)
    if w.ndim != image.ndim:
        raise ValueError(f"{where}: w must be (*window, in // groups, out), with as many axes as {name}.")
    return rank


def _geometry(
    where: str, batch: int, axes: Sequence[Axis], inputs: int, outputs: int, groups: int, w: Array | None = None
) -> Geometry:
    groups = _checks.integer(where, "groups", groups)
    if inputs % groups or outputs % groups:
        raise ValueError(f"{where}: groups={groups} must divide the {inputs} input and the {outputs} output channels.")
    if w is not None and w.shape[-2] * groups != inputs:
        raise ValueError(
            f"{where}: with {inputs} input channels and groups={groups}, w must be (*window, {inputs // groups}, out)."
        )
    return Geometry(batch, tuple(axes), groups, inputs // groups, outputs // groups)


def _check_result(where: str, geometry: Geometry, dy: Array) -> None:
    expected = Convolution.channels_last(geometry).shape("output")
    if dy.shape != expected:
        raise ValueError(f"{where}: dy must have the shape of the convolution's result, {expected}.")


def _flipped(w: Array, flip: bool) -> Array:
    return lax.rev(w, range(w.ndim - 2)) if flip else w


def _find(role: Role, geometry: Geometry, arrays: Mapping[Role, Array], precision: lax.PrecisionLike) -> Array:
    convolution = Convolution.channels_last(geometry, _compat.lax_internal.canonicalize_precision(precision))
    types = [jax.typeof(array) for array in arrays.values()]
    if geometry.is_empty:
        return jnp.zeros(convolution.shape(role), types[0].dtype)
    if not suits(geometry, *types):  # explicitly sharded, so the sum over the batch must be told where to go
        return convolution.find(role, arrays, out_sharding=jax.P() if role == "filter" else None)
    canonical = {name: convolution.to_canonical(name, array) for name, array in arrays.items()}
    return convolution.from_canonical(role, Contraction(geometry, (role,), convolution.precision)(canonical)[role])
