import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, import_torch, normal, passes_every_check, saved_bytes


@jax.jit
def losses_and_gradient(logits, *rest):
    losses, pullback = mj.vjp(lambda logits: nn.ctc_loss(logits, *rest), logits)
    return losses, pullback(jnp.ones_like(losses))[0]


@pytest.mark.parametrize(("seed", "blank"), [(0, -1), (1, 0), (2, 1)])
def test_against_torch(seed, blank):
    torch, rng = import_torch(), np.random.default_rng(seed)
    classes, length = rng.integers(3, 6), rng.integers(3, 6)
    labels = rng.choice(np.delete(np.arange(classes), blank), (5, length))
    label_lengths = np.r_[0, length, rng.integers(1, length, 3)]
    logit_lengths = rng.integers(2 * label_lengths + 1, 2 * length + 3)
    rest = labels, logit_lengths, label_lengths

    def theirs(logits):
        given = logits.log_softmax(-1).transpose(0, 1), *map(torch.tensor, rest)
        return torch.nn.functional.ctc_loss(*given, blank=int(blank % classes), reduction="none")

    logits = 3 * normal(rng, 5, 2 * length + 2, classes)
    agrees_with_torch(lambda logits: nn.ctc_loss(logits, *rest, blank=blank), theirs, logits)


@pytest.mark.parametrize("labels", [[], [1, 1], [0, 1, 0]])
def test_one_example_against_the_sum_over_every_path(x64, labels):
    logits = normal(np.random.default_rng(0), 4, 3)
    paths = itertools.product(range(3), repeat=4)
    aligned = [path for path in paths if [c for c, _ in itertools.groupby(path) if c != 2] == labels]
    want = -np.log(softmax(logits, -1)[np.arange(4), aligned].prod(1).sum())
    np.testing.assert_allclose(jax.jit(nn.ctc_loss)(logits, np.array(labels, int)), want, 1e-12)


def test_rule():
    rest = np.array([[0, 0], [1, 0]]), np.array([4, 3]), np.array([2, 1])
    passes_every_check(lambda logits: nn.ctc_loss(logits, *rest), normal(np.random.default_rng(1), 2, 4, 3))


def test_padding_impossible_alignments_and_bad_traced_arguments():
    logits = np.tile(normal(np.random.default_rng(2), 3, 3).astype(np.float32), (8, 1, 1))
    logits[1, 2], logits[3, :, 0] = np.nan, -np.inf
    cases = [  # labels, frames, length
        ([0, 1], 2, 1),
        ([0, -7], 2, 1),  # the same, but for what lies past the lengths
        ([0, 0], 2, 2),  # no room for the blank between
        ([0, 1], 3, 2),  # a class that never occurs
        ([1, 1], 0, 0),  # nothing, from nothing
        ([0, 2], 3, 2),  # the blank as a label
        ([0, 1], 4, 2),
        ([0, 1], 3, 3),
    ]
    losses, gradient = jax.device_get(losses_and_gradient(logits, *map(np.array, zip(*cases))))
    assert losses[0] == losses[1] < np.inf
    np.testing.assert_allclose(gradient[0], gradient[1], equal_nan=False)
    np.testing.assert_array_equal(losses[2:], [np.inf, np.inf, 0, np.nan, np.nan, np.nan])
    assert gradient[0, :2].all() and not gradient[0, 2].any() and not gradient[2:5].any()
    assert np.isnan(gradient[5:]).all()


def test_a_long_sequence_in_float32(x64):
    rng = np.random.default_rng(3)
    logits, labels = normal(rng, 500, 20), rng.integers(0, 19, 60)
    (want, want_gradient), (got, gradient) = (losses_and_gradient(logits.astype(t), labels) for t in ("f8", "f4"))
    np.testing.assert_allclose(got, want, 1e-5)
    assert np.linalg.norm(gradient - want_gradient) < 1e-3 * np.linalg.norm(want_gradient)


def test_the_pullback_keeps_about_the_size_of_the_logits():
    logits, labels = np.ones((2, 50, 30), np.float32), np.zeros((2, 20), int)
    assert saved_bytes(lambda logits: nn.ctc_loss(logits, labels), logits) < 1.05 * logits.nbytes


@pytest.mark.parametrize(
    ("rest", "options", "error", "message"),
    [
        ([[[0, 1]]], {}, ValueError, r"logits: \(2, 5, 3\), labels: \(1, 2\).*labels must be \(\*batch, length\)"),
        ([[[0], [2]]], {}, ValueError, "not be the blank, 2"),
        ([[[0], [3]]], {"blank": 1}, ValueError, r"labels must lie in \[0, 3\)"),
        ([[[0], [1]]], {"blank": 3}, ValueError, "blank=3 is not one of the 3 classes"),
        ([[[0], [1]], [5, 6]], {}, ValueError, r"logit_lengths must lie in \[0, 5\]"),
        ([[[0], [1]], None, [1, 1, 1]], {}, ValueError, r"label_lengths has shape \(3,\)"),
        ([[[0.0], [1.0]]], {}, TypeError, "labels must hold integers"),
    ],
)
def test_bad_arguments_raise_even_under_jit(rest, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda logits: nn.ctc_loss(logits, *rest, **options), np.ones((2, 5, 3), np.float32))
