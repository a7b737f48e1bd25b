"""Short-time Fourier transforms, windows and mel filter banks.

A signal is ``(*batch, samples)``. A spectrum is ``(*batch, frames, frequencies)``: frequencies are its channels.
"""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .. import tuning
from . import _checks
from ._define import transposes
from .padding import pad_reflect, pad_zeros

__all__ = ["hamming_window", "hann_window", "istft", "melscale_filterbanks", "spectrogram", "stft"]


def hamming_window(
    window_length: int, dtype: DTypeLike = float, *, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Array:
    """``alpha - beta * cos(2 pi k / n)``, where ``n`` is the length, or one less if not ``periodic``.

    A window of length 1 is ``[1]``, as in PyTorch.
    """
    length = _checks.integer("hamming_window", "window_length", window_length)
    if length == 1:
        return jnp.ones(1, dtype)
    angles = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    return jnp.asarray(alpha - beta * np.cos(angles), dtype)


def hann_window(window_length: int, dtype: DTypeLike = float, *, periodic: bool = True) -> Array:
    """``hamming_window`` with ``alpha`` and ``beta`` of one half."""
    length = _checks.integer("hann_window", "window_length", window_length)
    return hamming_window(length, dtype, periodic=periodic, alpha=0.5, beta=0.5)


def stft(
    x: ArrayLike,
    n_fft: int,
    *,
    hop_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    normalized: bool = False,
) -> Array:
    """The Fourier transforms of frames of ``n_fft`` samples that start every ``hop_length`` (``n_fft // 4``).

    A real signal gives ``n_fft // 2 + 1`` frequencies, and a complex one all ``n_fft``. Frames are multiplied by
    ``window``, which is differentiable, and is centred among zeros if it is short. ``center`` first reflects
    ``n_fft // 2`` samples at each end. ``normalized`` divides by ``sqrt(n_fft)``.
    """
    where = _checks.describe("stft", x=x, window=window)
    x = _checks.widened(_checks.inexact(x))
    n_fft, hop, window = _framing(where, n_fft, hop_length, window)
    if x.ndim < 1:
        raise ValueError(f"{where}: x must be (*batch, samples).")
    if center and x.shape[-1] <= n_fft // 2:
        raise ValueError(f"{where}: x is too short to reflect n_fft // 2 = {n_fft // 2} samples at each end.")
    if center:
        x = pad_reflect(x, n_fft // 2, axis=-1)
    if x.shape[-1] < n_fft:
        raise ValueError(f"{where}: n_fft={n_fft} is longer than x.")
    frames = _frame(x, size=n_fft, hop=hop, length=x.shape[-1])
    frames = frames if window is None else frames * window
    transform = jnp.fft.fft if jnp.iscomplexobj(frames) else jnp.fft.rfft
    return transform(frames, norm="ortho" if normalized else None)


def istft(
    y: ArrayLike,
    n_fft: int,
    *,
    hop_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    normalized: bool = False,
    return_complex: bool = False,
    original_length: int | None = None,
) -> Array:
    """The signal whose ``stft`` with these settings is nearest to ``y``, by overlap-add.

    ``return_complex`` needs all ``n_fft`` frequencies. The result is cut, or padded with zeros, to ``original_length``.
    If the windows leave a sample uncovered this raises; with a traced ``window``, that sample is NaN.
    """
    where = _checks.describe("istft", y=y, window=window)
    y, given_window = _checks.widened(_checks.inexact(y)), np.ones(1) if window is None else _checks.known(window)
    n_fft, hop, weights = _framing(where, n_fft, hop_length, window)
    allowed = {n_fft} if return_complex else {n_fft // 2 + 1, n_fft}
    if y.ndim < 2 or y.shape[-2] < 1 or y.shape[-1] not in allowed:
        counts = " or ".join(map(str, sorted(allowed)))
        raise ValueError(f"{where}: y must be (*batch, frames, frequencies), with {counts} for n_fft={n_fft}.")
    norm = "ortho" if normalized else None
    frames = jnp.fft.ifft(y, norm=norm) if y.shape[-1] == n_fft else jnp.fft.irfft(y, n_fft, norm=norm)
    weights = jnp.ones(n_fft, frames.real.dtype) if weights is None else weights
    frames = frames * weights.conj() if return_complex else (frames * weights.conj()).real

    count, margin = y.shape[-2], n_fft // 2 if center else 0
    covered = n_fft + hop * (count - 1)
    length = covered - 2 * margin
    if original_length is not None:
        length = _checks.integer(where, "original_length", original_length, 0)
    kept = slice(margin, min(margin + length, covered))
    if given_window is not None:
        _require_cover(where, np.ones(n_fft) if window is None else given_window, n_fft, hop, count, kept)

    energy = jnp.broadcast_to((weights * weights.conj()).real, (count, n_fft))
    total, cover = (_overlap_add(part, size=n_fft, hop=hop, length=covered)[..., kept] for part in (frames, energy))
    return pad_zeros(total / cover, (0, length - total.shape[-1]), axis=-1)


def spectrogram(
    waveform: ArrayLike,
    n_fft: int,
    *,
    hop_length: int | None = None,
    window: ArrayLike | None = None,
    pad: int = 0,
    center: bool = True,
    power: float | None = 2.0,
    normalized: bool = False,
    window_normalized: bool = False,
) -> Array:
    """``abs(stft(waveform)) ** power``; the complex spectrum itself if ``power`` is 0 or ``None``.

    ``pad`` zeros are first added at each end. ``window_normalized`` divides the spectrum by the window's norm.
    Where the spectrum is 0, the gradient is 0 for a ``power`` of 1 or more.
    """
    where = _checks.describe("spectrogram", waveform=waveform, window=window)
    waveform = _checks.inexact(waveform)
    _checks.require(where, power is None or power >= 0, f"power must not be negative, but got {power}")
    padded = pad_zeros(waveform, _checks.integer(where, "pad", pad, 0), axis=-1)
    spectrum = stft(padded, n_fft, hop_length=hop_length, window=window, center=center, normalized=normalized)
    if window_normalized:
        spectrum = spectrum / (n_fft**0.5 if window is None else jnp.linalg.norm(_checks.widened(jnp.asarray(window))))
    if not power:
        return spectrum
    if power % 2 == 0:  # a polynomial, so that higher derivatives are right at 0 too
        result = (jnp.square(spectrum.real) + jnp.square(spectrum.imag)) ** int(power // 2)
    else:
        result = jnp.abs(spectrum) if power == 1 else jnp.abs(spectrum) ** power
    return result.astype(jnp.result_type(waveform.real, 0 if window is None else jnp.asarray(window).real))


def melscale_filterbanks(
    n_freqs: int,
    n_mels: int,
    sample_rate: int,
    *,
    fmin: float = 0.0,
    fmax: float | None = None,
    dtype: DTypeLike = float,
) -> Array:
    """Triangular filters of height 1, evenly spaced on HTK's mel scale, as the columns of ``(n_freqs, n_mels)``.

    The rows are frequencies from 0 to ``sample_rate // 2``, which is also the default ``fmax``. So
    ``spectrogram(...) @ melscale_filterbanks(n_fft // 2 + 1, ...)`` is a mel spectrogram.
    """
    where = "melscale_filterbanks"
    n_freqs, n_mels = _checks.integer(where, "n_freqs", n_freqs), _checks.integer(where, "n_mels", n_mels)
    nyquist = _checks.integer(where, "sample_rate", sample_rate, 2) // 2
    fmax = nyquist if fmax is None else fmax
    _checks.require(where, 0 <= fmin < fmax, f"fmin and fmax must have 0 <= fmin < fmax, but got {fmin} and {fmax}")
    # A mel is a multiple of log(700 + hertz), so the corners are a geometric series once shifted.
    corners = np.geomspace(700 + fmin, 700 + fmax, n_mels + 2) - 700
    frequencies = np.linspace(0, nyquist, n_freqs)
    filters = np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(n_mels)], 1)
    if not filters.any(0).all():
        warnings.warn(
            f"{where}: some filters are all zero. Lower n_mels={n_mels} or raise n_freqs={n_freqs}.", stacklevel=2
        )
    return jnp.asarray(filters, dtype)


def _framing(where: str, n_fft: int, hop_length: int | None, window: Any) -> tuple[int, int, Array | None]:
    """The frames' size and hop, and the window at that size."""
    n_fft = _checks.integer(where, "n_fft", n_fft)
    hop = max(n_fft // 4, 1) if hop_length is None else _checks.integer(where, "hop_length", hop_length)
    if window is None:
        return n_fft, hop, None
    if np.ndim(window) != 1 or not 0 < len(window) <= n_fft:
        raise ValueError(f"{where}: window must be a vector of 1 to n_fft={n_fft} weights.")
    return n_fft, hop, jnp.pad(_checks.widened(_checks.inexact(window)), _margins(n_fft - len(window)))


def _margins(spare: int) -> tuple[int, int]:
    return spare // 2, spare - spare // 2


def _require_cover(where: str, window: np.ndarray, size: int, hop: int, count: int, kept: slice) -> None:
    energy = np.pad(np.abs(window).astype(float) ** 2, _margins(size - len(window)))
    positions = hop * np.arange(count)[:, None] + np.arange(size)
    cover = np.bincount(positions.ravel(), np.tile(energy, count))[kept]
    problem = f"with hop_length={hop}, the windows give some samples no weight, so these cannot be recovered"
    _checks.require(where, cover > 1e-11 * energy.max(), problem)


def _resized(x: Array, length: int, low: int = 0, axis: int = -1) -> Array:
    """``x`` after ``low`` zeros, and then cut or padded with zeros to ``length``."""
    config = [(0, 0, 0)] * x.ndim
    config[axis] = (low, length - low - x.shape[axis], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def _positions(count: int, size: int, hop: int) -> Array:
    return hop * jnp.arange(count)[:, None] + jnp.arange(size)


def frame(x: Array, *, size: int, hop: int, length: int) -> Array:
    """``(..., length)`` as ``(..., frames, size)``. A frame is a few consecutive blocks of ``hop`` samples."""
    count, blocks = 1 + (length - size) // hop, -(-size // hop)
    if blocks > tuning.FRAME_MOST_SLICES:
        return x.at[..., _positions(count, size, hop)].get(mode="promise_in_bounds")
    rows = _resized(x, (count + blocks - 1) * hop).reshape(*x.shape[:-1], count + blocks - 1, hop)
    return jnp.concatenate([rows[..., i : i + count, : size - i * hop] for i in range(blocks)], -1)


def overlap_add(frames: Array, *, size: int, hop: int, length: int) -> Array:
    """The transpose of ``frame``."""
    (*batch, count, _), blocks = frames.shape, -(-size // hop)
    if blocks > tuning.FRAME_MOST_SLICES:
        return jnp.zeros_like(frames, shape=(*batch, length)).at[..., _positions(count, size, hop)].add(frames)
    parts = [_resized(frames[..., i * hop : (i + 1) * hop], hop) for i in range(blocks)]
    rows = sum(_resized(part, count + blocks - 1, low=i, axis=-2) for i, part in enumerate(parts))
    return _resized(jnp.reshape(rows, (*batch, (count + blocks - 1) * hop)), length)


_frame, _overlap_add = transposes(frame, overlap_add)
