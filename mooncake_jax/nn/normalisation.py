"""Normalisation: ``activation((x - mean) / sqrt(variance + epsilon) * scale + bias)``, with the biased variance.

``scale``, ``bias`` and ``activation`` may each be ``None``. Half precisions are normalised in float32.
The formula is spelt so that the fast rules for normalisation recognise it. They keep only ``x`` and its statistics.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..ops.hints import on_cpu
from . import _checks
from ._checks import Axes

__all__ = ["RunningStatistics", "batchnorm", "groupnorm", "instancenorm", "layernorm", "rmsnorm"]

Activation = Callable[[Array], Array] | None


class RunningStatistics(NamedTuple):
    """What ``batchnorm`` returns beside its result, to be passed to its next call."""

    running_mean: Array | None
    running_var: Array | None


def batchnorm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    *,
    training: bool = True,
    momentum: ArrayLike = 0.1,
    epsilon: ArrayLike = 1e-5,
    activation: Activation = None,
) -> tuple[Array, RunningStatistics]:
    """Normalise each channel of ``(batch, *spatial, channels)`` over all the other axes.

    Returns the result and the new running statistics, ``(1 - momentum) * old + momentum * batch``, where the batch's
    variance is the unbiased one. With ``training=False`` the running statistics, if there are any, are used in place
    of the batch's and returned unchanged. No derivative passes into or out of them.
    """
    where = _checks.describe(
        "batchnorm", x=x, scale=scale, bias=bias, running_mean=running_mean, running_var=running_var
    )
    layer = _Layer(where, x, epsilon, activation, least_rank=2)
    momentum = _checks.probability(where, "momentum", momentum)
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{where}: give both running_mean and running_var, or neither.")
    axes = tuple(range(layer.x.ndim - 1))
    affine = layer.per_channel(scale=scale, bias=bias)
    if running_mean is None or running_var is None:
        return layer.finish(*layer.moments(axes), *affine), RunningStatistics(None, None)

    given = {"running_mean": running_mean, "running_var": running_var}
    old = RunningStatistics(*(lax.stop_gradient(_checks.real(where, *item)) for item in given.items()))
    stored = layer.per_channel(**old._asdict())
    if not training:
        return layer.finish(*stored, *affine), old
    count = math.prod(layer.x.shape[:-1])
    if count < 2:
        raise ValueError(f"{where}: the running variance needs more than one value for each channel.")
    mean, variance = layer.moments(axes)

    def updated(before: Any, batch: Array) -> Array:
        return lax.stop_gradient((1 - momentum) * before + momentum * batch.reshape(before.shape)).astype(before.dtype)

    new = RunningStatistics(*map(updated, old, (mean, variance * (count / (count - 1)))))
    return layer.finish(mean, variance, *affine), new


def layernorm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    activation: Activation = None,
) -> Array:
    """Normalise over ``axis``, which may be several. ``scale`` and ``bias`` must broadcast to the shape of ``x``."""
    layer = _Layer(_checks.describe("layernorm", x=x, scale=scale, bias=bias), x, epsilon, activation)
    return layer.finish(*layer.moments(layer.axes(axis)), *layer.broadcastable(scale=scale, bias=bias))


def rmsnorm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    activation: Activation = None,
) -> Array:
    """``layernorm`` about zero: nothing is subtracted, and the mean square stands for the variance."""
    layer = _Layer(_checks.describe("rmsnorm", x=x, scale=scale, bias=bias), x, epsilon, activation)
    mean_square = jnp.square(layer.x).mean(layer.axes(axis), keepdims=True)
    return layer.finish(None, mean_square, *layer.broadcastable(scale=scale, bias=bias))


def groupnorm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    groups: int,
    *,
    epsilon: ArrayLike = 1e-5,
    activation: Activation = None,
) -> Array:
    """Normalise each of ``groups`` runs of channels, in each example of ``(batch, *spatial, channels)``.

    ``scale`` and ``bias`` have an entry for each channel.
    """
    where = _checks.describe("groupnorm", x=x, scale=scale, bias=bias)
    layer = _Layer(where, x, epsilon, activation, least_rank=2)
    groups, channels = _checks.integer(where, "groups", groups), layer.x.shape[-1]
    if channels % groups:
        raise ValueError(f"{where}: {channels} channels do not divide into groups={groups}.")

    def over_group(per_channel: Array) -> Array:
        grouped = per_channel.reshape(*per_channel.shape[:-1], groups, channels // groups)
        return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(per_channel.shape)

    moments = layer.moments(tuple(range(1, layer.x.ndim - 1)), over_group)
    return layer.finish(*moments, *layer.per_channel(scale=scale, bias=bias))


def instancenorm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: ArrayLike = 1e-5,
    activation: Activation = None,
) -> Array:
    """Normalise each channel of each example of ``(batch, *spatial, channels)`` over the spatial axes."""
    layer = _Layer(_checks.describe("instancenorm", x=x, scale=scale, bias=bias), x, epsilon, activation, least_rank=3)
    moments = layer.moments(tuple(range(1, layer.x.ndim - 1)))
    return layer.finish(*moments, *layer.per_channel(scale=scale, bias=bias))


class _Layer:
    """The checked arguments of one call, and the steps that all normalisations share."""

    def __init__(self, where: str, x: ArrayLike, epsilon: Any, activation: Activation, least_rank: int = 1) -> None:
        x = _checks.real(where, "x", x)
        if x.ndim < least_rank:
            raise ValueError(f"{where}: x must have at least {least_rank} axes.")
        if jnp.ndim(epsilon) != 0 or (_checks.known(epsilon) is not None and not epsilon >= 0):
            raise ValueError(f"{where}: epsilon must be one number, and not negative, but got {epsilon!r}.")
        if activation is not None and not callable(activation):
            raise TypeError(f"{where}: activation must be a function or None, but got {activation!r}.")
        self.where, self.x, self.dtype = where, _checks.widened(x), x.dtype
        self.epsilon, self.activation = epsilon, activation

    def axes(self, axis: Axes) -> tuple[int, ...]:
        return _checks.axes(self.where, "axis", axis, self.x.ndim)

    def broadcastable(self, **arrays: ArrayLike | None) -> list[Any]:
        """Each array with the rank and dtype in which ``x`` is normalised."""

        def checked(name: str, value: ArrayLike) -> Array:
            _checks.broadcasts_to(self.where, name, value, self.x.shape)
            array = _checks.real(self.where, name, value).astype(self.x.dtype)
            return lax.expand_dims(array, range(self.x.ndim - array.ndim))

        return [None if value is None else checked(name, value) for name, value in arrays.items()]

    def per_channel(self, **arrays: ArrayLike | None) -> list[Any]:
        for name, value in arrays.items():
            if value is not None and jnp.shape(value) != self.x.shape[-1:]:
                raise ValueError(f"{self.where}: {name} must have shape {self.x.shape[-1:]}, an entry per channel.")
        return self.broadcastable(**arrays)

    def moments(
        self, axes: tuple[int, ...], pool: Callable[[Array], Array] = lambda means: means
    ) -> tuple[Array, Array]:
        """The mean and the variance over ``axes``, and then over whatever ``pool`` averages."""
        average = functools.partial(jnp.mean, axis=axes, keepdims=True)
        mean = pool(average(self.x))
        # Without the barrier XLA would keep `x - mean` in memory, to share it with the last step.
        return mean, pool(average(jnp.square(self.x - on_cpu(mean, hint=lax.optimization_barrier))))

    def finish(self, mean: Array | None, variance: Array, scale: Array | None, bias: Array | None) -> Array:
        centred = self.x if mean is None else self.x - mean
        y = centred * lax.rsqrt(variance + jnp.asarray(self.epsilon, variance.dtype))
        y = y if scale is None else y * scale
        y = y if bias is None else y + bias
        return (y if self.activation is None else self.activation(y)).astype(self.dtype)
