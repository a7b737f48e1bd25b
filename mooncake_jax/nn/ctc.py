"""Connectionist temporal classification (Graves and others, 2006).

An alignment walks through states: the labels, with a blank before, between and after them. At each frame it stays,
moves on by one, or skips the blank between two labels that differ.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import frule
from ..ops.elementary import decay
from . import _checks

__all__ = ["ctc_loss"]

# Stands for log(0). Minus infinity itself would give NaN in differences, and so in second derivatives.
_NEVER = -1e30


def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    *,
    blank: int = -1,
) -> Array:
    """Minus the log-probability of ``labels``, summed over alignments: one loss for each example.

    ``logits`` is ``(*batch, frames, classes)``, before any softmax; ``labels`` is ``(*batch, length)``, without blanks.
    The lengths have shape ``batch`` and default to the whole; what lies past them is ignored. The ``blank`` class is
    the last by default, as in NNlib. Labels with no alignment give infinity, with a gradient of zero. A bad label
    or length raises, or gives NaN if it is traced. The pullback keeps one array of the size of ``logits``.
    """
    where = _checks.describe("ctc_loss", logits=logits, labels=labels)
    logits, sequences = _checks.real(where, "logits", logits), _integers(where, "labels", labels)
    if logits.ndim < 2 or sequences.ndim != logits.ndim - 1 or sequences.shape[:-1] != logits.shape[:-2]:
        raise ValueError(f"{where}: logits must be (*batch, frames, classes) and labels must be (*batch, length).")
    *batch, frames, classes = logits.shape
    if not -classes <= _checks.integer(where, "blank", blank, None) < classes:
        raise ValueError(f"{where}: blank={blank} is not one of the {classes} classes.")
    blank %= classes

    frame_counts, frames_fit = _lengths(where, "logit_lengths", logit_lengths, batch, frames)
    label_counts, labels_fit = _lengths(where, "label_lengths", label_lengths, batch, sequences.shape[-1])
    unused = label_counts[..., None] <= np.arange(sequences.shape[-1])
    is_label = (sequences >= 0) & (sequences < classes) & (sequences != blank)
    _checks.require(where, is_label | unused, f"labels must lie in [0, {classes}) and not be the blank, {blank}")
    valid = frames_fit & labels_fit & (is_label | unused).all(-1)

    zeros = _checks.zeros_along(logits, len(batch), jnp.int32)[..., 0, 0]
    sequences = jnp.where(is_label & ~unused, sequences, blank) + zeros[..., None]
    arrays = logits, sequences, frame_counts + zeros, label_counts + zeros
    loss = _ctc_loss(*(array.reshape(zeros.size, *array.shape[len(batch) :]) for array in arrays), blank=blank)
    return loss.reshape(batch) * jnp.where(valid, 1, jnp.nan).astype(loss.dtype)


def _integers(where: str, name: str, value: Any) -> Any:
    """As int32, and in NumPy unless traced, so that what is known can be checked even under ``jit``."""
    array, known = _checks.integers(where, name, value), _checks.known(value)
    return (array if known is None else known).astype(np.int32)


def _lengths(where: str, name: str, given: Any, batch: Sequence[int], limit: int) -> tuple[Any, Any]:
    """The lengths, and whether each is in range."""
    lengths = _integers(where, name, limit if given is None else given)
    _checks.broadcasts_to(where, name, lengths, batch)
    fit = (lengths >= 0) & (lengths <= limit)
    _checks.require(where, fit, f"{name} must lie in [0, {limit}]")
    return lengths, fit


class _Lattice(NamedTuple):
    log_probabilities: Array  # (batch, frames, classes)
    emissions: Array  # (frames, batch, states): the log-probability of each state's class
    running: Array  # (frames, batch, 1): whether the frame is within the example's length
    skips: Array  # (batch, states): the log-weight of reaching each state from two before
    last: Array  # (batch, 1): the final blank's state


def _lattice(logits: Array, labels: Array, logit_lengths: Array, label_lengths: Array, blank: int) -> _Lattice:
    running = (jnp.arange(logits.shape[1]) < logit_lengths[:, None])[..., None]
    log_probabilities = jax.nn.log_softmax(jnp.where(running, _checks.widened(logits), 0))
    classes = lax.pad(labels, jnp.int32(blank), [(0, 0, 0), (1, 1 if labels.shape[1] else 0, 1)])
    emissions = jnp.take_along_axis(log_probabilities, classes[:, None, :], -1, mode="promise_in_bounds")
    skips = jnp.where(classes != _shift(classes, 2, blank), 0, _NEVER).astype(emissions.dtype)
    emissions = jnp.maximum(emissions, _NEVER).swapaxes(0, 1)
    return _Lattice(log_probabilities, emissions, running.swapaxes(0, 1), skips, 2 * label_lengths[:, None])


def _shift(states: Array, by: int, fill: float = _NEVER) -> Array:
    return lax.pad(states, jnp.asarray(fill, states.dtype), [(0, 0, 0), (by, -by, 0)])


def _sweep(lattice: _Lattice, forwards: bool) -> tuple[Array, Array]:
    """The log-probability of arriving in each state: after the last frame, and at each frame before it emits.

    Backwards, alignments run from the end of both the frames and the states.
    """
    skips = lattice.skips if forwards else _shift(lattice.skips, -2)
    count = skips.shape[1]

    def with_margins(states: Array) -> Array:
        """Padding once lets a step read its neighbours by slices. Reading through a pad does not vectorise."""
        return lax.pad(states, jnp.asarray(_NEVER, states.dtype), [(0, 0, 0), (2, 2, 0)])

    def arrive(previous: Array) -> Array:
        stay, move, skip = (previous[:, start : start + count] for start in ((2, 1, 0) if forwards else (2, 3, 4)))
        top = lax.stop_gradient(jnp.maximum(jnp.maximum(stay, move), skip + skips))
        return top + jnp.log(decay(stay - top) + decay(move - top) + decay(skip + skips - top))

    def step(previous: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        (emission, running), arriving = frame, arrive(previous)
        return jnp.where(running, with_margins(arriving + emission), previous), arriving

    # Before its first frame, an alignment is as if in the outermost blank.
    certain = jnp.zeros_like(lattice.emissions.sum(0))
    start = with_margins(jnp.where(jnp.arange(count) == (0 if forwards else lattice.last), certain, _NEVER))
    end, arrivals = lax.scan(step, start, (lattice.emissions, lattice.running), reverse=not forwards)
    return arrive(end), arrivals


def _loss(lattice: _Lattice, final: Array) -> Array:
    # A complete alignment ends in the last label or the last blank: the only states that lead to that blank.
    log_likelihood = jnp.take_along_axis(final, lattice.last, 1, mode="clip")[:, 0]
    return jnp.where(log_likelihood < _NEVER / 2, jnp.inf, -log_likelihood)


@built_in_primitive(batch_args=range(4))
def _ctc_loss(logits: Array, labels: Array, logit_lengths: Array, label_lengths: Array, *, blank: int) -> Array:
    lattice = _lattice(logits, labels, logit_lengths, label_lengths, blank)
    return _loss(lattice, _sweep(lattice, forwards=True)[0]).astype(logits.dtype)


@frule(_ctc_loss, rules=BUILT_IN)
def _forward_backward(primals: Sequence[Array], tangents: Sequence[Array], *, blank: int) -> tuple[Array, Array]:
    """The gradient at a frame is the softmax, less the share of the alignments that emit each class there."""
    logits, labels, logit_lengths, label_lengths = primals
    lattice = _lattice(logits, labels, logit_lengths, label_lengths, blank)
    (final, from_start), (_, from_end) = _sweep(lattice, forwards=True), _sweep(lattice, forwards=False)
    loss = _loss(lattice, final)

    shares = jax.nn.softmax(from_start + lattice.emissions + from_end).swapaxes(0, 1)
    gradient = jnp.exp(lattice.log_probabilities).at[..., blank].subtract(shares[..., ::2].sum(-1))
    gradient = jax.vmap(lambda g, classes, share: g.at[:, classes].subtract(share))(gradient, labels, shares[..., 1::2])

    counts = lattice.running[..., 0].T & ~jnp.isinf(loss)[:, None]
    by_frame = (_checks.widened(tangents[0]) * jnp.where(counts[..., None], gradient, 0)).sum(-1)
    return loss.astype(logits.dtype), jnp.where(counts, by_frame, 0).sum(-1).astype(logits.dtype)
