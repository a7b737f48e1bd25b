"""Running a function as one native kernel, without XLA, with each of its buffers between pages that may not be touched.

An access out of bounds then ends the process, and a read of scratch memory that was never written gives NaN.
"""

import ctypes
import dataclasses
import mmap
import threading

import jax
import numpy as np

from mooncake_jax.backends.native.kernel import generate
from mooncake_jax.backends.native.runtime import compiler, ffi
from mooncake_jax.ir.stage import stage
from mooncake_jax.passes.native.basic import Simplifier
from mooncake_jax.target import Target

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
WIDTHS = [256, 512]  # LLVM splits vectors that are wider than the processor's


def kernel_of(function, *args, **target):
    """The kernel for the whole of ``function``, and the structure of its result."""
    program, tree = stage(function, *jax.tree.map(jax.typeof, args))
    target = dataclasses.replace(Target("cpu", threads=3), **target)
    return generate(Simplifier(target).basic(program), target), tree


def _is_key(x):
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _guarded(shape, dtype, is_at_end):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for offset in (0, room + mmap.PAGESIZE):
        assert _libc.mprotect(memory.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - size) * is_at_end
    return memory[start : start + size].view(dtype).reshape(shape)


def _struct(name, **fields):
    words = np.zeros(32, np.uint64)
    for field, value in fields.items():
        words[ffi.OFFSETS[name][field] // 8] = value
    return words


def _field(address, name, field):
    return ctypes.c_void_p.from_address(address + ffi.OFFSETS[name][field]).value


def _call(kernel, arguments, results, threads):
    helpers = []

    @_Function
    def count_threads(args):
        ctypes.c_int64.from_address(_field(args, "ThreadPool_NumThreads_Args", "num_threads")).value = threads

    @_Function
    def schedule(args):
        task, data = (_field(args, "ThreadPool_Schedule_Args", field) for field in ("task", "data"))
        helpers.append(threading.Thread(target=_Function(task), args=(data,)))
        helpers[-1].start()

    address = lambda function: ctypes.cast(function, ctypes.c_void_p).value
    api = _struct(
        "Api", XLA_FFI_ThreadPool_NumThreads=address(count_threads), XLA_FFI_ThreadPool_Schedule=address(schedule)
    )
    buffers = [[_struct("Buffer", data=x.ctypes.data) for x in arrays] for arrays in (arguments, results)]
    lists = [np.array([buffer.ctypes.data for buffer in each], np.uint64) for each in buffers]
    frame = _struct(
        "CallFrame", api=api.ctypes.data, **{"args.args": lists[0].ctypes.data, "rets.rets": lists[1].ctypes.data}
    )
    assert _Function(compiler.handler_address(kernel.compiled()))(frame.ctypes.data) is None
    for helper in helpers:
        helper.join()


def run_guarded(function, *args, **target):
    """``function(*args)`` as NumPy arrays. It is run twice, on 1 and on 3 threads, and must give the same bits."""
    kernel, tree = kernel_of(function, *args, **target)
    given = [*jax.tree.leaves(args), *kernel.constants]
    given = [np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in given]
    types = [((*x.shape, 2), "u4") if _is_key(x) else (x.shape, x.dtype) for x in kernel.out_avals]
    runs = []
    for is_at_end, threads in [(False, 1), (True, 3)]:
        arguments = [_guarded(x.shape, x.dtype, is_at_end) for x in given]
        for argument, x in zip(arguments, given):
            argument[...] = x
        results = [_guarded(*each, is_at_end) for each in [*types, ((kernel.scratch_size,), "u1")]]
        _call(kernel, arguments, results, threads)
        assert [x.tobytes() for x in arguments] == [x.tobytes() for x in given], "it wrote to an argument"
        runs.append([x.copy() for x in results[:-1]])
    for first, second in zip(*runs):
        np.testing.assert_array_equal(first, second, "the result depends on the threads, or on stale memory")
    return tree.unflatten(runs[0])
