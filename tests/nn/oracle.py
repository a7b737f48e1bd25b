"""The checks that every operation of ``mj.nn`` goes through."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj

from ..helpers import assert_same


def import_torch():
    return pytest.importorskip("torch")


def normal(rng, *shape, dtype=float):
    real, imaginary = rng.standard_normal((2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def channels_first(function):
    """A PyTorch function of an image and more, made to take and give channels last."""
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def _with_pullback(vjp, f, cotangent, args):
    y, pullback = vjp(f, *args)
    return y, pullback(cotangent.astype(y.dtype))


def agrees_with_torch(ours, theirs, *args, tolerance=1e-10):
    """The value and the pullback of a random cotangent are PyTorch's, in float64. Every argument is differentiated."""
    torch = import_torch()
    tensors = [torch.tensor(np.asarray(arg), requires_grad=True) for arg in args]
    y = theirs(*tensors)
    cotangent = normal(np.random.default_rng(0), *y.shape, dtype=complex if y.is_complex() else float)
    # PyTorch's complex cotangents are the conjugates of JAX's.
    pulled = torch.autograd.grad(y, tensors, torch.tensor(np.conj(cotangent)))
    want = y.detach().resolve_conj().numpy(), tuple(np.conj(g.resolve_conj().numpy()) for g in pulled)
    with jax.enable_x64():
        got = jax.jit(lambda cotangent, args: _with_pullback(mj.vjp, ours, cotangent, args))(cotangent, args)
    assert_same(got, want, tolerance, tolerance)


def works_everywhere(f, *args):
    """``f``, from real arrays to an array, gives its float64 results under JAX's own derivatives and in less precision.

    Errors are relative to the norm. The arguments are first rounded to bfloat16, so that every dtype gets the same.
    """
    rng = np.random.default_rng(0)

    def rounded(array):
        return array if np.iscomplexobj(array) else np.asarray(array).astype(jnp.bfloat16).astype(np.float64)

    def results(cotangent, args):
        found = {"jax": _with_pullback(jax.vjp, f, cotangent, args)}
        for dtype in ("float64", "float32", "bfloat16"):
            found[dtype] = _with_pullback(mj.vjp, f, cotangent, [arg.astype(dtype) for arg in args])
        return found, [jvp(f, args, args)[1] for jvp in (jax.jvp, mj.jvp)]

    with jax.enable_x64():
        args = tuple(map(rounded, args))
        y = jax.eval_shape(f, *args)
        cotangent = rounded(normal(rng, *y.shape, dtype=complex if y.dtype.kind == "c" else float))
        found, tangents = jax.device_get(jax.jit(results)(cotangent, args))
    assert_same(found["jax"], found["float64"], 1e-10, 1e-10)
    assert_same(*tangents, 1e-10, 1e-10)
    for dtype, tolerance in [("float32", 2e-6), ("bfloat16", 8e-3)]:
        for got, want in zip(jax.tree.leaves(found[dtype]), jax.tree.leaves(found["float64"]), strict=True):
            assert got.dtype == ("complex64" if want.dtype.kind == "c" else jnp.dtype(dtype))
            assert np.linalg.norm(got.astype(want.dtype) - want) <= tolerance * np.linalg.norm(want), dtype


def passes_every_check(f, *args):
    mj.testing.check_rule(f, *args, quick=True)
    works_everywhere(f, *args)


def saved_bytes(f, *args):
    """The size of what the pullback of ``f`` keeps. Nothing is run."""
    pullback = jax.eval_shape(lambda *args: mj.vjp(f, *args)[1], *args)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))
