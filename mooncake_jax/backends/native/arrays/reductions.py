"""Sums and their like, and products of matrices. Over a few terms they are formulas, which fuse with anything."""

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
from .plans import Plan, is_tiny, plan_for
from .translation import filled, scalar, translates, type_of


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

    is_usual = domain.lane not in kept or plan_for(tuple(shape)).lane == kept.index(domain.lane)
    return Formula(shape, dtype, sources, element, len(rests), None if is_usual else kept.index(domain.lane))


@translates(*_MONOIDS)
def _reduce(op: Op, x: Node) -> Node:
    kept = [axis for axis in range(len(x.shape)) if axis not in op.params["axes"]]
    while not kept and (isinstance(x, Flattened) or x.is_whole_view):  # the order makes no difference
        x = x.sources[0]
    return reduced(op.name, x.plan, kept, x.dtype, [x], lambda read, place: read(x, place))


@translates("dot_general")
def _product(op: Op, left: Node, right: Node) -> Node:
    """Its domain is the batch axes, the left's own, the contracted ones, and the right's own."""
    (shape, dtype), (summed, batch) = type_of(op.outputs[0]), op.params["dimension_numbers"]
    own = [[a for a in range(len(x.shape)) if a not in (*summed[s], *batch[s])] for s, x in enumerate((left, right))]
    first_summed, count = len(batch[0]) + len(own[0]), len(summed[0])
    terms = tuple(left.shape[axis] for axis in summed[0])
    domain = (*shape[:first_summed], *terms, *shape[first_summed:])
    kept = [axis for axis in range(len(domain)) if not first_summed <= axis < first_summed + count]
    in_domain = [
        dict(zip((*batch[0], *own[0], *summed[0]), itertools.count())),
        dict(zip((*batch[1], *summed[1], *own[1]), (*range(len(batch[1])), *range(first_summed, len(domain))))),
    ]
    axes = [[found[axis] for axis in range(len(found))] for found in in_domain]

    def term(read: Read, place: Place) -> Value:
        factors = (read(x, tuple([place[axis] for axis in where])) for x, where in zip((left, right), axes))
        return arithmetic.multiply(*(arithmetic.convert(factor, dtype) for factor in factors))

    # The vectors run as they do in the largest of the three arrays.
    arrays = [(plan_for(shape), kept), (right.plan, axes[1]), (left.plan, axes[0])]
    plan, where = max(arrays, key=lambda array: (array[0].lane is not None, math.prod(array[0].shape)))
    if is_tiny(shape) and is_tiny(terms) and math.prod(terms) <= 16:
        whole = Plan(domain, ())
    elif plan.lane is None:
        whole = plan_for(domain)
    elif where[plan.lane] in kept and math.prod(terms) <= 8:
        outer = plan_for(shape, kept.index(where[plan.lane]))
        whole = Plan(
            domain, tuple(kept[axis] for axis in outer.loops), None if outer.lane is None else kept[outer.lane]
        )
    else:
        whole = plan_for(domain, where[plan.lane])
    return reduced("reduce_sum", whole, kept, dtype, [left, right], term)
