"""Products of bfloat16 in pairs. ``test_aarch64.py`` runs Arm's instruction for them."""

import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from fuzz.guarded import WIDTHS, kernel_of, run_guarded
from mooncake_jax.backends.native.runtime import compiler, ffi

SHAPES = {
    "mk,kn->mn": [(37, 700), (700, 45)],
    "km,kn->mn": [(66, 130), (66, 7)],
    "mk,nk->mn": [(5, 16), (100, 16)],
    "bmk,bkn->bmn": [(3, 20, 130), (3, 130, 33)],
    "jkm,jkn->mn": [(9, 256, 12), (9, 256, 20)],
    "k,kn->n": [(64,), (64, 40)],
}


def narrow(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(jnp.bfloat16)


def product(formula):
    return lambda a, b: jnp.einsum(formula, a, b, preferred_element_type="float32")


def assert_product(found, formula, a, b):
    exact = np.einsum(formula, a.astype(float), b.astype(float))
    assert np.linalg.norm(found - exact) <= 1e-6 * np.linalg.norm(exact)


def is_paired(f, *args):
    return "pairs(" in str(kernel_of(f, *args, vector_bits=512, bfloat16_dot="x86")[0])


@pytest.mark.parametrize("instruction", ["fma", None], ids=["emulated", "as this processor would"])
@pytest.mark.parametrize("vector_bits", WIDTHS)
@pytest.mark.parametrize("formula", SHAPES)
def test_the_sums_are_those_of_float32(formula, vector_bits, instruction):
    a, b = (narrow(*shape) for shape in SHAPES[formula])
    assert is_paired(product(formula), a, b)
    assert_product(
        run_guarded(product(formula), a, b, vector_bits=vector_bits, bfloat16_dot=instruction), formula, a, b
    )


def test_a_gradient_in_pairs_is_the_same_but_for_rounding():
    f = mj.grad(lambda w, x: jnp.tanh(x @ w / 8).astype("float32").sum(), (0, 1))
    args = narrow(64, 48), narrow(2, 50, 64)
    assert is_paired(f, *args)
    for a, b in zip(*(run_guarded(f, *args, bfloat16_dot=instruction) for instruction in ("fma", ""))):
        assert np.linalg.norm(a.astype(float) - b.astype(float)) <= 2**-9 * np.linalg.norm(b.astype(float))


def test_nothing_else_is_paired():
    a, b, f = narrow(40, 64), narrow(64, 40), product("mk,kn->mn")
    assert not is_paired(f, a.astype("float32"), b)
    assert not is_paired(lambda a, b: f(a.astype("float32") * 1.001, b), a, b)
    assert not is_paired(f, a[:, 1:], b[1:])


@pytest.mark.parametrize("columns", [7, 64])
def test_it_compiles_for_zen(columns):
    kernel, _ = kernel_of(
        product("mk,kn->mn"), narrow(40, 256), narrow(256, columns), vector_bits=512, bfloat16_dot="x86"
    )
    assert "dpbf16ps" in kernel.text
    assert compiler.object_file(kernel.text + ffi.handler(), "x86_64-linux-gnu", "znver4").startswith(b"\x7fELF")
