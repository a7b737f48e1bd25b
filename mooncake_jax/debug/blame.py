"""Following one non-finite element back through recorded ops, to the op that made it from finite ones.

Which operand an element came from is found by experiment, so no op needs a rule for it: the non-finite elements of
the operands are replaced by finite ones, and put back until the element is spoilt again. A ``-inf`` mask, or a NaN in
a branch that was not selected, makes no difference to that, and so is not blamed.
"""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir.program import Atom, Op
from ..ir.types import is_differentiable

Test = Callable[[Any], Any]

# Between them, these lie in the domain of every elementary function.
_STAND_INS = (0.5, 2.0)


@dataclasses.dataclass(frozen=True)
class Element:
    atom: Atom
    index: int  # into the flattened value


@dataclasses.dataclass(frozen=True)
class Origin:
    element: Element
    op: Op | None  # that made the element; or that first used it, if it is an input or a constant
    is_given: bool
    turned_nan: Op | None  # if it began as an infinity and ended as NaN


def is_non_finite(values: Any) -> Any:
    return ~np.isfinite(values)


def trace_back(ops: Sequence[Op], value: Callable[[Atom], Any], element: Element) -> Origin:
    producers: dict[Atom, Op] = {var: op for op in ops for var in op.outputs}
    user = turned_nan = None
    while (op := producers.get(element.atom)) is not None:
        is_nan = np.isnan(np.ravel(value(element.atom))[element.index])
        cause = _cause(op, value, element, np.isnan) if is_nan else None
        if cause is None:
            cause = _cause(op, value, element, np.isinf)
            if cause is None:
                return Origin(element, op, False, turned_nan)
            turned_nan = op if is_nan else turned_nan
        element, user = cause, op
    return Origin(element, user, True, turned_nan)


def _cause(op: Op, value: Callable[[Atom], Any], spoilt: Element, is_bad: Test) -> Element | None:
    """The element of an operand, among those that are ``is_bad``, that spoils this element of a result."""
    arrays = {atom: np.asarray(value(atom)) for atom in op.inputs if is_differentiable(atom.aval)}
    suspects = {atom: found for atom, array in arrays.items() if (found := np.flatnonzero(is_bad(array))).size}
    if not suspects:
        return None
    aligned = [Element(atom, spoilt.index) for atom in suspects if atom.aval.shape == spoilt.atom.aval.shape]
    likely = [element for element in aligned if is_bad(arrays[element.atom].flat[element.index])]
    first = next(Element(atom, int(found[0])) for atom, found in suspects.items())
    if len(suspects) == 1 and suspects[first.atom].size == arrays[first.atom].size:
        return likely[0] if likely else first

    def is_spoilt(kept: dict[Atom, Any], stand_in: float) -> bool:
        replaced = {atom: arrays[atom].copy() for atom in suspects}
        for atom, array in replaced.items():
            array.flat[np.setdiff1d(suspects[atom], kept.get(atom, ()), assume_unique=True)] = stand_in
        results = op.run(*(replaced[atom] if atom in replaced else value(atom) for atom in op.inputs))
        found = np.ravel(results[op.outputs.index(spoilt.atom)])[spoilt.index]
        return bool(np.isnan(found) if is_bad is np.isnan else is_non_finite(found))

    stand_in = next((number for number in _STAND_INS if not is_spoilt({}, number)), None)
    if stand_in is None:  # the op spoils it unaided, or the stand-ins do not suit it, as with a Cholesky factor
        return likely[0] if likely else None if aligned or is_bad is np.isinf else first
    for element in likely:
        if is_spoilt({element.atom: [element.index]}, stand_in):
            return element

    def leading(count: int) -> dict[Atom, Any]:
        kept = {}
        for atom, found in suspects.items():
            if count > 0:
                kept[atom], count = found[:count], count - found.size
        return kept

    total = sum(found.size for found in suspects.values())
    fewest = 1 + bisect.bisect_left(range(1, total), True, key=lambda count: is_spoilt(leading(count), stand_in))
    atom, kept = leading(fewest).popitem()
    return Element(atom, int(kept[-1]))
