"""Following a value back through the ops that only rearrange or repeat it.

Libraries spell one formula with different broadcasts, transposes and axes of size 1. A pattern picks a *frame*,
the shape of the op that it starts from, and describes everything else by where its axes lie in that frame.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from ...program.ir import Atom, Op
from ...program.patterns import Graph


@dataclasses.dataclass(frozen=True)
class View:
    """A value, and the axis of the frame that each of its axes follows. An axis of size 1 follows none."""

    atom: Atom
    axes: tuple[int | None, ...]

    @staticmethod
    def of(atom: Atom, axes: Sequence[int | None] | None = None) -> View:
        """`atom` with its axes at `axes`; by default, as the frame itself."""
        shape = atom.aval.shape
        return View(atom, tuple(None if n == 1 else axis for n, axis in zip(shape, axes or range(len(shape)))))

    @property
    def span(self) -> frozenset[int]:
        """The axes of the frame along which it varies."""
        return frozenset(axis for axis in self.axes if axis is not None)

    def operand(self, atom: Atom) -> View:
        """An input of the elementwise op that computes this value."""
        return View.of(atom, self.axes)

    def source(self, graph: Graph) -> View:
        """The same elements, before any broadcast, transpose or change of axes of size 1."""
        view = self
        while (op := graph.producer(view.atom)) is not None and (earlier := view.before(op)) is not None:
            view = earlier
        return view

    def before(self, op: Op) -> View | None:
        """The input of `op`, which computes this value, if it only moves or repeats elements."""
        if len(op.inputs) != 1:
            return None
        atom = op.inputs[0]
        if op.name == "broadcast_in_dim":
            return View.of(atom, [self.axes[axis] for axis in op.params["broadcast_dimensions"]])
        if op.name == "transpose":
            return View.of(atom, [self.axes[list(op.params["permutation"]).index(i)] for i in range(len(self.axes))])
        if op.name == "convert_element_type" and atom.aval.dtype == self.atom.aval.dtype:
            return View(atom, self.axes)
        if op.name in ("squeeze", "copy", "pvary") or (op.name == "reshape" and _keeps_long_axes(op)):
            following = (axis for axis in self.axes if axis is not None)
            return View(atom, tuple(None if n == 1 else next(following) for n in atom.aval.shape))
        return None

    def arrange(self, array: Array, order: Sequence[int | None]) -> Array:
        """`array`, the value of `atom`, with an axis for each of the frame's axes in `order`: size 1 if it has none."""
        present = [axis for axis in self.axes if axis is not None]
        array = lax.squeeze(jnp.asarray(array), [i for i, axis in enumerate(self.axes) if axis is None])
        array = lax.transpose(array, [present.index(axis) for axis in order if axis in present])
        return lax.expand_dims(array, [i for i, axis in enumerate(order) if axis not in present])


def _keeps_long_axes(reshape: Op) -> bool:
    before, after = ([n for n in atom.aval.shape if n != 1] for atom in (*reshape.inputs, *reshape.outputs))
    return before == after and reshape.params["dimensions"] is None


def is_private(graph: Graph, atom: Atom, users: int = 1) -> bool:
    """Whether a rewrite of its users leaves `atom` unused, so that nothing is computed twice."""
    return len(graph.users(atom)) == users and not graph.is_output(atom)


def scalar(graph: Graph, view: View) -> float | None:
    """The number in every element, if that is known when the derivative is built."""
    source = view.source(graph)
    value = None if source.span else graph.constant(source.atom)
    return None if value is None else value.item()


def is_large_real(atom: Atom, least_size: int) -> bool:
    """Whether `atom` is a real floating array of a known size that a fast rule could speed up."""
    shape, dtype = atom.aval.shape, atom.aval.dtype
    known = all(isinstance(n, int) for n in shape)
    return known and math.prod(shape) >= least_size and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
