"""Any ``lax.conv_general_dilated`` and its two gradients, each as one of XLA's convolutions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .geometry import Axis, Geometry, Role


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A geometry together with the way that ``lax.conv_general_dilated`` was asked to lay it out.

    The groups divide the input's channels, or its batch if ``batch_groups`` is set.
    """

    geometry: Geometry
    layout: lax.ConvDimensionNumbers
    batch_groups: bool = False
    precision: Any = None

    @classmethod
    def from_params(cls, input_shape: Sequence[int], filter_shape: Sequence[int], **params: Any) -> Convolution:
        """Read the parameters of the ``conv_general_dilated`` primitive."""
        layout = params["dimension_numbers"]
        batch, _, *sizes = (input_shape[axis] for axis in layout.lhs_spec)
        outputs, inputs, *windows = (filter_shape[axis] for axis in layout.rhs_spec)
        options = (params[name] for name in ("window_strides", "padding", "rhs_dilation", "lhs_dilation"))
        axes = tuple(
            Axis(size, window, stride, low, high, dilation, input_dilation)
            for size, window, stride, (low, high), dilation, input_dilation in zip(sizes, windows, *options)
        )
        batch_groups = params["batch_group_count"]
        groups = batch_groups * params["feature_group_count"]
        geometry = Geometry(batch // batch_groups, axes, groups, inputs, outputs // groups)
        return cls(geometry, layout, batch_groups > 1, params["precision"])

    @classmethod
    def channels_last(cls, geometry: Geometry, precision: Any = None) -> Convolution:
        """Images ``(batch, *spatial, channels)`` and filters ``(*spatial, in, out)``: canonical, with groups merged."""
        rank = geometry.rank
        image = (0, rank + 1, *range(1, rank + 1))
        return cls(geometry, lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image), False, precision)

    def shape(self, role: Role) -> tuple[int, ...]:
        """The shape of an array in this layout."""
        canonical = jax.ShapeDtypeStruct(self.geometry.shape(role), np.float32)
        return jax.eval_shape(functools.partial(self.from_canonical, role), canonical).shape

    def to_canonical(self, role: Role, array: Array) -> Array:
        array, shape = lax.transpose(array, self._canonical_order(role)), self.geometry.shape(role)
        if role == "input" and self.batch_groups:
            return jnp.moveaxis(array.reshape(shape[-2], *shape[:-2], shape[-1]), 0, -2)
        return array.reshape(shape)

    def from_canonical(self, role: Role, array: Array) -> Array:
        *leading, groups, channels = array.shape
        if role == "input" and self.batch_groups:
            array = jnp.moveaxis(array, -2, 0).reshape(groups * leading[0], *leading[1:], channels)
        else:
            array = array.reshape(*leading, groups * channels)
        return lax.transpose(array, tuple(np.argsort(self._canonical_order(role))))

    def _canonical_order(self, role: Role) -> tuple[int, ...]:
        if role == "filter":
            outputs, inputs, *spatial = self.layout.rhs_spec
            return (*spatial, inputs, outputs)
        batch, channels, *spatial = self.layout.lhs_spec if role == "input" else self.layout.out_spec
        return (batch, *spatial, channels)

    def find(self, role: Role, arrays: Mapping[Role, Array], **options: Any) -> Array:
        """One array from the other two. Here and below, ``options`` go to ``lax.conv_general_dilated``."""
        if role == "output":
            return self.output(arrays["input"], arrays["filter"], **options)
        if role == "input":
            return self.input_gradient(arrays["output"], arrays["filter"], **options)
        return self.filter_gradient(arrays["input"], arrays["output"], **options)

    def output(self, x: Array, w: Array, **options: Any) -> Array:
        return self._slide(x, w, self.geometry.axes, self.layout, self.batch_groups, options)

    def input_gradient(self, dy: Array, w: Array, **options: Any) -> Array:
        """Slide the reversed filter over the cotangent, with the channels' roles swapped within each group."""
        (image, (outputs, inputs, *spatial), result), groups = self.layout, self.geometry.groups
        w = lax.rev(_move_groups(w, groups, outputs, inputs), spatial)
        layout = lax.ConvDimensionNumbers(result, (inputs, outputs, *spatial), image)
        dx = self._slide(dy, w, self.geometry.transposed().axes, layout, False, options)
        return _move_groups(dx, groups, image[1], image[0]) if self.batch_groups else dx

    def filter_gradient(self, x: Array, dy: Array, **options: Any) -> Array:
        """Slide the cotangent over the input, summing over the batch as a convolution sums over channels."""
        image, weights, result = ((second, first, *spatial) for first, second, *spatial in self.layout)
        layout = lax.ConvDimensionNumbers(image, result, weights)
        return self._slide(x, dy, map(correlation_axis, self.geometry.axes), layout, not self.batch_groups, options)

    def _slide(
        self,
        x: Array,
        w: Array,
        axes: Iterable[Axis],
        layout: lax.ConvDimensionNumbers,
        batch_groups: bool,
        options: Any,
    ) -> Array:
        axes, groups = list(axes), self.geometry.groups
        for index, place in enumerate(layout.lhs_spec[2:]):
            x, axes[index] = _cropped(x, place, axes[index])
        return lax.conv_general_dilated(
            x,
            w,
            window_strides=[axis.stride for axis in axes],
            padding=[(axis.low, axis.high) for axis in axes],
            lhs_dilation=[axis.input_dilation for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=layout,
            feature_group_count=1 if batch_groups else groups,
            batch_group_count=groups if batch_groups else 1,
            precision=self.precision,
            **options,
        )


def correlation_axis(axis: Axis) -> Axis:
    """The axis on which the output serves as the window, so that there is one result per tap."""
    high = axis.reach - axis.spread - axis.low
    return Axis(axis.size, axis.length, axis.dilation, axis.low, high, axis.stride, axis.input_dilation)


def _cropped(x: Array, place: int, axis: Axis) -> tuple[Array, Axis]:
    """Apply negative padding as a slice. Given it as padding, jaxlib 0.10 can read outside the array on a CPU."""
    if axis.input_dilation > 1 or min(axis.low, axis.high) >= 0:
        return x, axis
    start = min(max(-axis.low, 0), axis.size)
    stop = max(axis.size + min(axis.high, 0), start)
    low, high = axis.low + start, axis.high + axis.size - stop
    if start == stop:  # only padding is left
        low, high = low + high, 0
    cropped = dataclasses.replace(axis, size=stop - start, low=low, high=high)
    return lax.slice_in_dim(x, start, stop, axis=place), cropped


def _move_groups(array: Array, groups: int, source: int, target: int) -> Array:
    """Take the leading factor ``groups`` out of axis ``source`` and make it the leading factor of axis ``target``."""
    if groups == 1:
        return array
    shape = list(array.shape)
    shape[source] //= groups
    split = array.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(split, source, target).reshape(shape)
