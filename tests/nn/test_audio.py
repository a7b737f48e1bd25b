import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, import_torch, normal, passes_every_check, saved_bytes

# n_fft, the window's length, and keywords. A hop of 1 is read by index rather than by slices.
FRAMINGS = [
    (8, 8, {}),
    (9, 6, {"hop_length": 4, "normalized": True}),
    (6, 6, {"hop_length": 5, "center": False}),
    (20, 17, {"hop_length": 1}),
]


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("length", [1, 2, 7, 8])
def test_windows_against_scipy(x64, length, periodic):
    for name, window in [("hann", nn.hann_window), ("hamming", nn.hamming_window)]:
        want = signal.get_window(name, length, fftbins=periodic)
        np.testing.assert_allclose(window(length, periodic=periodic), want, atol=1e-15)


def test_windows_are_periodic_and_of_the_default_dtype():
    assert nn.hann_window(4).dtype == np.float32
    np.testing.assert_allclose(nn.hann_window(4), [0, 0.5, 1, 0.5])
    assert nn.hamming_window(4, jnp.bfloat16).dtype == jnp.bfloat16


@pytest.mark.parametrize(("n_fft", "width", "options"), [*FRAMINGS, (4, 3, {"hop_length": 7})])
def test_stft_against_torch(n_fft, width, options):
    torch, rng = import_torch(), np.random.default_rng(n_fft)
    agrees_with_torch(
        lambda x, window: nn.stft(x, n_fft, window=window, **options),
        lambda x, window: torch.stft(x, n_fft, win_length=width, window=window, return_complex=True, **options).mT,
        normal(rng, 2, rng.integers(21, 30), dtype=complex if n_fft == 6 else float),
        normal(rng, width),
    )


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.parametrize(("n_fft", "width", "options"), FRAMINGS)
def test_istft_against_torch(n_fft, width, options):
    torch, rng = import_torch(), np.random.default_rng(n_fft)
    options, length = {**options, "return_complex": n_fft == 6}, {9: 13, 6: 40}.get(n_fft)
    agrees_with_torch(
        lambda y, window: nn.istft(y, n_fft, window=window, original_length=length, **options),
        lambda y, window: torch.istft(y.mT, n_fft, win_length=width, window=window, length=length, **options),
        normal(rng, 2, 5, n_fft if n_fft == 6 else n_fft // 2 + 1, dtype=complex),
        rng.uniform(0.5, 1, width),
    )


@pytest.mark.parametrize("windowed", [True, False])
def test_istft_undoes_stft(windowed):
    x = normal(np.random.default_rng(0), 2, 3, 45).astype(np.float32)
    options = {"n_fft": 16, "window": nn.hann_window(16) if windowed else None}
    again = jax.jit(lambda x: nn.istft(nn.stft(x, **options), original_length=45, **options))(x)
    np.testing.assert_allclose(again, x, atol=1e-5)


@pytest.mark.parametrize("power", [2.0, 1, 1.5, 0])
def test_spectrogram_against_torch(power):
    torch, rng = import_torch(), np.random.default_rng(1)

    def theirs(x, window):
        spectrum = torch.stft(torch.nn.functional.pad(x, (2, 2)), 8, window=window, return_complex=True).mT
        return (spectrum / window.norm()).abs() ** power if power else spectrum / window.norm()

    def ours(x, window):
        return nn.spectrogram(x, 8, window=window, pad=2, power=power, window_normalized=True)

    agrees_with_torch(ours, theirs, normal(rng, 15), normal(rng, 8))


def test_silence_has_a_gradient_of_zero():
    gradient = mj.grad(lambda x: sum(nn.spectrogram(x, 4, power=power).sum() for power in (1, 1.5, 2)))
    assert jax.jit(gradient)(jnp.zeros(8)).tolist() == [0] * 8


def test_rules():
    rng = np.random.default_rng(2)
    x, window = normal(rng, 2, 9), rng.uniform(0.5, 1, 5)
    passes_every_check(lambda x, window: nn.spectrogram(x, 6, hop_length=2, window=window), x, window)
    y = normal(rng, 3, 4, dtype=complex)
    mj.testing.check_rule(lambda y, window: nn.istft(y, 6, hop_length=2, window=window), y, window, quick=True)


def test_the_pullback_of_stft_keeps_only_the_window():
    assert saved_bytes(lambda x: nn.stft(x, 64, window=nn.hann_window(64)), np.ones((2, 500), np.float32)) <= 64 * 4


def test_mel_filters_are_triangles_on_the_htk_scale(x64):
    mels = np.linspace(*2595 * np.log10(1 + np.array([100, 7000]) / 700), 8)
    corners = 700 * (10 ** (mels / 2595) - 1)
    hertz, low, peak, high = np.linspace(0, 8000, 65)[:, None], corners[:-2], corners[1:-1], corners[2:]
    want = np.maximum(0, np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)))
    np.testing.assert_allclose(nn.melscale_filterbanks(65, 6, 16000, fmin=100, fmax=7000), want, atol=1e-12)
    with pytest.warns(UserWarning, match="some filters are all zero"):
        nn.melscale_filterbanks(5, 40, 16000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.stft(x, 16), r"stft\(x: \(3, 5\)\): x is too short to reflect"),
        (lambda x: nn.stft(x, 8, center=False), "n_fft=8 is longer than x"),
        (lambda x: nn.stft(x, 4, hop_length=0), "hop_length must be at least 1"),
        (lambda x: nn.stft(x, 4, window=np.ones(5)), "window must be a vector of 1 to n_fft=4"),
        (lambda x: nn.istft(x, 16), "with 9 or 16 for n_fft=16"),
        (lambda x: nn.istft(x, 8, return_complex=True), "with 8 for n_fft=8"),
        (lambda x: nn.istft(x, 8, hop_length=9), "give some samples no weight"),
        (lambda x: nn.istft(x, 8, window=np.hanning(8), center=False), "give some samples no weight"),
        (lambda x: nn.spectrogram(x, 4, power=-1), "power must not be negative"),
        (lambda x: nn.hann_window(0), "window_length must be at least 1"),
        (lambda x: nn.melscale_filterbanks(9, 2, 100, fmin=60), "0 <= fmin < fmax"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, np.ones((3, 5), np.float32))
