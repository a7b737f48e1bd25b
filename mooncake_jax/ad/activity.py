"""Which values depend, differentiably, on which. Sets of inputs are integers with one bit for each."""

from collections.abc import Iterable, Iterator, Sequence

from .. import _compat
from ..errors import MissingRuleError
from ..ir.program import Atom, Op, Program
from ..ir.types import is_differentiable
from . import registry
from .context import Context


def bits(flags: Iterable[bool]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def members(bit_set: int) -> Iterator[int]:
    while bit_set:
        lowest = bit_set & -bit_set
        yield lowest.bit_length() - 1
        bit_set ^= lowest


def union(bit_sets: Sequence[int], chosen: int) -> int:
    """The union of ``bit_sets[i]`` over the members ``i`` of ``chosen``."""
    total = 0
    for index in members(chosen):
        total |= bit_sets[index]
    return total


def op_dependencies(op: Op, context: Context) -> Sequence[int]:
    """For each output of ``op``, the inputs that can make it active."""
    rule = registry.newest_rule(op, context.config)
    if rule is not None and rule.dependencies is not None:
        found = rule.dependencies(op, context)
    elif op.body is not None:
        found = dependencies(op.body, context)
    else:
        found = [(1 << len(op.inputs)) - 1] * len(op.outputs)
    # Such a value would be taken for a constant, and the derivative through it for zero.
    for atom in (*(var for var, inputs in zip(op.outputs, found) if inputs), *(op.inputs if op.eqn.effects else ())):
        if not is_differentiable(atom.aval) and _compat.has_foreign_tangent(atom.aval):
            raise MissingRuleError(
                f"{op.name}{context.locate(op)} puts a value that is being differentiated into a "
                f"{atom.aval.str_short()}, and derivatives pass only through floating-point arrays. Wrap the code "
                "that uses that type in a jax.custom_vjp, or apply jax.lax.stop_gradient to the value."
            )
    if context.linear:  # a comparison of a tangent must be followed, so that it can be refused
        return found
    return [inputs if is_differentiable(var.aval) else 0 for inputs, var in zip(found, op.outputs)]


def _spread(program: Program, reached: dict[Atom, int], context: Context) -> dict[Atom, int]:
    """Extend non-empty sets, given for some inputs, to everything that depends on those inputs."""
    for op in program.ops:
        if reached.keys().isdisjoint(op.inputs):
            continue
        operands = [reached.get(atom, 0) for atom in op.inputs]
        for var, inputs in zip(op.outputs, op_dependencies(op, context)):
            if total := union(operands, inputs):
                reached[var] = total
    return reached


def dependencies(program: Program, context: Context) -> Sequence[int]:
    """For each output of ``program``, the inputs that can make it active. Worked out once."""
    key = ("dependencies", context.config.rules, context.linear, registry.generation())
    if key not in program.memo:
        reached = _spread(program, {var: 1 << index for index, var in enumerate(program.inputs)}, context)
        program.memo[key] = [reached.get(atom, 0) for atom in program.outputs]
    return program.memo[key]


def active_variables(program: Program, active: Sequence[bool], context: Context) -> set[Atom]:
    """The variables that depend on the inputs marked ``active``."""
    return set(_spread(program, {var: 1 for var, flag in zip(program.inputs, active, strict=True) if flag}, context))


def wanted_variables(program: Program, active: set[Atom], wanted: Sequence[bool], context: Context) -> set[Atom]:
    """Those of the ``active`` variables on which the outputs marked ``wanted`` depend."""
    found = {atom for atom, flag in zip(program.outputs, wanted, strict=True) if flag and atom in active}
    for op in reversed(program.ops):
        if chosen := bits(var in found for var in op.outputs):
            inputs = union(op_dependencies(op, context), chosen)
            found.update(op.inputs[index] for index in members(inputs) if op.inputs[index] in active)
    return found
