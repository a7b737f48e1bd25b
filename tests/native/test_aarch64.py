"""The same generator's code for NEON, run under an emulator. On Debian: apt install qemu-user gcc-aarch64-linux-gnu."""

import shutil
import subprocess

import jax
import numpy as np
import pytest
from jax import lax

from fuzz.arrays import random_arrays
from fuzz.guarded import kernel_of
from mooncake_jax.backends.native.runtime import compiler, ffi

from .test_bfloat16_pairs import SHAPES, assert_product, narrow, product
from .test_functions import ACCURACY

TOOLS = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("x64"),
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {' and '.join(TOOLS)}"),
]

# Its arguments are the number of inputs, and then the size of each buffer. It stands in for XLA, with two threads.
CALLER = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
void *handler(void **frame);
void *mooncake_callback(long key, void *data) { abort(); }
static void *count_threads(void **args) { *(long *)args[3] = 2; return 0; }
static void *schedule(void **args) { pthread_t thread; pthread_create(&thread, 0, args[3], args[4]); return 0; }
int main(int count, char **words) {
    int inputs = atoi(words[1]), all = count - 2;
    void *api[32] = {0}, *frame[32] = {0}, *buffers[all][4], *list[all];
    for (int i = 0; i < all; i++) {
        list[i] = buffers[i], buffers[i][3] = malloc(atol(words[i + 2]));
        if (i < inputs) fread(buffers[i][3], 1, atol(words[i + 2]), stdin);
    }
    api[17] = schedule, api[18] = count_threads, frame[2] = api, frame[9] = list, frame[14] = list + inputs;
    if (handler(frame)) return 1;
    for (int i = inputs; i < all - 1; i++) fwrite(buffers[i][3], 1, atol(words[i + 2]), stdout);
}
"""


def emulated(folder, function, *args, processor="generic"):
    kernel, _ = kernel_of(function, *args, vector_bits=256, bfloat16_dot="" if processor == "generic" else "arm")
    for name, text in [("kernel.o", kernel.text + ffi.handler()), ("shared.o", ffi.SHARED)]:
        (folder / name).write_bytes(compiler.object_file(text, "aarch64-linux-gnu", processor))
    (folder / "caller.c").write_text(CALLER)
    subprocess.run([TOOLS[0], "-w", "-static", "caller.c", "kernel.o", "shared.o", "-lm"], cwd=folder, check=True)
    given = [np.asarray(x).tobytes() for x in (*args, *kernel.constants)]
    sizes = [aval.size * aval.dtype.itemsize for aval in kernel.out_avals]
    words = map(str, [len(given), *map(len, given), *sizes, kernel.scratch_size])
    found = subprocess.run([TOOLS[1], folder / "a.out", *words], input=b"".join(given), capture_output=True, check=True)
    each = zip(kernel.out_avals, np.cumsum([0, *sizes]))
    return [np.ndarray(aval.shape, aval.dtype, found.stdout, start) for aval, start in each]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(seed, tmp_path, tuned):
    tuned(NATIVE_CHUNK_WORK=200)
    function, args = random_arrays(seed)
    for found, expected in zip(emulated(tmp_path, function, *args), jax.jit(function)(*args), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_elementary_functions(dtype, tmp_path):
    every = lambda x: [getattr(lax, name)(x) for name in ACCURACY]
    x = np.linspace(-0.93, 7.7, 41).astype(dtype)
    found, expected = emulated(tmp_path, every, x), jax.jit(every)(np.float64(x))
    np.testing.assert_allclose(found, expected, rtol=50 * np.finfo(dtype).eps, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("formula", SHAPES)
def test_products_of_bfloat16_pairs(formula, tmp_path):
    a, b = (narrow(*shape) for shape in SHAPES[formula])
    assert_product(*emulated(tmp_path, product(formula), a, b, processor="neoverse-v1"), formula, a, b)
