"""Following a value back through the ops that only rearrange or repeat it.

Libraries spell one formula with different broadcasts, transposes and axes of size 1. A pattern picks a *frame*,
the shape of the op that it starts from, and describes everything else by where its axes lie in that frame.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .axes import before_view
from .graph import Graph
from .program import Atom, Op
from .traits import SELECTS, VIEWS
from .types import vary_like

Axes = Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class View:
    """A value, and the axis of the frame that each of its axes follows: ``None`` where it does not vary."""

    atom: Atom
    axes: tuple[int | None, ...]

    @staticmethod
    def of(atom: Atom, axes: Axes | None = None) -> View:
        """``atom`` with its axes at ``axes``; by default, as the frame itself."""
        shape = atom.aval.shape
        return View(atom, tuple(None if n == 1 else axis for n, axis in zip(shape, axes or range(len(shape)))))

    @property
    def span(self) -> frozenset[int]:
        """The axes of the frame along which it varies."""
        return frozenset(axis for axis in self.axes if axis is not None)

    def operands(self, op: Op) -> list[View]:
        """The inputs of the elementwise ``op`` that computes this value."""
        return [View.of(atom, self.axes) for atom in op.inputs]

    def source(self, graph: Graph) -> View:
        """The same elements, before any broadcast, transpose or change of axes of size 1."""
        view = self
        while (op := graph.producer(view.atom)) is not None and (earlier := view._before(op)) is not None:
            view = earlier
        if op is not None and op.name == "iota":
            return View(view.atom, tuple(a if i == op.params["dimension"] else None for i, a in enumerate(view.axes)))
        return view

    def _before(self, op: Op) -> View | None:
        if op.name == "convert_element_type" and op.inputs[0].aval.dtype == self.atom.aval.dtype:
            return View(op.inputs[0], self.axes)
        axes = before_view(op, self.axes) if op.name in (*VIEWS, "copy", "pvary") else None
        return None if axes is None else View(op.inputs[0], axes)

    def constant(self, graph: Graph, order: Axes, most_elements: int = 2**22) -> np.ndarray | None:
        """Its value, arranged in ``order``, if that is known when the derivative is built."""
        shape, dtype = self.atom.aval.shape, self.atom.aval.dtype
        if (iota := graph.producer(self.atom, "iota")) is not None:
            axis = iota.params["dimension"]
            return arrange(np.arange(shape[axis], dtype=dtype), [self.axes[axis]], order)
        value = graph.constant(self.atom) if math.prod(shape) <= most_elements else None
        return None if value is None else arrange(value.astype(dtype), self.axes, order)

    def scalar(self, graph: Graph) -> float | None:
        """The number in every element, if that is known when the derivative is built."""
        source = self.source(graph)
        value = None if source.span else source.constant(graph, ())
        return None if value is None else value.item()


def arrange(array: Any, axes: Axes, order: Axes) -> Any:
    """A NumPy or JAX array whose axes follow ``axes`` of the frame, with one for each of ``order`` instead."""
    if None in axes:
        array = array[tuple(0 if axis is None else slice(None) for axis in axes)]
    present = [axis for axis in axes if axis is not None]
    array = array.transpose([present.index(axis) for axis in order if axis in present])
    return array[tuple(slice(None) if axis in present else None for axis in order)]


# Elementwise ops by their names in NumPy and `jax.numpy`.
_UFUNCS = {
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"add": "add", "sub": "subtract", "mul": "multiply", "neg": "negative", "abs": "abs", "sqrt": "sqrt"},
    **{"max": "maximum", "min": "minimum"},
}
_DEEPEST_FORMULA = 8


@dataclasses.dataclass(frozen=True)
class Formula:
    """An elementwise expression, evaluated on operands that are not broadcast first. Equal ones hash alike."""

    name: str
    dtype: Any
    arguments: tuple[Formula, ...] = ()
    index: int = 0  # of the operand, for a leaf

    @staticmethod
    def read(graph: Graph, view: View, operands: list[View], opens: Callable[[View], bool], depth: int = 0) -> Formula:
        """The expression for ``view``, as far back as ``opens`` allows. Its leaves are added to ``operands``."""
        view = view.source(graph)
        dtype = view.atom.aval.dtype
        op = graph.producer(view.atom, *_UFUNCS, "rsqrt", *SELECTS, "convert_element_type")
        many_cases = op is not None and op.name in SELECTS and len(op.inputs) != 3
        if op is not None and not many_cases and depth < _DEEPEST_FORMULA and opens(view):
            count = len(operands)
            arguments = tuple(Formula.read(graph, each, operands, opens, depth + 1) for each in view.operands(op))
            if all(operand.span != view.span for operand in operands[count:]):
                return Formula(op.name, dtype, arguments)
            del operands[count:]  # one of them is as large as the value itself
        if view not in operands:
            operands.append(view)
        return Formula("operand", dtype, index=operands.index(view))

    def __call__(self, *operands: Any) -> Any:
        """Its value: in NumPy if all the operands are NumPy's."""
        if self.name == "operand":
            return operands[self.index]
        arguments = [argument(*operands) for argument in self.arguments]
        xp: Any = np if all(isinstance(operand, np.ndarray) for operand in operands) else jnp
        if self.name in SELECTS:
            return xp.where(arguments[0], arguments[2], arguments[1])
        if self.name == "rsqrt":
            return 1 / np.sqrt(*arguments) if xp is np else lax.rsqrt(*arguments)
        value = arguments[0] if self.name == "convert_element_type" else getattr(xp, _UFUNCS[self.name])(*arguments)
        return value.astype(self.dtype)


def deviation(graph: Graph, atom: Atom) -> tuple[Atom, View] | None:
    """``(x, centre)`` if ``atom`` is ``x - centre`` and the centre is broadcast."""
    op, frame = graph.producer(atom, "sub"), View.of(atom)
    if op is None:
        return None
    x, centre = (view.source(graph) for view in frame.operands(op))
    same_type = op.inputs[0].aval.mat == atom.aval.mat and op.inputs[0].aval.sharding == atom.aval.sharding
    return (op.inputs[0], centre) if centre.span < x.span == frame.span and same_type else None


def broadcast_operand(value: Any, view: View, x: Any) -> Any:
    """The value of ``view`` as the kernels take it: with the rank of ``x``, whose shape is the frame."""
    return vary_like(arrange(jnp.asarray(value), view.axes, range(x.ndim)), jax.typeof(x))


def is_private(graph: Graph, atom: Atom) -> bool:
    """Whether rewriting the one user of ``atom`` leaves it unused, so that nothing is computed twice."""
    return len(graph.users(atom)) == 1 and not graph.is_output(atom)


def is_large_real(atom: Atom, least_size: int) -> bool:
    """Whether ``atom`` is an array of real floats, of a known size, that a fast rule could speed up."""
    shape, dtype = atom.aval.shape, atom.aval.dtype
    known = all(isinstance(n, int) for n in shape)
    return known and math.prod(shape) >= least_size and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
