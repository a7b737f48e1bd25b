"""A program of basic ops as one function of machine code, and the primitive by which XLA calls it."""

import dataclasses
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ... import _compat, tuning
from ...ir.program import Program
from ...target import Target
from . import costs
from .arrays import indexing, moves, products, reductions  # noqa: F401  (they register their translations)
from .arrays.nodes import Formula, Input, Node
from .arrays.plans import Shaping, row_major_lane, shaped_for
from .arrays.translation import TRANSLATIONS, translate, type_of
from .code.buffers import ALIGNMENT, round_up
from .code.builder import Code
from .code.instructions import printed, remove_dead, walk
from .code.llvm import Module
from .emit import control  # noqa: F401
from .emit.bodies import Body
from .emit.memory import Memory
from .layers import convolution  # noqa: F401
from .runtime import compiler, ffi

BASIC_OPS = frozenset(TRANSLATIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """It takes the program's inputs and then the ``constants``, and gives its outputs and then the scratch memory."""

    code: Code
    vector_bits: int
    out_avals: Sequence[Any]
    constants: Sequence[Any]
    scratch_size: int
    scratch_margin: int
    keepalive: Sequence[Any]
    copied: int  # elements, for the cost model
    overwrites: Mapping[int, int]  # by output, the input that it is written over
    is_asynchronous: bool

    def __str__(self) -> str:
        return "\n".join(printed(self.code.root))

    @functools.cached_property
    def text(self) -> str:
        # In whole huge pages, which marking a part of one as free would split.
        is_large = _is_mapped_afresh(self.scratch_size, tuning.NATIVE_LEAST_MAPPED)
        borrowed = round_up(self.scratch_size, ffi.HUGE_PAGE) if is_large else 0
        return Module(self.code.root, len(self.out_avals), self.scratch_margin, borrowed).text

    def compiled(self) -> str:
        """The name of its target."""
        for value in walk(self.code.root):
            if value.op in ("library", "rarely"):
                compiler.link(value.detail + "f" * (value.dtype.itemsize == 4))
        return compiler.registered(self.text, self.vector_bits)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        call = _Call(self.compiled(), self.out_avals, self.scratch_size, self.keepalive, self.overwrites)
        # XLA sees no arithmetic in a kernel, and runs a program of under 1,000 operations on the thread that calls it.
        # With an operand that takes more, and is never read, the call returns at once, as JAX's own do.
        ballast = [jax.lax.iota(np.uint8, 2048) * np.uint8(3)] if self.is_asynchronous else []
        return _kernel_p.bind(*arrays, *self.constants, *ballast, call=call)[:-1]


def generate(program: Program, target: Target, overwrites: Mapping[int, int] = {}) -> Kernel:
    """``overwrites`` has, by output, an input that is not needed afterwards. It is written over that if it can be."""
    vector_bits = target.vector_bits
    code = Code(ALIGNMENT // costs.itemsize(program), vector_bits)
    memory = Memory(code, len(program.inputs), target.threads)
    inputs = [Input(*type_of(var), row_major_lane(var.aval.shape)) for var in program.inputs]
    args = [memory.external("argument", number, x.shape, x.dtype) for number, x in enumerate(inputs)]
    results = [memory.external("result", number, *type_of(atom)) for number, atom in enumerate(program.outputs)]
    for result in results:
        if _is_mapped_afresh(size := math.prod(result.shape) * result.dtype.itemsize, ffi.HUGE_PAGE):
            code.here("huge_pages", (result.pointer,), detail=size)
    dot = compiler.bfloat16_dot(vector_bits) if target.bfloat16_dot is None else target.bfloat16_dot
    with shaped_for(Shaping(vector_bits, costs.is_network(program), costs.tiny_side(program), dot)):
        body = Body(inputs, translate(program, [*map(_laid_out, inputs)]))
        body.overwrites = dict(overwrites)
        body.emit(memory, args, results)
    remove_dead(code.root)
    scratch = memory.scratch
    return Kernel(
        code,
        vector_bits,
        program.out_avals,
        memory.constants,
        scratch.size,
        scratch.margin,
        memory.keepalive,
        memory.copied,
        body.overwrites,
        target.asynchronous or costs.work(program) >= tuning.NATIVE_LEAST_ASYNCHRONOUS,
    )


def _is_mapped_afresh(size: int, least: int) -> bool:
    """Whether each call would pay for the pages of a buffer of this size, and the runtime knows a remedy."""
    return size >= least and sys.platform == "linux"


def _laid_out(x: Node) -> Node:
    """An argument whose vectors would not lie in a row gets a copy in which they do, if it is read often."""
    lane = x.plan.lane
    if lane is None or set(x.shape[lane + 1 :]) <= {1}:
        return x
    node = Formula(x.shape, x.dtype, [x], lambda read, place: read(x, place), 4)
    node.as_given = x
    return node


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    name: str
    out_avals: Sequence[Any]
    scratch_size: int
    keepalive: Sequence[Any]
    overwrites: Mapping[int, int]


_kernel_p = _compat.Primitive("mooncake_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(lambda *arrays, call: jax.jit(functools.partial(_kernel_p.bind, call=call))(*arrays))
_kernel_p.def_abstract_eval(lambda *_, call: [*call.out_avals, jax.core.ShapedArray((call.scratch_size,), np.uint8)])


def _lowered(context: Any, *operands: Any, call: _Call) -> Any:
    context.module_context.add_keepalive(call.keepalive) if call.keepalive else None
    aliases = {operand: result for result, operand in call.overwrites.items()}
    return jax.ffi.ffi_lowering(call.name, operand_output_aliases=aliases)(context, *operands)


mlir.register_lowering(_kernel_p, _lowered, platform="cpu")
