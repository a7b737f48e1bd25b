"""From LLVM's assembly language to a custom-call target. This is the only file that imports ``llvmlite``."""

import ctypes
import functools
import hashlib
import re
import threading
from typing import Any

import jax

from . import callbacks, ffi

# The generator has already vectorised, shared and hoisted, so LLVM has little to do. A full pipeline doubles the time.
_PASSES = ("always_inliner", "sroa", "simplify_cfg", "instruction_combine", "simplify_cfg")
_C_FUNCTIONS = ("calloc", "free", "sched_yield", "madvise", "mmap", "munmap")

_lock = threading.RLock()
# By the target's name. XLA cannot forget a target, so its code must stay.
_engines: dict[str, Any] = {}


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # With the usual budget, allocating registers takes time cubic in the branches of a long straight line.
    llvm.set_option("", "-grow-region-complexity-budget=200")
    if "x86_64" in llvm.get_process_triple():
        # In LLVM 22 this pass, which only splits some copies, fails an assertion on what a masked store leaves behind.
        llvm.set_option("", "-x86-disable-avoid-SFB")
    return llvm


@functools.cache
def host() -> tuple[str, str, str]:
    """The triple, the processor and its features."""
    llvm = _llvm()
    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features().flatten() if "linux" in triple or "x86_64" in triple else ""
    if "x86_64" in triple and not {"+avx2", "+fma"} <= set(features.split(",")):
        raise NotImplementedError("this processor lacks AVX2 or FMA")
    return triple, llvm.get_host_cpu_name(), features


def bfloat16_dot(vector_bits: int) -> str:
    """Whose instruction for pairs of bfloat16 to use, if any. Intel's is slower than its float32."""
    _, processor, features = host()
    if processor.startswith("znver") and "+avx512bf16" in features.split(",") and vector_bits == 512:
        return "x86"
    return "arm" if processor.startswith("neoverse") and "+bf16" in features.split(",") else ""


def _optimised(text: str, triple: str, processor: str, features: str) -> tuple[Any, Any]:
    llvm = _llvm()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, features, opt=2, jit=True)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()  # LLVM would end the process on a malformed one
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module, machine


def _loaded(text: str, processor: tuple[str, str, str]) -> Any:
    engine = _llvm().create_mcjit_compiler(*_optimised(text, *processor))
    engine.finalize_object()
    return engine


@functools.cache
def link(function: str) -> None:
    """Make a function of the C library known. One that is missing raises here, where LLVM would end the process."""
    _llvm().add_symbol(function, ctypes.cast(getattr(ctypes.CDLL(None), function), ctypes.c_void_p).value)


@functools.cache
def _shared() -> Any:
    for function in _C_FUNCTIONS:
        link(function)
    _llvm().add_symbol("mooncake_callback", ctypes.cast(callbacks.dispatch, ctypes.c_void_p).value)
    engine = _loaded(ffi.SHARED, host())
    for function in re.findall(r"define \w+ @(mooncake_\w+)", ffi.SHARED):
        _llvm().add_symbol(function, engine.get_function_address(function))
    return engine


def _narrowed(vector_bits: int) -> tuple[str, str, str]:
    triple, processor, features = host()
    if "x86_64" in triple and vector_bits < 512:
        features = ",".join(
            f"-{each[1:]}" if "avx512" in each or "avx10" in each else each for each in features.split(",")
        )
    return triple, processor, features


def registered(kernel: str, vector_bits: int) -> str:
    """The name of the target that runs the text of a ``code.llvm.Module``. It is compiled the first time."""
    with _lock:
        text, processor = kernel + ffi.handler(), _narrowed(vector_bits)
        name = "mooncake_" + hashlib.sha256(" ".join([*processor, text]).encode()).hexdigest()[:32]
        if name not in _engines:
            _shared()
            engine = _loaded(text, processor)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(engine.get_function_address("handler")), "cpu")
            _engines[name] = engine
        return name


def handler_address(name: str) -> int:
    return _engines[name].get_function_address("handler")


def object_file(text: str, triple: str, processor: str) -> bytes:
    """For any processor, so that the tests can check the code for those that they do not run on."""
    module, machine = _optimised(text, triple, processor, "")
    return machine.emit_object(module)
