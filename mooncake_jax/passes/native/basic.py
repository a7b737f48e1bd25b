"""A program in the basic ops that the generator knows: calls inlined, the rest expanded, and nothing computed twice."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ... import _compat
from ...backends.native import costs
from ...backends.native.arrays.translation import BFLOAT16, element_type
from ...backends.native.expansions.table import cpu_branch, expansion
from ...backends.native.kernel import BASIC_OPS
from ...ir.loops import Loop, unrolled
from ...ir.nests import WRAPPED
from ...ir.program import Atom, Const, Op, Program, Var
from ...ir.read import CALLS, callee, inner_programs, program_of
from ...ir.stage import any_promotion, stage, x64_for
from ...ir.traits import BARRIERS, JOINS, LOOPS, READS, REARRANGEMENTS, UNREPEATABLE
from ...ir.types import without_varying
from ...ops.kernel import KERNEL_OPS, REFERENCE_ONLY, definition
from ...target import Target

# In one call. Those that share their bodies may unfold to more than any program could be written with.
_MOST_OPS = 20_000
# These need not know what the bits of an element mean.
_ON_BITS = READS | JOINS | REARRANGEMENTS - {"iota"} | BARRIERS | LOOPS | {"cond", "select_n", "convert_element_type"}
_ON_BITS |= {"copy", "stop_gradient", "name", "tile", "empty", "scatter", "dynamic_update_slice", "mooncake_cpu_hint"}


@dataclasses.dataclass
class Unsupported(Exception):
    op: Op
    reason: str


def cpu_half(op: Op) -> Program | None:
    """For a choice between platforms, the program of its operands that a CPU runs."""
    if op.name != "cond" or not op.params.get("branches_platforms"):
        return None
    branch = inner_programs(op)[cpu_branch(op.params["branches_platforms"])]
    return Program([Var(op.inputs[0].aval), *branch.inputs], branch.ops, branch.outputs)


class Simplifier:
    """It remembers what it has made of each program and each signature."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._programs: dict[Program, Program | Unsupported] = {}
        self._expansions: dict[Hashable, Program] = {}
        self._alone: dict[Hashable, Program] = {}

    def of_op(self, op: Op) -> Program:
        return self.basic(self._alone.setdefault(_hashable(op.signature) or op, op.alone()))

    def basic(self, program: Program) -> Program:
        """Raises ``Unsupported``."""
        if program not in self._programs:
            try:
                line = _Line(self)
                outputs = line.add_program(program, program.inputs)
                self._programs[program] = Program(program.inputs, line.ops, outputs).pruned()
            except Unsupported as refusal:
                self._programs[program] = refusal
        if isinstance(found := self._programs[program], Unsupported):
            raise found
        return found

    def meaning(self, op: Op) -> Program | None:
        """The program that an op stands for, or ``None`` if it is basic."""
        _require_types(op)
        if op.has_effects:
            raise Unsupported(op, "it has side effects")
        if (found := cpu_half(op)) is not None:
            return found
        if op.name in BASIC_OPS and op.body is None:
            if op.name not in _ON_BITS and _has_bfloat16(op):
                return self._expanded(op, functools.partial(_in_float32, op))
            if not _is_covered(op):
                raise Unsupported(op, "there is no native code for this use of it")
            if op.name == "scan" and costs.suits_unrolling(op.params["length"], self.basic(Loop.of(op).body)):
                return self._expanded(op, functools.partial(unrolled, Loop.of(op)))
            return None
        if op.name in CALLS:
            if op.name == "jit" and _compat.has_placement(op.params):
                raise Unsupported(op, "it places its arrays")
            if _unfolded(program_of(callee(op.name, op.params))) > _MOST_OPS:
                raise Unsupported(op, "it is too long to inline")
            return program_of(callee(op.name, op.params))
        if op.name in WRAPPED and op.name != "shard_map" and op.body is None:
            return program_of(op.params[WRAPPED[op.name]])
        if op.name in KERNEL_OPS and "native" in KERNEL_OPS[op.name].implementations:
            return self._expanded(op, functools.partial(KERNEL_OPS[op.name].implemented, self._target, "native"))
        if (found := definition(op)) is not None:
            return found
        function = expansion(op)
        # In bfloat16 a running total would stall, and a sort would not know NaN.
        is_widened = callable(function) and _has_bfloat16(op) and not inner_programs(op)
        return self._expanded(op, functools.partial(_in_float32, op) if is_widened else function)

    def _expanded(self, op: Op, function: Callable[..., Any] | str) -> Program:
        key = _hashable(op.signature) or op
        if key not in self._expansions:
            if isinstance(function, str):
                raise Unsupported(op, function)
            with op.eqn.ctx.manager, any_promotion(), x64_for(op.alone()):
                avals = [atom.aval if inner_programs(op) else without_varying(atom.aval) for atom in op.inputs]
                program, _ = stage(functools.partial(function, **op.params), *avals)
            types = [[(atom.aval.shape, atom.aval.dtype) for atom in atoms] for atoms in (program.outputs, op.outputs)]
            if types[0] != types[1] or any(inner.signature == op.signature for inner in program.ops):
                raise Unsupported(op, "there is no native code for it")
            self._expansions[key] = program
        return self._expansions[key]

    def params(self, op: Op) -> Any:
        """Those that the generator reads, for a basic op."""
        if op.name in LOOPS:
            loop = Loop.of(op)
            test = None if loop.test is None else self.basic(loop.test)
            loop = dataclasses.replace(loop, body=self.basic(loop.body), test=test)
            return {"loop": loop, "reverse": op.params.get("reverse", False)}
        if op.name == "cond":
            return {"programs": tuple(map(self.basic, inner_programs(op)))}
        return {"function": _compat.host_function(op.params)} if op.name == "pure_callback" else op.params


