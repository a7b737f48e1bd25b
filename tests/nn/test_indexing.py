import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax import nn

from .oracle import agrees_with_torch, import_torch, normal, passes_every_check, saved_bytes

OPS = ["add", "subtract", "multiply", "divide", "max", "min", "mean"]
IDX = np.array([2, 0, 2, 2, 0])


def scatter_and_slopes(op, src, idx, size, **options):
    def both(src):
        y, pullback = mj.vjp(lambda src: nn.scatter(op, src, idx, size, **options), src)
        return y, pullback(jnp.ones_like(y))[0]

    return [np.asarray(result).tolist() for result in jax.jit(both)(np.float32(src))]


@pytest.mark.parametrize(("axis", "count"), [(0, 1), (1, 1), (1, 2), (-1, 1)])
def test_gather_against_torch(axis, count):
    rng = np.random.default_rng(count)
    src = normal(rng, *rng.integers(2, 5, 4))
    idx = tuple(rng.integers(0, size, (3, 4)) for size in src.shape[axis:][:count])
    place = (*[slice(None)] * (axis % 4), *idx)
    agrees_with_torch(lambda src: nn.gather(src, idx, axis=axis), lambda src: src[place], src)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("op", OPS)
def test_scatter_against_torch_with_ties_and_zeros(op):
    torch, rng = import_torch(), np.random.default_rng(OPS.index(op))
    axis, idx = int(rng.integers(3)), rng.integers(0, 4, 9)
    values = [-2.0, -1.0, 1.0, 3.0] + ([] if op == "divide" else [0.0])
    src, init = (np.moveaxis(rng.choice(values, (rows, 2, 3)), 0, axis) for rows in (9, 5))

    def theirs(src, init):
        index = torch.tensor(idx)
        if op in ("add", "subtract"):
            return init.index_add(axis, index, src, alpha=1 if op == "add" else -1)
        if op == "mean":
            return init + torch.zeros_like(init).index_reduce(axis, index, src, "mean", include_self=False)
        reduction = {"max": "amax", "min": "amin"}.get(op, "prod")
        return init.index_reduce(axis, index, 1 / src if op == "divide" else src, reduction)

    agrees_with_torch(lambda src, init: nn.scatter(op, src, idx, 5, init=init, axis=axis), theirs, src, init)


@pytest.mark.parametrize("ops", [["add", "subtract", "mean"], ["max", "min"], ["multiply"]], ids=str)
def test_rules(ops):
    rng = np.random.default_rng(0)
    src = normal(rng, 5, 2)
    if ops == ["multiply"]:
        src[[0, 2, 1], [0, 0, 1]] = 0  # two zeros in one product, and one in another

    def f(src, init):
        return jnp.stack([nn.gather(nn.scatter(op, src, IDX, 4, init=init), np.array([0, 3, 2, 2])) for op in ops])

    passes_every_check(f, src, normal(rng, 2))


def test_jax_finds_the_hessian_of_a_product_at_zeros():
    hessian = jax.jit(jax.hessian(lambda x: jnp.square(1 + nn.scatter("multiply", x, np.zeros(3, int), 1)[0])))
    assert hessian(np.float32([0, 0, 3])).tolist() == [[0, 6, 0], [6, 0, 0], [0, 0, 0]]


def test_untouched_slots_hold_the_identity():
    found = jax.jit(lambda src: [nn.scatter(op, src, np.array([0, 0]), 2) for op in OPS])(np.float32([2, 4]))
    want = [[6, 0], [-6, 0], [8, 1], [1 / 8, 1], [4, -np.inf], [2, np.inf], [3, 0]]
    np.testing.assert_array_equal(found, want)


def test_ties_share_equally_and_nan_wins():
    assert scatter_and_slopes("max", [5, 1, 5, 3, 1], IDX, 3) == [[1, -np.inf, 5], [0.5, 0.5, 0.5, 0, 0.5]]
    assert scatter_and_slopes("min", [5, 1, 5, 5, 2], IDX, 3, init=5) == [[1, 5, 5], [0.25, 1, 0.25, 0.25, 0]]
    assert scatter_and_slopes("max", [-np.inf] * 2, np.array([0, 0]), 1) == [[-np.inf], [0.5, 0.5]]
    np.testing.assert_equal(scatter_and_slopes("max", [1, np.nan, 2], np.array([0, 0, 0]), 1), [[np.nan], [0, 1, 0]])


