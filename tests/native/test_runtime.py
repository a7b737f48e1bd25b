"""The contract with XLA and the process: layouts, threads, caches, and what happens when native code cannot run."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from fuzz.guarded import kernel_of
from mooncake_jax.backends.native.runtime import compiler, ffi

PRELUDE = """
import sys, warnings, pickle, jax, jax.numpy as jnp, numpy as np, mooncake_jax as mj
f = lambda x: jax.lax.scan(lambda y, _: (jnp.sin(y) * x, None), x, length=500)[0].sum()
x = np.float32([0.9, 1.1])
def is_native(): return "@mooncake_" in jax.jit(mj.grad(f)).lower(x).as_text()
def check(): np.testing.assert_allclose(jax.jit(mj.grad(f))(x), jax.grad(f)(x), rtol=1e-4, atol=1e-6)
"""


def in_process(script, **environment):
    environment = {**os.environ, "PYTHONPATH": str(Path(mj.__file__).parents[1]), **environment}
    finished = subprocess.run([sys.executable, "-c", PRELUDE + script], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler to read the header")
def test_the_offsets_are_those_of_the_installed_header():
    checks = [
        f'static_assert(offsetof(XLA_FFI_{struct}, {field}) == {offset}, "{struct}.{field}");'
        for struct, fields in ffi.OFFSETS.items()
        for field, offset in fields.items()
    ]
    checks += ['static_assert(XLA_FFI_Extension_Metadata == 1 && XLA_FFI_Error_Code_INTERNAL == 13, "constants");']
    source = "\n".join(["#include <stddef.h>", f'#include "{ffi.header()}"', *checks])
    finished = subprocess.run(["cc", "-fsyntax-only", "-x", "c++", "-"], input=source, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def network(w, x):
    return jax.nn.logsumexp(jnp.tanh(jnp.tanh(x @ w) @ w) @ w.T, -1).sum()


def test_calls_from_many_threads_give_the_same_bits():
    w, xs = (np.random.default_rng(0).standard_normal(shape, np.float32) / 8 for shape in [(128, 128), (4, 4096, 128)])
    cache = mj.prepare_gradient_cache(network, w, xs[0])
    assert mj.explain(network, w, xs[0]).regions and cache.memory_analysis().temp_size_in_bytes > 2**22
    expected = [np.asarray(cache(w, x)[1]) for x in xs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: np.asarray(cache(w, xs[number % 4])[1]), range(48)))
    np.testing.assert_array_equal(found, expected * 12)
    np.testing.assert_allclose(expected[0], jax.grad(network)(w, xs[0]), rtol=1e-3, atol=1e-4)


def test_building_a_gradient_again_compiles_nothing_more():
    build = lambda: mj.prepare_gradient_cache(
        lambda w, x: network(w, x), np.eye(96, dtype="f4"), np.ones((256, 96), "f4")
    )
    before = len(compiler._engines)
    build()
    count = len(compiler._engines)
    jax.clear_caches()
    build()
    assert before < count == len(compiler._engines)


@pytest.mark.slow
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    in_process("check(); assert is_native()", PYTHONHASHSEED="1", **settings)
    entries = set(tmp_path.glob("*-cache"))
    in_process("check()", PYTHONHASHSEED="2", **settings)
    assert entries and set(tmp_path.glob("*-cache")) == entries


@pytest.mark.slow
def test_an_executable_without_its_kernel_fails_by_name(tmp_path):
    stored = f"from jax.experimental import serialize_executable as s; file = {str(tmp_path / 'executable')!r}\n"
    in_process(stored + "open(file, 'wb').write(pickle.dumps(s.serialize(jax.jit(mj.grad(f)).lower(x).compile())))")
    script = """
load = lambda: s.deserialize_and_load(*pickle.load(open(file, 'rb')), execution_devices=jax.devices()[:1])
try: jax.block_until_ready(load()(x))
except Exception as error: print(error)
"""
    assert "mooncake_" in in_process(stored + script)


@pytest.mark.slow
def test_it_works_without_llvmlite():
    blocked = "sys.modules['llvmlite'] = None; warnings.simplefilter('error', RuntimeWarning)"
    in_process(f"{blocked}; check(); assert not is_native()")


@pytest.mark.slow
def test_llvmlite_is_imported_only_for_a_kernel():
    in_process("jax.jit(mj.grad(jnp.sum))(x); assert 'llvmlite' not in sys.modules")


@pytest.mark.slow
def test_a_failed_self_test_warns_once_and_leaves_all_to_xla():
    script = """
from mooncake_jax.backends.native.runtime import ffi
handler = ffi.handler()
ffi.handler = lambda: handler.replace("i64 24, ptr null, i32 0,", "i64 24, ptr null, i32 99,")  # an unknown version
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check(); assert not is_native()
print(sum("cannot run its native code" in str(each.message) for each in caught))
"""
    assert in_process(script) == "1\n"


def everything(w, x, i):
    hidden = jax.lax.scan(lambda h, row: (jnp.sin(h @ w + row), h), x[:4], x)[1]
    return jax.grad(network)(w, x), hidden.at[i].add(1).max(0), jnp.exp(x[:, ::3].astype("bfloat16"))


@pytest.mark.parametrize(
    ("triple", "processor", "bits"), [("aarch64-linux-gnu", "generic", 256), ("x86_64-linux-gnu", "x86-64-v4", 512)]
)
def test_its_code_compiles_for_other_processors(triple, processor, bits):
    kernel, _ = kernel_of(everything, np.ones((70, 70), "f4"), np.ones((300, 70), "f4"), np.arange(5), vector_bits=bits)
    compiled = compiler.object_file(kernel.text + ffi.handler(), triple, processor)
    assert compiled[:4] == b"\x7fELF" and compiled[18] == (183 if "aarch64" in triple else 62)


def test_a_kernel_prints_as_its_loops():
    kernel, _ = kernel_of(lambda x: (x * x).sum(), np.ones(64, "f4"))
    assert "in range(0, 4):" in str(kernel) and "float32x16 = fma(" in str(kernel)