class _Line:
    def __init__(self, simplifier: Simplifier) -> None:
        self._simplifier = simplifier
        self.ops: list[Op] = []
        self._known: dict[Hashable, Sequence[Var]] = {}
        self._scalars: dict[Hashable, Const] = {}

    def add_program(self, program: Program, args: Sequence[Atom]) -> list[Atom]:
        names: dict[Atom, Atom] = dict(zip(program.inputs, args, strict=True))
        for op in program.ops:
            names.update(zip(op.outputs, self._add(op, [names.get(x) or self._constant(x) for x in op.inputs])))
        return [names.get(atom, atom) for atom in program.outputs]

    def _constant(self, const: Any) -> Const:
        if const.aval.shape or jax.dtypes.issubdtype(const.aval.dtype, jax.dtypes.extended):
            return const
        return self._scalars.setdefault((const.aval.dtype, repr(const.aval.dtype.type(const.value).item())), const)

    def _add(self, op: Op, args: list[Atom]) -> Sequence[Atom]:
        if (meaning := self._simplifier.meaning(op)) is not None:
            if op.name == "remat2" and op.params["differentiated"]:  # it is meant to compute things twice
                with_own_names = _Line(self._simplifier)
                with_own_names.ops = self.ops
                return with_own_names.add_program(meaning, args)
            return self.add_program(meaning, args)
        if (known := _decided(op, args)) is not None:
            return [known]
        is_shared = op.name not in BARRIERS and op.name not in UNREPEATABLE
        key = _hashable((op.name, tuple(op.params.items()), *args)) if is_shared else None
        if key is None or key not in self._known:
            outputs = self._known[key] = [Var(var.aval) for var in op.outputs]
            self.ops.append(Op(op.name, args, outputs, self._simplifier.params(op), op.source, op.eqn))
        return self._known[key]


def _decided(op: Op, args: Sequence[Atom]) -> Atom | None:
    """The operand that a constant ``False`` makes the result. A selection that is left in a loop copies at every step.

    One by ``True`` stays: that is ``barriers.after``, which keeps a recomputed value from being merged with the first.
    """
    if op.name not in ("select_n", "and", "broadcast_in_dim"):
        return None
    flags = [x for x in args if isinstance(x, Const) and x.aval.dtype == bool and not x.aval.shape and not x.value]
    if op.name == "select_n":
        return args[1] if args[0] in flags else None
    return flags[0] if flags and not op.outputs[0].aval.shape else None


def _has_bfloat16(op: Op) -> bool:
    return any(atom.aval.dtype == BFLOAT16 for atom in (*op.inputs, *op.outputs))


def _in_float32(op: Op, *operands: Any, **params: Any) -> Any:
    """An op on bfloat16, as XLA does it on a CPU: in float32, with the results rounded."""
    if op.name in ("bitcast_convert_type", "nextafter", "pure_callback"):
        raise Unsupported(op, "there is no native code for it in bfloat16")
    wide = {name: np.dtype("float32") if isinstance(x, np.dtype) and x == BFLOAT16 else x for name, x in params.items()}
    arrays = [x.astype("float32") if x.dtype == BFLOAT16 else x for x in operands]
    found = op.eqn.primitive.bind(*arrays, **wide)
    return [x.astype(var.aval.dtype) for x, var in zip(found if op.multiple_results else [found], op.outputs)]


def _unfolded(program: Program) -> int:
    if "unfolded" not in program.memo:
        program.memo["unfolded"] = sum(1 + sum(map(_unfolded, inner_programs(op))) for op in program.ops)
    return program.memo["unfolded"]


def _hashable(key: Any) -> Hashable | None:
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _require_types(op: Op) -> None:
    for atom in (*op.inputs, *op.outputs):
        aval = atom.aval
        if type(aval) is not jax.core.ShapedArray or element_type(aval.dtype) is None:
            raise Unsupported(op, f"there is no native code for {aval.str_short()}")
        if not all(isinstance(size, int) for size in aval.shape) or (isinstance(atom, Const) and atom.is_traced):
            raise Unsupported(op, "its operands are not fixed yet")


def _is_covered(op: Op) -> bool:
    """Whether the generator knows this use of a basic op."""
    if op.name == "bitcast_convert_type":
        old, new = (atoms[0].aval.dtype for atoms in (op.inputs, op.outputs))
        return old.itemsize == new.itemsize and bool not in (old, new)
    if op.name == "dot_general":
        return not isinstance(op.params["precision"], (lax.DotAlgorithm, lax.DotAlgorithmPreset))
    if op.name == "gather":
        return op.params["mode"] != lax.GatherScatterMode.ONE_HOT
    if op.name == "reduce_precision":  # only as a barrier, which changes nothing
        info = jax.dtypes.finfo(op.inputs[0].aval.dtype)
        return op.params["exponent_bits"] >= info.nexp and op.params["mantissa_bits"] >= info.nmant
    if op.name == "mooncake_convolution":
        return REFERENCE_ONLY not in op.params and costs.suits_convolution(op.params["contraction"])
    if op.name == "scan":
        return isinstance(op.params["length"], int)
    return op.params.get("accuracy") is None
