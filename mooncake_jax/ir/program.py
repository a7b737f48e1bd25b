"""Programs: straight lines of operations over typed variables, which can be run, pruned and spliced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from .. import _compat
from .._compat import Aval


class Var:
    """A value that a program takes or computes. Compared by identity."""

    __slots__ = ("aval",)

    def __init__(self, aval: Aval) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"Var({self.aval})"


class Const:
    """A value fixed when the program was traced: a number, an array, or a tracer of an enclosing transform."""

    __slots__ = ("_value", "aval", "was_read")

    def __init__(self, aval: Aval, value: Any) -> None:
        self.aval = aval
        self._value = value
        self.was_read = False  # if nothing has looked at the value, a derivative holds for any other too

    @property
    def value(self) -> Any:
        self.was_read = True
        return self._value

    @property
    def is_traced(self) -> bool:
        return isinstance(self._value, _compat.Tracer)

    def __repr__(self) -> str:
        return f"Const({self._value!r})"


Atom = Var | Const


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One operation: a JAX primitive, or a fused operation that stands for its ``body``."""

    name: str
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    params: Mapping[str, Any]
    source: _compat.SourceInfo
    eqn: _compat.Eqn  # what it was read from, for the primitive, the effects and the context
    body: Program | None = None  # for a fused operation, the ops that it stands for

    @property
    def multiple_results(self) -> bool:
        is_primitive = self.body is None or self.name == self.eqn.primitive.name  # an annotated loop has a body too
        return self.eqn.primitive.multiple_results if is_primitive else len(self.outputs) != 1

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and _compat.has_effects(self.eqn.effects)

    @property
    def has_jaxprs(self) -> bool:
        """Whether it holds programs of its own, as calls, loops and branches do."""
        return bool(_compat.inner_jaxprs(self))

    @property
    def signature(self) -> Hashable:
        """All that it shares with any op that does the same to other values. Another library's may not hash."""
        avals = tuple(atom.aval for atom in self.inputs)
        return self.eqn.primitive, self.name, self.body, tuple(self.params.items()), self.eqn.ctx, avals

    @property
    def rule_source(self) -> Any:
        """The ``source`` with which to splice its derivative: its own line, and any name scopes inside it."""
        if not self.has_jaxprs:
            return self.source
        return functools.partial(_compat.inlined_source, self.source, keep_line=False)

    def rewired(self, inputs: Sequence[Atom], outputs: Sequence[Var], source: _compat.SourceInfo = None) -> Op:
        return Op(self.name, inputs, outputs, self.params, source or self.source, self.eqn, self.body)

    def alone(self, **params: Any) -> Program:
        """The program of just this op, with these parameters changed."""
        inputs, outputs = ([Var(atom.aval) for atom in atoms] for atoms in (self.inputs, self.outputs))
        op = dataclasses.replace(self, inputs=inputs, outputs=outputs, params={**self.params, **params})
        return Program(inputs, [op], outputs)

    def bind(self, *values: Any) -> Any:
        """Apply it to JAX values, in whatever trace is current. A single result comes bare."""
        if self.body is not None:
            results = self.body.run(*values)
            return results if self.multiple_results else results[0]
        primitive = self.eqn.primitive
        return primitive.bind(*values, **primitive.get_bind_params(self.params))

    def run(self, *values: Any) -> Sequence[Any]:
        """As ``bind``, at its own source line and in its own context. Always returns a sequence."""
        with _compat.at_source(self.source), self.eqn.ctx.manager:
            try:
                results = self.bind(*values)
            except FloatingPointError:
                # Under `jax_debug_nans`. The NaN in `where(is_valid, x, nan)` is no fault until it is chosen.
                if self.name not in ("broadcast_in_dim", "convert_element_type"):
                    raise
                with jax.debug_nans(False), jax.debug_infs(False):
                    results = self.bind(*values)
        return results if self.multiple_results else [results]