def test_several_index_arrays_integers_and_symbols():
    src, rows, columns = np.arange(12, dtype=np.int32).reshape(2, 3, 2), np.array([[0], [1]]), np.uint8([2, 0, 2])
    want = np.zeros((2, 3, 2), np.int32)
    np.add.at(want, (rows, columns), src)
    for dstsize in [(2, 3), (2, 3, 2)]:
        got = nn.scatter("+", src, (rows, columns), dstsize)
        assert got.dtype == np.int32
        np.testing.assert_array_equal(got, want)


def test_nothing_to_scatter_or_gather():
    assert scatter_and_slopes("max", [], np.zeros(0, int), 2) == [[-np.inf] * 2, []]
    assert nn.gather(np.ones((3, 2)), np.zeros(0, int)).shape == (0, 2)


def test_traced_indices_out_of_range():
    def f(src, idx):
        pair = (idx, jnp.array([0, 2, 0]))  # (0, 2) would be (1, 0) once flattened
        sums = mj.value_and_grad(lambda src: sum(nn.scatter(op, src, idx, 1)[0] for op in OPS))(src)
        return nn.gather(src, idx), nn.scatter("add", src, pair, (2, 2)), sums[1]

    read, written, gradient = jax.jit(f)(np.float32([2, 3, 4]), np.array([-1, 0, 3]))
    np.testing.assert_array_equal(read, [np.nan, 2, np.nan])
    assert not np.any(written)
    np.testing.assert_allclose(gradient, [0, 4 - 1 / 9, 0], 1e-6)


def test_bfloat16_accumulates_in_float32():
    idx, ones = np.zeros(1024, int), jnp.ones(1024, jnp.bfloat16)
    f = jax.jit(lambda x: (nn.scatter("add", x, idx, 1), mj.grad(lambda x: nn.gather(x, idx).sum())(x[:1])))
    assert [result.tolist() for result in f(ones)] == [[1024], [1024]]


def test_what_the_pullbacks_keep():
    src, idx = jax.ShapeDtypeStruct((100, 64), "float32"), np.arange(100) % 5
    assert saved_bytes(lambda src: nn.gather(src, idx), src) <= 400
    assert saved_bytes(lambda src: nn.scatter("mean", src, idx, 5), src) <= 400 + 5 * 4
    assert saved_bytes(lambda src: nn.scatter("max", src, idx, 5), src) <= 2 * 400 + 6400 + 5 * 64 * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.gather(x, [0, 5]), IndexError, r"gather\(src: \(5, 2\), idx: \(2,\)\): idx must lie in \[0, 5\)"),
        (lambda x: nn.gather(x, -1), IndexError, "idx must lie in"),
        (lambda x: nn.gather(x, np.ones(2)), TypeError, "idx must hold integers"),
        (lambda x: nn.gather(x, (0, 0), axis=1), ValueError, "idx holds 2 arrays"),
        (lambda x: nn.scatter("sum", x, IDX, 3), ValueError, "op must be one of 'add'"),
        (lambda x: nn.scatter("add", x, IDX, 2), IndexError, r"idx must lie in \[0, 2\)"),
        (lambda x: nn.scatter("add", x, IDX[:4], 3), ValueError, r"src must have the shape of idx, \(4,\)"),
        (lambda x: nn.scatter("add", x, IDX, (3, 3)), ValueError, r"dstsize=\(3, 3\) must match src"),
        (lambda x: nn.scatter("add", x, IDX, None), TypeError, "dstsize must be an integer"),
        (lambda x: nn.scatter("add", x, IDX, 3, init=np.ones(3)), ValueError, "init has shape"),
        (lambda x: nn.scatter("max", 1j * x, IDX, 3), TypeError, "src must be real"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((5, 2), np.float32))
