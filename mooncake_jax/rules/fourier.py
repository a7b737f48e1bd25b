"""Fourier transforms."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.cotangents import Cotangent
from ..ad.define import linear
from ..ad.site import Site
from .shapes import move


def _multiplicity(spectrum: Any, length: int) -> Any:
    """How many frequencies each of a real signal's stands for: itself and its mirror image, unless they coincide."""
    index = lax.broadcasted_iota(jnp.int32, (1,) * (spectrum.ndim - 1) + spectrum.shape[-1:], spectrum.ndim - 1)
    return jnp.where((index == 0) | (2 * index == length), 1, 2).astype(spectrum.real.dtype)


def _scaled(spectrum: Any, factor: Any) -> Any:
    """``conj(spectrum) * factor``, for a real factor."""
    return lax.complex(spectrum.real * factor, spectrum.imag * -factor)


def _fft(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    kind, lengths = site.params["fft_type"], site.params["fft_lengths"]
    size = math.prod(lengths)

    def transpose(t: Any) -> Any:
        if kind == lax.FftType.RFFT:
            return lax.fft(_scaled(t, size / _multiplicity(t, lengths[-1])), lax.FftType.IRFFT, lengths)
        if kind == lax.FftType.IRFFT:
            spectrum = lax.fft(t, lax.FftType.RFFT, lengths)
            return _scaled(spectrum, _multiplicity(spectrum, lengths[-1]) / size)
        return site.bind(t)  # the matrix of a complex transform is symmetric

    return [move(cotangent, transpose, lambda live: jnp.any(live, range(-len(lengths), 0), keepdims=True))]


linear("fft", _fft, masks=True)
