"""Which values may be computed a second time, given that XLA may round the two differently.

XLA fuses each copy of an expression in its own way, and contracts ``a * b + c`` where it can. So a *copy* may differ
from its original in the last bit. That is harmless in a smooth factor, and wrong by any amount in four places:

- A discrete result: ``y >= y.max()`` drops winners.
- A cancellation against a saved value that came from the original: ``y - y.max()`` is no longer 0.
- The exponential of a contracted sum: ``exp(c * x - peak)`` no longer adds up to its saved total.
- A value that a softmax weighs. Its pullback subtracts two uses of the value, and a low temperature magnifies the rest.

The one discrete result that may come from an inexact copy is a pullback's test against a constant, as in ``relu``.
The function is continuous there, so within rounding of the kink either slope is right.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from .nests import bodies_of
from .program import Atom, Op, Program, Var, dependents
from .traits import COMPARISONS, DISCONTINUOUS, EXACT, MOVES, PRODUCTS, SUMS, is_cheap_elementwise
from .types import is_float


def _rounds(op: Op) -> bool:
    if not any(map(is_float, op.outputs)):
        return False
    if op.body is not None or op.has_jaxprs:
        return any(_rounds(inner) for body in bodies_of(op) for inner in body.ops)
    if op.name == "convert_element_type":  # XLA may leave out a narrowing, if the result is widened again
        return is_float(op.inputs[0]) and op.outputs[0].aval.dtype.itemsize < op.inputs[0].aval.dtype.itemsize
    return op.name not in EXACT


def _is_discrete(op: Op) -> bool:
    """Whether a change in the last bit of an operand can make its result jump."""
    if op.body is None and not op.has_jaxprs:
        is_itself = op.name in COMPARISONS and op.inputs[0] is op.inputs[1]  # a test for NaN
        is_rounded = op.name in DISCONTINUOUS or not all(map(is_float, op.outputs))
        return is_rounded and not is_itself and op.name != "is_finite" and any(map(is_float, op.inputs))
    return any(map(_has_discrete_op, bodies_of(op)))


def _has_discrete_op(program: Program) -> bool:
    if _has_discrete_op not in program.memo:
        program.memo[_has_discrete_op] = any(map(_is_discrete, program.ops))
    return program.memo[_has_discrete_op]


@dataclasses.dataclass(frozen=True)
class Fusion:
    """What XLA is free to do with the elementwise ops of a program, as it fuses them."""

    rewritable: set[Atom]  # computed by a product, a function or a constant, which a sum after it may be merged with
    contracted: set[Atom]  # computed from such a sum

    @staticmethod
    def of(program: Program) -> "Fusion":
        if Fusion not in program.memo:
            program.memo[Fusion] = found = Fusion(set(), set())
            for op in program.ops:
                if is_cheap_elementwise(op) or op.name in MOVES:
                    found._include(op)
        return program.memo[Fusion]

    def _include(self, op: Op) -> None:
        floats = list(filter(is_float, op.inputs))
        is_rewritable = not self.rewritable.isdisjoint(floats)
        if (is_rewritable and op.name in SUMS) or not self.contracted.isdisjoint(floats):
            self.contracted.update(op.outputs)
        is_plain_sum = op.name in SUMS and all(isinstance(atom, Var) for atom in op.inputs)
        if is_rewritable or (_rounds(op) and not is_plain_sum and op.name != "convert_element_type"):
            self.rewritable.update(op.outputs)

    def is_repeatable(self, op: Op) -> bool:
        """Whether a copy of ``op`` gives the same bits from the same operands."""
        if op.name in SUMS and op.outputs[0].aval.dtype.itemsize >= 4:
            return op.outputs[0] not in self.rewritable
        return not _rounds(op)


def must_save(forward: Program, repeated: Collection[Op], reverse: Program, seeds: Sequence[Var]) -> set[Atom]:
    """The values of ``forward`` to save after all, were its ``repeated`` ops to be copied to the ``reverse`` pass.

    Empty if that would be safe. The two programs share their variables.
    """
    fusion, errors, unsafe = Fusion.of(forward), _Errors(), set[Atom]()
    weights = _softmax_weights(forward)
    for number, op in enumerate(forward.ops):
        own, seen = errors.reaching(op.inputs)
        if op.name == "mul" and not weights.isdisjoint(op.inputs):
            unsafe.update(atom for atom in op.inputs if atom not in weights and errors.reaching([atom])[0])
        if op not in repeated:
            # A product mixes so many rounded terms that its result cannot tie with one of them.
            errors.record(op, 0, 0 if op.name in PRODUCTS else own | seen)
            continue
        is_magnified = op.name in ("exp", "exp2") and op.inputs[0] in fusion.contracted
        if is_magnified or (own and _is_discrete(op)) or (own & seen and _may_cancel(op)):
            unsafe.update(op.outputs)
            errors.record(op, 0, own | seen)
        else:
            errors.record(op, own if fusion.is_repeatable(op) else own | 1 << number, seen)
    # Saving those may let the caller copy less, so that the pullback's own operands are exact by then.
    return unsafe or _misread(reverse, seeds, errors)


def _softmax_weights(program: Program) -> set[Atom]:
    """The exponentials that are summed, and their quotients."""
    summed: set[Atom] = set()
    for op in reversed(program.ops):
        if op.name == "reduce_sum" or (op.name in ("convert_element_type", "select_n") and op.outputs[0] in summed):
            summed.update(op.inputs)
    weights: set[Atom] = set()
    for op in program.ops:
        is_softmax = any({"exp", "reduce_sum"} <= {inner.name for inner in body.ops} for body in bodies_of(op))
        is_derived = not weights.isdisjoint(op.inputs) and (op.name == "div" or op.name in MOVES)
        if is_softmax or is_derived or (op.name == "exp" and op.outputs[0] in summed):
            weights.update(op.outputs)
    return weights


class _Errors:
    """Two sets of inexact ops for each value, with a bit for each op.

    The first are the copies whose rounding it has. The second are those whose originals it has seen, through values
    that are saved.
    """

    def __init__(self) -> None:
        self._sets: dict[Atom, tuple[int, int]] = {}

    def reaching(self, atoms: Iterable[Atom]) -> tuple[int, int]:
        own = seen = 0
        for atom in atoms:
            its_own, its_seen = self._sets.get(atom, (0, 0))
            own, seen = own | its_own, seen | its_seen
        return own, seen

    def record(self, op: Op, own: int, seen: int) -> None:
        if own or seen:
            self._sets.update(dict.fromkeys(op.outputs, (own, seen)))


def _may_cancel(op: Op) -> bool:
    return op.name in SUMS or op.body is not None or op.has_jaxprs


def _misread(reverse: Program, seeds: Sequence[Var], errors: _Errors) -> set[Atom]:
    """The inexact residuals from which the pullback computes a discrete result, or a cancellation."""
    linear = dependents(reverse.ops, seeds)
    data = [const for const in reverse.consts() if const.is_traced or const.aval.shape]
    variables = dependents(reverse.ops, [*reverse.inputs, *data])
    sensitive: set[Op] = set()
    for op in reverse.ops:
        own, seen = errors.reaching(op.inputs)
        if linear.isdisjoint(op.outputs):
            errors.record(op, own, seen)
        elif not op.has_jaxprs and op.name not in DISCONTINUOUS:
            continue
        is_kink = op.name in COMPARISONS and not variables.issuperset(op.inputs) and not own & seen
        if own and ((_is_discrete(op) and not is_kink) or (own & seen and _may_cancel(op))):
            sensitive.add(op)

    needed: set[Atom] = set()
    for op in reversed(reverse.ops):
        if op in sensitive or not needed.isdisjoint(op.outputs):
            needed.update(atom for atom in op.inputs if errors.reaching([atom])[0])
    return needed.intersection(reverse.inputs)
