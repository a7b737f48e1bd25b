"""Telling whether two programs, traced separately, compute the same function of their constants."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .program import Atom, Const, Op, Program
from .read import program_of, read
from .structure import jax_function
from .types import nbytes

# Constants are compared by their bytes, which pays only for small ones.
_LARGEST_CONSTANT = 1024


class IncomparableError(Exception):
    """A program holds something that cannot be compared cheaply and for certain."""


class Key:
    """A tuple that is hashed once."""

    __slots__ = ("hash", "parts")

    def __init__(self, *parts: Any) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.parts == other.parts


def fingerprint(program: Program, with_rules: bool = True) -> tuple[Hashable, list[Const]]:
    """All there is to ``program`` but its source lines and the values of its constants; and those constants.

    ``with_rules`` takes in the rule of each ``custom_jvp``, though not those of the calls that the rules make. So
    equal programs have equal first derivatives.
    """
    consts = program.consts()
    atoms: list[Atom] = [*program.inputs, *consts]
    numbers: dict[Atom, int] = {atom: number for number, atom in enumerate(atoms)}
    ops = []
    for op in program.ops:
        if op.eqn.effects:
            raise IncomparableError
        operands = map(numbers.__getitem__, op.inputs)
        ops.append((op.eqn.primitive, op.name, op.body, op.eqn.ctx, _parameters(op, with_rules), *operands))
        numbers.update(zip(op.outputs, range(len(numbers), len(numbers) + len(op.outputs))))
    avals = tuple(atom.aval for atom in atoms)
    return (len(consts), avals, tuple(ops), tuple(map(numbers.__getitem__, program.outputs))), consts


def contents(consts: Sequence[Const]) -> tuple[bytes, ...]:
    for const in consts:
        is_opaque = const.is_traced or jax.dtypes.issubdtype(const.aval.dtype, jax.dtypes.extended)
        if is_opaque or _compat.is_ref(const.aval) or nbytes(const.aval) > _LARGEST_CONSTANT:
            raise IncomparableError
    return tuple(np.asarray(const.value).tobytes() for const in consts)


def _whole(program: Program, with_rules: bool) -> Hashable:
    key = ("fingerprint", with_rules)
    if key not in program.memo:
        structure, consts = fingerprint(program, with_rules)
        program.memo[key] = Key(structure, contents(consts))
    return program.memo[key]


def _parameters(op: Op, with_rules: bool) -> Hashable:
    params = dict(op.params)
    if op.name == "custom_jvp_call":
        rule = params.pop("jvp_jaxpr_fun")
        if with_rules:
            params["rule"] = _traced_rule(op, rule)

    def comparable(value: Any) -> Any:
        if type(value) in (tuple, list):
            return tuple(map(comparable, value))
        if isinstance(value, _compat.WrappedFun) or getattr(value, "transient", None) is True:
            raise IncomparableError
        # JAX traces a jitted function once, so its jaxpr stands for itself.
        if op.name == "jit" or not _compat.is_jaxpr(value):
            return type(value), value
        return _whole(program_of(value), with_rules), _compat.defined_in_jax(_compat.open_jaxpr(value).debug_info)

    return tuple((name, comparable(value)) for name, value in params.items())


def _traced_rule(op: Op, rule: Any) -> Hashable:
    # A user's rule must not be run unless it is needed. With symbolic zeros there is a rule for each pattern of them.
    if jax_function(op) is None or op.params["symbolic_zeros"]:
        raise IncomparableError
    try:
        jaxpr, consts, zeros = rule.call_wrapped(*[False] * (len(op.inputs) - op.params["num_consts"]))
    except Exception:  # the derivative may never need this rule, and reports the fault if it does
        raise IncomparableError from None
    return _whole(read(jaxpr, consts, inline=False), with_rules=False), tuple(zeros)