@dataclasses.dataclass(eq=False)
class Program:
    """Never changed once made, so that what is learnt about it can be kept in ``memo``."""

    inputs: Sequence[Var]
    ops: Sequence[Op]
    outputs: Sequence[Atom]
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def in_avals(self) -> list[Aval]:
        return [var.aval for var in self.inputs]

    @property
    def out_avals(self) -> list[Aval]:
        return [atom.aval for atom in self.outputs]

    @property
    def has_effects(self) -> bool:
        return any(op.has_effects for op in self.ops)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(op.name for op in self.ops)

    def run(self, *args: Any) -> list[Any]:
        """Replay on JAX values: at once on arrays, or into the current trace."""
        values: dict[Atom, Any] = dict(zip(self.inputs, args, strict=True))

        def read(atom: Atom) -> Any:
            return atom.value if type(atom) is Const else values[atom]

        for op, finished in zip(self.ops, self._last_uses):
            values.update(zip(op.outputs, op.run(*map(read, op.inputs))))
            for var in finished:
                del values[var]
        return [read(atom) for atom in self.outputs]

    @functools.cached_property
    def _last_uses(self) -> list[list[Var]]:
        """For each op, the variables that can be freed after it, which matters outside ``jit``."""
        seen, finished = set(self.outputs), []
        for op in reversed(self.ops):
            last = [atom for atom in dict.fromkeys(op.inputs) if type(atom) is Var and atom not in seen]
            seen.update(last)
            finished.append(last)
        return finished[::-1]

    def pruned(self) -> Program:
        return Program(self.inputs, prune(self.ops, self.outputs), self.outputs)

    def consts(self) -> list[Const]:
        atoms = [*(atom for op in self.ops for atom in op.inputs), *self.outputs]
        return [atom for atom in dict.fromkeys(atoms) if type(atom) is Const]

    def hoisted(self, consts: Sequence[Const]) -> Program:
        """The same program, taking these of its constants as leading inputs."""
        names: dict[Atom, Atom] = {const: Var(const.aval) for const in consts}
        inputs: list[Any] = [*names.values(), *self.inputs]
        return dataclasses.replace(self.renamed(names), inputs=inputs)

    def renamed(self, names: Mapping[Any, Atom]) -> Program:
        """The same program, reading ``names[atom]`` wherever it reads ``atom``."""
        return Program(self.inputs, rename(self.ops, names), [names.get(atom, atom) for atom in self.outputs])


def prune(ops: Sequence[Op], outputs: Iterable[Atom], keep_effects: bool = True) -> list[Op]:
    """The ops that ``outputs`` or an effect need."""
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs) or (keep_effects and op.has_effects):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def rename(ops: Iterable[Op], names: Mapping[Any, Atom]) -> list[Op]:
    """The ops, reading ``names[atom]`` wherever they read ``atom``."""
    keys = names.keys()
    return [
        op if keys.isdisjoint(op.inputs) else op.rewired([names.get(atom, atom) for atom in op.inputs], op.outputs)
        for op in ops
    ]


def free_variables(ops: Sequence[Op], outputs: Iterable[Atom]) -> list[Var]:
    """The variables that the ops or the outputs read and no op defines, in order of first use."""
    defined = {var for op in ops for var in op.outputs}
    read = dict.fromkeys([*(atom for op in ops for atom in op.inputs), *outputs])
    return [atom for atom in read if type(atom) is Var and atom not in defined]


def dependents(ops: Sequence[Op], sources: Iterable[Atom]) -> set[Atom]:
    """``sources`` and every variable computed from any of them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def splice(ops: list[Op], program: Program, args: Sequence[Atom], source: Any = None) -> list[Atom]:
    """Append to ``ops`` a copy of ``program`` applied to ``args``, and return its results.

    ``source`` is the source line for the copies, or a function from an op's own line to its new one.
    """
    names: dict[Atom, Atom] = dict(zip(program.inputs, args, strict=True))
    for op in program.ops:
        outputs = [Var(var.aval) for var in op.outputs]
        line = source(op.source) if callable(source) else source
        ops.append(op.rewired([names.get(atom, atom) for atom in op.inputs], outputs, line))
        names.update(zip(op.outputs, outputs))
    return [names.get(atom, atom) for atom in program.outputs]


def replace_ops(program: Program, replacement: Callable[[Op], Program | None]) -> Program:
    """``program``, with each op for which ``replacement`` gives a program replaced by that."""
    ops: list[Op] = []
    names: dict[Atom, Atom] = {}
    for op in program.ops:
        (renamed,) = rename([op], names)
        if (other := replacement(op)) is None:
            ops.append(renamed)
        else:
            names.update(zip(op.outputs, splice(ops, other, renamed.inputs)))
    return Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs]) if names else program
