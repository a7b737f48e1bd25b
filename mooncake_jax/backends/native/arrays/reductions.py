"""Sums and their like. Over a few terms they are formulas, which fuse with anything."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir.program import Op
from ..code.indices import Place
from ..code.instructions import Value
from ..scalars import arithmetic
from .nodes import Element, Flattened, Formula, Node, Read, Reduction
from .plans import Plan
from .translation import filled, scalar, translates


def plus(total: Value, term: Value) -> Value:
    if term.op == "mul" and term.dtype.kind == "f":
        return term.block.code.fma(*term.args, total)
    return arithmetic.add(total, term)


def _extreme(dtype: np.dtype, is_high: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if is_high else np.iinfo(dtype).min
    return is_high if dtype.kind == "b" else math.inf if is_high else -math.inf


# By op, how to combine two terms, and the identity for a dtype.
_MONOIDS: dict[str, tuple[Callable[[Value, Value], Value], Callable[[np.dtype], Any]]] = {
    "reduce_sum": (plus, lambda _: 0),
    "reduce_prod": (arithmetic.multiply, lambda _: 1),
    "reduce_max": (arithmetic.maximum, functools.partial(_extreme, is_high=False)),
    "reduce_min": (arithmetic.minimum, functools.partial(_extreme, is_high=True)),
    "reduce_and": (operator.and_, lambda dtype: _extreme(dtype, True) if dtype.kind != "i" else -1),
    "reduce_or": (operator.or_, lambda _: 0),
    "reduce_xor": (operator.xor, lambda _: 0),
}


def reduced(
    name: str, domain: Plan, kept: Sequence[int], dtype: np.dtype, sources: Sequence[Node], term: Element
) -> Node:
    (combine, identity), shape = _MONOIDS[name], [domain.shape[axis] for axis in kept]
    axes = [axis for axis in range(len(domain.shape)) if axis not in kept]
    if 0 in domain.shape:
        return filled(scalar(identity(dtype), dtype), shape)
    if not set(axes).isdisjoint(domain.loops):
        return Reduction(domain, kept, dtype, sources, term, combine, identity(dtype))
    order = [[*kept, *axes].index(axis) for axis in range(len(domain.shape))]
    rests = list(itertools.product(*(range(domain.shape[axis]) for axis in axes)))

    def element(read: Read, place: Place) -> Value:
        places = ((*place, *rest) for rest in rests)
        return functools.reduce(combine, [term(read, tuple([each[axis] for axis in order])) for each in places])

    return Formula(shape, dtype, sources, element, len(rests), kept.index(domain.lane) if domain.lane in kept else None)


@translates(*_MONOIDS)
def _reduce(op: Op, x: Node) -> Node:
    if not op.params["axes"]:
        return x
    kept = [axis for axis in range(len(x.shape)) if axis not in op.params["axes"]]
    while not kept and (isinstance(x, Flattened) or x.is_whole_view):  # the order makes no difference
        x = x.sources[0]
    return reduced(op.name, x.plan, kept, x.dtype, [x], lambda read, place: read(x, place))


def summed(x: Node) -> Node:
    """Over the first axis."""
    return reduced("reduce_sum", x.plan, list(range(1, len(x.shape))), x.dtype, [x], lambda read, place: read(x, place))
